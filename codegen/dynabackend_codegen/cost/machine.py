"""The one record through which plans and schedules know their hardware."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dynabackend_codegen.ir.dtypes import BF16, F16, F32, F64, I8, DType

FLOATS = (F16, BF16, F32, F64)


class ProductCosts(NamedTuple):
    """What one multiply-add of a large product costs, in simple vector instructions."""

    ours: float
    matrix_library: float
    convolution_library: float
    attention_library: float
    integer_library: float = 0  # int8 by int8, for which some processors have instructions
    quantised_library: float = 0  # floats by int8
    dots: float = 0  # ours with the processor's dot instructions, or 0 if they are not used

    def times(self, factor: float) -> ProductCosts:
        return ProductCosts(*(cost * factor for cost in self))


@dataclass(frozen=True)
class Survey:
    """What the library reports of itself on a real device, and what timing it has shown."""

    fast_types: frozenset[DType] = frozenset()  # the narrow ones that it has a fast path for
    is_tuned: bool = True  # it has kernels for this very processor
    seconds: Mapping[str, float] = field(default_factory=dict)  # of a multiply-add, by probe

    def ratio(self, probe: str, other: str) -> float | None:
        times = self.seconds.get(probe), self.seconds.get(other)
        return times[0] / times[1] if times[0] and times[1] else None


class Card(NamedTuple):
    """What a GPU says of itself. A figure that it does not give is 0."""

    processors: int = 0
    cache_bytes: int = 0
    bytes_in_a_second: float = 0
    survey: Survey = Survey()


def attention_probe(dtype: DType) -> str:
    return f"{dtype} attention"


def correction(nominal: float, measured: float | None, beyond: float = 3) -> float:
    """Return the power of two that brings a figure near its measurement, if they are far apart.

    So noise changes no record, and plans and results repeat.
    """
    if not measured or 1 / beyond < measured / nominal < beyond:
        return 1
    return 2.0 ** round(math.log2(measured / nominal))


@dataclass(frozen=True)
class Machine:
    """The rates and sizes of one target. Times are in seconds, with all processors at work."""

    processors: int  # how many the times are for
    operation: float  # one float32 element's share of a simple vector instruction
    math_factor: float  # how much dearer than its nominal cost a math function is
    float_products: tuple[ProductCosts, ...]  # for each of `FLOATS`
    # What a product loses when it shares its kernel with other reductions, as a share of its time.
    fusion_loss: float
    cached_byte: float
    memory_byte: float
    launch: float  # starting one more kernel and allocating its result
    call: float  # calling an ATen op
    cache_bytes: int  # this much of a tensor is likely to be in some cache
    local_bytes: int  # what one task may keep close between its passes
    fewest_tasks: int  # with fewer independent tasks than this, processors go idle
    ample_tasks: int  # with this many they stay busy, even if tasks become vector lanes
    serial_points: int  # a loop nest of up to this many points gains nothing from threads
    parallel_work: float = 0  # fewer operations than this are not worth waking threads for
    largest_state: int = 8  # how many values a reducer can keep before a sort is quicker
    panel_bytes: int = 0  # the width of the panels in which kernels read a packed operand
    library_reorders_images: bool = False  # it copies a convolution's tensors to its own layout
    prices_aten: bool = False  # the rates of ATen's other kernels are known for this target
    matrix_units: bool = False  # wide products add their terms in an order of the hardware's own
    joined_tensors: int = 0  # independent kernels share a launch while it has no more tensors
    writes_race: bool = False  # colliding writes land in no fixed order
    integer_dots: float = 0  # the `dots` of int8

    def products(self, dtype: DType) -> ProductCosts:
        if dtype.is_float:
            return self.float_products[FLOATS.index(dtype)]
        single, dots = self.products(F32), self.integer_dots * (dtype is I8)
        # No library has a fast product of integers that stays narrow.
        return ProductCosts(4 * single.ours, 100, 100, 100, single.integer_library, dots=dots)
