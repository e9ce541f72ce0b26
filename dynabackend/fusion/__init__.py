"""Which values are stored, which are recomputed, and which share a kernel."""
