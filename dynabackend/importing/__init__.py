"""Turns a functional ATen graph into the typed graph."""
