"""Our scan operators, and their derivatives. The Python loops here say what they mean.

A body takes the carries, a slice of each sequence and the captured values. It returns the new
carries, and then outputs that are stacked. Torch's own scan saves every state for its gradient, and
differentiates that wrongly, so its calls are replaced by these before tracing.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from dynabackend.ops.recurrence.bodies import inputs_of, outputs_of, part_of, split
from dynabackend.ops.recurrence.derivatives import ORIGINAL, Backward, active_nodes, backward_of
from dynabackend.ops.recurrence.hoisting import hoist
from dynabackend.torch_api.loops import LoopOperator, below_autograd, outside_tracing
from dynabackend.torch_api.wrappers import without_autocast

Tensors = Sequence[torch.Tensor]


def python_loop(
    body: Any, carries: Tensors, sequences: Tensors, captured: Any, length: int, reverse: bool
) -> tuple[torch.Tensor, ...]:
    """Run the steps one by one. Outputs are stacked in the order of the sequences."""
    length = int(length)  # a while loop's is a tensor
    if length == 0:  # the types of the outputs are found without running a step
        with outside_tracing([]) as faked:
            fakes = faked(carries), faked(sequences), faked(captured)
            kinds = _fake_scan(getattr(body, "module", body), *fakes, 0, reverse)
        empty = (
            torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in kinds[len(carries) :]
        )
        return *(x.clone(memory_format=torch.contiguous_format) for x in carries), *empty
    steps = []
    by_step = [x.unbind() for x in sequences]
    for time in reversed(range(length)) if reverse else range(length):
        given = [x.contiguous() for x in (*carries, *(each[time] for each in by_step))]
        carries, outputs = split(body(*given, *captured), len(carries))
        steps.append(outputs)
    stacked = map(torch.stack, zip(*(steps[::-1] if reverse else steps), strict=True))
    last = (x.clone(memory_format=torch.contiguous_format) for x in carries)
    return *last, *(x.contiguous() for x in stacked)


def _fake_scan(
    body: Any, carries: Tensors, sequences: Tensors, captured: Any, length: int, reverse: bool
) -> tuple[torch.Tensor, ...]:
    given = [x.new_empty(x.shape) for x in carries] + [x.new_empty(x.shape[1:]) for x in sequences]
    new, outputs = split(body(*given, *captured), len(carries))
    return *(x.new_empty(x.shape) for x in new), *(x.new_empty(length, *x.shape) for x in outputs)


def needs_gradient(*groups: Sequence[Any]) -> bool:
    tensors = (x for group in groups for x in group if isinstance(x, torch.Tensor))
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _differentiated_scan(
    body: Any, carries: Tensors, sequences: Tensors, captured: Any, length: int, reverse: bool
) -> Any:
    if needs_gradient(carries, sequences, captured):
        counts = len(carries), len(sequences)
        return _Scan.apply(body, counts, reverse, length, *carries, *sequences, *captured)
    with below_autograd():
        return scan(body, carries, sequences, captured, length, reverse)


scan = LoopOperator("dynabackend_scan", python_loop, _fake_scan, _differentiated_scan)


def _two_scans(*args: Any) -> Any:
    """Run `body` against the direction of `first`, with that one's carries as its first slices."""
    first, states, inputs, constants, body, carries, sequences, captured, length, reverse = args
    count, given = len(states), inputs_of(first)
    noting = part_of(first, given, [*outputs_of(first), *given[:count]])
    noted = scan(noting, states, inputs, constants, length, not reverse)[count:]
    return scan(body, carries, [*noted, *sequences], captured, length, reverse)


def _in_chunks(*args: Any) -> Any:
    """Do what `_two_scans` does with Python loops, which keep the states of one chunk at a time."""
    first, states, inputs, constants, body, carries, sequences, captured, length, reverse = args
    count, length = len(states), int(length)
    size = math.isqrt(length) + 1
    spans = [range(n, min(n + size, length)) for n in range(0, max(length, 1), size)]
    within = lambda span, tensors: [x[span.start : span.stop] for x in tensors]

    def replay(step: Any, states: Any, span: range) -> Any:
        return python_loop(step, states, within(span, inputs), constants, len(span), not reverse)

    starts, pieces = [], []
    for span in spans if reverse else spans[::-1]:
        starts.append((span, states))
        states = replay(first, states, span)
    noting = lambda *given: [*first(*given), *given[:count]]
    for span, states in reversed(starts):
        recent = replay(noting, states, span)[count:] if span else [x[None][:0] for x in states]
        given = [*recent, *within(span, sequences)]
        results = python_loop(body, carries, given, captured, len(span), reverse)
        carries, outputs = split(results, len(carries))
        pieces.append(outputs)
    return *carries, *map(torch.cat, zip(*(pieces[::-1] if reverse else pieces), strict=True))


def _fake_rescan(*args: Any) -> Any:
    _, states, _, _, body, carries, sequences, captured, length, reverse = args
    stacked = [x.new_empty(1, *x.shape) for x in states]
    return _fake_scan(body, carries, [*stacked, *sequences], captured, length, reverse)


def _differentiated_rescan(*args: Any) -> Any:
    if needs_gradient(*args[1:4], *args[5:8]):
        return _two_scans(*args)
    with below_autograd():
        return rescan(*args)


rescan = LoopOperator("dynabackend_rescan", _in_chunks, _fake_rescan, _differentiated_rescan)


class _Scan(torch.autograd.Function):
    """It saves only its inputs. The backward pass finds the states again, a chunk at a time."""

    @staticmethod
    def forward(
        ctx: Any, body: fx.GraphModule, counts: tuple[int, int], reverse: bool, *values: Any
    ) -> Any:
        ctx.body, ctx.counts, ctx.reverse = body, counts, reverse
        ctx.sizes = {n: x for n, x in enumerate(values) if not isinstance(x, torch.Tensor)}
        ctx.save_for_backward(*(None if n in ctx.sizes else x for n, x in enumerate(values)))
        ctx.set_materialize_grads(False)
        with below_autograd():
            results = scan(body, *split(values[1:], *counts), values[0], reverse)
        active = active_nodes(body, counts[0], ctx.needs_input_grad[4:])
        nodes = [*inputs_of(body)[: counts[0]], *outputs_of(body)[counts[0] :]]
        pairs = zip(results, nodes, strict=True)
        ctx.mark_non_differentiable(*(x for x, node in pairs if node not in active))
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        length, *values = (ctx.sizes.get(n, x) for n, x in enumerate(ctx.saved_tensors))
        needs = ctx.needs_input_grad[4:]
        body, groups = ctx.body, split(values, *ctx.counts)
        if ORIGINAL in body.meta and torch.is_grad_enabled():
            found = _through_every_step(body.meta[ORIGINAL], groups, length, ctx.reverse, gradients)
            return None, None, None, None, *found
        found = [None] * len(values)
        with without_autocast():
            back = backward_of(body, ctx.counts, values, needs, gradients)
            results = _run_backwards(body, back, groups, length, ctx.reverse)
        for n, gradient in zip(back.sources, results, strict=True):
            found[n] = gradient.to(values[n].dtype) if needs[n] else None
        return None, None, None, None, *found


def _run_backwards(
    body: fx.GraphModule, back: Backward, values: list[list[Any]], length: Any, reverse: bool
) -> Any:
    carries, sequences, captured = values
    step, *operands = hoist(back.step, [*sequences, *back.seeds], captured, takes_products=False)
    if not back.replayed:
        return scan(step, back.carries, *operands, length, not reverse)
    inputs, outputs = inputs_of(body), outputs_of(body)
    kept = [*(inputs[n] for n in back.replayed), *inputs[len(carries) :]]
    first = part_of(body, kept, [outputs[n] for n in back.replayed])
    given = [carries[n] for n in back.replayed], sequences, captured
    return rescan(first, *given, step, back.carries, *operands, length, not reverse)


def _through_every_step(
    function: Any, values: list[list[Any]], length: Any, reverse: bool, gradients: Sequence[Any]
) -> list[torch.Tensor | None]:
    """Differentiate the Python loop, for a function whose own gradients no graph shows."""
    is_wanted = lambda x: isinstance(x, torch.Tensor) and x.requires_grad
    values = [[x.view_as(x) if is_wanted(x) else x for x in group] for group in values]
    flat = [x for group in values for x in group]
    carries, sequences, captured = values
    results = python_loop(function, carries, sequences, captured, length, reverse)
    ends = [(x, g) for x, g in zip(results, gradients, strict=True) if g is not None]
    roots, slopes = zip(*((x, g) for x, g in ends if x.requires_grad), strict=True)
    sources = [*filter(is_wanted, flat)]
    found = iter(torch.autograd.grad(roots, sources, slopes, create_graph=True, allow_unused=True))
    return [next(found) if is_wanted(x) else None for x in flat]
