"""Ops that move elements: views, gathers, scatters and joins."""
