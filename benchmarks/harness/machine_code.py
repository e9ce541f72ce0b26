"""What the machine code of a workload's GPU kernels uses."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from dynabackend_codegen.gpu.ahead_of_time import Binary

_LOAD = re.compile(r"\bld\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s")
_ASYNC_COPY = re.compile(r"\bcp\.async\.c[ag]\S* [^;]*?\], (0x\w+|\d+)")
_MATRIX = re.compile(r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma|v_mfma_)")


@dataclass(frozen=True)
class MachineCode:
    """The most that any one function uses, and counts of instructions in the text of all."""

    functions: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    load_bits: int  # the width of the PTX loads that together move the most bits
    matrix_instructions: int

    @staticmethod
    def of(binaries: Sequence[Binary]) -> "MachineCode":
        moved: Counter[int] = Counter()
        for binary in binaries:
            widths = [int(lanes or 1) * int(bits) for lanes, bits in _LOAD.findall(binary.assembly)]
            widths += [8 * int(count, 0) for count in _ASYNC_COPY.findall(binary.assembly)]
            for width in widths:
                moved[width] += width
        return MachineCode(
            len(binaries),
            max((binary.registers for binary in binaries), default=0),
            max((binary.spilled_bytes for binary in binaries), default=0),
            max((binary.shared_bytes for binary in binaries), default=0),
            max(moved, key=lambda width: (moved[width], width), default=0),
            sum(len(_MATRIX.findall(binary.assembly)) for binary in binaries),
        )
