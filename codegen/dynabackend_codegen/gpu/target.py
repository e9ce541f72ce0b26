"""Schedules a kernel for a GPU, writes it as Triton, and launches it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dynabackend_codegen.choices import Policy, Space, by_cost
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.gpu.ahead_of_time import Binary, compile_function, warm_up
from dynabackend_codegen.gpu.arch import GpuArch
from dynabackend_codegen.gpu.emit.module import Function, Module, write_example, write_module
from dynabackend_codegen.gpu.launching import (
    Allocate,
    Launcher,
    NativeLauncher,
    direct_launcher,
    launcher_through,
)
from dynabackend_codegen.gpu.loading import is_interpreting, load
from dynabackend_codegen.gpu.machine import machine_of
from dynabackend_codegen.gpu.schedule.extents import (
    SizeClass,
    SizeValues,
    evaluate,
    power_of_two_above,
)
from dynabackend_codegen.gpu.schedule.recurrences import require_small_rounds
from dynabackend_codegen.gpu.schedule.stages import Schedule, Stage
from dynabackend_codegen.gpu.schedule.staging import choose, space
from dynabackend_codegen.gpu.schedule.tiling import Hardware
from dynabackend_codegen.ir.kernel import Kernel
from dynabackend_codegen.ir.sizes import estimate, is_static

__all__ = ["Binary", "GpuArch", "GpuKernel"]

_MOST_REMEMBERED_SIZES = 4096


@dataclass(frozen=True)
class _Variant:
    """The code for a size class and an index width."""

    kernel: Kernel
    schedule: Schedule
    module: Module
    arch: GpuArch
    native: NativeLauncher | None

    @cached_property
    def launcher(self) -> Launcher:
        launch = load(self.module.text).launch
        if is_interpreting():
            from dynabackend_codegen.gpu.emulation import emulated

            launch = emulated(launch)
        elif self.arch.backend == "cuda":  # for AMD, Triton also specialises on the tensors' sizes
            return direct_launcher(self.module, self.kernel, self.schedule, self.native)
        return launcher_through(launch, self.kernel, self.schedule)


class GpuKernel:
    """A kernel with its Triton code. Triton itself is imported only to launch or compile.

    Symbolic sizes get a variant for each power of two that changes the schedule, and one for
    64-bit indices; Triton adds its own for alignment. `source`, `schedule`, `launch_count` and
    the compiling methods concern the variant for the kernel's hints.
    """

    def __init__(
        self,
        kernel: Kernel,
        name: str,
        header: str,
        arch: GpuArch,
        allow_tf32: bool = False,
        machine: Machine | None = None,
        policy: Policy = by_cost,
        native: NativeLauncher | None = None,
        policy_sizes: Sequence[int] | None = None,
    ) -> None:
        """With `policy_sizes`, the policy applies only to their size class."""
        self.kernel, self.name, self.header = kernel, name, header
        self._gpu = Hardware(arch, machine or machine_of(arch, allow_tf32), allow_tf32)
        self._policy, self._native = policy, native
        extents = [var.extent for nest in kernel.nests for var in nest.variables]
        extents += kernel.sizes if kernel.recurrence else ()  # these bound its time loops
        self._extents = [extent for extent in dict.fromkeys(extents) if not is_static(extent)]
        self._schedules: dict[tuple[int, ...], Schedule] = {}
        self._variants: dict[tuple[Schedule, frozenset[Stage]], _Variant] = {}
        self._by_sizes: dict[tuple[int, ...], _Variant] = {}
        self._likely = {size.name: estimate(size, kernel.hints) for size in kernel.sizes}
        self._policy_class = None if policy_sizes is None else self._ceilings(policy_sizes)
        self._usual = self._variant(self._likely)
        if sweep := self.schedule.sweep:
            likely = self._size_class(self._ceilings(self._likely.values()))
            require_small_rounds(sweep, self.schedule.launches[0], likely)

    @property
    def schedule(self) -> Schedule:
        return self._usual.schedule

    @property
    def functions(self) -> tuple[Function, ...]:
        return self._usual.module.functions

    @property
    def launch_count(self) -> int:
        return sum(stages[0].runs(self._likely) for stages in self.schedule.launches)

    @cached_property
    def source(self) -> str:
        """The generated code, as a module that can be saved and run."""
        return self._usual.module.text + write_example(self.kernel, self.schedule, self._likely)

    def scratch_bytes(self, sizes: Sequence[int]) -> int:
        schedule, values = self._schedule_at(sizes)
        return sum(evaluate(n, values) * b.dtype.itemsize for b, n in schedule.scratch.items())

    def bytes_moved(self, sizes: Sequence[int], lengths: Sequence[int] = ()) -> int:
        """Count the bytes that all launches read and write, without running them.

        `lengths` of the buffers, in elements, tighten the count for masked loads.
        """
        schedule, values = self._schedule_at(sizes)
        known = dict(zip(self.kernel.buffers, lengths, strict=False))
        return sum(s.bytes_moved(values, known) * s.runs(values) for s in schedule.stages)

    def space(self, sizes: Sequence[int]) -> Space[Schedule]:
        return space(self.kernel, self._size_class(self._ceilings(sizes)), self._gpu)

    def code_for(self, sizes: Sequence[int]) -> str:
        """Return the text of the variant that a launch with `sizes` runs."""
        key = tuple(sizes)
        return (self._by_sizes.get(key) or self._prepare(key)).module.text

    def warm_up(self) -> None:
        """Compiles for the current device now, so that a failure shows before any launch."""
        warm_up(self._usual.module, self.schedule.at_last_chunks(self._likely))

    def compile_ahead_of_time(self, only: int | None = None) -> list[Binary]:
        """Compile the function of each launch, or `only` that of one."""
        values, module = self.schedule.at_last_chunks(self._likely), self._usual.module
        chosen = self.functions if only is None else [self.functions[only]]
        return [compile_function(module, each, self._gpu.arch, values) for each in chosen]

    def launch(
        self,
        tensors: Sequence[Any],
        sizes: Sequence[int],
        arguments: Sequence[float],
        allocate: Allocate,
    ) -> int:
        """Queues the kernel on the current device and stream, and returns 0.

        A failed check is a device-side assertion. Only in Triton's interpreter is it returned,
        as the fault's position plus one.
        """
        return self.launcher_for(sizes)(tensors, sizes, arguments, allocate)

    def launcher_for(self, sizes: Sequence[int]) -> Launcher:
        """Return what `launch` calls for these sizes. Its first use binds the current device."""
        key = tuple(sizes)
        return (self._by_sizes.get(key) or self._prepare(key)).launcher

    def _prepare(self, sizes: tuple[int, ...]) -> _Variant:
        if len(self._by_sizes) >= _MOST_REMEMBERED_SIZES:
            self._by_sizes.clear()
        variant = self._by_sizes[sizes] = self._variant(dict(zip(self._likely, sizes, strict=True)))
        return variant

    def _schedule_at(self, sizes: Sequence[int]) -> tuple[Schedule, SizeValues]:
        values = dict(zip(self._likely, sizes, strict=True))
        schedule = self._variant(values).schedule
        return schedule, schedule.at_last_chunks(values)

    def _ceilings(self, sizes: Iterable[int]) -> tuple[int, ...]:
        values = dict(zip(self._likely, sizes, strict=True))
        return tuple(power_of_two_above(evaluate(extent, values)) for extent in self._extents)

    def _size_class(self, ceilings: Iterable[int]) -> SizeClass:
        return SizeClass(dict(zip(self._extents, ceilings, strict=True)))

    def _variant(self, values: SizeValues) -> _Variant:
        ceilings = self._ceilings(values.values())
        if ceilings not in self._schedules:
            policy = self._policy if self._policy_class in (None, ceilings) else by_cost
            self._schedules[ceilings] = choose(
                self.kernel, self._size_class(ceilings), self._gpu, policy
            )
        schedule = self._schedules[ceilings]
        values = schedule.at_last_chunks(values)
        wide = frozenset(stage for stage in schedule.stages if stage.needs_wide_indices(values))
        if (schedule, wide) not in self._variants:
            module = write_module(self.kernel, schedule, self.name, self.header, self._gpu, wide)
            self._variants[schedule, wide] = _Variant(
                self.kernel, schedule, module, self._gpu.arch, self._native
            )
        return self._variants[schedule, wide]
