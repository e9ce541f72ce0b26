"""Dot products of narrow factors, of which a processor may multiply several in each 32-bit lane."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, replace
from typing import TypeGuard

from dynabackend_codegen.ir.dtypes import BF16, F32, I8, I32, DType
from dynabackend_codegen.ir.expr import Buffer, Expr, Reduce, bitcast, const
from dynabackend_codegen.ir.index import Index
from dynabackend_codegen.ir.reducers import DOT
from dynabackend_codegen.ir.state import Reducer

# A dot product of widened bfloat16 or int8 values, in which subnormal numbers may count as zero.
NARROW_DOT = replace(DOT, name="narrow_dot")
NARROW_TYPES = {F32: BF16, I32: I8}  # of its factors, by the type of its sum
# A factor that serves so many products can first be searched for subnormal numbers.
CHECKED_REUSE = 128


@dataclass(frozen=True)
class Words(Buffer):
    """A narrow buffer, read as int32. An index is a fraction where a word is not aligned."""

    source: Buffer


def terms_in_a_word(dtype: DType) -> int:
    return I32.itemsize // dtype.itemsize


def in_elements(buffer: Buffer, index: Index) -> tuple[Buffer, Index]:
    """Return where an access starts, as an element of one of the kernel's own buffers."""
    if isinstance(buffer, Words):
        return buffer.source, index * terms_in_a_word(buffer.source.dtype)
    return buffer, index


def word_of(terms: list[Expr]) -> Expr:
    """Pack widened values as they would lie side by side in memory."""
    if terms[0].dtype is F32:
        return (bitcast(terms[0], I32) >> 16 & 0xFFFF) | bitcast(terms[1], I32)
    return functools.reduce(operator.or_, ((x & 255) << 8 * n for n, x in enumerate(terms)))


def _terms_of(word: Expr, total: DType) -> list[Expr]:
    if total is F32:
        return [bitcast(word << 16, F32), bitcast(word & 0xFFFF0000, F32)]
    return [word << shift >> 24 for shift in (24, 16, 8, 0)]


def _of_words(name: str, total: DType, bias: int = 0) -> Reducer:
    def lift(a: Expr, b: Expr) -> tuple[Expr]:
        pairs = zip(_terms_of(a, total), _terms_of(b, total), strict=True)
        return (functools.reduce(operator.add, ((x + bias) * y for x, y in pairs)),)

    return replace(DOT, name=name, init=lambda *_: (const(0, total),), lift=lift, reference=None)


# These take words as their terms. In the last, each of the first factor's bytes counts 128 more.
BF16_DOT = _of_words("bf16_dot", F32)
I8_DOT = _of_words("i8_dot", I32)
BIASED_I8_DOT = _of_words("biased_i8_dot", I32, 128)
WORD_DOTS = (BF16_DOT, I8_DOT, BIASED_I8_DOT)
DOTS = (DOT, NARROW_DOT, *WORD_DOTS)


def is_dot(node: object) -> TypeGuard[Reduce]:
    return isinstance(node, Reduce) and node.reducer in DOTS
