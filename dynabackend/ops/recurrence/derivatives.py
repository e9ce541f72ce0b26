"""Makes the step of a scan's gradient, which is a scan in the other direction."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from dynabackend.graph.graph import reachable
from dynabackend.graph.traced import ancestors
from dynabackend.ops.recurrence import bodies
from dynabackend.ops.recurrence.bodies import inputs_of, outputs_of, part_of, slices_like, split

aten, prims = torch.ops.aten, torch.ops.prims
# The key in a body's `meta` for the function that it was traced from, if that has gradients of its
# own: it calls a custom `autograd.Function`, or turns gradients off.
ORIGINAL = "original"


def active_nodes(body: fx.GraphModule, count: int, needs: Sequence[bool]) -> set[fx.Node]:
    """Return the nodes that may depend on a value which needs a gradient, in any step."""
    inputs, outputs = inputs_of(body), outputs_of(body)
    if ORIGINAL in body.meta:
        return set(filter(_has_derivatives, body.graph.nodes))

    carries = [*zip(inputs[:count], outputs, strict=False)]

    def following(node: fx.Node) -> list[fx.Node]:
        users = (user for user in node.users if user.target is not aten.detach.default)
        return [*filter(_has_derivatives, users), *(old for old, new in carries if new is node)]

    return set(reachable(itertools.compress(inputs, needs), following))


def _has_derivatives(node: fx.Node) -> bool:
    x = node.meta.get("val")
    if isinstance(x, torch.Tensor):
        return x.is_floating_point() or x.is_complex()
    return isinstance(x, list | tuple)


class Backward(NamedTuple):
    """A scan against the direction of another, whose results are that one's gradients.

    Its step takes its own carries, the other's `replayed` carries, a slice of each of the other's
    sequences and of `seeds`, and the other's captured values.
    """

    step: fx.GraphModule
    carries: list[torch.Tensor]
    seeds: list[Any]
    replayed: list[int]
    sources: list[int]  # for each result, the position of the value that it is the gradient of


def backward_of(
    body: fx.GraphModule,
    counts: tuple[int, int],
    values: list[Any],
    needs: Sequence[bool],
    gradients: Sequence[torch.Tensor | None],
) -> Backward:
    """`values` are the scan's carries, sequences and captured values, in that order."""
    count, inputs, outputs = counts[0], inputs_of(body), outputs_of(body)
    carries, sequences, captured = split(values, *counts)
    active = active_nodes(body, count, needs)

    def sources_of(*results: int) -> list[int]:
        reached = active if ORIGINAL in body.meta else ancestors(outputs[n] for n in results)
        return [n for n, node in enumerate(inputs) if node in reached and node in active]

    # A result that no gradient reaches is left out, since a zero times its slope might be NaN.
    given = (n for n, gradient in enumerate(gradients) if gradient is not None)
    seeded = sorted(reachable(given, lambda result: (n for n in sources_of(result) if n < count)))
    flowing, stacked = [n for n in seeded if n < count], [n for n in seeded if n >= count]
    wanted = [n for n in sources_of(*seeded) if n >= count and needs[n]]
    sliced = [n for n in wanted if n < sum(counts)]
    summed = wanted[len(sliced) :]
    sources = [*flowing, *summed, *sliced]

    def step(*args: Any) -> list[torch.Tensor]:
        later, totals, primals, seeds, constants = split(
            args, len(flowing), len(summed), sum(counts), len(stacked)
        )
        primals += constants
        with torch.enable_grad():
            for n in sources:
                primals[n] = primals[n].detach().requires_grad_()
            results = body.meta.get(ORIGINAL, _MarkingStops(body).run)(*primals)
            pairs = zip(seeded, (*later, *seeds), strict=True)
            ends = [(results[n], seed) for n, seed in pairs if results[n].requires_grad]
            roots, slopes = [x for x, _ in ends], [seed for _, seed in ends]
            leaves = [primals[n] for n in sources]
            found = torch.autograd.grad(roots, leaves, slopes, materialize_grads=True)
        earlier, shares, slices = split(found, len(flowing), len(summed))
        return [*earlier, *map(torch.add, totals, shares), *slices]

    zeros = lambda x, dtype: torch.zeros(x.shape, dtype=dtype, device=x.device)
    start = [
        zeros(carries[n], carries[n].dtype) if (x := gradients[n]) is None else x for n in flowing
    ]
    start += [zeros(values[n], torch.promote_types(values[n].dtype, torch.float32)) for n in summed]
    seeds: list[Any] = [gradients[n] for n in stacked]
    examples = [*slices_like([*start, *carries], 0), *slices_like([*sequences, *seeds]), *captured]
    traced = _without_autograds_stops(bodies.trace_body(step, examples))

    own, states, others = split(inputs_of(traced), len(start), count)
    used = ancestors(outputs_of(traced))
    feeding = lambda m: map(inputs.index, ancestors([outputs[m]]).intersection(inputs[:count]))
    replayed = sorted(reachable((n for n, node in enumerate(states) if node in used), feeding))
    kept = [*own, *(states[n] for n in replayed), *others]
    return Backward(part_of(traced, kept, outputs_of(traced)), start, seeds, replayed, sources)


class _MarkingStops(fx.Interpreter):
    """Follows each `detach` of the user's by a view, which tells it from those of autograd."""

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = super().call_function(target, args, kwargs)
        return prims.view_of(result) if target is aten.detach.default else result


def _without_autograds_stops(step: fx.GraphModule) -> fx.GraphModule:
    """Autograd detaches what it saves, which would hide that from a second derivative."""
    for node in step.graph.find_nodes(op="call_function", target=aten.detach.default):
        if not any(user.target is prims.view_of.default for user in node.users):
            node.replace_all_uses_with(node.args[0])
    return step
