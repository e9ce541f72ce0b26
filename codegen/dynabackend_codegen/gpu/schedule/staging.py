"""The rules that cut a kernel into launches, and choose the variables that programs divide.

Programs cannot talk to each other, so a reduction across them takes one of three ways: each
program repeats it, an earlier stage computes it, or each program stores a partial result for a
later stage to finish. No result depends on the order in which programs run.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from dynabackend_codegen.choices import Choices, Policy, Space, by_cost
from dynabackend_codegen.gpu.schedule import rewrites
from dynabackend_codegen.gpu.schedule.atomics import widen_additions
from dynabackend_codegen.gpu.schedule.extents import (
    SizeClass,
    ceil_div,
    power_of_two_below,
    powers_of_two,
)
from dynabackend_codegen.gpu.schedule.grid import (
    LANES,
    PROGRAMS_PER_PROCESSOR,
    choose_grid,
    crosses,
    divide_stores,
    nodes_of,
    rebind_crossing,
)
from dynabackend_codegen.gpu.schedule.hazards import may_load_after_store
from dynabackend_codegen.gpu.schedule.hoisting import Hoister, outermost, required, work_of
from dynabackend_codegen.gpu.schedule.joining import join
from dynabackend_codegen.gpu.schedule.products import product_axes, spread_side
from dynabackend_codegen.gpu.schedule.recurrences import plan_recurrence
from dynabackend_codegen.gpu.schedule.skipping import (
    before_last_block,
    by_tiles,
    can_reorder,
    clear_of_mask,
    find_bounds,
)
from dynabackend_codegen.gpu.schedule.sorting import LONGEST_NETWORK, plan_sorting
from dynabackend_codegen.gpu.schedule.splitting import (
    choose_parts,
    fusible_partials,
    long_reductions,
    loop_length,
)
from dynabackend_codegen.gpu.schedule.stages import LoopMapping, MappingKind, Schedule, Stage
from dynabackend_codegen.gpu.schedule.tiling import (
    Hardware,
    Tiling,
    adjacent_variable,
    choose_tiling,
)
from dynabackend_codegen.ir.expr import Buffer, Expr, Reduce
from dynabackend_codegen.ir.index import Var, as_index
from dynabackend_codegen.ir.kernel import Kernel, Nest, Store
from dynabackend_codegen.ir.traversal import Rewriter, postorder
from dynabackend_codegen.staging.names import label, labels
from dynabackend_codegen.staging.networks import is_arranging, with_networks
from dynabackend_codegen.staging.partials import save_partials
from dynabackend_codegen.staging.scans import in_chunks, scanned_variable
from dynabackend_codegen.staging.scratch import Scratch, spanned
from dynabackend_codegen.staging.skipping import skip_masked

_WORTH_SKIPPING = 8192  # times the serial work, since tensor cores get through terms so fast
_REUSE_OF_PAIRS = 256
_SHORTEST_SCAN_CHUNK = 2048
_TEST_WARPS = 8  # the stages that prepare for skipping all have these, so that they share launches
# The choices that are worth timing, the weightiest first.
_TUNED = ("block", "warps", "pipelining", "parts", "split_reduction", "skip", "hoist", "chunk_rows")


def space(kernel: Kernel, sizes: SizeClass, gpu: Hardware) -> Space[Schedule]:
    return Space(functools.partial(choose, kernel, sizes, gpu), _TUNED)


def choose(kernel: Kernel, sizes: SizeClass, gpu: Hardware, policy: Policy = by_cost) -> Schedule:
    """Return the schedule whose choices `policy` makes."""
    choices, scratch = Choices(policy), Scratch()
    kernel = with_networks(kernel, LONGEST_NETWORK, choices)
    sweep, rounds, nests = None, list[Stage](), kernel.nests
    if kernel.recurrence:
        sweep, rounds = plan_recurrence(kernel, sizes, gpu, scratch, choices)
        nests = sweep.after

    def plan(nest: Nest, sizes: SizeClass, scope: Choices) -> list[Stage]:
        if is_arranging(nest):
            return plan_sorting(nest, sizes, gpu, scratch, scope, plan)
        planner = _Planner(sizes, gpu, scratch, scope)
        parts = widen_additions(rewrites.prepare(nest, sizes, gpu, scope), scratch)
        return [stage for part in parts for stage in planner.plan_in_place(part)]

    stages: list[Stage] = []
    for number, nest in enumerate(nests):
        name = f"{'after' if sweep else 'nest'}{number}"
        stages += plan(nest, sizes, choices.within(name) if sweep or nests[1:] else choices)
    used = {buffer for stage in (*rounds, *stages) for buffer, _ in stage.accesses}
    lengths = {buffer: n for buffer, n in scratch.lengths.items() if buffer in used}
    launches = join(stages, gpu.machine, choices)
    if rounds:
        return Schedule((tuple(rounds), *launches), lengths, choices, sweep)
    return Schedule(launches, lengths, choices)


class _Planner:
    """Makes a stage of some stores, or divides them among several, by looking at default tiles.

    A stage's own blocks are chosen last, so that they do not change which stages there are.
    """

    def __init__(self, sizes: SizeClass, gpu: Hardware, scratch: Scratch, choices: Choices) -> None:
        self._sizes, self._gpu, self._choices = sizes, gpu, choices
        self.scratch, self._hoister = scratch, Hoister(sizes, gpu.machine, scratch.lengths)
        self._scanned: set[Var] = set()  # the variables that run within a chunk of a scan
        # Work is counted in terms of reductions and in stored elements.
        serial = gpu.machine.serial_points
        self._one_program_work = serial // 4  # one program does this before another launch starts
        self._side_output_work = serial // 16  # every program may do this for a store of one

    def plan_in_place(self, nest: Nest) -> list[Stage]:
        """Plan `nest`, first copying any input that it would overwrite before reading it."""
        stages = self._plan(nest)
        if not any(may_load_after_store(buffer, stages) for buffer in nest.updated_in_place):
            return stages
        loads = [node for node in nest.loads if node.buffer in nest.updated_in_place]
        return self._plan_first(loads, nest)

    def _plan(self, nest: Nest, takes_side_outputs: bool = True) -> list[Stage]:
        if not nest.stores:
            return []
        choices = self._choices.within(label(nest.stores[0]))
        if chunks := self._scan_in_chunks(nest, choices):
            return chunks
        grid = choose_grid(nest, self._sizes, self._gpu, choices)
        own, later = divide_stores(nest, grid)
        if later and self._is_undivided(
            nest.stores, self._one_program_work, "one_program", choices
        ):
            grid, own, later = [], list(nest.stores), []
        fused = fusible_partials(own, later, grid)
        if fused and choices.flag("fuse_partials", True):
            split = [var for var in grid if var in fused[0].over]
            if stages := self._plan_partials(fused, own, later, grid, split, nest.parallel):
                return stages

        side_outputs = [
            store
            for store, name in labels(later if takes_side_outputs else ()).items()
            if self._is_undivided([store], self._side_output_work, f"side_output.{name}", choices)
        ]
        later = [store for store in later if store not in side_outputs]
        own, later = rebind_crossing(own + side_outputs, later, grid)
        body = _nest_of(own)
        tiling = choose_tiling(body, grid, (), self._sizes, self._gpu, Choices())
        mappings = tiling.mappings(self._sizes, grid, {})
        whole = Nest((*own, *later), nest.parallel)
        if early := self._hoister.early(body, tiling, mappings, (), choices):
            return self._plan(nest, False) if side_outputs else self._plan_first(early, whole)
        if wide := self._hoister.wide_factor(whole, tiling, choices):
            return self._plan_first(wide, whole)
        if stages := self._plan_apart(own, whole, tiling, choices):
            return stages
        if strided := self._hoister.strided_features(body, mappings, choices):
            untiled = [var for var in mappings if mappings[var].block == 1]
            return self._plan_first(strided, whole, untiled)
        if stages := self._split_long_reductions(body, whole, grid, tiling, mappings, choices):
            return stages
        tiling = choose_tiling(body, grid, (), self._sizes, self._gpu, choices)
        mappings = tiling.mappings(self._sizes, grid, {})
        if early := required(body, tiling, mappings):
            return self._plan_first(early, whole)
        rest = self._handing_on(own, Nest(tuple(later), nest.parallel))
        return self._with_skipping(tiling.stage(own, mappings), choices) + self._plan(rest)

    def _handing_on(self, stores: list[Store], rest: Nest) -> Nest:
        """Add to `stores` the sums that `rest` needs too, since its tiles might give other bits."""
        computed, spans = set(nodes_of(stores)), [set(store.over) for store in stores]

        def is_shared(node: Expr) -> bool:
            is_sum = isinstance(node, Reduce) and node.reducer.rounds and node.dtype.is_float
            is_small = any(node.free <= span for span in spans)
            return is_sum and node in computed and is_small and not product_axes(node, self._sizes)

        added, loads = self.scratch.hoist(outermost(rest, is_shared), rest.variables)
        stores += added
        return rest.rewritten(Rewriter(replaced=loads)) if added else rest

    def _scan_in_chunks(self, nest: Nest, choices: Choices) -> list[Stage] | None:
        """Divide a long scan among programs, if its rows alone would leave processors idle."""
        along = scanned_variable(nest)
        if along is None or along in self._scanned:
            return None
        length, rows = self._sizes.ceiling(along), self._sizes.points(nest.stores[0].over)
        rows //= length
        is_across = adjacent_variable(nest.stores[0].index) is not along
        programs = ceil_div(rows, LANES if is_across else 1)
        wanted = ceil_div(PROGRAMS_PER_PROCESSOR * self._gpu.arch.processors, programs)
        shortest = _SHORTEST_SCAN_CHUNK // (min(rows, LANES) if is_across else 1)
        step = max(power_of_two_below(length // wanted), power_of_two_below(shortest))
        pays = programs < self._gpu.arch.processors and length >= 4 * step
        legal = lambda: [0, *powers_of_two(2, length - 1)]
        if not (step := choices.take("scan_chunk", step * pays, legal)):
            return None
        totals, scans = in_chunks(nest, along, step, self.scratch)
        self._scanned |= scans.scanned
        return self._plan(totals) + self._plan(scans)

    def _with_skipping(self, stage: Stage, choices: Choices) -> list[Stage]:
        """Return the stages that test whether masked blocks can be skipped, and one that does."""
        bounds = find_bounds(stage, self._sizes)
        work = work_of(stage.nest.stores, self._sizes)
        pays = work > self._gpu.machine.serial_points * _WORTH_SKIPPING
        if not (bounds and choices.flag("skip", pays)):
            # A loop over pairs waits for no memory, so its masks count much sooner.
            loaded = sum(self._sizes.points(x.free) for x in stage.nest.loads)
            pays |= work > _REUSE_OF_PAIRS * max(loaded, self._gpu.machine.serial_points)
            full = before_last_block(stage, self._sizes)
            if full and can_reorder(stage, full.var) and choices.flag("interior", pays):
                stage = replace(stage, interior=full)
            return [stage]
        has_loop = lambda value: any(isinstance(node, Reduce) for node in postorder([value]))
        stores, skipping = skip_masked(bounds, self.scratch, [*stage.mappings], has_loop)
        if can_reorder(stage, bounds.var) and choices.flag("interior", True):
            stop = bounds.clear_stop
            if has_loop(stop):
                stop = self.scratch.save(stop, spanned(stop, [*stage.mappings]), stores)
            stage = replace(stage, interior=clear_of_mask(bounds, skipping.start, stop))
        tests: list[Stage] = []
        for over in dict.fromkeys(store.over for store in stores):
            nest = Nest(tuple(store for store in stores if store.over == over), over)
            scope = self._choices.within(label(nest.stores[0]))
            tests += self._plan(rewrites.prepare(nest, self._sizes, self._gpu, scope))
        tests = [test if test.pipelining else replace(test, warps=_TEST_WARPS) for test in tests]
        return [*tests, replace(stage, skipping=by_tiles(skipping))]

    def _plan_apart(
        self, own: list[Store], whole: Nest, tiling: Tiling, choices: Choices
    ) -> list[Stage] | None:
        """Give a store a stage of its own, if its product and another do not fit in registers."""
        held = {node for node, product in tiling.products.items() if spread_side(node, product)}
        first = next((s for s in own if set() < held.intersection(nodes_of([s])) < held), None)
        if not first or whole.updated_in_place or not choices.flag("apart", tiling.is_crowded):
            return None
        rest = tuple(store for store in whole.stores if store is not first)
        return self._plan(replace(whole, stores=(first,))) + self._plan(replace(whole, stores=rest))

    def _is_undivided(
        self, stores: Sequence[Store], work: int, name: str, choices: Choices
    ) -> bool:
        """Choose whether one program computes all of `stores`. Up to `work`, that is preferred."""
        return not _nest_of(stores).scans and choices.flag(
            name, work_of(stores, self._sizes) <= work
        )

    def _plan_partials(
        self,
        nodes: list[Reduce],
        own: list[Store],
        later: list[Store],
        grid: list[Var],
        split: list[Var],
        parallel: tuple[Var, ...],
    ) -> list[Stage] | None:
        """Plan one stage for `own` and partial results of `nodes`, then stages for `later`."""
        divided = [*grid, *(var for var in split if var not in grid)]
        whole = Nest((*own, *later), parallel)
        inside = [x for node in nodes for x in postorder(node.args)] + nodes_of(own)
        if crossing := [x for x in inside if crosses(x, divided)]:
            return self._plan_first(crossing, whole)

        body = _nest_of([*own, *(_as_store(node, whole.variables) for node in nodes)])
        choices = self._choices.within(f"partial_{label(nodes[0])}")
        tiling = choose_tiling(body, grid, split, self._sizes, self._gpu, choices)
        parts = choose_parts(tiling, grid, split, self._sizes, self._gpu, choices)
        is_whole = all(part.extent == 1 for part in parts.values())
        if is_whole and not own and any(store.value not in nodes for store in later):
            return self._plan_first(nodes, whole)  # by themselves, they keep all processors busy
        mappings = tiling.mappings(self._sizes, grid, parts)
        if own and any(mappings[var].is_looped for node in nodes for var in node.free):
            return None  # the partial results do not fit in registers beside the other values
        if early := self._hoister.early(body, tiling, mappings, nodes, choices):
            return self._plan_first(early, whole)

        stores, finished = save_partials(self.scratch, nodes, [*parts.values()], [*mappings])
        rest = Nest(tuple(later), parallel).rewritten(Rewriter(replaced=finished))
        rest = self._handing_on(stores := [*own, *stores], rest)
        return self._with_skipping(tiling.stage(stores, mappings), choices) + self._plan(rest)

    def _split_long_reductions(
        self,
        body: Nest,
        whole: Nest,
        grid: list[Var],
        tiling: Tiling,
        mappings: dict[Var, LoopMapping],
        choices: Choices,
    ) -> list[Stage] | None:
        """Divide the innermost long reductions among programs, if processors would be idle."""
        first = long_reductions(body, tiling, mappings, self._sizes, self._gpu, choices)
        if not first:
            return None
        stored = {var for store in body.stores for var in store.over}
        if inner := [node for node in first if not node.free <= stored]:
            return self._plan_first(inner, whole)  # such as the rows' losses, before their mean
        lengths = {var: loop_length(var, body, mappings, self._sizes) for var in first[0].over}
        longest, *others = sorted(lengths, key=lengths.__getitem__, reverse=True)
        # The longest loop alone may have too few blocks, as in a total over heads and positions.
        is_plain = not (first[0].free or first[0].reducer.of_entries or tiling.products)
        split = [longest, *(var for var in others if is_plain and lengths[var][0] > 1)]
        # A product's rows stay the first axis of its tiles, even if one block has them all.
        stays = lambda var: mappings[var].kind is MappingKind.GRID or tiling.products
        grid = [var for var in mappings if var in grid and var in first[0].free and stays(var)]
        nodes = [node for node in first if {*split} <= {*node.over} and {*grid} <= node.free]
        return self._plan_partials(nodes, [], list(whole.stores), grid, split, whole.parallel)

    def _plan_first(
        self, nodes: Sequence[Expr], nest: Nest, outer: Collection[Var] = ()
    ) -> list[Stage]:
        """Plan stages that store `nodes` in scratch, then `nest` with loads in their place."""
        order = sorted(nest.variables, key=lambda var: var not in outer)
        stores, loads = self.scratch.hoist(nodes, order)
        rest = self._handing_on(stores, nest.rewritten(Rewriter(replaced=loads)))
        return self._plan(Nest(tuple(stores), nest.parallel)) + self._plan(rest)


def _nest_of(stores: Iterable[Store]) -> Nest:
    return Nest(tuple(stores), ())


def _as_store(node: Expr, order: Sequence[Var]) -> Store:
    """Return a placeholder for the store of a partial result, whose shape is not known yet."""
    over = tuple(var for var in order if var in node.free)
    return Store(Buffer("partial", node.dtype), as_index(0), node, over)
