"""The CPU, GPU and reference targets, behind one interface."""
