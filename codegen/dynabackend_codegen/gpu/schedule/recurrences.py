"""The GPU's rules for a recurrence: one launch, in which each program runs the whole time loop.

A program keeps a buffer of state in registers if every nest takes it whole, as the same tiles.
Any other state lies in scratch memory, and a barrier follows each nest that touches that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sympy

from dynabackend_codegen.choices import Choices
from dynabackend_codegen.gpu.schedule import rewrites
from dynabackend_codegen.gpu.schedule.extents import (
    SizeClass,
    power_of_two_above,
    power_of_two_below,
    powers_of_two,
)
from dynabackend_codegen.gpu.schedule.hazards import repeats_pass
from dynabackend_codegen.gpu.schedule.hoisting import required
from dynabackend_codegen.gpu.schedule.products import must_be_product
from dynabackend_codegen.gpu.schedule.stages import PROGRAM, MappingKind, Register, Stage
from dynabackend_codegen.gpu.schedule.tiling import Hardware, Tiling, choose_tiling
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.expr import TRUE, Buffer, Expr, Load, Reduce, loops_of
from dynabackend_codegen.ir.index import Index, Var
from dynabackend_codegen.ir.kernel import Kernel, Nest, Store, StoreMode
from dynabackend_codegen.ir.sizes import Size, is_static, product
from dynabackend_codegen.ir.traversal import Rewriter
from dynabackend_codegen.staging.recurrences import Cut, Offer, Sweep, Unsuited, divide
from dynabackend_codegen.staging.scratch import Scratch

_PROGRAMS_PER_PROCESSOR = 4
_LARGEST_STATE = 2048  # elements of one buffer; a round has several such tiles in registers
_LARGEST_WHOLE_TILE = 1 << 14
_MOST_HELD_CONSTANTS = 1 << 15  # elements; these take half of a program's registers
_LARGEST_ROUND = 1 << 17  # the whole device does more than this sooner, in a launch for each step
_ELEMENTS_FOR_A_WARP = 256
_SECTOR_ELEMENTS = 8  # memory is read by so many adjacent elements at least


def plan_recurrence(
    kernel: Kernel, sizes: SizeClass, gpu: Hardware, scratch: Scratch, choices: Choices
) -> tuple[Sweep, list[Stage]]:
    """Return how programs divide a recurrence, and the stages that each of them runs."""
    # Code that is written out for small matrices has so many values that a thread takes just one.
    is_unrolled = any(len(x.stores) > len({s.buffer for s in x.stores}) for x in kernel.nests)

    def rule(axis: Offer, name: str) -> Cut | None:
        total = axis.tasks * axis.extent * axis.largest
        wanted = total // (_PROGRAMS_PER_PROCESSOR * gpu.arch.processors)
        wanted = min(max(wanted, gpu.arch.warp_size), _LARGEST_STATE)
        block = power_of_two_below(wanted // axis.largest)
        block = block if axis.scattered else max(block, _SECTOR_ELEMENTS)
        is_needless = axis.is_partial and axis.extent * axis.largest <= _LARGEST_STATE // 2
        if axis.is_partial:  # each program then stores its share of some outputs
            block = max(block, power_of_two_below(_LARGEST_STATE // 2 // axis.largest))
        if is_unrolled and axis.is_first:
            block, is_needless = gpu.arch.warp_size, False
        block = 0 if block >= axis.extent or is_needless else block
        block = choices.take(f"{name}.block", block, lambda: [0, *powers_of_two(1, axis.extent)])
        return Cut(block) if block else None

    sweep = divide(kernel, sizes.estimator, scratch, rule)
    sizes = SizeClass({**sizes.ceilings, **sweep.widths})
    blocked = {var.name for axis in sweep.axes for var in axis.variables}
    stages = []
    for number, (nest, loops) in enumerate(zip(sweep.nests, sweep.loops, strict=True)):
        nest = _prepared(nest, sizes, gpu, blocked)
        if nest.stores:
            stage = _stage(nest, sizes, gpu, choices.within(f"nest{number}"))
            stages.append(replace(stage, time=loops))
    held = {buffer for buffer in sweep.state if _fits_registers(buffer, stages)}
    stages, constants = _with_constants_held(sweep, stages)
    held |= constants
    lengths = {b: x.rows * x.length for b, x in sweep.state.items() if b not in held}
    programs = product(axis.count for axis in sweep.axes)
    scratch.lengths |= {buffer: product([length, programs]) for buffer, length in lengths.items()}
    wanted = max((stage.warps for stage in stages), default=1)
    warps = choices.take("warps", wanted, lambda: powers_of_two(1, 16))
    return sweep, [replace(_placed(stage, held, lengths), warps=warps) for stage in stages]


def _prepared(nest: Nest, sizes: SizeClass, gpu: Hardware, blocked: set[str]) -> Nest:
    """Unroll every short loop but a program's block, so that all nests see state as one tile."""

    def policy(name: str, default: Any, _: Any) -> Any:
        kind, _, variable = name.partition(".")
        return variable not in blocked if kind == "unroll" else default and kind != "merge_rows"

    def as_sum(node: Expr) -> Expr:  # a product of fixed order would need a tile of its own
        if isinstance(node, Reduce) and must_be_product(node):
            return Reduce(reducers.SUM, node.over, (node.args[0] * node.args[1],), True)
        return node

    nest = nest.rewritten(Rewriter(after=as_sum))
    return rewrites.prepare(nest, sizes, gpu, Choices(policy))


def _stage(nest: Nest, sizes: SizeClass, gpu: Hardware, choices: Choices) -> Stage:
    """Return the stage of a nest that one program runs, with every variable whole if they fit."""
    blocks = {var: power_of_two_above(sizes.ceiling(var)) for var in nest.variables}
    tile = _largest_tile(nest, sizes)
    if tile > _LARGEST_WHOLE_TILE:
        tiling = choose_tiling(nest, (), (), sizes, gpu, choices)
        stage = tiling.stage(nest.stores, mappings := tiling.mappings(sizes, (), {}))
        if not (required(nest, tiling, mappings) or repeats_pass(stage)):
            return stage
    warps = min(max(tile // _ELEMENTS_FOR_A_WARP, 1), 8)
    whole = Tiling(blocks, warps, choices.prefix, {}, None, (), False, False)
    return whole.stage(nest.stores, whole.mappings(sizes, (), {}))


def _largest_tile(nest: Nest, sizes: SizeClass) -> int:
    spaces = [*map(loops_of, nest.nodes), *(store.over for store in nest.stores)]
    return max(math.prod(power_of_two_above(sizes.ceiling(v)) for v in each) for each in spaces)


def require_small_rounds(sweep: Sweep, stages: Sequence[Stage], sizes: SizeClass) -> None:
    """Raise `Unsuited` where a launch for each step is the better plan, or may become it."""
    sizes = SizeClass({**sizes.ceilings, **sweep.widths})
    for stage in stages:
        nest = stage.nest
        most = _LARGEST_ROUND if stage.loops(stage.mappings) else _LARGEST_WHOLE_TILE
        if nest.scans:  # these may need whole tiles
            bounded = all(is_static(v.extent) or v.extent in sweep.widths for v in nest.variables)
            most = _LARGEST_WHOLE_TILE * bounded
        if _largest_tile(nest, sizes) > most:
            raise Unsuited("a step is too large for one program, and its state cannot be divided")


def _with_constants_held(sweep: Sweep, stages: list[Stage]) -> tuple[list[Stage], set[Buffer]]:
    """Load before the time loop the tiles that every round would load again, such as weights."""
    counters = {loop.counter for loops in sweep.loops for loop in loops}
    names, first, later, room = Scratch(), [], [], _MOST_HELD_CONSTANTS
    for stage in stages:
        loads: dict[Expr, Expr] = {}
        for node in stage.nest.loads if stage.time else ():
            if not _is_constant(node, stage, sweep, counters):
                continue
            over = stage.axes(node.free)
            if (elements := math.prod(stage.mappings[var].block for var in over)) <= room:
                room -= elements
                over = tuple(var for var in stage.mappings if var in node.free)
                stores: list[Store] = []
                loads[node] = names.save(node, over, stores, "held")
                mappings = {var: stage.mappings[var] for var in over}
                first.append(Stage(Nest(tuple(stores), ()), mappings, stage.warps, stage.scope))
        held = Rewriter(after=lambda node, loads=loads: loads.get(node, node))  # type: ignore[misc]
        later.append(replace(stage, nest=stage.nest.rewritten(held)))
    return first + later, set(names.lengths)


def _is_constant(node: Load, stage: Stage, sweep: Sweep, counters: set[sympy.Symbol]) -> bool:
    index = node.index
    sizes = (index.offset, *(stride for _, stride in index.terms))
    return (
        not (node.buffer in sweep.state or node.buffer in sweep.outputs)
        and node.mask is TRUE
        and all(isinstance(atom, Var) for atom, _ in index.terms)
        and all(stage.mappings[var].kind is MappingKind.WHOLE for var in node.free)
        and counters.isdisjoint(sympy.Tuple(*sizes).free_symbols)
    )


def _tile_of(index: Index, stage: Stage) -> list[Var] | None:
    """Return the axes of a whole tile that `index` walks, the outermost in memory first."""
    variables = [atom for atom, _ in index.terms if isinstance(atom, Var)]
    is_whole = all(stage.mappings[var].kind is MappingKind.WHOLE for var in variables)
    if (
        len(variables) < len(index.terms)
        or not is_whole
        or not is_static(index.offset)
        or index.offset < 0
    ):
        return None
    return sorted(stage.axes(variables), key=lambda var: sympy.default_sort_key(index.stride(var)))


def _fits_registers(buffer: Buffer, stages: Sequence[Stage]) -> bool:
    """Return whether any two accesses of a buffer take the same tile, or tiles that lie apart."""
    shapes: set[tuple[tuple[Size, Size, int], ...]] = set()
    offsets: set[int] = set()
    for stage in stages:
        if any(s.buffer == buffer and s.mode is not StoreMode.ONCE for s in stage.nest.stores):
            return False
        for index in (index for each, index in stage.nest.accesses if each == buffer):
            if (axes := _tile_of(index, stage)) is None:
                return False
            shapes.add(tuple((index.stride(v), v.extent, stage.mappings[v].block) for v in axes))
            offsets.add(index.offset)
    if len(shapes) != 1 or len(offsets) == 1:
        return len(shapes) == 1
    (shape,) = shapes
    digits = [(stride, extent if is_static(extent) else block) for stride, extent, block in shape]
    return all(
        is_static(stride) and stride > 0 and not offset // stride % most
        for stride, most in digits
        for offset in offsets
    )


def _placed(stage: Stage, held: set[Buffer], lengths: dict[Buffer, Size]) -> Stage:
    """Name the registers of a stage, and move its other state to the program's own memory."""

    def own(buffer: Buffer, index: Index) -> Index:
        return index + PROGRAM * lengths[buffer] if buffer in lengths else index

    def moved(node: Expr) -> Expr:
        if isinstance(node, Load):
            return Load(node.buffer, own(node.buffer, node.index), node.mask)
        return node

    nest = stage.nest.rewritten(Rewriter(after=moved))
    nest = Nest(tuple(replace(s, index=own(s.buffer, s.index)) for s in nest.stores), ())
    registers = {
        (buffer, index): Register(
            f"{buffer.name}_{index.offset}", tuple(_tile_of(index, stage) or ())
        )
        for buffer, index in nest.accesses
        if buffer in held
    }
    return replace(stage, nest=nest, registers=registers)
