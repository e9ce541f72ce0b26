"""Finds the large matrices that a plan stores, and traces each to what keeps it in memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from dynabackend.graph.graph import Node, Route, tensors_in
from dynabackend.graph.source_lines import source_lines
from dynabackend.graph.values import Assembled, Tensor
from dynabackend.ops.registry import LIBRARY_OPS
from dynabackend.pipeline import Compilation
from dynabackend.planning.costs import nbytes
from dynabackend.planning.decision import Choice
from dynabackend.planning.pairwise import GROWTH
from dynabackend.planning.plan import Launch
from dynabackend.report import advice
from dynabackend.report.advice import Advice
from dynabackend.report.findings import Cause, StoredMatrix, place_of
from dynabackend.report.labels import short_name
from dynabackend.report.traffic import is_view, nodes_of, operands_of, results_of

LARGE_BYTES = 2 << 20

_Kind = tuple[tuple[int, ...], torch.dtype]

_IN_BUDGET = Cause("storing it is the quickest, and it fits the memory budget", Advice.NO_BUDGET)
_SAVED_IN_BUDGET = Cause("it is saved for backward, within the memory budget", Advice.NO_BUDGET)
_SAVED = Cause("it is saved for backward", Advice.CHECKPOINT)
_BESIDE_PRODUCT = Cause(
    "a matrix product, convolution or attention writes or reads it", Advice.PROPORTIONAL
)
_FROM_PARAMETERS = Cause("each call computes it again from parameters alone", Advice.FREEZE)
_RETURNED = Cause("it is returned", Advice.REDUCE_INSIDE)


class Matrices:
    """Is shown the graphs of a program in order, since a matrix may pass from one to the next.

    Dynamo does not say which output becomes which input, so they are matched by shape and dtype.
    """

    def __init__(self) -> None:
        # These are the matrices that have left a graph, by where they went.
        self._crossing: dict[_Kind, StoredMatrix] = {}
        self._saved: dict[_Kind, StoredMatrix] = {}
        self._returned: set[_Kind] = set()
        self._pairwise: set[_Kind] = set()

    def stored_by(
        self,
        compilation: Compilation,
        results: Collection[Tensor],
        state: Collection[Tensor],
        crossing: Cause | None,
    ) -> list[StoredMatrix]:
        """`crossing` says why `results` leave the graph, unless they go to the program's caller."""
        is_backward = compilation.role == "backward"
        earlier = self._saved if is_backward else self._crossing
        inputs = (x for x in tensors_in(compilation.plan.graph.inputs) if _kind(x) in earlier)
        arrived = {x: earlier[_kind(x)] for x in inputs if is_backward or x not in state}
        pairwise = [x for x in arrived if _kind(x) in self._pairwise]
        inherited = [cause for x in pairwise if is_backward for cause in arrived[x].causes]
        search = _Search(compilation, results, state, pairwise, crossing, inherited)
        for tensor, matrix in arrived.items() if not is_backward else ():
            matrix.causes.extend(_in_aten(search.readers[tensor]))
            if tensor not in pairwise and _products(search.readers[tensor]):
                matrix.causes.append(_BESIDE_PRODUCT)
        found = []
        for tensor, causes in search.run():
            line, kind = next(iter(source_lines([tensor.origin])), None), _kind(tensor)
            found.append(StoredMatrix(str(tensor.type), nbytes(tensor), line, causes))
            if search.is_pairwise(tensor):
                self._pairwise.add(kind)
            if tensor in search.saved:
                self._saved[kind] = found[-1]
            elif tensor in search.results and crossing:
                self._crossing[kind] = found[-1]
            elif tensor in search.results:
                self._returned.add(kind)
        return found

    def note_results(self, results: Iterable[Any]) -> None:
        """A matrix that crosses a break and is returned in the end needs more than one change."""
        kinds = {(x.shape, x.dtype) for x in results if type(x) is torch.Tensor and not x.is_nested}
        for kind in (self._crossing.keys() & self._pairwise & kinds) - self._returned:
            self._crossing[kind].causes.append(_RETURNED)


@dataclass
class _Search:
    compilation: Compilation
    results: Collection[Tensor]
    state: Collection[Tensor]
    pairwise_inputs: Collection[Tensor]
    crossing: Cause | None
    inherited: list[Cause]  # the causes of the saved matrices that a backward graph starts from

    def __post_init__(self) -> None:
        self.plan = self.compilation.plan
        graph, owner = self.plan.graph, self._owner
        self.results = set(map(owner, self.results))
        self.saved = set(map(owner, graph.returned)) - self.results
        self.decisions = {each.subject: each for each in self.plan.decisions}
        self.reasons = self.plan.reasons
        self.writers: dict[Tensor, Launch | Node] = {}
        self.readers: dict[Tensor, list[Launch | Node]] = defaultdict(list)
        inputs = set(tensors_in(graph.inputs))
        for step in self.plan.runs:
            if not (step.is_frozen if isinstance(step, Launch) else is_view(step)):  # it allocates
                for tensor in map(owner, operands_of(step)):
                    if tensor in self.writers or tensor in inputs:
                        self.readers[tensor].append(step)
                for tensor in map(owner, results_of(step)):
                    if tensor not in inputs and tensor.origin:
                        self.writers.setdefault(tensor, step)
        # For each node, the size of the largest tensor behind it that is not pairwise itself.
        self.behind: dict[Node, int] = {}
        small = {tensor: tensor.estimated_numel // GROWTH**2 for tensor in self.pairwise_inputs}
        for node in graph.nodes:
            sizes = (small.get(x, x.estimated_numel) for x in operands_of(node))
            self.behind[node] = max(sizes, default=0)
            for tensor in tensors_in(node.result):
                if tensor.origin is node and self.is_pairwise(tensor):
                    small[tensor] = self.behind[node]
        self.causes: dict[Tensor, list[Cause]] = {}

    def _owner(self, tensor: Tensor) -> Tensor:
        return self.plan.destinations.get(tensor.base, tensor.base)

    def is_pairwise(self, tensor: Tensor) -> bool:
        behind = self.behind.get(tensor.origin, tensor.estimated_numel)
        return tensor.estimated_numel > GROWTH * behind

    def run(self) -> list[tuple[Tensor, list[Cause]]]:
        """Visit later tensors first, since one may be stored only because they are."""
        for tensor in filter(_is_large_matrix, reversed(self.writers)):
            is_result = tensor in self.results and not self.crossing
            if not is_result or (self.is_pairwise(tensor) and self.compilation.role != "backward"):
                causes = self._obstacles(tensor) or self._choices(tensor)
                self.causes[tensor] = list(dict.fromkeys(causes))
        return list(reversed(self.causes.items()))

    def _obstacles(self, tensor: Tensor) -> list[Cause]:
        """Return what leaves the plan no choice. Each has to go before the matrix does."""
        found = _in_aten([self.writers[tensor]])
        in_place = (each for each, place in self.plan.destinations.items() if place is tensor)
        for each in (tensor, *in_place):
            if isinstance(each, Assembled):
                reason = f"{_named(each.origin)} writes it piece by piece"
                way_out = advice.look_up(advice.FOR_PIECES, short_name(each.origin))
                found.append(Cause(reason, way_out))
        found += _in_aten(self.readers[tensor])
        if tensor in self.results:
            found.append(self.crossing or _RETURNED)
        if found and not self.is_pairwise(tensor):
            found += self._beside_products(tensor)
        return found

    def _choices(self, tensor: Tensor) -> list[Cause]:
        """Return why the plan stores a matrix that nothing forces into memory."""
        writer, readers = self.writers[tensor], self.readers[tensor]
        sources = set(operands_of(writer)).difference(results_of(writer))
        can_freeze = isinstance(writer, Launch) and self.compilation.role == "inference"
        if can_freeze and sources and sources.issubset(self.state) and not self.is_pairwise(tensor):
            return [_FROM_PARAMETERS]
        later = [self._owner(x) for step in readers for x in results_of(step)]
        later = [x for x in later if x in self.causes and nbytes(x) * GROWTH > nbytes(tensor)]
        if later and self.is_pairwise(tensor):
            return [cause for each in later for cause in self.causes[each]]
        if self._spends_budget(tensor, is_reduced=not later):
            return [_SAVED_IN_BUDGET if tensor in self.saved else _IN_BUDGET]
        return self._unavoidable(tensor)

    def _spends_budget(self, tensor: Tensor, is_reduced: bool) -> bool:
        """Return whether the plan could do without a matrix, and would with no memory to spend."""

        def has_alternative(subject: Tensor | Node, *choices: Choice) -> bool:
            rejected = self.decisions[subject].rejected if subject in self.decisions else {}
            return any(isinstance(rejected.get(choice), float) for choice in choices)

        machine = self.compilation.machine_for(tensor.device)
        if machine is None or nbytes(tensor) <= machine.cache_bytes:
            return False
        made_by, read_by = _products([self.writers[tensor]]), _products(self.readers[tensor])
        if not self.is_pairwise(tensor):
            is_outer = is_reduced and tensor not in self.saved and not read_by
            return is_outer and any(has_alternative(node, Choice.FUSE) for node in made_by)
        return (
            tensor in self.saved
            or has_alternative(tensor, Choice.INLINE, Choice.RECOMPUTE)
            or any(has_alternative(node, Choice.FUSE) for node in (*made_by, *read_by))
        )

    def _unavoidable(self, tensor: Tensor) -> list[Cause]:
        reason = self.reasons.get(tensor) or f"{_named(tensor.origin)} writes it"
        if self.is_pairwise(tensor):
            return self.inherited or [Cause(reason, Advice.IN_CHUNKS)]
        if tensor in self.saved:
            return [_SAVED]
        return self._beside_products(tensor) or [Cause(reason, Advice.PROPORTIONAL)]

    def _beside_products(self, tensor: Tensor) -> list[Cause]:
        has_product = _products([self.writers[tensor], *self.readers[tensor]])
        return [_BESIDE_PRODUCT] if has_product else []


def _in_aten(steps: Iterable[Launch | Node]) -> list[Cause]:
    return [
        Cause(f"{_named(step)} runs in ATen, as {step.reason}", advice.for_matrix_in_aten(step))
        for step in steps
        if isinstance(step, Node) and step.route is Route.FALLBACK
    ]


def _named(node: Node) -> str:
    lines = source_lines([node])
    return short_name(node) + (f" at {place_of(lines[0])}" if lines else "")


def _products(steps: Iterable[Launch | Node]) -> list[Node]:
    return [node for step in steps for node in nodes_of(step) if node.op in LIBRARY_OPS]


def _kind(tensor: Tensor) -> _Kind:
    return tuple(map(tensor.env.estimate, tensor.shape)), tensor.dtype


def _is_large_matrix(tensor: Tensor) -> bool:
    return nbytes(tensor) >= LARGE_BYTES and sum(size > 1 for size in _kind(tensor)[0]) > 1
