"""Kernels for GPUs: scheduled into blocks and emitted as Triton source."""
