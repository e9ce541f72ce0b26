"""Rewrites that put a nest in the form that GPU schedules are made from."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from dynabackend_codegen.choices import Choices
from dynabackend_codegen.gpu.schedule.extents import SizeClass
from dynabackend_codegen.gpu.schedule.products import (
    WIDEST_HELD,
    is_pairwise,
    must_be_product,
    precision_of,
    product_axes,
    spread_side,
)
from dynabackend_codegen.gpu.schedule.stages import has_fixed_order
from dynabackend_codegen.gpu.schedule.tiling import Hardware, adjacent_variable, is_sequential
from dynabackend_codegen.ir import expr as ir
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dtypes import I32, I64
from dynabackend_codegen.ir.expr import Apply, Check, Const, Expr, Load, Reduce, Scan, loops_of
from dynabackend_codegen.ir.index import Var, as_index, unflatten
from dynabackend_codegen.ir.kernel import Nest, Store
from dynabackend_codegen.ir.sizes import is_static, product
from dynabackend_codegen.ir.state import folded, identity
from dynabackend_codegen.ir.traversal import Rewriter, postorder
from dynabackend_codegen.staging.names import labels
from dynabackend_codegen.staging.softmax import Rules, in_one_pass, in_two_passes

_LONGEST_UNROLLED = 8
_LONGEST_HELD = 64  # the passes of a softmax over a shorter row run in registers
_LONGEST_LOADED_ONCE = 8192  # and so do those over a row from memory, which takes no tile of pairs
_MOST_UNROLLED_NODES = 600
_VECTOR_ELEMENTS = 8


def prepare(nest: Nest, sizes: SizeClass, gpu: Hardware, choices: Choices) -> Nest:
    nest = _drop_empty_loops(nest, sizes)
    simplify = lambda node: _without_one_hot_sum(_without_division(node), sizes)
    nest = in_one_pass(nest.rewritten(Rewriter(after=simplify)), _softmax_rules(sizes))
    nest = nest.rewritten(Rewriter(after=lambda node: _widen_narrow_reduction(_in_lanes(node))))
    nest = _unroll_short_variables(nest, sizes, choices)
    # A variable has one block size, and sequential reductions must not impose theirs.
    nest = nest.rewritten(rebinder(lambda node: node.over if is_sequential(node, sizes) else ()))
    nest = _rebind_looped_terms(_share_columns(nest, sizes), sizes, gpu)
    return _merge_ragged_rows(nest, choices)


def _softmax_rules(sizes: SizeClass) -> Rules:
    """A softmax over pairwise values or a long row finds its maximum and sum in one pass."""

    def takes_row(top: Reduce) -> bool:
        sums = (x for x in postorder(top.args) if isinstance(x, Reduce))
        is_costly = any(not x.free.isdisjoint(top.over) for x in sums)
        longest = _LONGEST_HELD if is_costly else _LONGEST_LOADED_ONCE
        return len(top.over) == 1 and sizes.points(top.over) > longest

    def takes_product(node: Reduce, columns: frozenset[Var]) -> bool:
        if found := product_axes(node, sizes):
            return sizes.points(columns.intersection(found.sides)) <= WIDEST_HELD
        return _LONGEST_UNROLLED < sizes.points(columns) <= WIDEST_HELD

    return Rules(takes_row, takes_product, sizes.ceiling)


def rebinder(chosen: Callable[[Reduce], Collection[Var]]) -> Rewriter:
    """Return a rewriter that gives reductions fresh variables for the `chosen` bound ones."""
    twin = functools.cache(lambda var: Var(var.extent, var.name * 2, var.limit))

    def rebind(node: Expr) -> Expr:
        if not isinstance(node, Reduce):
            return node
        renamed = {var: twin(var).index for var in chosen(node) if var in node.over}
        return Rewriter(renamed).expr(node) if renamed else node

    return Rewriter(after=rebind)


def _held_columns(nest: Nest, sizes: SizeClass) -> list[Var]:
    """Return the columns of the products that have a pairwise factor."""
    products = ((node, product_axes(node, sizes)) for node in nest.reductions)
    spread = filter(None, (spread_side(node, axes) for node, axes in products if axes))
    return list(dict.fromkeys(column for _, _, column in spread))


def _share_columns(nest: Nest, sizes: SizeClass) -> Nest:
    """Give results of one width the same columns, so that a factor of both is loaded once."""
    for kept, other in itertools.combinations(_held_columns(nest, sizes), 2):
        spaces = [*map(loops_of, nest.nodes), *(set(store.over) for store in nest.stores)]
        is_alike = (kept.extent, kept.limit) == (other.extent, other.limit)
        if is_alike and not any({kept, other} <= space for space in spaces):
            nest = nest.rewritten(Rewriter({other: kept.index}))
    return nest


def _rebind_looped_terms(nest: Nest, sizes: SizeClass, gpu: Hardware) -> Nest:
    """Free the features that a product loops over from the columns of a result that is held."""
    held = _held_columns(nest, sizes)
    columns = {*held, *(var for store in nest.stores for var in store.over)}
    is_shared = bool(held) and gpu.arch.reads_shared_factors

    def looped_features(node: Reduce) -> list[Var]:
        if not product_axes(node, sizes) or node.reducer is not reducers.DOT:
            return []
        (terms,) = node.over
        is_held = precision_of(node, gpu.tensor_cores).holds_terms(sizes.ceiling(terms), is_shared)
        is_pairs = any(is_pairwise(arg, terms) for arg in node.args)
        return [terms] if terms in columns and not (is_held or is_pairs) else []

    return nest.rewritten(rebinder(looped_features))


def _without_division(node: Expr) -> Expr:
    """Fold a division of constants, and multiply by a reciprocal that is exact."""
    match node:
        case Apply(prims.DIV, (dividend, Const(value=divisor))) if (
            2**-126 <= abs(divisor) <= 2**126
        ):
            if isinstance(dividend, Const):
                return ir.const(dividend.value / divisor, node.dtype)
            if abs(math.frexp(divisor)[0]) == 0.5:
                return dividend * (1 / divisor)
    return node


def _without_one_hot_sum(node: Expr, sizes: SizeClass) -> Expr:
    """Fold the sum of a row that is zero but at one place, as the gradient of a gather is."""
    match node:
        case Reduce(
            reducers.SUM,
            (var,),
            (Apply(prims.SELECT, (Apply(prims.EQ, sides), value, Const(value=0))),),
        ) if var not in value.free and not var.limit and sizes.ceiling(var) <= I32.highest:
            place = ir.position(var.index)
            for counter, wanted in (sides, sides[::-1]):
                if counter in (place, place.to(I32)) and var not in wanted.free:
                    is_hit = (wanted >= 0) & (wanted.to(I64) < ir.position(var.extent))
                    return ir.where(is_hit, value, 0) + 0
    return node


def _in_lanes(node: Expr) -> Expr:
    """Turn a reduction of fixed order into a plain sum, unless it is a matrix product."""
    if not (isinstance(node, Reduce) and has_fixed_order(node)):
        return node
    if node.reducer.rescaled_by:
        return in_two_passes(node)
    is_short = all(is_static(var.extent) and var.extent <= _LONGEST_UNROLLED for var in node.over)
    if node.reducer is reducers.DOT and (is_short or not must_be_product(node)):
        return Reduce(reducers.SUM, node.over, (node.args[0] * node.args[1],), True)
    return node


def _drop_empty_loops(nest: Nest, sizes: SizeClass) -> Nest:
    def replace_empty(node: Expr) -> Expr:
        if isinstance(node, Reduce) and not sizes.points(node.over):
            is_position = node.reducer in (reducers.ARGMAX, reducers.ARGMIN)
            return ir.const(0, node.dtype) if is_position else node.flat.empty[node.pick]
        return node

    stores = tuple(store for store in nest.stores if sizes.points(store.over))
    return Nest(stores, nest.parallel).rewritten(Rewriter(after=replace_empty))


def _widen_narrow_reduction(node: Expr) -> Expr:
    """Reduce small integers in 32 bits, as Triton requires, and wrap the result afterwards."""

    def widened(arg: Expr) -> Expr:
        return arg.to(I32) if arg.dtype.itemsize < 4 and not arg.dtype.is_float else arg

    if isinstance(node, Reduce):
        args = tuple(widened(arg) for arg in node.args)
        return Reduce(node.reducer, node.over, args, node.fixed_order, node.pick).to(node.dtype)
    if isinstance(node, Scan):
        return Scan(node.reducer, node.along, widened(node.arg)).to(node.dtype)
    return node


def _unroll_short_variables(nest: Nest, sizes: SizeClass, choices: Choices) -> Nest:
    """Unroll loops over coordinates and channels, so that tiles keep two axes."""
    for var, name in reversed(labels(nest.variables).items()):
        if _can_unroll(var, nest) and choices.flag(f"unroll.{name}", _pays(var, nest, sizes)):
            nest = _unroll(var, nest)
    return nest


def _can_unroll(var: Var, nest: Nest) -> bool:
    if not is_static(var.extent) or var.extent > _LONGEST_UNROLLED or var in nest.ragged:
        return False
    copied = sum(var in node.free for node in nest.nodes) * var.extent
    binders = [node for node in nest.reductions if var in node.over]
    return (
        copied + len(nest.nodes) <= _MOST_UNROLLED_NODES
        and var not in nest.scanned
        and all(node.reducer.prim and node.over == (var,) for node in binders)
    )


def _pays(var: Var, nest: Nest, sizes: SizeClass) -> bool:
    """Return whether `var` is better unrolled than left as an axis of the tiles."""
    if any(var in node.free and product_axes(node, sizes) for node in nest.reductions):
        return False  # each copy of a matrix product would need as many registers
    if any(var in node.over for node in nest.reductions):
        return True
    # Channels share all of a term but its last factor. Batch entries share nothing.
    return any(
        var in node.free
        and sizes.points(node.over) > _LONGEST_UNROLLED
        and len(node.free) > 1
        and any(part.free == loops_of(node) - {var} for part in postorder(node.args))
        for node in nest.reductions
    )


def _unroll(var: Var, nest: Nest) -> Nest:
    copies = [Rewriter({var: as_index(step)}) for step in range(var.extent)]

    def unrolled(node: Expr) -> Expr:
        if not (isinstance(node, Reduce) and var in node.over):
            return node
        return _chain(node, [[copy.expr(arg) for arg in node.args] for copy in copies])

    nest = nest.rewritten(Rewriter(after=unrolled))
    stores = itertools.chain.from_iterable(
        [store.rewritten(copy) for copy in copies] if var in store.over else [store]
        for store in nest.stores
    )
    return Nest(tuple(stores), tuple(axis for axis in nest.parallel if axis is not var))


def _chain(node: Reduce, terms: Sequence[Sequence[Expr]]) -> Expr:
    """Combine the terms from left to right, with the same roundings as a loop."""
    values = [a * rest[0] if node.reducer is reducers.DOT else a for a, *rest in terms]
    if has_fixed_order(node):  # `_in_lanes` has made a plain sum of a short dot product
        values.insert(0, identity(node.reducer, node.dtype))
    elif node.reducer is reducers.DOT and node.dtype.is_float:
        return functools.reduce(lambda total, x: ir.fma(x[0], x[1], total), terms[1:], values[0])
    return folded(node.reducer, values)


def _merge_ragged_rows(nest: Nest, choices: Choices) -> Nest:
    """Merge dense rows of odd length into one loop, which keeps vectors whole and aligned."""
    if len({store.over for store in nest.stores}) != 1 or nest.reductions or nest.scans:
        return nest
    over = nest.stores[0].over
    if not all(is_static(var.extent) for var in over) or len(run := _dense_run(nest.stores[0])) < 2:
        return nest

    def needs_tiles(node: Expr) -> bool:
        if node.free.issuperset(run):
            return isinstance(node, Load) and adjacent_variable(node.index) is not run[-1]
        # A tile would share this value among its rows or columns.
        is_costly = isinstance(node, Check) or (isinstance(node, Apply) and node.prim.is_math)
        return is_costly and not node.free.isdisjoint(run)

    if not choices.flag("merge_rows", not any(map(needs_tiles, nest.nodes))):
        return nest
    shape = [var.extent for var in run]
    merged = Var(product(shape), "".join(var.name for var in run))
    new = Rewriter(dict(zip(run, unflatten(merged.index, shape), strict=True)))
    over = (*(var for var in over if var not in run), merged)
    stores = (
        replace(store, index=new.index(store.index), value=new.expr(store.value), over=over)
        for store in nest.stores
    )
    return Nest(tuple(stores), ())


def _dense_run(store: Store) -> list[Var]:
    """Return the fewest innermost contiguous variables that span a whole number of vectors."""
    index = store.index
    run: list[Var] = []
    while (length := product(var.extent for var in run)) % _VECTOR_ELEMENTS:
        following = [var for var in store.over if index.stride(var) == length]
        if not following:
            break
        run.insert(0, following[0])
    return run
