"""Moves the members of some `Rows` into the body of a loop, which is a graph of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import sympy
import torch

from dynabackend.graph.graph import Graph, Mutation, Node, Route, tensors_in
from dynabackend.graph.values import Assembled, Computed, Read, Stored, Tensor, View
from dynabackend.ops.build import converted, define, variables, whole_write, widen, with_strides
from dynabackend.ops.products.contractions import plus_scaled
from dynabackend.ops.registry import aten
from dynabackend.planning.chunks.choosing import Chunks
from dynabackend.planning.chunks.rows import PRODUCTS, Dims, ancestors, product_of
from dynabackend.planning.costs import has_long_reduction
from dynabackend.shapes.layout import memory_order, strides_in_order
from dynabackend.shapes.types import TORCH_DTYPES, TensorType
from dynabackend.torch_api.symbols import Max, Min
from dynabackend_codegen.ir.expr import Expr, Reduce, apply, position, where
from dynabackend_codegen.ir.index import Index, Var, dot, flatten, unflatten
from dynabackend_codegen.ir.sizes import Size, is_static, normal, product
from dynabackend_codegen.ir.state import combiner
from dynabackend_codegen.ir.traversal import Rewriter

_ADDING = {aten.mm.default: aten.addmm.default, aten.bmm.default: aten.baddbmm.default}
_MOST_ROUNDINGS = 8  # a total that is kept in bfloat16 for so many chunks is within 4 ULP


@dataclass(eq=False)
class ChunkLoop:
    """The op of a call that runs `body` for each `start` in `range(0, units, step)`."""

    body: Graph
    start: sympy.Symbol
    units: Size
    step: int
    sizes: dict[sympy.Symbol, Size] = field(default_factory=dict)  # they follow from `start`
    windows: dict[Stored, Tensor] = field(default_factory=dict)  # what each input of the body shows
    written: dict[Tensor, Stored] = field(default_factory=dict)  # the window of each result
    stored: list[Tensor] = field(default_factory=list)  # matrices, each of which may take another's
    __name__ = "chunks"

    @property
    def trips(self) -> int:
        return -(-self.body.env.estimate(self.units) // self.step)


@dataclass(frozen=True)
class _Part:
    """Stands for an op of which a body does a part. No library can be called for that."""

    __name__: str


class _Unsuited(Exception):
    """The loop has no place among the graph's calls, or a result has no view of its rows."""


def build_loop(graph: Graph, tensors: Sequence[Tensor], chunks: Chunks) -> bool:
    """Make a loop's call the origin of all that it computes, and return whether it could be."""
    try:
        builder = _Builder(chunks)
        serials = _serials(graph, tensors, chunks, [*builder.outputs.values()])
    except _Unsuited:
        return False
    loop, rows = builder.loop, chunks.rows
    call = replace(rows.factor.origin, op=loop, route=Route.LOOP, kwargs={}, replicated=False)
    call.args, call.result, call.binds = tuple(rows.operands), [*builder.outputs.values()], []
    for item, serial in serials.items():
        (item or call).serial = serial  # type: ignore[assignment]
    for tensor in rows.matrices if rows.is_repeated else ():
        tensor.origin.replicated |= tensor.origin.op in PRODUCTS
    for tensor, output in builder.outputs.items():
        if output is tensor:
            tensor.become(Stored(tensor.env, tensor.type))
        else:
            at = output.at([var.index for var in tensor.over])
            tensor.define(Rewriter(replaced={tensor.reductions[0]: at}).expr(tensor.body))
        output.origin, output.update = call, None
    graph.nodes.append(call)
    return True


def _serials(
    graph: Graph, tensors: Sequence[Tensor], chunks: Chunks, outputs: list[Tensor]
) -> dict[Tensor | Node | None, Fraction]:
    """Place the loop, as None, before all that reads it. Operands that come later move forward."""
    rows = chunks.rows
    inside, ends = {*rows.members, *rows.totals}, {*rows.results, *rows.totals}
    first: list[Any] = [max(x.serial for x in inside)]
    first += [x.serial for x in rows.totals if x not in outputs]
    for tensor in tensors:
        if tensor not in inside and any(x.tensor in ends for x in getattr(tensor, "reads", ())):
            is_whole = not any(x.origin is tensor.origin for x in inside)  # it may become a call
            first.append(tensor.origin.serial if is_whole else tensor.serial)
    first += [
        x.serial for x in graph.calls if {t.base for t in tensors_in((x.args, x.kwargs))} & ends
    ]
    end = min(first)
    late = sorted((x for x in ancestors(rows.operands) if x.serial >= end), key=lambda x: x.serial)
    between = [x for x in graph.calls if x.binds and end <= x.serial <= first[0]]
    if between or not all(isinstance(x, Computed | Assembled) for x in late):
        raise _Unsuited
    moved: dict[Tensor | Node | None, None] = {}
    for tensor in late:
        moved |= dict.fromkeys([tensor.origin] * (tensor.origin.serial >= end) + [tensor])
    moved |= dict.fromkeys([None, *outputs])
    items: list[Any] = [*tensors, *graph.nodes]
    start = max((x.serial for x in items if x.serial < end), default=end - 1)
    gap = Fraction(end - start, len(moved) + 1)
    return {item: start + gap * number for number, item in enumerate(moved, 1)}


class _Builder:
    def __init__(self, chunks: Chunks) -> None:
        self._rows = rows = chunks.rows
        self._env = env = rows.factor.env
        self._body = Graph(env, outputs=[])
        self.loop = ChunkLoop(self._body, env.data_symbol(is_size=True), rows.units, chunks.step)
        self._is_later = self._symbol(Min(self.loop.start, 1), 1)
        self._counts: dict[Size, Size] = {}
        self._copies: dict[Tensor, Tensor] = {}
        self._nodes: dict[Node, Node] = {}
        self.outputs: dict[Computed, Tensor] = {}  # each result and total, with its memory
        # Row statistics take a pass of their own, so that the next can overwrite what it reads.
        small = (x for x in ancestors(rows.factors, rows.members) if x not in rows.matrices)
        self._has_passes = any(isinstance(x, Computed) and has_long_reduction(x) for x in small)
        for tensor in sorted([*rows.members, *rows.totals], key=lambda each: each.serial):
            if tensor in rows.totals:
                self._add_total(tensor)
            else:
                self._add_member(tensor)
        for tensor in rows.results:
            self._add_result(tensor)

    def _symbol(self, value: Size, likely: int) -> sympy.Symbol:
        symbol = self._env.data_symbol(is_size=True)
        self.loop.sizes[symbol], self._env.estimates[symbol] = value, likely
        return symbol

    def _cut(self, extents: Sequence[Size]) -> tuple[Size, Size]:
        """Return the first of these rows that a chunk has, and how many."""
        loop, scale = self.loop, self._rows.scale(extents)
        units = product(extents) if scale == 1 else loop.units
        if units not in self._counts:
            count = Max(Min(units - loop.start, loop.step), 0)
            if (
                is_static(units)
                and (units % loop.step == 0 or loop.trips == 1)
                and (units == loop.units or loop.trips == 1)
            ):
                self._counts[units] = min(units, loop.step)
            else:
                self._counts[units] = self._symbol(count, min(self._env.estimate(units), loop.step))
        return normal(loop.start * scale), normal(self._counts[units] * scale)

    def _type(self, tensor: Tensor, dims: Dims) -> TensorType:
        """Return the dense type of a chunk, in which the dims of the rows have become one."""
        _, count = self._cut([tensor.shape[dim] for dim in dims])
        kept = [dim for dim in range(tensor.ndim) if dim not in dims[1:]]
        shape = tuple(count if dim == dims[0] else tensor.shape[dim] for dim in kept)
        order = [kept.index(dim) for dim in memory_order(self._env, tensor.type) if dim in kept]
        return replace(tensor.type, shape=shape, strides=strides_in_order(shape, order))

    def _whole(self, tensor: Tensor, dims: Dims, over: Sequence[Var]) -> list[Index]:
        """Return the indices in a whole tensor of the element of its chunk at `over`."""
        extents, at = [tensor.shape[dim] for dim in dims], [var.index for var in over]
        rows = unflatten(at.pop(dims[0]) + self._cut(extents)[0], extents)
        for dim, index in zip(dims, rows, strict=True):
            at.insert(dim, index)
        return at

    def _inward(self, node: Expr) -> Expr:
        """Turn a read of the outer graph into one of a chunk, or of a window on an operand."""
        if not isinstance(node, Read):
            return node
        source, at = node.tensor, list(node.at)
        if dims := self._rows.members.get(source):  # type: ignore[call-overload]
            extents = [source.shape[dim] for dim in dims]
            row = flatten([at[dim] for dim in dims], extents) - self._cut(extents)[0]
            at = [row if dim == dims[0] else x for dim, x in enumerate(at) if dim not in dims[1:]]
        elif source not in self._copies:
            if source not in self._rows.operands:  # a product's formula may leave an operand out
                raise _Unsuited
            self._copies[source] = self._window(source)
        return self._copies[source].at(at, node.mask)

    def _window(self, outer: Tensor) -> Stored:
        inner = Stored(self._env, outer.type)
        self._body.inputs.append(inner)
        self.loop.windows[inner] = outer
        return inner

    def _view(self, element: Expr, over: Sequence[Var]) -> View:
        if not isinstance(element, Read):
            raise _Unsuited
        base, place = element.tensor, dot(element.at, element.tensor.strides)
        if not all(isinstance(atom, Var) for atom, _ in place.terms):
            raise _Unsuited
        shape = tuple(var.extent for var in over)
        strides = tuple(place.stride(var) if var.extent != 1 else 1 for var in over)
        return View(
            base, replace(base.type, shape=shape, strides=strides), place.offset, over, element.at
        )

    def _operand(self, whole: Any, dim: int | None) -> View:
        """Return a product's operand as the body sees it, cut along `dim`, counted from the end."""
        shape, start = list(whole.shape), 0
        if dim is not None:
            start, shape[dim] = self._cut([shape[dim]])
        over = variables(shape)
        at = [var.index + (start if var is over[dim or 0] else 0) for var in over]
        return self._view(self._inward(whole.at(at)), over)

    def _adopt(self, original: Tensor, made: Tensor) -> None:
        """Give the new tensors behind `made` an origin like that of `original`."""
        origin = original.origin
        if origin not in self._nodes:
            is_replicated = origin.replicated or (
                self._rows.is_repeated and origin.op in PRODUCTS and original in self._rows.matrices
            )
            part = _Part(origin.op_name)
            node = replace(origin, op=part, args=(), kwargs={}, result=[], replicated=is_replicated)
            self._nodes[origin], node.serial = node, made.serial - Fraction(1, 2)
            self._body.nodes.append(node)
        made.origin = self._nodes[origin]
        if isinstance(made.origin.op, _Part):
            made.origin.result.append(made)

    def _add_member(self, tensor: Computed) -> None:
        rows, origin = self._rows, tensor.origin
        dims = rows.members[tensor]
        kind = self._type(tensor, dims)
        over = variables(kind.shape)
        placed = dict(zip(tensor.over, self._whole(tensor, dims, over), strict=True))
        body = Rewriter(placed, self._inward).expr(tensor.body)
        copy: Tensor = Computed(self._env, kind, over, body)
        is_product = origin.op in PRODUCTS and tensor is origin.result
        if tensor in rows.factors and self._has_passes and not is_product:
            at = lambda indices: Rewriter(dict(zip(over, indices, strict=True))).expr(body)
            copy = Assembled(self._env, kind, [whole_write(kind, self._env, at)])
        self._copies[tensor] = copy
        self._adopt(tensor, copy)
        if tensor in rows.factors or (is_product and tensor in rows.matrices and self._has_passes):
            self.loop.stored.append(copy)
        if is_product:
            dim = dims[0] - tensor.ndim
            *bias, left, right = origin.args
            cuts = [(x, dim if x.ndim >= -dim and x.shape[dim] != 1 else None) for x in bias]
            cuts += [(left, None if dim == -1 else dim), (right, None if dim == -2 else dim)]
            node = copy.origin
            node.op, node.kwargs, node.result = origin.op, origin.kwargs, copy
            node.args = tuple(self._operand(*each) for each in cuts)

    def _add_result(self, tensor: Computed) -> None:
        copy = self._copies[tensor]
        if copy.origin.op not in PRODUCTS:  # others may read it, in its own layout
            self._adopt(tensor, copy := with_strides(copy, copy.strides))
        over = variables(copy.shape)
        view = self._view(tensor.at(self._whole(tensor, self._rows.members[tensor], over)), over)
        self._body.outputs.append(copy)
        self.loop.written[copy], self.outputs[tensor] = self._window(view), tensor

    def _add_total(self, tensor: Computed) -> None:
        (total,), rows, origin = tensor.reductions, self._rows.totals[tensor], tensor.origin
        extents = [var.extent for var in rows]
        start, count = self._cut(extents)
        row = Var(count)
        placed = dict(zip(rows, unflatten(row.index + start, extents), strict=True))
        over = tuple(row if var is rows[0] else var for var in total.over if var not in rows[1:])
        terms = tuple(map(Rewriter(placed, self._inward).expr, total.args))
        reduced = Reduce(total.reducer, tuple(x for x in over if x.extent != 1), terms, False)
        kind = replace(tensor.type, dtype=TORCH_DTYPES[total.dtype])
        part: Tensor = Computed(self._env, kind, tensor.over, reduced)
        self._adopt(tensor, part)
        node, result, new = part.origin, origin.result, None
        units, step = self.loop.units, self.loop.step
        if origin.op in _ADDING and product_of(tensor):
            factors = self._operand(origin.args[0], -1), self._operand(origin.args[1], -2)
            if result.dtype is torch.float16:  # a part might overflow where the whole does not
                if kind.device.type != "cpu":
                    node.op, node.args = origin.op.overloadpacket.dtype, (*factors, kind.dtype)
                    node.result = part
            elif result is tensor or self._env.at_most(units, _MOST_ROUNDINGS * step):
                self.outputs[result], old = result, self._window(result)
                new = plus_scaled(old, part, beta=self._is_later)
                node.op, node.args = _ADDING[origin.op], (old, *factors)
                node.kwargs, node.result, new.origin = {"beta": self._is_later}, new, node
            else:
                part = converted(part, result.dtype)
                node.op, node.args, node.result, part.origin = origin.op, factors, part, node
            del self._nodes[origin]
        if new is None:
            self.outputs[tensor] = tensor if tensor.body is total else Stored(self._env, kind)
            old = self._window(self.outputs[tensor])

            def combined(at: list[Index]) -> Expr:
                value = widen(part.at(at))
                both = apply(combiner(total.reducer), old.at(at), value)
                return where(position(self._is_later).ne(0), both, value)

            self._adopt(
                tensor, new := define(self._env, kind.device, kind.shape, combined, kind.strides)
            )
        self._body.mutations.append(Mutation(old, new))
