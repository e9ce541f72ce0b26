"""The cost model's record of a CPU, from its features, its library and a few timings."""

from __future__ import annotations

from dynabackend_codegen.cost.machine import (
    Machine,
    ProductCosts,
    Survey,
    attention_probe,
    correction,
)
from dynabackend_codegen.cpu.dots import dot_instructions
from dynabackend_codegen.cpu.host import Host
from dynabackend_codegen.cpu.units import HALVED, WHOLE, WITH_ADDITIONS, dot_probe
from dynabackend_codegen.ir.dots import terms_in_a_word
from dynabackend_codegen.ir.dtypes import BF16, F16, F32, I8, DType

# Plans must not depend on the number of threads, so all are made for this many cores.
_CORES = 2
_INSTRUCTIONS_IN_A_SECOND = 6.4e9  # two vector instructions in a cycle, on one core
# In simple vector instructions, a library's multiply-add that has no fast path costs at least this.
_SLOW_PATH = 5
_SLOW_INTEGERS = 20
_MATRIX_UNITS = {BF16: ("amx-bf16", 0.2), F16: ("amx-fp16", 0.2), I8: ("amx-int8", 0.1)}
_LIBRARY_DOTS = 1.4  # the library's time with dot instructions, over that of those alone
_NAMED = Survey(frozenset([BF16, I8]))


def machine_of(host: Host, survey: Survey = _NAMED) -> Machine:
    """Return the record of a host. Without a survey of it, the figures are nominal."""
    # A vector that is split in two takes twice as long as half of one. Additions take no time
    # beside multiply-adds if they have units of their own, and else as long again.
    splits = (survey.ratio(HALVED, WHOLE) or 1) < 0.7
    has_adders = (survey.ratio(WITH_ADDITIONS, WHOLE) or 2) < 1.6
    ours = 1.12 if host.has_fma else 2.5  # with NEON too, a tile's loop is all multiply-adds
    single = 1.05 if survey.is_tuned else 1.15
    # A library that keeps to narrower vectors than the host's is twice as slow.
    single *= correction(single, survey.ratio(str(F32), WHOLE), beyond=1.7)
    # An instruction that multiplies more at once may also be slower, as Intel's for bfloat16 is.
    dots = {dtype: 1 / terms_in_a_word(dtype) for dtype in dot_instructions(host)}
    dots = {x: n * correction(n, survey.ratio(dot_probe(x), WHOLE), 1.5) for x, n in dots.items()}

    def library(dtype: DType, slow: float) -> float:
        if dtype not in survey.fast_types:
            return slow
        feature, cost = _MATRIX_UNITS[dtype]
        cost = cost if host.has(feature) else _LIBRARY_DOTS * dots.get(dtype, slow / _LIBRARY_DOTS)
        return min(cost * correction(cost, survey.ratio(str(dtype), WHOLE), beyond=2), slow)

    def with_dots(dtype: DType) -> float:
        # Without its library, eager keeps the subnormal numbers that the instructions would drop.
        is_allowed = dtype in survey.fast_types or not dtype.is_float
        return ours * dots[dtype] if is_allowed and dots.get(dtype, 2) <= 1 else 0

    def half_costs(dtype: DType) -> ProductCosts:
        theirs = library(dtype, _SLOW_PATH)
        # Eager's attention has products of its own, which are quick only on matrix units.
        attention = 1.3 * (theirs if host.has(_MATRIX_UNITS[dtype][0]) else max(theirs, single))
        attention *= correction(attention, survey.ratio(attention_probe(dtype), WHOLE), beyond=2)
        return ProductCosts(ours, theirs, theirs, attention, integers, 3.0, with_dots(dtype))

    integers = library(I8, _SLOW_INTEGERS)
    singles = ProductCosts(ours, single, 1.3, 1.3 * single, integers, 3.0)
    return Machine(
        processors=_CORES,
        operation=32 * (1 + splits) / (host.vector_bits * _CORES * _INSTRUCTIONS_IN_A_SECOND),
        # Math functions gain by the shortcuts of AVX-512 only if more than two units run them.
        math_factor=1.0 if has_adders else 1.6,
        float_products=(half_costs(F16), half_costs(BF16), singles, singles.times(2)),
        fusion_loss=0.05,
        cached_byte=1.5e-11,
        memory_byte=3.5e-11,
        launch=1.5e-6,
        call=4e-6,
        cache_bytes=2 << 20,
        local_bytes=512 << 10,
        fewest_tasks=8,
        ample_tasks=1024,
        serial_points=1 << 15,
        parallel_work=300_000,
        largest_state=64,
        prices_aten=True,
        panel_bytes=host.vector_bits // 8 * (4 if host.vector_registers >= 32 else 2),
        library_reorders_images=True,
        integer_dots=with_dots(I8),
    )
