"""Finds the tensors whose rows can be computed along with the same rows of a product's factor."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeGuard

from dynabackend.graph.graph import reachable, sources_of, tensors_in
from dynabackend.graph.values import Assembled, Computed, Read, Tensor
from dynabackend.ops.registry import LIBRARY_OPS, aten
from dynabackend.planning.contraction import Contraction
from dynabackend.planning.pairwise import GROWTH
from dynabackend_codegen.ir.dtypes import I64
from dynabackend_codegen.ir.index import Index, Var, flatten, unflatten
from dynabackend_codegen.ir.sizes import Size, exact_quotient, normal, product
from dynabackend_codegen.ir.traversal import postorder

PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
Dims = tuple[int, ...]


class Misaligned(Exception):
    """A large tensor needs other rows than its own, so it would have to be stored whole."""


@dataclass
class Rows:
    """Tensors that are cut at the same places. The loop counts *units*, each of one or more rows.

    A unit of a member needs only the same unit of the other members.
    """

    factor: Computed
    length: Size  # the factor's rows
    units: Size
    required: Collection[Tensor]  # these are in memory anyway
    members: dict[Computed, Dims] = field(default_factory=dict)  # with the dims of their rows
    matrices: set[Tensor] = field(default_factory=set)  # the members that are as large as `factor`
    costly: set[Tensor] = field(default_factory=set)  # those that stem from it or from a reduction
    totals: dict[Computed, list[Var]] = field(default_factory=dict)  # reductions over the rows
    results: list[Computed] = field(default_factory=list)  # the members that are read afterwards
    is_repeated: bool = False  # a costly matrix is also computed outside, as for a column's softmax

    def grown(self, dims: Dims, tensors: Sequence[Tensor]) -> Rows | None:
        """Add the factor, cut along `dims`, and all of the live `tensors` that can join it."""
        try:
            self._add_matrix(self.factor, dims)
            for tensor in tensors:
                self._offer(tensor)
        except Misaligned:
            return None
        self._settle(tensors)
        # A member may have been taken for an operand by those that came before it.
        cuts = {x: [x.over[dim] for dim in dims] for x, dims in self.members.items()} | self.totals
        return None if any(self._sources(*each) is None for each in cuts.items()) else self

    @property
    def operands(self) -> list[Tensor]:
        reads = (read.tensor for x in (*self.members, *self.totals) for read in x.reads)
        return [x for x in dict.fromkeys(reads) if not (x in self.members or is_counting(x))]

    @property
    def reducing(self) -> list[Computed]:
        """The members and totals that are smaller than the matrices."""
        return [x for x in (*self.members, *self.totals) if x not in self.matrices]

    @property
    def products(self) -> list[Contraction]:
        """The products that have one of the matrices as a factor."""
        return [*filter(None, map(product_of, self.reducing))]

    @property
    def factors(self) -> list[Computed]:
        read = {read.tensor for each in self.products for read in each.operands}
        return [x for x in self.members if x in read and x in self.matrices]

    @property
    def shared(self) -> set[Tensor]:
        """The factors of the products that are also computed outside the loop."""
        products = filter(product_of, self.matrices if self.is_repeated else ())
        return {source for each in products for source in sources_of(each)} - {*self.members}

    def scale(self, extents: Iterable[Size]) -> Size | None:
        """Return how many of these rows a unit has. A slice may lack the last few units."""
        count = product(extents)
        lacking = normal(self.units - count)
        is_shorter = type(lacking) is int and 0 < lacking * GROWTH < self.factor.env.estimate(count)
        return 1 if is_shorter else exact_quotient(count, self.units)

    def is_large(self, tensor: Tensor) -> bool:
        return tensor.estimated_numel * GROWTH > self.factor.estimated_numel

    def _add_matrix(self, first: Computed, dims: Dims) -> None:
        pending, added = [(first, dims)], []
        while pending:
            tensor, dims = pending.pop()
            if self.members.setdefault(tensor, dims) != dims or not self._can_copy(tensor):
                raise Misaligned
            if tensor not in self.matrices:
                self.matrices.add(tensor)
                added.append(tensor)
                sources = self._sources(tensor, [tensor.over[dim] for dim in dims])
                if sources is None:
                    raise Misaligned
                pending += sources
        for tensor in sorted(added, key=lambda each: each.serial):
            is_first = tensor is self.factor or tensor.reductions
            if is_first or any(read.tensor in self.costly for read in tensor.reads):
                self.costly.add(tensor)

    def _can_copy(self, tensor: Tensor) -> bool:
        if type(tensor) is not Computed or tensor.table or tensor.ranks:
            return False
        return (
            tensor.origin.epoch == self.factor.origin.epoch
            and LIBRARY_OPS.get(tensor.origin.op, "matrix_library") == "matrix_library"
            and not any(var.limit for node in tensor.reductions for var in node.over)
        )

    def _is_matrix(self, tensor: Tensor) -> bool:
        """Return whether a source is made in the loop. A product must outgrow its factors."""
        if not isinstance(tensor, Computed) or tensor in self.required or not self.is_large(tensor):
            return False
        factors = tensor.origin.args[-2:] if tensor.origin.op in PRODUCTS else ()
        return tensor.estimated_numel > sum(x.estimated_numel for x in factors)

    def _sources(self, tensor: Computed, rows: list[Var]) -> list[tuple[Computed, Dims]] | None:
        """Return the matrices behind `tensor` with their rows, if it reads only its own unit."""
        extents = [var.extent for var in rows]
        if not rows or (scale := self.scale(extents)) is None:
            return None
        unit = Var(self.units)
        row = unit.index * scale + Var(scale).index
        placed = dict(zip(rows, unflatten(row, extents), strict=True))
        is_whole = normal(self.units * scale) == product(extents)
        found = []
        for read in tensor.reads:
            source = read.tensor
            if source in self.members or (not product_of(tensor) and self._is_matrix(source)):
                assert isinstance(source, Computed)
                at = [index.substitute(placed) for index in read.at]
                is_plain = is_whole and read.mask.free.isdisjoint(rows)
                moving = tuple(n for n, x in enumerate(at) if unit in x.free and not x.values)
                known = self.members.get(source)
                for dims in [known] if known else [moving, *((n,) for n in moving)]:
                    if self._stays_in_unit(source, dims, at, unit, is_plain):
                        break
                else:
                    return None
                found += [] if known else [(source, dims)]
        return found

    def _stays_in_unit(
        self, source: Tensor, dims: Dims, at: list[Index], unit: Var, is_plain: bool
    ) -> bool:
        """An offset that is the same in every unit, and in bounds in each, stays inside it."""
        extents = [source.shape[dim] for dim in dims]
        if not dims or (scale := self.scale(extents)) is None:
            return False
        offset = flatten([at[dim] for dim in dims], extents) - unit.index * scale
        return unit not in offset.free and (is_plain or offset.within(scale))

    def _offer(self, tensor: Tensor) -> None:
        """Add a tensor that reads a costly one, if it keeps the rows apart or adds them up."""
        if not isinstance(tensor, Computed | Assembled):
            return
        reads = [read for read in tensor.reads if read.tensor in self.costly]
        if not reads or tensor in self.members:
            self.costly.update([tensor] * bool(reads))
            return
        is_product = tensor.origin.op in PRODUCTS
        is_large = self.is_large(tensor) and not is_product
        is_direct = any(read.tensor in self.matrices for read in reads)
        is_free = self._can_copy(tensor) and not (is_large and tensor in self.required)
        is_free &= is_direct or not product_of(tensor)
        has_joined = (
            is_free and isinstance(tensor, Computed) and self._join(tensor, reads[0], is_large)
        )
        if is_large and is_direct and not has_joined:
            raise Misaligned

    def _join(self, tensor: Computed, read: Read, is_large: bool) -> bool:
        spanned = {var for dim in self.members[read.tensor] for var in read.at[dim].free}  # type: ignore[index]
        rows = [var for var in tensor.over if var in spanned]
        is_total = (
            not rows and read.tensor in self.matrices and _is_plain_total(tensor, self.members)
        )
        if is_total:
            rows = [var for var in tensor.reductions[0].over if var in spanned]
        if (sources := self._sources(tensor, rows)) is None:
            return False
        dims = tuple(tensor.over.index(var) for var in rows if not is_total)
        if is_total:
            self.totals[tensor] = rows
        elif is_large:
            self._add_matrix(tensor, dims)
        else:
            self.members[tensor] = dims
            if tensor.origin.op not in PRODUCTS or tensor is not tensor.origin.result:
                self.costly.add(tensor)
        for source in sources:
            self._add_matrix(*source)
        return True

    def _settle(self, tensors: Sequence[Tensor]) -> None:
        """Leave out what may as well follow the loop, and find what must be read after it."""
        ends = [x for x in self.members if x.origin.op in PRODUCTS]
        ends += [x for x in self.members if any(read.tensor in self.matrices for read in x.reads)]
        inside = set(ancestors([*ends, *self.matrices, *self.totals], self.members))
        self.members = {x: dims for x, dims in self.members.items() if x in inside}
        # What the operands are made from keeps its own formula, since it comes before the loop.
        before = set(ancestors(self.operands))
        self.totals = {x: rows for x, rows in self.totals.items() if x not in before}
        others = (x for x in tensors if x not in self.members and x not in self.totals)
        read = {each.tensor for x in others for each in getattr(x, "reads", ())}
        wanted = [x for x in self.members if x in read or x in self.required]
        before.update(ancestors(x for x in wanted if x in self.matrices))  # these are made twice
        self.results = [x for x in wanted if x not in before]
        self.is_repeated = any(x.reductions for x in self.members if x in self.matrices & before)
        needed = set(ancestors([*self.results, *self.totals], self.members))
        self.members = {x: dims for x, dims in self.members.items() if x in needed}
        self.matrices &= needed


def is_counting(tensor: Tensor) -> TypeGuard[Computed]:
    """Return whether a tensor is like `arange`, whose formula lets kernels fold tests."""
    return isinstance(tensor, Computed) and tensor.element is I64 and not tensor.reads


def product_of(tensor: Tensor) -> Contraction | None:
    found = Contraction.of(tensor)
    return found if found and tensor.origin.op in PRODUCTS else None


def ancestors(roots: Iterable[Tensor], within: Collection[Tensor] | None = None) -> list[Tensor]:
    """Return the tensors and all that they are made from, or only those sources `within` a set."""

    def sources(tensor: Tensor) -> list[Tensor]:
        found = sources_of(tensor)
        if tensor.origin and not isinstance(tensor, Computed | Assembled):
            found = [x.base for x in tensors_in((tensor.origin.args, tensor.origin.kwargs))]
        return [x for x in found if within is None or x in within]

    return reachable(roots, sources)


def _is_plain_total(tensor: Computed, members: Collection[Tensor]) -> bool:
    """Return whether a tensor reads `members` only in one reduction, which may be regrouped."""
    if len(tensor.reductions) != 1 or tensor.origin.replicated:
        return False
    (total,) = tensor.reductions
    around = postorder([tensor.body], lambda node: node is total)
    is_apart = not any(isinstance(node, Read) and node.tensor in members for node in around)
    return is_apart and total.reducer.prim is not None and not total.fixed_order
