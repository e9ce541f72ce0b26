"""Times a few short loops to learn how a core's vector units are built, which no feature tells."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from dynabackend_codegen.cpu.dots import dot_instructions
from dynabackend_codegen.cpu.host import Host
from dynabackend_codegen.cpu.jit import load_function
from dynabackend_codegen.ir.dots import terms_in_a_word
from dynabackend_codegen.ir.dtypes import DType

_CHAINS = 12  # with this many independent ones, no instruction waits for the one before it
_STEPS = 20_000
WHOLE, HALVED, WITH_ADDITIONS = "whole vectors", "half vectors", "with additions"


class _Loop(NamedTuple):
    sums: str  # the LLVM type of each chain
    factors: str  # that of `%x`
    steps: list[str]  # what chains take in turn, with `{0}` for the chain and `{1}` for `%x`
    declaration: str
    terms: int = 1  # the multiply-adds of a lane in one step


def dot_probe(dtype: DType) -> str:
    return f"{dtype} dots"


def _multiplying(lanes: int, adds: bool = False) -> _Loop:
    vector = f"<{lanes} x float>"
    fma = f"{vector} @llvm.fma.v{lanes}f32({vector} {{1}}, {vector} {{1}}, {vector} {{0}})"
    steps = [f"call {fma}", *[f"fadd {vector} {{0}}, {{1}}"] * adds]
    return _Loop(vector, vector, steps, f"declare {fma.format('', '')}")


@contextmanager
def unit_loops(host: Host) -> Iterator[dict[str, tuple[Callable[[], object], int]]]:
    """Give each loop that bears on this host, with the multiply-adds that whole vectors make."""
    lanes = host.vector_bits // 32
    loops = {WHOLE: _multiplying(lanes)}
    if host.vector_bits > 256:
        loops |= {HALVED: _multiplying(lanes // 2), WITH_ADDITIONS: _multiplying(lanes, True)}
    for dtype, dot in dot_instructions(host).items():
        step = dot.call("{0}", "{1}", "{1}")
        loops[dot_probe(dtype)] = _Loop(*dot.types, [step], dot.declaration, terms_in_a_word(dtype))
    loaded = load_function(_source(list(loops.values())), "loops", host)
    run = ctypes.CFUNCTYPE(None, ctypes.c_int32, ctypes.c_void_p)(loaded.address)
    count = _STEPS * _CHAINS * lanes
    yield {
        name: (functools.partial(run, n, (ctypes.c_float * lanes)()), count * loop.terms)
        for n, (name, loop) in enumerate(loops.items())
    }


def _source(loops: list[_Loop]) -> str:
    cases = " ".join(f"i32 {n}, label %start{n}" for n in range(len(loops)))
    lines = ["define void @loops(i32 %kind, ptr %at) {", f"switch i32 %kind, label %end [{cases}]"]
    for n, (vector, factors, steps, *_) in enumerate(loops):
        chains = [f"%c{n}.{chain}" for chain in range(_CHAINS * len(steps))]
        lines += [f"start{n}:", f"%x{n} = load volatile {factors}, ptr %at, align 4"]
        lines += [f"{c}.first = load volatile {vector}, ptr %at, align 4" for c in chains]
        lines += [f"br label %loop{n}", f"loop{n}:"]
        lines += [f"%i{n} = phi i32 [{_STEPS}, %start{n}], [%left{n}, %loop{n}]"]
        lines += [
            f"{c} = phi {vector} [{c}.first, %start{n}], [{c}.next, %loop{n}]" for c in chains
        ]
        for c, step in zip(chains, itertools.cycle(steps)):
            lines += [f"{c}.next = {step.format(c, f'%x{n}')}"]
        lines += [f"%left{n} = sub i32 %i{n}, 1", f"%more{n} = icmp ne i32 %left{n}, 0"]
        lines += [f"br i1 %more{n}, label %loop{n}, label %done{n}", f"done{n}:"]
        lines += [f"store volatile {vector} {c}.next, ptr %at, align 4" for c in chains]
        lines += ["br label %end"]
    return "\n".join([*lines, "end:", "ret void", "}", *{loop.declaration for loop in loops}])
