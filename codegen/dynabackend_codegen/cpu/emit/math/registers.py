"""Fits any number of lanes to instructions and functions that take whole registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dynabackend_codegen.cpu.emit.builder import Builder, Value


def by_register(
    builder: Builder,
    args: Sequence[Value],
    full: int,
    call: Callable[..., Value],
    pad: Callable[[Builder, Value, int], Value],
) -> Value:
    """Apply `call`, which takes `full` lanes, to operands that are split or padded to fit it."""
    lanes = args[0].lanes
    if lanes > full:
        low, high = (
            by_register(builder, [builder.shuffle(a, a, half) for a in args], full, call, pad)
            for half in (range(lanes // 2), range(lanes // 2, lanes))
        )
        return builder.shuffle(low, high, range(lanes))
    if lanes < full:
        result = call(*(pad(builder, arg, full) for arg in args))
        return builder.shuffle(result, result, range(lanes))
    return call(*args)
