"""Picks the target for each device. A code generator is imported only when it is needed."""

from __future__ import annotations

import functools

import torch

from dynabackend.options import Options
from dynabackend.targets.target import Target, Targets


def targets_for(options: Options) -> Targets:
    """Return the targets of one compilation, under torch's settings at this moment."""
    return functools.cache(functools.partial(_target_for, options))


def _target_for(options: Options, device: torch.device) -> Target | None:
    name = options.target or device.type
    if name.startswith(("cuda", "hip:")):
        from dynabackend.targets.gpu import GpuTarget

        return GpuTarget.of(device, options)
    if device.type != "cpu":
        return None
    from dynabackend.targets.cpu import CpuTarget

    cpu = CpuTarget.of()
    if name == "cpu":
        return cpu
    from dynabackend.targets.reference import ReferenceTarget

    return ReferenceTarget(cpu.machine)
