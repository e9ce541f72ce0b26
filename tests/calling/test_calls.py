"""The way from Dynamo to a compiled graph: the direct call, and overlapping arguments."""

import gc
import sys
import weakref

import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import dynabackend
from tests.support import assert_same, check, compile_strict


def passes_through_wrappers(compiled, *args):
    names = set()
    sys.setprofile(lambda frame, event, arg: names.add(frame.f_code.co_name))
    try:
        compiled(*args)
    finally:
        sys.setprofile(None)
    assert "run" in names
    return "runtime_wrapper" in names


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", [lambda x, y: (x * y).tanh(), lambda x, y: (x.mul_(y) + 1,)])
def test_plain_inference_is_called_directly(fn, dynamic):
    x, y = torch.randn(20), torch.randn(20)
    assert not passes_through_wrappers(check(fn, x, y, dynamic=dynamic), x, y)


def test_an_output_that_is_a_view_of_an_input_stays_one():
    x = torch.randn(4, 5)
    compiled = check(lambda x: (x.t(), x + 1), x)
    assert passes_through_wrappers(compiled, x)
    assert compiled(x)[0]._base is x


def test_a_mutation_is_seen_by_autograd():
    x, w = torch.randn(5), torch.randn(5, requires_grad=True)
    loss = (x * w).sum()
    compile_strict(lambda x: x.add_(1).sum())(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_library_calls_under_no_grad_record_no_history():
    def fn(x):
        with torch.no_grad():
            return torch.linalg.matrix_exp(x), x + 1

    outputs = compile_strict(fn)(torch.randn(3, 3, requires_grad=True))
    assert not any(output.requires_grad for output in outputs)


def test_a_change_of_grad_mode_outlasts_the_call():
    def fn(x):
        torch.set_grad_enabled(False)
        return x + 1

    with torch.enable_grad():
        compile_strict(fn)(torch.randn(3))
        assert not torch.is_grad_enabled()


def test_later_graphs_learn_which_dims_vary():
    first, second = check(lambda x: x + 1, torch.randn(9), dynamic=True), []
    result = first(torch.randn(9))
    torch.compile(lambda x: x * 2, backend=lambda m, inputs: second.extend(inputs) or m)(result)
    assert any(isinstance(value, torch.SymInt) for value in second)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_the_first_arguments_are_not_kept(requires_grad):
    compiled = compile_strict(lambda x, y: x.sin() + y.add_(1))
    x, y = torch.randn(5, requires_grad=requires_grad), torch.randn(5)
    compiled(x, y)
    alive = [weakref.ref(x), weakref.ref(y)]
    del x, y
    gc.collect()
    assert [each() for each in alive] == [None, None]


def update(a, b):
    a.mul_(2)
    return a + b


ARRANGEMENTS = {
    "apart": lambda x: (x[:10], x[10:20]),
    "shifted": lambda x: (x[:10], x[3:13]),
    "shifted further": lambda x: (x[:10], x[5:15]),
    "moved": lambda x: (x[4:14], x[7:17]),
    "same memory": lambda x: (x[:10], x[:10]),
    "separate storages": lambda x: (x[:10], torch.from_numpy(np.asarray(x)[3:13])),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("first", ["apart", "shifted", "separate storages"])
def test_overlapping_arguments_give_eager_results(first, dynamic):
    compiled = compile_strict(update, dynamic=dynamic)
    with torch._dynamo.config.patch(recompile_limit=16):
        for name in [first, *ARRANGEMENTS]:
            ours, theirs = torch.arange(20.0), torch.arange(20.0)
            arrange = ARRANGEMENTS[name]
            assert_same(compiled(*arrange(ours)), update(*arrange(theirs)), exact=True)
            assert_same(ours, theirs, exact=True)
    assert compiled.launches


def test_longer_arguments_at_the_same_addresses_are_checked_again():
    compiled = compile_strict(update, dynamic=True)
    ours, theirs = torch.arange(40.0), torch.arange(40.0)
    for n in (10, 20):
        assert_same(compiled(ours[:n], ours[12 : 12 + n]), update(theirs[:n], theirs[12 : 12 + n]))


def test_overlapping_arguments_give_eager_gradients():
    def fn(a, b, w):
        return (update(a, b) * w).sum()

    compiled, w = compile_strict(fn), torch.randn(10, requires_grad=True)
    for name in ("apart", "shifted"):
        losses = [f(*ARRANGEMENTS[name](torch.arange(20.0)), w) for f in (compiled, fn)]
        assert_same(*(torch.autograd.grad(loss, w) for loss in losses))


def functions_called(compiled, *args):
    names, ours = [], ("<dynabackend", *dynabackend.__path__)
    sys.setprofile(lambda frame, event, arg: event == "call" and names.append(frame.f_code))
    try:
        compiled(*args)
    finally:
        sys.setprofile(None)
    return [code.co_name for code in names if code.co_filename.startswith(ours)]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", [lambda a, b: a * b, update])
def test_a_call_runs_only_two_python_functions_of_ours(fn, dynamic):
    compiled = check(fn, torch.randn(30, 20).t(), torch.randn(20, 30), dynamic=dynamic)
    assert functions_called(compiled, torch.randn(30, 20).t(), torch.randn(20, 30)) == [
        "call",
        "run",
    ]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("starts", [(0, 18), (18, 0), (0, 19), (19, 0), (2, 0)])
def test_an_overlap_of_one_element_of_strided_arguments_is_seen(starts, dynamic):
    def arrange(x, first, second):
        return [torch.from_numpy(np.asarray(x)[n : n + 20])[::2] for n in (first, second)]

    compiled = compile_strict(update, dynamic=dynamic)
    compiled(*arrange(torch.arange(40.0), 0, 20))
    ours, theirs = torch.arange(40.0), torch.arange(40.0)
    assert_same(compiled(*arrange(ours, *starts)), update(*arrange(theirs, *starts)), exact=True)
    assert_same(ours, theirs, exact=True)
    assert compiled.launches and compiled.dynamo_graphs == 1


def test_subclasses_that_wrap_the_same_memory():
    def fn(a, b):
        a.add_(1)
        return b * 2

    compiled, found = compile_strict(fn), []
    compiled(*(TwoTensor(torch.ones(4), torch.ones(4)) for _ in "ab"))
    for run in (compiled, fn):
        memory = torch.arange(8.0)
        first, second = (torch.from_numpy(memory.numpy()[n : n + 4]) for n in (0, 2))
        result = run(*(TwoTensor(x, torch.ones(4)) for x in (first, second)))
        found.append((result.a, result.b, memory))
    assert_same(*found)
    assert compiled.launches and compiled.dynamo_graphs == 1
