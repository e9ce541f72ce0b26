"""The values of the typed graph.

A tensor is either in memory already (`Stored`), a formula over its indices (`Computed`), an index
map onto another tensor (`View`), or a sequence of writes (`Assembled`). Formulas refer to other
tensors through `Read`; fusion later turns each read into a load or into the tensor's own formula.

Beside tensors, an argument can be None, a Python constant, a size, a `Scalar`, an `Opaque` or a
list of these.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import torch

from dynabackend.graph.tables import Table
from dynabackend.shapes.env import SizeEnv
from dynabackend.shapes.types import KERNEL_DTYPES, Shape, TensorType
from dynabackend_codegen.ir.dtypes import DType
from dynabackend_codegen.ir.expr import FALSE, TRUE, Arranged, Expr, Position, Reduce, const, less
from dynabackend_codegen.ir.index import Index, Var, as_index, dot
from dynabackend_codegen.ir.interning import next_serial
from dynabackend_codegen.ir.kernel import StoreMode
from dynabackend_codegen.ir.sizes import Size
from dynabackend_codegen.ir.traversal import Rewriter, postorder


class Opaque:
    """A run-time object that is only passed along: a token, a sparse tensor, a generator."""


class Tensor:
    # What defines it, which is nothing for a tensor that is in memory already.
    nodes: Sequence[Expr] = ()
    reads: Sequence[Read] = ()
    reductions: Sequence[Reduce] = ()
    table: Table | None = None  # if its formula gives several elements together
    # It is used after an in-place op, which may have changed what it was made from.
    is_sealed = False

    def __init__(self, env: SizeEnv, type: TensorType) -> None:
        self.env = env
        self.type = type
        self.update: Update | None = None  # if it is another tensor with some elements replaced
        self.serial: int | Fraction = next_serial()  # later than that of every tensor it reads
        self._origin: Callable[[], Any] = lambda: None
        self.is_frozen = False  # it comes from parameters alone, and `freeze` says that they stay

    @property
    def origin(self) -> Any:
        """The graph node that made it."""
        return self._origin()

    @origin.setter
    def origin(self, node: Any) -> None:
        # A strong reference would close a cycle through the table of interned expressions.
        self._origin = weakref.ref(node)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def strides(self) -> Shape:
        return self.type.strides

    @property
    def dtype(self) -> torch.dtype:
        return self.type.dtype

    @property
    def device(self) -> torch.device:
        return self.type.device

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def element(self) -> DType:
        return KERNEL_DTYPES[self.type.dtype]

    @property
    def base(self) -> Tensor:
        """The tensor whose memory this one uses."""
        return self

    @property
    def offset(self) -> Size:
        """In elements, from the first element of `base`."""
        return 0

    @cached_property
    def estimated_numel(self) -> int:
        return self.env.estimate(self.type.numel)

    @property
    def periods(self) -> tuple[int, ...]:
        """How many elements along each dim are computed together."""
        return self.table.periods if self.table else (1,) * self.ndim

    def at(self, indices: Sequence[Index | Size], mask: Expr = TRUE) -> Expr:
        """The element at `indices`, which must be in bounds wherever `mask` holds."""
        if mask is FALSE or 0 in self.shape:
            return const(0, self.element)
        located = tuple(
            as_index(0 if size == 1 else index)
            for index, size in zip(indices, self.shape, strict=True)
        )
        if mask is not TRUE and all(
            not index.values and index.within(size)
            for index, size in zip(located, self.shape, strict=True)
        ):
            mask = TRUE
        return self._element_at(located, mask)

    def _element_at(self, indices: tuple[Index, ...], mask: Expr) -> Expr:
        return Read(self, indices, mask)

    def become(self, other: Stored | Computed | Assembled) -> None:
        """Take the kind and the definition of `other`. Formulas refer to tensors by identity."""
        kept = {name: getattr(self, name) for name in ("serial", "_origin", "update", "is_sealed")}
        self.__class__, self.__dict__ = type(other), other.__dict__ | kept

    def __repr__(self) -> str:
        return f"{type(self).__name__.lower()}{self.serial}: {self.type}"


class Read(Expr):
    """An element of a tensor that is not a view. Build one with `Tensor.at`."""

    tensor: Tensor
    at: tuple[Index, ...]
    mask: Expr

    def _derive(self) -> None:
        self._describe(self.tensor.element, () if self.mask is TRUE else (self.mask,), *self.at)

    def rebuild(self, new: Rewriter) -> Expr:
        at, mask = [new.index(index) for index in self.at], new.expr(self.mask)
        if any(isinstance(x, InRange) for x in self.operands) and not any(x.values for x in at):
            # All the windows around an element then share one read of it, whichever of them exist.
            mask = FALSE if mask is FALSE else TRUE
            for index, size in zip(at, self.tensor.shape, strict=True):
                mask &= less(-1, index) & less(index, size)
        return self.tensor.at(at, mask)


class InRange(Position):
    """An index that stays one atom until fusion ends. Build one with `in_range`."""

    index: Index

    def rebuild(self, new: Rewriter) -> Expr:
        return InRange(new.index(self.index))

    def as_index(self, limit: Size) -> Index:
        return Expr.as_index(self, limit)


def in_range(index: Index, size: Size) -> Index:
    """Return an index that a mask keeps within `range(size)`, so that reshapes of it cancel."""
    return index if index.within(size) else InRange(index).as_index(size)


class Stored(Tensor):
    """An input, a constant or the result of a call."""


class Produced(Stored):
    """An output of a `graph.recurrence.Recurrence`."""

    def __init__(self, env: SizeEnv, type: TensorType, loop: Any) -> None:
        super().__init__(env, type)
        self.loop = loop


class View(Tensor):
    """`source[indices]` as a function of `over`, and also a strided window on the same memory."""

    def __init__(
        self,
        source: Tensor,
        type: TensorType,
        offset: Size,
        over: Sequence[Var],
        indices: Sequence[Index],
    ) -> None:
        super().__init__(source.env, type)
        self._base = source.base
        self._offset = offset
        self._over = tuple(over)
        self._indices = source.locate(indices) if isinstance(source, View) else tuple(indices)
        self.is_autograd_view = True  # as a result, it has a `_base`
        self.index_length = sum(index.length for index in self._indices)

    @property
    def base(self) -> Tensor:
        return self._base

    @property
    def offset(self) -> Size:
        return self._offset

    def locate(self, indices: Sequence[Index]) -> tuple[Index, ...]:
        """The same element's indices in `base`."""
        variables = dict(zip(self._over, indices, strict=True))
        return tuple(index.substitute(variables) for index in self._indices)

    def _element_at(self, indices: tuple[Index, ...], mask: Expr) -> Expr:
        return self._base.at(self.locate(indices), mask)


class Computed(Tensor):
    """A tensor whose element at `over`, one variable for each dim, is `body`. It is dense."""

    def __init__(self, env: SizeEnv, type: TensorType, over: Sequence[Var], body: Expr) -> None:
        super().__init__(env, type)
        if body.dtype is not self.element:
            raise TypeError(f"a formula of type {body.dtype} cannot define {type}")
        self.over = tuple(over)
        self.define(body)

    def define(self, body: Expr) -> None:
        """Set the formula. Planning may replace it by one with equal values."""
        self.body, self.table = body, None
        self.nodes = postorder([body])
        self.reads = [node for node in self.nodes if isinstance(node, Read)]
        self.reductions = [node for node in self.nodes if isinstance(node, Reduce)]
        # The variables that run along a row that it sorts. All their values share the work of that.
        arranged = (node for node in self.reductions if isinstance(node, Arranged))
        self.ranks = {var for node in arranged for var in node.free - node.rows}
        self.is_frozen = bool(self.reads) and all(read.tensor.is_frozen for read in self.reads)

    def formula_at(self, indices: Sequence[Index], value: Expr | None = None) -> Expr:
        """Return its formula, or another `value` over its variables, at some indices."""
        new = Rewriter(dict(zip(self.over, indices, strict=True)))
        return new.expr(self.body if value is None else value)

    def tabulate(self, table: Table) -> None:
        self.define(table.formula([var.index for var in self.over]))
        self.table = table if len(table.entries) > 1 else None


@dataclass(frozen=True)
class Write:
    """`tensor[at] = value` for all values of `over`, outermost first."""

    over: tuple[Var, ...]
    at: tuple[Index, ...]
    value: Expr
    mode: StoreMode = StoreMode.ONCE

    @property
    def operands(self) -> list[Expr]:
        return [self.value, *(value for index in self.at for value in index.values)]


@dataclass(frozen=True)
class Update:
    """A tensor's values as those of `under` after `writes`, which index the base of `under`."""

    under: Tensor
    writes: tuple[Write, ...]


class Assembled(Tensor):
    """The result of some writes, made in order, that cover all that is read of it.

    Scatters, scans and long concatenations take this form. It is always stored, with dense strides.
    """

    def __init__(self, env: SizeEnv, type: TensorType, writes: Sequence[Write]) -> None:
        super().__init__(env, type)
        self.writes = tuple(writes)
        self.nodes = postorder(operand for write in writes for operand in write.operands)
        self.reads = [node for node in self.nodes if isinstance(node, Read)]


def writes_of(tensor: Tensor) -> Sequence[Write]:
    """Return the writes that would give a tensor its elements. A formula needs only one."""
    if isinstance(tensor, Computed):
        return [Write(tensor.over, tuple(var.index for var in tensor.over), tensor.body)]
    return tensor.writes if isinstance(tensor, Assembled) else ()


def is_same(x: Tensor, y: Tensor) -> bool:
    """Return whether two tensors are the same elements of one base."""
    at = [Var(size).index for size in x.shape]
    return x.shape == y.shape and x.at(at) is y.at(at)


def original(x: Tensor) -> Tensor:
    """Return the tensor behind any copies and views of `x` that change nothing."""
    while True:
        if isinstance(x, View) and x.strides == x.base.strides and is_same(x, x.base):
            x = x.base
        elif isinstance(x, Computed) and isinstance(x.body, Read) and _is_copy(x, x.body):
            x = x.body.tensor
        else:
            return x


def _is_copy(x: Computed, read: Read) -> bool:
    source, at = read.tensor, [var.index for var in x.over]
    is_whole = source.shape == x.shape and read is source.at(at)
    return is_whole and not x.is_sealed and dot(at, source.strides) is dot(at, x.strides)
