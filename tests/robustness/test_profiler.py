import json

import torch
from torch.profiler import profile

from dynabackend.runtime import program
from tests.support import assert_same, compile_strict


def kernel_events(profiler):
    return [event for event in profiler.events() if event.name.startswith("dynabackend::")]


def test_each_kernel_is_an_event_with_its_ops_and_input_shapes(tmp_path):
    compiled = compile_strict(lambda a, b: torch.outer(a, b).tanh().cummax(-1).values.exp())
    args = torch.randn(5), torch.randn(37)
    expected = compiled(*args)
    with profile(record_shapes=True) as profiler:
        assert_same(compiled(*args), expected, exact=True)
    first, second = kernel_events(profiler)
    assert {"mul", "tanh"} <= set(first.name.split("::")[1].split("_"))
    assert sorted(first.input_shapes) == [[5], [37]]
    assert (second.name, second.input_shapes) == ("dynabackend::exp", [[5, 37]])
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    trace = json.loads((tmp_path / "trace.json").read_text())
    assert {first.name, second.name} <= {event["name"] for event in trace["traceEvents"]}


def test_symbolic_sizes_none_and_gradients():
    def fn(x, weight, bias, scale):
        return torch.nn.functional.layer_norm(x, x.shape[-1:], weight, bias)[1:] * scale

    def step(rows):
        torch.manual_seed(rows)
        x = torch.randn(rows, 19, requires_grad=True)
        y = compiled(x, None, torch.randn(19), rows / 3)
        return y, torch.autograd.grad(y.square().sum(), x)

    compiled = compile_strict(fn, dynamic=True)
    with profile(record_shapes=True, profile_memory=True) as profiler:  # it compiles in here too
        profiled = [step(rows) for rows in (5, 8)]
    assert_same(profiled, [step(rows) for rows in (5, 8)], exact=True)
    events = kernel_events(profiler)
    assert len(events) == 2 * len(compiled.launches)
    assert [5, 19] in events[0].input_shapes and [8, 19] in events[len(events) // 2].input_shapes


def test_a_jagged_tensor():
    nested = torch.nested.nested_tensor([torch.randn(n, 19) for n in (3, 6)], layout=torch.jagged)
    compiled = compile_strict(lambda x: x.sin() * 2)
    compiled(nested)
    with profile(record_shapes=True) as profiler:
        result = compiled(nested)
    assert_same(result.values(), nested.values().sin() * 2)
    assert [event.input_shapes for event in kernel_events(profiler)] == [[[9, 19]]]


def test_no_event_is_made_while_the_profiler_is_off(monkeypatch):
    made = []

    def recording(name, *args, real=program.ProfilerEvent):
        made.append(name)
        return real(name, *args)

    monkeypatch.setattr(program, "ProfilerEvent", recording)
    compiled, x = compile_strict(torch.exp), torch.randn(19)
    compiled(x)
    with profile():
        compiled(x)
    compiled(x)
    assert made.count("dynabackend::exp") == 1
