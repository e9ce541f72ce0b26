"""Chooses block sizes. Blocks double, the most profitable first, until tiles are full."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from dynabackend_codegen.choices import Choices
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.gpu.arch import GpuArch
from dynabackend_codegen.gpu.schedule.extents import (
    SizeClass,
    ceil_div,
    power_of_two_above,
    power_of_two_below,
    powers_of_two,
)
from dynabackend_codegen.gpu.schedule.matrix_tiles import TENSOR_CORE_THREADS, MatrixTiles
from dynabackend_codegen.gpu.schedule.products import (
    SMALLEST_DOT_BLOCK,
    Precision,
    Product,
    must_be_product,
    product_axes,
    spread_side,
)
from dynabackend_codegen.gpu.schedule.stages import (
    ORDERED_LANES,
    LoopMapping,
    MappingKind,
    Stage,
    has_fixed_order,
)
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.expr import Apply, Expr, Load, Reduce, Scan, loops_of
from dynabackend_codegen.ir.index import Index, Quotient, Var
from dynabackend_codegen.ir.kernel import Nest, Store
from dynabackend_codegen.ir.sizes import is_static
from dynabackend_codegen.ir.traversal import Rewriter, postorder
from dynabackend_codegen.staging.names import labels
from dynabackend_codegen.staging.softmax import in_two_passes

BUSY_SHARE = 0.9  # of the processors; large tiles gain more than the idle rest loses
_THREADS = 128
_MOST_THREADS = 512
_REGISTERS_FOR_TILES = 64  # of a thread's 128 or more; the rest go on addresses and temporaries
_CACHE_LINE_BYTES = 128
_VECTOR_BYTES = 16
_LONGEST_ADJACENT_STRIDE = 8
_LARGEST_TILE = 1 << 15  # elements; a larger one would not fit in a program's registers

Loops = Collection[Var]


@dataclass(frozen=True)
class Hardware:
    """Describes the GPU to the scheduler."""

    arch: GpuArch
    machine: Machine
    allow_tf32: bool = False

    @property
    def tensor_cores(self) -> list[Precision]:
        """Return the kinds of product that run on tensor cores."""
        uses_tf32 = self.allow_tf32 and self.arch.has_tf32
        return [Precision.HALF] * self.arch.has_tensor_cores + [Precision.TF32] * uses_tf32


@dataclass(frozen=True)
class Tiling:
    blocks: dict[Var, int]  # outermost first
    warps: int
    scope: str
    products: Mapping[Reduce, Product]
    pipelining: int | None
    by_lanes: Collection[Var]
    is_crowded: bool  # the products' results do not fit in registers, even with the least blocks
    has_private_rows: bool

    def mappings(
        self, sizes: SizeClass, grid: Collection[Var], parts: Mapping[Var, Var]
    ) -> dict[Var, LoopMapping]:
        """Say how each variable runs. `parts` gives the part's number for each that is split."""
        mappings = {part: LoopMapping(MappingKind.GRID, 1) for part in parts.values()}
        for var, block in self.blocks.items():
            if var in parts:
                kind = MappingKind.SPLIT
            elif block >= sizes.ceiling(var):
                kind = MappingKind.WHOLE
            else:
                kind = MappingKind.GRID if var in grid else MappingKind.LOOP
            mappings[var] = LoopMapping(kind, block, parts.get(var), var in self.by_lanes)
        return mappings

    def stage(self, stores: Iterable[Store], mappings: dict[Var, LoopMapping]) -> Stage:
        """Return the stage of `stores`. A softmax over a row that it holds takes two passes."""

        def expand_if_held(node: Expr) -> Expr:
            if not (isinstance(node, Reduce) and node.reducer.rescaled_by):
                return node
            is_looped = any(mappings[var].is_looped for var in node.over)
            return node if is_looped else in_two_passes(node)

        new = Rewriter(after=expand_if_held)
        stores = (replace(s, index=new.index(s.index), value=new.expr(s.value)) for s in stores)
        return Stage(Nest(tuple(stores), ()), mappings, self.warps, self.scope, self.pipelining)


def adjacent_variable(index: Index) -> Var | None:
    """Return the variable along which `index` is contiguous or nearly so, if there is one."""
    near = [
        (abs(step), atom)
        for atom, step in index.terms
        if is_static(step) and abs(step) <= _LONGEST_ADJACENT_STRIDE
    ]
    for _, atom in sorted(near, key=lambda term: term[0]):
        var = adjacent_variable(atom.dividend) if isinstance(atom, Quotient) else atom
        if isinstance(var, Var):
            return var
    return None


def is_sequential(node: Reduce, sizes: SizeClass) -> bool:
    """Return whether `node` adds one term at a time to a tile of results.

    That suits a sum over the features of point pairs, whose tile is large without them.
    """
    if has_fixed_order(node) and (len(node.over) != 1 or not node.reducer.prim):
        return True
    if node.reducer not in (reducers.SUM, reducers.DOT) or product_axes(node, sizes):
        return False
    inside = postorder(node.args)
    tiled = (x for x in inside if isinstance(x, Scan) or product_axes(x, sizes))
    if any(not x.free.isdisjoint(node.over) for x in tiled):
        return False
    terms = sizes.points(node.over)
    points = {var for var in node.free if sizes.ceiling(var) > max(terms // 4, SMALLEST_DOT_BLOCK)}
    return len(points) > 1 and not any(isinstance(x, Load) and x.free >= points for x in inside)


def choose_tiling(
    nest: Nest, grid: Loops, split: Loops, sizes: SizeClass, gpu: Hardware, choices: Choices
) -> Tiling:
    return _Tiler(nest, grid, split, sizes, gpu).choose(choices)


class _Tiler:
    def __init__(
        self, nest: Nest, grid: Loops, split: Loops, sizes: SizeClass, gpu: Hardware
    ) -> None:
        self._nest, self._sizes, self._gpu = nest, sizes, gpu
        self._grid = [var for var in grid if var not in split]
        self._split = list(split)
        self._inner = [v for v in nest.variables if v not in grid and v not in split]
        self._blocks = dict.fromkeys([*self._grid, *self._split, *self._inner], 1)
        self._reductions = nest.reductions
        self._sequential = {
            var for node in self._reductions if is_sequential(node, sizes) for var in node.over
        }.difference(grid, split)
        ordered = [n for n in self._reductions if has_fixed_order(n) and not must_be_product(n)]
        # These take one value at a time, whatever a policy says.
        self._untiled = {var for node in ordered for var in node.over} & self._sequential
        counting = {outer for var in nest.variables if var.limit for outer in var.limit.free}
        self._sequential, self._untiled = self._sequential | counting, self._untiled | counting
        self._products = self._find_matrix_products()
        self._ordered = {node.over[0] for node in ordered if len(node.over) == 1}
        # The other sums of fixed order take one term for each of their lanes.
        self._pinned = {
            var: min(ORDERED_LANES, power_of_two_above(sizes.ceiling(var)))
            for var in self._ordered - self._untiled
        }
        # The sets of variables that some tile spans. A matrix product never forms its terms.
        self._spaces = {n.free if n in self._products else loops_of(n) for n in nest.nodes}
        self._spaces.update(frozenset(store.over) for store in nest.stores)
        self._largest = max(map(sizes.points, self._spaces))
        self._streams = self._find_streams()
        self._lanes = self._find_lanes()
        self._order = sorted(self._blocks, key=lambda var: var in self._lanes[:1])
        self._order.sort(key=lambda var: var not in self._split and var not in self._grid)
        self._private = self._find_private_rows()
        self._order.sort(key=lambda var: var is self._private)
        self._matrices = MatrixTiles(self._products, self._order, sizes, gpu.arch, gpu.tensor_cores)
        self._pinned = {v: max(b, self._matrices.least.get(v, 1)) for v, b in self._pinned.items()}
        self._blocks |= self._pinned

    def choose(self, choices: Choices) -> Tiling:
        threads = self._tile_matrices() if self._products else 0
        threads = self._tile_private_rows(self._private) if self._private else threads
        per_thread = 0 if threads else self._tile_elements()
        for var, name in labels(self._blocks).items():
            self._blocks[var] = choices.take(f"block.{name}", self._blocks[var], self._legal(var))
        if not threads:
            threads = min(max(self._tile() // per_thread, 1), _MOST_THREADS)
            threads = max(threads, _THREADS) if self._tile() >= _THREADS else threads
        warp, is_fast = self._gpu.arch.warp_size, self._matrices.uses_tensor_cores
        fewest, most = TENSOR_CORE_THREADS if is_fast else (warp, _MOST_THREADS)
        legal = functools.partial(powers_of_two, fewest // warp, most // warp)
        warps = choices.take("warps", ceil_div(threads, warp), legal)

        blocks, pipelining = {var: self._blocks[var] for var in self._order}, None
        if self._products:
            looped = [var for var in (*self._split, *self._inner) if self._tiles(var) > 1]
            deepest = self._matrices.pipelining(blocks, looped)
            pipelining = choices.take("pipelining", deepest, lambda: range(1, deepest + 1))
        single = (self._ordered & self._untiled) - self._nest.scanned
        by_lanes = {var for var in single if self._sizes.ceiling(var) > ORDERED_LANES}
        traits = self._matrices.is_crowded, self._private is not None
        return Tiling(blocks, warps, choices.prefix, self._products, pipelining, by_lanes, *traits)

    def _legal(self, var: Var) -> Callable[[], list[int]]:
        """Return a function that lists the legal blocks of `var`, given the others as they are."""
        if var in self._untiled or var in self._pinned:
            return lambda: [self._pinned.get(var, 1)]
        most = min(self._fitting(var, _LARGEST_TILE), power_of_two_above(self._sizes.ceiling(var)))
        return functools.partial(powers_of_two, self._matrices.least.get(var, 1), most)

    def _find_matrix_products(self) -> dict[Reduce, Product]:
        """Give axes to as many products as can agree on them. A batch variable is not tiled.

        Those that must be products choose first, from the outermost in. Staging moves any of them
        that is left out to an earlier stage.
        """
        products: dict[Reduce, Product] = {}
        tiled: set[Var] = set()
        batches: set[Var] = set()
        required = [node for node in reversed(self._reductions) if must_be_product(node)]
        for node in dict.fromkeys([*required, *self._reductions]):
            product = product_axes(
                node, self._sizes, batches if node in required else self._sequential
            )
            if product is None:
                continue
            axes = {*product.sides, product.terms}
            batch = loops_of(node) - axes
            if batch.isdisjoint(tiled):
                products[node] = product
                tiled |= axes
                batches |= batch
                self._sequential = (self._sequential | batch) - axes
                self._untiled = (self._untiled | batch) - axes
        return products

    def _find_streams(self) -> list[tuple[Index, int]]:
        """Find the accesses that touch new memory at nearly every point, with element sizes."""
        accesses = [(n.index, n.dtype.itemsize) for n in self._nest.loads]
        accesses += [(store.index, store.buffer.dtype.itemsize) for store in self._nest.stores]
        return [a for a in accesses if self._sizes.points(a[0].free) * 8 > self._largest]

    def _find_lanes(self) -> list[Var]:
        """Find the variables along which memory is contiguous, those with most traffic first."""
        traffic: Counter[Var] = Counter()
        for index, itemsize in self._streams:
            var = adjacent_variable(index)
            if var is not None and var not in self._sequential:
                traffic[var] += itemsize * self._sizes.points(index.free)
        return [var for var, _ in traffic.most_common()]

    def _find_private_rows(self) -> Var | None:
        """Find the rows of a softmax or a top-k over pairs, if each thread can have its own.

        A thread then finds the best of several terms without asking any other.
        """
        outer = [node for node in self._reductions if self._sequential.isdisjoint(node.over)]
        terms = {var for node in outer for var in node.over}
        if len(terms) != 1 or self._streams or self._products or self._pinned:
            return None
        is_online = all(x.reducer.rescaled_by or x.reducer.is_running_max for x in outer)
        is_online &= any(x.reducer.rescaled_by for x in outer)
        is_online &= terms == {*self._split, *self._inner} - self._sequential
        if not (is_online or all(node.reducer.of_entries for node in outer)):
            return None
        rows = (var for var in self._grid if all(var in node.free for node in outer))
        found = max(rows, key=self._sizes.ceiling, default=None)
        return found if found and self._sizes.ceiling(found) >= self._gpu.arch.warp_size else None

    def _tile_private_rows(self, rows: Var) -> int:
        """Sets blocks whose last axis spans all threads, and returns the number of those."""
        sums = sum(bool(node.reducer.rescaled_by) for node in self._reductions)
        # One warp can tell whether any of its rows has a new best term without a barrier.
        warp, count = self._gpu.arch.warp_size, self._sizes.ceiling(rows)
        block = max(min(power_of_two_below(count // 2), 4 * _THREADS), warp) if sums else warp
        self._blocks[rows], threads = block, max(block // 4, warp)
        terms = {var for node in self._reductions for var in node.over}
        for var in self._blocks:
            if var in terms:
                loads = sum(var in x.free for x in self._nest.loads)
                most = min(8 if sums <= 2 else 4, _REGISTERS_FOR_TILES // max(loads, 1))
                self._grow(var, power_of_two_below(most), _LARGEST_TILE)
            elif not any(var in node.free for node in self._reductions):
                self._grow(var, 32, _LARGEST_TILE)  # the ranks of a top-k
        return threads

    def _tile_matrices(self) -> int:
        """Sets blocks around `tl.dot`, and returns the number of threads."""

        def is_enough(blocks: Mapping[Var, int]) -> bool:
            self._blocks |= {var: n for var, n in blocks.items() if var not in self._pinned}
            return self._programs() >= BUSY_SHARE * self._gpu.arch.processors

        pairs = {frozenset(p.sides) for p in self._products.values() if p.column is not None}
        states = {n.picking(0) for n in self._reductions if any(s <= loops_of(n) for s in pairs)}
        others = states - self._products.keys()
        kept = sum(len(node.initial) > 2 or has_fixed_order(node) for node in others) + bool(others)
        if not any(spread_side(*each) for each in self._products.items()):
            # A thread holds two rows of a tile, so a value for each column takes half as much.
            columns = {max(sides, key=self._order.index) for sides in pairs}
            tiles = (n for n in self._nest.nodes if any(sides <= n.free for sides in pairs))
            vectors = {x for n in tiles if isinstance(n, Apply) for x in n.args if x.free}
            kept += sum(len(x.free) == 1 and x.free <= columns for x in vectors) // 2
        blocks, shape = self._matrices.choose(self._inner, kept, is_enough)
        is_enough(blocks)
        limit = shape.threads * 8
        for var in reversed(self._blocks):
            if var not in blocks:
                self._grow(var, limit, limit)
        return shape.threads

    def _tile_elements(self) -> int:
        """Sets blocks for elementwise work and reductions, and returns the elements per thread."""
        most_per_thread = power_of_two_below(_REGISTERS_FOR_TILES // self._live_tiles())
        narrowest = min((itemsize for _, itemsize in self._streams), default=4)
        usual = 16 if self._reductions and self._streams else 8
        # Whole vectors are of no use to a thread that mostly takes the fields of records.
        fewest = 1 if 2 * self._scattered() > len(self._streams) else _VECTOR_BYTES
        per_thread = max(min(usual, most_per_thread), fewest // max(narrowest, 2))
        limit = power_of_two_below(per_thread * _THREADS)
        line = _CACHE_LINE_BYTES // narrowest
        longest_row = max(most_per_thread, 4) * _MOST_THREADS

        for var in self._lanes:
            self._grow(var, line, max(limit, line * 32))
        inner = self._lanes_first(self._inner)
        for var in inner:
            if self._streams:
                self._hold_whole(var, longest_row)
            elif all(var not in node.over for node in self._reductions):
                self._grow(var, 64, limit)  # channels, which share the values of each pair
        if not inner and not self._split:
            for var in self._lanes[:1]:
                self._grow(var, 4 * line, limit)
        reusing = self._find_reusing()
        for var in reusing:
            self._grow(var, 8 if self._streams else 32, limit)
        fill = [*inner, *self._split]
        for var in [*fill, *self._lanes_first(self._grid)]:
            self._grow(var, limit, limit)

        spreadable = [var for var in (*self._grid, *self._split) if var not in self._lanes]
        if self._spread(spreadable, 1 if self._streams else 8):
            for var in inner:
                self._grow(var, limit, limit)
        stored = {var for store in self._nest.stores for var in store.over}
        for var in stored.intersection(self._lanes[:1], *(x.over for x in self._reductions)):
            if self._reductions and var in inner and self._tiles(var) > 8:
                # Few rows are then in flight, so the second pass finds each in the cache.
                self._grow(var, 4 * limit, 4 * limit)
        if self._programs() < 4 * self._gpu.arch.processors and self._streams:
            for var in fill:  # few programs need more loads in flight each
                if self._tiles(var) > 8 and (var in self._lanes or var in self._inner):
                    self._grow(var, 2 * limit, 2 * limit)
        elif self._streams and self._inner and per_thread <= 8:
            for var in self._split:  # its programs are few too, whatever its blocks are
                self._grow(var, 2 * limit, 2 * limit)
        return per_thread

    def _live_tiles(self) -> int:
        """Estimate how many 32-bit tiles are in registers at once."""
        held = {*self._nest.loads, *(node.picking(0) for node in self._reductions)}
        large = [n for n in held if self._sizes.points(loops_of(n)) * 8 > self._largest]
        # Elements that are not neighbours need an address each.
        return 1 + sum(ceil_div(node.dtype.itemsize, 4) for node in large) + 2 * self._scattered()

    def _scattered(self) -> int:
        return sum(all(step != 1 for _, step in index.terms) for index, _ in self._streams)

    def _find_reusing(self) -> list[Var]:
        """Find the variables along which a tile reuses loads or costly values, best first."""
        saved: Counter[Var] = Counter()
        for node in self._nest.nodes:
            cost = node.prim.cost if isinstance(node, Apply) else 4 * isinstance(node, Load)
            if node.free and (not self._lanes or self._lanes[0] in node.free):
                for var in self._blocks:
                    if cost >= 4 and any(node.free < s and var in s for s in self._spaces):
                        saved[var] += int(cost) * (var not in node.free)
        ranked = [var for var, gain in saved.most_common() if gain]
        return sorted(ranked, key=lambda var: var in self._inner)

    def _lanes_first(self, variables: list[Var]) -> list[Var]:
        return sorted(reversed(variables), key=lambda var: var not in self._lanes)

    def _tile(self, spaces: Iterable[frozenset[Var]] | None = None) -> int:
        spaces = self._spaces if spaces is None else spaces
        return max(math.prod(self._blocks[var] for var in space) for space in spaces)

    def _room(self, var: Var, limit: int) -> int:
        return 1 if var in self._sequential or var in self._pinned else self._fitting(var, limit)

    def _fitting(self, var: Var, limit: int) -> int:
        """Return the largest block of `var` that keeps its tiles within `limit` elements."""
        return limit * self._blocks[var] // self._tile(s for s in self._spaces if var in s)

    def _grow(self, var: Var, most: int, limit: int) -> None:
        extent = self._sizes.ceiling(var)
        block = min(most, self._room(var, limit), power_of_two_above(extent))
        while 32 < block < extent and -extent % block > extent // 8:
            block //= 2  # too much of the last block would be idle
        self._blocks[var] = max(self._blocks[var], block)

    def _hold_whole(self, var: Var, limit: int) -> None:
        block = power_of_two_above(self._sizes.ceiling(var))
        if block <= self._room(var, limit):
            self._blocks[var] = block

    def _tiles(self, var: Var) -> int:
        return ceil_div(self._sizes.ceiling(var), self._blocks[var])

    def _programs(self) -> int:
        return math.prod(self._tiles(var) for var in (*self._grid, *self._split))

    def _spread(self, variables: list[Var], least: int) -> bool:
        """Halve blocks until every processor has programs, and return whether any changed."""
        work = max(self._largest, self._sizes.work(self._reductions))
        # A program with less than half of the serial work is not worth dividing.
        wanted = min(2 * self._gpu.arch.processors, 2 * work // self._gpu.machine.serial_points)
        before = self._programs()
        for var in variables:
            while self._programs() < wanted and self._blocks[var] > least:
                self._blocks[var] //= 2
        return self._programs() > before
