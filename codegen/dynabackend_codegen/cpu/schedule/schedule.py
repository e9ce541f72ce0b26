"""The complete schedule of a kernel on a CPU, and the steps that choose one."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from dynabackend_codegen.choices import Choices, Policy, Space, by_cost
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.cost.work import MEMORY_ACCESS_COST, Estimator, element_cost
from dynabackend_codegen.cpu.host import Host
from dynabackend_codegen.cpu.schedule.lookahead import PickedRow, Prefetch, choose_prefetches
from dynabackend_codegen.cpu.schedule.loops import Loop, LoopTree, build_loops
from dynabackend_codegen.cpu.schedule.mapping import LoopMapping, choose_mapping
from dynabackend_codegen.cpu.schedule.recurrences import divide_among_threads, on_one_thread
from dynabackend_codegen.cpu.schedule.setting import Setting
from dynabackend_codegen.cpu.schedule.sorting import LONGEST_NETWORK, sorting_stages
from dynabackend_codegen.cpu.schedule.splitting import with_column_tasks, with_splits
from dynabackend_codegen.cpu.schedule.stage import Stage
from dynabackend_codegen.cpu.schedule.staging import Stager, in_fixed_order
from dynabackend_codegen.cpu.schedule.tasks import Task
from dynabackend_codegen.cpu.schedule.words import in_words
from dynabackend_codegen.ir.expr import Apply, Buffer, Load, Reduce, Scan, loops_of
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.kernel import Kernel, Repeat, Store, nested
from dynabackend_codegen.ir.kernel import Loop as TimeLoop
from dynabackend_codegen.ir.printing import format_loop
from dynabackend_codegen.ir.sizes import Size, product
from dynabackend_codegen.ir.state import Reducer
from dynabackend_codegen.staging.names import labels
from dynabackend_codegen.staging.networks import is_arranging, with_networks
from dynabackend_codegen.staging.recurrences import Sweep
from dynabackend_codegen.staging.scratch import Scratch

# The choices that are worth timing, the weightiest first.
_TUNED = ("lanes", "block", "tile", "prefetch", "copies", "skip", "order", "parts")


@dataclass(frozen=True)
class StageSchedule:
    stage: Stage
    mapping: LoopMapping
    tree: LoopTree
    prefetches: list[Prefetch | PickedRow]
    work: Size  # in operations on single elements
    parallel_work: int  # with less work than this, it runs on one thread
    loops: tuple[TimeLoop, ...] = ()  # those of a recurrence that it runs in

    def lines(self) -> Iterator[str]:
        if self.mapping.unrolled:
            yield f"unrolled: {', '.join(f'{v} < {v.extent}' for v in self.mapping.unrolled)}"
        yield from self._lines(self.tree.body)

    def _lines(self, body: Sequence[Loop | Task]) -> Iterator[str]:
        for item in body:
            if isinstance(item, Task):
                yield self._task_line(item)
                continue
            fetched = [each.buffer.name for each in self.prefetches if each.loops[0] is item]
            notes = {
                "parallel": item.is_parallel,
                f"{item.lanes} lanes": item.lanes > 1,
                f"{item.copies} at a time": item.copies > 1,
                f"written out {item.rounds} times": item.rounds > 1,
                f"{item.tail} tail": item.step > 1 and item.leftover != 0,
                "skips masked steps": item.skips,
                f"prefetches {', '.join(fetched)}": fetched,
            }
            listed = ", ".join(note for note, applies in notes.items() if applies)
            yield f"for {item.var} < {item.extent}:{f'  # {listed}' if listed else ''}"
            yield from (f"  {line}" for line in self._lines(item.body))

    def _task_line(self, task: Task) -> str:
        match task.subject:
            case Store(buffer):
                return f"store {buffer.name}"
            case Reduce(reducer) | Scan(reducer):
                text = f"{reducer} {self.tree.sums.get(task, '')}".rstrip()
            case Load(buffer):
                text = f"pack {buffer.name}"
            case other:
                text = str(other.prim) if isinstance(other, Apply) else "value"
        array = self.tree.arrays.get(task)
        return f"{text} -> scratch[{', '.join(map(str, array.dims))}]" if array else text


@dataclass(frozen=True)
class Schedule:
    """Stages run one after another, and hand partial results on through `temporaries`."""

    stages: tuple[StageSchedule, ...]
    temporaries: dict[Buffer, Size]  # with their lengths
    choices: Choices
    sweep: Sweep | None = None
    in_tasks: int = 0  # so many stages come first, and each task of `sweep` runs them by itself

    def __str__(self) -> str:
        axes = self.sweep.axes if self.sweep else ()
        lines = [f"{axis.counter}: {axis.block} of {axis.extent} for each task" for axis in axes]
        return "\n".join([*lines, *_lines(nested((each, each.loops) for each in self.stages))])


def _lines(body: Sequence[StageSchedule | Repeat[StageSchedule]]) -> Iterator[str]:
    for item in body:
        yield format_loop(item.loop) if isinstance(item, Repeat) else f"{item.stage.name}:"
        inner = _lines(item.body) if isinstance(item, Repeat) else item.lines()
        yield from (f"  {line}" for line in inner)


def space(kernel: Kernel, host: Host, machine: Machine) -> Space[Schedule]:
    return Space(functools.partial(choose, kernel, host, machine), _TUNED)


def choose(kernel: Kernel, host: Host, machine: Machine, policy: Policy = by_cost) -> Schedule:
    """Return the schedule whose choices `policy` makes."""
    setting, scratch = Setting(Estimator(kernel.hints), host, machine, Choices(policy)), Scratch()
    kernel = with_networks(kernel, LONGEST_NETWORK, setting.choices)
    sweep = divide_among_threads(kernel, setting, scratch) if kernel.recurrence else None
    nests = [*zip(sweep.nests, sweep.loops, strict=True)] if sweep else []
    in_tasks = len(nests) if sweep and sweep.axes else 0
    nests += [(nest, ()) for nest in (sweep.after if sweep else kernel.nests)]
    if sweep:
        setting = replace(setting, sizes=setting.sizes.including(sweep.widths))
    scheduled: list[StageSchedule] = []
    for number, (nest, loops) in enumerate(nests):
        scope = setting.within(f"nest{number}") if nests[1:] else setting
        if is_arranging(nest):
            steps = [*sorting_stages(nest, scope, scratch)]
        elif number < in_tasks:
            steps = [([on_one_thread(nest, scope)], scope, loops)]
        else:
            steps = [(Stager(scope, scratch).stages(nest), scope, loops)]
        for stages, own, around in steps:
            for stage, name in labels(stages, lambda stage: stage.name).items():
                scheduled.append(replace(_schedule(stage, own.within(name)), loops=around))
    return Schedule(tuple(scheduled), scratch.lengths, setting.choices, sweep, in_tasks)


def _schedule(stage: Stage, setting: Setting) -> StageSchedule:
    work = _work(stage)
    stage = with_splits(with_column_tasks(in_words(stage, setting), setting), setting)
    mapping = choose_mapping(stage, setting)
    tree = build_loops(stage, mapping, setting)
    if repeated := _repeated_sums(stage, tree):
        # Each copy must have the same bits, or a minimum would equal none of its terms.
        stage, setting = in_fixed_order(stage, repeated), setting.within("ordered")
        mapping = choose_mapping(stage, setting)
        tree = build_loops(stage, mapping, setting)
    prefetches = choose_prefetches(tree, setting, not (stage.product_lane and stage.outer_axis))
    return StageSchedule(stage, mapping, tree, prefetches, work, int(setting.machine.parallel_work))


def _repeated_sums(stage: Stage, tree: LoopTree) -> set[tuple[Reducer, tuple[Var, ...]]]:
    counts = Counter(task.subject for task in tree.paths)
    return {
        (node.reducer, node.over)
        for node, count in counts.items()
        if count > 1 and isinstance(node, Reduce) and node.reducer.rounds and not node.fixed_order
        if stage.outer_axis not in node.over
    }


def _work(stage: Stage) -> Size:
    costs = [(loops_of(node), element_cost(node)) for node in stage.nest.nodes]
    costs += [(frozenset(store.over), MEMORY_ACCESS_COST) for store in stage.nest.stores]
    totals: dict[Size, float] = {}
    for loops, cost in costs:
        points = product(var.extent for var in loops)
        totals[points] = totals.get(points, 0) + cost
    return sum(points * round(cost) for points, cost in totals.items())
