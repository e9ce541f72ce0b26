"""Recognises the reductions that are matrix products, and says how the hardware multiplies them.

On a GPU a float32 dot product of fixed order stands for an element of a matrix product, and always
goes through `tl.dot`. Tensor cores add their terms in an order of their own, which is the same
for all tiles that use one instruction.
"""

from __future__ import annotations

import enum
from collections.abc import Collection
from typing import NamedTuple

from dynabackend_codegen.gpu.schedule.extents import SizeClass
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.dtypes import F32
from dynabackend_codegen.ir.expr import Expr, Load, Reduce
from dynabackend_codegen.ir.index import Var, in_order
from dynabackend_codegen.ir.traversal import postorder
from dynabackend_codegen.staging.softmax import unshared_weight, unwidened

SMALLEST_DOT_BLOCK = 16
WIDEST_HELD = 256  # a program keeps this many columns of a product's result in registers


class Precision(enum.Enum):
    """The arithmetic of a product, with the terms that one step of its loop takes."""

    HALF = 64
    TF32 = 32
    IEEE = 16  # without tensor cores

    def holds_terms(self, count: int, is_shared: bool) -> bool:
        """Return whether so many terms are taken at once, so that a factor is loaded only once.

        More fit if the factor `is_shared`: it then stays in shared memory, and not in registers.
        """
        return count <= {Precision.HALF: 128 << is_shared, Precision.TF32: 64}.get(self, 16)


class Product(NamedTuple):
    """The tile axes of a product. Single elements of one have no column, and perhaps no row."""

    row: Var | None
    column: Var | None
    terms: Var

    @property
    def sides(self) -> list[Var]:
        return [var for var in (self.row, self.column) if var is not None]


def may_be_product(node: Expr) -> bool:
    return (
        isinstance(node, Reduce)
        and (node.reducer is reducers.DOT or node.reducer.rescaled_by is not None)
        and node.dtype is F32
        and len(node.over) == 1
    )


def must_be_product(node: Expr) -> bool:
    return may_be_product(node) and isinstance(node, Reduce) and node.fixed_order


def product_axes(node: Expr, sizes: SizeClass, untiled: Collection[Var] = ()) -> Product | None:
    """Return the axes with which `node` is a product, none of them among `untiled`."""
    if not (isinstance(node, Reduce) and may_be_product(node)) or node.over[0] in untiled:
        return None

    def longest(variables: frozenset[Var]) -> Var | None:
        return max(in_order(variables.difference(untiled)), key=sizes.ceiling, default=None)

    (terms,), (left, right) = node.over, (arg.free for arg in node.args)
    row, column = longest(left - right), longest(right - left)
    if row and column and terms in left & right:
        shortest, middle, most = sorted(map(sizes.ceiling, (row, column, terms)))
        # A few rows are padded, since tensor cores keep up with memory where other units do not.
        is_padded = 1 + (middle > WIDEST_HELD) < shortest < sizes.ceiling(terms)
        is_padded &= middle >= SMALLEST_DOT_BLOCK and most > WIDEST_HELD
        is_padded &= factors(node)[1].dtype.is_half
        if shortest > SMALLEST_DOT_BLOCK // 2 or is_padded or node.fixed_order:
            return Product(row, column, terms)
    return Product(longest(node.free), None, terms) if node.fixed_order else None


def factors(node: Reduce) -> tuple[Expr, Expr]:
    """Return the values that are multiplied, in their half type if both were widened from one.

    An online softmax sum has its exponent for the first, and its weight without its `share`.
    """
    first, second = node.args
    if node.reducer.rescaled_by:
        second = unshared_weight(node)
        return first, unwidened(second) if node.reducer.rounds_powers else second
    left, right = unwidened(first), unwidened(second)
    return (left, right) if left.dtype is right.dtype else (first, second)


def precision_of(node: Reduce, tensor_cores: Collection[Precision]) -> Precision:
    """Return the arithmetic of a product, given the kinds for which tensor cores may be used."""
    wanted = Precision.HALF if factors(node)[1].dtype.is_half else Precision.TF32
    return wanted if wanted in tensor_cores else Precision.IEEE


def is_pairwise(value: Expr, terms: Var) -> bool:
    """Return whether a value is made from a reduction for each pair of a term and a row."""
    reductions = (node for node in postorder([value]) if isinstance(node, Reduce))
    return any(terms in node.free and node.free > _widest_load(node, terms) for node in reductions)


def _widest_load(node: Reduce, terms: Var) -> frozenset[Var]:
    """Return the most of the node's variables that any load along `terms` has."""
    loads = (x.free for x in postorder(node.args) if isinstance(x, Load) and terms in x.free)
    return max((free & node.free for free in loads), key=len, default=frozenset([terms]))


def spread_side(node: Reduce, product: Product) -> tuple[Expr, Var, Var] | None:
    """Return a pairwise factor, its own axis, and the axis along which it is used again."""
    if product.row is None or product.column is None:
        return None
    sides = (product.row, product.column), (product.column, product.row)
    for factor, (own, other) in zip(factors(node), sides, strict=True):
        if is_pairwise(factor, product.terms):
            return factor, own, other
    return None
