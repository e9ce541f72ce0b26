"""Norms, losses and pooling."""
