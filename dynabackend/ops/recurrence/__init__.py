"""Loops over time that become one kernel."""
