"""An ATen graph with the types of its inputs, which is all that a variant is built from."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from torch import fx

if TYPE_CHECKING:
    from dynabackend.importing.signature import Signature

# The graphs whose inputs may have other strides than tracing saw. A body is that of a loop.
CHECKED_ROLES = ("backward", "body")


class AtenGraph(Protocol):
    """One that comes from a cache makes its module and signature only when they are asked for."""

    @property
    def role(self) -> str: ...  # "inference", "forward" or "backward"

    @property
    def frozen(self) -> Collection[int]: ...  # the positions of the inputs that never change

    @property
    def has_symbols(self) -> bool: ...

    @property
    def module(self) -> fx.GraphModule: ...

    @property
    def signature(self) -> Signature: ...


@dataclass(frozen=True)
class TracedGraph:
    role: str
    frozen: Collection[int]
    module: fx.GraphModule
    examples: Sequence[Any]

    @functools.cached_property
    def signature(self) -> Signature:
        return signature_of(self.examples, self.role)

    @property
    def has_symbols(self) -> bool:
        return bool(self.signature.likely_values)


def signature_of(examples: Sequence[Any], role: str) -> Signature:
    from dynabackend.importing.signature import Signature

    # A saved tensor may come back as a copy, made by a hook or by the forward graph.
    return Signature(examples, trusts_strides=role not in CHECKED_ROLES)
