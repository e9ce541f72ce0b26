"""Turns Dynamo's graph into functional ATen graphs."""
