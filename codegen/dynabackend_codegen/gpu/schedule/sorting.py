"""The GPU's rules for a nest that sorts.

A program that can hold its rows whole does all of the nest. Otherwise programs sort runs of a row,
and each further launch merges pairs of runs. A program finds where its block of the result starts
in both runs by a search, so all of them share even a single row.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from dynabackend_codegen.choices import Choices
from dynabackend_codegen.gpu.schedule.extents import (
    SizeClass,
    ceil_div,
    power_of_two_above,
    power_of_two_below,
    powers_of_two,
)
from dynabackend_codegen.gpu.schedule.hoisting import CACHES_OF_SCRATCH
from dynabackend_codegen.gpu.schedule.stages import Chunking, LoopMapping, MappingKind, Stage
from dynabackend_codegen.gpu.schedule.tiling import Hardware, adjacent_variable
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.arrangements import MERGED, SORTED, of_rank
from dynabackend_codegen.ir.dtypes import I32, I64
from dynabackend_codegen.ir.expr import (
    Arranged,
    Buffer,
    Expr,
    Reduce,
    Scan,
    apply,
    load,
    loops_of,
    position,
    where,
)
from dynabackend_codegen.ir.index import Var, as_index, unflatten
from dynabackend_codegen.ir.kernel import Nest, Store, StoreMode
from dynabackend_codegen.ir.sizes import block_count, is_static, normal
from dynabackend_codegen.ir.traversal import Rewriter, postorder
from dynabackend_codegen.staging.partials import in_blocks
from dynabackend_codegen.staging.scratch import Scratch
from dynabackend_codegen.staging.sorting import Rows, Sorting, in_steps, row_number

LONGEST_NETWORK = 32
_LONGEST_HELD = 2048
_MOST_IN_ONE_WARP = 1024  # several warps need twice the instructions for each key
_RUN = 512  # no tile is smaller, and Triton takes three times as long over the next size
_KEYS_OF_A_THREAD = 16
_PROBES = 32  # a search tests this many places at once, so it waits for memory only a few times
_CACHES_IN_A_CHUNK = 2

Planner = Callable[[Nest, SizeClass, Choices], list[Stage]]


def plan_sorting(
    nest: Nest, sizes: SizeClass, gpu: Hardware, scratch: Scratch, choices: Choices, plan: Planner
) -> list[Stage]:
    """Return the stages of a nest that sorts. `plan` gives those of a nest that does not."""
    if (rows := _held_rows(nest, sizes)) is not None and choices.flag("hold_rows", True):
        return [_tile_stage(nest.rewritten(Rewriter(after=_in_tile)), rows, sizes, gpu, choices)]

    def rule(rows: Rows) -> int:
        # Rows that are in memory anyway are not worth a dozen launches for each small chunk.
        keys = max(sizes.points(loops_of(x)) for x in nest.nodes if isinstance(x, Arranged))
        is_stored = any(sizes.points(index.free) >= keys for _, index in nest.accesses)
        caches = CACHES_OF_SCRATCH if is_stored else _CACHES_IN_A_CHUNK
        room = max(caches * gpu.machine.cache_bytes, 8 * rows.reused_bytes)
        step = power_of_two_below(room // rows.held_bytes)
        step = choices.take("chunk_rows", step, lambda: powers_of_two(1, step))
        return step * (step < sizes.ceiling(rows.var))

    steps, widths = in_steps(nest, sizes.estimator, scratch, rule)
    sizes, stages = SizeClass({**sizes.ceilings, **widths}), []
    for number, (step, loop) in enumerate(steps):
        scope = choices.within(f"step{number}")
        if isinstance(step, Sorting):
            own = _sort_stages(step, sizes, gpu, scratch, scope, plan)
        else:
            own = plan(step, sizes, scope)
        chunking = loop and Chunking(loop.counter, loop.width or loop.step, loop.count, loop.step)
        stages += [replace(stage, chunking=chunking) if chunking else stage for stage in own]
    return stages


def _held_rows(nest: Nest, sizes: SizeClass) -> list[Var] | None:
    """Return the rows that a nest sorts, if each of its values is at most a vector for each row."""
    arranged = [node for node in nest.nodes if isinstance(node, Arranged)]
    rows, others = arranged[0].rows, set(nest.variables) - arranged[0].rows
    spans = [*map(loops_of, nest.nodes), *(x.free for x in arranged)]
    spans += [frozenset(store.over) for store in nest.stores]
    fits = (
        all(x.reducer is SORTED and x.rows == rows for x in arranged)
        and all(len(span - rows) <= 1 for span in spans)
        and all(1 < sizes.ceiling(var) <= _LONGEST_HELD for var in others)
        and all(sizes.ceiling(var) and not var.limit for var in nest.variables)
        and all(s.mode is StoreMode.ONCE and rows.issubset(s.over) for s in nest.stores)
        and not nest.scans
        and all(
            node.reducer.prim and not node.fixed_order and rows.isdisjoint(node.over)
            for node in nest.reductions
            if node not in arranged
        )
    )
    return [var for var in nest.variables if var in rows] if fits else None


def _in_tile(node: Expr) -> Expr:
    """Have a sum pick a rank that is the same all along a row, and keep reductions to 32 bits."""
    if isinstance(node, Arranged):
        if not node.at.free <= node.rows:
            return node
        place = node.over[0].index
        ordered = of_rank(node.args[0], node.over, place)
        key = where(position(place).eq(position(node.at)), ordered, 0)
        return Reduce(reducers.SUM, node.over, (key,), False)
    if isinstance(node, Reduce) and node.dtype.itemsize < 4:
        args = tuple(arg.to(I32) for arg in node.args)
        return Reduce(node.reducer, node.over, args, False).to(node.dtype)
    return node


def _tile_stage(
    nest: Nest, grid: Sequence[Var], sizes: SizeClass, gpu: Hardware, choices: Choices
) -> Stage:
    """Return the stage whose programs divide `grid`, and hold all other variables whole."""
    held = {v: power_of_two_above(sizes.ceiling(v)) for v in nest.variables if v not in grid}
    tile, blocks = max(held.values()), dict.fromkeys(grid, 1)
    counting = {outer for var in held if var.limit for outer in var.limit.free}
    if grid and not counting:
        adjacent = (adjacent_variable(index) for _, index in nest.accesses)
        across = next((var for var in adjacent if var in grid), None)
        var = across or grid[-1]
        # Rows that lie side by side in memory are taken together, so that whole sectors are read.
        wanted = max(_RUN, min(8 * tile, _LONGEST_HELD) * bool(across)) // tile
        most = min(_LONGEST_HELD // tile, power_of_two_above(sizes.ceiling(var)))
        legal = lambda: powers_of_two(1, most)
        blocks[var] = choices.take("block", max(min(wanted, most), 1), legal)
        tile *= blocks[var]
    mappings = {var: LoopMapping(MappingKind.GRID, block) for var, block in blocks.items()}
    mappings |= {var: LoopMapping(MappingKind.WHOLE, block) for var, block in held.items()}
    usual = (
        ceil_div(tile, _KEYS_OF_A_THREAD * gpu.arch.warp_size) if tile > _MOST_IN_ONE_WARP else 1
    )
    warps = choices.take("warps", usual, lambda: powers_of_two(usual, 4 * usual))
    return Stage(Nest(nest.stores, ()), mappings, warps, choices.prefix)


def _sort_stages(
    sorting: Sorting,
    sizes: SizeClass,
    gpu: Hardware,
    scratch: Scratch,
    choices: Choices,
    plan: Planner,
) -> list[Stage]:
    (fill, *others), rows, length = sorting.fill.stores, sorting.rows, sorting.length
    ceiling, row = sizes.points(sorting.over), row_number(rows) * length
    if not ceiling * sizes.points(rows):
        return []
    along, stages = Var(length, "rank"), []
    if others or any(isinstance(node, Reduce | Scan) for node in postorder([fill.value])):
        stages, key = plan(sorting.fill, sizes, choices), load(fill.buffer, row + along.index)
    else:
        steps = unflatten(along.index, [var.extent for var in sorting.over])
        key = Rewriter(dict(zip(sorting.over, steps, strict=True))).expr(fill.value)
    whole = max(power_of_two_above(ceiling), 2)
    usual = whole if whole <= _LONGEST_HELD else _RUN
    run = choices.take("run", usual, lambda: powers_of_two(min(16, usual), usual))
    passes = (whole // run).bit_length() - 1
    buffers = [fill.buffer]
    if passes:
        buffers.append(scratch.allot("spare", fill.buffer.dtype, scratch.lengths[fill.buffer]))
        block, within = in_blocks(along, run)
        grid, place = (*rows, block), block.index * run + within.index
    else:
        within = Var(run, "rank", as_index(length))
        grid, place = rows, within.index
    ordered = of_rank(Rewriter({along: place}).expr(key), [within], within.index)
    stores = [Store(buffers[passes % 2], row + place, ordered, (*grid, within))]
    for number in range(passes):
        source, target = buffers[(passes - number) % 2], buffers[(passes - number - 1) % 2]
        stores.append(_merge(sorting, source, target, run << number, min(run, _RUN)))
    for number, store in enumerate(stores):
        scope = choices.within(f"pass{number}")
        stages.append(_tile_stage(Nest((store,), ()), store.over[:-1], sizes, gpu, scope))
    return stages


def _merge(sorting: Sorting, source: Buffer, target: Buffer, run: int, block: int) -> Store:
    """Return the store that merges pairs of sorted runs, as far as any rank is wanted."""
    length, stop, row = sorting.length, sorting.wanted[1], row_number(sorting.rows) * sorting.length
    kept = min(ceil_div(stop, block) * block, 2 * run) if is_static(stop) else 2 * run
    blocks = kept // block
    count = block_count(length, block) if kept == 2 * run else block_count(length, 2 * run) * blocks
    number = Var(normal(count), "block")
    pair, done = number.index // blocks * 2 * run, number.index % blocks * block
    starts = pair, pair + run
    ends = [apply(prims.MIN, position(length - start), min(run, kept)) for start in starts]

    def key(side: int, place: Expr) -> Expr:
        """Outside a run lies the greatest key."""
        inside = (place >= 0) & (place < ends[side])
        found = load(source, row + starts[side] + place.as_index(run), inside)
        return where(inside, found, source.dtype.highest)

    # Of the keys before this block, so many come from the first run.
    taken, probe, stride = position(0), Var(_PROBES, "probe"), min(run, kept)
    while stride > 1:
        stride = ceil_div(stride, _PROBES)
        place = taken + position(probe.index * stride + stride - 1)
        is_before = (place < ends[0]) & (place < position(done))
        is_before &= key(0, place) <= key(1, position(done - 1) - place)
        taken += Reduce(reducers.SUM, (probe,), (is_before.to(I32),), False).to(I64) * stride
    # The lesser of each key and its mirror image in the other run are the next `block` keys.
    step, rank = Var(block, "step"), Var(block, "rank", length - pair - done)
    rising = key(0, taken + position(step.index))
    falling = key(1, position(done + block - 1 - step.index) - taken)
    merged = of_rank(apply(prims.MIN, rising, falling), [step], rank.index, MERGED)
    return Store(target, row + pair + done + rank.index, merged, (*sorting.rows, number, rank))
