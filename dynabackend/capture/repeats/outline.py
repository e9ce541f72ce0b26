"""Puts one opaque op in place of each stretch of sampled calls, and ATen nodes in place of that."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from dynabackend.autodiff.joint import is_size
from dynabackend.capture.nodes import value_of
from dynabackend.capture.repeats.calls import Calls, is_element, may_train, shares_memory, type_of
from dynabackend.capture.repeats.samples import Mismatch, Sample, trace_samples
from dynabackend.graph.traced import empty_at
from dynabackend.importing.signature import expression
from dynabackend.torch_api import repeats
from dynabackend.torch_api.wrappers import from_tracing

# What tracing takes, in units of one ordinary call: for a second run, a sample and an opaque op.
RUN_COST, SAMPLE_COST, STRETCH_COST = 10, 1.7, 3

# What says where a node came from, for reports.
_ORIGIN = ("stack_trace", "nn_module_stack", "source_fn_stack")


@dataclass(frozen=True)
class _Stretch:
    nodes: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]  # each has memory of its own


_numbers = itertools.count()
_traced = weakref.WeakValueDictionary[int, _Stretch]()  # those of the outlines that are alive

torch.library.define("dynabackend::stretch", "(int number, Tensor[] tensors) -> Tensor[]")
_STRETCH = torch.ops.dynabackend.stretch.default


@torch.library.register_fake("dynabackend::stretch")
def _fake_results(number: int, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [empty_at(x.shape, x.stride(), 0, x) for x in map(value_of, _traced[number].outputs)]


def outline_of(module: fx.GraphModule) -> Outline | None:
    """Return the outline of Dynamo's graph, or None if tracing it whole is estimated quicker."""
    is_dynamos = all(value_of(x) is not None for x in module.graph.find_nodes(op="placeholder"))
    has_state = [*module.parameters(), *module.buffers()]  # AOTAutograd would make inputs of them
    if has_state or not (is_dynamos and from_tracing("fake_mode")) or may_train(module):
        return None
    calls = Calls(module)
    keys = {call.key for call in calls.found.values()}
    runs = _runs(module.graph, calls, calls.found)
    if len(calls.found) <= RUN_COST + SAMPLE_COST * len(keys) + STRETCH_COST * len(runs):
        return None
    return Outline(module, calls, trace_samples(calls.found))


def _runs(graph: fx.Graph, calls: Calls, sampled: Container[fx.Node]) -> list[list[fx.Node]]:
    """Return the longest runs of `sampled` calls, with the sizes and elements among them."""
    runs: list[dict[fx.Node, None]] = [{}]
    for node in graph.nodes:
        is_part = is_element(node) and node.args[0] in runs[-1]
        if is_part or node in sampled or node in calls.sizes:
            runs[-1][node] = None
        elif runs[-1] and node.op != "placeholder":
            runs.append({})
    return [list(run) for run in runs if not calls.sizes.issuperset(run)]


class Outline:
    """`module` is traced in place of the graph."""

    def __init__(
        self, module: fx.GraphModule, calls: Calls, samples: Mapping[Hashable, Sample]
    ) -> None:
        self._calls = calls
        self._samples: dict[fx.Node, Sample] = {}
        for node, call in calls.found.items():
            sample = samples.get(call.key)
            owners = [sample, self._samples.get(call.operands[0])] if call.consumes else []
            is_faithful = sample and (sample.is_view or not shares_memory(node, call))
            if sample and is_faithful and all(each and not each.is_view for each in owners):
                self._samples[node] = sample
        self._stretches: dict[int, _Stretch] = {}
        runs = _runs(module.graph, calls, self._samples)
        by_end, inside = {run[-1]: run for run in runs}, {node for run in runs for node in run}
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in module.graph.nodes:
            if node in by_end:
                self._add_stretch(graph, by_end[node], copies)
            elif node not in inside:
                copies[node] = repeats.copy_node(graph, node, copies)
        self.module = repeats.with_graph(module, graph)

    def _add_stretch(
        self, graph: fx.Graph, nodes: list[fx.Node], copies: dict[fx.Node, fx.Node]
    ) -> None:
        """Add the opaque op, and after it the views and sizes that later nodes use."""
        inside, repeated, outputs = set(nodes), set[fx.Node](), []
        for node in reversed(nodes):
            if all(user in inside and user not in repeated for user in node.users):
                continue
            is_part = is_element(node) and node not in self._calls.sizes
            maker: Any = node.args[0] if is_part else node
            if maker not in self._samples or self._samples[maker].is_view:
                repeated.add(node)
            elif isinstance(value_of(node), torch.Tensor):
                outputs.append(node)
            else:
                raise Mismatch(f"the results of {node.name} are used as a whole")
        makers = [(x.args[0], x.args[1]) if is_element(x) else x for x in outputs]
        if len(set(makers)) < len(makers):
            raise Mismatch("one result has two names")
        operands = (x for n in nodes if n in self._samples for x in self._calls.found[n].operands)
        inputs = [operand for operand in dict.fromkeys(operands) if operand not in inside]
        if not inputs:  # AOTAutograd would not follow updates to the results of such an op
            repeated = inside
        elif outputs:
            number = next(_numbers)
            _traced[number] = self._stretches[number] = _Stretch(nodes, inputs, outputs)
            call = graph.call_function(_STRETCH, (number, [copies[x] for x in inputs]))
            for position, node in enumerate(outputs):
                copies[node] = graph.call_function(operator.getitem, (call, position))
        for node in filter(repeated.__contains__, nodes):
            copies[node] = repeats.copy_node(graph, node, copies)

    def fill_in(self, traced: fx.GraphModule) -> None:
        """Turn the ATen graph of the outline into that of the whole graph."""
        graph, sizes = traced.graph, _Sizes(traced.graph)
        for call in graph.find_nodes(op="call_function", target=_STRETCH):
            number, operands = call.args
            stretch = self._stretches[number]
            values: dict[fx.Node, Any] = dict(zip(stretch.inputs, operands, strict=True))
            with graph.inserting_before(call):
                for node in stretch.nodes:
                    if node in self._samples:
                        values[node] = self._copy_sample(graph, node, values, sizes)
                    elif node not in self._calls.sizes:
                        values[node] = values[node.args[0]][node.args[1]]  # type: ignore[index]
            for element in list(call.users):
                element.replace_all_uses_with(values[stretch.outputs[element.args[1]]])
                graph.erase_node(element)
            graph.erase_node(call)
        graph.eliminate_dead_code()
        traced.recompile()

    def _copy_sample(
        self, graph: fx.Graph, call: fx.Node, values: dict[fx.Node, Any], sizes: _Sizes
    ) -> Any:
        sample, operands = self._samples[call], self._calls.found[call].operands
        copies = {own: values[x] for own, x in zip(sample.inputs, operands, strict=True)}
        for own, operand in copies.items():
            if sizes.type_of(own) != sizes.type_of(operand):
                raise Mismatch(f"an operand of {call.name} has another layout than Dynamo saw")
        origin = {key: call.meta[key] for key in _ORIGIN if key in call.meta}
        for node in sample.nodes:
            args = fx.map_arg((node.args, node.kwargs), lambda x: copies.get(x) or sizes.node(x))
            copies[node] = graph.call_function(node.target, *args)  # type: ignore[arg-type]
            copies[node].meta = {k: x for k, x in node.meta.items() if k != "custom"} | origin
        results = [node and copies[node] for node in sample.outputs]
        return results[0] if isinstance(value_of(call), torch.Tensor) else results


class _Sizes:
    """Computes sizes from the integer inputs of a graph, each where it is first needed."""

    def __init__(self, graph: fx.Graph) -> None:
        tracer = fx.proxy.GraphAppendingTracer(graph)
        inputs = filter(is_size, graph.find_nodes(op="placeholder"))
        self._proxies: Any = {expression(x.meta["val"]): fx.Proxy(x, tracer) for x in inputs}
        self._types: dict[int, tuple[Any, Hashable]] = {}

    def type_of(self, node: fx.Node) -> Hashable:
        value = node.meta["val"]  # the copies of a sample share theirs
        if id(value) not in self._types:
            self._types[id(value)] = value, type_of(value)
        return self._types[id(value)][1]

    def node(self, like: fx.Node) -> Any:
        if type(size := expression(like.meta["val"])) is int:
            return size
        if size not in self._proxies:
            self._proxies[size] = repeats.sympy_interp(repeats.Arithmetic, self._proxies, size)
        self._proxies[size].node.meta.setdefault("val", like.meta["val"])
        return self._proxies[size].node
