"""Finds in Dynamo's graph what AOTAutograd would trace to something other than eager's behaviour.

Some of it is mended in the graph. For the rest, the graph is left to eager.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from dynabackend.calling.randomness import has_draws
from dynabackend.capture import nodes
from dynabackend.capture.nodes import name_of, plain_of, value_of, written_by
from dynabackend.capture.updates import add_notes
from dynabackend.errors import LeftToEager
from dynabackend.graph.graph import leaves
from dynabackend.graph.traced import calls_in, graphs_in, likely, span_of
from dynabackend.torch_api.core import is_dense, storage_of
from dynabackend.torch_api.floats import floor_divide
from dynabackend.torch_api.ops import is_custom_update

keep_alive = torch.ops.aten._assert_tensor_metadata.default  # tracing drops none of its operands

# They return their operand's memory, and tracing takes it for a copy.
_UNDECLARED_VIEWS = {"unsafe_split", "unsafe_chunk", "unsafe_split_with_sizes", "dequantize", "set"}
_EXPANDING = ("expand", "broadcast", "meshgrid")
_REPEATING_VIEWS = ("unfold", "as_strided", *_EXPANDING)


def screen(module: fx.GraphModule) -> None:
    """Mend the graph and its subgraphs, or raise `LeftToEager`. The caller recompiles them."""
    _replace_idle_expansions(module.graph)
    refuse_hazards(module.graph, calls_in(module))
    for graph in (each.graph for each in graphs_in(module)):
        for node in unused_checks(graph):
            with graph.inserting_after(node):
                graph.call_function(keep_alive, (nodes.result_of(node),))
        for node in graph.find_nodes(op="call_function", target=operator.floordiv):
            if isinstance(value_of(node), torch.SymFloat):
                node.target = floor_divide  # tracing takes the floor of the rounded quotient
    add_notes(module)


def refuse_hazards(graph: fx.Graph, calls: list[fx.Node]) -> None:
    """Raise `LeftToEager` for what cannot be mended. `calls` includes those of subgraphs."""
    updated = {storage_of(x) for node in calls for x in written_by(node)}
    has_strided = any("_strided" in name_of(node) for node in calls)
    memory = _Memory(graph, calls, updated) if has_strided else None
    for node in calls:
        if reason := _hazard(node) or (memory and memory.hazard(node)):
            raise LeftToEager(reason)
    for node in [*graph.find_nodes(op="placeholder"), *calls] if updated else ():
        if reason := _lost_alias(node, updated):
            raise LeftToEager(reason)


def screen_backward(module: fx.GraphModule) -> None:
    """Raise `LeftToEager` for a backward graph that would draw other numbers than the forward."""
    for node in calls_in(module):
        bodies = [x for x in node.all_input_nodes if x.op == "get_attr" and name_of(node) == "cond"]
        owner: Any = node.graph.owning_module
        if any(has_draws(calls_in(getattr(owner, str(x.target)))) for x in bodies[:2]):
            raise LeftToEager("the gradient of torch.cond would draw its random numbers again")


def _hazard(node: fx.Node) -> str | None:
    name = name_of(node)
    if name == "to_mkldnn":
        return "tracing takes the result of to_mkldnn() for a strided tensor"
    is_one_sample = name == "multilabel_margin_loss" and all(
        x.ndim < 2 for x in plain_of(node.args)
    )
    if is_one_sample and any(x.ndim for x in plain_of(node)):
        return "tracing gives the multilabel_margin_loss of one sample a dim too many"
    if node.kwargs.get("out") is not None and _casts_to_out(node):
        return f"tracing does not check the dtype that {name} gets as out="
    if name == "normal_" and not all(map(is_dense, plain_of(node))):
        return "normal_ draws other numbers for a tensor with gaps than for the copy in tracing"
    if _overlaps(node):
        return f"{name} writes to memory that overlaps, which tracing does not check"
    return None


def _storages(given: Any) -> set[Any]:
    return set(map(storage_of, plain_of(given)))


def _is_written_through(view: fx.Node) -> bool:
    """Return whether a call writes to a node's result, or to a view that is made from it."""
    return any(
        any(x is y for x in written_by(user) for y in plain_of(view))
        or (_storages(user) & _storages(view) and _is_written_through(user))
        for user in view.users
        if user.op != "output"
    )


def _lost_alias(node: fx.Node, updated: set[Any]) -> str | None:
    """Tracing updates a copy of a view, and then writes all of that copy back to the base."""
    name = "" if node.op == "placeholder" else name_of(node)
    if name in _UNDECLARED_VIEWS and updated & _storages([node, node.args]):
        return f"tracing does not know that {name} shares updated memory"
    may_repeat = not name or name.startswith(_REPEATING_VIEWS)
    views = [x for x in plain_of(node) if storage_of(x) in updated] if may_repeat else []
    if not (views and _is_written_through(node)):
        return None
    if any(map(_may_overlap_itself, views)):
        return "an update goes through a view whose elements share memory"
    if name.startswith(_EXPANDING):
        return f"tracing an update through {name} adds a difference, which rounds"
    if name == "unfold" and guard_or_false(views[0].numel() < value_of(node.args[0]).numel()):
        return "tracing an update through unfold zeroes what no window covers"
    return None


def _replace_idle_expansions(graph: fx.Graph) -> None:
    """Where an update goes through an expansion that repeats nothing, index with None instead."""
    for node in graph.nodes:
        is_expansion = name_of(node) in ("expand", "expand_as", "broadcast_to")
        if is_expansion and len(pair := plain_of([node.args[:1], node])) == 2:
            before, after = (x.numel() for x in pair)
            if _is_written_through(node) and all(map(guard_or_false, (before == after, after > 0))):
                index = (*[None] * (pair[1].ndim - pair[0].ndim), ...)
                node.op, node.target = "call_function", operator.getitem
                node.args, node.kwargs = (node.args[0], index), {}


def _may_overlap_itself(x: Tensor) -> bool:
    if is_dense(x):
        return False
    reach = 0
    for step, n in sorted(zip(x.stride(), x.shape, strict=True), key=lambda dim: likely(dim[0])):
        if guard_or_false(n > 1) and guard_or_false(step <= reach):
            return True
        reach += step * (n - 1)
    return False


class _Memory:
    """Judges the calls that can see a tensor's storage beyond its elements."""

    def __init__(self, graph: fx.Graph, calls: list[fx.Node], updated: set[Any]) -> None:
        inputs = plain_of(graph.find_nodes(op="placeholder"))
        self._inputs = set(map(storage_of, inputs))
        self._first = {storage_of(x): x for x in reversed([*inputs, *plain_of(calls)])}
        # Tracing keeps the storage around a copy or an update of a part, but around no other.
        self._replaced = {
            storage_of(x)
            for node in calls
            for x in written_by(node)
            if name_of(node) != "copy_"
            and not guard_or_false(_part(node, x).numel() < self._first[storage_of(x)].numel())
        }
        self._replaced |= updated & _storages([x for x in calls if name_of(x) == "unfold"])

    def hazard(self, node: fx.Node) -> str | None:
        name = name_of(node)
        if name.startswith("as_strided") and (viewed := plain_of(node.all_input_nodes[:1])):
            is_updated = storage_of(viewed[0]) in self._replaced or _is_written_through(node)
            if is_updated and not self._stays_inside(node, viewed[0]):
                return "as_strided addresses memory that is updated in place, which tracing copies"
        made = plain_of(node) if name.endswith("empty_strided") else []
        if any(storage_of(x) in self._replaced and not is_dense(x) for x in made):
            return "tracing loses the gaps of a new tensor that is updated in place"
        return None

    def _stays_inside(self, node: fx.Node, viewed: Tensor) -> bool:
        """Return whether `as_strided` gives the same on a dense copy of its operand."""
        is_whole = viewed is self._first[storage_of(viewed)] and is_dense(viewed)
        # Dynamo guards neither an input's offset nor the length of its storage.
        has_offset = len(node.args) > 3 or "storage_offset" in node.kwargs
        if name_of(node) != "as_strided" or not is_whole:
            return False
        if has_offset and storage_of(viewed) in self._inputs:
            return False
        return guard_or_false(_end(plain_of(node)[0]) <= _end(viewed))


def _start(x: Tensor) -> Any:
    return x.storage_offset() * x.itemsize


def _end(x: Tensor) -> Any:
    return _start(x) + span_of(x.shape, x.stride()) * x.itemsize


def _casts_to_out(node: fx.Node) -> bool:
    """Return whether an op gets another dtype than it gives. Only pointwise ops all take that."""
    outs, operands = plain_of(node.kwargs["out"]), plain_of(node.args)
    if nodes.is_pointwise(name_of(node)) or not (outs and operands):
        return False
    args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
    function: Any = node.target
    mode = outs[0].fake_mode  # type: ignore[attr-defined]
    try:
        with mode, mode.shape_env.ignore_fresh_unbacked_symbols(), torch.no_grad():
            natural = function(*args, **{key: x for key, x in kwargs.items() if key != "out"})
    except Exception:
        return outs[0].dtype != operands[0].dtype
    return [x.dtype for x in leaves(natural)] != [x.dtype for x in outs]


def _overlaps(node: fx.Node) -> bool:
    """Return whether eager may refuse a write, because what it reads or writes overlaps it."""
    written = written_by(node)
    if len(written) != 1 or is_custom_update(node.target):
        return False
    (target,) = written
    operands = plain_of(node.args if "out" in node.kwargs else [node.args[1:], node.kwargs])
    operands = [x for x in operands if x is not target and storage_of(x) == storage_of(target)]
    if operands or _repeats_elements(target):
        target = _part(node, target)
    return _repeats_elements(target) or any(_overlap_partly(target, x) for x in operands)


def _part(node: fx.Node, written: Tensor) -> Tensor:
    """Return the view that an assignment writes to, or else the whole of what a call writes."""
    if node.target is not operator.setitem:
        return written
    index: Any = fx.map_arg(node.args[1], value_of)
    entries = index if type(index) is tuple else [index]
    if any(isinstance(x, Tensor | list | bool) for x in entries):
        return written
    with written.fake_mode, torch.no_grad():  # type: ignore[attr-defined]
        return written[index]


def _repeats_elements(x: Tensor) -> bool:
    dims = zip(x.shape, x.stride(), strict=True)
    return any(type(step) is int and step == 0 and guard_or_false(n > 1) for n, step in dims)


def _overlap_partly(a: Tensor, b: Tensor) -> bool:
    """Apply eager's test, which judges only dense tensors."""
    if not (is_dense(a) and is_dense(b)):
        return False
    if not (guard_or_false(_start(a) < _end(b)) and guard_or_false(_start(b) < _end(a))):
        return False
    pairs = [(_start(a), _start(b)), (_end(a), _end(b)), *zip(a.stride(), b.stride(), strict=False)]
    return a.ndim != b.ndim or not all(guard_or_false(m == n) for m, n in pairs)


def unused_checks(graph: fx.Graph) -> list[fx.Node]:
    """Return the ops that may raise and that tracing would drop.

    Their elements reach no output, no input and no call without a result.
    """
    used, read, unused = set[fx.Node](), _storages(graph.find_nodes(op="placeholder")), []
    for node in reversed(graph.nodes):
        written = written_by(node) if node.op.startswith("call") else []
        is_seen = node in used or read.intersection(map(storage_of, written))
        if is_seen or not (written or plain_of(node)):
            name = name_of(node)
            if not (name.endswith("_like") or name in ("size", "new_zeros", "new_ones")):
                used.update(node.all_input_nodes)
                read |= _storages(node.all_input_nodes)
        elif node.op.startswith("call") and nodes.checks_values(node):
            unused.append(node)
    return unused
