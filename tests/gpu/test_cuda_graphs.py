"""CUDA graphs, through torch's own trees, on a stand-in for the device."""

import contextlib
import gc
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn, randn
from torch.fx.experimental.proxy_tensor import make_fx

import dynabackend
from dynabackend.errors import FallbackWarning
from dynabackend.options import Options
from dynabackend.pipeline import Pipeline
from dynabackend.runtime import executable
from dynabackend.runtime.cuda_graphs import pool, replayer
from dynabackend.runtime.seeds import seed_inputs, with_seeds_on_host
from tests.gpu.orders import Network, check_all, steps
from tests.gpu.stand_in_graphs import Device
from tests.support import assert_same, compile_strict
from tests.tuning.clock import clock, outcome

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or not torch.version.cuda, reason="needs a CUDA build and no device"
)
OPTIONS = {"target": "cuda:90", "mode": "reduce-overhead"}
aten = torch.ops.aten


@pytest.fixture
def device():
    with Device().installed() as stand_in, warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        yield stand_in
    assert not stand_in.destroyed_in_capture


def program(fn, *examples, dynamic=False, **options):
    """Compiles without Dynamo, which is quicker, and does not guard on torch's settings."""
    module = make_fx(fn, tracing_mode="symbolic" if dynamic else "fake")(*examples)
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    pipeline = Pipeline(Options(strict=True, **OPTIONS, **options))
    run = pipeline.compile_aten_graph(module, inputs)
    return lambda *args: run([*args])


def test_a_steady_loop_is_captured_once(device):
    fn, x = compile_strict(lambda x: x * 2, **OPTIONS), randn(5)
    for _ in range(5):
        assert torch.equal(fn(x.normal_()), x * 2)
    assert (device.launches, device.captures, device.replays) == (1, 1, 4)
    assert device.workspace_clearings == 2  # no graph may keep one of cuBLAS's


def test_a_replayed_forward_pass_keeps_its_draws_for_a_second_derivative(device):
    fn = compile_strict(lambda x: (x * (torch.rand(5) + 1)).exp(), **OPTIONS)
    x = torch.ones(5, requires_grad=True)
    for _ in range(3):
        (slope,) = torch.autograd.grad((y := fn(x)).sum(), x, create_graph=True)
        assert_same(slope, y * y.log())
    assert device.replays


def test_the_tuned_program_is_the_one_that_is_captured(device):
    fn, x = lambda x: x.sum(0) * 2, randn(5, 3)
    with clock(library=0.1):
        compiled = compile_strict(fn, target="cuda:90", mode="max-autotune")
        for _ in range(4):
            assert_same(compiled(x.normal_()), fn(x))
    assert outcome(compiled).plan.graph.calls and (device.captures, device.replays) == (1, 3)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.t()[1:], lambda x: x[:1].expand(3, 4)])
def test_results_stay_valid_and_share_memory_as_in_eager(view, device):
    def fn(x):
        y = x + 1
        return y, y[1:], x, x[1], y.view(torch.int32), x[:0] * 2

    inputs = [view(randn(3, 4)) for _ in range(5)]
    compiled = program(fn, inputs[0])
    results = [compiled(x) for x in inputs]
    for x, ours in zip(inputs, results, strict=True):
        assert_same(ours, fn(x), exact=True)
        assert ours[2] is x and ours[3].data_ptr() == x[1].data_ptr()
        assert ours[0][1:].data_ptr() == ours[1].data_ptr() and not any(map(device.holds, ours))
        assert ours[0].data_ptr() == ours[4].data_ptr()
    assert (device.captures, device.replays) == (1, 4)


def test_a_results_storage_can_be_kept_or_resized(device):
    x = torch.ones(5)
    fn = program(lambda x: (x * 2,), x)
    fn(x)
    storage = fn(x)[0].untyped_storage()
    fn(x.fill_(2))[0].resize_(10_000)
    assert fn(x.fill_(3))[0].tolist() == [6] * 5 and device.replays == 3
    assert torch.empty(0).set_(storage).tolist() == [2] * 5


def test_an_input_is_updated_once_for_each_call_wherever_it_lies(device):
    fn, counters = compile_strict(lambda x: x.add_(1) * 2, **OPTIONS), torch.zeros(2, 3)
    for count in range(1, 5):
        assert all((fn(row) == 2 * count).all() for row in counters)  # the second is misaligned
    assert (counters == 4).all() and device.replays == 6


def test_sizes_strides_and_numbers_get_graphs_of_their_own(device):
    x, fn = torch.arange(1.0, 17.0), lambda x: (1 / x,)
    compiled = program(fn, x[::2], dynamic=True)
    for view in [x[::2], x[:8:2], x[::4]] * 3:
        assert_same(compiled(view), fn(view), exact=True)
    assert device.captures == 3

    capture = mock.Mock(device=x.device, frozen=(), in_place=(), first_saved=None)
    scaled = replayer.Replayer(lambda args: (1 / (args[0] * args[1]), args[1]), capture, ())
    for scale in [0.0, -0.0, 1.5] * 3:
        assert_same(scaled([x, scale]), (1 / (x * scale), scale), exact=True)
    assert device.captures == 6


def test_each_module_has_graphs_for_its_own_parameters(device):
    layers, x = [nn.Linear(4, 4) for _ in range(2)], randn(2, 4)
    fn = compile_strict(lambda layer, x: layer(x).tanh(), freeze=True, **OPTIONS)
    with torch.no_grad():
        for layer in layers * 3:
            assert_same(fn(layer, x), layer(x).tanh())
        assert device.captures == 2
        # Another frozen tensor, at the same address.
        layers[0].weight = nn.Parameter(layers[0].weight.detach().mul_(2))
        for _ in range(3):
            assert_same(fn(layers[0], x), layers[0](x).tanh())
    assert device.captures == 3


def test_training_agrees_with_eager_in_any_order_of_calls(device):
    check_all("cpu", **OPTIONS)


def test_a_training_loop_settles_and_reads_saved_tensors_in_place(device):
    model = compile_strict(Network(), fullgraph=False, **OPTIONS)
    xs = randn(12, 8, 16)
    steps(model, xs[:8], [])
    before = (device.launches, device.captures, device.replays + 16)
    with mock.patch.object(pool, "_move_out", wraps=pool._move_out) as move_out:
        steps(model, xs[8:], [])
    assert (device.launches, device.captures, device.replays) == before
    assert not any(call.args[0] for call in move_out.call_args_list)

    result = model(xs[0])
    assert any(map(device.holds, result.grad_fn.saved_tensors)) and not device.holds(result)
    torch.compiler.reset()
    gc.collect()
    result.sum().backward()
    assert device.replays == before[2] + 4


def test_a_failed_capture_leaves_the_device_usable(device):
    x = torch.zeros(3)
    failing, other = (program(fn, x) for fn in (lambda x: (x + 1,), lambda x: (x + 2,)))
    failing(x), other(x), other(x)
    stream, device.on_captured_launch = device.current_stream(), torch.cuda.synchronize
    with pytest.warns(FallbackWarning, match="error during capture"):
        assert torch.equal(failing(x)[0], x + 1)
    assert device.has_generator and not device.open_pools and device.current_stream() is stream
    device.on_captured_launch = lambda: None
    for _ in range(3):
        assert torch.equal(failing(x.normal_())[0], x + 1) and torch.equal(other(x)[0], x + 2)
    assert device.captures == 2


def test_threads_capture_in_turn_after_a_usual_call_each(device):
    x, barrier = randn(3), threading.Barrier(2)
    programs = [program(lambda x: (x + n,), x) for n in range(2)]
    for each in programs:
        each(x)  # which does not prepare another thread

    def linger():  # so that the other thread could start a capture of its own
        with contextlib.suppress(threading.BrokenBarrierError):
            barrier.wait(0.2)

    device.on_captured_launch = linger
    with ThreadPoolExecutor(2) as threads:
        results = threads.map(lambda each: [each(x)[0] for _ in range(3)], programs)
        assert_same([*results], [[x + n] * 3 for n in range(2)], exact=True)
    assert (device.captures, device.replays) == (2, 4)


def test_no_graph_is_destroyed_during_a_capture(device):
    x, is_collecting = randn(3), []
    doomed, fn = [program(lambda x: (x + 1,), x)], program(lambda x: (x + 2,), x)
    with torch.cuda.stream(torch.cuda.Stream()):  # each stream has its own pool
        doomed[0](x), doomed[0](x)

    def drop():
        is_collecting.append(gc.isenabled())
        doomed.clear()
        gc.collect()

    device.on_captured_launch = drop
    fn(x), fn(x)
    assert is_collecting == [False] and gc.isenabled() and len(device.allocators) == 2
    assert len(pool._unused) >= 1 and not device.destroyed_in_capture
    assert torch.equal(fn(x)[0], x + 2) and not pool._unused


@pytest.mark.parametrize("owner", [torch.backends.cudnn.conv, torch.backends.cuda.matmul])
def test_a_graph_does_not_outlive_the_tf32_setting(owner, device, request):
    request.addfinalizer(partial(setattr, owner, "fp32_precision", owner.fp32_precision))
    x = randn(3)
    fn = program(lambda x: (x + 1,), x)
    for precision in ["tf32", "ieee"] * 3:
        owner.fp32_precision = precision
        fn(x)
    assert (device.launches, device.captures) == (2, 2)


def test_a_call_that_fails_the_guards_is_not_captured_with_them(device):
    x = randn(8, 2)
    fn = program(lambda x: (x.sum(1),), x, dynamic=True)
    with torch.compiler.set_stance("eager_on_recompile"):
        for _ in range(3):
            assert_same(fn(x := randn(8, 3)), (x.sum(1),))
    assert not device.captures
    for _ in range(3):
        assert_same(fn(x), (x.sum(1),))
    assert (device.launches, device.captures) == (1, 1)


def test_attentions_seeds_are_where_its_backward_pass_looks_for_them(device):
    def backward(x, seed, offset):
        op = aten._scaled_dot_product_efficient_attention_backward
        return op(x, x, x, x, None, x, x, seed, offset, 0.1, [True, True, True, False])

    examples = [torch.empty(shape, device="meta") for shape in [(1, 1, 8, 8), (), ()]]
    assert seed_inputs(make_fx(backward)(*examples)) == (1, 2)

    class Seed(nn.Parameter):
        to = lambda self, device, non_blocking: Seed.on_device
        cpu = lambda self: Seed.on_host
        is_cuda = property(lambda self: self is Seed.on_device)

    Seed.on_device, Seed.on_host, seen = Seed(), Seed(), []

    def run(args):
        seen.append((args[1].is_cuda, device.is_capturing()))
        return [args[0] + 1]

    x = randn(3)
    capture = mock.Mock(device=x.device, frozen=(), in_place=(), first_saved=None)
    fn = replayer.Replayer(with_seeds_on_host(run, [1]), capture, [1])
    fn([x, Seed.on_device]), fn([x, Seed.on_host])
    assert seen == [(False, False), (True, True)]


@pytest.mark.parametrize("mode", ["default", "max-autotune", "max-autotune-no-cudagraphs"])
def test_modes_ask_for_graphs(mode, monkeypatch):
    captures = []
    monkeypatch.setattr(executable, "_has_graphs", lambda _: True)
    monkeypatch.setattr(replayer, "Replayer", lambda run, how, _: captures.append(how) or run)
    x, y = torch.empty(2, 9, device="meta")
    compile_strict(lambda x, y: x.sin() + y.add_(1), target="cuda:90", mode=mode)(x, y.clone())
    assert [each.in_place for each in captures] == [(1,)] * (mode == "max-autotune")


@pytest.mark.parametrize(
    ("fn", "verdict"),
    [
        (torch.sin, "captured at the second call"),
        (lambda x: x.nonzero() + 1, "nonzero.default waits for a value from the device"),
        (lambda x: x.index_put((x[0] > 0,), x[:2].sin()), "index_put.default waits for a value"),
        (lambda x: torch.linalg.matrix_exp(x) + 1, "linalg_matrix_exp.default may wait"),
        (lambda x: torch.linalg.pinv(x) + 1, "may wait for a value"),
    ],
)
def test_explain_says_why_a_graph_is_not_captured(fn, verdict):
    x = randn(3, 3).abs().mul_(torch.tensor([1, 1, -1]))
    explained = dynabackend.explain(fn, "cuda:90", mode="reduce-overhead", fullgraph=True)
    assert verdict in " ".join(str(explained(x)).split())
