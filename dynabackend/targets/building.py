"""Compiles the kernels of a plan, side by side where the target allows that."""

from __future__ import annotations

import contextvars
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

from dynabackend.errors import CompileError
from dynabackend.planning.plan import Launch
from dynabackend.targets.stack import with_stack_room
from dynabackend.targets.surveys import save_timings
from dynabackend.targets.target import CompiledKernel, Target

_MOST_THREADS = 8


def compile_kernels(
    targets: Mapping[Launch, Target],
) -> tuple[dict[Launch, CompiledKernel], dict[Launch, CompileError]]:
    """Return the kernel of each launch, and the error of each that could not be compiled."""
    save_timings()
    distinct: dict[tuple[Target, str], Launch] = {}
    for launch, target in targets.items():
        if target.compiles_on_any_thread:
            distinct.setdefault((target, launch.fingerprint), launch)
    started = _side_by_side({launch: targets[launch] for launch in distinct.values()})
    kernels, failures = {}, {}
    for launch, target in targets.items():
        try:
            job = started.get(launch)
            kernels[launch] = job.result() if job else target.compile(launch)
        except Exception as error:
            failures[launch] = CompileError(
                f"compiling the region of {', '.join(launch.ops)} failed with "
                f"{type(error).__name__}: {error}"
            )
            failures[launch].__cause__ = error
    return kernels, failures


def _side_by_side(targets: Mapping[Launch, Target]) -> dict[Launch, Future[CompiledKernel]]:
    """Compile on other threads, so that this one hears Ctrl-C while LLVM works.

    LLVM works without the GIL, so one more thread than cores keeps them all busy. Kernels with
    many reductions take longest, and so go first.
    """
    pool = ThreadPoolExecutor(min(torch.get_num_threads() + 1, _MOST_THREADS))
    jobs: dict[Launch, Future[CompiledKernel]] = {}
    try:
        queue = sorted(targets, key=lambda x: -sum(len(nest.reductions) for nest in x.kernel.nests))
        for launch in queue[-1:] + queue[:-1]:
            run = contextvars.copy_context().run  # torch keeps its settings in context variables
            try:
                jobs[launch] = pool.submit(run, with_stack_room(targets[launch].compile), launch)
            except RuntimeError:  # the main thread has ended, so the caller compiles the rest
                break
            if len(jobs) == 1:
                wait(jobs.values())  # the first one loads the code generator
        pool.shutdown()
        return jobs
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
