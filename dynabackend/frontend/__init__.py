"""Turns what torch captured into the typed graph, through AOTAutograd and FX import."""
