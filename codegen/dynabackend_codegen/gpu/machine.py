"""The cost model's record of a GPU. Its figures are from data sheets; none has been measured."""

from __future__ import annotations

from dynabackend_codegen.cost.machine import Machine, ProductCosts
from dynabackend_codegen.gpu.arch import GpuArch

_OPERATIONS_IN_A_SECOND = 2.3e11  # on one streaming multiprocessor
_SINGLE_PRODUCTS = ProductCosts(1.5, 1.1, 0.3, 0.5)
_TF32_PRODUCTS = ProductCosts(0.4, 0.16, 0.16, 0.3)
_HALF_PRODUCTS = ProductCosts(0.15, 0.08, 0.08, 0.08)
# The libraries use the tensor cores that Triton does not. Those are half as fast as later ones.
_WIDENED_HALF_PRODUCTS = ProductCosts(_SINGLE_PRODUCTS.ours, 0.16, 0.16, 0.16)


def machine_of(arch: GpuArch, allow_tf32: bool = False) -> Machine:
    operation = 1 / (arch.processors * _OPERATIONS_IN_A_SECOND)
    return Machine(
        processors=arch.processors,
        operation=operation,
        math_factor=1.0,
        single_products=_TF32_PRODUCTS if allow_tf32 and arch.has_tf32 else _SINGLE_PRODUCTS,
        half_products=_HALF_PRODUCTS if arch.has_tensor_cores else _WIDENED_HALF_PRODUCTS,
        fusion_loss=0.0,
        cached_byte=5 * operation,
        memory_byte=10 * operation,
        launch=1e-5,
        call=1e-5,
        cache_bytes=16 << 20,
        local_bytes=64 << 10,
        fewest_tasks=32,
        ample_tasks=1024,
        serial_points=1 << 15,
        largest_state=64,
        matrix_units=True,
        joined_tensors=256,  # a launch takes 4 KiB of arguments
        writes_race=True,
    )
