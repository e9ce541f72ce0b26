"""Chooses what to prefetch, so that waiting for memory overlaps with arithmetic.

The hardware runs ahead of a loop only while that loop is reading. So the busiest loop of a stage
fetches, a little at each step, what the next iteration of a loop around it will touch: the next row
of a softmax, or the next panel of a weight.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from sympy import Symbol, sympify

from dynabackend_codegen.cost.access import GATHER_COST, access_cost, is_near
from dynabackend_codegen.cost.work import Estimator, operation_cost
from dynabackend_codegen.cpu.host import Host
from dynabackend_codegen.cpu.schedule.loops import Loop, LoopTree
from dynabackend_codegen.cpu.schedule.setting import Setting
from dynabackend_codegen.cpu.schedule.tasks import Task
from dynabackend_codegen.ir.expr import TRUE, Buffer, Check, Load, Reduce, Scan, loops_of
from dynabackend_codegen.ir.index import Index, Indirect, Var, linear
from dynabackend_codegen.ir.kernel import Loop as TimeLoop
from dynabackend_codegen.ir.kernel import Store
from dynabackend_codegen.ir.sizes import Size, is_static, normal
from dynabackend_codegen.ir.traversal import postorder

LINE_BYTES = 64

_SMALL_SHARE = 8  # a tensor this much smaller than the second cache is in it already
_MOST_LINES_IN_A_STEP = 16
_MOST_STEPS_FOR_A_LINE = 16
_ROUNDS_AHEAD = 2
_LINES_AHEAD = 24
_LONGEST_RUN = 1024  # bytes; the hardware catches up with a longer one
_ENDLESS_RUN = 16 << 10  # beside so many bytes, the time to catch up counts for nothing
_SHARED_CACHE_BYTES = 8 << 20
_LINES_AT_ONCE = 8  # this many misses do not fill a core's buffers


@dataclass(frozen=True)
class Block:
    """`rows` runs of `length` adjacent elements, `stride` apart."""

    length: Size
    rows: Size = 1
    stride: Size = 0


@dataclass(frozen=True, eq=False)
class Prefetch:
    """Each iteration of `loops[0]` fetches the `block` at which `index` starts in the next one.

    The work is spread over the steps of the other `loops`, each inside the one before. A step
    fetches `lines` lines from each of `rows` rows. If `rows` is 0, several steps share a row.
    """

    buffer: Buffer
    index: Index
    block: Block
    loops: tuple[Loop, ...]
    lines: int
    rows: int


@dataclass(frozen=True)
class PickedRow:
    """Each step of `loops[0]` fetches the `length` bytes at which `index` starts `ahead` later."""

    buffer: Buffer
    index: Index
    loops: tuple[Loop]
    length: int
    ahead: int


def choose_prefetches(
    tree: LoopTree, setting: Setting, stores: bool = True
) -> list[Prefetch | PickedRow]:
    rows = [*dict.fromkeys(_picked_rows(tree, setting))]
    rows = rows if rows and setting.choices.flag("prefetch_rows", True) else []
    return [*_blocks(tree, setting, stores), *rows]


def _accesses(task: Task, stores: bool = True) -> list[Load | Store]:
    loads: list[Load | Store] = [node for node in task.nodes if isinstance(node, Load)]
    return [*loads, task.subject] if stores and isinstance(task.subject, Store) else loads


def _picked_rows(tree: LoopTree, setting: Setting) -> Iterator[PickedRow]:
    """Yield the short rows that loops take from all over a large table."""
    sizes = setting.sizes
    for access, path in ((x, path) for task, path in tree.paths.items() for x in _accesses(task)):
        index, itemsize = access.index, access.buffer.dtype.itemsize
        picks = [atom for atom, _ in index.terms if not isinstance(atom, Var) and atom.values]
        moving = [n for n, loop in enumerate(path) if any(loop.var in x.free for x in picks)]
        if not moving or not (bounds := linear(x for x in index.terms if x[0] in picks).bounds()):
            continue
        loop, inner = path[moving[-1]], {each.var for each in path[moving[-1] + 1 :]}
        row = [(atom, step) for atom, step in index.terms if atom in inner]
        span = 1 + sum((sizes.extent(var) - 1) * sizes.size(step) for var, step in row)
        length = span * itemsize
        outside = [each.var for each in path[: moving[-1]] if not each.var.limit]
        is_repeated = any(var not in index.free and sizes.extent(var) > 1 for var in outside)
        is_plain = not any(isinstance(x, Reduce | Scan | Check) for x in postorder(index.values))
        if (
            is_plain
            and not (is_repeated or loop.lanes > 1 or loop.rounds > 1)
            and all(each.lanes == 1 or each.var not in index.free for each in path[: moving[-1]])
            and 0 < length <= _LONGEST_RUN
            and sizes.size(bounds[1]) * itemsize > 2 * setting.host.l2_bytes
        ):
            ahead = max(loop.step, _LINES_AHEAD * LINE_BYTES // max(length, LINE_BYTES))
            yield PickedRow(access.buffer, index - linear(row), (loop,), length, ahead)


def _blocks(tree: LoopTree, setting: Setting, stores: bool) -> list[Prefetch]:
    sizes, host = setting.sizes, setting.host
    work: dict[tuple[Loop, ...], float] = {}
    for task, path in tree.paths.items():
        if path and path[-1].is_innermost:
            own = (node for node in task.nodes if path[-1].var in loops_of(node))
            cost = sum(operation_cost(node) * sizes.points(loops_of(node)) for node in own)
            work[path] = work.get(path, 0) + cost
    if not work:
        return []
    busiest = max(work, key=work.__getitem__)
    is_map = not any(isinstance(task.subject, Reduce | Scan) for task in tree.paths)
    if _reads_far_apart(busiest[-1], GATHER_COST if is_map else 0):
        return []
    # A product's tiles read several runs at once, which the hardware follows less well.
    totals = [task.subject for task in tree.paths if not isinstance(task.subject, Store)]
    is_plain = all(isinstance(x, Reduce) and x.args[0].free == x.args[-1].free for x in totals)
    streamed = [task for task in tree.paths if task.is_streamed]
    blocks = [x for x in busiest[:-1] if any(task.binds(x.var) for task in streamed)]
    chooser = _Chooser(busiest, blocks, sizes, host, is_plain and len(work) == 1, not is_map)
    found: dict[tuple[Buffer, Index], Prefetch] = {}
    for task, path in tree.paths.items():
        for access in _accesses(task, stores):
            key = access.buffer, access.index
            if key not in found and (prefetch := chooser.choose(access, path)):
                found[key] = prefetch
    return list(found.values()) if found and setting.choices.flag("prefetch", True) else []


def runs_of_a_later_round(
    accesses: Iterable[tuple[Buffer, Index]], loop: TimeLoop, widths: Mapping[Symbol, int]
) -> dict[tuple[Buffer, Size], int]:
    """Return the start and the bytes of each short run that a recurrence will soon take.

    The hardware does not foresee these, since each round's lie in pages of their own.
    """
    later = loop.counter + (-_ROUNDS_AHEAD if loop.is_reversed else _ROUNDS_AHEAD)
    runs: dict[tuple[Buffer, Size], int] = {}
    for buffer, index in accesses:
        terms = [(var, step) for var, step in index.terms if isinstance(var, Var)]
        offset = sympify(index.offset)
        if len(terms) < len(index.terms) or loop.counter not in offset.free_symbols:
            continue
        span = normal(1 + sum((widths.get(v.extent, v.extent) - 1) * step for v, step in terms))
        if is_static(span) and 0 < span * buffer.dtype.itemsize <= _LONGEST_RUN:
            key = buffer, normal(offset.subs(loop.counter, later))
            runs[key] = max(runs.get(key, 0), span * buffer.dtype.itemsize)
    return runs


def _is_regular(index: Index, outside: tuple[Loop, ...]) -> bool:
    """Return whether an index has only variables, and plain loads that just `outside` moves."""
    fixed = {loop.var for loop in outside}
    is_plain = lambda x: isinstance(x, Load) and x.mask is TRUE and x.index.digits() is not None
    return all(
        isinstance(x, Var) or (isinstance(x, Indirect) and is_plain(x.value) and x.free <= fixed)
        for x, _ in index.terms
    )


def _reads_far_apart(loop: Loop, least_cost: float) -> bool:
    """Its own misses then take all the line buffers that prefetches would need."""
    nodes = (node for task in loop.body if isinstance(task, Task) for node in task.nodes)
    far = (x.index for x in nodes if isinstance(x, Load) and not is_near(x.index.stride(loop.var)))
    return loop.lanes > 1 and any(access_cost(x, loop.var) >= least_cost for x in far)


@dataclass(frozen=True)
class _Chooser:
    busiest: tuple[Loop, ...]  # an innermost loop, after those around it
    term_blocks: list[Loop]  # those of them that count the blocks of a sum's terms
    sizes: Estimator
    host: Host
    is_one_pass: bool  # the stage only stores or reduces, in one loop
    reduces: bool

    @property
    def has_tiles(self) -> bool:
        return any(loop.rounds > 1 for loop in self.busiest)

    def choose(self, access: Load | Store, path: tuple[Loop, ...]) -> Prefetch | None:
        index, itemsize, size = access.index, access.buffer.dtype.itemsize, self.sizes.size
        total = self.sizes.points(index.free) * itemsize
        if total < min(64 << 10, self.host.l2_bytes // _SMALL_SHARE):
            return None
        depth = self._depth(index, path)
        if depth is None or not _is_regular(index, path[:depth]):
            return None
        if not self.reduces and path == self.busiest:
            index, depth = self._whole_run(index, path, depth)
        if (block := self._block(index, path[: depth + 1])) is None:
            return None
        is_shared = any(loop.var not in index.free for loop in path[depth:])
        if path == self.busiest and block.rows != 1 and not is_shared:
            return None
        # Beside one run that is only read, or long and cached, they take the hardware's turns.
        is_long = size(block.length) * itemsize > _LONGEST_RUN and total <= _SHARED_CACHE_BYTES
        is_run = normal((index.stride(path[depth].var) or 0) * path[depth].step) == block.length
        is_run |= is_long and size(block.length) * itemsize > _ENDLESS_RUN
        if self.is_one_pass and is_run and (is_long or self.reduces):
            return None
        is_reread = any(loop.var not in index.free for loop in path[:depth])
        if is_reread and total <= self.host.l2_bytes / 2:
            return None
        length, rows = size(block.length) * itemsize / LINE_BYTES, size(block.rows)
        if length * rows * LINE_BYTES > self.host.l2_bytes / 2:
            return None
        loops, total = self.busiest[depth:], math.ceil(length) * rows
        # A tile of products is best left alone, if the loop around it has steps enough.
        while loops[2:] and (
            loops[-1].rounds == loops[-1].extent
            or (self.has_tiles and total <= self._steps(loops[:-1]) * _LINES_AT_ONCE)
        ):
            loops = loops[:-1]
        steps = self._steps(loops) * all(x.rounds == 1 for x in loops[:-1])
        if not 0 < steps <= total * _MOST_STEPS_FOR_A_LINE:
            return None
        if block.rows == 1 or steps >= 2 * rows:
            lines, rows = math.ceil(length * rows / steps), int(block.rows == 1)
        else:
            lines, rows = math.ceil(length), math.ceil(rows / steps)
        if lines * rows > _MOST_LINES_IN_A_STEP:
            return None
        return Prefetch(access.buffer, index, block, loops, lines, rows)

    def _whole_run(self, index: Index, path: tuple[Loop, ...], depth: int) -> tuple[Index, int]:
        """Find a loop whose steps each take one run, in whatever order: a transposed plane, say."""
        for outer in range(depth, -1, -1):
            falling = (
                x.var for x in path[outer + 1 :] if self.sizes.size(index.stride(x.var) or 0) < 0
            )
            rising = index.substitute({var: var.extent - 1 - var.index for var in falling})
            block = self._block(rising, path[: outer + 1])
            if block and block.rows == 1 and path[outer].var in index.free:
                return (rising, outer) if _is_regular(index, path[:outer]) else (index, depth)
        return index, depth

    def _steps(self, loops: tuple[Loop, ...]) -> int:
        return math.prod(-(-self.sizes.size(loop.extent) // loop.advance) for loop in loops[1:])

    def _depth(self, index: Index, path: tuple[Loop, ...]) -> int | None:
        """Of the innermost loop that moves the access, and repeats the busiest loop in full."""
        tasks = [task for task in self.busiest[-1].body if isinstance(task, Task)]
        found = None
        for depth, (ours, theirs) in enumerate(zip(path, self.busiest[:-1], strict=False)):
            if ours is not theirs:
                break
            is_reduced = all(t.binds(ours.var) and not t.is_streamed for t in tasks)
            repeats = self.sizes.extent(ours.var) > ours.step
            if ours.var in index.free and repeats and not is_reduced:
                found, block = depth, self._block(index, path[: depth + 1])
                count = self.sizes.size(block.length) if block and block.rows == 1 else math.inf
                if ours in self.term_blocks and count * 4 <= self.host.l2_bytes / _SMALL_SHARE:
                    break  # the loops inside read this run again and again
        return found

    def _block(self, index: Index, open_loops: tuple[Loop, ...]) -> Block | None:
        """What one iteration of the last of `open_loops` touches, if that is a block."""
        steps = {loop.var: loop.step for loop in open_loops}
        block: Block | None = Block(1)
        terms = [(var, stride) for var, stride in index.terms if isinstance(var, Var)]
        for var, stride in sorted(terms, key=lambda term: self.sizes.size(term[1])):
            if block is None or self.sizes.size(stride) < 0:
                return None
            block = self._repeated(block, steps.get(var, var.extent), stride)
        return block

    def _repeated(self, block: Block, count: Size, stride: Size) -> Block | None:
        size = self.sizes.size
        if size(count) <= 1:
            return block
        if block.rows != 1:
            continues = normal(block.rows * block.stride) == stride
            return replace(block, rows=normal(block.rows * count)) if continues else None
        if size(stride) <= size(block.length):  # the runs touch or overlap
            return Block(normal(block.length + (count - 1) * stride))
        return Block(block.length, count, stride)
