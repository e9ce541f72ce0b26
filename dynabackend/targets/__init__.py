"""Puts the CPU, GPU and reference targets behind one interface."""
