"""Translates a GPU schedule into Triton source."""
