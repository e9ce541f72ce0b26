"""Tells users what the compiler did and why."""
