"""The GPUs that kernels are scheduled and compiled for."""

from __future__ import annotations

import re
from dataclasses import dataclass

# Streaming multiprocessors or compute units on the usual card of each generation.
_PROCESSORS = {"75": 40, "80": 108, "90": 132, "100": 148, "gfx942": 304}
_OTHER_PROCESSORS = 80
# The most shared memory that one program can have, in KiB.
_SHARED = {"80": 163, "87": 163, "90": 227, "100": 227, "103": 227, "86": 99, "89": 99, "120": 99}
_OTHER_SHARED = 64


@dataclass(frozen=True)
class GpuArch:
    """A GPU's instruction set. It decides the default schedules, and so the bits of results."""

    backend: str  # "cuda" or "hip"
    name: str  # a compute capability such as "90", or an AMD name such as "gfx942"

    @staticmethod
    def parse(text: str) -> GpuArch:
        if not re.fullmatch(r"cuda:([7-9]|1[0-9])[0-9]|hip:gfx[0-9]{2,3}[0-9a-f]", text):
            raise ValueError(
                f"unknown GPU target {text!r}; expected 'cuda:' and a compute capability, or "
                "'hip:' and an architecture, as in cuda:80, cuda:90, cuda:100, hip:gfx942"
            )
        return GpuArch(*text.split(":"))

    @property
    def warp_size(self) -> int:
        return 64 if self.name.startswith("gfx9") else 32

    @property
    def processors(self) -> int:
        return _PROCESSORS.get(self.name, _OTHER_PROCESSORS)

    @property
    def shared_bytes(self) -> int:
        return _SHARED.get(self.name, _OTHER_SHARED) << 10

    @property
    def has_tensor_cores(self) -> bool:
        """Return whether Triton multiplies half floats on them. It leaves older ones unused."""
        return self.backend != "cuda" or int(self.name) >= 80

    @property
    def packs_bfloat16(self) -> bool:
        """Return whether one instruction rounds two floats to bfloat16."""
        return self.backend == "cuda" and int(self.name) >= 80

    @property
    def reads_shared_factors(self) -> bool:
        """Return whether results in registers can come from half floats in shared memory."""
        return self.name == "90"

    @property
    def has_tensor_memory(self) -> bool:
        return self.backend == "cuda" and 100 <= int(self.name) < 120

    @property
    def has_tf32(self) -> bool:
        return int(self.name) >= 80 if self.backend == "cuda" else self.name == "gfx942"

    def __str__(self) -> str:
        return f"{self.backend}:{self.name}"
