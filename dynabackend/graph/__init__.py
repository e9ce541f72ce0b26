"""The typed graph: tensors defined by index formulas, and the calls between them."""
