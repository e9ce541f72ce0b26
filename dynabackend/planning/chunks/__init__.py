"""Runs a matrix that feeds wide products in a loop, which stores one chunk of its rows at a time.

Fusion by tiles computes such a matrix once for each product, and keeps the products from the
library. `rows` finds what a loop can hold, `choosing` whether it pays, and `loop` builds it.
"""
