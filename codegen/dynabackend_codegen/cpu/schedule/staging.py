"""Divides a nest into stages, in each of which threads can work without meeting.

Most nests are one stage. A reduction that runs across the parallel axes is done in a fixed number
of parts, and a later stage merges them. That number depends on the sizes and the host, so results
do not depend on the number of threads.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from itertools import takewhile

from dynabackend_codegen.cost.work import MEMORY_ACCESS_COST, operation_cost
from dynabackend_codegen.cpu.schedule.mapping import choose_product_lane
from dynabackend_codegen.cpu.schedule.products import (
    LONG_EPILOGUE,
    block_product,
    with_rows_widened,
)
from dynabackend_codegen.cpu.schedule.scatters import ordered_stages
from dynabackend_codegen.cpu.schedule.setting import Setting
from dynabackend_codegen.cpu.schedule.stage import MANY_TASKS, SKIPPED_TOO_MUCH, Stage
from dynabackend_codegen.cpu.schedule.words import checked_form, in_words
from dynabackend_codegen.ir.dots import is_dot
from dynabackend_codegen.ir.dtypes import I64
from dynabackend_codegen.ir.expr import TRUE, Apply, Expr, Load, Reduce, check, loops_of
from dynabackend_codegen.ir.index import Var, in_order
from dynabackend_codegen.ir.kernel import Nest, Store, by_loops
from dynabackend_codegen.ir.sizes import is_static
from dynabackend_codegen.ir.state import Reducer
from dynabackend_codegen.ir.traversal import Rewriter, postorder
from dynabackend_codegen.staging.mask_bounds import find_mask_bounds
from dynabackend_codegen.staging.names import label
from dynabackend_codegen.staging.partials import save_partials
from dynabackend_codegen.staging.scans import can_regroup, in_chunks, scanned_variable
from dynabackend_codegen.staging.scratch import Scratch
from dynabackend_codegen.staging.skipping import skip_masked
from dynabackend_codegen.staging.softmax import Rules, in_one_pass

_FEWEST_TASKS = 8
LONG_ROW = 1 << 15  # an idle core is worth the extra passes over the parts of such a row
_MOST_PARTIAL_RESULTS = 1 << 21
# Accumulators for this many columns fit in registers.
_REGISTER_COLUMNS = 128


class Stager:
    def __init__(self, setting: Setting, scratch: Scratch) -> None:
        self._setting = setting
        self._scratch = scratch
        self._sizes = setting.sizes
        self._host = setting.host
        self._choices = setting.choices
        self._parallel_work = setting.machine.parallel_work
        self._parts: set[Var] = set()

    def stages(self, nest: Nest) -> list[Stage]:
        before, nest = self._lone_product_prepared(in_one_pass(nest, Rules()))
        stages = before + _with_repeats_ordered(self._split(nest))
        stages = [each for stage in stages for each in self._with_skipping(stage)]
        return [each for stage in stages for each in self._with_checked_form(stage)]

    def _with_checked_form(self, stage: Stage) -> list[Stage]:
        """Return stages that test the factors, and then run its quicker form or else itself."""
        if not (found := checked_form(stage, self._setting)):
            return [stage]
        (quick, is_safe), tests = found, list[Store]()
        self._scratch.save(is_safe.to(I64), (), tests, "safe")
        forms = (replace(x, only_if=(tests[0].buffer, n)) for x, n in ((quick, 1), (stage, 0)))
        return [*self._by_loops(tests), *forms]

    def _lone_product_prepared(self, nest: Nest) -> tuple[list[Stage], Nest]:
        """Return the stages that ready a narrow product for blocking, and what is left of it."""
        totals = nest.reductions
        if len(totals) != 1 or not is_dot(totals[0]):
            return [], nest
        nest = in_words(Stage(nest), self._setting).nest
        total, *others = filter(is_dot, nest.nodes)  # another one undoes the bias of int8
        stores, loads = self._scratch.hoist(others, nest.variables)
        if not others:
            rows = self._setting.within("rows")
            stores, loads = with_rows_widened(total, nest, rows, self._scratch)
        return self._by_loops(stores), nest.rewritten(Rewriter(replaced=loads)) if loads else nest

    def _with_skipping(self, stage: Stage) -> list[Stage]:
        """Return stages that find the range that a mask leaves, and one that keeps to it."""
        nest = stage.nest
        variables = [] if stage.outer_axis or stage.blocks else nest.variables
        bounds = find_mask_bounds(nest, variables, self._sizes)
        if not bounds or not self._choices.flag(f"{stage.name}.skip", True):
            return [stage]
        stores, skipping = skip_masked(bounds, self._scratch, nest.parallel, lambda _: True)
        # A row that is masked throughout has no neutral terms.
        skipping = replace(skipping, is_on=skipping.is_on & (skipping.start < skipping.stop))
        # The test is the value of one more store, so that it runs once for each row.
        tests, stores_after = skipping.holds | ~skipping.is_on, list(nest.stores)
        if tests is not TRUE:
            over = [var for var in nest.variables if var in tests.free or var in nest.parallel]
            self._scratch.save(check(TRUE, tests, SKIPPED_TOO_MUCH), over, stores_after)
        nest = Nest(tuple(stores_after), nest.parallel)
        last = replace(stage, nest=nest, skipping=skipping, switch=stores[0].buffer)
        return [*self._by_loops(stores), last]

    def _split(self, nest: Nest) -> list[Stage]:
        sizes = self._sizes
        stored = sum(sizes.points(store.over) for store in nest.stores) * MEMORY_ACCESS_COST
        is_fixed = all(is_static(var.extent) for var in nest.variables)
        if is_fixed and sizes.work(nest.nodes) + stored < self._parallel_work:
            return [Stage(replace(nest, parallel=()))]
        if nest.is_ordered:
            return self._scan_in_chunks(nest) or ordered_stages(nest, self._setting, self._scratch)
        if blocked := block_product(nest, self._setting.within(label(nest.stores[0]))):
            return self._product_stages(blocked)
        if apart := self._epilogue_apart(nest):
            return apart
        parallel, outer_axis = self._choose_parallel(nest)
        in_parts = outer_axis is not None and self._needs_parts(parallel, outer_axis)
        return self._peel(nest, parallel, outer_axis, in_parts)

    def _epilogue_apart(self, nest: Nest) -> list[Stage] | None:
        """With lanes on the terms, sums come singly. A later stage takes them by vectors."""
        totals = nest.reductions
        over = nest.stores[0].over
        if not (
            totals
            and not nest.ragged
            and all(is_dot(x) and x.over == totals[0].over and x.free == {*over} for x in totals)
            and all(store.over == over for store in nest.stores)
        ):
            return None
        outside = postorder((store.value for store in nest.stores), totals.__contains__)
        after = [x for x in outside if isinstance(x, Apply) and x.free == totals[0].free]
        machine = self._setting.machine
        work = self._sizes.work(after) * machine.operation * self._host.vector_bits / 32
        setting = self._setting.within(f"{label(nest.stores[0])}.apart")
        if (
            sum(map(operation_cost, after)) <= LONG_EPILOGUE
            or work < 2 * machine.launch
            or choose_product_lane(nest, setting) not in totals[0].over
            or not setting.choices.flag("epilogue", True)
        ):
            return None
        stores, loads = self._scratch.hoist(totals, over)
        sums, rest = Nest(tuple(stores), nest.parallel), nest.rewritten(Rewriter(replaced=loads))
        return [*self._split(sums), *self._split(rest)]

    def _product_stages(self, stage: Stage) -> list[Stage]:
        """Have threads share out the terms of a product whose results make too few tasks."""
        nest, axis, lane = stage.nest, stage.outer_axis, stage.product_lane
        tasks = self._sizes.points(nest.parallel)
        if not (axis and lane) or stage.blocks != {axis} or tasks >= _FEWEST_TASKS:
            return [stage]
        (total,) = (node for node in nest.reductions if axis in node.over)
        part, order = self._part(axis, [total], tasks), nest.stores[0].over
        layout = (*(var for var in order if var is not lane), lane)
        partials, merged = save_partials(self._scratch, [total], [part], layout)
        first = Nest((replace(partials[0], over=(part, *order)),), (*nest.parallel, part))
        rewriter = Rewriter(replaced=merged)
        last = tuple(replace(store.rewritten(rewriter), over=layout) for store in nest.stores)
        return [replace(stage, nest=first, part=part), *self._split(Nest(last, layout))]

    def _scan_in_chunks(self, nest: Nest) -> list[Stage] | None:
        """Have threads share a long scan that has too few rows or columns to share."""
        along, sizes = scanned_variable(nest), self._sizes
        if along is None or not can_regroup(nest):
            return None
        length = sizes.extent(along)
        pays = length >= LONG_ROW and sizes.points(nest.stores[0].over) == length
        # One core adds integers as fast as it reads them, so two do not make up for another pass.
        pays &= self._host.cores > 2 or nest.stores[0].buffer.dtype.is_float
        step = 1 << max(length // MANY_TASKS, 1).bit_length()
        legal = lambda: [0, *(1 << n for n in range(1, (length - 1).bit_length()))]
        step = self._choices.take(f"{label(nest.stores[0])}.scan_chunk", step * pays, legal)
        if not step:
            return None
        nests = in_chunks(nest, along, step, self._scratch)
        return [Stage(each, blocks=frozenset(each.parallel[-1:])) for each in nests]

    def _choose_parallel(self, nest: Nest) -> tuple[tuple[Var, ...], Var | None]:
        sizes, parallel = self._sizes, nest.parallel
        whole = self._parts | nest.ragged
        free = (node for node in nest.reductions if node.over and not node.fixed_order)
        reductions = [node for node in free if whole.isdisjoint(node.over)]
        if crossing := [node for node in reductions if not set(parallel).isdisjoint(node.over)]:
            kept = takewhile(lambda var: all(var in node.free for node in crossing), parallel)
            crossed = [var for var in parallel if any(var in node.over for node in crossing)]
            return tuple(kept), self._outer_axis(crossed)
        outermost = [node for node in reductions if node.free <= set(parallel)]
        if not outermost:
            widest = max((store.over for store in nest.stores), key=sizes.points)
            has_few = sizes.points(parallel) < _FEWEST_TASKS and not reductions
            return widest if has_few else parallel, None
        main = max(outermost, key=lambda node: sizes.work(postorder([node])))
        outer_axis = self._outer_axis(main.over)
        for node in postorder([main]):
            if isinstance(node, Load) and node.free >= loops_of(main):
                step = lambda var: abs(sizes.size(node.index.stride(var) or 0))
                columns = [var for var in parallel if 0 < step(var) < step(outer_axis)]
                batch = tuple(takewhile(lambda var: var not in columns, parallel))
                is_wide = sizes.points(columns) > _REGISTER_COLUMNS
                span = sizes.points([outer_axis, *columns]) * node.dtype.itemsize
                is_tall = span > self._host.l2_bytes // 2
                is_tall &= sizes.extent(outer_axis) > 2 * _FEWEST_TASKS
                # A top-k changes often in the first terms of each part, so columns make the tasks.
                is_tall &= not (is_wide and main.reducer.may_change)
                if columns and is_tall and (is_wide or sizes.points(batch) < _FEWEST_TASKS):
                    return batch, outer_axis
        is_long = sizes.extent(outer_axis) >= _FEWEST_TASKS or not is_static(outer_axis.extent)
        if sizes.points(parallel) < _FEWEST_TASKS and is_long:
            return (), outer_axis
        return parallel, outer_axis if is_long and self._needs_parts(parallel, outer_axis) else None

    def _needs_parts(self, parallel: tuple[Var, ...], outer_axis: Var) -> bool:
        is_long = self._sizes.extent(outer_axis) >= LONG_ROW
        cores = min(self._host.cores, MANY_TASKS) if is_long else 0
        return self._sizes.points(parallel) < max(cores, _FEWEST_TASKS)

    def _outer_axis(self, variables: Sequence[Var]) -> Var:
        long = [var for var in variables if self._sizes.extent(var) >= MANY_TASKS]
        return long[0] if long else max(variables, key=self._sizes.extent)

    def _peel(
        self, nest: Nest, parallel: tuple[Var, ...], outer_axis: Var | None, in_parts: bool
    ) -> list[Stage]:
        """Takes out, innermost first, the reductions that no single task can finish."""
        split = {*parallel, outer_axis} if in_parts and outer_axis else set(parallel)
        in_place = nest.updated_in_place
        stores, stages = list(nest.stores), []
        while True:
            ready, blocked = self._first_foreign(stores, split)
            if not ready:
                break
            replaced: dict[Expr, Expr] = {}
            free = (x for x in ready if not x.fixed_order and x.free.issuperset(parallel))
            across = [node for node in free if in_parts and outer_axis in node.over]
            if across and outer_axis:
                inside = (x for x in stores if split.issubset(x.over) and x.buffer not in in_place)
                along = [store for store in inside if blocked.isdisjoint(store.operands)]
                stores = [store for store in stores if store not in along]
                stage, replaced = self._stage_in_parts(across, along, stores, parallel, outer_axis)
                stages.append(stage)
            early = [node for node in ready if node not in across]
            apart, loads = self._scratch.hoist(early, in_order(nest.variables))
            replaced |= loads
            stages += self._by_loops(apart)
            rewriter = Rewriter(replaced=replaced)
            stores = [store.rewritten(rewriter) for store in stores]

        whole = tuple(store for store in stores if split.issubset(store.over))
        rest = self._by_loops([store for store in stores if store not in whole])
        if in_parts and outer_axis:
            parallel, outer_axis = (*parallel, outer_axis), None
        last = [Stage(Nest(whole, parallel), outer_axis)] if whole else []
        updates_first = any(store.buffer in in_place for store in whole)
        tail = rest + last if updates_first else last + rest
        return stages + sorted(tail, key=lambda p: any(s.buffer in in_place for s in p.nest.stores))

    def _first_foreign(
        self, stores: Sequence[Store], split: set[Var]
    ) -> tuple[list[Reduce], set[Expr]]:
        """The innermost reductions that no task can finish, and all that waits for them."""

        def is_foreign(node: Reduce) -> bool:
            return not node.free >= split and (
                not split.isdisjoint(node.over)
                or self._sizes.work(postorder([node])) > self._parallel_work
            )

        ready: list[Reduce] = []
        blocked: set[Expr] = set()
        for node in Nest(tuple(stores), ()).nodes:
            if not blocked.isdisjoint(node.operands):
                blocked.add(node)
            elif isinstance(node, Reduce) and is_foreign(node):
                ready.append(node)
                blocked.add(node)
        return ready, blocked

    def _stage_in_parts(
        self,
        reductions: list[Reduce],
        along: list[Store],
        later: list[Store],
        parallel: tuple[Var, ...],
        outer_axis: Var,
    ) -> tuple[Stage, dict[Expr, Expr]]:
        """For `along` and parts of the reductions; and what stands for its results in `later`."""
        part = self._part(outer_axis, reductions, self._sizes.points(parallel))
        order = in_order({var for node in reductions for var in node.free})
        partials, replaced = save_partials(self._scratch, reductions, [part], order)
        # A task's own reductions are kept for later stages rather than done again.
        done = set(postorder(reductions))
        for node in postorder((x for s in later for x in s.operands), replaced.__contains__):
            if node in done and isinstance(node, Reduce) and node.free == {*parallel, outer_axis}:
                replaced[node] = self._scratch.save(node, [*parallel, outer_axis], along)
        nest = Nest((*along, *partials), (*parallel, part))
        return Stage(nest, outer_axis, part), replaced

    def _by_loops(self, stores: Sequence[Store]) -> list[Stage]:
        nests = (Nest(tuple(group), group[0].over) for group in by_loops(stores))
        return [stage for nest in nests for stage in self._split(nest)]

    def _part(self, outer_axis: Var, reductions: Sequence[Reduce], tasks: int) -> Var:
        extent = self._sizes.extent(outer_axis)
        results = sum(self._sizes.points(node.free) for node in reductions)
        most = max(_FEWEST_TASKS, _MOST_PARTIAL_RESULTS // max(results, 1))
        wanted = min(MANY_TASKS, max(8 * MANY_TASKS // max(tasks, 1), 2))
        count = min(wanted, most, max(extent // 64, min(extent, _FEWEST_TASKS), 2))
        powers = lambda: (2, 4, 8, 16, 32, 64, 128)
        name = f"partial_{label(reductions[0])}.parts"
        part = Var(self._choices.take(name, 1 << count.bit_length() - 1, powers), "part")
        self._parts.add(part)
        return part


def _with_repeats_ordered(stages: list[Stage]) -> list[Stage]:
    """A reduction that several stages compute must have the same bits in each."""
    counts = Counter(n for stage in stages for n in stage.nest.reductions)
    repeated = {(node.reducer, node.over) for node, count in counts.items() if count > 1}
    split = (x for stage in stages for x in stage.nest.reductions if stage.outer_axis in x.over)
    repeated -= {(node.reducer, node.over) for node in split}
    return [in_fixed_order(stage, repeated) for stage in stages] if repeated else stages


def in_fixed_order(stage: Stage, kinds: Container[tuple[Reducer, tuple[Var, ...]]]) -> Stage:
    """Fix the order of each reduction whose reducer and variables are among `kinds`."""

    def order(node: Expr) -> Expr:
        if isinstance(node, Reduce) and (node.reducer, node.over) in kinds:
            return node.in_fixed_order()
        return node

    return replace(stage, nest=stage.nest.rewritten(Rewriter(after=order)))
