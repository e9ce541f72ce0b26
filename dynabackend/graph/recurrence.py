"""A loop over time in the typed graph: small graphs that run in order, on state of its own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import sympy
import torch

from dynabackend.graph.graph import Graph, Mutation, Node
from dynabackend.graph.values import Computed, Produced, Read, Stored, Tensor, View
from dynabackend.shapes.env import SizeEnv
from dynabackend.shapes.layout import contiguous_strides
from dynabackend.shapes.types import TensorType
from dynabackend_codegen.ir.expr import TRUE, Check, Expr
from dynabackend_codegen.ir.index import Index, Var, as_index
from dynabackend_codegen.ir.interning import next_serial
from dynabackend_codegen.ir.kernel import Held, Loop
from dynabackend_codegen.ir.sizes import Size, normal
from dynabackend_codegen.ir.traversal import Rewriter

_MOST_PULLED_NODES = 24


@dataclass(frozen=True)
class Place:
    """Contiguous elements of an output or of the state."""

    holder: Stored
    type: TensorType
    offset: Size = 0

    def row(self, index: Size) -> Place:
        kind = replace(self.type, shape=self.type.shape[1:], strides=self.type.strides[1:])
        return Place(self.holder, kind, normal(self.offset + index * kind.numel))


class Recurrence:
    """Is built by allotting places, and then adding rounds within loops. It becomes one launch."""

    __name__ = "recurrence"

    def __init__(self, env: SizeEnv, device: torch.device, pulls_formulas: bool) -> None:
        """With `pulls_formulas`, a round computes cheap operands for itself, as it needs them."""
        self.env, self.device, self.pulls_formulas = env, device, pulls_formulas
        self.serial = next_serial()
        self.rounds: list[Round] = []
        self.operands: dict[Tensor, None] = {}  # the tensors outside that it reads from memory
        self.outputs: list[Produced] = []
        self.state: dict[Stored, Held] = {}
        self._loops: tuple[Loop, ...] = ()

    def output(self, shape: Sequence[Size], dtype: torch.dtype) -> Place:
        if not self.outputs:  # it comes after all of its operands, and before its outputs
            self.serial = next_serial()
        self.outputs.append(Produced(self.env, self.type_of(shape, dtype), self))
        return Place(self.outputs[-1], self.outputs[-1].type)

    def held(self, shape: Sequence[Size], dtype: torch.dtype, rows: Size | None = None) -> Place:
        """Return a place in the state. With `rows` it has that many, along a new first dim."""
        holder = Stored(self.env, self.type_of(shape if rows is None else (rows, *shape), dtype))
        self.state[holder] = Held(self.type_of(shape, dtype).numel, 1 if rows is None else rows)
        return Place(holder, holder.type)

    @contextmanager
    def loop(self, count: Size, most: int | None = None, reverse: bool = False) -> Iterator[Size]:
        """Have the rounds that are added meanwhile repeat, and yield the loop's counter."""
        counter = sympy.Dummy("time", integer=True, nonnegative=True)
        outer = self._loops
        self._loops += (Loop(counter, normal(count), most, reverse),)
        yield counter
        self._loops = outer

    def round(self) -> Round:
        self.rounds.append(Round(self, self._loops, Graph(self.env, outputs=[])))
        return self.rounds[-1]

    def type_of(self, shape: Sequence[Size], dtype: torch.dtype) -> TensorType:
        sizes = tuple(map(normal, shape))
        return TensorType(sizes, contiguous_strides(sizes), dtype, self.device)


@dataclass
class Round:
    """One small graph. All of its reads see the state as it was before any of its writes."""

    owner: Recurrence
    loops: tuple[Loop, ...]
    graph: Graph
    places: dict[Tensor, Place] = field(default_factory=dict)  # of its inputs and its outputs
    operands: dict[Tensor, Stored] = field(default_factory=dict)  # its inputs from outside
    node: Node = field(default_factory=lambda: Node("round", Recurrence, (), {}))

    def read(self, place: Place) -> Tensor:
        held = Stored(self.graph.env, place.type)
        self.graph.inputs.append(held)
        self.places[held] = place
        return held

    def write(self, place: Place, value: Tensor) -> None:
        copy = self._defined(place.type, value, [])
        olds = (x for x in self.graph.inputs if self.places.get(x) == place)
        if old := next(olds, None):
            self.graph.mutations.append(Mutation(old, copy))
        else:
            self.graph.outputs.append(copy)
            self.places[copy] = place

    def take(self, tensor: Tensor) -> Tensor:
        """Return a tensor of the outer graph, as it lies in memory."""
        base = tensor.base
        if base not in self.operands:
            self.owner.operands[base] = None
            self.operands[base] = Stored(base.env, base.type)
            self.graph.inputs.append(self.operands[base])
        return self._window(tensor, []) if isinstance(tensor, View) else self.operands[base]

    def part(self, tensor: Tensor, *leading: Size) -> Tensor:
        """Return `tensor[leading]` for a tensor of the outer graph, as a contiguous tensor."""
        kind = self.owner.type_of(tensor.shape[len(leading) :], tensor.dtype)
        at = [*map(as_index, leading)]
        if self._is_pulled(tensor.base, tensor):
            return self._defined(kind, tensor, at, pulls=True)
        self.take(tensor.base)
        window = self._window(tensor, at)
        return window if window.strides == kind.strides else self._defined(kind, window, [])

    def _window(self, tensor: Tensor, leading: list[Index]) -> View:
        count = len(leading)
        kind = replace(tensor.type, shape=tensor.shape[count:], strides=tensor.strides[count:])
        over = [Var(size) for size in kind.shape]
        at = [*leading, *(var.index for var in over)]
        shift = sum(index.offset * n for index, n in zip(leading, tensor.strides, strict=False))
        indices = tensor.locate(at) if isinstance(tensor, View) else at
        return View(self.operands[tensor.base], kind, normal(tensor.offset + shift), over, indices)

    def _defined(
        self, kind: TensorType, source: Tensor, leading: list[Index], pulls: bool = False
    ) -> Computed:
        over = [Var(size) for size in kind.shape]
        body = source.at([*leading, *(var.index for var in over)])
        body = self._pulled(body, source, [0]) if pulls else body
        copy = Computed(source.env, kind, over, body)
        self.graph.adopt(self.node, copy)
        return copy

    def _is_pulled(self, tensor: Tensor, like: Tensor) -> bool:
        return (
            self.owner.pulls_formulas
            and isinstance(tensor, Computed)
            and not tensor.reductions
            and len(tensor.nodes) <= _MOST_PULLED_NODES
            and not any(isinstance(node, Check) for node in tensor.nodes)
            and (tensor.estimated_numel >= like.estimated_numel or not tensor.reads)
        )

    def _pulled(self, value: Expr, like: Tensor, size: list[int]) -> Expr:
        """Rewrite an element of the outer graph as one of this round's. `size` counts its nodes."""

        def inward(node: Expr) -> Expr:
            if not isinstance(node, Read):
                return node
            source = node.tensor
            if node.mask is TRUE and size[0] < _MOST_PULLED_NODES and self._is_pulled(source, like):
                assert isinstance(source, Computed)
                size[0] += len(source.nodes)
                return self._pulled(source.formula_at(node.at), like, size)
            is_inner = source in self.operands.values()
            return node if is_inner else self.take(source).at(node.at, node.mask)

        return Rewriter(after=inward).expr(value)
