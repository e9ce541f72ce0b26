"""Reads the loops of a kernel from NVIDIA's machine code."""

import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from dynabackend_codegen.gpu.ahead_of_time import Binary

_LINE = re.compile(r"^(?:(\.L_x_\d+):|\s+/\*[0-9a-f]+\*/\s+(?:@!?\w+ )?([\w.]+)([^;]*);)", re.M)


def disassembled(binary: Binary) -> str:
    import triton

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(binary.binary)
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", str(path)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def loops_of(binary: Binary) -> list[Counter[str]]:
    """Count the opcodes of each loop, in the order of their ends and without inner loops."""
    opcodes: list[str | None] = []
    labels: dict[str, int] = {}
    loops = []
    for label, opcode, operands in _LINE.findall(disassembled(binary)):
        if label:
            labels[label] = len(opcodes)
            continue
        opcodes.append(opcode)
        target = re.search(r"\.L_x_\d+", operands) if opcode.startswith("BRA") else None
        if target and (start := labels.get(target[0], len(opcodes))) < len(opcodes) - 1:
            loops.append(Counter(filter(None, opcodes[start:])))
            opcodes[start:] = [None] * (len(opcodes) - start)
    return loops


def count(loop: Counter[str], *prefixes: str) -> int:
    return sum(n for opcode, n in loop.items() if opcode.startswith(prefixes))


def has_serialised_products(binary: Binary) -> bool:
    """Return whether the assembler waits for each `wgmma` of a loop before it starts the next."""
    return any(1 < count(x, "HGMMA") <= count(x, "WARPGROUP.DEPBAR") for x in loops_of(binary))
