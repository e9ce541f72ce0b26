"""Runs kernels through Triton, on the tensors' device and its current stream."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import torch

from dynabackend.errors import CompileError, FallbackWarning
from dynabackend.options import Options
from dynabackend.planning.plan import Launch
from dynabackend.shapes.types import TORCH_DTYPES
from dynabackend.targets.surveys import card_of
from dynabackend.targets.target import CompiledKernel, Target
from dynabackend.torch_api.cuda import allows_tf32, current_device, native_launcher
from dynabackend_codegen.choices import Config, Policy, Supplied, by_cost
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.gpu.launching import Launcher
from dynabackend_codegen.gpu.loading import is_interpreting
from dynabackend_codegen.gpu.machine import machine_of
from dynabackend_codegen.gpu.target import GpuArch, GpuKernel
from dynabackend_codegen.ir.dtypes import DType
from dynabackend_codegen.ir.expr import Reduce

_MOST_OPS_IN_A_NAME = 5
_OLDEST_CAPABILITY = 7
# Fake and meta tensors have no device to ask.
_DEFAULT_ARCHITECTURE = "cuda:90"


@dataclass(frozen=True)
class GpuTarget(Target):
    language = "triton"

    machine: Machine
    arch: GpuArch
    device: torch.device
    allow_tf32: bool = False
    dry_run: bool = False
    policy: Policy = by_cost  # it makes the choices of each schedule
    policy_sizes: tuple[int, ...] | None = None  # other size classes take their defaults

    @staticmethod
    def of(device: torch.device, options: Options) -> GpuTarget | None:
        """Return the target for a device, or None if Triton cannot run kernels there."""
        if not (options.dry_run and options.target) and (obstacle := _obstacle(device)):
            if options.strict:
                raise CompileError(f"dynabackend generates no kernels for {device}: {obstacle}")
            _warn_once(f"dynabackend: {obstacle}, so ops on {device} run through ATen.")
            return None
        arch, tf32 = GpuArch.parse(options.target or _architecture(device)), allows_tf32()
        is_here = device.type == "cuda" and _is_real(device) and options.target is None
        card = card_of(device, tf32) if is_here else None
        return GpuTarget(machine_of(arch, tf32, card), arch, device, tf32, options.dry_run)

    @property
    def compiles_on_any_thread(self) -> bool:
        # Triton compiles without the GIL. A test's policy may draw its choices in order.
        return self.policy is by_cost and not self.dry_run and _is_real(self.device)

    @property
    def identity(self) -> str:
        import triton

        can_run = (_is_real(self.device), is_interpreting())
        return repr((triton.__version__, self.machine, self.arch, self.allow_tf32, can_run))

    @property
    def runs_natively(self) -> bool:
        return self.device.type == "cuda" and _is_real(self.device) and not is_interpreting()

    def with_config(self, config: Config, sizes: Sequence[int]) -> GpuTarget:
        # At other sizes it would meet other defaults, and the tiles might not fit the card.
        return replace(self, policy=Supplied(config), policy_sizes=tuple(sizes))

    def tf32_in(self, launch: Launch) -> bool | None:
        nodes = (node for nest in launch.kernel.nests for node in nest.nodes)
        return self.allow_tf32 if any(isinstance(node, Reduce) for node in nodes) else None

    def build(self, launch: Launch) -> TritonKernel:
        device, given = self.device, (launch.kernel, _name(launch), _header(launch), self.arch)
        kernel = GpuKernel(
            *given,
            self.allow_tf32,
            machine=self.machine,
            policy=self.policy,
            native=native_launcher,
            policy_sizes=self.policy_sizes,
        )
        if self.dry_run or not _is_real(device):
            return TritonKernel(kernel, device)
        if device.type == "cuda":
            with torch.cuda.device(device):
                kernel.warm_up()
        elif device.type != "cpu":
            raise RuntimeError(f"there is no code generator for {device.type} tensors")
        elif not is_interpreting():
            raise RuntimeError(
                f"kernels for {self.arch} can run on CPU tensors only in Triton's interpreter; "
                "set TRITON_INTERPRET=1 before Python starts"
            )
        return TritonKernel(kernel, device)


class TritonKernel(CompiledKernel):
    def __init__(self, kernel: GpuKernel, device: torch.device) -> None:
        self.kernel = kernel
        self._device = device
        self._index = device.index if device.type == "cuda" and _is_real(device) else None
        self._launch: Launcher = self._choose_and_launch if _is_real(device) else lambda *_: 0

    def __reduce__(self) -> tuple[Any, ...]:
        return TritonKernel, (self.kernel, self._device)

    def run(
        self, tensors: Sequence[torch.Tensor], sizes: Sequence[int], scalars: Sequence[float]
    ) -> int:
        if self._index is not None and current_device() != self._index:
            with torch.cuda.device(self._index):
                return self._launch(tensors, sizes, scalars, self._allocate)
        return self._launch(tensors, sizes, scalars, self._allocate)

    def _choose_and_launch(self, tensors: Any, sizes: Sequence[int], *rest: Any) -> int:
        launcher = self.kernel.launcher_for(sizes)
        if not sizes:  # there will never be another
            self._launch = launcher
        return launcher(tensors, sizes, *rest)

    def _allocate(self, count: int, dtype: DType) -> torch.Tensor:
        return torch.empty(count, dtype=TORCH_DTYPES[dtype], device=self._device)


def _is_real(device: torch.device) -> bool:
    """Return whether tensors on `device` have memory, unlike meta and fake CUDA tensors."""
    return torch.cuda.is_available() if device.type == "cuda" else device.type != "meta"


def _obstacle(device: torch.device) -> str | None:
    if device.type != "cuda" or not _is_real(device):
        return None
    if find_spec("triton") is None:
        return "Triton is not installed"
    card = torch.cuda.get_device_properties(device)
    if not torch.version.hip and card.major < _OLDEST_CAPABILITY:
        return f"Triton does not support the {card.name} (capability {card.major}.{card.minor})"
    return None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=2)


def _architecture(device: torch.device) -> str:
    if device.type != "cuda" or not _is_real(device):
        return _DEFAULT_ARCHITECTURE
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return f"hip:{properties.gcnArchName.split(':')[0]}"
    return f"cuda:{properties.major}{properties.minor}"


def _name(launch: Launch) -> str:
    words = [re.sub(r"\W", "_", op).strip("_") for op in launch.ops[:_MOST_OPS_IN_A_NAME]]
    return "_".join([*words, "kernel"]) if words else "copy_kernel"


def _header(launch: Launch) -> str:
    pairs = zip(launch.kernel.buffers, launch.tensors, strict=True)
    types = [f"{buffer.name}: {tensor.type}" for buffer, tensor in pairs]
    sizes = [f"{n} = {size}" for n, size in zip(launch.kernel.sizes, launch.sizes, strict=True)]
    return "\n".join([f"Ops: {', '.join(launch.ops) or 'a copy'}", *types, *sizes])
