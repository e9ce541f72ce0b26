"""What tracing does to Dynamo's knowledge of sizes, which a cached trace has to do as well."""

from __future__ import annotations

import operator
import os
from dataclasses import dataclass
from typing import Any, NoReturn

import sympy
import torch

from dynabackend.torch_api import required
from dynabackend.torch_api.symbols import expr_of
from dynabackend.torch_api.wrappers import from_tracing

with required():
    from torch._dynamo.exc import TensorifyScalarRestartAnalysis as FloatRestart
    from torch._dynamo.symbolic_convert import TensorifyState

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow)
# The guards that tracing has added, and what is then known of the symbols.
Effects = tuple[list[Any], list[str]]


class KnownSizes:
    """Dynamo's shape environment, as it was when this object was made."""

    @required()
    def __init__(self) -> None:
        self._env: Any = getattr(from_tracing("fake_mode"), "shape_env", None)
        self._values = dict(self._env.backed_var_to_val) if self._env else {}
        self._guard_count = len(self._env.guards) if self._env else 0
        self._alias_guard_count = len(self._alias_guards())

    @property
    def hints(self) -> dict[str, int]:
        """The value that each integer symbol has in this call."""
        return {str(s): int(n) for s, n in self._values.items() if isinstance(n, sympy.Integer)}

    @required()
    def description(self) -> list[Any]:
        """Return all that tracing may rely on without adding a guard."""
        env = self._env
        if not (env and env.var_to_range):
            return []
        asserted = {each.expr for group in env.deferred_runtime_asserts.values() for each in group}
        sizes = getattr(env, "size_like", ())  # torch 2.16 has no such symbols
        groups = ({guard.expr for guard in env.guards}, asserted, env.divisible, sizes)
        texts = [sorted(map(str, group)) for group in groups]
        return [*texts, self._facts(env.var_to_range), sorted(specialised_floats())]

    @required()
    def effects(self) -> Effects | None:
        """Return what has been added since, or None if another process could not add it."""
        guards = [each.expr for each in self._env.guards[self._guard_count :]] if self._env else []
        if len(self._alias_guards()) > self._alias_guard_count or not all(
            guard.free_symbols <= self._values.keys() for guard in guards
        ):
            return None
        return [*dict.fromkeys(guards)], self._facts(self._values)

    @required()
    def repeat(self, effects: Effects | set[str]) -> bool:
        """Add the guards if they hold for this call, and return whether that had the effects.

        A set holds the floats for which tracing has made Dynamo start again.
        """
        if isinstance(effects, set):
            _restart_with_constants(effects)
        guards, facts = effects
        if not all(guard.xreplace(self._values) is sympy.true for guard in guards):
            return False
        for guard in guards:
            self._env.evaluate_expr(guard)
        return self._facts(self._values) == facts

    def _facts(self, symbols: Any) -> list[str]:
        env = self._env
        return sorted(f"{s} {env.replace(s)} {env.var_to_range.get(s)}" for s in symbols)

    @staticmethod
    def _alias_guards() -> list[Any]:
        return getattr(from_tracing("guards_context"), "aotautograd_guards", [])


def specialised_floats() -> set[str]:
    """Return the symbols of the Python floats that Dynamo has been told to take as constants."""
    return set(TensorifyState.force_specializations)


@required()
def restart_early(module: torch.fx.GraphModule) -> None:
    """Have Dynamo start again now, if AOTAutograd would make it do so after tracing `module`.

    It does for each Python float that the graph does not use in arithmetic. Those that are unused,
    or that an op has already taken as a constant, are known beforehand.
    """
    varying: set[sympy.Symbol] = set()
    for node in module.graph.nodes:
        if isinstance(value := node.meta.get("example_value"), torch.SymFloat):
            is_arithmetic = any(user.target in _ARITHMETIC for user in node.users)
            varying |= expr_of(value, simplified=not is_arithmetic).free_symbols  # type: ignore[arg-type]
    if env := getattr(from_tracing("fake_mode"), "shape_env", None):
        keep_only_floats(varying, env)


def keep_only_floats(varying: set[sympy.Symbol], env: Any) -> None:
    """Have Dynamo trace the frame again if it must take any other Python floats as constants."""
    floats = {s for s, value in env.backed_var_to_val.items() if isinstance(value, sympy.Float)}
    names = set(map(str, floats - varying)) - specialised_floats()
    if names and "TENSORIFY_PYTHON_SCALARS" not in os.environ:  # which can turn all this off
        _restart_with_constants(names)


def _restart_with_constants(names: set[str]) -> NoReturn:
    for name in names:
        TensorifyState.specialize(name)
    raise FloatRestart
