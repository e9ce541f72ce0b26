"""Runs kernels as machine code, on torch's own threads."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from dynabackend.targets.caching import disk_cache
from dynabackend.targets.surveys import survey_of_cpu
from dynabackend.targets.target import CompiledKernel, Target
from dynabackend.torch_api.libraries import torch_libraries
from dynabackend_codegen.choices import Config, Policy, Space, Supplied, by_cost
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.cpu import sleef
from dynabackend_codegen.cpu.host import Host, native_host
from dynabackend_codegen.cpu.jit import COMPILER, Loaded, link
from dynabackend_codegen.cpu.machine import machine_of
from dynabackend_codegen.cpu.native import CpuKernel, batch_runner, code_of_runner
from dynabackend_codegen.cpu.threads import link_threads

if TYPE_CHECKING:  # a warm start imports no planner
    from dynabackend.planning.plan import Launch


@dataclass(frozen=True)
class CpuTarget(Target):
    language = "llvm"

    machine: Machine
    host: Host
    policy: Policy = by_cost  # it makes the choices of each schedule

    @staticmethod
    def of() -> CpuTarget:
        host = native_host()
        return CpuTarget(machine_of(host, survey_of_cpu(host)), host)

    @property
    def identity(self) -> str:
        return repr((COMPILER, self.machine, with_sleef(self.host), _has_threads()))

    @property
    def compiles_on_any_thread(self) -> bool:
        return True

    @property
    def runs_natively(self) -> bool:
        return self.host == native_host()

    def with_config(self, config: Config, sizes: Sequence[int]) -> CpuTarget:
        return replace(self, policy=Supplied(config))

    def build(self, launch: Launch) -> NativeKernel:
        host = with_sleef(self.host)
        kernel = CpuKernel(launch.kernel, host, self.machine, _has_threads(), self.policy)
        return NativeKernel(kernel, launch.fingerprint)


class MachineCode:
    """A loaded kernel. A program passes several of them to one call of `run_batch`.

    It is pickled as object code, for a process whose target has the same `identity`.
    """

    def __init__(self, code: Loaded, run_batch: Callable[..., int]) -> None:
        self._code = code
        self.address: Any = code.address
        self.run_batch: Any = run_batch

    def run(
        self, tensors: Sequence[torch.Tensor], sizes: Sequence[int], scalars: Sequence[float]
    ) -> int:
        words = [*(tensor.data_ptr() for tensor in tensors), *sizes]
        header = (torch.get_num_threads(), 1, self.address, len(words) + len(scalars))
        return self.run_batch(*header, *words, *map(float, scalars))

    def __reduce__(self) -> tuple[Any, ...]:
        return _linked_again, (self._code.code, code_of_runner(self.run_batch))


class NativeKernel(MachineCode, CompiledKernel):
    def __init__(self, kernel: CpuKernel, fingerprint: str) -> None:
        super().__init__(kernel.load(fingerprint, disk_cache()), _batch_runner(kernel.host))
        self.kernel = kernel

    def scratch_bytes(self, sizes: Sequence[int]) -> int:
        return self.kernel.scratch_bytes(sizes, torch.get_num_threads())

    def space(self, sizes: Sequence[int]) -> Space[Any]:
        from dynabackend_codegen.cpu.schedule.schedule import space

        return space(self.kernel.kernel, self.kernel.host, self.kernel.machine)


# Programs that hold the same code share one copy of it.
_linked: weakref.WeakValueDictionary[bytes, MachineCode] = weakref.WeakValueDictionary()


def _linked_again(code: bytes, runner: bytes) -> MachineCode:
    if (found := _linked.get(code)) is None:
        run_batch = _batch_runner(native_host(), runner)
        found = _linked[code] = MachineCode(link(code, "kernel"), run_batch)
    return found


@functools.cache
def _batch_runner(host: Host, code: bytes | None = None) -> Callable[..., int]:
    return batch_runner(host, disk_cache(), code)


@functools.cache
def with_sleef(host: Host) -> Host:
    """Return `host` with the vector math functions that torch exports, if it exports them."""
    return sleef.linked(host, torch_libraries())


@functools.cache
def _has_threads() -> bool:
    """Let kernels use torch's threads, and return whether they can."""
    if link_threads(torch_libraries()):
        return True
    warnings.warn(
        "dynabackend cannot reach torch's thread pool, so its CPU kernels run on one thread.",
        stacklevel=2,
    )
    return False
