"""From torch to the typed graph: AOTAutograd, decompositions and FX import."""
