"""Other processors, and a torch whose OpenMP runtime is not found."""

import functools
import platform
import random
import subprocess
import sys
import warnings

import pytest
import torch

from dynabackend.targets import cpu
from dynabackend_codegen.cpu.emit.module import emit_kernel
from dynabackend_codegen.cpu.host import named_host, native_host
from dynabackend_codegen.cpu.jit import compile_object
from dynabackend_codegen.cpu.machine import machine_of
from dynabackend_codegen.cpu.schedule.schedule import choose
from tests.fuzz.harness import check_random_program
from tests.support import check

ELF_MACHINE_AARCH64 = 183


def assorted(x, weight, index):
    y = torch.nn.functional.layer_norm(x, (37,), weight).softmax(0)
    halves = x.half() * 2, x.bfloat16() + 1
    return y[index].erf().cumsum(1), torch.outer(y[0], y[1]).sin().argmax(1), halves, index // 3


def check_assorted():
    x, weight = torch.randn(19, 37), torch.randn(37, requires_grad=True)
    return check(assorted, x, weight, torch.randint(19, (23,)), rtol=1e-5, atol=1e-5)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are levels of x86-64")
@pytest.mark.parametrize("level", ["avx2", "baseline"])
def test_a_lower_level_of_x86(level, monkeypatch):
    if level == "avx2" and not native_host().has("avx2"):
        pytest.skip("this processor has no AVX2")
    monkeypatch.setenv("DYNABACKEND_CPU", level)
    kernels = [k for c in check_assorted().compilations for k in c.kernels.values()]
    assert {kernel.kernel.host.features for kernel in kernels} == {named_host(level).features}
    assert sum(check_random_program(random.Random(seed), "cpu") for seed in range(8))


def test_kernels_compile_for_aarch64():
    host = named_host("neon")
    for launch in check_assorted().launches:
        schedule = choose(launch.kernel, host, machine_of(host))
        code = compile_object(emit_kernel(launch.kernel, schedule, host, threaded=True), host)
        assert int.from_bytes(code[18:20], "little") == ELF_MACHINE_AARCH64


def test_without_openmp_there_is_one_thread_and_one_warning(monkeypatch, threads):
    threads(2)
    monkeypatch.setattr(cpu, "OPENMP_SYMBOLS", ("a_function_that_no_library_has",))
    monkeypatch.setattr(cpu, "_has_openmp", functools.cache(cpu._has_openmp.__wrapped__))
    with warnings.catch_warnings(record=True, action="always") as caught:
        runs = [check(lambda x: x.exp() * scale, torch.randn(1 << 18)) for scale in (1.25, 1.75)]
    assert sum("OpenMP" in str(warning.message) for warning in caught) == 1
    kernels = [kernel for run in runs for kernel in run.compilations[0].kernels.values()]
    assert not any("GOMP_parallel" in kernel.source for kernel in kernels)


def test_a_cpu_graph_loads_none_of_the_gpu_target():
    program = (
        "import sys, torch\n"
        "from dynabackend.backend import backend\n"
        "x = torch.ones((), requires_grad=True)\n"
        "torch.compile(torch.sin, backend=backend)(x).backward()\n"
        "print(*(name for name in sys.modules if name.startswith('dynabackend')))"
    )
    run = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    loaded = run.stdout.split()
    assert "dynabackend.targets.cpu" in loaded
    assert not [name for name in loaded if "gpu" in name or "autotuning" in name]
