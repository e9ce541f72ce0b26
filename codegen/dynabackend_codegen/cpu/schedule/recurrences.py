"""The CPU's rules for a recurrence: how threads share it, and how one thread runs a round."""

from __future__ import annotations

from dataclasses import replace

from dynabackend_codegen.cpu.schedule.products import block_product
from dynabackend_codegen.cpu.schedule.setting import Setting
from dynabackend_codegen.cpu.schedule.stage import Stage
from dynabackend_codegen.ir.kernel import Kernel, Nest
from dynabackend_codegen.passes.canonical import merge_variables
from dynabackend_codegen.staging.names import label
from dynabackend_codegen.staging.recurrences import Cut, Offer, Sweep, divide
from dynabackend_codegen.staging.scratch import Scratch

_STATE_BYTES = 24 << 10  # what stays in the first cache beside a round's inputs
_SMALL_STATE = 64  # elements; the lanes of a vector are better spent on several such states
_ROWS_FOR_SHARED_WEIGHTS = 32  # with fewer, each thread would wait for all of the weights


def divide_among_threads(kernel: Kernel, setting: Setting, scratch: Scratch) -> Sweep:
    sizes, host = setting.sizes, setting.host
    width = host.vector_bits // 32
    rounds = zip(kernel.nests, kernel.rounds(sizes.size), strict=True)
    work = sum(sizes.work(nest.nodes) * count for nest, count in rounds)
    cores = host.cores if work >= setting.machine.parallel_work else 1
    spans = {b: sizes.points(i.free) for nest in kernel.nests for b, i in nest.accesses}
    read = [n * b.dtype.itemsize for b, n in spans.items() if b not in kernel.written]

    def rule(axis: Offer, name: str) -> Cut | None:
        is_across = axis.largest <= _SMALL_STATE and axis.scattered * 2 <= axis.held_bytes // 4
        is_across &= axis.is_first
        unit = width if is_across or axis.largest == 1 else 1
        wanted = -(-cores // axis.tasks)
        is_whole = axis.is_partial and wanted == 1
        fitting = axis.extent if is_whole else _STATE_BYTES // axis.held_bytes
        most = max(min(-(-axis.extent // wanted), fitting) // unit, 1) * unit
        even = [n for n in range(most, most // 2, -unit) if axis.extent % (n * wanted) == 0]
        block = even[0] if even else most
        is_idle = block >= axis.extent and not (is_across and axis.largest > 1)
        waits = sum(read) > host.l2_bytes and max(read) > axis.extent * axis.held_bytes
        if is_idle or (waits and axis.extent < cores * _ROWS_FOR_SHARED_WEIGHTS):
            block = 0
        elif waits:
            block = -(-axis.extent // wanted)
        legal = lambda: sorted({0, block, *(1 << n for n in range(axis.extent.bit_length()))})
        block = setting.choices.take(f"{name}.block", block, legal)
        return Cut(block, is_across) if block else None

    sweep = divide(kernel, sizes, scratch, rule)
    return replace(sweep, nests=tuple(map(merge_variables, sweep.nests)))


def on_one_thread(nest: Nest, setting: Setting) -> Stage:
    """Return the one stage of a nest that a task runs by itself."""
    if nest.is_ordered:
        return Stage(replace(nest, parallel=()))
    if not nest.updated_in_place and (
        blocked := block_product(nest, setting.within(label(nest.stores[0])))
    ):
        return blocked
    bound = {var for node in nest.reductions for var in node.over}
    shared = (v for v in nest.parallel if v not in bound and all(v in s.over for s in nest.stores))
    return Stage(replace(nest, parallel=tuple(shared)))
