"""Races whole training steps, for the choices that both passes must make alike.

A value that both compute must have the same bits in both, so neither pass may move it by itself.
Each alternative is a set of notes on the joint graph, with which Dynamo's graph is traced again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from dynabackend.autodiff.budget import memory_budget_of
from dynabackend.autodiff.joint import has_effect
from dynabackend.autodiff.traced import hold_if_true, symbolic_bytes
from dynabackend.calling.wrapping import Captured
from dynabackend.graph.traced import calls_in, likely
from dynabackend.importing.importer import FIRST_SAVED, REPLICATED
from dynabackend.importing.signature import is_plain
from dynabackend.ops.registry import LIBRARY_OPS, LOWERINGS
from dynabackend.options import LIVE_MATRICES
from dynabackend.pipeline import Pipeline
from dynabackend.planning.decision import Choice
from dynabackend.torch_api.aot import must_recompute
from dynabackend.torch_api.core import is_fake
from dynabackend.torch_api.dynamo import takes_size_guards
from dynabackend.torch_api.ops import is_mutating
from dynabackend.torch_api.registrations import namespace_of

ROUTE = "dynabackend_route"  # a note that gives a node its route, in every variant

Notes = dict[str, dict[str, Any]]  # by the name of a node


def alternatives(captured: Captured, examples: Sequence[Any], budget: int) -> dict[str, Notes]:
    """Return the other ways to run a step, if one can be run on `examples` without a trace."""
    if not (captured.calling and captured.calling.joint):
        return {}
    forward, backward = (captured.graphs[role].module for role in ("forward", "backward"))
    calls = calls_in(forward) + calls_in(backward)
    if (
        len(captured.graphs["forward"].examples) != len(examples)
        or not all(isinstance(x, int | torch.SymInt) or _is_real(x) for x in examples)
        or any(is_mutating(node.target) for node in calls_in(backward))
        or any(map(_is_noticeable, calls))
    ):
        return {}
    found: dict[str, Notes] = {}
    lowered = (node for node in calls if node.target in LOWERINGS)
    if names := [x.name for x in lowered if LIBRARY_OPS.get(x.target) == "attention_library"]:
        for name, route in (("library", Choice.LIBRARY), ("own", Choice.FUSE)):
            found[f"{name} attention"] = {each: {ROUTE: str(route)} for each in names}
    sums = [x for x in calls_in(forward) if x.meta.get(REPLICATED) and not must_recompute(x)]
    size = sum(map(symbolic_bytes, sums)) * LIVE_MATRICES
    may_save = memory_budget_of(forward) == 1 and (type(size) is int or takes_size_guards())
    if sums and may_save and hold_if_true(size <= budget):
        results = (y for x in sums for y in ([x] if torch.is_tensor(x.meta["val"]) else x.users))
        found["saved sums"] = {x.name: {"recompute": CheckpointPolicy.MUST_SAVE} for x in results}
    return found


def _is_real(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_plain(value) and not is_fake(value)


def _is_noticeable(node: fx.Node) -> bool:
    return has_effect(node) or namespace_of(node.target) not in (None, "aten", "prims")


def step_of(pipeline: Pipeline, captured: Captured, examples: Sequence[Any]) -> Callable[[], None]:
    """Return a function that runs both passes, on ones and on copies of the updated inputs."""
    assert captured.calling
    graphs, mutated = captured.graphs, captured.calling.mutated
    forward, backward = (pipeline.variants(graphs[x]).first() for x in ("forward", "backward"))
    inputs: list[Any] = [x.detach() if torch.is_tensor(x) else likely(x) for x in examples]
    output = graphs["forward"].module.graph.output_node()
    results, first_saved = output.args[0], output.meta[FIRST_SAVED]
    tangents = [
        torch.ones([*map(likely, x.shape)], dtype=x.dtype, device=x.device)
        for x in graphs["backward"].examples[len(results) - first_saved :]
    ]

    def step() -> None:
        saved = forward([x.clone() if n in mutated else x for n, x in enumerate(inputs)])
        backward([*sorted(saved[first_saved:], key=torch.is_tensor), *tangents])  # sizes go first

    return step
