"""Rewrites and analyses of kernels that all targets share."""
