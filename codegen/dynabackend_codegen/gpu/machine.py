"""The cost model's record of a GPU."""

from __future__ import annotations

from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.gpu.arch import GpuArch


def machine_of(arch: GpuArch) -> Machine:
    return Machine(1.0, 5.0, 10.0, 3e8, 16 << 20, 64 << 10, 32, 1024, 1 << 15, 0, writes_race=True)
