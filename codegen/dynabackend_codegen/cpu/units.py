"""Times three short loops to learn how a core's vector units are built, which no feature tells."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dynabackend_codegen.cpu.host import Host
from dynabackend_codegen.cpu.jit import load_function

_CHAINS = 12  # with this many independent ones, no instruction waits for the one before it
_STEPS = 20_000
WHOLE, HALVED, WITH_ADDITIONS = "whole vectors", "half vectors", "with additions"


@contextmanager
def unit_loops(host: Host) -> Iterator[dict[str, tuple[Callable[[], object], int]]]:
    """Give each loop that bears on this host, with the multiply-adds that whole vectors make."""
    lanes = host.vector_bits // 32
    kinds = {WHOLE: (lanes, False)}
    if host.vector_bits > 256:
        kinds |= {HALVED: (lanes // 2, False), WITH_ADDITIONS: (lanes, True)}
    loaded = load_function(_source(list(kinds.values())), "loops", host)
    run = ctypes.CFUNCTYPE(None, ctypes.c_int32, ctypes.c_void_p)(loaded.address)
    zeros, count = (ctypes.c_float * lanes)(), _STEPS * _CHAINS * lanes
    yield {name: (functools.partial(run, n, zeros), count) for n, name in enumerate(kinds)}


def _source(kinds: list[tuple[int, bool]]) -> str:
    cases = " ".join(f"i32 {n}, label %start{n}" for n in range(len(kinds)))
    lines = ["define void @loops(i32 %kind, ptr %at) {", f"switch i32 %kind, label %end [{cases}]"]
    for n, (lanes, adds) in enumerate(kinds):
        vector, x = f"<{lanes} x float>", f"%x{n}"
        chains = [f"%c{n}.{chain}" for chain in range(_CHAINS * (1 + adds))]
        loads = [x, *(f"{chain}.first" for chain in chains)]
        lines += [f"start{n}:", *(f"{v} = load volatile {vector}, ptr %at, align 4" for v in loads)]
        lines += [f"br label %loop{n}", f"loop{n}:"]
        lines += [f"%i{n} = phi i32 [{_STEPS}, %start{n}], [%left{n}, %loop{n}]"]
        lines += [
            f"{c} = phi {vector} [{c}.first, %start{n}], [{c}.next, %loop{n}]" for c in chains
        ]
        for place, c in enumerate(chains):
            fma = f"call {vector} @llvm.fma.v{lanes}f32({vector} {x}, {vector} {x}, {vector} {c})"
            lines += [f"{c}.next = " + (f"fadd {vector} {c}, {x}" if adds and place % 2 else fma)]
        lines += [f"%left{n} = sub i32 %i{n}, 1", f"%more{n} = icmp ne i32 %left{n}, 0"]
        lines += [f"br i1 %more{n}, label %loop{n}, label %done{n}", f"done{n}:"]
        lines += [f"store volatile {vector} {c}.next, ptr %at, align 4" for c in chains]
        lines += ["br label %end"]
    lines += ["end:", "ret void", "}"]
    for lanes in {lanes for lanes, _ in kinds}:
        vector = f"<{lanes} x float>"
        lines += [f"declare {vector} @llvm.fma.v{lanes}f32({vector}, {vector}, {vector})"]
    return "\n".join(lines)
