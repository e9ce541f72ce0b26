"""Keeps traced graphs and their programs for other processes, which then import no compiler."""
