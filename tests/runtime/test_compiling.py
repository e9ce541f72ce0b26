"""A compilation changes nothing that another thread or a forked child can see."""

import gc
import os
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dynabackend.backend import backend
from dynabackend.caching import torch_state
from dynabackend.ops.registry import TRACING_KERNELS
from dynabackend.planning import plan
from dynabackend.runtime.collector import paused_collection
from dynabackend.runtime.compiling import compiling
from tests.support import assert_same, compile_strict

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it forks")


def holds_in_a_child(condition):
    if not (child := os.fork()):
        try:
            signal.alarm(100)
            os._exit(0 if condition() else 1)
        finally:
            traceback.print_exc()
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def process_state():
    kernels = [dict(op.py_kernels) for op, _ in TRACING_KERNELS]
    return gc.isenabled(), gc.get_threshold(), sys.getswitchinterval(), kernels


@on_linux
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_a_fork_beside_a_compilation_inherits_none_of_it(monkeypatch):
    reached, released = threading.Event(), threading.Event()
    parent, usual, built = os.getpid(), process_state(), []

    def stalling(kernel, real=plan.fingerprint):  # it runs inside a `cached_property`
        built.append(kernel)
        if os.getpid() == parent:
            reached.set()
            released.wait(300)
        return real(kernel)

    def is_as_new():
        torch_state.current()  # it raises if torch still holds code of ours
        torch.set_num_threads(1)
        run = torch.compile(lambda x: x.cos() + 1, backend=backend, options={"strict": True})
        x, is_usual = torch.ones(3), process_state() == usual
        return is_usual and torch.allclose(run(x), x.cos() + 1) and len(built) > 1

    monkeypatch.setattr(plan, "fingerprint", stalling)
    torch._dynamo.reset()
    compiled = torch.compile(lambda x: x.sin() + 1, backend=backend, options={"strict": True})
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(compiled, torch.ones(3))
        try:
            assert reached.wait(300) and gc.isenabled()
            assert holds_in_a_child(is_as_new)
        finally:
            released.set()
        assert_same(job.result(), torch.ones(3).sin() + 1)


@on_linux
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_a_pause_of_the_collector_ends_in_a_child_of_another_thread():
    with paused_collection(), ThreadPoolExecutor(1) as pool:
        assert not gc.isenabled() and pool.submit(holds_in_a_child, gc.isenabled).result()
    assert gc.isenabled()


def test_a_lone_thread_compiles_without_the_collector(monkeypatch):
    tqdm = pytest.importorskip("tqdm").tqdm
    tqdm(disable=True)  # as torch does whenever it runs a graph, which starts a thread
    threads = [threading.current_thread(), tqdm.monitor]
    monkeypatch.setattr(threading, "enumerate", lambda: threads)
    with compiling():
        assert not gc.isenabled()
    assert gc.isenabled()


@pytest.mark.parametrize(("count", "frozen"), [(100, 0), (60_000, 0), (60_000, 100_000)])
def test_many_new_objects_are_made_old_unless_the_program_froze_some(monkeypatch, count, frozen):
    calls = []
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.current_thread()])
    monkeypatch.setattr(gc, "get_freeze_count", lambda: frozen)
    monkeypatch.setattr(gc, "freeze", lambda: calls.append("freeze"))
    monkeypatch.setattr(gc, "unfreeze", lambda: calls.append("unfreeze"))
    usual = process_state()
    with compiling():
        made = [[] for _ in range(count)]
        assert sys.getswitchinterval() < 1e-3
    assert calls == ["freeze", "unfreeze"] * (len(made) > 100 and not frozen)
    assert process_state() == usual


def test_code_that_was_made_while_denormals_were_flushed_serves_both_modes():
    def fn(x):
        folded = torch.full((8,), 1e-20) * 1e-20 * 1e30
        return x * 1e-40 * 1e30, torch.tensor([1e-40, 2e-40]) * x[:2], folded * x

    compiled, x = compile_strict(fn), torch.rand(8) * 1e10
    torch.ones(1 << 17)  # torch's threads keep the mode that they start in
    try:
        if not torch.set_flush_denormal(True):
            pytest.skip("this processor cannot flush denormals")
        assert_same(compiled(x), fn(x), exact=True)
    finally:
        torch.set_flush_denormal(False)
    assert_same(compiled(x), fn(x), exact=True)
    assert compiled.dynamo_graphs == 1 and compiled.launches
