"""The one record through which plans and schedules know their hardware."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from dynabackend_codegen.ir.dtypes import F64, DType


class ProductCosts(NamedTuple):
    """What one multiply-add of a large product costs, in simple vector instructions."""

    ours: float
    matrix_library: float
    convolution_library: float
    attention_library: float
    integer_library: float = 0  # int8 by int8, for which some processors have instructions
    quantised_library: float = 0  # floats by int8


@dataclass(frozen=True)
class Machine:
    """The rates and sizes of one target. Times are in seconds, with all processors at work.

    The figures are nominal and not measured at run time, so that plans and results repeat.
    """

    processors: int  # how many the times are for
    operation: float  # one float32 element's share of a simple vector instruction
    math_factor: float  # how much dearer than its nominal cost a math function is
    single_products: ProductCosts
    half_products: ProductCosts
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

    def traffic(self, count: float) -> float:
        """Return the time that it takes to read a tensor of `count` bytes."""
        cached = min(count, self.cache_bytes)
        return cached * self.cached_byte + (count - cached) * self.memory_byte

    def round_trip(self, count: float, readers: int = 1) -> float:
        """Return the time that it takes to write a tensor, which fetches it first, and read it."""
        return self.traffic(count) * (2 + readers)

    def products(self, dtype: DType) -> ProductCosts:
        if dtype.is_half:
            return self.half_products
        if not dtype.is_float:  # no library has a fast product that keeps an integer type
            ours, *_, integer, _ = self.single_products
            return ProductCosts(4 * ours, 100, 100, 100, integer)
        return ProductCosts(*(cost * (1 + (dtype is F64)) for cost in self.single_products))
