"""Chooses the variables that programs divide, and the stores that such programs can make."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from dynabackend_codegen.choices import Choices
from dynabackend_codegen.gpu.schedule import rewrites
from dynabackend_codegen.gpu.schedule.extents import SizeClass
from dynabackend_codegen.gpu.schedule.hoisting import work_of
from dynabackend_codegen.gpu.schedule.tiling import Hardware, adjacent_variable
from dynabackend_codegen.ir.expr import Expr, Reduce, Scan
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.kernel import Nest, Store
from dynabackend_codegen.ir.traversal import Rewriter, postorder
from dynabackend_codegen.staging.names import labels

PROGRAMS_PER_PROCESSOR = 4
LANES = 32  # the least that a program takes of a contiguous variable


def long_work(gpu: Hardware) -> int:
    """Return the terms and stores beyond which a program is split, if processors are idle."""
    return 2 * gpu.machine.serial_points


def choose_grid(nest: Nest, sizes: SizeClass, gpu: Hardware, choices: Choices) -> list[Var]:
    """Choose the main store's variables that programs divide, so that little is repeated."""

    def weight(store: Store) -> tuple[int, int, int]:
        parallel = sizes.points(var for var in nest.parallel if var in store.over)
        return parallel, sizes.points(store.over), work_of([store], sizes)

    main = max(nest.stores, key=weight)
    nodes, work = nodes_of([main]), work_of([main], sizes)
    if isinstance(main.value, Scan):
        return [var for var in main.over if var is not main.value.along]
    scanned = {node.along for node in nodes if isinstance(node, Scan)}

    def is_cheap(var: Var) -> bool:
        return sizes.work(node for node in nodes if var not in node.free) * 8 <= work

    is_advised = lambda var: var in nest.parallel and sizes.ceiling(var) > 1
    grid = [v for v in main.over if v not in scanned and (is_advised(v) or is_cheap(v))]
    adjacent = adjacent_variable(main.index)
    for var in sorted(grid, key=lambda var: var is not adjacent):
        others = [other for other in grid if other is not var]
        is_reduced = any(crosses(x, [var]) and x.free.issuperset(others) for x in nest.nodes)
        if others and is_reduced and not is_advised(var):
            # Another store's reduction needs no second stage if one program takes it whole.
            programs = sizes.points(others) // (LANES if adjacent in others else 1)
            is_short = work_of(nest.stores, sizes) <= programs * long_work(gpu)
            if is_short or programs >= gpu.arch.processors:
                grid = others
    counting = {outer for var in nest.variables if var.limit for outer in var.limit.free}
    divisible = labels(var for var in main.over if var not in scanned)
    return [
        v
        for v, name in divisible.items()
        if v in counting or choices.flag(f"grid.{name}", v in grid)
    ]


def nodes_of(stores: Iterable[Store]) -> list[Expr]:
    return postorder(operand for store in stores for operand in store.operands)


def crosses(node: Expr, grid: Collection[Var]) -> bool:
    return isinstance(node, Reduce) and any(var in grid for var in node.over)


def divide_stores(nest: Nest, grid: list[Var]) -> tuple[list[Store], list[Store]]:
    """Divide the stores into those that this grid can make and those left for a later stage.

    A store that lacks a grid variable is made by the first program along it.
    """
    full = [store for store in nest.stores if set(store.over).issuperset(grid)]
    computed = set(nodes_of(full))

    def fits(store: Store) -> bool:
        reductions = (node for node in nodes_of([store]) if isinstance(node, Reduce | Scan))
        return any(set(store.over) <= set(x.over) for x in full) and computed.issuperset(reductions)

    return [s for s in nest.stores if fits(s)], [s for s in nest.stores if not fits(s)]


def rebind_crossing(
    own: list[Store], later: list[Store], grid: list[Var]
) -> tuple[list[Store], list[Store]]:
    """Make each program compute in full the reductions of `own` that run over grid variables."""
    rebinder = rewrites.rebinder(lambda node: grid)
    same = Rewriter(replaced={node: rebinder.expr(node) for node in nodes_of(own)})
    return [store.rewritten(same) for store in own], [store.rewritten(same) for store in later]
