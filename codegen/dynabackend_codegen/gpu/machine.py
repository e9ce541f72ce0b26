"""The cost model's record of a GPU. One that is only named has the figures of data sheets."""

from __future__ import annotations

from dynabackend_codegen.cost.machine import FLOATS, Card, Machine, ProductCosts, correction
from dynabackend_codegen.gpu.arch import GpuArch

_OPERATIONS_IN_A_SECOND = 2.3e11  # on one streaming multiprocessor
_SINGLE_PRODUCTS = ProductCosts(1.5, 1.1, 0.3, 0.5)
_TF32_PRODUCTS = ProductCosts(0.4, 0.16, 0.16, 0.3)
_HALF_PRODUCTS = ProductCosts(0.15, 0.08, 0.08, 0.08)
# The libraries use the tensor cores that Triton does not. Those are half as fast as later ones.
_WIDENED_HALF_PRODUCTS = ProductCosts(_SINGLE_PRODUCTS.ours, 0.16, 0.16, 0.16)


def machine_of(arch: GpuArch, allow_tf32: bool = False, card: Card | None = None) -> Machine:
    card = card or Card()
    processors = card.processors or arch.processors
    operation = 1 / (processors * _OPERATIONS_IN_A_SECOND)
    byte = 1 / card.bytes_in_a_second if card.bytes_in_a_second else 10 * operation
    half = _HALF_PRODUCTS if arch.has_tensor_cores else _WIDENED_HALF_PRODUCTS
    single = _TF32_PRODUCTS if allow_tf32 and arch.has_tf32 else _SINGLE_PRODUCTS
    products = []
    for dtype, costs in zip(FLOATS, (half, half, single, single.times(2)), strict=True):
        factor = correction(costs.matrix_library * operation, card.survey.seconds.get(str(dtype)))
        # Our kernels run on the library's units, unless they widen half floats.
        ours = costs.ours * (factor if arch.has_tensor_cores or not dtype.is_half else 1)
        products.append(costs.times(factor)._replace(ours=ours))
    return Machine(
        processors=processors,
        operation=operation,
        math_factor=1.0,
        float_products=tuple(products),
        fusion_loss=0.0,
        cached_byte=min(5 * operation, byte),
        memory_byte=byte,
        launch=1e-5,
        call=1e-5,
        cache_bytes=card.cache_bytes // 3 or 16 << 20,
        local_bytes=64 << 10,
        fewest_tasks=32,
        ample_tasks=1024,
        serial_points=1 << 15,
        largest_state=64,
        matrix_units=True,
        joined_tensors=256,  # a launch takes 4 KiB of arguments
        writes_race=True,
    )
