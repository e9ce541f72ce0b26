"""`explain` finds every graph break, whatever Dynamo did before, and changes nothing for others."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

from dynabackend import explain

BRANCH, BREAK = "if x.sum() > 0:", "torch._dynamo.graph_break()"


def in_loop(x):
    for _ in range(3):
        x = x.sin()
        if x.sum() > 0:
            x = x + 1
    return x


def straight(x):
    x = x.cos()
    torch._dynamo.graph_break()
    return x * 2


def nested(x):
    return in_loop(x + 1) * 2


def called_from_loop(x):
    for _ in range(2):
        x = in_loop(straight(x))
    return x


def in_try(x):
    try:
        x = x.cos()
        torch._dynamo.graph_break()
    finally:
        x = x + 1
    return x


def after_another(x):
    x = straight(x)
    for _ in range(2):
        if x.sum() > 0:
            x = x + 1
    return x


def in_closure(x):
    def inner(x):
        for _ in range(2):
            if x.sum() > 0:
                x = x.abs()
        return x

    return inner(x.exp()) + 1


class Looping(nn.Module):
    def forward(self, x):
        for _ in range(2):
            if x.sum() > 0:
                x = x + 1
        return x


PROGRAMS = {
    "in a loop": (in_loop, [BRANCH], "in_loop"),
    "straight": (straight, [BREAK], None),
    "nested": (nested, [BRANCH], "in_loop"),
    "called from a loop": (called_from_loop, [BREAK, BRANCH], "called_from_loop"),
    "in a try block": (in_try, [BREAK], "in_try"),
    "after another": (after_another, [BREAK, BRANCH], "after_another from line"),
    "in a closure": (in_closure, [BRANCH], "inner"),
    "in a module": (nn.Sequential(nn.Tanh(), Looping()), [BRANCH], "Looping.forward"),
}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_report_does_not_depend_on_what_came_before(name):
    (program, lines, uncompiled), x = PROGRAMS[name], torch.rand(8)
    reports = [explain(program)(x), explain(program)(x)]
    counter = CompileCounter()
    compiled = torch.compile(program, backend=counter)
    compiled(x)
    count = counter.frame_count
    reports += [explain(program)(x), explain(compiled)(x)]

    first = reports[0]
    assert [item.line.text for item in first.graph_breaks] == lines
    assert (f"runs uncompiled: {uncompiled or ''}" in str(first)) == bool(uncompiled)
    assert len(first.graphs) == count
    for report in reports:
        assert report.graph_breaks == first.graph_breaks
        assert [k.ops for k in report.kernels] == [k.ops for k in first.kernels]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(x), program(x))


@pytest.mark.parametrize("is_compiled_first", [False, True])
def test_a_function_that_explain_saw_skipped_is_still_compiled(is_compiled_first):
    def program(x, stops):
        for _ in range(2):
            x = x + 1
            if stops:
                torch._dynamo.graph_break()
        return x

    runs, x = [], torch.rand(3)
    compiled = torch.compile(program, backend=lambda gm, _: lambda *a: runs.append(1) or gm(*a))
    if is_compiled_first:
        compiled(x, False)
    assert explain(program)(x, True).graph_breaks
    compiled(x, False)
    assert len(runs) == 1 + is_compiled_first


def test_a_called_function_that_is_itself_compiled():
    inner, x = torch.compile(straight, backend="dynabackend"), torch.rand(8)
    inner(x)
    report = explain(lambda x: inner(x + 1).exp())(x)
    assert [item.line.text for item in report.graph_breaks] == [BREAK]
    assert [k.ops for k in report.kernels] == [["add"], ["cos"], ["mul"], ["exp"]]
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(inner(x), straight(x))


def test_reaching_the_recompile_limit_is_reported():
    def step(x, name):
        return x + len(name)

    def program(x):
        for name in ("a", "bb", "ccc"):
            torch._dynamo.graph_break()
            x = step(x, name)
        return x

    with torch._dynamo.config.patch(recompile_limit=2):
        report = explain(program)(torch.rand(3))
    assert len(report.kernels) == 2
    assert [item.uncompiled for item in report.graph_breaks] == [("program",), ("step",)]


def test_an_error_leaves_functions_as_they_were():
    code = in_loop.__code__
    torch.compile(in_loop, backend="eager")(torch.rand(3))
    with pytest.raises(torch._dynamo.exc.TorchDynamoException):
        explain(in_loop, fullgraph=True)(torch.rand(3))
    assert in_loop.__code__ is code
