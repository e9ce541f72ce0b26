"""Finds in Dynamo's graph what AOTAutograd would trace to something other than eager's behaviour.

Some of it is mended in the graph. For the rest, the graph is left to eager.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.multiprocessing.reductions import StorageWeakRef

from dynabackend.calling.eager import calls_in
from dynabackend.calling.randomness import has_draws
from dynabackend.capture.updates import add_notes
from dynabackend.errors import LeftToEager
from dynabackend.graph.graph import leaves
from dynabackend.importing.signature import is_plain
from dynabackend.ops.complex.parts import likely
from dynabackend.torch_api.core import has_storage, is_dense
from dynabackend.torch_api.floats import floor_divide
from dynabackend.torch_api.ops import is_custom_update

aten = torch.ops.aten
keep_alive = aten._assert_tensor_metadata.default  # tracing drops no tensor that this op takes

_ASSIGNMENTS = {"setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow"}
_ASSIGNMENTS |= {"iand", "ior", "ixor", "ilshift", "irshift"}
_WRITE_NO_ELEMENTS = {"requires_grad_", "detach_", "squeeze_", "unsqueeze_", "t_", "transpose_"}
# Parts of the names of the ops that check the values of integer operands.
_INDEXING = ("index", "gather", "scatter", "take", "put", "etitem", "embed", "loss", "entropy")
# They return their operand's memory, and tracing takes it for a copy.
_UNDECLARED_VIEWS = {"unsafe_split", "unsafe_chunk", "unsafe_split_with_sizes", "dequantize", "set"}
_EXPANDING = ("expand", "broadcast", "meshgrid")
_REPEATING_VIEWS = ("unfold", "as_strided", *_EXPANDING)
_DIVIDING = ("div", "mod", "remainder")


def screen(module: fx.GraphModule) -> None:
    """Mend the graph and its subgraphs, or raise `LeftToEager`."""
    if _replace_idle_expansions(module.graph):
        module.recompile()
    refuse_hazards(module.graph, calls_in(module))
    for each in [each for each in module.modules() if isinstance(each, fx.GraphModule)]:
        if _keep_unused_checks(each.graph) | _keep_floors(each.graph):
            each.recompile()
    calls = [node for node in module.graph.nodes if node.op.startswith("call")]
    if add_notes(module.graph, places_of_notes(calls, calls_in(module))):
        module.recompile()


def refuse_hazards(graph: fx.Graph, calls: list[fx.Node]) -> None:
    """Raise `LeftToEager` for what cannot be mended. `calls` includes those of subgraphs."""
    memory = _Memory(graph, calls) if any("_strided" in _name(node) for node in calls) else None
    for node in calls:
        if reason := _hazard(node) or (memory and memory.hazard(node)):
            raise LeftToEager(reason)
    _refuse_lost_aliases(graph, calls)


def screen_backward(module: fx.GraphModule) -> None:
    """Raise `LeftToEager` for a backward graph that would draw other numbers than the forward."""
    for node in calls_in(module):
        bodies = [x for x in node.all_input_nodes if x.op == "get_attr" and _name(node) == "cond"]
        owner: Any = node.graph.owning_module
        if any(has_draws(calls_in(getattr(owner, str(x.target)))) for x in bodies[:2]):
            raise LeftToEager("the gradient of torch.cond would draw its random numbers again")


def places_of_notes(
    calls: list[fx.Node], all_calls: Sequence[fx.Node] = ()
) -> Iterator[tuple[fx.Node, bool]]:
    """Yield the calls after which `Watch.note` is due, each with its argument.

    That is the last one that may have updated an input, before each that may fail.
    """
    last = None
    for node in calls if any(map(_is_barrier, all_calls or calls)) else ():
        may_fail = not _is_harmless(node)
        if may_fail and last:
            yield last, is_custom_update(last.target)
        elif last and is_custom_update(last.target) and written_by(node):
            yield last, True
        last = node if may_fail or written_by(node) else last


def _is_barrier(node: fx.Node) -> bool:
    """Return whether a call writes in place, or otherwise keeps a failed call from being redone."""
    is_stream = getattr(node.target, "namespace", None) == "streams"
    return is_custom_update(node.target) or is_stream or _name(node).startswith("triton_kernel")


def _is_harmless(node: fx.Node) -> bool:
    """Return whether a call surely raises for no values of its operands."""
    name = _name(node).removeprefix("_foreach_").strip("_")
    name = name[1:] if name in _ASSIGNMENTS else name
    is_simple = name in ("truediv", "getitem", "to", "copy", "zero", "fill") or any(
        op.is_view or torch.Tag.pointwise in op.tags for op in _overloads(name)
    )
    is_number = isinstance(node.meta.get("example_value"), torch.SymInt | torch.SymFloat)
    return is_simple and not (is_number or _checks_values(node) or is_custom_update(node.target))


def _overloads(name: str) -> list[Any]:
    packet = getattr(aten, name, None)
    return [getattr(packet, x) for x in packet.overloads()] if hasattr(packet, "overloads") else []  # type: ignore[union-attr]


def _hazard(node: fx.Node) -> str | None:
    name = _name(node)
    if name == "to_mkldnn":
        return "tracing takes the result of to_mkldnn() for a strided tensor"
    is_one_sample = name == "multilabel_margin_loss" and all(x.ndim < 2 for x in _of(node.args))
    if is_one_sample and any(x.ndim for x in _of(node)):
        return "tracing gives the multilabel_margin_loss of one sample a dim too many"
    if node.kwargs.get("out") is not None and _casts_to_out(node):
        return f"tracing does not check the dtype that {name} gets as out="
    if name == "normal_" and not all(map(is_dense, _of(node))):
        return "normal_ draws other numbers for a tensor with gaps than for the copy in tracing"
    if _overlaps(node):
        return f"{name} writes to memory that overlaps, which tracing does not check"
    return None


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0]


def _of(nodes: Any) -> list[Tensor]:
    """Return the fake tensors that Dynamo has recorded for some nodes."""
    values = [node.meta.get("example_value") for node in leaves(nodes) if isinstance(node, fx.Node)]
    return [x for x in leaves(values) if isinstance(x, Tensor) and is_plain(x) and has_storage(x)]


def storage_of(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _is_update(node: fx.Node) -> bool:
    name = _name(node)
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in _WRITE_NO_ELEMENTS
    return is_in_place or name.strip("_") in _ASSIGNMENTS or node.kwargs.get("out") is not None


def written_by(node: fx.Node) -> list[Tensor]:
    """Return the tensors whose elements a call may write."""
    if _is_update(node):
        return _of(node.kwargs.get("out") or node.args[:1] or node.all_input_nodes[:1])
    if is_custom_update(node.target):
        return _of(node.all_input_nodes)
    if getattr(node.target, "__module__", None) == "torch.nn.functional":  # with `inplace=True`
        return [x for x in _of(node) if any(x is y for y in _of(node.args[:1]))]
    return []


def _is_written_through(view: fx.Node) -> bool:
    """Return whether a call writes to a node's result, or to a view that is made from it."""
    return any(
        any(x is y for x in written_by(user) for y in _of(view))
        or (
            {*map(storage_of, _of(user))} & {*map(storage_of, _of(view))}
            and _is_written_through(user)
        )
        for user in view.users
        if user.op != "output"
    )


def _refuse_lost_aliases(graph: fx.Graph, calls: list[fx.Node]) -> None:
    """Tracing updates a copy of a view, and then writes all of that copy back to the base."""
    updated = {storage_of(x) for node in calls for x in written_by(node)}
    for node in [*graph.find_nodes(op="placeholder"), *calls] if updated else ():
        name, is_input = _name(node), node.op == "placeholder"
        if not (is_input or name in _UNDECLARED_VIEWS or name.startswith(_REPEATING_VIEWS)):
            continue
        if name in _UNDECLARED_VIEWS and not is_input:
            if updated.intersection(map(storage_of, _of([node, node.args]))):
                raise LeftToEager(f"tracing does not know that {name} shares updated memory")
            continue
        views = [x for x in _of(node) if storage_of(x) in updated]
        if not (views and _is_written_through(node)):
            continue
        if any(map(_may_overlap_itself, views)):
            raise LeftToEager("an update goes through a view whose elements share memory")
        if name.startswith(_EXPANDING) and not is_input:
            raise LeftToEager(f"tracing an update through {name} adds a difference, which rounds")
        whole = _of(node.args[:1]) if name == "unfold" else []
        if any(guard_or_false(views[0].numel() < x.numel()) for x in whole):
            raise LeftToEager("tracing an update through unfold zeroes what no window covers")


def _replace_idle_expansions(graph: fx.Graph) -> bool:
    """Where an update goes through an expansion that repeats nothing, index with None instead."""
    found = False
    for node in graph.nodes:
        is_expansion = node.op != "placeholder" and _name(node) in (
            "expand",
            "expand_as",
            "broadcast_to",
        )
        if is_expansion and (pair := _of([node.args[:1], node]))[1:] and _is_written_through(node):
            added = pair[1].ndim - pair[0].ndim
            if guard_or_false(pair[0].numel() == pair[1].numel()) and guard_or_false(
                pair[0].numel() > 0
            ):
                node.op, node.target, found = "call_function", operator.getitem, True
                node.args, node.kwargs = (node.args[0], (*[None] * added, ...)), {}
    return found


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

    def __init__(self, graph: fx.Graph, calls: list[fx.Node]) -> None:
        inputs = _of(graph.find_nodes(op="placeholder"))
        self._inputs = set(map(storage_of, inputs))
        self._first = {storage_of(x): x for x in reversed([*inputs, *_of(calls)])}
        # Tracing keeps the storage around a copy or an update of a part, but around no other.
        self._replaced = {
            storage_of(x)
            for node in calls
            for x in written_by(node)
            if _name(node) != "copy_"
            and not guard_or_false(_part(node, x).numel() < self._first[storage_of(x)].numel())
        }
        updated = {storage_of(x) for node in calls for x in written_by(node)}
        windows = _of([node for node in calls if _name(node) == "unfold"])
        self._replaced |= updated.intersection(map(storage_of, windows))

    def hazard(self, node: fx.Node) -> str | None:
        name = _name(node)
        if name.startswith("as_strided") and (viewed := _of(node.all_input_nodes[:1])):
            is_updated = storage_of(viewed[0]) in self._replaced or _is_written_through(node)
            if is_updated and not self._stays_inside(node, viewed[0]):
                return "as_strided addresses memory that is updated in place, which tracing copies"
        made = _of(node) if name.endswith("empty_strided") else []
        if any(storage_of(x) in self._replaced and not is_dense(x) for x in made):
            return "tracing loses the gaps of a new tensor that is updated in place"
        return None

    def _stays_inside(self, node: fx.Node, viewed: Tensor) -> bool:
        """Return whether `as_strided` gives the same on a dense copy of its operand."""
        is_whole = viewed is self._first[storage_of(viewed)] and is_dense(viewed)
        # Dynamo guards neither an input's offset nor the length of its storage.
        has_offset = len(node.args) > 3 or "storage_offset" in node.kwargs
        if _name(node) != "as_strided" or not is_whole:
            return False
        if has_offset and storage_of(viewed) in self._inputs:
            return False
        return guard_or_false(_end(_of(node)[0]) <= _end(viewed))


def _start(x: Tensor) -> Any:
    return x.storage_offset() * x.itemsize


def _end(x: Tensor) -> Any:
    last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return _start(x) + (last + 1) * x.itemsize


def _casts_to_out(node: fx.Node) -> bool:
    """Return whether an op gets another dtype than it gives. Only pointwise ops all take that."""
    outs, operands = _of(node.kwargs["out"]), _of(node.args)
    if not (outs and operands) or any(
        torch.Tag.pointwise in x.tags for x in _overloads(_name(node))
    ):
        return False
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: x.meta.get("example_value"))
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
    operands = _of(
        [*node.args[1:], *node.kwargs.values()] if "out" not in node.kwargs else node.args
    )
    operands = [x for x in operands if x is not target and storage_of(x) == storage_of(target)]
    if operands or _repeats_elements(target):
        target = _part(node, target)
    return _repeats_elements(target) or any(_overlap_partly(target, x) for x in operands)


def _part(node: fx.Node, written: Tensor) -> Tensor:
    """Return the view that an assignment writes to, or else the whole of what a call writes."""
    if node.target is not operator.setitem:
        return written
    index: Any = fx.map_arg(node.args[1], lambda x: x.meta.get("example_value"))
    if any(
        isinstance(x, Tensor | list | bool) for x in (index if type(index) is tuple else [index])
    ):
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


def _keep_unused_checks(graph: fx.Graph) -> bool:
    """Give a reader to each op that may raise and whose result is unused. Tracing would drop it."""
    unused = unused_checks(graph)
    for node in unused:
        result = node.args[0] if node.target is operator.setitem else node
        with graph.inserting_after(node):
            graph.call_function(keep_alive, (result,))
    return bool(unused)


def unused_checks(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in _unused(graph) if _checks_values(node)]


def _unused(graph: fx.Graph) -> Iterator[fx.Node]:
    """Yield the calls whose elements reach no output, no input and no call without a result."""
    used: set[fx.Node] = set()
    read = {storage_of(x) for x in _of(graph.find_nodes(op="placeholder"))}
    for node in reversed(graph.nodes):
        written = written_by(node) if node.op.startswith("call") else []
        if (
            node in used
            or not (written or _of(node))
            or read.intersection(map(storage_of, written))
        ):
            name = _name(node)
            if not (name.endswith("_like") or name in ("size", "new_zeros", "new_ones")):
                used.update(node.all_input_nodes)
                read.update(map(storage_of, _of(node.all_input_nodes)))
        elif node.op.startswith("call"):
            yield node


def _checks_values(node: fx.Node) -> bool:
    result = node.args[0] if node.target is operator.setitem else node
    if not (isinstance(result, fx.Node) and isinstance(result.meta.get("example_value"), Tensor)):
        return False
    name = _name(node)
    if any(part in name for part in _DIVIDING):
        return bool(_of(node.args[1:])) and not any(x.is_floating_point() for x in _of(node))
    operands = node.args[1:] if "etitem" in name else node.all_input_nodes
    has_indices = any(x.dtype in (torch.int32, torch.int64) for x in _of(operands))
    return has_indices and any(part in name for part in _INDEXING)


def _keep_floors(graph: fx.Graph) -> bool:
    """Keep each `//` of floats as it is. Tracing takes the floor of the rounded quotient."""
    nodes = graph.find_nodes(op="call_function", target=operator.floordiv)
    floats = [node for node in nodes if isinstance(node.meta.get("example_value"), torch.SymFloat)]
    for node in floats:
        node.target = floor_divide
    return bool(floats)
