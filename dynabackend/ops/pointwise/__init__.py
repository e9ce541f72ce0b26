"""Ops whose elements each depend on one element of each operand."""
