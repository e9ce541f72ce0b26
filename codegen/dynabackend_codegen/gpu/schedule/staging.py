"""The rules that cut a kernel into launches, and choose the variables that programs divide.

Programs cannot talk to each other, so a reduction across them takes one of three ways: each
program repeats it, an earlier stage computes it, or each program stores a partial result for a
later stage to finish. No result depends on the order in which programs run.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import sympy

from dynabackend_codegen.choices import Choices, Policy, Space, by_cost
from dynabackend_codegen.gpu.schedule import rewrites
from dynabackend_codegen.gpu.schedule.atomics import widen_additions
from dynabackend_codegen.gpu.schedule.extents import (
    SizeClass,
    ceil_div,
    power_of_two_below,
    powers_of_two,
)
from dynabackend_codegen.gpu.schedule.hazards import may_load_after_store
from dynabackend_codegen.gpu.schedule.hoisting import Hoister, count_programs, required, work_of
from dynabackend_codegen.gpu.schedule.joining import join
from dynabackend_codegen.gpu.schedule.products import WIDEST_HELD, spread_side
from dynabackend_codegen.gpu.schedule.recurrences import plan_recurrence
from dynabackend_codegen.gpu.schedule.skipping import (
    before_last_block,
    by_tiles,
    can_reorder,
    clear_of_mask,
    find_bounds,
)
from dynabackend_codegen.gpu.schedule.sorting import LONGEST_NETWORK, plan_sorting
from dynabackend_codegen.gpu.schedule.stages import (
    Chunking,
    LoopMapping,
    MappingKind,
    Schedule,
    Stage,
    has_fixed_order,
)
from dynabackend_codegen.gpu.schedule.tiling import (
    Hardware,
    Tiling,
    adjacent_variable,
    choose_tiling,
)
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.expr import Buffer, Expr, Load, Reduce, Scan, loops_of
from dynabackend_codegen.ir.index import Var, as_index
from dynabackend_codegen.ir.kernel import Kernel, Nest, Store
from dynabackend_codegen.ir.sizes import is_static
from dynabackend_codegen.ir.traversal import Rewriter, postorder
from dynabackend_codegen.staging.names import label, labels
from dynabackend_codegen.staging.networks import is_arranging, with_networks
from dynabackend_codegen.staging.partials import save_partials
from dynabackend_codegen.staging.scans import in_chunks, scanned_variable
from dynabackend_codegen.staging.scratch import Scratch, spanned
from dynabackend_codegen.staging.skipping import skip_masked

_PROGRAMS_PER_PROCESSOR = 4
_LANES = 32  # the least that a program takes of a contiguous variable
_LAUNCHES_WORTH_SKIPPING = 1024  # tensor cores get through terms far faster than other loops
_FEWEST_CHUNK_ROWS = 256  # with fewer, reading the other factor takes longer than multiplying
_MOST_CHUNK_ROWS = 4096  # these give a product of any width enough large tiles
_CACHES_IN_A_CHUNK = 32
_SHORTEST_SCAN_CHUNK = 2048
_SHORTEST_SPLIT = 256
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
        parts = widen_additions(rewrites.prepare(nest, sizes, gpu.tensor_cores, scope), scratch)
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
        self.scratch = scratch
        self._chunked: Var | None = None  # the rows of the chunk that is being planned
        self._scanned: set[Var] = set()  # the variables that run within a chunk of a scan
        # Work is counted in terms of reductions and in stored elements.
        serial = gpu.machine.serial_points
        self._one_program_work = serial // 4  # one program does this before another launch starts
        self._side_output_work = serial // 16  # every program may do this for a store of one
        self._long_program_work = serial * 2  # a program with more is split if processors are idle
        self._fewest_split_terms = serial // 32  # beside a product, whose partial results are large
        self._free_repeated_work = serial * 8  # all programs repeat this in the time of a launch

    @property
    def _hoister(self) -> Hoister:
        return Hoister(self._sizes, self._free_repeated_work, self.scratch.lengths)

    def plan_in_place(self, nest: Nest) -> list[Stage]:
        """Plan `nest`, first copying any input that it would overwrite before reading it."""
        stages = self._plan(nest)
        unsafe = {b for b in nest.updated_in_place if may_load_after_store(b, stages)}
        if not unsafe:
            return stages
        loads = [n for n in nest.nodes if isinstance(n, Load) and n.buffer in nest.updated_in_place]
        return self._plan_first(loads, nest)

    def _plan(self, nest: Nest, takes_side_outputs: bool = True) -> list[Stage]:
        if not nest.stores:
            return []
        choices = self._choices.within(label(nest.stores[0]))
        if chunks := self._scan_in_chunks(nest, choices):
            return chunks
        grid = self._choose_grid(nest, choices)
        own, later = _divide_stores(nest, grid)
        if later and self._is_undivided(
            nest.stores, self._one_program_work, "one_program", choices
        ):
            grid, own, later = [], list(nest.stores), []
        fused = self._find_fusible_partials(own, later, grid)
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
        own, later = _rebind_crossing(own + side_outputs, later, grid)
        body = _nest_of(own)
        tiling = choose_tiling(body, grid, (), self._sizes, self._gpu, Choices())
        mappings = tiling.mappings(self._sizes, grid, {})
        whole = Nest((*own, *later), nest.parallel)
        if early := self._hoister.early(body, tiling, mappings, (), choices):
            return self._plan(nest, False) if side_outputs else self._plan_first(early, whole)
        if stages := self._plan_wide_product(own, whole, grid, tiling, choices):
            return stages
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
        stages = self._with_skipping(tiling.stage(own, mappings), choices)
        return stages + self._plan(Nest(tuple(later), nest.parallel))

    def _scan_in_chunks(self, nest: Nest, choices: Choices) -> list[Stage] | None:
        """Divide a long scan among programs, if its rows alone would leave processors idle."""
        along = scanned_variable(nest)
        if along is None or along in self._scanned:
            return None
        length, rows = self._sizes.ceiling(along), self._sizes.points(nest.stores[0].over)
        rows //= length
        is_across = adjacent_variable(nest.stores[0].index) is not along
        programs = ceil_div(rows, _LANES if is_across else 1)
        wanted = ceil_div(_PROGRAMS_PER_PROCESSOR * self._gpu.arch.processors, programs)
        shortest = _SHORTEST_SCAN_CHUNK // (min(rows, _LANES) if is_across else 1)
        step = max(power_of_two_below(length // wanted), power_of_two_below(shortest))
        pays = programs < self._gpu.arch.processors and length >= 4 * step
        legal = lambda: [0, *powers_of_two(2, length - 1)]
        if not (step := choices.take("scan_chunk", step * pays, legal)):
            return None
        totals, scans = in_chunks(nest, along, step, self.scratch)
        self._scanned.update(node.along for node in scans.nodes if isinstance(node, Scan))
        return self._plan(totals) + self._plan(scans)

    def _with_skipping(self, stage: Stage, choices: Choices) -> list[Stage]:
        """Return the stages that test whether masked blocks can be skipped, and one that does."""
        bounds = find_bounds(stage, self._sizes)
        pays = self._work(stage.nest.stores) > self._free_repeated_work * _LAUNCHES_WORTH_SKIPPING
        if not (bounds and choices.flag("skip", pays)):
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
            tests += self._plan(rewrites.prepare(nest, self._sizes, self._gpu.tensor_cores, scope))
        tests = [test if test.pipelining else replace(test, warps=_TEST_WARPS) for test in tests]
        return [*tests, replace(stage, skipping=by_tiles(skipping))]

    def _plan_apart(
        self, own: list[Store], whole: Nest, tiling: Tiling, choices: Choices
    ) -> list[Stage] | None:
        """Give a store a stage of its own, if its product and another do not fit in registers."""
        held = {node for node, product in tiling.products.items() if spread_side(node, product)}
        first = next((s for s in own if set() < held.intersection(_nodes([s])) < held), None)
        if not first or whole.updated_in_place or not choices.flag("apart", tiling.is_crowded):
            return None
        rest = tuple(store for store in whole.stores if store is not first)
        return self._plan(replace(whole, stores=(first,))) + self._plan(replace(whole, stores=rest))

    def _plan_wide_product(
        self, own: list[Store], whole: Nest, grid: list[Var], tiling: Tiling, choices: Choices
    ) -> list[Stage] | None:
        """Store a pairwise factor, some rows at a time, if its product is too wide for registers.

        Each block of columns would otherwise compute the factor again.
        """
        spread = ((n, found) for n, p in tiling.products.items() if (found := spread_side(n, p)))
        wide = [
            (node, factor, row)
            for node, (factor, row, column) in spread
            if self._sizes.ceiling(column) > WIDEST_HELD
            and row in grid
            and self._chunked in (None, row)
            and node.reducer is reducers.DOT
        ]
        if not wide or whole.updated_in_place:
            return None
        node, factor, row = wide[0]
        if not choices.flag("chunk", True):
            return None
        row_bytes = self._sizes.points(factor.free - {row}) * factor.dtype.itemsize
        fitting = _CACHES_IN_A_CHUNK * self._gpu.machine.cache_bytes // row_bytes
        step = min(max(power_of_two_below(fitting), _FEWEST_CHUNK_ROWS), _MOST_CHUNK_ROWS)
        if self._chunked is None:
            step = choices.take("chunk_rows", step, lambda: powers_of_two(16, step))
        if self._chunked or self._sizes.ceiling(row) <= step:
            # Where a reduction reads the result, both of its passes would compute that.
            is_reread = any(
                isinstance(x, Reduce) and node in postorder(x.args) for x in whole.nodes
            )
            return self._plan_first([node if is_reread else factor], whole)

        number = len(self.scratch.lengths)
        start, count = sympy.symbols(f"start{number} count{number}", integer=True, nonnegative=True)
        is_even = is_static(row.extent) and row.extent % step == 0
        chunking = Chunking(start, step if is_even else count, row.extent, step)
        inside = [store for store in own if row in store.over]
        rows = Var(chunking.count, row.name)
        shift = Rewriter({row: rows.index + start})
        renamed = lambda variables: tuple(rows if var is row else var for var in variables)
        stores = [
            replace(s, index=shift.index(s.index), value=shift.expr(s.value), over=renamed(s.over))
            for s in inside
        ]
        self._sizes, self._chunked = SizeClass({**self._sizes.ceilings, count: step}), rows
        stages = self._plan(Nest(tuple(stores), renamed(grid)))
        self._chunked = None
        rest = Nest(tuple(store for store in whole.stores if store not in inside), whole.parallel)
        return [replace(stage, chunking=chunking) for stage in stages] + self._plan(rest)

    def _work(self, stores: Sequence[Store]) -> int:
        return work_of(stores, self._sizes)

    def _is_undivided(
        self, stores: Sequence[Store], work: int, name: str, choices: Choices
    ) -> bool:
        """Choose whether one program computes all of `stores`. Up to `work`, that is preferred."""
        has_scan = any(isinstance(node, Scan) for node in _nodes(stores))
        return not has_scan and choices.flag(name, self._work(stores) <= work)

    def _choose_grid(self, nest: Nest, choices: Choices) -> list[Var]:
        """Choose the main store's variables that programs divide, so that little is repeated."""

        def weight(store: Store) -> tuple[int, int, int]:
            parallel = self._sizes.points(var for var in nest.parallel if var in store.over)
            return parallel, self._sizes.points(store.over), self._work([store])

        main = max(nest.stores, key=weight)
        nodes, work = _nodes([main]), self._work([main])
        if isinstance(main.value, Scan):
            return [var for var in main.over if var is not main.value.along]
        scanned = {node.along for node in nodes if isinstance(node, Scan)}

        def is_cheap(var: Var) -> bool:
            return self._sizes.work(node for node in nodes if var not in node.free) * 8 <= work

        is_advised = lambda var: var in nest.parallel and self._sizes.ceiling(var) > 1
        grid = [v for v in main.over if v not in scanned and (is_advised(v) or is_cheap(v))]
        adjacent = adjacent_variable(main.index)
        for var in sorted(grid, key=lambda var: var is not adjacent):
            others = [other for other in grid if other is not var]
            is_reduced = any(_crosses(x, [var]) and x.free.issuperset(others) for x in nest.nodes)
            if others and is_reduced and not is_advised(var):
                # Another store's reduction needs no second stage if one program takes it whole.
                programs = self._sizes.points(others) // (_LANES if adjacent in others else 1)
                is_short = self._work(nest.stores) <= programs * self._long_program_work
                if is_short or programs >= self._gpu.arch.processors:
                    grid = others
        counting = {outer for var in nest.variables if var.limit for outer in var.limit.free}
        divisible = labels(var for var in main.over if var not in scanned)
        return [
            v
            for v, name in divisible.items()
            if v in counting or choices.flag(f"grid.{name}", v in grid)
        ]

    def _find_fusible_partials(
        self, own: list[Store], later: list[Store], grid: list[Var]
    ) -> list[Reduce]:
        """Find reductions across programs whose partial results fit in the loops of `own`."""
        needed = set(_nodes(own))
        spans = {loops_of(node) for node in needed} | {node.free for node in needed}
        fused: list[Reduce] = []
        for node in _nodes(later):
            if not _crosses(node, grid) or node in needed or has_fixed_order(node):
                continue
            assert isinstance(node, Reduce)
            inside = postorder(node.args)
            if (
                loops_of(node).issuperset(grid)
                and loops_of(node) in spans
                and not any(_crosses(x, grid) or isinstance(x, Scan) for x in inside)
                and (not fused or node.free & set(grid) == fused[0].free & set(grid))
            ):
                fused.append(node)
        return fused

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
        inside = [x for node in nodes for x in postorder(node.args)] + _nodes(own)
        if crossing := [x for x in inside if _crosses(x, divided)]:
            return self._plan_first(crossing, whole)

        body = _nest_of([*own, *(_as_store(node, whole.variables) for node in nodes)])
        choices = self._choices.within(f"partial_{label(nodes[0])}")
        tiling = choose_tiling(body, grid, split, self._sizes, self._gpu, choices)
        parts = self._choose_parts(tiling, grid, split, choices)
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
        stages = self._with_skipping(tiling.stage([*own, *stores], mappings), choices)
        return stages + self._plan(rest)

    def _choose_parts(
        self, tiling: Tiling, grid: list[Var], split: list[Var], choices: Choices
    ) -> dict[Var, Var]:
        tiles = {v: ceil_div(self._sizes.ceiling(v), b) for v, b in tiling.blocks.items()}
        programs = math.prod(tiles[var] for var in grid if var not in split)
        resident = _PROGRAMS_PER_PROCESSOR // (2 if tiling.products else 1)
        wanted = ceil_div(resident * self._gpu.arch.processors, programs)
        parts = {}
        for var, name in sorted(labels(split).items(), key=lambda item: -tiles[item[0]]):
            # With several terms to each part, what is left to finish always shrinks.
            most = power_of_two_below(min(tiles[var], self._sizes.ceiling(var) // 8))
            legal = functools.partial(powers_of_two, 1, most)
            count = choices.take(f"parts.{name}", min(power_of_two_below(wanted), most), legal)
            parts[var] = Var(count, f"{var.name}_part")
            wanted //= count
        return parts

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
        programs = count_programs(mappings, mappings, self._sizes)
        long_work = programs * self._long_program_work
        is_idle = programs * (2 if tiling.products else 1) <= self._gpu.arch.processors
        if any(mappings[v].is_looped for each in tiling.products.values() for v in each.sides):
            # Once it is split it can take larger tiles, which load less for each multiplication.
            is_idle |= programs < self._gpu.arch.processors and tiling.warps <= 4
        if tiling.has_private_rows:
            is_idle = programs < _PROGRAMS_PER_PROCESSOR * self._gpu.arch.processors // 2
        is_idle &= self._work(body.stores) > long_work
        stored = {var for store in body.stores for var in store.over}
        scanned = {node.along for node in body.nodes if isinstance(node, Scan)}

        def length(var: Var) -> int:
            return 1 if var in scanned or var.limit else self._sizes.ceiling(var)

        def steps(var: Var) -> int:
            return ceil_div(length(var), mappings[var].block)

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
                and (
                    not tiling.products or self._sizes.points(node.over) >= self._fewest_split_terms
                )
                and (is_held or self._sizes.points(node.free) <= self._long_program_work)
                and self._sizes.work(postorder([node])) * 2 > long_work // 4
                and (not node.free <= stored or any(steps(var) >= 4 for var in node.over))
                and can_split(node)
            )
            legal = lambda: (False, True) if can_split(node) else (False,)
            return choices.take(f"split_reduction.{name}", pays, legal)

        reductions = [node for node in body.nodes if isinstance(node, Reduce)]
        long = [node for node, name in labels(reductions).items() if is_split(node, name)]
        first = [node for node in long if set(long).isdisjoint(postorder(node.args))]
        if not first:
            return None
        if inner := [node for node in first if not node.free <= stored]:
            return self._plan_first(inner, whole)  # such as the rows' losses, before their mean
        split = max(first[0].over, key=lambda var: (steps(var), length(var)))
        # A product's rows stay the first axis of its tiles, even if one block has them all.
        stays = lambda var: mappings[var].kind is MappingKind.GRID or tiling.products
        grid = [var for var in mappings if var in grid and var in first[0].free and stays(var)]
        nodes = [node for node in first if split in node.over and node.free.issuperset(grid)]
        return self._plan_partials(nodes, [], list(whole.stores), grid, [split], whole.parallel)

    def _plan_first(
        self, nodes: Sequence[Expr], nest: Nest, outermost: Collection[Var] = ()
    ) -> list[Stage]:
        """Plan stages that store `nodes` in scratch, then `nest` with loads in their place."""
        order = sorted(nest.variables, key=lambda var: var not in outermost)
        stores, loads = self.scratch.hoist(nodes, order)
        first = self._plan(Nest(tuple(stores), nest.parallel))
        return first + self._plan(nest.rewritten(Rewriter(replaced=loads)))


def _nodes(stores: Iterable[Store]) -> list[Expr]:
    return postorder(operand for store in stores for operand in store.operands)


def _nest_of(stores: Iterable[Store]) -> Nest:
    return Nest(tuple(stores), ())


def _as_store(node: Expr, order: Sequence[Var]) -> Store:
    """Return a placeholder for the store of a partial result, whose shape is not known yet."""
    over = tuple(var for var in order if var in node.free)
    return Store(Buffer("partial", node.dtype), as_index(0), node, over)


def _crosses(node: Expr, grid: Collection[Var]) -> bool:
    return isinstance(node, Reduce) and any(var in grid for var in node.over)


def _divide_stores(nest: Nest, grid: list[Var]) -> tuple[list[Store], list[Store]]:
    """Divide the stores into those that this grid can make and those left for a later stage.

    A store that lacks a grid variable is made by the first program along it.
    """
    full = [store for store in nest.stores if set(store.over).issuperset(grid)]
    computed = set(_nodes(full))

    def fits(store: Store) -> bool:
        reductions = (node for node in _nodes([store]) if isinstance(node, Reduce | Scan))
        return any(set(store.over) <= set(x.over) for x in full) and computed.issuperset(reductions)

    return [s for s in nest.stores if fits(s)], [s for s in nest.stores if not fits(s)]


def _rebind_crossing(
    own: list[Store], later: list[Store], grid: list[Var]
) -> tuple[list[Store], list[Store]]:
    """Make each program compute in full the reductions of `own` that run over grid variables."""
    rebinder = rewrites.rebinder(lambda node: grid)
    same = Rewriter(replaced={node: rebinder.expr(node) for node in _nodes(own)})
    return [store.rewritten(same) for store in own], [store.rewritten(same) for store in later]
