"""The cost model's record of a CPU, from the features that it reports."""

from __future__ import annotations

from dynabackend_codegen.cost.machine import Machine, ProductCosts
from dynabackend_codegen.cpu.host import Host

# Plans must not depend on the number of threads, so all are made for this many cores.
_CORES = 2
_INSTRUCTIONS_IN_A_SECOND = 6.4e9  # two vector instructions in a cycle, on one core


def machine_of(host: Host) -> Machine:
    # Only AMD has SSE4a. Its cores split 512-bit vectors in two until they gained VP2INTERSECT.
    is_amd = host.has("sse4a")
    splits = is_amd and host.vector_bits > 256 and not host.has("avx512vp2intersect")
    unit_bits = host.vector_bits // (1 + splits)
    # MKL keeps to 256-bit vectors on processors that are not Intel's.
    library = 1.15 * max(unit_bits / 256, 1) if is_amd else 1.05
    ours = 1.12 if host.has_fma else 2.5  # with NEON too, a tile's loop is all multiply-adds
    half_library = 0.2 if host.has("amx-bf16") else 0.7 if host.has("avx512bf16") else 4 * library
    quantised = (0.4 if host.has("avx512vnni") else 20), 3.0
    return Machine(
        processors=_CORES,
        operation=32 / (unit_bits * _CORES * _INSTRUCTIONS_IN_A_SECOND),
        # Narrower vectors lack AVX-512's shortcuts, and Intel has only two ports for all of it.
        math_factor=1.0 if is_amd and host.vector_bits > 256 else 1.6,
        single_products=ProductCosts(ours, library, 1.3, 1.3 * library, *quantised),
        half_products=ProductCosts(
            ours, half_library, half_library, 1.3 * half_library, *quantised
        ),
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
    )
