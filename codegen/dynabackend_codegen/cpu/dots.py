"""The instructions that add several narrow products to each lane of a vector."""

from __future__ import annotations

from typing import NamedTuple

from dynabackend_codegen.cpu.host import Host
from dynabackend_codegen.ir.dots import BF16_DOT, BIASED_I8_DOT, I8_DOT, terms_in_a_word
from dynabackend_codegen.ir.dtypes import BF16, I8, DType
from dynabackend_codegen.ir.state import Reducer


class DotInstruction(NamedTuple):
    factors: DType
    feature: str
    vector_bits: int
    row: Reducer  # what it computes
    intrinsic: str  # it takes the sums and two vectors of factors

    @property
    def types(self) -> tuple[str, str]:
        """The LLVM types of its sums and of its factors."""
        lanes = self.vector_bits // 32
        total, factor = ("float", "bfloat") if self.factors is BF16 else ("i32", "i8")
        return f"<{lanes} x {total}>", f"<{lanes * terms_in_a_word(self.factors)} x {factor}>"

    @property
    def declaration(self) -> str:
        return "declare {1} @{0}({1}, {2}, {2})".format(self.intrinsic, *self.types)

    def call(self, total: str, a: str, b: str) -> str:
        sums, factors = self.types
        return f"call {sums} @{self.intrinsic}({sums} {total}, {factors} {a}, {factors} {b})"


_INSTRUCTIONS = (
    DotInstruction(BF16, "avx512bf16", 512, BF16_DOT, "llvm.x86.avx512bf16.dpbf16ps.512"),
    DotInstruction(BF16, "bf16", 128, BF16_DOT, "llvm.aarch64.neon.bfdot.v4f32.v8bf16"),
    DotInstruction(I8, "avx512vnni", 512, BIASED_I8_DOT, "llvm.x86.avx512.vpdpbusd.512"),
    DotInstruction(I8, "avxvnni", 256, BIASED_I8_DOT, "llvm.x86.avx512.vpdpbusd.256"),
    DotInstruction(I8, "dotprod", 128, I8_DOT, "llvm.aarch64.neon.sdot.v4i32.v16i8"),
)


def dot_instructions(host: Host) -> dict[DType, DotInstruction]:
    """Return the host's instruction for each type of factors that it has one for."""
    fitting = (each for each in _INSTRUCTIONS if each.vector_bits == host.vector_bits)
    return {each.factors: each for each in fitting if host.has(each.feature)}
