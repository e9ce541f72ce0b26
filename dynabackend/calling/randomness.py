"""Gives a repeated call the random numbers of the first one, and the results of its effects."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

from torch import fx

from dynabackend.runtime.draws import CannotRepeat, Custom, is_draw, reuse, take_custom
from dynabackend.runtime.effects import FAILED
from dynabackend.torch_api.core import TorchDispatchMode, is_traceable_wrapper_subclass, tree_leaves
from dynabackend.torch_api.ops import OpOverload


def has_draws(calls: Sequence[fx.Node]) -> bool:
    """Return whether any call is of a random op, or hands one to a higher-order op."""
    return any(
        is_draw(node.target, node.args, dict(node.kwargs))
        or any(isinstance(x, OpOverload) and is_draw(x, (), {"p": None}) for x in node.args)
        for node in calls
    )


class ReusingDraws(TorchDispatchMode):
    """Answers each random op with the next numbers that the compiled call drew.

    After a failed call, `results` has those of the other ops that must not run twice, and the
    repetition may go on to draw for itself.
    """

    supports_higher_order_operators = True

    def __init__(self, draws: Sequence[Any], results: dict[Any, deque[Any]] | None = None) -> None:
        super().__init__()
        self._draws, self._results = deque(draws), results
        self._customs = {x.op for x in draws if isinstance(x, Custom)}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types and any(map(is_traceable_wrapper_subclass, tree_leaves(args))):
            return NotImplemented  # the program has worked on its parts
        if op in self._customs and not (self._draws and getattr(self._draws[0], "op", None) is op):
            raise CannotRepeat(f"{op} draws random numbers, and tracing has dropped or moved it")
        if (result := take_custom(self._draws, op)) is not None:
            return result
        if is_draw(op, args, kwargs):
            if op.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):  # in `inference_mode`
                with self:
                    return op.decompose(*args, **kwargs)
            if self._draws:
                return reuse(self._draws, op, args, kwargs)
            if self._results is None:
                raise CannotRepeat(f"the random numbers of {op} were not kept")
        if not (self._results and self._results.get(op)):
            return op(*args, **kwargs)
        if (result := self._results[op].popleft()) is FAILED:
            raise RuntimeError(f"{op} has failed")
        return result

    def require_all_used(self) -> None:
        if self._draws:
            raise CannotRepeat("it draws random numbers inside an op that cannot be given them")
