"""Chooses how a kernel runs on a GPU."""
