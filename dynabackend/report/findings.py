"""Defines the plain values that make up a report."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from dynabackend.graph.source_lines import SourceLine

ATEN, TILED_KERNEL = "ATen", "tiled kernel"


@dataclass(frozen=True)
class Input:
    name: str
    type: str
    is_state: bool  # a parameter or buffer or, in a backward graph, a saved tensor


@dataclass(frozen=True)
class Buffer:
    name: str  # as in the kernel's formula
    type: str
    reason: str  # why the kernel stores it; empty if it only reads it
    advice: str


@dataclass(frozen=True, eq=False)
class Kernel:
    """Describes one launch. Launches of the same code on the same types have the same name."""

    name: str
    ops: list[str]
    formula: str
    buffers: tuple[Buffer, ...]
    sizes: dict[str, str]  # the formula's sizes in terms of the graph's
    lines: list[SourceLine]
    bytes_moved: int
    scratch_bytes: int  # the memory that it takes for itself while it runs
    # Generates code for "triton", "llvm", or None: whichever the report's target runs.
    generate: Callable[[str | None], str] = field(repr=False)

    @property
    def source(self) -> str:
        return self.generate(None)


@dataclass(frozen=True, eq=False)
class LibraryCall:
    op: str
    route: str  # ATEN or TILED_KERNEL
    operands: str
    lines: list[SourceLine]


@dataclass(frozen=True, eq=False)
class Fallback:
    op: str
    reason: str
    advice: str
    operands: str
    lines: list[SourceLine]


Step = Kernel | LibraryCall | Fallback


@dataclass(frozen=True, eq=False)
class DecisionReport:
    subject: str
    choice: str
    seconds: float | None  # the cost model's estimate
    reason: str
    rejected: dict[str, float | str]  # each other choice, with its estimate or what ruled it out
    lines: list[SourceLine]


@dataclass(frozen=True)
class GraphBreak:
    reason: str
    advice: str
    line: SourceLine
    uncompiled: tuple[str, ...] = ()  # the functions that Dynamo gives up on because of it


@dataclass(frozen=True)
class GraphReport:
    """Describes one compilation of one graph, with byte counts for the call that caused it."""

    function: str
    role: str
    inputs: list[Input] = field(default_factory=list)
    symbols: dict[str, int] = field(default_factory=dict)
    none_arguments: list[str] = field(default_factory=list)
    none_operands: list[str] = field(default_factory=list)  # one entry for each op that had some
    steps: list[Step] = field(default_factory=list)
    # The steps and inputs whose memory each step reads.
    reads: dict[Step, list[Step | Input]] = field(default_factory=dict)
    tiled_products: list[LibraryCall] = field(default_factory=list)
    decisions: list[DecisionReport] = field(default_factory=list)
    bytes_moved: int = 0
    eager_bytes_moved: int = 0
    temporary_bytes: int = 0
    predicted_seconds: float = 0  # of one call, by the cost model
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in self.steps if isinstance(step, Kernel)]

    @property
    def library_calls(self) -> list[LibraryCall]:
        return [s for s in self.steps if isinstance(s, LibraryCall)] + self.tiled_products

    @property
    def fallbacks(self) -> list[Fallback]:
        return [step for step in self.steps if isinstance(step, Fallback)]


def grouped(steps: Iterable[Step]) -> list[list[Step]]:
    """Group equal steps together, in the order of their first appearance."""
    groups: dict[object, list[Step]] = {}
    for step in steps:
        if isinstance(step, Kernel):
            key: object = step.name
        else:
            key = step.op, step.operands, step.reason if isinstance(step, Fallback) else step.route
        groups.setdefault(key, []).append(step)
    return list(groups.values())
