"""Logs what a call has done that must not be done again, in case the call fails.

Its inputs must then be updated as far as eager's would be. Usually the call is repeated eagerly,
with the logged results of its draws, effects and collectives. A custom op that writes in place
destroys what that needs, so a graph with one notes its inputs' new values as it goes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from dynabackend.graph.traced import calls_in
from dynabackend.runtime import draws
from dynabackend.runtime.draws import draw, draw_again, draw_in_checkpoint, is_draw, tape
from dynabackend.torch_api import ops
from dynabackend.torch_api.registrations import is_torchs, namespace_of

FAILED = object()  # the result of an op that raised


def _note(tensors: Sequence[torch.Tensor], positions: Sequence[int]) -> None:
    if tape.log is not None:
        tape.log += [(note_updates, pair) for pair in zip(positions, tensors, strict=True)]


# It writes nothing. That it claims to keeps it in the graph, and in its place.
_library = torch.library.Library("dynabackend", "FRAGMENT")
_library.define("note_updates(Tensor(a!)[] tensors, int[] positions) -> ()")
_library.impl("note_updates", _note, "CompositeExplicitAutograd")
note_updates = torch.ops.dynabackend.note_updates.default


def is_unrepeatable(op: Any) -> bool:
    """Return whether an op communicates, or has an effect that is not a mere check."""
    if "c10d" in getattr(op, "namespace", "") or getattr(op, "namespace", "") == "_dtensor":
        return not op.__name__.startswith(("wait", "_wrap"))
    return ops.has_effects(op) and op is not torch.ops.aten._linalg_check_errors.default


def logging_call(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], is_overwritten: Callable[[], bool]
) -> Callable[..., Any] | None:
    """Return the function through which a program calls an op whose results must be logged."""
    if is_draw(op, args, kwargs) and not ops.is_mutating(op):
        return partial(draw, op, is_overwritten())
    if op is ops.run_and_save_rng_state or op is ops.run_with_rng_state:
        return draw_in_checkpoint if op is ops.run_and_save_rng_state else draw_again
    if is_unrepeatable(args[1] if op is ops.with_effects else op):
        return partial(_once, op)
    if "c10d" in getattr(op, "namespace", ""):
        return partial(_copying, op) if is_overwritten() else None
    inner = args[0] if getattr(op, "__name__", "").startswith("auto_functionalized") else op
    return partial(draws.call_custom, inner, op) if is_custom(inner) else None


def is_custom(op: Any) -> bool:
    return namespace_of(op) not in (None, "dynabackend") and not is_torchs(op)


def _once(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (log := tape.log) is None:
        return op(*args, **kwargs)
    has_token, place = op is ops.with_effects, len(log)
    log.append((inner := args[1] if has_token else op, FAILED))
    result = own = op(*args, **kwargs)
    if has_token:
        own = result[1] if len(result) == 2 else result[1:]
    log[place] = inner, own
    return result


def _copying(wait: Any, /, *args: Any) -> Any:
    """Wait for a collective, and spare the result that the log holds."""
    return wait(*args) if tape.log is None else wait(*args).clone()


class LoggingInterpreter(fx.Interpreter):
    """Runs an ATen graph, and logs its draws and side effects as a program would."""

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (logging_call(target, args, kwargs, lambda: True) or target)(*args, **kwargs)

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        return with_logging(self.fetch_attr(target))


def with_logging(value: Any) -> Any:
    """Return a stand-in for the body of a higher-order op, if that has anything to log."""
    calls = calls_in(value) if isinstance(value, fx.GraphModule) else ()
    if any(logging_call(x.target, x.args, dict(x.kwargs), lambda: False) for x in calls):
        return partial(_run_body, value)
    return value


def _run_body(module: fx.GraphModule, *args: Any) -> Any:
    return LoggingInterpreter(module).run(*args)
