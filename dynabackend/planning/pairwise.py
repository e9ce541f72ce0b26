"""Finds pairwise values: those that are far larger than every stored tensor behind them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from dynabackend.graph.graph import sources_of
from dynabackend.graph.values import Computed, Read, Tensor
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import BOOL
from dynabackend_codegen.ir.index import Var, linear
from dynabackend_codegen.ir.sizes import Size, is_static, normal, product

# A value counts as pairwise if it is more than this many times the size of what it is made from.
GROWTH = 8
_MOST_SOURCES = 4
_FEWEST_WINDOWS = 2


@dataclass(frozen=True)
class _Sources:
    """The stored tensors behind a tensor."""

    spans: set[frozenset[Var]]  # for each, the tensor's variables that it ranges over
    sizes: set[Size]  # the numbers of elements of the largest ones


class Pairwise:
    """Is told of the tensors that may be inlined, in the order of their definitions."""

    def __init__(self) -> None:
        self._sources: dict[Tensor, _Sources] = {}
        self._found: set[Tensor] = set()
        self.reductions: set[Tensor] = set()  # those that reduce a pairwise value
        self.scores: set[Tensor] = set()  # products that stream well, however little they grow
        self.masked: set[Tensor] = set()  # those that follow from a fill under a pairwise mask

    def __contains__(self, tensor: object) -> bool:
        return tensor in self._found

    def add(self, tensor: Computed) -> None:
        sources, env = self._sources_of(tensor), tensor.env
        bound = {var for reduction in tensor.reductions for var in reduction.over}
        if bound and _outgrows(sources, [*tensor.over, *bound]):
            self.reductions.add(tensor)
        slack = 1 if tensor in self.scores else 2
        slacks = (normal(slack * size - tensor.type.numel) for size in sources.sizes)
        if tensor.reductions and any(map(env.proves_nonnegative, slacks)):
            return  # it has shrunk back to the size of a source, and counts as one
        self._sources[tensor] = sources
        operands = sources_of(tensor)
        # Pairs that are flattened or gathered span every source, so there only sizes can tell.
        is_of_pairs = not self._found.isdisjoint(operands) and self._is_far_larger(tensor)
        if is_of_pairs:
            alike = (x for x in operands if x.estimated_numel >= tensor.estimated_numel)
            self._found.update(filter(self._is_far_larger, alike))
        if is_of_pairs or _outgrows(sources, tensor.over):
            self._found.add(tensor)
            if self._is_masked(tensor):
                self.masked.add(tensor)

    def add_patches(self, tensors: Iterable[Tensor]) -> None:
        """Add those that hold each element of an image several times, once for each window.

        Products have their routes by then, since they read patches best as a convolution would.
        """
        images: dict[Tensor, int] = {}
        for tensor in (x for x in tensors if isinstance(x, Computed)):
            if any(read.tensor in images or _overlaps(read) for read in tensor.reads):
                image = max(images.get(x.tensor, x.tensor.estimated_numel) for x in tensor.reads)
                if tensor.estimated_numel > _FEWEST_WINDOWS * image:
                    images[tensor] = image
        self._found.update(images)

    def _is_far_larger(self, tensor: Tensor) -> bool:
        sizes = self._sources[tensor].sizes if tensor in self._sources else ()
        largest = max(map(tensor.env.estimate, sizes), default=tensor.estimated_numel)
        return tensor.estimated_numel > GROWTH * largest

    def _is_masked(self, tensor: Computed) -> bool:
        sources = sources_of(tensor)
        has_mask = any(x in self._found and x.element is BOOL for x in sources)
        selects = any(x.applies(prims.SELECT) for x in tensor.nodes)
        return (has_mask and selects) or not self.masked.isdisjoint(sources)

    def _sources_of(self, tensor: Computed) -> _Sources:
        spans, sizes = {frozenset[Var]()}, set[Size]()
        for read in tensor.reads:
            source = read.tensor
            if source not in self._sources:
                spans.add(read.free)
                sizes.add(source.type.numel)
                continue
            assert isinstance(source, Computed)
            index_of = dict(zip(source.over, read.at, strict=True))
            for span in self._sources[source].spans:
                spans.add(frozenset().union(*(index_of[v].free for v in span if v in index_of)))
            sizes |= self._sources[source].sizes
        if tensor.table:  # it reads a whole matrix at fixed places, and is no larger for that
            own = {var for var, n in zip(tensor.over, tensor.table.periods, strict=True) if n > 1}
            spans = {span | own for span in spans}
        if len(sizes) > _MOST_SOURCES:
            ranked = sorted(sizes, key=lambda size: (-tensor.env.estimate(size), str(size)))
            sizes = set(ranked[:_MOST_SOURCES])
        return _Sources({s for s in spans if not any(s < other for other in spans)}, sizes)


def _overlaps(read: Read) -> bool:
    """Return whether a read slides windows along some dim."""
    sums = (index for index in read.at if sum(isinstance(x, Var) for x, _ in index.terms) > 1)
    return any(linear(index.terms).digits() is None for index in sums)


def _outgrows(sources: _Sources, variables: Iterable[Var]) -> bool:
    growths = (product(v.extent for v in variables if v not in span) for span in sources.spans)
    return all(not is_static(growth) or growth > GROWTH for growth in growths)
