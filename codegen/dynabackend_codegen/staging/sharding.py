"""Finds the axes along which a recurrence's state can be cut, so that no part needs another.

Along such an axis each buffer of state is *sharded*, or *partial*, or the same in every task. A
partial value is a sum across the axis, of which each task holds its own share. Only linear
operations may use it, and an output of that kind is added up after the recurrence.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dots import DOTS
from dynabackend_codegen.ir.expr import Buffer, Const, Expr, Load, Reduce, Scan, loops_of
from dynabackend_codegen.ir.index import Index, Var, flatten
from dynabackend_codegen.ir.kernel import Nest, Store, StoreMode
from dynabackend_codegen.ir.sizes import Size, exact_quotient, is_nonnegative, normal
from dynabackend_codegen.ir.traversal import Rewriter

Access = tuple[Buffer, Index]


@dataclass(frozen=True)
class Sharding:
    extent: Size
    strides: dict[Buffer, Size]  # of the axis, in each sharded buffer
    variables: set[Var] = field(default_factory=set)  # those that run along the axis
    partial: set[Buffer | Expr] = field(default_factory=set)

    def variable_in(self, index: Index) -> Var | None:
        return next(iter(self.variables & index.free), None)


def with_aligned_variables(nests: Sequence[Nest], state: Iterable[Buffer]) -> list[Nest]:
    """Split each variable that runs over several dims of a buffer, as other accesses see them."""
    nests, held = list(nests), set(state)
    while True:
        cuts: dict[Buffer, dict[Size, None]] = {buffer: {} for buffer in held}
        walks = [
            (number, buffer, var, step)
            for number, nest in enumerate(nests)
            for buffer, index in nest.accesses
            for var, step in (index.terms if buffer in held else ())
            if isinstance(var, Var) and is_nonnegative(step)
        ]
        for _, buffer, var, step in walks:
            cuts[buffer] |= dict.fromkeys((step, normal(step * var.extent)))
        splits: dict[int, dict[Var, Index]] = {}
        for number, buffer, var, step in walks:
            for cut in cuts[buffer] if _may_split(var, nests[number]) else ():
                inner = exact_quotient(cut, step)
                outer = None if inner in (None, 1) else exact_quotient(var.extent, inner)
                if outer not in (None, 0, 1):
                    parts = [Var(outer, f"{var}a").index, Var(inner, f"{var}b").index]
                    splits.setdefault(number, {})[var] = flatten(parts, [outer, inner])
        if not splits:
            return nests
        for number, variables in splits.items():
            nests[number] = nests[number].rewritten(Rewriter(variables))


def _may_split(var: Var, nest: Nest) -> bool:
    return not (
        var in nest.scanned or any(x.fixed_order and var in x.over for x in nest.reductions)
    )


def find_sharding(
    nests: Sequence[Nest], accesses: Sequence[Access], seed: Access, var: Var
) -> Sharding | None:
    """Follow the axis along which `var` walks in `seed`, through all `accesses` of the state."""
    found = Sharding(var.extent, {seed[0]: seed[1].stride(var)})
    count = None
    while count != (count := len(found.strides) + len(found.variables)):
        for buffer, index in accesses:
            if buffer not in found.strides and (own := found.variable_in(index)):
                found.strides[buffer] = index.stride(own)
            if buffer in found.strides:
                if (own := _digit(index, found.strides[buffer], found.extent)) is None:
                    return None
                found.variables.add(own)
    state = {buffer for buffer, _ in accesses}
    count = None
    while count != (count := len(found.partial)):
        if not all(_mark_partial(nest, found, state) for nest in nests):
            return None
    return None if found.partial & found.strides.keys() else found


def _digit(index: Index, stride: Size | None, extent: Size) -> Var | None:
    """Return the variable that alone gives an index's position along an axis, if one does."""
    if stride is None or stride == 0 or not is_nonnegative(stride):
        return None
    place = (index // stride) % extent
    var = place.terms[0][0] if place.terms else None
    is_plain = isinstance(var, Var) and place is var.index and var.extent == extent
    return var if isinstance(var, Var) and is_plain and index.stride(var) == stride else None


def _mark_partial(nest: Nest, found: Sharding, state: set[Buffer]) -> bool:
    """Add the partial values of a nest to `found`, and return whether tasks can compute it."""
    partial, variables = found.partial, found.variables
    for node in nest.nodes:
        along = variables & loops_of(node)
        shares = [x for x in node.operands if x in partial]
        if len(along) > 1 or (isinstance(node, Scan) and node.along in along):
            return False
        if any(_is_rounded_share(x, partial) for x in node.operands):
            return False
        if isinstance(node, Reduce) and not along.isdisjoint(node.over):
            if shares or node.reducer not in (reducers.SUM, *DOTS):
                return False
        elif shares and not along and _is_rounding(node):
            continue  # which only an output may do
        elif shares or (isinstance(node, Load) and node.buffer in partial):
            if along or (shares and not _is_linear(node)):
                return False
        else:
            continue
        partial.add(node)
    return all(_mark_store(store, found, state) for store in nest.stores)


def _mark_store(store: Store, found: Sharding, state: set[Buffer]) -> bool:
    along = found.variables.intersection(store.over)
    is_rounded = _is_rounded_share(store.value, found.partial)
    has_partial_index = not found.partial.isdisjoint(store.index.values)
    if len(along) > 1 or along.intersection(store.colliding) or has_partial_index:
        return False
    if store.value in found.partial or is_rounded:
        found.partial.add(store.buffer)
    is_plain = store.mode is StoreMode.ONCE and not along
    return store.buffer not in found.partial or (
        is_plain and not (is_rounded and store.buffer in state)
    )


def _is_rounding(node: Expr) -> bool:
    return node.applies(prims.CAST) and node.dtype.is_half


def _is_rounded_share(node: Expr, partial: set[Buffer | Expr]) -> bool:
    return _is_rounding(node) and node.operands[0] in partial


def unrounded(value: Expr) -> Expr:
    return value.operands[0] if _is_rounding(value) else value


def _is_linear(node: Expr) -> bool:
    """An infinite factor would turn shares of both signs into NaN, where their sum has one sign."""
    if isinstance(node, Reduce):
        return node.reducer is reducers.SUM
    is_scaled = any(isinstance(x, Const) and math.isfinite(x.value) for x in node.operands)
    return node.applies(*ADDITIONS, prims.NEG) or (node.applies(prims.MUL) and is_scaled)


ADDITIONS = (prims.ADD, prims.SUB)


def first_rows(index: Index, counters: Mapping[Size, int]) -> Index:
    """Return an index into state as it is in the first round of every loop."""
    offset = index.offset if type(index.offset) is int else index.offset.xreplace(counters)
    return Index(index.terms, normal(offset))
