"""What AOTAutograd would trace to another behaviour is eager's all the same."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import associative_scan

import dynabackend
from dynabackend.errors import FallbackWarning
from tests.support import IS_OLD_TORCH, assert_same, check, compare, compile_strict, twin


def outcome(fn, *args):
    """The result or the type of the error, with the arguments' whole storages afterwards."""
    args = [twin(arg) for arg in args]
    if not args[0].requires_grad:  # it is a view of all of its storage, as a slice would be
        x = args[0]
        args[0] = (
            x.new_empty(0)
            .set_(x.untyped_storage())
            .as_strided(x.shape, x.stride(), x.storage_offset())
        )
    try:
        result = fn(*args)
    except (ArithmeticError, IndexError, RuntimeError, ValueError) as error:
        result = type(error)
    return result, [x.untyped_storage().tolist() for x in args if isinstance(x, torch.Tensor)]


def assert_same_outcome(compiled, fn, *args):
    (ours, our_memory), (theirs, their_memory) = outcome(compiled, *args), outcome(fn, *args)
    assert our_memory == their_memory
    if isinstance(theirs, type) or isinstance(ours, type):
        assert ours is theirs
    else:
        assert_same(ours, theirs, exact=True)


def shift(x):
    x[1:] = x[:-1]


def assign(x, index):
    x[index] = 5
    return x.as_strided((8,), (1,)) * 2


RAMP = torch.arange(16.0)
LEFT_TO_EAGER = {
    "gaps": (lambda x: x.add_(1).as_strided((8,), (1,)) * 2, RAMP[::2]),
    "all assigned": (lambda x: assign(x, ...), RAMP[::2]),
    "masked": (lambda x: assign(x, x > 4), RAMP[::2]),
    "window": (lambda x: x.unfold(0, 2, 2)[0].add_(1).sum() * x.as_strided((8,), (1,)), RAMP[::2]),
    "offset": (lambda x: x.add_(1).as_strided((4,), (1,), 0) * 2, RAMP[2:]),
    "beyond the end": (lambda x: x.as_strided((8,), (1,)) * x.mul_(2).sum(), RAMP[:4]),
    "write to a view": (lambda x: x[1:].as_strided((2,), (2,)).add_(1) * 2, RAMP),
    "new gaps": (lambda x: torch.empty_strided((2, 2), (4, 1)).fill_(x[1]), RAMP),
    "shifted": (lambda x: x[1:].add_(x[:-1]), RAMP),
    "assigned": (shift, RAMP),
    "transposed": (lambda x: x.add_(x.t()), RAMP.view(4, 4)),
    "expanded": (lambda x: x.expand(2, 16).add_(1), RAMP),
    "broadcast": (lambda x: torch.broadcast_tensors(x[None], x)[1].mul_(1e-9), RAMP),
    "between windows": (lambda x: x.unfold(0, 2, 5).mul_(3), RAMP),
    "after the last window": (lambda x: x.unfold(0, 5, 5)[0].copy_(x[8:13] * 2), RAMP),
    "overlapping windows": (lambda x: x.unfold(0, 3, 1)[:, 0].add_(1), RAMP),
    "overlapping strides": (lambda x: x.as_strided((3, 3), (1, 1))[0].add_(1), RAMP),
    "overlapping input": (lambda x: x[0].add_(1), RAMP.unfold(0, 4, 2)),
    "unsafe view": (lambda x: x.unsafe_split(4)[1].mul_(3), RAMP),
    "under an unsafe view": (lambda x: x.unsafe_chunk(1)[0].add(x.add_(1)), RAMP),
    "out": (lambda x: torch.amax(x, 0, out=torch.empty((), dtype=torch.float64)), RAMP),
    "normal": (lambda x: x[::2].normal_(1, 0), RAMP),
    "mkldnn": (lambda x: (x.to_mkldnn() * 2).to_dense() + 1, RAMP),
    "one sample": (
        lambda x: F.multilabel_margin_loss(x, torch.tensor([1, -1]), reduction="none"),
        RAMP[:2],
    ),
}


@pytest.mark.parametrize("name", LEFT_TO_EAGER)
def test_a_graph_that_cannot_be_traced_faithfully_runs_eagerly(name):
    if name == "mkldnn" and (IS_OLD_TORCH or not torch.backends.mkldnn.is_available()):
        pytest.skip("this torch has no oneDNN, or its Dynamo refuses it")
    fn, x = LEFT_TO_EAGER[name]
    with pytest.warns(FallbackWarning, match="runs eagerly"):
        assert_same_outcome(compile_strict(fn), fn, x)


def test_an_update_through_windows_that_tile_a_tensor_is_compiled():
    check(lambda x: x.unfold(0, 4, 4)[1:].neg_() * 2, RAMP, exact=True)


def test_an_update_through_an_expansion_that_repeats_nothing_is_compiled():
    def fn(x, y):
        x.expand(1, 16).mul_(1e-9)
        y.t().expand_as(y).sub_(1)
        return x + 1

    check(fn, RAMP, (1 / RAMP).view(4, 4), exact=True)


def as_a_graph(fn):
    """Return a graph that calls `fn`, which may do what `symbolic_trace` cannot record."""
    graph = torch.fx.Graph()
    inputs = [graph.placeholder(f"x{n}") for n in range(fn.__code__.co_argcount)]
    graph.output(graph.call_function(lambda *args: fn(*args), tuple(inputs)))
    return torch.fx.GraphModule(torch.nn.Module(), graph)


@pytest.mark.parametrize("name", LEFT_TO_EAGER)
def test_compile_graph_leaves_such_a_graph_uncompiled(name):
    fn, x = LEFT_TO_EAGER[name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)  # a call that raises gives none
        assert_same_outcome(dynabackend.compile_graph(as_a_graph(fn)), fn, x)


def test_harmless_updates_are_still_compiled():
    def fn(x, out):
        x[0] = x[1]
        x[2] += x[3]
        y = (x * 2).add_(1)
        return y.as_strided((3,), (2,)) + torch.amax(x.mul_(x), 0, out=out)[:3]

    check(fn, torch.randn(4, 4), torch.empty(4))
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        run = dynabackend.compile_graph(as_a_graph(fn))
        assert_same_outcome(run, fn, torch.randn(4, 4), torch.empty(4))


def test_explain_says_why_a_graph_runs_eagerly():
    fn, x = LEFT_TO_EAGER["gaps"]
    with pytest.warns(FallbackWarning):
        report = dynabackend.explain(fn)(twin(x))
    assert "as_strided" in report.fallbacks[0].reason and "as_strided" in str(report)


def test_a_graph_that_tracing_fails_on_runs_eagerly_unless_strict():
    @torch.compiler.allow_in_graph
    def hidden(x):
        return x[1:].as_strided((2,), (2,)).add_(1)

    fn = lambda x: hidden(x) * 2
    with pytest.raises(RuntimeError, match="tracing failed"):
        compile_strict(fn)(RAMP.clone())
    with pytest.warns(FallbackWarning, match="tracing failed"):
        assert_same_outcome(compile_strict(fn, strict=False), fn, RAMP)


ARITHMETIC = {
    "floor division": (lambda a: a // 0.1, 1.0),
    "remainder": (lambda a: a % 0.1, -1.0),
    "division by zero": (lambda a: 1 / a, 0.0),
    "root": (math.sqrt, -1.0),
    "overflow": (lambda a: 10.0**a, 400.0),
    "cancellation": (lambda a: (a - 1e9) * 0.1, 1e9 + 0.5),
    "large integer": (lambda a: (a + 1 - 2**60) * 0.5, 2**60),
    "beyond int64": (lambda a: a * a, 2**40),
    "within uint64": (lambda a: a, 2**63),
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_numbers_that_change_follow_python(name):
    arithmetic, hard = ARITHMETIC[name]

    def fn(x, count, a):
        count.add_(1)
        return x * arithmetic(a)

    compiled = compile_strict(fn, dynamic=True)
    for a in (type(hard)(2), type(hard)(3), hard):
        assert_same_outcome(compiled, fn, RAMP.double(), torch.zeros(()), a)
    assert compiled.launches and compiled.dynamo_graphs == 1


def test_gradients_use_pythons_arithmetic():
    fn = lambda x, a: (x * (a // 0.1)).sin() * (x > a / 2)
    compiled, x = compile_strict(fn, dynamic=True), torch.randn(8, requires_grad=True)
    for a in (0.25, 1.0):
        assert_same(*(torch.autograd.grad(f(x, a).sum(), x) for f in (compiled, fn)))
    assert compiled.launches and compiled.dynamo_graphs == 1


def overwrite(x, i):
    x.clone()[i] = 1


UNUSED = {
    "assertion": lambda x, i: torch._assert_async((i > 0).all()),
    "division": lambda x, i: i // i,
    "gather": lambda x, i: x.gather(0, i - 1).sin(),
    "shape": lambda x, i: torch.zeros_like(x[i - 17]).add_(1),
    "assignment": lambda x, i: overwrite(x, i - 17),
}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", UNUSED)
def test_an_op_whose_result_is_unused_still_raises(name, trains):
    def fn(x, i):
        UNUSED[name](x, i)
        return x + 1

    compiled, x = compile_strict(fn), RAMP.clone().requires_grad_(trains)
    assert_same_outcome(compiled, fn, x, torch.tensor([1, 2]))
    assert isinstance(outcome(fn, x, torch.tensor([1, 0]))[0], type)
    assert_same_outcome(compiled, fn, x, torch.tensor([1, 0]))
    assert compiled.launches


@pytest.mark.filterwarnings("error::dynabackend.errors.FallbackWarning")
@pytest.mark.parametrize("name", UNUSED)
def test_it_raises_without_dynamo_too(name):
    fn = lambda x, i: (UNUSED[name](x, i), x + 1)[1]
    compiled = dynabackend.compile_graph(as_a_graph(fn))
    for index in ([1, 2], [1, 0]):
        assert_same_outcome(compiled, fn, RAMP, torch.tensor(index))


def negated(op):
    def kernel(x):
        with torch._C._AutoDispatchBelowAutograd():
            return -op(x)

    return kernel


# An op, a dispatch key, a kernel, and whether tracing can follow that.
OVERRIDES = [
    ("square", "AutogradCPU", lambda x: x * x.abs(), True),
    ("square", "Autograd", lambda x: x * x.abs(), True),
    ("square", "CPU", lambda x: x * x.abs(), False),
    ("sin", "CPU", torch.tanh, False),
    ("sin", "AutogradCPU", negated(torch.sin), False),
    ("cos", "CPU", torch.tanh, False),  # only the backward pass has it
    ("sin", "CUDA", torch.tanh, True),
    ("erf", "CPU", torch.tanh, True),
]


@pytest.mark.parametrize(("op", "key", "kernel", "compiles"), OVERRIDES)
def test_a_users_kernel_for_an_aten_op_is_run(op, key, kernel, compiles):
    fn, x = lambda x: torch.square(x - 1).sin() + 1, torch.randn(8, requires_grad=True)
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl(op, kernel, key)
        compare(compiled := compile_strict(fn), fn, x)
        assert_same(dynabackend.compile_graph(as_a_graph(fn))(x), fn(x.detach()))
    assert bool(compiled.launches) is compiles


@pytest.mark.skipif(torch.__version__ < "2.14", reason="eager takes only GPU tensors there")
def test_a_scan_has_eagers_strides():
    fn = lambda x: associative_scan(torch.add, x, 1) * 2
    check(fn, torch.randn(2, 4))
