"""Lowerings are built from these helpers for formulas, elementwise maps and reductions.

Nothing here promotes types or rounds; `ops.promotion` does that. Each tensor made here is a point
at which fusion may store, so make one for each value that is shared or broadcast.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from dynabackend.errors import Unsupported
from dynabackend.graph.tables import Entries, Table
from dynabackend.graph.values import Computed, Tensor, Write
from dynabackend.shapes.env import Scalar, SizeEnv, is_size
from dynabackend.shapes.layout import (
    broadcast_shapes,
    contiguous_strides,
    elementwise_strides,
    memory_order,
)
from dynabackend.shapes.types import KERNEL_DTYPES, TORCH_DTYPES, Shape, TensorType
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.dtypes import BOOL, F32, F64, I64, DType
from dynabackend_codegen.ir.expr import Argument, Expr, Reduce, const, position
from dynabackend_codegen.ir.index import Index, Var, as_index
from dynabackend_codegen.ir.sizes import Size, normal
from dynabackend_codegen.ir.state import Reducer

Formula = Callable[[list[Index]], Expr]


def kernel_dtype(dtype: torch.dtype) -> DType:
    if dtype not in KERNEL_DTYPES:
        raise Unsupported(f"no kernels are generated for {dtype}")
    return KERNEL_DTYPES[dtype]


def variables(shape: Sequence[Size]) -> list[Var]:
    return [Var(size) for size in shape]


def indices_of(over: Sequence[Var]) -> list[Index]:
    return [var.index for var in over]


def define(
    env: SizeEnv,
    device: torch.device,
    shape: Sequence[Size],
    formula: Formula,
    strides: Shape | None = None,
) -> Computed:
    """Build the tensor of `formula(indices)`. It is contiguous unless `strides` are given."""
    over = variables(shape)
    body = formula(indices_of(over))
    sizes = tuple(normal(size) for size in shape)
    strides = contiguous_strides(sizes) if strides is None else strides
    return Computed(env, TensorType(sizes, strides, TORCH_DTYPES[body.dtype], device), over, body)


def tabulate(
    like: Tensor,
    shape: Sequence[Size],
    periods: tuple[int, ...],
    entries: Callable[[list[Index]], Entries],
    strides: Shape | None = None,
    dtype: DType | None = None,
) -> Computed:
    """Build a tensor from the `entries` of the group at some indices, as `Table` describes."""
    if 0 in periods:
        zero = const(0, dtype or like.element)
        return define(like.env, like.device, shape, lambda _: zero, strides)
    tables: list[Table] = []

    def formula(at: list[Index]) -> Expr:
        tables.append(Table(periods, entries(at)))
        return next(iter(tables[0].entries.values()))

    tensor = define(like.env, like.device, shape, formula, strides)
    tensor.tabulate(tables[0])
    return tensor


def zeros(like: Tensor, shape: Sequence[Size], dtype: DType | None = None) -> Computed:
    return define(like.env, like.device, shape, lambda _: const(0, dtype or like.element))


def with_strides(x: Tensor, strides: Shape | None = None) -> Computed:
    """Return a copy of `x` with other dense strides, or a contiguous one. Fusion makes it free."""
    return define(x.env, x.device, x.shape, x.at, strides)


def contiguous(x: Tensor) -> Tensor:
    return x if x.strides == contiguous_strides(x.shape) else with_strides(x)


def broadcast_indices(x: Tensor, indices: Sequence[Index]) -> list[Index]:
    """Map `indices` of a shape that `x` broadcasts to, to those of `x`."""
    own = indices[len(indices) - x.ndim :]
    return [as_index(0) if x.env.is_one(n) else i for i, n in zip(own, x.shape, strict=True)]


def broadcast_at(x: Tensor, indices: Sequence[Index]) -> Expr:
    return x.at(broadcast_indices(x, indices))


def elementwise(
    formula: Callable[..., Expr], *operands: Tensor, strides: Shape | None = None
) -> Computed:
    """Map `formula` over the broadcast operands, laying the result out as TensorIterator does."""
    env = operands[0].env
    shape = broadcast_shapes(env, *(x.shape for x in operands))
    if strides is None:
        strides = elementwise_strides(env, shape, [x.type for x in operands])
    # A 0-D CPU tensor may stand beside tensors of any device.
    device = next((x.device for x in operands if x.device.type != "cpu"), operands[0].device)
    element = lambda indices: formula(*(broadcast_at(x, indices) for x in operands))
    return define(env, device, shape, element, strides)


def converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else elementwise(lambda v: v.to(kernel_dtype(dtype)), x)


def widen(value: Expr) -> Expr:
    """Convert a half-precision value to float32, and leave any other as it is."""
    return value.to(F32) if value.dtype.is_half else value


def reduction(
    reducer: Reducer,
    dims: Sequence[int],
    *operands: Tensor,
    term: Callable[..., Expr | tuple[Expr, ...]] | None = None,
    keepdim: bool = False,
    pick: int = 0,
) -> Computed:
    """Reduce the broadcast operands over the non-negative `dims`, to a contiguous result.

    `term` maps the operands' elements to the reducer's arguments, by default the elements,
    widened. An arg-reduction gets its positions added, in row-major order of the sorted `dims`.
    `pick` chooses among the results of a row that has several.
    """
    first = operands[0]
    env = first.env
    shape = broadcast_shapes(env, *(x.shape for x in operands))
    layout = replace(
        first.type, shape=shape, strides=elementwise_strides(env, shape, [x.type for x in operands])
    )
    bound = {dim: Var(shape[dim]) for dim in memory_order(env, layout) if dim in dims}

    def formula(indices: list[Index]) -> Expr:
        kept = iter(i for dim, i in enumerate(indices) if not (keepdim and dim in bound))
        full = [bound[dim].index if dim in bound else next(kept) for dim in range(len(shape))]
        elements = [broadcast_at(x, full) for x in operands]
        terms = term(*elements) if term else tuple(map(widen, elements))
        args = terms if isinstance(terms, tuple) else (terms,)
        if reducer in (reducers.ARGMAX, reducers.ARGMIN):
            place = as_index(0)
            for dim in sorted(bound):
                place = place * shape[dim] + full[dim]
            args += (position(place),)
        over = tuple(var for var in bound.values() if var.extent != 1)
        return Reduce(reducer, over, args, False, pick)

    sizes = [1 if dim in bound else n for dim, n in enumerate(shape) if keepdim or dim not in bound]
    return define(env, first.device, sizes, formula)


def whole_write(like: TensorType, env: SizeEnv, formula: Formula) -> Write:
    """Return the write that sets every element of a tensor, in memory order."""
    over = variables(like.shape)
    indices = indices_of(over)
    return Write(
        tuple(over[dim] for dim in memory_order(env, like)), tuple(indices), formula(indices)
    )


def scalar(value: Any, dtype: DType) -> Expr:
    """Convert a Python number, a size or a run-time `Scalar` to `dtype`, as C++ would."""
    if isinstance(value, Scalar):
        return Argument(value.name, F64).to(dtype)
    if isinstance(value, bool):
        return const(value, BOOL).to(dtype)
    if isinstance(value, float):
        return const(value, F64).to(dtype)
    if type(value) is int and not I64.lowest <= value <= I64.highest:
        raise Unsupported(f"{value} does not fit in int64")
    if is_size(value):
        return position(value).to(dtype)
    raise Unsupported(f"no kernels are generated for {type(value).__name__} scalars")
