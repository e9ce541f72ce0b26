"""Decides what is inlined, stored, recomputed or left to a library, and in which order."""
