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
from functools import cached_property
from typing import Any

import torch

from dynabackend.shapes.env import SizeEnv
from dynabackend.shapes.types import KERNEL_DTYPES, Shape, TensorType
from dynabackend_codegen.ir.dtypes import DType
from dynabackend_codegen.ir.expr import FALSE, TRUE, Expr, Mapper, Reduce, const
from dynabackend_codegen.ir.index import Index, Var, as_index
from dynabackend_codegen.ir.interning import next_serial
from dynabackend_codegen.ir.kernel import StoreMode
from dynabackend_codegen.ir.sizes import Size, is_static, normal, product
from dynabackend_codegen.ir.traversal import postorder

# A value counts as pairwise if it is more than this many times the size of what it is made from.
PAIRWISE_GROWTH = 8


class Opaque:
    """A run-time object that is only passed along: a token, a sparse tensor, a generator."""


class Tensor:
    def __init__(self, env: SizeEnv, type: TensorType) -> None:
        self.env = env
        self.type = type
        self.serial = next_serial()  # later than that of every tensor it reads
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

    def __repr__(self) -> str:
        return f"{type(self).__name__.lower()}{self.serial}: {self.type}"


class Read(Expr):
    """An element of a tensor that is not a view. Build one with `Tensor.at`."""

    tensor: Tensor
    at: tuple[Index, ...]
    mask: Expr

    def _derive(self) -> None:
        self._describe(self.tensor.element, () if self.mask is TRUE else (self.mask,), *self.at)

    def rebuild(self, new: Mapper) -> Expr:
        return self.tensor.at([new.index(index) for index in self.at], new.expr(self.mask))


class Stored(Tensor):
    """An input, a constant or the result of a call."""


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
    """`body` as a function of `over`, one variable for each dim. Its strides are dense.

    `dense_product` marks a matrix product whose operands are best read from memory.
    """

    def __init__(self, env: SizeEnv, type: TensorType, over: Sequence[Var], body: Expr) -> None:
        super().__init__(env, type)
        if body.dtype is not self.element:
            raise TypeError(f"a formula of type {body.dtype} cannot define {type}")
        self.over = tuple(over)
        self.body = body
        self.nodes = postorder([body])
        self.reads = [node for node in self.nodes if isinstance(node, Read)]
        self.reductions = [node for node in self.nodes if isinstance(node, Reduce)]
        self.is_frozen = bool(self.reads) and all(read.tensor.is_frozen for read in self.reads)
        self.dense_product = False
        self.spans = self._find_spans()
        self.source_sizes = self._find_source_sizes()
        if self.reductions and any(self._is_within(size) for size in self.source_sizes):
            self.outer_spans = {frozenset(self.over)}  # it has shrunk back to the size of a source
            self.source_sizes = {type.numel}
        else:
            self.outer_spans = self.spans

    def _find_source_sizes(self) -> set[Size]:
        """The numbers of elements of the largest stored tensors behind this one."""
        sizes: set[Size] = set()
        for read in self.reads:
            source = read.tensor
            is_inlined = isinstance(source, Computed) and not source.dense_product
            sizes |= source.source_sizes if is_inlined else {source.type.numel}  # type: ignore[attr-defined]
        return set(sorted(sizes, key=lambda size: (-self.env.estimate(size), str(size)))[:4])

    def _is_within(self, size: Size) -> bool:
        """Whether this tensor is at most twice that size, whatever the symbols' values."""
        return self.env.proves_nonnegative(normal(2 * size - self.type.numel))

    def _find_spans(self) -> set[frozenset[Var]]:
        """For each stored tensor behind this one, the variables that it ranges over."""
        spans = {frozenset[Var]()}
        for read in self.reads:
            source = read.tensor
            if isinstance(source, Computed) and not source.dense_product:
                index_of = dict(zip(source.over, read.at, strict=True))
                for span in source.outer_spans:
                    used = [index_of[var].free for var in span if var in index_of]
                    spans.add(frozenset().union(*used))
            else:
                spans.add(read.free)
        return {span for span in spans if not any(span < other for other in spans)}

    def _outgrows_sources(self, variables: Sequence[Var]) -> bool:
        return all(
            not is_static(growth) or growth > PAIRWISE_GROWTH
            for span in self.spans
            for growth in [product(var.extent for var in variables if var not in span)]
        )

    @cached_property
    def is_pairwise(self) -> bool:
        """Whether it is an outer product of sorts: no stored tensor has all its indices."""
        is_outer = self.outer_spans is self.spans and not self.dense_product
        return is_outer and self._outgrows_sources(self.over)

    @cached_property
    def reduces_pairs(self) -> bool:
        """Whether it is a reduction of a pairwise value."""
        bound = [var for reduction in self.reductions for var in reduction.over]
        return (
            bool(bound) and not self.dense_product and self._outgrows_sources([*self.over, *bound])
        )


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


class Assembled(Tensor):
    """The result of some writes, made in order, that together cover it. It is always stored.

    Scatters, scans and long concatenations take this form. Its strides are dense.
    """

    def __init__(self, env: SizeEnv, type: TensorType, writes: Sequence[Write]) -> None:
        super().__init__(env, type)
        self.writes = tuple(writes)
        self.nodes = postorder(operand for write in writes for operand in write.operands)
        self.reads = [node for node in self.nodes if isinstance(node, Read)]
