"""One compilation of one ATen graph, top to bottom."""

from __future__ import annotations

import contextvars
import logging
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import fx

from dynabackend.errors import CompileError, FallbackWarning
from dynabackend.frontend.importer import LoweringFailed, import_graph
from dynabackend.frontend.signature import Inputs
from dynabackend.fusion.costs import LARGEST_PAIRWISE_BYTES, nbytes
from dynabackend.fusion.plan import Launch, Plan, fuse
from dynabackend.graph.graph import tensors_in
from dynabackend.graph.verify import verify
from dynabackend.ops.registry import Context
from dynabackend.options import Options
from dynabackend.runtime.kernels import CompiledKernel, compile_kernel

log = logging.getLogger(__name__)

_MOST_COMPILING_THREADS = 8


@dataclass
class Compilation:
    role: str  # "inference", "forward" or "backward"
    inputs: Inputs
    plan: Plan
    kernels: dict[Launch, CompiledKernel]
    seconds: dict[str, float] = field(default_factory=dict)  # for each stage


def compile_module(
    module: fx.GraphModule, role: str, make_inputs: Callable[[], Inputs], options: Options
) -> Compilation:
    """Whatever fails to compile is left to ATen in another attempt, unless `options.strict`."""
    seconds: dict[str, float] = {}
    declined: dict[str, str] = {}

    @contextmanager
    def stage(name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            seconds[name] = seconds.get(name, 0.0) + time.perf_counter() - start

    def decline(names: list[str], failure: CompileError) -> None:
        if options.strict or declined.keys() >= set(names):
            raise failure
        declined.update(dict.fromkeys(names, str(failure)))

    while True:
        inputs = make_inputs()
        context = Context(inputs.env, options, is_training=role != "inference")
        try:
            with stage("import"):
                graph = verify(import_graph(module, inputs, context, declined))
        except LoweringFailed as failure:
            decline([failure.node.name], failure)
            continue
        with stage("fusion"):
            plan = fuse(graph, context)
        with stage("code generation"):
            kernels, failures = _compile_kernels(plan, options)
        if not failures:
            break
        for launch, error in failures.items():
            decline([node.name for node in launch.nodes], error)

    if declined:
        _warn_of_declined(plan, declined)
    log.info("compiled a %s graph into %d kernels: %s", role, len(kernels), seconds)
    return Compilation(role, inputs, plan, kernels, seconds)


def _compile_kernels(
    plan: Plan, options: Options
) -> tuple[dict[Launch, CompiledKernel], dict[Launch, CompileError]]:
    kernels, failures = {}, {}
    on_cpu = [x for x in plan.launches if options.generator_for(x.device.type) == "cpu"]
    distinct = list({launch.fingerprint: launch for launch in reversed(on_cpu)}.values())[::-1]
    started = _compile_side_by_side(distinct, options)
    for launch in plan.launches:
        try:
            job = started.get(launch)
            kernels[launch] = job.result() if job else compile_kernel(launch, options)
        except Exception as error:
            failures[launch] = CompileError(
                f"compiling the region of {', '.join(launch.ops)} failed with "
                f"{type(error).__name__}: {error}"
            )
            failures[launch].__cause__ = error
    return kernels, failures


def _compile_side_by_side(
    launches: list[Launch], options: Options
) -> dict[Launch, Future[CompiledKernel]]:
    """Compile on other threads, so that this one hears Ctrl-C while LLVM works.

    LLVM works without the GIL, so one more thread than cores keeps them all busy.
    """
    pool = ThreadPoolExecutor(min(torch.get_num_threads() + 1, _MOST_COMPILING_THREADS))

    def start(launch: Launch) -> Future[CompiledKernel]:
        # Torch keeps its settings in context variables.
        return pool.submit(contextvars.copy_context().run, compile_kernel, launch, options)

    try:
        jobs = {launch: start(launch) for launch in launches[:1]}
        wait(jobs.values())  # the first one loads the code generator
        jobs |= {launch: start(launch) for launch in launches[1:]}
        wait(jobs.values())
        return jobs
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _warn_of_declined(plan: Plan, declined: dict[str, str]) -> None:
    results = tensors_in([node.result for node in plan.graph.calls if node.name in declined])
    temporaries = [(nbytes(tensor), str(tensor.type)) for tensor in results]
    warn_of_fallback("; ".join(dict.fromkeys(declined.values())), temporaries)


def warn_of_fallback(
    cause: str, temporaries: Iterable[tuple[int, str]], is_failure: bool = True
) -> None:
    """`temporaries` holds the bytes and the type of each result that ATen will have to store."""
    size, kind = max(temporaries, default=(0, ""))
    message = f"dynabackend: {cause}. This runs through ATen"
    if size > LARGEST_PAIRWISE_BYTES:
        message += f", which needs temporaries of up to {size >> 20} MiB ({kind})"
    message += ". The option strict=True raises instead." if is_failure else "."
    warnings.warn(message, FallbackWarning, stacklevel=2)
