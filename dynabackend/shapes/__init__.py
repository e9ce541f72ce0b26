"""Types of graph values: sympy sizes and strides, and the rules that op families share."""
