"""A region under construction: some stores, and the formulas inlined into them so far.

Loop variables get split (to undo a reshape) and unified (when regions merge) while it grows.
Expressions already recorded are left as they are; `renames` is applied to them all at the end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from dynabackend.graph.graph import Node
from dynabackend.graph.values import Computed, Read, Tensor, Write
from dynabackend.planning.costs import LARGEST_REGION, LARGEST_UNROLLED_REGION, is_short, points
from dynabackend.planning.ordering import ScheduleNode
from dynabackend.shapes.env import SizeEnv
from dynabackend_codegen.ir.expr import TRUE, Check, Expr, Reduce, check
from dynabackend_codegen.ir.index import Index, Var, in_order, undividing, unflatten
from dynabackend_codegen.ir.sizes import Size, product
from dynabackend_codegen.ir.traversal import Rewriter


class Region:
    def __init__(
        self, env: SizeEnv, place: ScheduleNode, tensor: Tensor, loops: Sequence[Var]
    ) -> None:
        self.env = env
        self.place = place
        self.device = tensor.device
        self.parallel = list(loops)
        self.stores: dict[Tensor, Write] = {}
        self.definitions: dict[Expr, Expr] = {}
        self.renames: dict[Var, Index] = {}
        self.variables = list(loops)
        self.unsplittable: set[Var] = set()
        # The variables of tensors that are in memory anyway; nothing as small is worth avoiding.
        self.footprints = [frozenset(loops)]
        self.loads: dict[Tensor, list[Read]] = {}
        self.reductions: list[Reduce] = []
        self.nodes: dict[Node, None] = {}
        self.size = 0
        self.largest_size = LARGEST_REGION
        self.can_fail = False  # an inlined formula checks an index or a divisor
        self.points = points(env, loops)  # in its largest loop nest
        # Its rows are settled and it takes no reductions: a scatter, a scan or a matrix product.
        self.is_closed = False
        self.is_piece = False  # it is closed as one plain write of a tensor, and takes a product
        # Where results are few, the loops of a long reduction serve as axes. The reads that are
        # not inside any reduction then belong to a short epilogue, which has none of those axes.
        self.reduced_axes: list[Var] = []
        self.inside_reductions: set[Read] = set()
        self.packed: set[Read] = set()  # computed once, as a product packs its operand
        self.sorts = False  # its rows stay whole, and staging divides them if they are few
        self.merged_into: Region | None = None

    def current(self) -> Region:
        region = self
        while region.merged_into:
            region = region.merged_into
        return region

    def writes(self) -> Iterator[tuple[Tensor, Write]]:
        """Yield its stores in order, with one for each element of a table's group."""
        for tensor, write in sorted(self.stores.items(), key=lambda item: item[0].serial):
            group = [at for at, _ in tensor.table.group(write.at)] if tensor.table else []
            own = [Write(write.over, at, Read(tensor, at, TRUE)) for at in group]
            yield from ((tensor, each) for each in own or [write])

    def live(self, variables: Iterable[Var]) -> list[Var]:
        """What the variables have become."""
        return list(dict.fromkeys(Rewriter(self.renames).bound(tuple(variables))))

    def rename(self, renames: Mapping[Var, Index]) -> None:
        self.renames = {var: index.substitute(renames) for var, index in self.renames.items()}
        self.renames.update(renames)
        self.parallel = self.live(self.parallel)

    def updated(self, read: Read) -> Read:
        """The same element in terms of the live variables, with its divisions removed."""
        at = tuple(index.substitute(self.renames) for index in read.at)
        while any(self._split_for(index) for index in at):
            at = tuple(index.substitute(self.renames) for index in at)
        if at == read.at:
            return read
        self.definitions[read] = fresh = Read(read.tensor, at, read.mask)
        if read in self.inside_reductions:
            self.inside_reductions.add(fresh)
        if read in self.packed:
            self.packed.add(fresh)
        return fresh

    def _split_for(self, index: Index) -> bool:
        if split := undividing(index, self.unsplittable):
            self.variables += Rewriter(split).bound(tuple(split))
            self.rename(split)
        return bool(split)

    def covering_loops(self, read: Read) -> list[list[Var]] | None:
        """For each dim its variables, if the read visits every element or group just once."""
        dims, same, table = [], self.env.representative, read.tensor.table
        is_group = table is not None and table.first(read.at) is not None
        periods = read.tensor.periods if is_group else (1,) * len(read.at)
        for index, size, period in zip(read.at, read.tensor.shape, periods, strict=True):
            loops = (index // period).digits()
            if loops is None or same(product([period, *(v.extent for v in loops)])) != same(size):
                return None
            dims.append(loops)
        return dims if read.mask is TRUE and sum(map(len, dims)) == len(read.free) else None

    def is_epilogue(self, read: Read) -> bool:
        reduced = self.live(self.reduced_axes)
        is_outside = read not in self.inside_reductions
        return bool(reduced) and is_outside and set(reduced).isdisjoint(self.live(read.free))

    def axes_around(self, read: Read) -> list[Var]:
        reduced = self.live(self.reduced_axes) if self.is_epilogue(read) else []
        return [var for var in self.parallel if var not in reduced]

    def take_axes_from(self, read: Read, fewest: int) -> None:
        """Adds the loops of a reduction that has just been inlined to rows that are too few."""
        added = [var for var in self.live(read.free) if var not in self.parallel]
        if points(self.env, [*self.parallel, *added]) < fewest:
            added += self.live(self.reductions[-1].over)
        self.reduced_axes = sorted(added, key=self.live(self.variables).index)
        self.parallel = [*self.parallel, *self.reduced_axes]

    def has_footprint_of(self, variables: set[Var]) -> bool:
        return any(variables.issubset(self.live(footprint)) for footprint in self.footprints)

    def inline(self, read: Read, fixed_order: bool, is_pairwise: bool) -> list[Read]:
        """Defines `read` by its tensor's formula, and returns the reads that this brings in."""
        tensor = read.tensor
        assert isinstance(tensor, Computed)
        variables = dict(zip(tensor.over, read.at, strict=True))
        used = self.live(read.free)
        outer, mask, taken = used, read.mask, {*used, *self.axes_around(read)}
        if tensor.ranks:  # all reads of a sorted row bind the same variable, whatever their ranks
            taken = {v for x in tensor.over if x not in tensor.ranks for v in variables[x].free}
            outer, mask, self.sorts = in_order(taken), TRUE, True
            self.parallel = self.parallel if self.is_closed else outer
        bound: dict[tuple[Var, ...], tuple[Var, ...]] = {}
        for reduction in {node.over: node for node in tensor.reductions}.values():
            extents = [var.extent for var in reduction.over]
            if (fixed_order or reduction.fixed_order) and extents:
                # One flat loop that stays whole adds its terms in the same order in every kernel.
                loops = [self._loop(product(extents), taken, whole=True)]
                indices = unflatten(loops[0].index, extents)
            else:
                loops = [self._loop(extent, taken) for extent in extents]
                indices = [var.index for var in loops]
            variables.update(zip(reduction.over, indices, strict=True))
            bound[reduction.over] = tuple(loops)
            self.points = max(self.points, points(self.env, [*outer, *loops]))

        def restrict(node: Expr) -> Expr:
            if isinstance(node, Read):
                return node.tensor.at(node.at, node.mask & mask)
            if isinstance(node, Check):
                self.can_fail = True
                return check(node.value, node.ok | ~mask, node.fault)
            if isinstance(node, Reduce):
                node = node.in_fixed_order() if fixed_order else node
                if not is_short(node.over):
                    self.reductions.append(node)
            return node

        instance = _Instantiator(variables, restrict, bound)
        group = [*tensor.table.group(read.at)] if tensor.table else []
        for at, formula in group or [(read.at, tensor.body)]:
            self.definitions[Read(tensor, at, read.mask)] = instance.expr(formula)
        self.largest_size = LARGEST_UNROLLED_REGION if group else self.largest_size
        self.size += len(tensor.nodes)
        self.nodes[tensor.origin] = None
        if not is_pairwise and frozenset(used) not in self.footprints:
            self.footprints.append(frozenset(used))
        found = (instance.expr(source) for source in tensor.reads)
        sources = [source for source in found if isinstance(source, Read)]
        if tensor.reductions or read in self.inside_reductions:
            self.inside_reductions.update(sources)
        if read in self.packed:
            self.packed.update(source for source in sources if is_short(read.free - source.free))
        return sources

    def _loop(self, extent: Size, taken: set[Var], whole: bool = False) -> Var:
        """A variable to reduce over: one that another pass uses if possible, to share values."""
        for var in self.variables:
            parts = self.live([var])
            if var.extent == extent and taken.isdisjoint(parts) and (parts == [var] or not whole):
                break
        else:
            var = Var(extent)
            self.variables.append(var)
        taken.update(self.live([var]))
        if whole:
            self.unsplittable.add(var)
        return var

    def absorb(self, other: Region, unified: Mapping[Var, Index], axes: Sequence[Var]) -> None:
        other.merged_into = self
        self.place.absorb(other.place)
        self.stores |= other.stores
        self.definitions |= other.definitions
        self.renames |= other.renames
        self.variables += other.variables
        self.footprints += other.footprints
        self.reductions += other.reductions
        self.reduced_axes += other.reduced_axes
        self.inside_reductions |= other.inside_reductions
        self.nodes |= other.nodes
        for tensor, reads in other.loads.items():
            self.loads.setdefault(tensor, []).extend(reads)
        self.size += other.size
        self.largest_size = max(self.largest_size, other.largest_size)
        self.can_fail |= other.can_fail
        self.sorts |= other.sorts
        self.points = max(self.points, other.points)
        self.parallel = list(axes)
        self.rename(unified)
        self.unsplittable = set(self.live(self.unsplittable | other.unsplittable))


class _Instantiator(Rewriter):
    """A rewriter that is told outright which variables each reduction binds afterwards."""

    def __init__(
        self,
        variables: Mapping[Var, Index],
        after: Callable[[Expr], Expr],
        bound: Mapping[tuple[Var, ...], tuple[Var, ...]],
    ) -> None:
        super().__init__(variables, after)
        self._bound = bound

    def bound(self, variables: tuple[Var, ...]) -> tuple[Var, ...]:
        return self._bound[variables]
