"""The cost model's record of a CPU."""

from __future__ import annotations

from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.cpu.host import Host


def machine_of(host: Host) -> Machine:
    return Machine(1.0, 1.5, 8.0, 1e5, 2 << 20, 512 << 10, 8, 1024, 1 << 15, 300_000)
