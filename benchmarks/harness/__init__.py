"""What the benchmark commands share: contestants, checks, timing and tables."""
