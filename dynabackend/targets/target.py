"""Defines the interfaces of a target and of a kernel that a target has compiled."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from dynabackend_codegen.choices import Config, Space
from dynabackend_codegen.cost.machine import Machine

if TYPE_CHECKING:  # a warm start imports no planner
    from dynabackend.planning.plan import Launch


class CompiledKernel(ABC):
    kernel: Any  # the code generator's own, which knows its code and its schedule
    # A native kernel has an address, and a function that runs several such kernels in one call.
    address: int | None = None
    run_batch: Callable[..., int] | None = None

    @property
    def source(self) -> str:
        """Return the generated code as text."""
        return self.kernel.source

    @property
    def schedule(self) -> object:
        """Return the schedule that the code was generated from. It prints as text."""
        return self.kernel.schedule

    def scratch_bytes(self, sizes: Sequence[int]) -> int:
        """Return the most memory that a run with `sizes` holds for itself, beside its tensors."""
        return self.kernel.scratch_bytes(sizes)

    def space(self, sizes: Sequence[int]) -> Space[Any] | None:
        """Return all the schedules that the kernel could have for `sizes`, if it has a choice."""
        return self.kernel.space(sizes)

    @abstractmethod
    def run(
        self, tensors: Sequence[torch.Tensor], sizes: Sequence[int], scalars: Sequence[float]
    ) -> int:
        """Return 0, or the position of a fault in `Kernel.faults` plus one."""


@dataclass(frozen=True, eq=False)
class WrappedKernel(CompiledKernel):
    """Runs `wrapper` in a kernel's place. It has no address, so it is never part of a batch."""

    kernel: CompiledKernel
    wrapper: Callable[..., int]

    def run(self, *args: Any) -> int:  # type: ignore[override]
        return self.wrapper(*args)


# A kernel lives as long as some program that uses it.
_compiled: weakref.WeakValueDictionary[Any, CompiledKernel] = weakref.WeakValueDictionary()


class Target(ABC):
    """A code generator with its settings. Equal targets generate equal code."""

    language: ClassVar[str | None] = None
    machine: Machine

    @property
    def identity(self) -> str | None:
        """Return text that is equal in two processes only if they would generate the same code.

        A target that has such text gives kernels that can be pickled. Others are never cached.
        """
        return None

    @property
    def compiles_on_any_thread(self) -> bool:
        return False

    @property
    def runs_natively(self) -> bool:
        """Return whether kernels run on the hardware that they are for, and so can be tuned."""
        return False

    def with_config(self, config: Config, sizes: Sequence[int]) -> Target:
        """Return a target that schedules a kernel by `config`, which was chosen for `sizes`."""
        raise NotImplementedError

    def tf32_in(self, launch: Launch) -> bool | None:
        """Return torch's setting for tf32 that a kernel follows, or None if that cannot matter."""
        return None

    def compile(self, launch: Launch) -> CompiledKernel:
        """Return the kernel of `launch`, which is built only once for all equal launches."""
        key = (self, launch.fingerprint)
        kernel = _compiled.get(key)
        if kernel is None:
            kernel = _compiled[key] = self.build(launch)
        return kernel

    @abstractmethod
    def build(self, launch: Launch) -> CompiledKernel:
        """Schedule the kernel of `launch`, generate its code and load that."""


# Gives the target for the tensors of a device, or None if no kernels are generated for them.
Targets = Callable[[torch.device], Target | None]
