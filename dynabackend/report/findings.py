"""Defines the plain values that make up a report."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeVar

from dynabackend.graph.source_lines import SourceLine
from dynabackend.report.advice import FOR_BOUNDARIES, Advice, look_up
from dynabackend.tuning.trials import Trial

ATEN, TILED_KERNEL = "ATen", "tiled kernel"

Item = TypeVar("Item")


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

    @property
    def advice(self) -> Advice | None:
        return look_up(FOR_BOUNDARIES, self.reason)


class Layer(NamedTuple):
    path: str  # it ends in a number, as in "encoder.layers.3"
    kind: str  # the name of its class


class Label(NamedTuple):
    ops: str  # the heaviest comes first
    shape: str = ""  # of the step's largest result
    module: str = ""
    layer: Layer | None = None  # the outermost numbered module around it
    line: SourceLine | None = None


@dataclass(eq=False, kw_only=True)
class Step:
    """Describes a launch or a call."""

    kind: ClassVar[str]
    label: Label
    lines: list[SourceLine]
    reads: list[Step | Input] = field(default_factory=list, repr=False)  # whose memory it reads
    predicted: float = 0.0  # seconds, by the cost model
    measured: float | None = None

    @property
    def seconds(self) -> float:
        return self.predicted if self.measured is None else self.measured


@dataclass(eq=False)
class Kernel(Step):
    """Launches of the same code on the same types have the same name."""

    kind = "kernel"
    name: str
    ops: list[str]
    formula: str
    buffers: tuple[Buffer, ...]
    sizes: dict[str, str]  # the formula's sizes in terms of the graph's
    bytes_moved: int
    scratch_bytes: int  # the memory that it takes for itself while it runs
    # Generates code for "triton", "llvm", or None: whichever the report's target runs.
    generate: Callable[[str | None], str] = field(repr=False)

    @property
    def source(self) -> str:
        return self.generate(None)


@dataclass(eq=False)
class Call(Step):
    """Describes a library call, or a fallback, which also has a reason and advice."""

    kind = "library call"
    op: str
    operands: str
    route: str = ATEN  # or TILED_KERNEL
    reason: str = ""
    advice: Advice | None = None


class Fallback(Call):
    kind = "fallback"


class Cause(NamedTuple):
    """Says why a matrix is stored, and what would end that."""

    reason: str
    advice: Advice

    @property
    def can_change(self) -> bool:
        return not self.advice.startswith("nothing")


@dataclass(frozen=True, eq=False)
class StoredMatrix:
    type: str
    bytes: int
    line: SourceLine | None  # where it is made
    causes: list[Cause]

    @property
    def is_avoidable(self) -> bool:
        return all(cause.can_change for cause in self.causes)

    @property
    def reason(self) -> str:
        return "; and ".join(dict.fromkeys(cause.reason for cause in self.causes))

    @property
    def advice(self) -> str:
        causes = (cause for cause in self.causes if cause.can_change == self.is_avoidable)
        return "; and also ".join(dict.fromkeys(cause.advice for cause in causes))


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
    advice: Advice
    line: SourceLine
    uncompiled: tuple[str, ...] = ()  # the functions that Dynamo gives up on because of it
    hint: str = ""  # Dynamo's own


@dataclass(eq=False)
class GraphReport:
    """Describes one compilation of one graph, with byte counts for the call that caused it."""

    function: str
    role: str
    inputs: list[Input] = field(default_factory=list)
    symbols: dict[str, int] = field(default_factory=dict)
    none_arguments: list[str] = field(default_factory=list)
    none_operands: list[str] = field(default_factory=list)  # one entry for each op that had some
    steps: list[Step] = field(default_factory=list)
    matrices: list[StoredMatrix] = field(default_factory=list)
    tiled_products: list[Call] = field(default_factory=list)
    decisions: list[DecisionReport] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    bytes_moved: int = 0
    eager_bytes_moved: int = 0
    temporary_bytes: int = 0
    seconds: dict[str, float] = field(default_factory=dict)  # for each stage of compiling it
    cuda_graph: str = ""  # whether it is captured, if the mode asks for that

    @property
    def predicted_seconds(self) -> float:
        return sum(step.predicted for step in self.steps)

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in self.steps if isinstance(step, Kernel)]


class Timing(NamedTuple):
    calls: int | None  # None stands for whatever calls a script has made, all added up
    outside_seconds: float = 0.0  # the part of a call that is in no step


@dataclass(repr=False)
class Findings:
    graphs: list[GraphReport] = field(default_factory=list)
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    timing: Timing | None = None

    @property
    def steps(self) -> list[Step]:
        return [step for graph in self.graphs for step in graph.steps]

    @property
    def kernels(self) -> list[Kernel]:
        """Return one `Kernel` for each launch, in the order in which they run."""
        return [step for step in self.steps if isinstance(step, Kernel)]

    @property
    def library_calls(self) -> list[Call]:
        steps = (step for graph in self.graphs for step in (*graph.steps, *graph.tiled_products))
        return [step for step in steps if type(step) is Call]

    @property
    def fallbacks(self) -> list[Fallback]:
        return [step for step in self.steps if isinstance(step, Fallback)]

    @property
    def seconds(self) -> float:
        """Return the time of a call: the measured one if there is one, or else the predicted."""
        outside = self.timing.outside_seconds if self.timing else 0.0
        return sum(step.seconds for step in self.steps) + outside

    @property
    def matrices(self) -> list[StoredMatrix]:
        """Return the large stored matrices: first those that could be avoided, each by size."""
        found = (matrix for graph in self.graphs for matrix in graph.matrices)
        return sorted(found, key=lambda matrix: (not matrix.is_avoidable, -matrix.bytes))


def grouped(items: Iterable[Item], key: Callable[[Item], object]) -> list[list[Item]]:
    """Put items with equal keys together, in the order of their first appearance."""
    groups: dict[object, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def kind_of(step: Any) -> object:
    """Return a value that is equal for steps that do the same to the same types."""
    return step.name if isinstance(step, Kernel) else (step.op, step.operands, step.reason)


def place_of(line: SourceLine) -> str:
    return str(line._replace(text=""))
