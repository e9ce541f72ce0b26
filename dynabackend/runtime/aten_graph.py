"""An ATen graph with the types of its inputs, which is all that a variant is built from."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from dynabackend.importing.signature import Signature

# The graphs whose inputs may have other strides than tracing saw. A body is that of a loop.
CHECKED_ROLES = ("backward", "body")


class AtenGraph:
    """One that comes from a cache makes its module and examples only when they are asked for."""

    role: str  # "inference", "forward", "backward" or "body"
    frozen: Collection[int]  # the positions of the inputs that never change
    has_symbols: bool
    module: fx.GraphModule
    examples: Sequence[Any]

    @functools.cached_property
    def signature(self) -> Signature:
        # A saved tensor may come back as a copy, made by a hook or by the forward graph.
        return Signature(self.examples, trusts_strides=self.role not in CHECKED_ROLES)


@dataclass(frozen=True)
class TracedGraph(AtenGraph):
    role: str
    frozen: Collection[int]
    module: fx.GraphModule
    examples: Sequence[Any]

    @functools.cached_property
    def has_symbols(self) -> bool:  # type: ignore[override]
        return bool(self.signature.likely_values)
