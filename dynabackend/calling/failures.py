"""Updates the inputs of a failed call as far as eager would have before it raised."""

from __future__ import annotations

import contextlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from dynabackend.calling.randomness import ReusingDraws
from dynabackend.errors import CompileError, VerificationError, has_updated_inputs
from dynabackend.runtime.draws import draw, tape
from dynabackend.runtime.effects import note_updates
from dynabackend.torch_api.core import is_traceable_wrapper_subclass


def repair(eager: Callable[..., Any], error: Exception, *args: Any) -> None:
    """Make the updates that the call has noted, or else repeat it if any may be missing."""
    results: dict[Any, deque[Any]] = defaultdict(deque)
    for op, result in tape.log or ():
        results[op].append(result)
    tape.log = None
    if noted := dict(results.pop(note_updates, ())):
        inputs = [*plain_parts(args)]
        for position, value in noted.items():
            inputs[position].detach().copy_(value.detach())
    elif not (
        has_updated_inputs(error)
        or isinstance(error, CompileError | VerificationError | torch.OutOfMemoryError)
    ):
        mode = ReusingDraws(results.pop(draw, ()), results) if results else contextlib.nullcontext()
        with contextlib.suppress(Exception), mode:  # it is the same error again
            eager(*args)


def plain_parts(values: Sequence[Any]) -> Iterator[torch.Tensor]:
    """Yield the tensors among some values, with each subclass taken apart."""
    for x in values:
        if is_traceable_wrapper_subclass(x):
            yield from plain_parts([getattr(x, name) for name in x.__tensor_flatten__()[0]])
        elif isinstance(x, torch.Tensor):
            yield x
