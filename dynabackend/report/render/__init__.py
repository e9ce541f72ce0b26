"""Renders a report as text or as an HTML page."""
