"""Infers the result types of ops that have no lowering, by running torch's meta kernels.

They run in a fake mode and shape environment of our own, so whatever they assume about sizes
becomes one of our guards and never one of Dynamo's.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from dynabackend.graph.graph import Node, map_leaves
from dynabackend.graph.values import Opaque, Stored, Tensor
from dynabackend.importing.signature import expression, is_plain
from dynabackend.ops.registry import TRACING_KERNELS
from dynabackend.shapes.env import Scalar, SizeEnv
from dynabackend.shapes.types import TensorType
from dynabackend.torch_api.aot import tracing
from dynabackend.torch_api.core import (
    FakeTensorMode,
    enable_python_dispatcher,
    without_dispatch_modes,
)
from dynabackend.torch_api.dynamo import new_symbol
from dynabackend.torch_api.ops import python_kernels
from dynabackend.torch_api.symbols import is_ragged
from dynabackend_codegen.ir.sizes import Size, normal

log = logging.getLogger(__name__)


class MetaKernels:
    def __init__(self, env: SizeEnv, constants: Mapping[Any, Any]) -> None:
        self._env = env
        self._constants = constants
        self._theirs: dict[sympy.Symbol, sympy.Symbol] = {}
        self._ours: dict[sympy.Expr, sympy.Symbol] = {}
        self._fakes: dict[Any, Any] = {}
        self._guards_taken = 0

    @cached_property
    def _mode(self) -> FakeTensorMode:
        return FakeTensorMode(shape_env=ShapeEnv(), allow_fallback_kernels=False)

    @property
    def _shape_env(self) -> Any:
        return self._mode.shape_env

    def result_of(self, node: Node, traced: Any) -> Any:
        """Return a node's results as graph values, typed like `traced` if no meta kernel works."""
        try:
            with (
                without_dispatch_modes(),
                tracing(None),
                torch.no_grad(),
                enable_python_dispatcher(),
                python_kernels({k: f for k, f in TRACING_KERNELS.items() if k[0] is node.op}),
                self._mode,
                self._shape_env.ignore_fresh_unbacked_symbols(),
            ):
                args, kwargs = map_leaves(self._fake, (node.args, node.kwargs))
                result = node.op(*args, **kwargs)
        except Exception as error:  # the call itself will raise if its arguments are at fault
            log.debug("no meta kernel gave the type of %s: %s", node.name, error)
            if traced is None:
                return Opaque()
            unknowns: dict[sympy.Expr, sympy.Symbol] = {}
            return map_leaves(lambda leaf: self._value(leaf, node, unknowns), traced)
        finally:
            self._take_guards()
        return map_leaves(lambda leaf: self._value(leaf, node, self._ours), result)

    def _take_guards(self) -> None:
        for guard in self._shape_env.guards[self._guards_taken :]:
            condition = guard.expr.xreplace(self._ours)
            if condition.free_symbols and condition.free_symbols <= self._env.hints.keys():
                self._env.assume_true(condition)
        self._guards_taken = len(self._shape_env.guards)

    def _fake(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            # One for each tensor, not each type: a fake remembers its data-dependent sizes.
            if value not in self._fakes:
                shape, strides = map_leaves(self._fake, (value.shape, value.strides))
                self._fakes[value] = torch.empty_strided(
                    shape, strides, dtype=value.dtype, device=value.device
                )
            return self._fakes[value]
        if isinstance(value, Opaque):
            return self._constants[value] if value in self._constants else self._fakes[value]
        if isinstance(value, Scalar):
            if value.kind is bool:
                return self._shape_env.create_unbacked_symbool()
            return self._shape_env.create_unbacked_symfloat()
        if isinstance(value, sympy.Expr):
            theirs = value.xreplace({s: self._their_symbol(s) for s in value.free_symbols})
            return self._shape_env.create_symintnode(theirs, hint=self._env.hint(value))
        return value

    def _their_symbol(self, symbol: sympy.Symbol) -> sympy.Symbol:
        if symbol not in self._theirs:
            hint = self._env.hints.get(symbol)
            is_size = symbol.is_nonnegative if hint is None else symbol.is_positive
            theirs = new_symbol(self._shape_env, hint, is_size)
            self._theirs[symbol], self._ours[theirs] = theirs, symbol
        return self._theirs[symbol]

    def _value(self, fake: Any, node: Node, known: dict[sympy.Expr, sympy.Symbol]) -> Any:
        def size(value: int | torch.SymInt, is_size: bool = True) -> Size:
            theirs = expression(value)
            if type(theirs) is int:
                return theirs
            if theirs not in known and not theirs.free_symbols <= known.keys():
                known[theirs] = self._env.data_symbol(is_size)
                node.binds.append(known[theirs])
                if known is self._ours:
                    self._theirs[known[theirs]] = theirs
            return normal(theirs.xreplace(known))

        if isinstance(fake, torch.Tensor) and is_plain(fake):
            shape, strides = tuple(map(size, fake.shape)), tuple(map(size, fake.stride()))
            return Stored(self._env, TensorType(shape, strides, fake.dtype, fake.device))
        if isinstance(fake, torch.SymInt) and not is_ragged(fake):
            return size(fake, is_size=False)
        if isinstance(fake, torch.SymFloat | torch.SymBool):
            node.binds.append(self._env.scalar(float if isinstance(fake, torch.SymFloat) else bool))
            return node.binds[-1]
        if fake is None:
            return None
        opaque = Opaque()
        if known is self._ours:
            self._fakes[opaque] = fake
        return opaque
