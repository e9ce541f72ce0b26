"""Measurements of the GPU target: on a device, and as far as they go without one."""
