"""Rewrites the complex ops of an ATen graph as real ones, so that no later stage sees them.

A complex value becomes a pair of real nodes. One that is in memory, as an input or an FFT's result
is, is read through `view_as_real`. One that must be in memory is stacked, and viewed as complex.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from dynabackend.errors import Unsupported
from dynabackend.graph.traced import is_view, likely, tensors_of
from dynabackend.importing.exposure import ADDRESS_STORAGE, packet, with_first_operands
from dynabackend.ops.complex.parts import RULES, Complex, Rewrite
from dynabackend.ops.registry import aten
from dynabackend.torch_api.core import FakeTensor, enable_python_dispatcher
from dynabackend.torch_api.ops import is_mutating

_SPLIT_DTYPES = (torch.complex64, torch.complex128)
# These describe a node's own result. The rest of its metadata passes to the nodes that replace it.
_OWN_METADATA = ("val", "tensor_meta", "eager_input_vals", "desc", "unbacked_bindings")


def split_complex(module: fx.GraphModule) -> None:
    """Rewrite the graph in place. An op that has no rule stays as it is."""
    values = (x for node in module.graph.nodes for x in tensors_of(node))
    sample = next((x for x in values if x.dtype in _SPLIT_DTYPES), None)
    if isinstance(sample, FakeTensor):
        with sample.fake_mode, enable_python_dispatcher(), torch.no_grad():
            _Splitter(module.graph).run()
        module.recompile()


def is_complex_view(node: fx.Node) -> bool:
    """Return whether a node only views complex memory, or views real memory as complex."""
    has_complex = any(x.is_complex() for x in _tensors_around(node))
    return has_complex and is_view(node) and not is_mutating(node.target)


def _tensors_around(node: fx.Node) -> list[torch.Tensor]:
    return [x for each in (node, *node.all_input_nodes) for x in tensors_of(each)]


def _can_be_split(x: torch.Tensor) -> bool:
    has_target = x.device.type in ("cpu", "cuda", "meta")
    is_supported = x.dtype in _SPLIT_DTYPES or not x.is_complex()
    return has_target and is_supported and x.layout == torch.strided and not x.is_nested


def _memory_order(x: torch.Tensor) -> list[int]:
    strides = list(map(likely, x.stride()))
    return sorted(range(x.ndim), key=strides.__getitem__, reverse=True)


def _is_dense(x: torch.Tensor) -> bool:
    step = 1
    for dim in reversed(_memory_order(x)):
        if likely(x.shape[dim]) > 1 and likely(x.stride(dim)) != step:
            return False
        step *= max(likely(x.shape[dim]), 1)
    return likely(x.storage_offset()) == 0


class _Splitter:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.nodes = list(graph.nodes)
        self.split: dict[fx.Node, Any] = {}  # the parts of each node that a rule has replaced
        self.real_views: dict[fx.Node, fx.Node] = {}  # of the complex nodes that stay
        self.stacks: dict[fx.Node, Complex] = {}  # the nodes that stand for a `view_as_real`
        self.added: dict[fx.Node, fx.Node] = {}  # each with the node that it was added for
        self.exposed = self._exposed()
        inputs = (x for node in graph.find_nodes(op="placeholder") for x in tensors_of(node))
        self.largest_input = max((likely(x.numel()) for x in inputs), default=0)

    def _exposed(self) -> set[fx.Node]:
        """Return the nodes whose memory matters beside their values, so that views stay views."""
        writes_or_addresses = lambda op: is_mutating(op) or packet(op) in ADDRESS_STORAGE
        firsts = (x.all_input_nodes[:1] for x in self.nodes if writes_or_addresses(x.target))
        outputs = self.graph.output_node().all_input_nodes
        return with_first_operands(itertools.chain(outputs, *firsts), is_view)

    def run(self) -> None:
        for node in self.nodes:
            with self.graph.inserting_before(node):
                self._visit(node)
        # Whatever still uses a node that was split needs it in memory. A view needs its base there.
        for node in reversed(self.split):
            if node.users and not is_view(node):
                with self.graph.inserting_before(node):
                    self._replace(node, self._joined(node))
            elif not node.users:
                self.graph.erase_node(node)
        for node in reversed(self.graph.nodes):
            if node in self.added and not node.users:
                self.graph.erase_node(node)

    def _visit(self, node: fx.Node) -> None:
        source: Any = node.args[0] if node.args else None
        if node.target is operator.getitem and source in self.split:
            self.split[node] = self.split[source][node.args[1]]
        elif node.target is aten.select.int and source in self.stacks:
            _, dim, part = node.args
            if dim in (-1, node.meta["val"].ndim) and isinstance(part, int):
                self._replace(node, self._laid_out(node, self.stacks[source].parts[part]))
        elif self._has_rule(node):
            if node.target is aten.view_as_real.default and source not in self.split:
                self._replace(node, self._real_view(source))
                return
            with contextlib.suppress(Unsupported, GuardOnDataDependentSymNode):
                self._apply_rule(node)

    def _has_rule(self, node: fx.Node) -> bool:
        if node.op != "call_function" or node.target not in RULES:
            return False
        tensors, results = _tensors_around(node), tensors_of(node)
        is_concerned = node.target is aten._neg_view.default or any(x.is_complex() for x in tensors)
        if not (is_concerned and results and all(map(_can_be_split, tensors))):
            return False
        if not is_view(node):
            return all(map(_is_dense, results)) and not node.meta.get("unbacked_bindings")
        # A real view is replaced by a dense copy, which could not pass for an expanded tensor.
        is_expanded = 0 in map(likely, results[0].stride())
        return results[0].is_complex() or not (node in self.exposed or is_expanded)

    def _apply_rule(self, node: fx.Node) -> None:
        call = functools.partial(self._call, node)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._operand)
        examples = fx.map_arg(node.args, lambda x: x.meta.get("val"))
        rewrite = Rewrite(call, examples, node.meta["val"], self.largest_input)
        result = RULES[node.target](rewrite, *args, **kwargs)
        if isinstance(result, fx.Node):
            result = self._laid_out(node, result)
            if node.target is aten.view_as_real.default:
                self.stacks[result] = self.split[node.all_input_nodes[0]]
            self._replace(node, result)
        elif is_view(node):
            self.split[node] = result
        else:
            # The partitioner must not take a copy for its source, which may be overwritten.
            parts = (
                x if self.added.get(x) is node and not is_view(x) else call(aten.clone.default, x)
                for x in result.parts
            )
            self.split[node] = Complex.of(parts, result.axis)

    def _operand(self, node: fx.Node) -> Any:
        if node in self.split:
            return self.split[node]
        value = node.meta.get("val")
        if not (isinstance(value, torch.Tensor) and value.is_complex()):
            return node
        view = self._real_view(node)
        with self.graph.inserting_before(view.next):
            real, imag = (self._call(node, aten.select.int, view, -1, part) for part in range(2))
            imag = self._call(node, aten.neg.default, imag) if value.is_conj() else imag
        return Complex(real, imag)

    def _real_view(self, node: fx.Node) -> fx.Node:
        """View a complex tensor's memory as real, right where the tensor comes into being."""
        if node not in self.real_views:
            place = node.next
            while place.op == "placeholder":
                place = place.next
            with self.graph.inserting_before(place):
                view, value = node, node.meta["val"]
                view = self._call(node, aten._conj.default, view) if value.is_conj() else view
                view = self._call(node, aten.resolve_neg.default, view) if value.is_neg() else view
                # A gradient may have the conjugate bit although tracing saw none.
                view = self._call(node, aten.resolve_conj.default, view)
                self.real_views[node] = self._call(node, aten.view_as_real.default, view)
        return self.real_views[node]

    def _joined(self, node: fx.Node) -> fx.Node:
        call = functools.partial(self._call, node)
        pairs = call(aten.stack.default, list(self.split[node].parts), -1)
        value = node.meta["val"]
        pairs = self._copy(node, pairs, [*_memory_order(value), value.ndim])
        # Autograd must not know the result as a view, or it would refuse to have it modified.
        return call(aten.detach.default, call(aten.view_as_complex.default, pairs))

    def _laid_out(self, node: fx.Node, result: fx.Node) -> fx.Node:
        return self._copy(node, result, _memory_order(node.meta["val"]))

    def _copy(self, node: fx.Node, source: fx.Node, order: list[int]) -> fx.Node:
        """Copy `source` into a dense tensor whose dims lie in `order`. Fusion makes this free."""
        value, call = source.meta["val"], functools.partial(self._call, node)
        sizes = [
            size if isinstance(size, int) else call(aten.sym_size.int, source, dim)
            for dim, size in enumerate(value.shape)
        ]
        options = {"dtype": value.dtype, "device": value.device}
        empty = call(aten.empty_permuted.default, sizes, order, **options)
        return call(aten.copy.default, empty, source)

    def _replace(self, node: fx.Node, new: fx.Node) -> None:
        node.replace_all_uses_with(new)
        self.graph.erase_node(node)

    def _call(self, origin: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        values, options = fx.map_arg((args, kwargs), lambda operand: operand.meta["val"])
        value = op(*values, **options)
        node = self.graph.call_function(op, args, kwargs)
        if origin.op == "call_function":
            node.meta = {k: x for k, x in origin.meta.items() if k not in _OWN_METADATA}
        node.meta["val"], self.added[node] = value, origin
        return node
