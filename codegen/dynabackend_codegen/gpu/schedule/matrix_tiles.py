"""Chooses the blocks around `tl.dot`, from the factors' types and what registers can hold."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from dynabackend_codegen.gpu.arch import GpuArch
from dynabackend_codegen.gpu.schedule.extents import SizeClass, ceil_div, power_of_two_above
from dynabackend_codegen.gpu.schedule.products import (
    SMALLEST_DOT_BLOCK,
    WIDEST_HELD,
    Precision,
    Product,
    factors,
    is_pairwise,
    precision_of,
    spread_side,
)
from dynabackend_codegen.ir.expr import Load, Reduce
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.traversal import postorder

# With fewer rows or other numbers of threads, Triton takes another matrix instruction.
_TENSOR_CORE_ROWS = 64
TENSOR_CORE_THREADS = (128, 256)
_DEEPEST_PIPELINE = 3


class Shape(NamedTuple):
    rows: int
    columns: int
    threads: int


# The best first. Each warp of a tensor-core tile takes 16 whole rows.
_TENSOR_CORE_SHAPES = [
    Shape(rows, columns, threads=2 * rows)
    for rows, columns in ((128, 128), (128, 64), (64, 64), (128, 32), (64, 32), (64, 16))
]
_PLAIN_SHAPES = [Shape(64, 64, 256), *(Shape(32, columns, 128) for columns in (64, 32, 16))]
# How many of a thread's 255 registers results may take. Factors take more of them where the matrix
# instruction cannot read shared memory, and most where there is none.
_REGISTERS_BESIDE_SHARED_FACTORS, _REGISTERS, _REGISTERS_WITHOUT_TENSOR_CORES = 160, 104, 48
_SPARE_SHARED_BYTES = 16 << 10  # for reductions and changes of layout


class MatrixTiles:
    def __init__(
        self,
        products: Mapping[Reduce, Product],
        order: Sequence[Var],
        sizes: SizeClass,
        arch: GpuArch,
        tensor_cores: Collection[Precision],
    ) -> None:
        """`order` is that of the tiles' axes."""
        self._products, self._sizes, self._arch = products, sizes, arch
        self._precisions = {node: precision_of(node, tensor_cores) for node in products}
        fast = [node for node in products if self._precisions[node] is not Precision.IEEE]
        self.uses_tensor_cores, self.is_crowded = bool(fast), False
        self._is_all_fast = len(fast) == len(products)
        self._is_chained = any(spread_side(*each) for each in products.items())
        # The tiles of pairs that a factor loads, such as a mask. They are pipelined too. A value
        # for each column weighs on registers as much, if its last block needs a mask.
        terms, self._biases = {product.terms for product in products.values()}, set[Load]()
        for node, product in products.items():
            factor, own, _ = spread_side(node, product) or (None, None, None)
            is_ragged = product.terms.extent % _TENSOR_CORE_SHAPES[0].columns != 0
            for x in postorder([factor] if factor is not None else []):
                is_ragged_row = is_ragged and x.free & terms == {product.terms}
                if isinstance(x, Load) and ({own, product.terms} <= x.free or is_ragged_row):
                    self._biases.add(x)
        first = {n: min(p.sides, key=order.index) for n, p in products.items() if p.sides}
        self._rows = set(first.values())
        axes = (var for product in products.values() for var in (*product.sides, product.terms))
        self.least = dict.fromkeys(axes, SMALLEST_DOT_BLOCK)
        # A few rows take the smaller instruction, unless other kernels must get the same bits.
        is_small = all(sizes.ceiling(var) <= SMALLEST_DOT_BLOCK for var in self._rows)
        is_small &= self._is_chained and not any(node.fixed_order for node in products)
        self.least |= {first[x]: _TENSOR_CORE_ROWS for x in fast if x in first and not is_small}
        is_all_half = {*self._precisions.values()} == {Precision.HALF}
        self._reads_shared_factors = arch.reads_shared_factors and is_all_half and not is_small

    def choose(
        self,
        inner: Collection[Var],
        other_tiles: int,
        is_enough: Callable[[Mapping[Var, int]], bool],
    ) -> tuple[dict[Var, int], Shape]:
        """Return the largest blocks that fit in registers and leave enough programs.

        `other_tiles` counts the tiles of pairs that reductions keep beside the products' own.
        """
        fixed = self._blocks_of_terms() | self._held_columns(inner)
        shapes = _TENSOR_CORE_SHAPES if self._is_all_fast else _PLAIN_SHAPES
        if self.uses_tensor_cores and not self._is_all_fast:
            shapes = [shape._replace(rows=_TENSOR_CORE_ROWS) for shape in shapes]
        is_held = any(
            p.terms in fixed and self._tiles(p.terms, fixed) == 1 for p in self._products.values()
        )
        is_online = any(node.reducer.rescaled_by for node in self._products)
        if not is_held and len(self._products) > 2:
            other_tiles += 1  # loops over features keep their addresses meanwhile
        # Held factors take much shared memory, but a softmax pays for each step that it rescales.
        if is_held and (self._biases or not (is_online and self._reads_shared_factors)):
            shapes = [s for s in shapes if s.columns < 128]
        if self._is_chained and self._is_all_fast:  # further warps would only repeat the same rows
            most = max(_TENSOR_CORE_ROWS, *map(self._whole, self._rows))
            shapes = [s for s in shapes if s.rows <= most]
        if self._is_chained and not self._is_all_fast and self._arch.name not in ("90", "100"):
            shapes = [s for s in shapes if s.columns < 64]  # the assembler spills the factors
        if not self._arch.has_tensor_cores and max(fixed.values(), default=0) > 64:
            shapes = [Shape(32, 16, 256)]  # with fewer threads, widened half floats spill
        options = [(self._blocks(fixed, shape), shape) for shape in shapes]
        fitting = [each for each in options if self._fits(*each, other_tiles)]
        self.is_crowded, fitting = not fitting, fitting or options[-1:]
        fewest_rows = min(fitting, key=lambda each: max(each[1].rows, shapes[0].rows // 2))
        wanted = fitting[: fitting.index(fewest_rows)]
        return next((each for each in wanted if is_enough(each[0])), fewest_rows)

    def pipelining(self, blocks: Mapping[Var, int], looped: Collection[Var]) -> int:
        """Return for how many steps of a loop the factors fit in shared memory."""
        once, each_step = _SPARE_SHARED_BYTES, 0
        users = {factor: node for node in self._products for factor in factors(node)}
        for factor, node in users.items():
            size = factor.dtype.itemsize * math.prod(blocks[var] for var in factor.free)
            is_half = self._precisions[node] is Precision.HALF
            if isinstance(factor, Load) and not factor.free.isdisjoint(looped):
                each_step += size
                once += size * (not is_half)  # only half types can be read transposed
            elif not (is_half and is_pairwise(factor, node.over[0])):
                once += size
        each_step += sum(
            x.dtype.itemsize * math.prod(map(blocks.__getitem__, x.free)) for x in self._biases
        )
        room = self._arch.shared_bytes - once
        return max(1, min(_DEEPEST_PIPELINE, room // max(each_step, 1)))

    def _tiles(self, var: Var, blocks: Mapping[Var, int]) -> int:
        return ceil_div(self._sizes.ceiling(var), blocks[var])

    def _whole(self, var: Var) -> int:
        return max(power_of_two_above(self._sizes.ceiling(var)), self.least[var])

    def _blocks_of_terms(self) -> dict[Var, int]:
        """Return the blocks of the variables that products only sum over."""
        sides = {var for product in self._products.values() for var in product.sides}
        blocks: dict[Var, int] = {}
        is_shared = self._is_chained and self._arch.reads_shared_factors
        for node, (_, _, terms) in self._products.items():
            precision = self._precisions[node]
            is_held = precision.holds_terms(self._sizes.ceiling(terms), is_shared)
            if is_held and not _streams(node, terms):
                blocks[terms] = self._whole(terms)
            elif terms not in sides:
                blocks.setdefault(terms, precision.value)
        return blocks

    def _held_columns(self, inner: Collection[Var]) -> dict[Var, int]:
        """Return the axes along which another block would compute a costly factor again."""
        spread = filter(None, (spread_side(*each) for each in self._products.items()))
        return {v: min(self._whole(v), WIDEST_HELD) for _, _, v in spread if v in inner}

    def _blocks(self, fixed: Mapping[Var, int], shape: Shape) -> dict[Var, int]:
        wanted = {var: shape.rows if var in self._rows else shape.columns for var in self.least}
        blocks = {var: min(block, self._whole(var)) for var, block in wanted.items()} | dict(fixed)
        return {var: max(block, self.least[var]) for var, block in blocks.items()}

    def _fits(self, blocks: Mapping[Var, int], shape: Shape, other_tiles: int) -> bool:
        results = [p.sides for p in self._products.values() if p.column is not None]
        elements = sum(math.prod(blocks[var] for var in sides) for sides in results)
        registers = _REGISTERS if self._is_all_fast else _REGISTERS_WITHOUT_TENSOR_CORES
        if self._reads_shared_factors:
            registers = _REGISTERS_BESIDE_SHARED_FACTORS
            # A softmax, or a sum beside a chain of products, works on their tile in place.
            is_online = any(node.reducer.rescaled_by for node in self._products)
            other_tiles = max(other_tiles - (is_online or self._is_chained), 0)
        elif self._is_chained:
            other_tiles = max(other_tiles, 1)
        elements += other_tiles * shape.rows * shape.columns
        return elements <= registers * shape.threads


def _streams(node: Reduce, terms: Var) -> bool:
    """Return whether the terms are the columns of a tile of pairs, rather than features."""
    return bool(node.reducer.rescaled_by) or any(is_pairwise(x, terms) for x in node.args)
