"""Translates a CPU schedule into LLVM text."""
