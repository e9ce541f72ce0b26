"""Threads, forks, interruptions, long runs, large graphs and large tensors."""

import gc
import os
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from inspect import CO_GENERATOR
from pathlib import Path

import pytest
import torch

import dynabackend
import dynabackend_codegen
from dynabackend.backend import backend
from dynabackend.targets.target import Target
from tests.robustness import endurance, graphs
from tests.support import IS_OLD_TORCH, assert_same, compare, compile_strict

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs fork or /proc")


@pytest.mark.skipif(IS_OLD_TORCH, reason="tracing beside other threads fails with aot_eager too")
def test_eight_threads_compile_and_call_at_once():
    torch._dynamo.reset()
    compilations, start = [], threading.Barrier(8)

    def strict(module, examples):
        return backend(module, examples, options={"strict": True}, observer=compilations.append)

    def shared(x):
        return (x[:, None] - x).square().sum(-1).neg().softmax(1).cummax(-1).values

    compiled_shared = torch.compile(shared, backend=strict, dynamic=True)

    def work(number):
        own = eval(f"lambda x: (x * {number}).tanh().sum(0)")  # Dynamo caches by code object
        compiled_own = torch.compile(own, backend=strict, dynamic=False)
        x = torch.randn(20, 2 + number, dtype=torch.float64, requires_grad=True)
        start.wait()
        for _ in range(5):
            assert_same(compiled_shared(x.detach()), shared(x.detach()))
            assert_same(*(torch.autograd.grad(f(x).sum(), x) for f in (compiled_own, own)))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert sum(c.role == "backward" for c in compilations) == 8
    assert sum(c.role == "inference" for c in compilations) > 1  # variants, by short extent


class Transformed(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 2

    def __getitem__(self, number):
        return self.transform(torch.full((1 << 16, 3 + number), 0.5))


@on_linux
def test_a_forked_worker_calls_and_compiles(threads):
    threads(2)
    fn = lambda x: x.exp() / x.sum(1, keepdim=True)
    compiled = compile_strict(fn, dynamic=True)
    Transformed(compiled)[0]  # OpenMP's threads now exist, and will be missing in the worker
    loader = torch.utils.data.DataLoader(
        Transformed(compiled), None, num_workers=1, multiprocessing_context="fork", timeout=60
    )
    assert_same(list(loader), [Transformed(fn)[number] for number in range(2)])
    assert compiled.launches


def test_ctrl_c_does_not_wait_for_the_code_generator(monkeypatch, request):
    # A process that is started in the background ignores the signal.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    released, finished = threading.Event(), threading.Event()

    def stuck(*args):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        released.wait(60)
        finished.set()

    monkeypatch.setattr(Target, "compile", stuck)
    with pytest.raises(KeyboardInterrupt):
        compile_strict(torch.sin)(torch.randn(5))
    assert not finished.is_set()
    released.set()


def test_an_interrupted_compilation_leaves_the_process_usable():
    ours = tuple(str(Path(m.__file__).parent) + os.sep for m in (dynabackend, dynabackend_codegen))
    x = torch.randn(5, 37, requires_grad=True)

    def attempt(scale, interrupt_at=None):
        fn = lambda x: (x * scale).softmax(1).cummax(-1).values.exp()
        compiled, calls = compile_strict(fn), 0

        def count(frame, event, argument):
            nonlocal calls
            code = frame.f_code  # a generator may be running only to be finalised
            if code.co_filename.startswith(ours) and not code.co_flags & CO_GENERATOR:
                calls += 1
                if calls == interrupt_at:
                    raise KeyboardInterrupt

        tracer = sys.gettrace()
        with pytest.raises(KeyboardInterrupt) if interrupt_at else nullcontext():
            sys.settrace(count)
            try:
                compiled(x)
            finally:
                sys.settrace(tracer)
        compare(compiled, fn, x)
        assert compiled.launches
        return calls

    attempt(2)
    total = attempt(3)
    for number, share in enumerate((0.001, 0.02, 0.1, 0.3, 0.5, 0.7), 4):
        attempt(number, int(total * share))


@on_linux
def test_calls_leak_nothing():
    x, compiled = torch.randn(5, 37, requires_grad=True), endurance.compile_anew()
    blocks, resident = endurance.growth(lambda: compiled(x).backward(), 2000)
    assert blocks < 500 and resident < 1 << 20


def test_a_reset_frees_graphs_and_machine_code():
    watched = []

    def watch(compilation):
        graph = compilation.plan.graph
        watched.extend(map(weakref.ref, (graph, *graph.nodes, *compilation.kernels.values())))

    for _ in range(3):
        endurance.compile_anew(watch)(torch.randn(5, 37, requires_grad=True)).backward()
    torch._dynamo.reset()
    gc.collect()
    gc.collect()
    assert watched and not any(reference() for reference in watched)


@pytest.mark.parametrize("build", graphs.FULL_SIZES)
def test_large_graphs_are_split_into_kernels_of_bounded_size(build):
    size = max(graphs.FULL_SIZES[build] // 20, 300)
    compilation, _ = graphs.compile_and_check(*build(size))
    nests = [nest for launch in compilation.plan.launches for nest in launch.kernel.nests]
    assert max(len(nest.nodes) for nest in nests) < 1000


def test_the_same_bits_for_any_thread_count(threads):
    def fn(x, points, index):
        folds = x.sum(), x.sum(0), x.var(1), x.softmax(0), x.flatten().logsumexp(0), x.argmax()
        pairs = (points[:, None] - points).square().sum(-1).neg().exp()
        scattered = x.new_zeros(7, x.shape[1]).index_add(0, index, x)
        return folds, x.flatten().cumsum(0), pairs.sum(0), pairs.sum(), scattered

    args = torch.randn(1003, 517), torch.randn(701, 3), torch.randint(7, (1003,))
    results = []
    for counts in ((3, 1, 7), (1, 2)):  # nor may the count at the time of compilation matter
        compiled = compile_strict(fn)
        for count in counts:
            threads(count)
            results.append(compiled(*args))
        assert compiled.launches and not compiled.fallbacks
    for result in results[1:]:
        assert_same(result, results[0], exact=True)


@on_linux
def test_more_elements_than_32_bits_can_count():
    rows, columns = 2**16 + 1, 2**15 + 3
    meminfo = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    if int(meminfo["MemAvailable"].split()[0]) << 10 < 2 * rows * columns:
        pytest.skip("it needs 4 GiB of free memory")
    a, b = torch.zeros(rows, dtype=torch.uint8), torch.zeros(columns, dtype=torch.uint8)
    a[-1], b[-2] = 1, 2
    writes = compile_strict(lambda a, b: a[:, None] + b, dynamic=True)
    writes(a[:100].clone(), b[:50].clone())  # at first, 32 bits would do
    large = writes(a, b)
    assert writes.launches and large[-1, -3:].tolist() == [1, 3, 1]
    reads = compile_strict(lambda x, at: (x.sum(), x.argmax(), x.take(at), x[:, -2] + 1))
    place = rows * columns - 2
    total, found, taken, column = reads(large, torch.tensor([place]))
    assert (total, found, taken) == (columns + 2 * rows, place, 3)
    assert_same(column, a + 3)
    assert not reads.fallbacks
