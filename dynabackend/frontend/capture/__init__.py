"""From Dynamo's graph to functional ATen graphs, and the wrappers around their calls."""
