"""Blocks a matrix product or a convolution for the caches.

One factor is loaded as vectors, in *panels* that are a register tile wide. The other is broadcast,
a few *rows* at a time. Either the panels or the rows are the outer loop, and what the inner loop
walks must stay in a cache. Where it would not, rows, columns and terms are split into blocks.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dynabackend_codegen.cost.access import access_cost, contiguous_variable
from dynabackend_codegen.cost.work import operation_cost
from dynabackend_codegen.cpu.schedule.mapping import SHORT_EXTENT, choose_product_lane
from dynabackend_codegen.cpu.schedule.setting import Setting
from dynabackend_codegen.cpu.schedule.splitting import split_loop
from dynabackend_codegen.cpu.schedule.stage import MANY_TASKS, Stage
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dots import WORD_DOTS, is_dot
from dynabackend_codegen.ir.expr import Apply, Check, Expr, Load, Reduce, load
from dynabackend_codegen.ir.index import Var, unflatten
from dynabackend_codegen.ir.kernel import Nest, Store
from dynabackend_codegen.ir.sizes import Size, block_count, is_nonnegative, is_static, product
from dynabackend_codegen.ir.traversal import Rewriter, postorder
from dynabackend_codegen.staging.partials import in_blocks
from dynabackend_codegen.staging.scratch import Scratch
from dynabackend_codegen.staging.softmax import unwidened

_TERMS_IN_A_BLOCK = 256  # a panel of this many terms stays in the first cache
_NARROW_BLOCK = 128  # so many columns still repay reading the rows again
_ROWS_FOR_A_PANEL = 384  # beside so many rows, packing a panel again costs little
_SHARED_CACHE_BYTES = 4 << 20
_FAR_BYTES = 1024  # terms this far apart fall into few sets of a cache, and onto many pages
_TILE_ROWS = 6
_NARROWEST_GROUP = 3  # so many channels of a grouped convolution repay packing its weights
_RUN = 16
_WIDE_PANEL = 64  # beside so many columns, converting a row again costs next to nothing
_PANELS_FOR_A_COPY = 8
LONG_EPILOGUE = 15  # in simple instructions
_TASKS_FOR_A_CORE = 8
_FEW_TERMS = 32  # with fewer, finding a row by division or adding a block's sums costs too much


@dataclass(frozen=True)
class _Product:
    nest: Nest
    total: Reduce
    lane: Var
    panel: Expr
    row: Expr

    @staticmethod
    def of(nest: Nest, lane: Var) -> _Product:
        (total,) = nest.reductions
        panel, row = sorted(total.args, key=lambda x: (lane not in x.free, len(x.free)))
        return _Product(nest, total, lane, panel, row)

    def _kept(self, wanted: frozenset[Var]) -> list[Var]:
        return [var for var in self.nest.stores[0].over if var in wanted and var is not self.lane]

    @property
    def rows(self) -> list[Var]:
        """The variables that share a panel. One that is contiguous comes last, to be tiled."""
        adjacent = {contiguous_variable(node.index) for node in _loads(self.row)}
        rows = self._kept(self.total.free - self.panel.free - self.nest.counters)
        return sorted(rows, key=adjacent.__contains__)

    @property
    def columns(self) -> list[Var]:
        return [*self._kept(self.total.free - self.row.free - self.nest.counters), self.lane]

    @property
    def batch(self) -> list[Var]:
        return self._kept(self.panel.free & self.row.free | self.nest.counters)


def block_product(nest: Nest, setting: Setting) -> Stage | None:
    """Return the stage of a nest that is one product with an epilogue, or else None."""
    sizes, reductions = setting.sizes, nest.reductions
    total = reductions[0] if len(reductions) == 1 else None
    if (
        total is None
        or not (is_dot(total) and (total.dtype.is_float or total.reducer in WORD_DOTS))
        or sizes.points(total.over) <= SHORT_EXTENT
        or any(set(store.over) != total.free for store in nest.stores)
        or any(isinstance(node, Check) for node in postorder([total]))
        or not all(map(_loads, total.args))
    ):
        return None
    own = [sizes.points(total.free - factor.free) for factor in total.args]
    is_depthwise = min(own) == 1 and any(_slides(factor, total) for factor in total.args)
    is_grouped = total.over[1:] and total.free & total.args[0].free & total.args[1].free
    fewest = _NARROWEST_GROUP if is_grouped else SHORT_EXTENT
    if min(own) < fewest and not (is_depthwise and max(own) >= SHORT_EXTENT):
        return None
    lane = choose_product_lane(nest, setting)
    if lane not in total.free or lane is None or not _Product.of(nest, lane).rows:
        return None
    return _Blocker(_with_flat_rows(_Product.of(nest, lane), setting), setting).run()


def with_rows_widened(
    total: Reduce, nest: Nest, setting: Setting, scratch: Scratch
) -> tuple[list[Store], dict[Expr, Expr]]:
    """Return the store of a float32 copy of a half factor, if that pays, and the load of it.

    It does for a window, whose elements each serve several terms, and beside narrow tiles.
    """
    sizes, width = setting.sizes, setting.machine.panel_bytes // total.dtype.itemsize
    for rows in total.args if not nest.ragged else ():
        half, columns = unwidened(rows), total.free - rows.free
        if half is rows or not isinstance(half, Load) or half.operands:
            continue
        # Only then are its bounds exact, so that the copy reads nothing outside the tensor.
        is_plain = all(
            isinstance(v, Var) and is_nonnegative(v.extent - 1) for v, _ in half.index.terms
        )
        low, high = (is_plain and half.index.bounds()) or (0, -1)
        span, points = sizes.size(high - low) + 1, sizes.points(rows.free)
        is_reread = width < _WIDE_PANEL and sizes.points(columns) >= _PANELS_FOR_A_COPY * width
        is_reread &= span <= min(points, _SHARED_CACHE_BYTES // total.dtype.itemsize)
        if (
            span > 0
            and (is_reread or 2 * span <= points)
            and sizes.points(columns) >= SHORT_EXTENT
            and choose_product_lane(nest, setting) in columns
            and setting.choices.flag("widens", True)
        ):
            element = Var(high - low + 1, "element")
            copy = scratch.allot(f"wide_{half.buffer.name}", total.dtype, element.extent)
            value = load(half.buffer, element.index + low).to(total.dtype)
            store = Store(copy, element.index, value, (element,))
            return [store], {rows: load(copy, half.index - low)}
    return [], {}


def packs_rows(row: Expr, total: Reduce, lane: Var, setting: Setting) -> bool:
    """Return whether the broadcast factor is copied first: it is converted, or lies far apart."""
    if lane in row.free or not isinstance(row, Load):
        return lane not in row.free
    # A term that an index picks would cost each step of a tile its address.
    is_picked = row.index.values and all(row.index.stride(var) is None for var in total.over)
    is_reused = is_picked or setting.sizes.extent(lane) >= setting.machine.panel_bytes
    return is_reused and _term_bytes(row, total, setting) > _FAR_BYTES


def _term_bytes(factor: Expr, total: Reduce, setting: Setting) -> int:
    """Return the least distance between two terms of a factor."""
    largest = max(_loads(factor), key=lambda node: setting.sizes.points(node.free))
    strides = [x for x in map(largest.index.stride, total.over) if x is not None]
    steps = (abs(setting.sizes.size(stride)) * largest.dtype.itemsize for stride in strides)
    return min(steps, default=2 * _FAR_BYTES * bool(largest.index.values))  # or they are gathered


def _loads(factor: Expr) -> list[Load]:
    return [node for node in postorder([factor]) if isinstance(node, Load)]


def _slides(factor: Expr, total: Reduce) -> bool:
    """Return whether a factor is a window, whose elements each serve several terms."""
    return factor.free >= total.free and any(
        node.index.stride(term) == node.index.stride(var) or len(total.over) > 1
        for node in _loads(factor)
        for term in total.over
        for var in total.free
    )


def _with_flat_rows(found: _Product, setting: Setting) -> _Product:
    """Join the loops over an image's pixels into one, so that a tile can span several lines."""
    rows, lane, extent = found.rows, found.lane, setting.sizes.extent
    is_worthwhile = setting.sizes.points(found.total.over) >= _FEW_TERMS
    # A tile of one vector needs many rows, and those of a joined loop each hold an address.
    is_narrow = extent(lane) * found.total.dtype.bits <= setting.host.vector_bits
    is_worthwhile &= not (is_narrow and extent(rows[-1]) > _TILE_ROWS)
    row = found.row
    if lane in row.free or not isinstance(row, Load) or row.index.stride(rows[-1]) == 1:
        return found

    def cost(nest: Nest) -> float:
        return sum(access_cost(index, lane) for _, index in nest.accesses)

    for joined in (rows[first:] for first in range(len(rows) - 1)):
        extents = [var.extent for var in joined]
        flat = Var(product(extents), "".join(var.name for var in joined))
        rewriter = Rewriter(dict(zip(joined, unflatten(flat.index, extents), strict=True)))
        order = [flat if var is joined[-1] else var for var in found.nest.stores[0].over]
        over = tuple(var for var in order if var not in joined)
        stores = (
            replace(s, index=rewriter.index(s.index), value=rewriter.expr(s.value), over=over)
            for s in found.nest.stores
        )
        nest = Nest(tuple(stores), over)
        if cost(nest) <= cost(found.nest):
            if nest.stores[0].index.stride(lane) != 1:  # it pays only if it fills transposed tiles
                line, whole = (block_count(extent(x), SHORT_EXTENT) for x in (rows[-1], flat))
                is_worthwhile &= whole < line * setting.sizes.points(joined[:-1])
            return _Product.of(nest, lane) if setting.choices.flag("flat", is_worthwhile) else found
    return found


class _Blocker:
    def __init__(self, found: _Product, setting: Setting) -> None:
        self.found, self.setting, self.sizes = found, setting, setting.sizes
        self.rows, self.columns, self.terms = (
            self.sizes.points(group) for group in (found.rows, found.columns, found.total.over)
        )
        itemsize = found.total.dtype.itemsize
        self.room = setting.host.l2_bytes // 2 // itemsize  # in elements, as other sizes here are
        self.width = setting.machine.panel_bytes // itemsize
        self.tiles = {found.rows[-1]: _TILE_ROWS, found.lane: self.width}
        self.run_length = self._run_length()
        self.packs_rows = packs_rows(found.row, found.total, found.lane, setting)
        self.packs_rows &= not self.run_length
        # Rows are read again from the shared cache at full speed only if their terms are adjacent.
        is_adjacent = _term_bytes(found.row, found.total, setting) <= 4 * itemsize
        most = _SHARED_CACHE_BYTES // itemsize if is_adjacent else self.room
        self.is_across = not is_adjacent
        self.has_few_rows = self._footprint(found.row) <= most

    def _run_length(self) -> int:
        """Return how many terms of its rows a tile converts at a time, or 0 if tiles share that.

        Such short runs overlap with the tile's own arithmetic, and stay in the first cache.
        """
        found, (term, *others) = self.found, self.found.total.over
        match found.row:
            case Apply(prims.CAST, (Load(_, index),)) if (
                index.stride(term) == 1
                and not (
                    others or term.limit or found.lane in index.free or found.total.fixed_order
                )
                and self.terms >= 2 * _RUN
            ):
                return self.setting.choices.take("run", _RUN, lambda: (0, 8, 16, 32))
        return 0

    def _footprint(self, factor: Expr) -> int:
        """Return how many elements a factor touches in one matrix of the batch."""
        bounds = filter(None, (node.index.bounds() for node in _loads(factor)))
        span = max((self.sizes.size(high - low) + 1 for low, high in bounds), default=math.inf)
        return int(min(self.sizes.points(factor.free), span)) // self._batch_size

    @property
    def _batch_size(self) -> int:
        return max(self.sizes.points(self.found.batch), 1)

    def run(self) -> Stage:
        found, room = self.found, self.room
        rows, columns, terms = self.rows, self.columns, self.terms
        is_converted = not (isinstance(found.row, Load) or self.run_length)
        is_depthwise = found.lane in found.row.free
        fits = terms * columns <= room
        # Panels that all fit in the cache are packed once, and the rows stream past them.
        if (columns <= rows or is_depthwise) and (is_converted or not self.packs_rows):
            if is_converted and terms * columns <= room * 3 // 2:
                return self._stage(True, 0, 0, 2 * _TERMS_IN_A_BLOCK)
            if fits:
                return self._stage(True, 0, 0, 0)
        # So are a few panels, a block of terms at a time.
        if is_depthwise or (columns <= rows and columns * _TERMS_IN_A_BLOCK <= room // 2):
            most = room // 2 // columns
            return self._stage(True, max(most, _ROWS_FOR_A_PANEL), columns, max(most, _FEW_TERMS))
        # Or one panel is packed at a time, and rows that fit in the shared cache stream past it.
        is_far = not fits and _term_bytes(found.panel, found.total, self.setting) > _FAR_BYTES
        if self.has_few_rows and not self.packs_rows and (rows >= _ROWS_FOR_A_PANEL or not is_far):
            is_long = 2 * terms * self.width > room
            return self._stage(False, 0, 0, _TERMS_IN_A_BLOCK * is_long)
        # Otherwise the cache holds a block of one factor: of the rows, if they must be transposed.
        most = room // _TERMS_IN_A_BLOCK
        is_across = _term_bytes(found.row, found.total, self.setting) > _FAR_BYTES
        if self.packs_rows and (is_across or not is_converted):
            return self._stage(False, most * 3 // 4, 2 * most, _TERMS_IN_A_BLOCK)
        longest = room // _NARROW_BLOCK
        if not (is_converted or found.total.over[1:]) and min(terms, longest) > _TERMS_IN_A_BLOCK:
            # Long terms on few columns spare the passes over partial sums, which outgrow the cache.
            block = longest * 3 // 4 * (2 * terms > 3 * longest)
            return self._stage(True, 4 * most, _NARROW_BLOCK * max(longest // terms, 1), block)
        wider = max(1, _TERMS_IN_A_BLOCK // terms)
        return self._stage(True, 4 * most, most * wider, _TERMS_IN_A_BLOCK)

    def _stage(self, rows_lead: bool, most_rows: int, most_columns: int, most_terms: int) -> Stage:
        """Return the stage with blocks of at most these sizes. A size of 0 leaves a loop whole."""
        found, choices = self.found, self.setting.choices
        rows_lead = choices.flag("rows_lead", rows_lead)
        leading, following = (found.rows, found.columns)[:: 1 if rows_lead else -1]
        # Groups of channels share cache lines, so a tile of pixels takes all groups in turn.
        index, size = found.nest.stores[0].index, self.sizes.size
        row_step = min(size(index.stride(var) or 0) for var in found.rows)
        within = [var for var in found.batch if 0 < size(index.stride(var) or 0) < row_step]
        fits = self.terms * self.columns * self.sizes.points(within) <= self.room
        is_whole = rows_lead and not (most_rows or most_columns or most_terms)
        within = within if choices.flag("groups_within", fits and is_whole) and is_whole else []
        order = [*(var for var in found.batch if var not in within), *leading, *within, *following]
        term, term_block = self._term_block(most_terms)
        is_deferred = choices.flag("defers", self._epilogue_cost() > LONG_EPILOGUE)
        blocks = self._blocks(most_rows, most_columns, most_terms * bool(term_block))
        if not found.total.fixed_order:
            blocks[term] = term_block
        stage, outer, inner = Stage(found.nest), dict[Var, Var](), {var: var for var in order}
        for var, preferred in blocks.items():
            if block := choices.take(f"block.{var}", preferred, functools.partial(_legal, var)):
                before = stage.blocks
                stage, inner[var] = split_loop(stage, var, self._evened(var, block))
                (outer[var],) = stage.blocks - before
        parallel = [*found.batch, *(outer[var] for var in outer if var is not term)]
        # Rows that lie across memory are packed by vectors, if threads leave each matrix whole.
        takes_matrices = self._batch_size >= _TASKS_FOR_A_CORE * self.setting.host.cores
        takes_matrices &= self.rows * self.terms <= self.room // 2 and self.is_across
        if not outer and not (self.packs_rows and (most_columns or takes_matrices)):
            tiles = self.sizes.points(order[:-1]) // (_TILE_ROWS if rows_lead else self.width)
            has_tasks = tiles >= _TASKS_FOR_A_CORE * self.setting.host.cores
            parallel = order[:-1] if is_deferred and has_tasks else order
        elif outer and not (most_columns or any(var in outer for var in leading)):
            parallel += leading
        over = (*parallel, *(inner[var] for var in order if var not in parallel))
        stores = tuple(replace(store, over=over) for store in stage.nest.stores)
        nest, defers = Nest(stores, tuple(parallel)), is_deferred and over[-1] not in parallel
        if self.run_length:
            run = terms = inner.get(term, term)
            if not (terms.limit and terms.extent % self.run_length):  # or a run would overshoot
                runs, run = in_blocks(terms, self.run_length)
                nest = nest.rewritten(Rewriter({terms: runs.index * self.run_length + run.index}))
            stage = replace(stage, run=run)
        return replace(stage, nest=nest, product_lane=inner[found.lane], defers_epilogue=defers)

    def _evened(self, var: Var, block: int) -> Size:
        """Return a block of at most this size, of which any extent makes equal shares for cores."""
        extent, tile = var.extent, self.tiles.get(var, 1)
        is_plain = is_nonnegative(extent - 1) and not (var.limit or block % tile)
        if is_static(extent) or var in self.found.total.over or not is_plain:
            return block
        count = math.gcd(block_count(self.sizes.extent(var), block), self.setting.host.cores)
        return tile * block_count(extent, tile * count * block_count(extent, count * block))

    def _epilogue_cost(self) -> float:
        """A long epilogue is slow while a tile's sums hold the registers, so it gets a loop."""
        total = self.found.total
        after = (x for x in self.found.nest.nodes if isinstance(x, Apply) and x.free == total.free)
        return sum(map(operation_cost, after))

    def _term_block(self, most: int) -> tuple[Var, int]:
        """Return the outermost variable of the terms that can be split to size, and its block."""
        over, extent = self.found.total.over, self.sizes.extent
        term = next((v for v in over if self.terms <= 2 * most * extent(v)), max(over, key=extent))
        if not most or self.terms < 2 * most or self.found.total.fixed_order:
            return term, 0
        block = max(most * extent(term) // self.terms, 1)
        uneven = _round_up(block, self.run_length or 1)
        near = range(block * 3 // 2, block * 2 // 3, -1) if is_static(term.extent) else ()
        even = [n for n in near if not term.extent % n and n < term.extent]
        return term, min(even, key=lambda n: (n % 8 > 0, abs(n - block)), default=uneven)

    def _blocks(self, most_rows: int, most_columns: int, most_terms: int) -> dict[Var, int]:
        """Return a block of rows and one of columns, such that cores get equal numbers of them."""
        found, extent = self.found, self.sizes.extent
        row, column = (max(group, key=extent) for group in (found.rows, found.columns))
        is_small = self.rows * self.columns <= self.room
        is_long = most_terms and self.terms >= max(self.rows, self.columns, 8 * most_terms)
        if most_columns and is_small and is_long:
            return {row: 0, column: 0}  # threads share out the terms
        counts = {
            row: -(-self.rows // most_rows) if most_rows else 1,
            column: -(-self.columns // most_columns) if most_columns else 1,
        }
        cores = min(self.setting.host.cores, MANY_TASKS) if most_columns else 1
        # Only the blocks of a constant extent are sure to be even, so cores share those out first.
        fixed = [var for var in counts if is_static(var.extent)]
        if len(fixed) == 1 and cores > 1 and extent(fixed[0]) >= 2 * cores * self.width:
            counts = {fixed[0]: _round_up(counts.pop(fixed[0]), cores), **counts}
        while math.prod(counts.values()) * self._batch_size < _TASKS_FOR_A_CORE * cores:
            if not math.prod(counts.values()) * self._batch_size % cores:
                break
            counts[row if self.rows / counts[row] > self.columns / counts[column] else column] += 1
        blocks = {v: _round_up(-(-extent(v) // n), self.tiles.get(v, 1)) for v, n in counts.items()}
        return {var: block if block < extent(var) else 0 for var, block in blocks.items()}


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _legal(var: Var) -> Sequence[int]:
    return [n for n in (0, 2, 5, 12, 48, 192, 256) if not is_static(var.extent) or n < var.extent]
