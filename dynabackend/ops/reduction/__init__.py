"""Reductions, and ops that are built around one."""
