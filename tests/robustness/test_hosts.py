"""Other processors, and other runtimes for threads."""

import ctypes
import dataclasses
import functools
import itertools
import random
import re
import subprocess
import sys
import threading
import warnings

import pytest
import torch

from dynabackend.targets import cpu
from dynabackend_codegen.cpu import jit
from dynabackend_codegen.cpu.emit.module import emit_kernel
from dynabackend_codegen.cpu.host import named_host, native_host
from dynabackend_codegen.cpu.machine import machine_of
from dynabackend_codegen.cpu.schedule.schedule import choose
from dynabackend_codegen.cpu.threads import PARALLEL_FOR
from tests.fuzz.harness import check_random_program
from tests.support import check

ELF, MACH_O = b"\x7fELF", b"\xcf\xfa\xed\xfe"
PARALLEL_FOR_TYPE = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 3, *[ctypes.c_void_p] * 2)
WORKER_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


def address_of(callback):
    return ctypes.cast(callback, ctypes.c_void_p).value


def assorted(x, weight, index):
    y = torch.nn.functional.layer_norm(x, (37,), weight).softmax(0)
    halves = x.half() * 2, x.bfloat16() + 1
    return y[index].erf().cumsum(1), torch.outer(y[0], y[1]).sin().argmax(1), halves, index // 3


def check_assorted():
    x, weight = torch.randn(19, 37), torch.randn(37, requires_grad=True)
    return check(assorted, x, weight, torch.randint(19, (23,)), rtol=1e-5, atol=1e-5)


@pytest.fixture(scope="module")
def launches():
    return check_assorted().launches


@pytest.mark.skipif(not native_host().is_x86, reason="these are levels of x86-64")
@pytest.mark.parametrize("level", ["avx2", "baseline"])
def test_a_lower_level_of_x86(level, monkeypatch):
    if level == "avx2" and not native_host().has("avx2"):
        pytest.skip("this processor has no AVX2")
    monkeypatch.setenv("DYNABACKEND_CPU", level)
    kernels = [k for c in check_assorted().compilations for k in c.kernels.values()]
    assert {kernel.kernel.host.features for kernel in kernels} == {named_host(level).features}
    assert sum(check_random_program(random.Random(seed), "cpu") for seed in range(8))


@pytest.mark.parametrize(
    ("level", "triple", "start"),
    [
        ("neon", "aarch64-unknown-linux-gnu", ELF),
        ("neon", "arm64-apple-darwin23.0.0", MACH_O),
        ("avx2", "x86_64-pc-windows-msvc", ELF),
    ],
)
def test_kernels_compile_for_other_systems(level, triple, start, launches):
    """They may call only functions that every system has, and none of a compiler's own library."""
    host, called = dataclasses.replace(named_host(level), triple=triple), set()
    for launch in launches:
        schedule = choose(launch.kernel, host, machine_of(host))
        text = emit_kernel(launch.kernel, schedule, host, threaded=True)
        assert jit.compile_object(text, host).startswith(start)
        calls = re.findall(r"(?:\tbl?\t|\tmovabsq\t\$)(_*[a-z][\w.]+)", jit.assembly(text, host))
        own = re.findall(r"^(?:define [^@]*)?@([\w.]+)", text, re.MULTILINE)
        called |= {name.lstrip("_") for name in calls}.difference(own)
    assert "sin" in called and called <= {"sin", "malloc", "free", "chkstk", PARALLEL_FOR}


@pytest.fixture
def hide(monkeypatch):
    """Hides the functions with some prefixes in every library, and looks for threads afresh."""

    def hide(*prefixes):
        class Library(ctypes.CDLL):
            def __getitem__(self, name):
                if name.startswith(prefixes):
                    raise AttributeError(name)
                return super().__getitem__(name)

        monkeypatch.setattr(ctypes, "CDLL", Library)
        monkeypatch.setattr(cpu, "_has_threads", functools.cache(cpu._has_threads.__wrapped__))

    return hide


def causal_attention(q, k, v):
    places = torch.arange(q.size(-2))
    return (q @ k.mT / 4).masked_fill(places > places[:, None], -torch.inf).softmax(-1) @ v


def test_threads_need_no_openmp_function(hide, threads, monkeypatch):
    hide("GOMP_", "omp_", "__kmpc_")
    assert cpu._has_threads()
    real, ranges = PARALLEL_FOR_TYPE(jit._symbols[PARALLEL_FOR]), {}

    @PARALLEL_FOR_TYPE
    def spy(first, stop, grain, worker, shared):
        @WORKER_TYPE
        def noting(first, stop, shared):
            ranges[first, stop] = threading.get_ident()
            WORKER_TYPE(worker)(first, stop, shared)

        return real(first, stop, grain, address_of(noting), shared)

    monkeypatch.setitem(jit._symbols, PARALLEL_FOR, address_of(spy))
    threads(3)
    (compilation,) = check(lambda x: x.exp() * 1.125, torch.randn(1 << 18)).compilations
    assert sorted(ranges) == [(0, 1), (1, 2), (2, 3)] and len(set(ranges.values())) == 3
    (kernel,) = compilation.kernels.values()
    assert not re.search(r"@(GOMP|omp|__kmpc)_", kernel.source)


def test_a_pool_may_deal_out_the_parts_in_any_ranges(threads, monkeypatch):
    assert cpu._has_threads()
    cuts = []

    @PARALLEL_FOR_TYPE
    def pool(first, stop, grain, worker, shared):
        for part in reversed(list(itertools.pairwise([first, *cuts, stop]))):
            WORKER_TYPE(worker)(*part, shared)
        return 0

    monkeypatch.setitem(jit._symbols, PARALLEL_FOR, address_of(pool))
    threads(7)
    args = torch.randn(3, 4, 701, 32)
    compiled = check(causal_attention, *args)
    kernels = compiled.compilations[0].kernels.values()
    assert any("%turn" in kernel.source for kernel in kernels)  # its parts come from both ends
    expected = compiled(*args)
    for cuts[:] in ([1], [3, 4], [2, 5, 6]):
        assert torch.equal(compiled(*args), expected)


def test_without_torchs_pool_there_is_one_thread_and_one_warning(hide, threads):
    threads(2)
    hide(PARALLEL_FOR)
    with warnings.catch_warnings(record=True, action="always") as caught:
        runs = [check(lambda x: x.exp() * scale, torch.randn(1 << 18)) for scale in (1.25, 1.75)]
    assert sum("one thread" in str(warning.message) for warning in caught) == 1
    kernels = [kernel for run in runs for kernel in run.compilations[0].kernels.values()]
    assert not any(PARALLEL_FOR in kernel.source for kernel in kernels)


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
    assert not [name for name in loaded if "gpu" in name or "tuning" in name]
