"""Finds the values that a stage should load from scratch memory, and not compute itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence

from dynabackend_codegen.choices import Choices
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.gpu.schedule.extents import SizeClass, ceil_div
from dynabackend_codegen.gpu.schedule.products import (
    WIDEST_HELD,
    factors,
    is_pairwise,
    must_be_product,
    spread_side,
)
from dynabackend_codegen.gpu.schedule.stages import LoopMapping, MappingKind
from dynabackend_codegen.gpu.schedule.tiling import Tiling, adjacent_variable
from dynabackend_codegen.ir.expr import Buffer, Check, Expr, Load, Reduce, Scan, loops_of
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.kernel import Nest, Store
from dynabackend_codegen.ir.reducers import DOT, SUM
from dynabackend_codegen.ir.traversal import postorder
from dynabackend_codegen.staging.names import labels
from dynabackend_codegen.staging.softmax import unwidened

_MOST_FEATURES_IN_PLACE = 8
_READS_WORTH_A_COPY = 128
_TILES_WORTH_A_COPY = 4
CACHES_OF_SCRATCH = 16


def work_of(stores: Sequence[Store], sizes: SizeClass) -> int:
    """Count the terms of reductions and the stored elements."""
    nodes = postorder(operand for store in stores for operand in store.operands)
    return sum(sizes.points(store.over) for store in stores) + sizes.work(nodes)


def count_programs(
    mappings: Mapping[Var, LoopMapping], along: Iterable[Var], sizes: SizeClass
) -> int:
    divided = [var for var in along if mappings[var].kind is MappingKind.GRID]
    return math.prod(ceil_div(sizes.ceiling(var), mappings[var].block) for var in divided)


def required(body: Nest, tiling: Tiling, mappings: dict[Var, LoopMapping]) -> list[Expr]:
    """Find the values that a stage with these blocks cannot compute."""
    return outermost(body, lambda node: _cannot_stay(node, tiling, mappings))


def _cannot_stay(node: Expr, tiling: Tiling, mappings: dict[Var, LoopMapping]) -> bool:
    if not isinstance(node, Scan):
        return must_be_product(node) and node not in tiling.products
    # A running total is carried by the one loop around it, within one program.
    kind = mappings[node.along].kind
    loops = [var for var in node.free if mappings[var].is_looped]
    return kind in (MappingKind.GRID, MappingKind.SPLIT) or (
        kind is MappingKind.LOOP and len(loops) > 1
    )


def outermost(body: Nest, is_wanted: Callable[[Expr], bool]) -> list[Expr]:
    found: list[Expr] = []

    def stops(node: Expr) -> bool:
        found.extend([node] if is_wanted(node) else [])
        return node in found

    postorder((x for store in body.stores for x in store.operands), stops)
    return found


class Hoister:
    def __init__(self, sizes: SizeClass, machine: Machine, scratch: Container[Buffer]) -> None:
        self._sizes, self._machine, self._scratch = sizes, machine, scratch
        # All programs together repeat so many terms in the time of a launch.
        self._free_repeated_work = machine.serial_points * 8

    def early(
        self,
        body: Nest,
        tiling: Tiling,
        mappings: dict[Var, LoopMapping],
        partials: Collection[Expr],
        choices: Choices,
    ) -> list[Expr]:
        """Find the values that an earlier stage must compute, or that are costly to repeat."""
        allowance = max(work_of(body.stores, self._sizes) // 4, self._free_repeated_work)
        names = labels(body.reductions)

        def is_repeated(node: Expr) -> bool:
            if not isinstance(node, Reduce) or node in partials:
                return False
            covered = node.free.union(filter(None, (mappings[var].part for var in node.free)))
            repeats = count_programs(mappings, set(mappings) - covered, self._sizes) - 1
            # In a product's loop, a sum for each term would hold up the matrix units.
            looped = [var for var in node.free if mappings[var].is_looped]
            stalls = looped and not any(is_pairwise(node, var) for var in looped)
            limit = self._free_repeated_work if stalls and tiling.products else allowance
            is_costly = self._sizes.work(postorder([node])) * repeats > limit
            return repeats > 0 and choices.flag(f"hoist.{names[node]}", is_costly)

        early = outermost(body, lambda x: _cannot_stay(x, tiling, mappings) or is_repeated(x))
        return (
            early
            or self._checks(body, tiling)
            or self._summed_results(body, tiling, choices)
            or self._repeated_factors(tiling, mappings, choices)
        )

    def _checks(self, body: Nest, tiling: Tiling) -> list[Expr]:
        """Find the checks of single rows beside a product, which an assertion would serialise."""
        pairs = [set(product.sides) for product in tiling.products.values() if product.column]
        is_per_row = lambda x: (
            not any(sides <= loops_of(y) for y in postorder([x]) for sides in pairs)
        )
        return outermost(body, lambda x: isinstance(x, Check) and is_per_row(x)) if pairs else []

    def _summed_results(self, body: Nest, tiling: Tiling, choices: Choices) -> list[Expr]:
        """Find the terms of a sum of products over pairs, as of the heads that share keys.

        Registers cannot hold both the sum and the product's own result.
        """
        results = {x for x, product in tiling.products.items() if spread_side(x, product)}
        found = [
            unwidened(node.args[0])
            for node in body.reductions
            if node.reducer is SUM
            if any(
                x.free == loops_of(node) and node.free.issuperset(tiling.products[x].sides)
                for x in postorder(node.args)
                if x in results
            )
        ]
        return found if found and choices.flag("save_terms", self._fits(found[0])) else []

    def _repeated_factors(
        self, tiling: Tiling, mappings: dict[Var, LoopMapping], choices: Choices
    ) -> list[Expr]:
        """Find the factors of products that many tiles would each compute from memory."""
        found = []
        for node, product in tiling.products.items():
            others = product.sides[::-1] if product.column else []
            for factor, other in zip(factors(node), others, strict=False):
                loads = (x for x in postorder([factor]) if isinstance(x, Load) and x is not factor)
                is_exponent = node.reducer.rescaled_by and factor is node.args[0]
                if is_exponent or not any(load.free >= factor.free for load in loads):
                    continue
                is_kept = mappings[other].kind is MappingKind.LOOP and not any(
                    mappings[var].is_looped for var in factor.free
                )
                tiles = ceil_div(self._sizes.ceiling(other), mappings[other].block)
                pays = tiles >= _TILES_WORTH_A_COPY and not (
                    is_kept or is_pairwise(factor, product.terms)
                )
                found.append((factor, pays))
        names = labels(dict(found))
        return [x for x, pays in found if choices.flag(f"save_factor.{names[x]}", pays)]

    def _fits(self, value: Expr) -> bool:
        size = self._sizes.points(value.free) * value.dtype.itemsize
        return size <= CACHES_OF_SCRATCH * self._machine.cache_bytes

    def wide_factor(self, whole: Nest, tiling: Tiling, choices: Choices) -> list[Expr]:
        """Find a pairwise factor that each block of a wide product's columns would compute again.

        Planning runs one that is too large for scratch memory in a loop over chunks of its rows.
        """
        for node, product in tiling.products.items() if not whole.updated_in_place else ():
            spread = spread_side(node, product) if node.reducer is DOT else None
            if spread and self._sizes.ceiling(spread[2]) > WIDEST_HELD:
                factor = spread[0]
                if choices.flag("wide_factor", self._fits(factor)):
                    # Where a reduction reads the result, both of its passes would compute that.
                    is_reduced = any(node in postorder(x.args) for x in whole.reductions)
                    return [node if is_reduced else factor]
        return []

    def strided_features(
        self, body: Nest, mappings: dict[Var, LoopMapping], choices: Choices
    ) -> list[Expr]:
        """Find the strided loads that are repeated so often that a transposed copy pays."""
        work, sizes = work_of(body.stores, self._sizes), self._sizes
        is_large, pays = self._free_repeated_work * _READS_WORTH_A_COPY < work, {}
        for load in (x for x in body.loads if x.buffer not in self._scratch):
            feature = adjacent_variable(load.index)
            if feature is None or all(mappings[var].block == 1 for var in load.free):
                continue
            if (mappings[feature].kind, mappings[feature].block) == (MappingKind.LOOP, 1):
                count, points = sizes.ceiling(feature), sizes.points(load.free)
                is_reused = is_large and points * _READS_WORTH_A_COPY <= work
                pays[load] = is_reused and _MOST_FEATURES_IN_PLACE < count <= points // count
        return [x for x, name in labels(pays).items() if choices.flag(f"transpose.{name}", pays[x])]
