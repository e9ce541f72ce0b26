"""The CPU's rules for a nest that sorts: how many rows it takes at once, and how threads do it.

Threads take whole rows if there are enough. Otherwise samples of a row divide it into buckets: each
thread partitions a piece of the row, the pieces of each bucket are joined, and it is sorted.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from dynabackend_codegen.cpu.schedule.setting import Setting
from dynabackend_codegen.cpu.schedule.stage import MANY_TASKS, Stage
from dynabackend_codegen.cpu.schedule.staging import LONG_ROW, Stager
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.arrangements import SORTED
from dynabackend_codegen.ir.dtypes import I64
from dynabackend_codegen.ir.expr import Buffer, Call, Expr, Load, Scan, load, looped, position
from dynabackend_codegen.ir.index import Index, Var, as_index
from dynabackend_codegen.ir.kernel import Loop, Nest, Store
from dynabackend_codegen.ir.sizes import Size, is_static, normal
from dynabackend_codegen.staging.scratch import Scratch
from dynabackend_codegen.staging.sorting import Rows, Sorting, in_steps, row_number

LONGEST_NETWORK = 32
_SAMPLES = 128  # for each bucket, which keeps their sizes within a tenth of each other
_PASS_COST = 10  # of partitioning or moving one key
_MOST_CHUNK_BYTES = 8 << 20  # for each core
_CORES_WORTH_A_SPLIT_SELECTION = 8  # one core finds a few ranks in about two passes


def sorting_stages(
    nest: Nest, setting: Setting, scratch: Scratch
) -> Iterator[tuple[list[Stage], Setting, tuple[Loop, ...]]]:
    """Yield each step's stages, the setting to schedule them in, and the loop over chunks."""
    steps, widths = in_steps(nest, setting.sizes, scratch, lambda rows: _chunk(rows, setting))
    setting = replace(setting, sizes=setting.sizes.including(widths))
    for number, (step, loop) in enumerate(steps):
        scope = setting.within(f"step{number}")
        if isinstance(step, Sorting):
            stages = _Sorter(step, scope, scratch).stages()
        else:
            stages = Stager(scope, scratch).stages(step)
        yield stages, scope, (loop,) if loop else ()
    for buffer, length in scratch.lengths.items():  # all chunks use the memory of a whole one
        scratch.lengths[buffer] = length if is_static(length) else normal(length.xreplace(widths))


def _chunk(rows: Rows, setting: Setting) -> int:
    """The keys fill each core's cache. With fewer, threads would wait for each other too often."""
    cores, extent = min(setting.host.cores, MANY_TASKS), rows.var.extent
    wanted = max(cores * setting.host.l2_bytes, 8 * rows.reused_bytes) // rows.held_bytes
    most = cores * _MOST_CHUNK_BYTES // rows.held_bytes
    step = max(min(max(wanted, 2 * cores), most), 1)
    unit = cores * (16 if step >= 64 * cores else 1) if step >= cores else 1
    step -= step % unit
    if is_static(extent):
        even = (n for n in range(step, step // 2, -unit) if extent % n == 0)
        step = 0 if 2 * extent <= 3 * step else next(even, step)
    return setting.choices.take("chunk_rows", step, lambda: sorted({step, 1, 3, 16, 256}))


class _Sorter:
    def __init__(self, sorting: Sorting, setting: Setting, scratch: Scratch) -> None:
        self._sorting, self._setting, self._scratch = sorting, setting, scratch
        self._rows, self._length = sorting.rows, sorting.length
        self._keys = keys = sorting.fill.stores[0].buffer
        self._spare = scratch.allot(f"spare_{keys.name}", keys.dtype, scratch.lengths[keys])
        self._likely = setting.sizes.size(sorting.length)

    def stages(self) -> list[Stage]:
        sorting, sizes = self._sorting, self._setting.sizes
        cores, rows = min(self._setting.host.cores, MANY_TASKS), sizes.points(self._rows)
        first, stop = map(sizes.size, sorting.wanted)
        is_selection = (stop - first) * 8 < self._likely
        pays = self._likely >= LONG_ROW and rows < 4 * cores and rows % cores != 0
        pays &= not is_selection or cores >= _CORES_WORTH_A_SPLIT_SELECTION * rows
        usual = min(2 << (cores - 1).bit_length(), MANY_TASKS) if pays else 1
        parts = self._setting.choices.take("parts", usual, lambda: (1, 2, 4, 8, 16))
        return self._filled() + (self._in_buckets(parts) if parts > 1 else self._whole())

    def _filled(self) -> list[Stage]:
        """Keys start in the spare buffer, or a short row's load would wait for its neighbour."""
        keys, *others = (fill := self._sorting.fill).stores
        stores = replace(keys, buffer=self._spare), *others
        return self._nest(replace(fill, stores=stores), keys.buffer.name)

    def _whole(self) -> list[Stage]:
        ends = position(0), position(self._length)
        return [self._sort((), self._spare, self._keys, *ends, self._likely)]

    def _in_buckets(self, parts: int) -> list[Stage]:
        scratch, rows, length = self._scratch, self._rows, self._length
        source, target, row = self._spare, self._keys, row_number(rows)
        sample = Var(parts * _SAMPLES, "sample")
        samples, index = scratch.dense("samples", source.dtype, (*rows, sample))
        taken = load(source, row * length + sample.index * length // sample.extent)
        fill = Nest((Store(samples, index, taken, (*rows, sample)),), rows)
        own = _Sorter(Sorting(fill, rows, (sample,), (0, sample.extent)), self._setting, scratch)
        stages = own._filled() + own._whole()

        # Where each bucket starts within each piece of the row.
        piece, bucket, cut = Var(parts, "piece"), Var(parts, "bucket"), Var(parts + 1, "cut")
        cuts, index = scratch.dense("cuts", I64, (*rows, piece, cut))
        place = lambda piece, bucket: (row * parts + piece) * (parts + 1) + bucket
        start = lambda piece, bucket: load(cuts, place(piece, bucket))
        size = lambda piece, bucket: start(piece, bucket + 1) - start(piece, bucket)
        ends = position((piece.index + cut.index // parts) * length // parts)
        stages += self._nest(Nest((Store(cuts, index, ends, (*rows, piece, cut)),), rows), "cuts")
        for gap in (parts >> n for n in range(1, parts.bit_length())):
            span = Var(parts // gap // 2, "span")
            low = span.index * 2 * gap
            pivot = load(samples, (row * parts + low + gap) * _SAMPLES)
            args = start(piece.index, low), start(piece.index, low + 2 * gap), pivot
            cost = self._likely // parts // span.extent * _PASS_COST
            middle = Call("partition", self._addresses(source, target), args, cost)
            stages.append(self._stage(middle, (piece, span), (cuts, place(piece.index, low + gap))))
            source, target = target, source

        # Where each of those goes, once the pieces of a bucket lie side by side.
        both = Var(parts * parts, "part")
        offsets, index = scratch.dense("offsets", I64, (*rows, both))
        count = size(both.index % parts, both.index // parts)
        before = Store(offsets, index, Scan(reducers.SUM, both, count) - count, (*rows, both))
        stages += self._nest(Nest((before,), rows), "offsets")
        offset = lambda piece: load(offsets, (row * parts + bucket.index) * parts + piece)
        pair = piece.index, bucket.index
        args = start(*pair), offset(piece.index), size(*pair)
        cost = self._likely // both.extent * _PASS_COST
        move = Call("move", self._addresses(source, target), args, cost)
        stop = offset(parts - 1) + size(parts - 1, bucket.index)
        sort = self._sort((bucket,), target, source, offset(0), stop, self._likely // parts)
        return [*stages, self._stage(move, (bucket, piece)), sort]

    def _sort(
        self, over: Sequence[Var], source: Buffer, spare: Buffer, low: Expr, high: Expr, count: int
    ) -> Stage:
        args = low, high, *map(position, self._sorting.wanted)
        addresses = self._addresses(source, spare, self._keys)
        return self._stage(Call("sort", addresses, args, count * SORTED.cost), over)

    def _addresses(self, *buffers: Buffer) -> tuple[Load, ...]:
        start: Size = row_number(self._rows) * self._length
        return tuple(load(buffer, as_index(start)) for buffer in buffers)  # type: ignore[misc]

    def _stage(
        self, call: Call, over: Sequence[Var], result: tuple[Buffer, Index] | None = None
    ) -> Stage:
        """Return the stage that makes one call at a time, for each row and each step of `over`."""
        loops = looped((*self._rows, *over))
        store = Store(*(result or self._scratch.dense(call.routine, I64, loops)), call, loops)
        return Stage(Nest((store,), loops), blocks=frozenset(loops))

    def _nest(self, nest: Nest, name: str) -> list[Stage]:
        return Stager(self._setting.within(name), self._scratch).stages(nest)
