"""Finds the reductions that programs share, each with a partial result, and how many do."""

from __future__ import annotations

import functools
import math

from dynabackend_codegen.choices import Choices
from dynabackend_codegen.gpu.schedule.extents import (
    SizeClass,
    ceil_div,
    power_of_two_below,
    powers_of_two,
)
from dynabackend_codegen.gpu.schedule.grid import (
    PROGRAMS_PER_PROCESSOR,
    crosses,
    long_work,
    nodes_of,
)
from dynabackend_codegen.gpu.schedule.hoisting import count_programs, work_of
from dynabackend_codegen.gpu.schedule.stages import LoopMapping, has_fixed_order
from dynabackend_codegen.gpu.schedule.tiling import BUSY_SHARE, Hardware, Tiling
from dynabackend_codegen.ir.expr import Load, Reduce, Scan, loops_of
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.kernel import Nest, Store
from dynabackend_codegen.ir.traversal import postorder
from dynabackend_codegen.staging.names import labels

_SHORTEST_SPLIT = 256


def fusible_partials(own: list[Store], later: list[Store], grid: list[Var]) -> list[Reduce]:
    """Find reductions across programs whose partial results fit in the loops of `own`."""
    needed = set(nodes_of(own))
    spans = {loops_of(node) for node in needed} | {node.free for node in needed}
    fused: list[Reduce] = []
    for node in nodes_of(later):
        if not crosses(node, grid) or node in needed or has_fixed_order(node):
            continue
        assert isinstance(node, Reduce)
        inside = postorder(node.args)
        if (
            loops_of(node).issuperset(grid)
            and loops_of(node) in spans
            and not any(crosses(x, grid) or isinstance(x, Scan) for x in inside)
            and (not fused or node.free & set(grid) == fused[0].free & set(grid))
        ):
            fused.append(node)
    return fused


def choose_parts(
    tiling: Tiling,
    grid: list[Var],
    split: list[Var],
    sizes: SizeClass,
    gpu: Hardware,
    choices: Choices,
) -> dict[Var, Var]:
    tiles = {v: ceil_div(sizes.ceiling(v), b) for v, b in tiling.blocks.items()}
    programs = math.prod(tiles[var] for var in grid if var not in split)
    resident = PROGRAMS_PER_PROCESSOR // (2 if tiling.products else 1)
    resident *= 2 if tiling.has_private_rows and tiling.warps <= 2 else 1
    wanted = ceil_div(resident * gpu.arch.processors, programs)
    if tiling.products and tiling.warps >= 8:  # one program fills a processor, so a wave will do
        is_full = power_of_two_below(wanted // 2) * programs >= BUSY_SHARE * gpu.arch.processors
        wanted //= 2 if is_full and wanted > 2 else 1
    parts = {}
    for var, name in sorted(labels(split).items(), key=lambda item: -tiles[item[0]]):
        # With several terms to each part, what is left to finish always shrinks.
        most = power_of_two_below(min(tiles[var], sizes.ceiling(var) // 4))
        legal = functools.partial(powers_of_two, 1, most)
        count = choices.take(f"parts.{name}", min(power_of_two_below(wanted), most), legal)
        parts[var] = Var(count, f"{var.name}_part")
        wanted //= count
    return parts


def loop_length(
    var: Var, body: Nest, mappings: dict[Var, LoopMapping], sizes: SizeClass
) -> tuple[int, int]:
    """Return the steps and the terms of a loop, as far as programs can divide it."""
    length = 1 if var in body.scanned or var.limit else sizes.ceiling(var)
    return ceil_div(length, mappings[var].block), length


def long_reductions(
    body: Nest,
    tiling: Tiling,
    mappings: dict[Var, LoopMapping],
    sizes: SizeClass,
    gpu: Hardware,
    choices: Choices,
) -> list[Reduce]:
    """Return the innermost reductions that are to be split, lest processors be idle."""
    programs = count_programs(mappings, mappings, sizes)
    ample = programs * long_work(gpu)
    is_idle = programs * (2 if tiling.products else 1) <= gpu.arch.processors
    if any(mappings[v].is_looped for each in tiling.products.values() for v in each.sides):
        # Once it is split it can take larger tiles, which load less for each multiplication.
        is_idle |= programs < gpu.arch.processors and tiling.warps <= 4
    if tiling.has_private_rows:
        is_idle = programs < PROGRAMS_PER_PROCESSOR * gpu.arch.processors // 2
    is_idle &= work_of(body.stores, sizes) > ample
    stored = {var for store in body.stores for var in store.over}
    fewest_terms = gpu.machine.serial_points // 32  # beside a product, whose partials are large
    steps = lambda var: loop_length(var, body, mappings, sizes)[0]
    length = lambda var: loop_length(var, body, mappings, sizes)[1]

    def streams(node: Reduce) -> bool:
        loads = (x for x in postorder(node.args) if isinstance(x, Load))
        return any(load.free == loops_of(node) for load in loads)

    def can_split(node: Reduce) -> bool:
        if has_fixed_order(node):
            return False
        is_long = any(length(var) >= _SHORTEST_SPLIT or steps(var) >= 4 for var in node.over)
        return is_long if node.free <= stored else streams(node)

    def is_split(node: Reduce, name: str) -> bool:
        is_held = not any(mappings[var].is_looped for var in node.free)
        pays = (
            is_idle
            and (not tiling.products or sizes.points(node.over) >= fewest_terms)
            and (is_held or sizes.points(node.free) <= long_work(gpu))
            and sizes.work(postorder([node])) * 2 > ample // 4
            and (not node.free <= stored or any(steps(var) >= 4 for var in node.over))
            and can_split(node)
        )
        legal = lambda: (False, True) if can_split(node) else (False,)
        return choices.take(f"split_reduction.{name}", pays, legal)

    long = [node for node, name in labels(body.reductions).items() if is_split(node, name)]
    return [node for node in long if set(long).isdisjoint(postorder(node.args))]
