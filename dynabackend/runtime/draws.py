"""Keeps the random numbers that a call draws, so that a repetition need not draw again.

Rewinding the generator instead would repeat the numbers of other threads, and could miss our own.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dynabackend.graph.traced import by_name
from dynabackend.torch_api import ops
from dynabackend.torch_api.core import tree_map_only
from dynabackend.torch_api.ops import OpOverload, is_mutating, schema_of

aten = torch.ops.aten


class _Tape(threading.local):
    kept: list[Any] | None = None  # the draws of a forward pass
    given: deque[Any] | None = None  # those of an earlier one, to be used again
    # In a call that updates its inputs, each draw or side effect so far: an op and its result.
    log: list[tuple[Any, Any]] | None = None


tape = _Tape()


def with_tape(function: Callable[..., Any], *args: Any, **fields: Any) -> Any:
    """Make a call during which some fields of the tape have other values."""
    earlier = {name: getattr(tape, name) for name in fields}
    vars(tape).update(fields)
    try:
        return function(*args)
    finally:
        vars(tape).update(earlier)


@dataclass(frozen=True)
class State:
    """Stands for a draw that a checkpoint does not keep."""

    value: Tensor
    device: torch.device

    def generator(self) -> torch.Generator:
        return torch.Generator(self.device).set_state(self.value)


@dataclass(frozen=True)
class Custom:
    """A call of a custom op, which may draw without saying so."""

    op: Any
    has_drawn: bool
    result: Any = None  # it is kept only if it has drawn, and a repetition can be given it


drawing_ops: set[Any] = set()  # the custom ops that have ever moved a generator


def call_custom(op: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make a program's call of a custom op. That of a mutating one is a call of its wrapper."""
    if tape.given and (result := take_custom(tape.given, op)) is not None:
        return result
    if (kept := tape.kept) is None:
        return function(*args, **kwargs)
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        kept.append(Custom(op, op in drawing_ops))  # a usual call has come before the capture
        return with_tape(lambda: function(*args, **kwargs), kept=None)
    state, offsets = torch.get_rng_state(), _offsets_on_gpus()
    result = with_tape(lambda: function(*args, **kwargs), kept=None)
    if has_drawn := offsets != _offsets_on_gpus() or not torch.equal(state, torch.get_rng_state()):
        drawing_ops.add(op)
    is_kept = has_drawn and function is op
    kept.append(Custom(op, has_drawn, tree_map_only(Tensor, _copy, result) if is_kept else None))
    return result


def _offsets_on_gpus() -> list[int]:
    return [generator.get_offset() for generator in torch.cuda.default_generators]


def take_custom(given: deque[Any], op: Any) -> Any:
    """Return what the next call of a custom op gave, or None if that can be computed again."""
    if given and isinstance(given[0], Custom) and given[0].op is op:
        return tree_map_only(Tensor, _copy, given.popleft().result)
    return None


def without_idle(draws: Sequence[Any]) -> list[Any]:
    """Leave out the custom ops that have never drawn. It may raise `CannotRepeat`."""
    calls = [x for x in draws if isinstance(x, Custom) and x.has_drawn]
    if lost := next((x.op for x in calls if x.result is None), None):
        raise CannotRepeat(f"the random numbers of {lost} were not kept")
    drawing = {x.op for x in calls}
    return [x for x in draws if not isinstance(x, Custom) or x.op in drawing]


def is_draw(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Return whether a call of an op takes numbers from a generator."""
    if not (isinstance(op, OpOverload) and torch.Tag.nondeterministic_seeded in op.tags):
        return False
    given = by_name(op, args, kwargs)
    return not (
        given.get("dropout_p", given.get("dropout")) == 0
        or given.get("train", given.get("training")) is False
        or (op is aten.native_dropout.default and given["p"] == 1)
    )


def draw(op: Any, is_overwritten: bool, /, *args: Any, **kwargs: Any) -> Any:
    """Make a program's call of a random op."""
    drawn = reuse(tape.given, op, args, kwargs) if tape.given else op(*args, **kwargs)
    if tape.kept is not None or tape.log is not None:
        parts = drawn if isinstance(drawn, tuple) else (drawn,)
        if op is aten.native_dropout.default or _is_rrelu(op):
            parts = parts[1:]  # the result is the operand times this
        keep([*map(_copy, parts)] if is_overwritten else parts)
    return drawn


def keep(parts: Sequence[Any]) -> None:
    if tape.kept is not None:
        tape.kept += parts
    if tape.log is not None:
        tape.log += [(draw, part) for part in parts]


def reuse(given: deque[Any], op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Do what a random op does, with the next numbers in `given`."""
    drawn = given.popleft()
    if isinstance(drawn, Custom):
        raise CannotRepeat(f"{drawn.op} draws random numbers, and tracing has moved it")
    if isinstance(drawn, State):
        return _redraw(drawn, op, args, kwargs)
    if op is aten.native_dropout.default:
        x, p, _ = args
        if x.is_cpu and x.is_floating_point():  # our decomposition draws in memory order
            order = torch.empty_like(x).dim_order()
            drawn = drawn.permute([order.index(dim) for dim in range(x.ndim)])
        result = aten.native_dropout_backward.default(x, drawn, 1 / (1 - p))
        # Tracing takes that result for contiguous, and a later draw would too.
        return result if x.is_contiguous() else aten.copy(torch.empty_like(x), result), drawn
    if _is_rrelu(op):
        x, noise = args[:2]
        if not is_mutating(op):
            return x * drawn, drawn
        return (x.mul_ if schema_of(op).name.endswith("_") else x.mul)(noise.copy_(drawn))
    if not is_mutating(op):
        rest = [given.popleft() for _ in schema_of(op).returns[1:]]
        return tuple(map(_copy, (drawn, *rest))) if rest else _copy(drawn)
    # Tracing made this op functional, or drew a mask of bools in its place.
    target = kwargs["out"] if "out" in kwargs else args[0]
    elements = target.permute(target.dim_order())
    elements.copy_(drawn.permute(drawn.dim_order()).reshape(elements.shape))
    return target


def draw_in_checkpoint(op: Any, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
    """Return the generator's state and the draw that comes of it. Only the state is kept."""
    if tape.given:
        state = tape.given.popleft()
        return state.value, _redraw(state, op, args, kwargs)
    while True:
        value, drawn = ops.run_and_save_rng_state(op, *args, **kwargs)
        state = State(value, (drawn[0] if isinstance(drawn, tuple) else drawn).device)
        may_race = state.device.type == "cpu" and threading.active_count() > 1
        if not (may_race and _takes_generator(op)) or _leads_to(state, drawn, op, args, kwargs):
            keep([state])
            return value, drawn


def draw_again(value: Tensor, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Repeat the draw of a checkpoint for its backward pass, if possible by a private generator."""
    devices = (x.device for x in args if isinstance(x, Tensor))
    device = torch.device(kwargs.get("device") or next(devices, "cpu"))
    if device.type == "cpu" and _takes_generator(op):
        return _redraw(State(value, device), op, args, kwargs)
    return ops.run_with_rng_state(value, op, *args, **kwargs)


def _leads_to(state: State, drawn: Any, op: Any, args: Sequence[Any], kwargs: Any) -> bool:
    """Return whether no other thread drew between the reading of `state` and our draw."""
    if op is aten.bernoulli.p and 0 < args[1] < 1:
        # Another start gives so many equal elements with a chance of less than 1e-17.
        first = drawn.view(-1)[: int(40 / min(args[1], 1 - args[1]))]
        if torch.equal(first, op(first, args[1], generator=state.generator())):
            return True
    again = _redraw(state, op, args, kwargs)
    a, b = (drawn[-1], again[-1]) if isinstance(drawn, tuple) else (drawn, again)
    return torch.equal(a, b) or torch.allclose(a, b, 0, 0, equal_nan=True)


def _takes_generator(op: Any) -> bool:
    return any("Generator" in str(schema_of(each)) for each in ops.overloads_of(op.overloadpacket))


def _redraw(state: State, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    generator = state.generator()
    if op is aten.native_dropout.default:  # it takes no generator
        x, p, _ = args
        if not x.is_cpu:
            result, mask = aten._fused_dropout.default(x, 1 - p, generator)
            return result, mask.bool()
        mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p, generator=generator)
        return aten.native_dropout_backward.default(x, mask, 1 / (1 - p)), mask
    if not _takes_generator(op):
        raise CannotRepeat(f"a checkpoint does not keep the random numbers of {op}")
    return op.overloadpacket(*args, **{**kwargs, "generator": generator})


class CannotRepeat(RuntimeError):
    """Says why a repetition of a call would not do what the call did."""


def _is_rrelu(op: Any) -> bool:
    return op.__name__.startswith("rrelu_with_noise")


def _copy(part: Any) -> Any:
    return part.clone() if isinstance(part, Tensor) else part
