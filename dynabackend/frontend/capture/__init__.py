"""Traces Dynamo's graph to functional ATen graphs, and wraps the calls of their compiled code."""
