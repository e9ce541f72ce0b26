"""Writes the body of the Triton function in which each program runs a recurrence's time loop."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable, Sequence

from dynabackend_codegen.gpu.emit.emitter import emit_body
from dynabackend_codegen.gpu.emit.values import PRODUCT, triton_type
from dynabackend_codegen.gpu.emit.writer import Writer, size
from dynabackend_codegen.gpu.schedule.stages import PROGRAM, Stage
from dynabackend_codegen.gpu.schedule.tiling import Hardware
from dynabackend_codegen.ir.kernel import Repeat, nested
from dynabackend_codegen.ir.sizes import Size, is_static, normal
from dynabackend_codegen.staging.recurrences import Sweep

_BYTES_IN_FLIGHT = 24 << 10  # these wait in shared memory
_ROUNDS_IN_FLIGHT = 3  # a round's inputs are loaded so far ahead, since each round is brief


class SweepWriter:
    def __init__(
        self,
        sweep: Sweep,
        stages: Sequence[Stage],
        parameters: Iterable[str],
        is_wide: bool,
        gpu: Hardware,
    ) -> None:
        self.helpers: dict[str, str] = {}
        self._sweep, self._stages = sweep, stages
        self._is_wide, self._gpu = is_wide, gpu
        loaded = {x.buffer for stage in stages for x in stage.nest.loads}
        self._exchanged = {*sweep.state, *loaded.intersection(sweep.outputs)}
        self._declarations: dict[str, str] = {}
        registers = (each.name for stage in stages for each in stage.registers.values())
        self._names = {*parameters, *map(str, (*sweep.counters, PROGRAM)), *registers}

    def lines(self) -> list[str]:
        body = self._steps(nested((stage, stage.time) for stage in self._stages))
        return [*self._task(), *self._declarations.values(), *body]

    def _task(self) -> list[str]:
        lines = [f"{PROGRAM} = tl.program_id(0){'.to(tl.int64)' * self._is_wide}"]
        number = str(PROGRAM)
        for axis in reversed(self._sweep.axes):
            count = size(axis.count).binding(PRODUCT + 1)
            lines.append(f"{axis.counter} = {number} % {count}")
            number += f" // {count}"
            if not is_static(axis.width):
                left = normal(axis.extent - axis.counter * axis.block)
                lines.append(f"{axis.width} = {_least(left, axis.block)}")
        return lines

    def _steps(self, steps: Sequence[Stage | Repeat[Stage]]) -> list[str]:
        lines = []
        for step in steps:
            if isinstance(step, Stage):
                lines += self._stage(step)
                continue
            loop, inside = step.loop, self._steps(step.body)
            rounds, number = f"{loop.counter}_rounds", f"{loop.counter}_round"
            counter = f"{rounds} - 1 - {number}" if loop.is_reversed else number
            counter = f"tl.cast({counter}, tl.int64)" if self._is_wide else counter
            is_plain = not any("debug_barrier" in line or line[:4] == "for " for line in inside)
            loaded = sum(_loaded_bytes(each) for each in self._stages if loop in each.time)
            depth = min(_BYTES_IN_FLIGHT // max(loaded, 1), _ROUNDS_IN_FLIGHT) if is_plain else 1
            ahead = f", num_stages={depth}" * (depth > 1)
            lines += [
                f"{rounds} = {_least(loop.count, loop.most)}",
                f"for {number} in tl.range(0, {rounds}{ahead}):",
                *(textwrap.indent(x, "    ") for x in (f"{loop.counter} = {counter}", *inside)),
            ]
        return lines

    def _stage(self, stage: Stage) -> list[str]:
        writer = Writer(stage, self._names, self._is_wide, self._gpu)
        emit_body(writer, "0")
        self._names |= writer.names
        self.helpers |= writer.helpers
        for var, name in writer.block_names.items():
            self._declarations[name] = f"{name}: tl.constexpr = {stage.mappings[var].block}"
        for (buffer, _), (name, axes) in stage.registers.items():
            shape = [stage.mappings[var].block for var in axes]
            self._declarations[name] = f"{name} = tl.full({shape}, 0, {triton_type(buffer.dtype)})"
        lines = writer.lines + [f"{name} = {value}" for name, value in writer.updates.items()]
        # Other threads may read what this stage wrote, or next overwrite what it read.
        is_in_memory = any(buffer in self._exchanged for buffer, _ in stage.accesses)
        return lines + ["tl.debug_barrier()"] * is_in_memory


def _loaded_bytes(stage: Stage) -> int:
    return sum(
        math.prod(stage.mappings[var].block for var in x.free) * x.buffer.dtype.itemsize
        for x in stage.nest.loads
        if (x.buffer, x.index) not in stage.registers
    )


def _least(count: Size, most: int | None) -> str:
    return f"tl.minimum({size(count)}, {most})" if most else str(size(count))
