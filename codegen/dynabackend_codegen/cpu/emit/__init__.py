"""Translates a CPU mapping into LLVM text."""
