"""The typed graph: one node for each op of the FX graph, with its arguments and results typed."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import sympy

from dynabackend.graph.values import Assembled, Computed, Opaque, Produced, Read, Stored, Tensor
from dynabackend.shapes.env import Scalar, SizeEnv
from dynabackend.torch_api.ops import OpOverload, schema_of
from dynabackend_codegen.ir.interning import next_serial
from dynabackend_codegen.ir.traversal import postorder

Item = TypeVar("Item")


class Route(enum.Enum):
    LOWERED = "lowered"  # its results are formulas or views
    LIBRARY = "library"  # a matrix product, convolution or attention
    FALLBACK = "fallback"  # left to ATen
    LOOP = "loop"  # a recurrence, which reads and writes memory as a call does, and is one kernel
    PYTHON = "python"  # arithmetic on scalars, and bookkeeping


@dataclass(eq=False)
class Node:
    name: str
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    route: Route = Route.LOWERED
    result: Any = None
    reason: str = ""  # why it is not lowered
    stack_trace: str | None = None
    # The source text and class of each module that was being called, outermost first.
    modules: tuple[tuple[str, Any], ...] = ()
    # An op that mutates an argument ends an epoch. No work moves from one epoch to another.
    epoch: int = 0
    # Its results are recomputed in another graph and must have the same bits in both.
    replicated: bool = False
    # The data-dependent integers and scalars that its result determines.
    binds: list[sympy.Symbol | Scalar] = field(default_factory=list)
    serial: int = field(default_factory=next_serial)

    @property
    def op_name(self) -> str:
        if hasattr(self.op, "overloadpacket"):
            return str(self.op)
        return getattr(self.op, "__name__", str(self.op))


@dataclass(frozen=True)
class Mutation:
    """Records that the input `target` must hold `value` when the graph ends."""

    target: Stored
    value: Tensor


@dataclass
class Graph:
    env: SizeEnv
    inputs: list[Any] = field(default_factory=list)
    input_names: list[str] = field(default_factory=list)
    constants: dict[Stored | Opaque, Any] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)  # by the name of each FX node
    outputs: Any = ()
    first_saved: int | None = None  # of a forward graph's outputs, the first that it only saves
    mutations: list[Mutation] = field(default_factory=list)
    checks: list[Tensor] = field(default_factory=list)  # computed only because that may raise
    checks_all: bool = False  # no other tensor's check can be the first to fail

    def adopt(self, node: Node, result: Any) -> None:
        """Make `node` the origin of the new tensors behind `result`, and add their recurrences."""
        fresh, loops = [tensor.base for tensor in tensors_in(result)], list[Node]()
        while fresh:
            tensor = fresh.pop()
            if tensor.origin is not None or tensor.serial < node.serial:
                continue
            if node.route is Route.LOWERED and type(tensor) is Stored:
                continue  # an input of a round
            if isinstance(tensor, Produced):
                loop, operands = tensor.loop, tuple(tensor.loop.operands)
                call = replace(node, op=loop, args=operands, kwargs={}, binds=[])
                call.serial, call.route, call.result = loop.serial, Route.LOOP, loop.outputs
                for output in loop.outputs:
                    output.origin = call
                loops.append(call)
                fresh += operands
                continue
            tensor.origin = node
            fresh += sources_of(tensor)
            if update := tensor.update:  # a patch may read what the formula has folded away
                parts = postorder(x for write in update.writes for x in write.operands)
                fresh += [update.under.base, *(x.tensor for x in parts if isinstance(x, Read))]
        self.nodes += sorted(loops, key=lambda call: call.serial)

    @property
    def returned(self) -> set[Tensor]:
        """The tensors whose memory the caller gets."""
        return {tensor.base for tensor in tensors_in(self.outputs)}

    @property
    def calls(self) -> list[Node]:
        return [node for node in self.nodes if node.route is not Route.LOWERED]


_UNDECLARED_VIEWS = ("aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes")


def may_alias(op: Any) -> bool:
    """Return whether a result of `op` can share memory with an argument."""
    if not isinstance(op, OpOverload):
        return True
    schema = schema_of(op)
    return schema.name in _UNDECLARED_VIEWS or any(result.alias_info for result in schema.returns)


def reachable(roots: Iterable[Item], following: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """Return the roots and all that `following` leads to from them, each once, nearest first."""
    found = [*(seen := dict.fromkeys(roots))]
    for item in found:
        for later in following(item):
            if later not in seen:
                seen[later] = None
                found.append(later)
    return found


def sources_of(tensor: Tensor) -> list[Tensor]:
    """Return the tensors that a formula or a sequence of writes reads."""
    return [read.tensor for read in tensor.reads]


def readers_of(tensors: Iterable[Tensor]) -> defaultdict[Tensor, list[Tensor]]:
    """Return those of `tensors` that read each tensor, once for each of their reads."""
    readers = defaultdict(list)
    for tensor in tensors:
        for read in tensor.reads:
            readers[read.tensor].append(tensor)
    return readers


def made_by(node: Node, ends: Any = None) -> list[Computed | Assembled]:
    """Return the tensors with elements that a lowering has defined for its result, or `ends`."""
    is_own = lambda tensor: tensor.origin is node and 0 not in tensor.shape
    roots = filter(is_own, (tensor.base for tensor in tensors_in(ends or node.result)))
    found = reachable(roots, lambda tensor: filter(is_own, sources_of(tensor)))
    return [tensor for tensor in found if isinstance(tensor, Computed | Assembled)]


def leaves(value: Any) -> Iterator[Any]:
    """Flatten nested lists, tuples and dicts to the values in them."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    elif isinstance(value, dict):
        yield from leaves(list(value.values()))
    else:
        yield value


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def map_leaves(function: Any, value: Any) -> Any:
    if isinstance(value, list | tuple):
        items = [map_leaves(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    return function(value)
