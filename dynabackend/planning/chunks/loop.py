"""Moves the members of some `Rows` into the body of a loop, which is a graph of its own."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import sympy
import torch

from dynabackend.graph.graph import Graph, Mutation, Node, Route, tensors_in
from dynabackend.graph.values import Assembled, Computed, Read, Stored, Tensor, View
from dynabackend.ops import build
from dynabackend.ops.build import define, indices_of, variables, widen
from dynabackend.ops.products.contractions import plus_scaled
from dynabackend.ops.registry import aten
from dynabackend.planning.chunks.choosing import Chunks
from dynabackend.planning.chunks.rows import PRODUCTS, Dims, ancestors, is_counting, product_of
from dynabackend.planning.costs import has_long_reduction
from dynabackend.shapes.layout import memory_order, strides_in_order
from dynabackend.shapes.types import TORCH_DTYPES, TensorType
from dynabackend.torch_api.symbols import Max, Min
from dynabackend_codegen.ir.dtypes import I32, I64
from dynabackend_codegen.ir.expr import Expr, Reduce, apply, position, where
from dynabackend_codegen.ir.index import Index, Var, dot, flatten, unflatten
from dynabackend_codegen.ir.reducers import MAX
from dynabackend_codegen.ir.sizes import Size, is_static, normal, product
from dynabackend_codegen.ir.state import combiner
from dynabackend_codegen.ir.traversal import Rewriter

_ADDING = {aten.mm.default: aten.addmm.default, aten.bmm.default: aten.baddbmm.default}
WRITING = {op: op.overloadpacket.out for op in PRODUCTS} | {aten.addmm.dtype: aten.addmm.dtype_out}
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
    copies: dict[Tensor, Tensor] = field(default_factory=dict)  # of each member
    matrices: list[Tensor] = field(default_factory=list)  # each may take another's memory
    stored: list[Tensor] = field(default_factory=list)  # those of them that must be in memory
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
    rows = chunks.rows
    for tensor in rows.matrices if rows.is_repeated else ():
        tensor.origin.replicated |= tensor.origin.op in PRODUCTS
    try:
        builder = _Builder(chunks)
        serials = _serials(graph, tensors, chunks, builder.outputs)
    except _Unsuited:
        return False
    call = replace(rows.factor.origin, op=builder.loop, route=Route.LOOP, replicated=False)
    call.args, call.kwargs, call.result, call.binds = (*rows.operands,), {}, builder.outputs, []
    for item, serial in serials.items():
        (item or call).serial = serial  # type: ignore[assignment]
    for tensor, value in builder.finished.items():
        tensor.define(Rewriter(replaced={tensor.reductions[0]: value}).expr(tensor.body))
    for output in builder.outputs:
        output.become(Stored(output.env, output.type))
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
        self._copies: dict[Tensor, Tensor] = {}  # of each member and operand
        self._nodes: dict[Node, Node] = {}
        self._products: dict[tuple[int, Size], Tensor] = {}  # by their cut and size
        self.outputs: list[Tensor] = []
        self.finished: dict[Computed, Expr] = {}  # what takes the place of a total's reduction
        # A product that several passes read is stored, lest each of them compute it.
        small = (x for x in ancestors(rows.factors, rows.members) if x not in rows.matrices)
        self._has_passes = any(isinstance(x, Computed) and has_long_reduction(x) for x in small)
        if not any(x.origin.replicated for x in rows.matrices):
            self._has_passes |= any(x.estimated_numel == 1 for x in rows.totals)
        for tensor in sorted([*rows.members, *rows.totals], key=lambda each: each.serial):
            (self._add_total if tensor in rows.totals else self._add_member)(tensor)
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
            count: Size = min(self._env.estimate(units), loop.step)
            is_even = is_static(units) and units == loop.units and not units % loop.step
            if not (is_even or (is_static(units) and loop.trips == 1)):
                count = self._symbol(Max(Min(units - loop.start, loop.step), 0), count)
            self._counts[units] = count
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

    def _inward(self, node: Expr, picks: bool = False) -> Expr:
        """Turn a read of the outer graph into one of a chunk, or of a window on an operand."""
        if not isinstance(node, Read):
            return node
        source, at = node.tensor, list(node.at)
        if dims := self._rows.members.get(source):  # type: ignore[call-overload]
            extents = [source.shape[dim] for dim in dims]
            row = flatten([at[dim] for dim in dims], extents) - self._cut(extents)[0]
            at = [row if dim == dims[0] else x for dim, x in enumerate(at) if dim not in dims[1:]]
        elif is_counting(source):
            return where(node.mask, _formula(source, at), 0)
        elif source not in self._copies:
            if source not in self._rows.operands:  # a product's formula may leave an operand out
                raise _Unsuited
            self._copies[source] = self._window(source)
        copy = self._copies[source]
        is_picked = dims and picks and source in self._rows.matrices and copy.ndim > 1
        return _picked(copy, at, node.mask, dims[0]) if is_picked else copy.at(at, node.mask)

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
            node = replace(origin, op=_Part(origin.op_name), args=(), kwargs={}, result=[])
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
        inward = functools.partial(self._inward, picks=tensor not in rows.matrices)
        copy = Computed(self._env, kind, over, Rewriter(placed, inward).expr(tensor.body))
        is_product = origin.op in PRODUCTS and tensor is origin.result
        self._copies[tensor] = self.loop.copies[tensor] = copy
        self._adopt(tensor, copy)
        if is_product and tensor in rows.matrices:
            self._products[dims[0], kind.numel] = copy
            self.loop.matrices.append(copy)
            self.loop.stored += [copy] * (self._has_passes or tensor in rows.factors)
        elif tensor in rows.factors:
            self._add_factor(tensor, copy, self._products.get((dims[0], kind.numel), copy))
        if is_product:
            dim = dims[0] - tensor.ndim
            *bias, left, right = origin.args
            cuts = [(x, dim if x.ndim >= -dim and x.shape[dim] != 1 else None) for x in bias]
            cuts += [(left, None if dim == -1 else dim), (right, None if dim == -2 else dim)]
            node = copy.origin
            node.op, node.kwargs, node.result = origin.op, origin.kwargs, copy
            node.args = tuple(self._operand(*each) for each in cuts)

    def _add_factor(self, tensor: Computed, copy: Computed, like: Tensor) -> None:
        """Store a factor in the layout of a product, so that it can take that one's memory."""
        rows, kind = self._rows, replace(like.type, dtype=copy.dtype)
        at = lambda indices: _formula(copy, _reshaped(indices, kind.shape, copy.shape))
        stored: Tensor = define(self._env, kind.device, kind.shape, at, kind.strides)
        sources = {x.tensor for each in rows.totals if each.estimated_numel > 1 for x in each.reads}
        if sources & rows.matrices - {*rows.factors}:
            # Sums of columns come after the rows' passes, and before a kernel that only writes.
            stored = Assembled(self._env, kind, [build.whole_write(kind, self._env, at)])
        self._adopt(tensor, stored)
        over = variables(copy.shape)
        element = stored.at(_reshaped(indices_of(over), copy.shape, kind.shape))
        self._copies[tensor], self.loop.copies[tensor] = self._view(element, over), stored
        self.loop.matrices.append(stored)
        self.loop.stored.append(stored)

    def _add_result(self, tensor: Computed) -> None:
        copy = self._copies[tensor]
        if copy.origin.op not in PRODUCTS:  # others may read it, in its own layout
            self._adopt(tensor, copy := build.with_strides(copy, copy.strides))
        over = variables(copy.shape)
        view = self._view(tensor.at(self._whole(tensor, self._rows.members[tensor], over)), over)
        self._body.outputs.append(copy)
        self.loop.written[copy] = self._window(view)
        self.outputs.append(tensor)

    def _add_total(self, tensor: Computed) -> None:
        (total,), rows, origin = tensor.reductions, self._rows.totals[tensor], tensor.origin
        extents, others = [var.extent for var in rows], [x for x in total.over if x not in rows]

        def reduced(at: Sequence[Index], over: Sequence[Var] = others) -> Reduce:
            terms = map(Rewriter(dict(zip(rows, at, strict=True))).expr, total.args)
            return Reduce(total.reducer, tuple(x for x in over if x.extent != 1), (*terms,), False)

        if self._has_passes and not total.free:  # the kernel for the rows leaves a part for each
            parts = define(self._env, tensor.device, extents, reduced)
            parts.origin, parts.serial = origin, tensor.serial
            self._rows.members[parts] = tuple(range(len(rows)))
            self._add_member(parts)
            self._add_result(parts)
            merger = total.reducer.merged_by or total.reducer
            self.finished[tensor] = Reduce(merger, (*rows,), (parts.at(indices_of(rows)),), False)
            return
        start, count = self._cut(extents)
        row, kind = Var(count), replace(tensor.type, dtype=TORCH_DTYPES[total.dtype])
        over = [row if var is rows[0] else var for var in total.over if var not in rows[1:]]
        body = Rewriter(after=self._inward).expr(
            reduced(unflatten(row.index + start, extents), over)
        )
        part: Tensor = Computed(self._env, kind, tensor.over, body)
        self._adopt(tensor, part)
        node, result, adding = part.origin, origin.result, None
        output = tensor if tensor.body is total else Stored(self._env, kind)
        if origin.op in _ADDING and product_of(tensor):
            factors: Any = self._operand(origin.args[0], -1), self._operand(origin.args[1], -2)
            may_round = result.dtype is torch.bfloat16  # in float16, a part might overflow alone
            most = _MOST_ROUNDINGS * self.loop.step
            if result is tensor or (may_round and self._env.at_most(self.loop.units, most)):
                output, adding = result, _ADDING[origin.op]
            elif origin.op is aten.mm.default and kind.device.type != "cpu":
                adding, factors = aten.addmm.dtype, (*factors, kind.dtype)
            elif may_round:
                part = build.converted(part, result.dtype)
                node.op, node.args, node.result, part.origin = origin.op, factors, part, node
            del self._nodes[origin]
        old, later = self._window(output), position(self._is_later).ne(0)
        if adding:
            new = plus_scaled(old, part, beta=self._is_later)
            node.op, node.args, node.kwargs = adding, (old, *factors), {"beta": self._is_later}
            node.result, new.origin = new, node
        else:
            prim = combiner(total.reducer)
            merged = lambda a, b: where(later, apply(prim, a, widen(b)), widen(b))
            self._adopt(tensor, new := build.elementwise(merged, old, part, strides=kind.strides))
        if isinstance(output, Stored):
            self.finished[tensor] = output.at(indices_of(tensor.over))
        self.outputs.append(output)
        self._body.mutations.append(Mutation(old, new))


def _formula(x: Computed, at: Sequence[Index]) -> Expr:
    return Rewriter(dict(zip(x.over, at, strict=True))).expr(x.body)


def _reshaped(at: list[Index], old: Sequence[Size], new: Sequence[Size]) -> Sequence[Index]:
    return at if old == new else unflatten(flatten(at, old), new)


def _picked(matrix: Tensor, at: list[Index], mask: Expr, rows: int) -> Expr:
    """Read a matrix. A row's one element is found by a pass, which may then overwrite the row."""
    dim = max({*range(matrix.ndim)} - {rows}, key=lambda n: matrix.env.estimate(matrix.shape[n]))
    others = {var for index in (*at[:dim], *at[dim + 1 :]) for var in index.free}
    if not (others >= at[dim].free and matrix.element.is_float):
        return matrix.at(at, mask)
    column = Var(matrix.shape[dim])
    width = I32 if matrix.env.at_most(column.extent, I32.highest, False) else I64
    is_wanted = position(column.index).to(width).eq(position(at[dim]).to(width))
    element = widen(matrix.at([*at[:dim], column.index, *at[dim + 1 :]], mask))
    return Reduce(MAX, (column,), (where(is_wanted, element, -math.inf),), False).to(matrix.element)
