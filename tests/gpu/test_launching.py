"""The path to a launch, with no GPU: fake tensors, and Triton's own launcher on a mock driver."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from dynabackend.errors import FallbackWarning
from dynabackend.shapes.types import TORCH_DTYPES
from dynabackend.targets import gpu, selection
from dynabackend.tuning import clocks
from dynabackend_codegen.gpu.target import GpuArch, GpuKernel
from tests.codegen.gpu import cases
from tests.codegen.gpu.building import Builder
from tests.support import compare, compile_strict

triton = pytest.importorskip("triton")

STREAM = 1234


def scaled_softmax(x, scale):
    return (x * scale).softmax(-1)


def allocate(count, dtype):
    return torch.empty(count, dtype=TORCH_DTYPES[dtype])


def gpu_kernel(builder, name, **options):
    return GpuKernel(builder.kernel(), name, "A test.", GpuArch.parse("cuda:90"), **options)


@pytest.fixture
def launches(monkeypatch):
    """The launches that reach Triton's driver, each with the PTX that it would run."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import CompiledKernel

    seen = []

    def launcher(compiled):
        def launch(x, y, z, stream, *others):
            seen.append(SimpleNamespace(grid=(x, y, z), stream=stream, ptx=compiled.asm["ptx"]))

        return launch

    driver = mock.Mock()
    driver.get_current_device.return_value = "mock"
    driver.get_current_stream.return_value = STREAM
    driver.get_current_target.return_value = GPUTarget("cuda", 90, 32)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(CompiledKernel, "_init_handles", lambda self: None)
    monkeypatch.setattr(CompiledKernel, "run", property(launcher))
    return seen


def test_unaligned_tensors_get_a_variant_without_vector_access(launches):
    builder = Builder(symbolic=True)
    cases.pointwise(builder, 4096)
    kernel = gpu_kernel(builder, "alignment")
    for offset in (0, 1):
        kernel.launch([torch.empty(4100)[offset:] for _ in range(4)], [4096], [0.5], allocate)
    assert [".v4." in launch.ptx for launch in launches] == [True, False]
    assert {(launch.grid, launch.stream) for launch in launches} == {((4, 1, 1), STREAM)}
    assert ".param .f64" in launches[0].ptx


def test_warming_up_compiles_what_the_first_launch_runs(launches):
    builder = cases.build("gather-9", symbolic=True)
    kernel = gpu_kernel(builder, "warmed")
    kernel.warm_up()
    assert not launches
    tensors = [allocate(2000, buffer.dtype) for buffer in kernel.kernel.buffers]
    with mock.patch.object(triton.JITFunction, "_do_compile", side_effect=AssertionError):
        kernel.launch(tensors, list(builder.sizes.values()), [], allocate)
    assert "__assertfail" in launches[0].ptx


def test_warming_up_finds_a_kernel_too_large_for_the_device(launches, monkeypatch):
    refusal = mock.Mock(side_effect=triton.OutOfResources(2, 1, "shared memory"))
    monkeypatch.setattr(triton.compiler.CompiledKernel, "_init_handles", refusal)
    with pytest.raises(triton.OutOfResources):
        gpu_kernel(cases.build("gather-9", symbolic=True), "warmed").warm_up()


def test_first_launches_on_two_threads_both_get_a_loaded_function(launches, monkeypatch):
    builder, functions, is_loading = Builder(symbolic=True), [], threading.Event()
    cases.pointwise(builder, 4096)
    kernel = gpu_kernel(builder, "raced")

    def run(compiled):  # as in Triton, the launcher is there before the function is
        if not is_loading.is_set():
            is_loading.set()
            threading.Event().wait(0.3)
            compiled.function = 77
        return lambda x, y, z, stream, function, *others: functions.append(function)

    def launch():
        kernel.launch([torch.empty(4096) for _ in range(4)], [4096], [0.5], allocate)

    monkeypatch.setattr(triton.compiler.CompiledKernel, "run", property(run))
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(launch)
        assert is_loading.wait(120)
        launch()
        first.result()
    assert functions == [77, 77]


def test_sizes_of_one_and_of_zero(launches):
    builder = Builder(symbolic=True)
    cases.softmax(builder, 40, 100)
    kernel = gpu_kernel(builder, "degenerate")
    for sizes in ([1, 100], [40, 1], [0, 100], [40, 0]):
        kernel.launch([torch.empty(4000), torch.empty(4000)], sizes, [], allocate)
    assert len(launches) == 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="fake tensors would reach the real device")
def test_fake_cuda_tensors_get_kernels_but_reach_no_launch():
    compiled = compile_strict(scaled_softmax)
    with mock.patch.object(gpu.TritonKernel, "run", return_value=0) as run, FakeTensorMode():
        result = compiled(torch.empty(8, 100, device="cuda"), 0.5)
    assert [launch.device.type for launch in compiled.launches] == ["cuda"]
    assert result.is_cuda and result.shape == (8, 100) and not run.called


def test_meta_tensors_go_forward_and_backward():
    compiled = compile_strict(scaled_softmax, target="cuda:90")
    x = torch.empty(8, 100, device="meta", requires_grad=True)
    compiled(x, 0.5).sum().backward()
    assert x.grad.shape == x.shape and not compiled.fallbacks
    sources = [k.source for c in compiled.compilations for k in c.kernels.values()]
    assert len(sources) == 2 and all("@triton.jit" in source for source in sources)


def test_a_kernel_that_cannot_run_is_left_to_aten():
    x = torch.randn(8, 100)
    compiled = compile_strict(scaled_softmax, target="cuda:90", strict=False)
    with pytest.warns(FallbackWarning, match="TRITON_INTERPRET=1"):
        assert torch.equal(compiled(x, 0.5), scaled_softmax(x, 0.5))


@pytest.mark.parametrize("cause", ["does not support the Tesla P100", "Triton is not installed"])
def test_a_device_that_triton_cannot_serve_trains_through_aten(cause, monkeypatch):
    card, of = SimpleNamespace(name="Tesla P100", major=6, minor=0), gpu.GpuTarget.of
    as_if_on_card = lambda device, options: of(torch.device("cuda", 0), options)
    monkeypatch.setattr(selection, "_target_for", lambda *given: as_if_on_card(*given[::-1]))
    monkeypatch.setattr(gpu, "_is_real", lambda device: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    if "installed" in cause:
        monkeypatch.setattr(gpu, "find_spec", lambda name: None)
    x, compiled = (
        torch.randn(8, 10, requires_grad=True),
        compile_strict(scaled_softmax, strict=False),
    )
    with pytest.warns(FallbackWarning, match=cause) as caught:
        compare(compiled, scaled_softmax, x, 0.5)
    assert len(caught) == 1 and not compiled.launches
    with pytest.raises(RuntimeError, match=cause):
        compile_strict(scaled_softmax)(x, 0.5)


def test_a_backward_pass_follows_tf32_as_it_is_set_at_each_call(monkeypatch, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    fn = lambda x, y: (x @ y.T).sin().sum(1)  # a scalar's gradients could be formed early
    x, y = (torch.empty(4096, 64, device="meta", requires_grad=True) for _ in range(2))
    loss, sources = compile_strict(fn, target="cuda:90", memory_budget=0)(x, y), []
    monkeypatch.setattr(gpu.TritonKernel, "run", lambda kernel, *_: sources.append(kernel.source))
    for precision in ("ieee", "tf32", "ieee"):
        matmul.fp32_precision = precision
        sources.clear()
        loss.sum().backward(retain_graph=True)
        products = [source for source in sources if "tl.dot" in source]
        assert products and all(('"tf32"' in each) == (precision == "tf32") for each in products)


@pytest.mark.parametrize("host_cycles", [1000, 5_000_000, 200_000_000])
def test_the_time_of_a_slow_host_is_not_the_devices(host_cycles, monkeypatch):
    """On a mock stream whose clocks count cycles, and which starts nothing before it is queued."""
    clock = SimpleNamespace(host=0, device=0)

    def queue(cycles):
        clock.device = max(clock.device, clock.host) + cycles

    class Event:
        def __init__(self, enable_timing):
            self.time = None

        def record(self):
            queue(0)
            self.time = clock.device

        def query(self):
            return self.time <= clock.host

        def synchronize(self):
            clock.host = max(clock.host, self.time)

        def elapsed_time(self, end):
            return (end.time - self.time) * 1e3

    def two_launches():
        for _ in range(2):
            clock.host += host_cycles // 2
            queue(21)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(clocks, "spin_on_gpu", queue)
    work, prepare = mock.Mock(side_effect=two_launches), mock.Mock()
    assert clocks.device_seconds(work, torch.device("meta"), prepare) == 42
    assert prepare.call_count == work.call_count
