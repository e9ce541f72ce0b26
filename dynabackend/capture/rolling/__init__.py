"""Rolls a Python loop that Dynamo has unrolled up again, into one call of our scan."""
