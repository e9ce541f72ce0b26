"""A choice that planning has made, as a value that reports print and tests pin."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from dynabackend.graph.graph import Node
from dynabackend.graph.values import Tensor
from dynabackend_codegen.choices import Policy


class Choice(enum.StrEnum):
    INLINE = "inline"  # the one kernel that uses a tensor computes it
    RECOMPUTE = "recompute"  # each of several uses computes it
    STORE = "store"
    FUSE = "fuse by tiles"  # a product shares a kernel with what feeds it and what reduces it
    GEMM = "tiled kernel"  # a product reads its operands from memory, and takes an epilogue
    CHUNKS = "in chunks"  # a loop stores some rows of a product's factor at a time
    KERNEL = "own kernel"  # an op keeps its lowering, and is not called through ATen
    LIBRARY = "library"
    PATCH = "patch"  # only the changed elements of a tensor are written
    GROUPED = "grouped rows"  # rows are sorted by the matrix that an index picks for them
    TABLES = "before the gather"  # a table is multiplied, and the index picks rows of the result
    SPARSE = "chosen elements"  # sums visit only the elements that a selection chose


@dataclass(frozen=True)
class Decision:
    subject: Tensor | Node
    choice: Choice
    seconds: float | None  # the estimate, if there was anything to compare it with
    reason: str
    # Each other choice, with its estimate or with the reason why it was ruled out.
    rejected: Mapping[Choice, float | str] = field(default_factory=dict)


def decide(
    subject: Tensor | Node, name: str, options: Mapping[Choice, float | str], policy: Policy
) -> Decision:
    """Take the quickest of the `options` that have an estimate; of equal ones, the first."""
    # Equal work may differ in its last bits, by the order in which it was added up.
    costs = {c: float(f"{cost:.10g}") for c, cost in options.items() if not isinstance(cost, str)}
    choice = policy(name, min(costs, key=costs.__getitem__), costs.keys)
    rejected = {other: cost for other, cost in options.items() if other is not choice}
    ruled_out = [cost for cost in rejected.values() if isinstance(cost, str)]
    is_quickest = costs[choice] == min(costs.values())
    reason = "it is estimated to be the quickest" if is_quickest else "it was asked for"
    if len(costs) == 1 and ruled_out:
        reason = ruled_out[0]
    return Decision(subject, choice, costs[choice], reason, rejected)
