"""Lowers views. Each is an index map for fusion, and sizes, strides and an offset elsewhere."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.graph import map_leaves
from dynabackend.graph.values import Stored, Tensor, View
from dynabackend.ops.build import broadcast_indices, indices_of, variables, with_strides
from dynabackend.ops.operands import require_dims, require_rank
from dynabackend.ops.registry import LOWERINGS, aten, lowers
from dynabackend.shapes.env import ceil_divide, floor_divide
from dynabackend.shapes.layout import (
    broadcast_strides,
    contiguous_strides,
    is_dense,
    memory_order,
    wrap_dim,
    wrap_dims,
)
from dynabackend.shapes.types import Shape
from dynabackend.torch_api.ops import overload_name
from dynabackend_codegen.ir.index import LONGEST_INDEX, Index, as_index, dot, flatten, unflatten
from dynabackend_codegen.ir.sizes import Size, normal, product

END = torch.iinfo(torch.int64).max


def view_of(
    x: Tensor,
    shape: Sequence[Size],
    strides: Sequence[Size],
    locate: Callable[[list[Index]], Sequence[Index | Size]],
    shift: Size = 0,
) -> View:
    """Build the view whose element at `indices` is that of `x` at `locate(indices)`."""
    over = variables(shape)
    layout = replace(x.type, shape=tuple(map(normal, shape)), strides=tuple(map(normal, strides)))
    indices = [as_index(index) for index in locate(indices_of(over))]
    view = View(x, layout, normal(x.offset + shift), over, indices)
    if view.index_length > LONGEST_INDEX:
        raise Unsupported("its index arithmetic would be too long")
    return view


def replaced(items: Sequence[Size], dim: int, *new: Size) -> list[Size]:
    return [*items[:dim], *new, *items[dim + 1 :]]


def _existing_dim(x: Tensor, dim: int) -> int:
    require_dims(x, 1)
    return wrap_dim(dim, x.ndim)


@lowers(aten.alias, aten.detach, aten.lift_fresh, torch.ops.prims.view_of)
def alias(x: Tensor) -> View:
    return view_of(x, x.shape, x.strides, lambda indices: indices)


def _along(x: Tensor, dims: Sequence[int]) -> View:
    """View some dims in a new order, at index 0 of the others."""
    shape, strides = [x.shape[dim] for dim in dims], [x.strides[dim] for dim in dims]
    locate = lambda at: [at[dims.index(dim)] if dim in dims else 0 for dim in range(x.ndim)]
    return view_of(x, shape, strides, locate)


@lowers(aten.permute)
def permute(x: Tensor, dims: Sequence[int]) -> View:
    require_rank(x, len(order := wrap_dims(dims, x.ndim)))
    return _along(x, order)


@lowers(aten.transpose)
def transpose(x: Tensor, dim0: int, dim1: int) -> View:
    a, b = wrap_dim(dim0, x.ndim), wrap_dim(dim1, x.ndim)
    return permute(x, [{a: b, b: a}.get(dim, dim) for dim in range(x.ndim)])


@lowers(aten.t)
def t(x: Tensor) -> View:
    require_rank(x, 0, 1, 2)
    return transpose(x, 0, -1)


@lowers(aten.expand)
def expand(x: Tensor, size: Sequence[Size], *, implicit: bool = False) -> View:
    added = len(size) - x.ndim
    if added < 0:
        raise Unsupported("expand cannot drop dims")
    shape = list(size)
    for dim, own in enumerate(x.shape, added):
        if shape[dim] == -1:
            shape[dim] = own
        elif not x.env.is_one(own):
            shape[dim] = x.env.unify(own, shape[dim])
    if any(x.env.less(n, 0, if_unknown=False) for n in shape):
        raise Unsupported("a size is negative")
    strides = list(broadcast_strides(x.env, x.type, tuple(shape)))
    for dim in reversed(range(added if x.ndim else 0)):
        if shape[dim] == 1:
            strides[dim] = shape[dim + 1] * strides[dim + 1]
    return view_of(x, shape, strides, partial(broadcast_indices, x))


@lowers(aten.unsqueeze)
def unsqueeze(x: Tensor, dim: int) -> View:
    dim = wrap_dim(dim, x.ndim + 1)
    stride = x.shape[dim] * x.strides[dim] if dim < x.ndim else 1
    shape, strides = list(x.shape), list(x.strides)
    shape.insert(dim, 1)
    strides.insert(dim, stride)
    return view_of(x, shape, strides, lambda at: replaced(at, dim))


@lowers(aten.squeeze)
def squeeze(x: Tensor, dim: int | Sequence[int] | None = None) -> View:
    dims = range(x.ndim) if dim is None else wrap_dims(dim, x.ndim)
    return _along(x, [d for d in range(x.ndim) if d not in dims or not x.env.equal(x.shape[d], 1)])


def narrow(x: Tensor, dim: int, start: Size, length: Size, step: Size = 1) -> View:
    """View `length` elements from `start`, which the caller knows to be in bounds."""
    return view_of(
        x,
        replaced(x.shape, dim, length),
        replaced(x.strides, dim, x.strides[dim] * step),
        lambda at: replaced(at, dim, at[dim] * step + start),
        start * x.strides[dim],
    )


def slice_range(
    x: Tensor, dim: int, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> tuple[Size, Size, Size]:
    """Return the first position, the length and the step of a Python slice of `x` along `dim`."""
    env, size = x.env, x.shape[dim]
    if not env.less(0, step):
        raise Unsupported("the step of a slice must be positive")

    def clamp(bound: Size, least: Size) -> Size:
        if bound == END:
            return size
        if env.less(bound, 0):
            bound = normal(bound + size)
        if env.hint(normal(bound - size)) is None or env.hint(normal(bound - least)) is None:
            return env.maximum(env.minimum(bound, size), least)
        return least if env.less(bound, least) else bound if env.at_most(bound, size) else size

    first = clamp(start or 0, 0)
    stop = clamp(END if end is None else end, first)
    return first, ceil_divide(normal(stop - first), step), step


@lowers(aten.slice.Tensor)
def slice_(x: Tensor, dim: int = 0, *bounds: Size | None) -> View:
    dim = _existing_dim(x, dim)
    return narrow(x, dim, *slice_range(x, dim, *bounds))


def wrap_position(x: Tensor, dim: int, index: Size) -> Size:
    """Check a position along `dim` against the bounds, and count it from the front."""
    if x.env.less(index, 0):
        index = normal(index + x.shape[dim])
    if x.env.less(index, 0) or x.env.at_most(x.shape[dim], index):
        raise Unsupported("the index is out of range")
    return index


@lowers(aten.select.int)
def select(x: Tensor, dim: int, index: Size) -> View:
    dim = _existing_dim(x, dim)
    return _along(narrow(x, dim, wrap_position(x, dim, index), 1), replaced(range(x.ndim), dim))


@lowers(aten.unbind)
def unbind(x: Tensor, dim: int = 0) -> list[View]:
    return [select(x, dim, i) for i in range(x.env.constant(x.shape[_existing_dim(x, dim)]))]


@lowers(aten.split_with_sizes, aten.unsafe_split_with_sizes)
def split_with_sizes(x: Tensor, split_sizes: Sequence[Size], dim: int = 0) -> list[View]:
    dim = _existing_dim(x, dim)
    pieces, start = [], 0
    for length in split_sizes:
        if x.env.less(length, 0):
            raise Unsupported("a piece has a negative length")
        pieces.append(narrow(x, dim, start, length))
        start = normal(start + length)
    x.env.unify(start, x.shape[dim])
    return pieces


@lowers(aten.split.Tensor, aten.unsafe_split.Tensor)
def split(x: Tensor, split_size: Size, dim: int = 0) -> list[View]:
    size = x.shape[_existing_dim(x, dim)]
    if x.env.equal(size, 0) or x.env.at_most(split_size, 0):
        return split_with_sizes(x, [x.env.minimum(size, split_size)], dim)
    whole = x.env.constant(ceil_divide(size, split_size)) - 1
    return split_with_sizes(x, [split_size] * whole + [normal(size - whole * split_size)], dim)


@lowers(aten.diagonal)
def diagonal(x: Tensor, offset: Size = 0, dim1: int = 0, dim2: int = 1) -> View:
    env = x.env
    require_dims(x, 2)
    a, b = wrap_dims([dim1, dim2], x.ndim)
    starts = {a: 0, b: offset} if env.at_most(0, offset) else {a: -offset, b: 0}
    length = env.maximum(env.minimum(x.shape[a] - starts[a], x.shape[b] - starts[b]), 0)
    rest = [dim for dim in range(x.ndim) if dim not in starts]
    return view_of(
        x,
        [*(x.shape[dim] for dim in rest), length],
        [*(x.strides[dim] for dim in rest), x.strides[a] + x.strides[b]],
        lambda at: [
            at[-1] + starts[d] if d in starts else at[rest.index(d)] for d in range(x.ndim)
        ],
        0 if env.equal(length, 0) else starts[a] * x.strides[a] + starts[b] * x.strides[b],
    )


@lowers(aten.unfold)
def unfold(x: Tensor, dimension: int, size: Size, step: Size) -> View:
    dim = _existing_dim(x, dimension)
    if x.env.less(size, 0) or x.env.less(x.shape[dim], size) or x.env.at_most(step, 0):
        raise Unsupported("the window does not fit")
    return view_of(
        x,
        [*replaced(x.shape, dim, floor_divide(x.shape[dim] - size, step) + 1), size],
        [*replaced(x.strides, dim, x.strides[dim] * step), x.strides[dim]],
        lambda at: replaced(at[:-1], dim, at[dim] * step + at[-1]),
    )


@lowers(aten.view.default, aten._unsafe_view, aten.reshape)
def reshape(x: Tensor, size: Sequence[Size]) -> View:
    """Return a view of `x` if its strides allow one, else a view of a contiguous copy."""
    shape = _resolve_wildcard(x, size)
    if 0 in shape or 0 in x.shape:
        kept = x.strides if shape == x.shape else contiguous_strides(shape)
        return view_of(x, shape, kept, lambda at: [0] * x.ndim)
    groups = _matching_groups(x, shape)
    strides = _viewed_strides(x, shape, groups)
    if strides is None:
        x, strides = with_strides(x), contiguous_strides(shape)

    def locate(at: list[Index]) -> list[Index]:
        located = [as_index(0)] * x.ndim
        for old, new in groups:
            flat = flatten([at[dim] for dim in new], [shape[dim] for dim in new])
            for dim, index in zip(old, unflatten(flat, [x.shape[d] for d in old]), strict=True):
                located[dim] = index
        return located

    return view_of(x, shape, strides, locate)


def _resolve_wildcard(x: Tensor, size: Sequence[Size]) -> Shape:
    known = product(n for n in size if n != -1)
    if list(size).count(-1) > 1 or (known == 0 and -1 in size):
        raise Unsupported("the size to infer is ambiguous")
    shape = tuple(floor_divide(x.type.numel, known) if n == -1 else normal(n) for n in size)
    if any(x.env.less(n, 0, if_unknown=False) for n in shape):
        raise Unsupported("a size is negative")
    x.env.unify(product(shape), x.type.numel)
    return shape


Groups = list[tuple[list[int], list[int]]]


def _matching_groups(x: Tensor, shape: Shape) -> Groups:
    """Pair the shortest runs of old and new dims with equal products, ignoring dims of size 1."""
    env = x.env
    old = [dim for dim in range(x.ndim) if not env.is_one(x.shape[dim])]
    new = [dim for dim in range(len(shape)) if not env.is_one(shape[dim])]
    groups: Groups = []
    while old and new:
        ours, theirs = [old.pop(0)], [new.pop(0)]
        while old or new:
            have, want = product(x.shape[d] for d in ours), product(shape[d] for d in theirs)
            if old and new and env.equal(have, want, if_unknown=False):
                break
            if old and (not new or env.estimate(have) <= env.estimate(want)):
                ours.append(old.pop(0))
            else:
                theirs.append(new.pop(0))
        groups.append((ours, theirs))
    return groups


def _viewed_strides(x: Tensor, shape: Shape, groups: Groups) -> Shape | None:
    innermost: dict[int, Size] = {}
    for old, new in groups:
        for outer, inner in pairwise(old):
            span = x.strides[inner] * x.shape[inner]
            if not x.env.equal(x.strides[outer], span, if_unknown=False):
                return None
        innermost[new[-1]] = x.strides[old[-1]]
    strides: list[Size] = []
    step = x.strides[-1] if x.ndim else 1
    for dim in reversed(range(len(shape))):
        strides.append(innermost.get(dim, step))
        step = normal(strides[-1] * shape[dim])
    return tuple(reversed(strides))


@lowers(aten.as_strided)
def as_strided(
    x: Tensor, size: Sequence[Size], stride: Sequence[Size], storage_offset: Size | None = None
) -> View:
    base, env = x.base, x.env
    # Where a tensor that we did not allocate starts in its storage is not known.
    if isinstance(base, Stored) and (storage_offset is not None or not is_dense(env, base.type)):
        raise Unsupported("it may reach memory outside the tensor")
    if len(size) != len(stride):
        raise Unsupported("each size needs a stride")
    offset = x.offset if storage_offset is None else storage_offset
    last = offset + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    if any(env.less(n, 0) for n in (offset, *size, *stride)) or env.at_most(base.type.numel, last):
        raise Unsupported("it reaches outside the storage")
    order = memory_order(env, base.type)

    def locate(at: list[Index]) -> list[Index]:
        in_memory = unflatten(dot(at, stride) + offset, [base.shape[dim] for dim in order])
        return [in_memory[order.index(dim)] for dim in range(base.ndim)]

    return view_of(base, size, stride, locate, offset)


@lowers(aten.narrow_copy)
def narrow_copy(x: Tensor, dim: int, start: Size, length: Size) -> Tensor:
    dim, env = _existing_dim(x, dim), x.env
    start = normal(start + x.shape[dim]) if env.less(start, 0) else start
    if env.less(start, 0) or env.less(length, 0) or env.less(x.shape[dim], start + length):
        raise Unsupported("the range is out of bounds")
    return _copy_of(narrow, x, dim, start, length)


def _copy_of(view: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return map_leaves(with_strides, view(*args, **kwargs))


# Each view above has a twin, such as `permute_copy`, that returns a contiguous copy.
for _view, _lowering in list(LOWERINGS.items()):
    if getattr(_lowering.function, "__module__", None) == __name__:
        _twins = getattr(aten, f"{_view.overloadpacket.__name__}_copy", None)
        _twin = getattr(_twins, overload_name(_view), None)
        if _twin is not None and _view is not aten.lift_fresh.default:
            lowers(_twin)(partial(_copy_of, _lowering.function))
