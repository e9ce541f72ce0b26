"""From a functional ATen graph to the typed graph."""
