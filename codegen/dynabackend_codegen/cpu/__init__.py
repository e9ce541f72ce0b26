"""Kernels for CPUs: scheduled into vector loops, emitted as LLVM IR, compiled in process."""
