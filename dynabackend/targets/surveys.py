"""Finds out what a device and torch's libraries can do. Timings are taken once, and cached."""

from __future__ import annotations

import ctypes
import functools
import json
import logging
import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import torch

from dynabackend.shapes.types import TORCH_DTYPES
from dynabackend.targets.caching import disk_cache
from dynabackend.torch_api.libraries import has_fast_products, product_precision, torch_libraries
from dynabackend_codegen.cost.machine import Card, Survey, attention_probe
from dynabackend_codegen.ir.dtypes import BF16, F16, F32, F64, I8, DType

if TYPE_CHECKING:  # a GPU needs no LLVM of ours
    from dynabackend_codegen.cpu.host import Host

log = logging.getLogger(__name__)

Probes = dict[str, tuple[Callable[[], object], int]]  # each with its number of multiply-adds
_ROUNDS = 8
_CPU_SIDE, _GPU_SIDE = 256, 2048  # of the matrices that are multiplied
_FEATURES = 64  # of a head of attention
_ENOUGH_SECONDS = 0.004  # a probe that has taken so long in all is not run again
_unsaved: dict[str, bytes] = {}


def survey_of_cpu(host: Host) -> Survey:
    fast = frozenset(x for x in (F16, BF16, I8) if has_fast_products(TORCH_DTYPES[x]))
    return _survey_of_cpu(host, fast, product_precision())


@functools.cache
def _survey_of_cpu(host: Host, fast: frozenset[DType], precision: str) -> Survey:
    from dynabackend_codegen.cpu.dots import dot_instructions

    def measure() -> dict[str, float]:
        from dynabackend_codegen.cpu.units import unit_loops

        if not (host.has_fma and _keep_to_one_thread()):
            return {}
        dtypes = [F32, *(x for x in (F16, BF16) if x in fast)]
        dtypes += [I8] * (I8 in fast and I8 in dot_instructions(host))  # or it is a slow loop
        with unit_loops(host) as loops:
            probes = loops | _products(dtypes, _CPU_SIDE, "cpu")
            return _least_seconds(probes | _attentions(x for x in dtypes if x.is_half), _on_cpu)

    # MKL has kernels for each of Intel's processors, and general ones for the rest.
    is_tuned = _call_library("mkl_serv_intel_cpu_true") != 0
    library = sorted(map(str, fast)), precision
    identity = host.cpu, host.features, *library, [*dot_instructions(host)]
    return Survey(fast, is_tuned, _cached(identity, measure))


def card_of(device: torch.device, allows_tf32: bool) -> Card:
    properties = torch.cuda.get_device_properties(device)
    names = "multi_processor_count", "L2_cache_size", "memory_clock_rate", "memory_bus_width"
    processors, cache, kilohertz, bits = (getattr(properties, name, 0) for name in names)
    survey = _survey_of_gpu(device, (properties.name, processors, allows_tf32))
    return Card(processors, cache, 2 * kilohertz * 1e3 * bits / 8, survey)  # two moves in a cycle


@functools.cache
def _survey_of_gpu(device: torch.device, identity: tuple[object, ...]) -> Survey:
    def measure() -> dict[str, float]:
        with torch.cuda.device(device):
            dtypes = [F32, F16, *[BF16] * torch.cuda.is_bf16_supported(False)]
            doubles = _products([F64], _GPU_SIDE // 2, device)  # most cards are very slow at them
            return _least_seconds(_products(dtypes, _GPU_SIDE, device) | doubles, _on_gpu)

    return Survey(seconds=_cached(identity, measure))


def _cached(identity: object, measure: Callable[[], dict[str, float]]) -> dict[str, float]:
    key = repr(("survey", identity, torch.__version__, _CPU_SIDE, _GPU_SIDE, _FEATURES))
    if (found := disk_cache().get(key)) is not None:
        return json.loads(found)
    try:
        # A new thread has none of the caller's modes, and its own settings end with it.
        with ThreadPoolExecutor(1) as pool:
            seconds = pool.submit(measure).result()
    except Exception as error:  # the device is full, or the main thread has ended
        log.info("nominal rates are used, since timing failed: %s", error)
        return {}
    _unsaved[key] = json.dumps(seconds).encode()
    return seconds


def save_timings() -> None:
    """Cache the timings once kernels rest on them. Loading code writes nothing."""
    while _unsaved:
        disk_cache().put(*_unsaved.popitem())


def _products(dtypes: Iterable[DType], side: int, device: torch.device | str) -> Probes:
    def probe(dtype: DType) -> Callable[[], object]:
        x = torch.ones(side, side, dtype=TORCH_DTYPES[dtype], device=device)
        multiply = torch.mm if dtype.is_float else torch.ops.aten._int_mm.out
        out = torch.empty_like(x, dtype=x.dtype if dtype.is_float else torch.int32)
        return functools.partial(multiply, x, x.T, out=out)

    return {str(dtype): (probe(dtype), side**3) for dtype in dtypes}


def _attentions(dtypes: Iterable[DType]) -> Probes:
    attend, shape = torch.nn.functional.scaled_dot_product_attention, (1, 1, _CPU_SIDE, _FEATURES)
    heads = {x: torch.ones(shape, dtype=TORCH_DTYPES[x], device="cpu") for x in dtypes}
    return {
        attention_probe(dtype): (functools.partial(attend, x, x, x), 2 * _CPU_SIDE * x.numel())
        for dtype, x in heads.items()
    }


def _least_seconds(
    probes: Probes, clock: Callable[[Callable[[], object]], float]
) -> dict[str, float]:
    """Return the least time of a multiply-add in each probe. Load only ever adds to a time."""
    times: dict[str, list[float]] = {name: [] for name in probes}
    for _ in range(_ROUNDS):
        for name, (run, _) in probes.items():
            if min(times[name], default=math.inf) * (len(times[name]) - 2) < _ENOUGH_SECONDS:
                times[name].append(clock(run))
    return {name: min(times[name]) / count for name, (_, count) in probes.items()}


def _on_cpu(run: Callable[[], object]) -> float:
    start, own = time.perf_counter(), time.thread_time()
    run()
    # The thread's clock stands still while another process has the core, but some are too coarse.
    return min(time.thread_time() - own or math.inf, time.perf_counter() - start)


def _on_gpu(run: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run()  # the device is busy with this one while the timed one is launched
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def _keep_to_one_thread() -> bool:
    """Have this thread call the libraries alone. `torch.set_num_threads` would affect others."""
    torch.get_num_threads()  # a thread's first call sets its count
    _call_library("omp_set_num_threads", 1)
    _call_library("MKL_Set_Num_Threads_Local", 1)
    return torch.get_num_threads() == 1


def _call_library(name: str, *args: int) -> int | None:
    """Call a C function of torch's libraries, or return None if this build lacks it."""
    for path in torch_libraries():
        try:
            return getattr(ctypes.CDLL(str(path)), name)(*args)
        except (OSError, AttributeError):
            continue
    return None
