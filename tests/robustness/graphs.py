"""Very long and very wide graphs. `python -m tests.robustness.graphs` times their compilation."""

import time

import torch
from torch import fx

from dynabackend.options import Options
from dynabackend.pipeline import Pipeline

aten = torch.ops.aten


def chain(length):
    """Each op has a constant of its own, so that no two kernels are the same."""
    graph = fx.Graph()
    value = first = graph.placeholder("x")
    for step in range(length // 4):
        value = graph.call_function(aten.mul.Tensor, (value, 1 - 1 / (step + 2)))
        value = graph.call_function(aten.add.Tensor, (value, first))
        value = graph.call_function(aten.t.default, (value,))
        value = graph.call_function(aten.neg.default, (value,))
    graph.output((value,))
    return fx.GraphModule({}, graph), [torch.randn(19, 19)]


def chain_of_views(length):
    graph = fx.Graph()
    value = graph.placeholder("x")
    for _ in range(length // 2):
        value = graph.call_function(aten.roll.default, (value, [1], [0]))
        value = graph.call_function(aten.t.default, (value,))
    graph.output((value,))
    return fx.GraphModule({}, graph), [torch.randn(19, 19)]


def sum_of_inputs(count):
    graph = fx.Graph()
    total, *others = [graph.placeholder(f"x{number}") for number in range(count)]
    for other in others:
        total = graph.call_function(aten.add.Tensor, (total, other))
    graph.output((total,))
    return fx.GraphModule({}, graph), [*torch.randn(count, 37)]


def stack_of_inputs(count):
    graph = fx.Graph()
    inputs = [graph.placeholder(f"x{number}") for number in range(count)]
    negated = [graph.call_function(aten.neg.default, (x,)) for x in inputs]
    graph.output((graph.call_function(aten.cat.default, (negated,)),))
    return fx.GraphModule({}, graph), [*torch.randn(count, 37)]


def many_results(count):
    graph = fx.Graph()
    x = graph.placeholder("x")
    graph.output([graph.call_function(aten.add.Tensor, (x, number)) for number in range(count)])
    return fx.GraphModule({}, graph), [torch.randn(37)]


FULL_SIZES = {
    chain: 20_000,
    chain_of_views: 2_000,
    sum_of_inputs: 1_000,
    stack_of_inputs: 1_000,
    many_results: 1_000,
}


def compile_and_check(module, inputs):
    """Returns the compilation, and the processor time that it took."""
    compilations, start = [], time.process_time()
    run = Pipeline(Options(strict=True), compilations.append).compile_aten_graph(module, inputs)
    seconds = time.process_time() - start
    torch.testing.assert_close(run([*inputs]), module(*inputs), rtol=0, atol=0)
    assert compilations[0].plan.launches and not compilations[0].plan.graph.calls
    return compilations[0], seconds


if __name__ == "__main__":
    compile_and_check(*chain(4))
    for build, full_size in FULL_SIZES.items():
        for size in (full_size // 10, full_size):
            compilation, seconds = compile_and_check(*build(size))
            kernels = len(compilation.plan.launches)
            print(f"{build.__name__:16}{size:7}{seconds:7.2f} s{kernels:5} kernels", flush=True)
