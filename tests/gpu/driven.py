"""Whole compiled functions through Triton's real launch path, down to a stand-in driver.

Usage: python -m tests.gpu.driven
"""

import functools
import json
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import triton
from torch import randn

from benchmarks.harness.stand_in_driver import STREAM, StandInDriver
from dynabackend.targets.gpu import TritonKernel
from dynabackend_codegen.gpu.arch import GpuArch
from dynabackend_codegen.gpu.launching import launcher_through
from dynabackend_codegen.gpu.loading import load
from dynabackend_codegen.gpu.target import GpuKernel
from tests.gpu.programs import failure_of
from tests.support import compile_strict
from tests.tuning.clock import MODE, clock, outcome

TARGET = "cuda:90"
PROGRAMS = {}


def program(test):
    PROGRAMS[test.__name__] = test
    return test


def launches(driver, work):
    """What reaches the driver. Each launch must be the very one that Triton's own path makes."""
    seen = []

    def run(compiled, tensors, sizes, arguments):
        kernel, scratch = compiled.kernel, []

        def keep(*layout):
            scratch.append(compiled._allocate(*layout))
            return scratch[-1]

        with driver.recording() as ours:
            compiled._launch(tensors, sizes, arguments, keep)
        variant, again = kernel._by_sizes[tuple(sizes)], iter(scratch)
        usual = launcher_through(load(variant.module.text).launch, kernel.kernel, variant.schedule)
        with driver.recording() as tritons:
            usual(tensors, sizes, arguments, lambda *_: next(again))
        assert ours == tritons and all(each.stream == STREAM for each in ours)
        seen.extend(ours)
        return 0

    with mock.patch.object(TritonKernel, "run", run):
        work()
    assert seen
    return seen


@program
def forward_and_backward_at_any_size_and_alignment(driver):
    fn = lambda x, keep: torch.where(keep, x.sigmoid(), 0.5) * x.size(0)
    compiled = compile_strict(fn, dynamic=True, target=TARGET)

    def vectorised(count, offset):
        x, keep = randn(count + 4)[offset:][:count].requires_grad_(), torch.ones(count).bool()
        seen = launches(driver, lambda: compiled(x, keep).backward(torch.ones(count)))
        return ["ld.global.v4" in driver.ptx[each.function] for each in seen]

    assert vectorised(4096, 0) == [True, True]
    assert vectorised(4096, 1)[0] is False
    assert vectorised(4090, 0) == [False, False]
    with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError("bound again")):
        compiled(randn(3008).requires_grad_(), torch.ones(3008).bool()).backward(torch.ones(3008))


@program
def attention_runs_on_tensor_cores_both_ways(driver):
    def fn(q, k, v):
        future = torch.ones(q.size(-2), k.size(-2), dtype=torch.bool).triu(1)
        return (q @ k.mT / 8).masked_fill(future, -torch.inf).softmax(-1) @ v

    q, k, v = (torch.zeros(16, 2048, 64).bfloat16().requires_grad_() for _ in range(3))
    compiled = compile_strict(fn, target=TARGET, memory_budget=0)
    threads, build = set(), GpuKernel.__init__

    def built(*args, **kwargs):
        threads.add(threading.current_thread())
        build(*args, **kwargs)

    with mock.patch.object(GpuKernel, "__init__", built):
        seen = launches(driver, lambda: compiled(q, k, v).backward(torch.zeros_like(q)))
    products = [each for each in seen if "wgmma" in driver.ptx[each.function]]
    assert len(products) == 3 and not compiled.library_calls
    assert all(each.shared_bytes and each.programs >= 132 for each in products)
    assert threading.current_thread() not in threads


@program
def an_optimizer_takes_few_launches(driver):
    parameters = [torch.nn.Parameter(randn(16 * (1 + n % 3))) for n in range(6)]
    optimizer = torch.optim.AdamW(parameters, foreach=True)
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    step = compile_strict(optimizer.step, fullgraph=False, target=TARGET)
    assert len(launches(driver, step)) <= 2


@program
def a_refused_quick_launch_takes_tritons_launcher(driver):
    refusing = mock.Mock(side_effect=RuntimeError("invalid device context"))
    with mock.patch("dynabackend.targets.gpu.native_launcher", lambda *_: refusing):
        compiled = compile_strict(lambda x: x * 7, target=TARGET)
        assert len(launches(driver, lambda: compiled(randn(64)))) == refusing.call_count == 1


@program
def a_profiler_still_sees_launches(driver):
    compiled = compile_strict(functools.partial(F.leaky_relu, negative_slope=0.3), target=TARGET)
    names, hooks = [], triton.knobs.runtime.launch_enter_hook
    hook = lambda metadata: names.append(metadata.get()["name"])
    compiled(randn(64))
    hooks.add(hook)
    try:
        compiled(randn(64))
    finally:
        hooks.remove(hook)
    assert names == ["leaky_relu_kernel"]


@program
def a_kernel_beyond_the_devices_limits_raises(driver):
    compiled = compile_strict(lambda x: x.sum(), target=TARGET)
    without_memory = mock.patch("triton.compiler.compiler.max_shared_mem", return_value=0)
    with without_memory, pytest.raises(triton.OutOfResources):
        compiled(randn(1024))


@program
def tuning_passes_over_a_kernel_beyond_the_devices_limits(driver):
    compiled, x = compile_strict(lambda x: x.amax(), target=TARGET, **MODE), randn(2048)
    with clock():  # the default is loaded while there is room for it
        compiled(x)
    without_memory = mock.patch("triton.compiler.compiler.max_shared_mem", return_value=0)
    with clock(1, out0=0.1), without_memory, torch.compiler.config.patch(cache_key_tag="again"):
        again = compile_strict(lambda x: x.amax(), target=TARGET, **MODE)
        again(x)
    (trial,) = outcome(again).trials
    assert trial.winner == "default" and "OutOfResources" in str(trial.rejected)


def main():
    driver = StandInDriver(GpuArch.parse(TARGET))
    print(json.dumps({name: failure_of(test, driver) for name, test in PROGRAMS.items()}))


if __name__ == "__main__":
    main()
