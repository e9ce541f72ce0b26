"""Holds the code that runs at each call: it checks guards, allocates and launches kernels."""
