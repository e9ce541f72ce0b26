"""Keeps the random numbers that a forward pass draws, so that a repetition need not draw again.

Rewinding the generator instead would repeat the numbers of other threads, and could miss our own.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dynabackend.torch_api.ops import OpOverload, schema_of


class _Tape(threading.local):
    kept: list[Tensor] | None = None
    given: Iterator[Tensor] | None = None


_tape = _Tape()
_DRAWN = "dynabackend_drawn"


def is_draw(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Return whether a call of an ATen op takes numbers from a generator."""
    if not (isinstance(op, OpOverload) and torch.Tag.nondeterministic_seeded in op.tags):
        return False
    arguments = schema_of(op).arguments
    given = {each.name: each.default_value for each in arguments} | kwargs
    given |= {each.name: value for each, value in zip(arguments, args, strict=False)}
    return given.get("dropout_p", given.get("dropout")) != 0


def draw(op: Any, is_overwritten: bool, /, *args: Any, **kwargs: Any) -> Tensor:
    """Make a program's call of a random op that gives one CPU tensor."""
    drawn = op(*args, **kwargs) if _tape.given is None else next(_tape.given).clone()
    if _tape.kept is not None:
        _tape.kept.append(drawn.clone() if is_overwritten else drawn)
    return drawn


def keeping_draws(kept: list[Tensor], function: Callable[..., Any], *args: Any) -> Any:
    """Call `function`, and add to `kept` what its programs draw."""
    earlier, _tape.kept = _tape.kept, kept
    try:
        return function(*args)
    finally:
        _tape.kept = earlier


def giving_draws(given: Sequence[Tensor], function: Callable[..., Any], *args: Any) -> Any:
    """Call `function`, whose programs take the numbers `given` and draw none."""
    _tape.given = iter(given) if given else None
    try:
        return function(*args)
    finally:
        _tape.given = None


def noting_draws(run: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Return a function whose errors tell what it drew, for the updates that are then made."""

    def noting(args: list[Any]) -> Any:
        kept = [] if _tape.kept is None else _tape.kept
        try:
            return keeping_draws(kept, run, args)
        except Exception as error:
            setattr(error, _DRAWN, kept)
            raise

    return noting


def drawn_before(error: Exception) -> list[Tensor]:
    return vars(error).pop(_DRAWN, [])
