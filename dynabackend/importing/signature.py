"""Records the types of a graph's inputs, which are all that the compiler reads from tracing."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch

from dynabackend.graph.values import Opaque, Stored
from dynabackend.shapes.env import SizeEnv
from dynabackend.shapes.layout import strides_in_order
from dynabackend.shapes.types import TensorType
from dynabackend.torch_api.core import FakeTensor, is_zero_tensor
from dynabackend.torch_api.symbols import expr_of, hint_of, is_ragged
from dynabackend_codegen.ir.sizes import UNKNOWN_SIZE_ESTIMATE, Size, normal

# A last dim this short (3 coordinates, say) is worth a variant in which it is a constant.
SHORT_EXTENT = 16
LARGE_EXTENT = 256


@dataclass(frozen=True)
class Source:
    """Says where a call gives a symbol's value: in an int, or in a tensor's size or stride."""

    position: int
    method: str | None = None
    dim: int = 0

    def read(self, args: Sequence[Any]) -> int:
        value = args[self.position]
        return value if self.method is None else getattr(value, self.method)(self.dim)

    def code(self, args: str) -> str:
        return f"{args}[{self.position}]" + (f".{self.method}({self.dim})" if self.method else "")


@dataclass(frozen=True)
class Inputs:
    """Holds the typed inputs and the size environment of one compilation."""

    env: SizeEnv
    values: list[Any]
    sources: dict[sympy.Symbol, Source]


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's elements are fully described by its sizes, strides and pointer."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter, FakeTensor)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_neg() or tensor.is_conj())
        and not is_zero_tensor(tensor)
    )


def expression(value: int | torch.SymInt) -> Size:
    """Return the expression of a symbolic int, without adding a guard on it."""
    return value if isinstance(value, int) else normal(expr_of(value))


class Signature:
    def __init__(self, examples: Sequence[Any], trusts_strides: bool = True) -> None:
        """Record the types of `examples`. Without `trusts_strides`, calls may have any strides."""
        self._sources: dict[sympy.Expr, Source] = {}
        self._traced_values: dict[sympy.Expr, Any] = {}
        self.types = [self._type_of(example) for example in examples]
        slots = [slot for item in enumerate(examples) for slot in self._integers(*item)]
        slots.sort(key=lambda slot: (not expression(slot[0]).is_Symbol, slot[1].method is not None))
        for value, source in slots:
            size = expression(value)
            # An expression whose symbols appear nowhere on their own is itself the unknown.
            if not self._is_known(size) and (trusts_strides or source.method != "stride"):
                self._add_unknown(size, source, value)
        for position, kind in enumerate(self.types):
            if isinstance(kind, TensorType) and not all(map(self._is_known, kind.strides)):
                self._accept_any_strides(position, examples[position])
        tensors = [kind for kind in self.types if isinstance(kind, TensorType)]
        self._dims = {size for kind in tensors for size in kind.shape}
        self._strides = {size for kind in tensors for size in kind.strides}
        self._feature_dims = {
            kind.shape[-1]
            for kind in tensors
            if len(kind.shape) > 1 and kind.dtype.is_floating_point
        }

    def with_layouts(self, orders: Sequence[Sequence[int] | None]) -> Signature:
        """Give the last inputs dense strides in these orders. A dim that is left out has 0."""
        other = copy.copy(self)
        other.types = types = list(self.types)
        for n, order in enumerate(orders, -len(orders)):
            if order is not None:
                types[n] = replace(types[n], strides=strides_in_order(types[n].shape, order))
        return other

    def _is_known(self, size: Size) -> bool:
        known = self._sources.keys()
        return isinstance(size, int) or size in known or size.free_symbols <= known

    def _add_unknown(self, unknown: sympy.Expr, source: Source, traced: int | torch.SymInt) -> None:
        self._sources[unknown] = source
        self._traced_values[unknown] = traced if isinstance(traced, int) else hint_of(traced)

    def _accept_any_strides(self, position: int, example: torch.Tensor) -> None:
        """Give every stride its own symbol, since a mix of actual and traced ones could overlap."""
        strides = tuple(sympy.Dummy(integer=True, nonnegative=True) for _ in example.shape)
        for dim, stride in enumerate(strides):
            self._add_unknown(stride, Source(position, "stride", dim), example.stride(dim))
        self.types[position] = replace(self.types[position], strides=strides)

    @staticmethod
    def _type_of(example: Any) -> Any:
        if isinstance(example, torch.Tensor) and is_plain(example):
            shape, strides = map(expression, example.shape), map(expression, example.stride())
            return TensorType(tuple(shape), tuple(strides), example.dtype, example.device)
        if isinstance(example, torch.SymInt) and not is_ragged(example):
            return expression(example)
        if isinstance(example, torch.SymFloat | torch.SymBool):
            return float if isinstance(example, torch.SymFloat) else bool
        return example if example is None or isinstance(example, int | float) else Opaque

    def _integers(self, position: int, example: Any) -> list[tuple[torch.SymInt, Source]]:
        found = []
        if isinstance(self.types[position], TensorType):
            for method in ("size", "stride"):
                values = enumerate(getattr(example, method)())
                found += [(value, Source(position, method, dim)) for dim, value in values]
        elif isinstance(self.types[position], sympy.Expr):
            found.append((example, Source(position)))
        return [slot for slot in found if type(expression(slot[0])) is not int]

    @property
    def traced_values(self) -> list[int] | None:
        """Return the values that the symbols had in tracing, or None if some depended on data."""
        values = list(self._traced_values.values())
        return None if None in values else [int(value) for value in values]  # type: ignore[arg-type]

    @property
    def likely_values(self) -> list[int]:
        """The unknowns' values while tracing, with a guess for those that depended on data."""
        return [
            UNKNOWN_SIZE_ESTIMATE if n is None else int(n) for n in self._traced_values.values()
        ]

    def values_in(self, args: Sequence[Any]) -> list[int]:
        return [source.read(args) for source in self._sources.values()]

    def short_extents(self, values: Sequence[int]) -> dict[sympy.Expr, int]:
        """Return the unknowns that a specialised variant takes as constants, with their values."""
        pairs = zip(self._sources, values, strict=True)
        return {size: n for size, n in pairs if size in self._feature_dims and n <= SHORT_EXTENT}

    def instantiate(
        self, values: Sequence[int], fix_short_extents: bool, plans_ahead: bool
    ) -> Inputs:
        """Return typed inputs, with guards, for calls like the one whose symbols have `values`.

        With `plans_ahead`, the plan must suit any sizes, so it is made for large ones.
        """
        short = self.short_extents(values) if fix_short_extents else {}
        env = SizeEnv()
        sources, meanings = {}, {}
        for (unknown, source), value in zip(self._sources.items(), values, strict=True):
            is_layout = unknown in self._dims or unknown in self._strides
            is_fixed = unknown in short or (is_layout and value < 2)
            symbol = env.input_symbol(value, is_layout)
            if is_fixed:
                env.assume(symbol - value, "==")
            elif plans_ahead and unknown in self._dims:
                env.estimates[symbol] = max(value, LARGE_EXTENT)
            sources[symbol] = source
            meanings[unknown] = sympy.Integer(value) if is_fixed else symbol

        def translate(size: Size) -> Size:
            return size if type(size) is int else normal(size.xreplace(meanings))

        def value_of(kind: Any) -> Any:
            if isinstance(kind, TensorType):
                shape, strides = map(translate, kind.shape), map(translate, kind.strides)
                return Stored(env, replace(kind, shape=tuple(shape), strides=tuple(strides)))
            if isinstance(kind, type):
                return Opaque() if kind is Opaque else env.scalar(kind)
            return translate(kind) if isinstance(kind, sympy.Expr) else kind

        return Inputs(env, [value_of(kind) for kind in self.types], sources)
