"""Replays of CUDA graphs, on CPU tensors and a stand-in that has addresses built in as they do."""

import ctypes
import gc

import pytest
import torch
from torch import nn, randn

import dynabackend
from dynabackend.errors import FallbackWarning
from dynabackend.planning.capturing import Capture
from dynabackend.runtime import cuda_graphs
from dynabackend.targets.memory import span
from tests.support import compile_strict

CPU = torch.device("cpu")


class Device:
    """Counts runs, captures and replays. A replay reads whatever lies at the captured addresses."""

    def __init__(self):
        self.runs = self.captures = self.replays = 0
        self.is_capturing = False
        self.captured = None

    def wrap(self, fn, frozen=(), in_place=()):
        def run(args):
            given = [*args]
            args.clear()
            if not self.is_capturing:
                self.runs += 1
                return fn(*given)
            self.captured = fn, [at_address(x) if torch.is_tensor(x) else x for x in given]
            before = {n: given[n].clone() for n in in_place}
            results = fn(*given)
            for n, values in before.items():  # a capture runs nothing
                given[n].copy_(values)
            return results

        replaying = cuda_graphs.with_cuda_graphs(run, Capture(CPU, frozen, in_place, False))
        return torch.no_grad()(lambda *args: replaying([*args]))

    def record(self, work, device, sharing):
        self.captures += 1
        self.is_capturing = True
        try:
            results = work()
        finally:
            self.is_capturing = False
        (fn, args), places = self.captured, [at_address(x) for x in results]

        def replay():
            self.replays += 1
            for place, value in zip(places, fn(*args), strict=True):
                if place.data_ptr() != value.data_ptr():
                    place.copy_(value)

        return type("Graph", (), {"replay": staticmethod(replay)}), results


def at_address(tensor):
    """An alias that does not keep the tensor's memory alive."""
    memory = (ctypes.c_byte * span(tensor).nbytes).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())


@pytest.fixture
def device(monkeypatch):
    stand_in = Device()
    monkeypatch.setattr(cuda_graphs, "_is_available", lambda device: True)
    monkeypatch.setattr(cuda_graphs, "_stream", lambda device: 0)
    monkeypatch.setattr(cuda_graphs, "_record", stand_in.record)
    return stand_in


def test_a_steady_loop_is_captured_once(device):
    fn, x = device.wrap(lambda x: (x * 2,)), randn(5)
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        assert torch.equal(fn(x.normal_())[0], x * 2)
    assert (device.runs, device.captures, device.replays) == (1, 1, 4)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.t()[1:], lambda x: x[:1].expand(3, 4)])
def test_inputs_that_move_are_copied_in_and_live_results_are_kept(view, device):
    def fn(x):
        y = x + 1
        return y, y[1:], x, x[1]

    replaying, inputs = device.wrap(fn), [view(randn(3, 4)) for _ in range(6)]
    results = [replaying(x) for x in inputs]
    for x, ours in zip(inputs, results, strict=True):
        assert all(map(torch.equal, ours, fn(x)))
        assert ours[2] is x and ours[3].data_ptr() == x[1].data_ptr()
        assert ours[0][1:].data_ptr() == ours[1].data_ptr()
    assert device.replays == 5 and device.captures <= 3


def test_a_view_keeps_a_result_alive(device):
    fn, x = device.wrap(lambda x: (x * 2,)), torch.ones(5)
    fn(x)
    kept = fn(x)[0][2:].detach()
    fn(x.zero_())
    assert kept.tolist() == [2, 2, 2]


def test_an_input_is_updated_once_for_each_call_wherever_it_lies(device):
    fn, counters = device.wrap(lambda x: (x.add_(1) * 2,), in_place=(0,)), torch.zeros(2, 4)
    for _ in range(4):
        fn(counters[0]), fn(counters[1])
    assert (counters == 4).all() and device.replays == 6


def test_sizes_and_numbers_get_graphs_of_their_own(device):
    fn, x = device.wrap(lambda x, s: (1 / (x * s),)), torch.ones(8)
    for count, scale in [(8, 0.0), (4, 0.0), (8, -0.0)] * 3:
        assert torch.equal(fn(x[:count], scale)[0], 1 / (x[:count] * scale))
    assert device.captures == 3


def test_each_module_has_its_own_graph_for_as_long_as_it_lives(device):
    fn, x = device.wrap(lambda w, x: (w * x,)), randn(4)
    weights = [nn.Parameter(randn(4)) for _ in range(2)]
    for n in [0, 1] * 3:
        assert torch.equal(fn(weights[n], x)[0], weights[n] * x)
    assert device.captures == 2
    recordings = lambda: sum(type(each) is cuda_graphs._Recording for each in gc.get_objects())
    gc.collect()
    before = recordings()
    del weights[0]
    assert recordings() == before - 1


def test_a_failed_capture_runs_as_usual(device):
    def fn(x):
        if device.is_capturing:
            raise RuntimeError("not permitted while a stream is capturing")
        return (x + 1,)

    replaying, x = device.wrap(fn), randn(3)
    replaying(x)
    with pytest.warns(FallbackWarning, match="not permitted"):
        assert torch.equal(replaying(x)[0], x + 1)
    assert torch.equal(replaying(x)[0], x + 1) and device.captures == 1


@pytest.mark.parametrize(
    ("mode", "is_captured"),
    [("reduce-overhead", True), ("max-autotune", True), ("max-autotune-no-cudagraphs", False)],
)
def test_modes_ask_for_graphs(mode, is_captured, monkeypatch):
    captures = []
    monkeypatch.setattr(cuda_graphs, "_is_available", lambda device: True)
    monkeypatch.setattr(cuda_graphs, "_Replayer", lambda run, each: captures.append(each) or run)
    x, y = torch.empty(2, 9, device="meta")
    compile_strict(lambda x, y: x.sin() + y.add_(1), target="cuda:90", mode=mode)(x, y.clone())
    assert [each.in_place for each in captures] == [(1,)] * is_captured


def test_explain_says_why_a_graph_is_not_captured():
    def explained(fn):
        return str(
            dynabackend.explain(fn, "cuda:90", mode="reduce-overhead", fullgraph=True)(randn(9))
        )

    assert "captured at the second call" in explained(torch.sin)
    assert "nonzero.default waits for a value from the device" in explained(
        lambda x: x.nonzero() + 1
    )
