"""Sorts the rows of a product by the matrix that an index picks, so that each is read once.

The rows stay where they are, and no matrix is copied. Loops run over tiles of one group's rows, and
the matrices' gradient sums over a group's rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from dynabackend.graph.graph import readers_of
from dynabackend.graph.values import Assembled, Computed, Read, Stored, Tensor, Write
from dynabackend.ops.build import define, indices_of
from dynabackend.ops.movement.determinism import must_not_race
from dynabackend.ops.movement.groups import FromMemory, Groups, chunk_length
from dynabackend.ops.products.gathered import (
    Gathered,
    Inliner,
    gathered_weights,
    gathers,
    is_copy,
    is_gather,
    scattered_products,
)
from dynabackend.ops.products.grouped import library_dot
from dynabackend.ops.registry import LIBRARY_OPS
from dynabackend.planning.costs import SHORT_EXTENT, points
from dynabackend.planning.decision import Choice, Decision, decide
from dynabackend.planning.findings import Analysis
from dynabackend.planning.packing import placed_before
from dynabackend.planning.routes import PACKING
from dynabackend.shapes.layout import memory_order
from dynabackend_codegen.cost.estimate import Work, multiplying, seconds
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.dtypes import I32
from dynabackend_codegen.ir.expr import TRUE, Expr, Reduce, position, where
from dynabackend_codegen.ir.index import Index, Var, dot, unflatten
from dynabackend_codegen.ir.sizes import Size, product
from dynabackend_codegen.ir.traversal import Rewriter, postorder

_SORTING_LAUNCHES = 3  # there are twice as many, but a layer's products share them
# In simple vector instructions, for each multiply-add of a row that shares no load with another:
_UNSHARED_READ, _UNSHARED_UPDATE = 1, 6
_ROW_OVERHEAD = 400  # and for each row that is sorted and found again


def group_products(analysis: Analysis) -> list[Decision]:
    """Redefine the products that gain by it."""
    return [*filter(None, map(_Grouper(analysis).visit, analysis.tensors))]


class _Grouper:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis, self._context, self._env = analysis, analysis.context, analysis.context.env
        self._gathered = gathers(analysis.tensors)
        self._sorted: dict[tuple[Expr, Size, int], Groups] = {}
        self._rows: dict[Size, Var] = {}

    def visit(self, tensor: Tensor) -> Decision | None:
        found = None
        if isinstance(tensor, Assembled):
            found = scattered_products(tensor, tensor.origin.epoch)
        elif isinstance(tensor, Computed) and any(x.tensor in self._gathered for x in tensor.reads):
            found = gathered_weights(tensor, self._gathered)
        if not (found and found.rows and tensor.estimated_numel):
            return None
        if self._context.machine(tensor.device).fewest_tasks == 1:
            return None  # it is a step of a recurrence, which is divided among tasks in its own way
        decision = self._decide(tensor, found)
        if decision.choice is not Choice.GROUPED:
            return None
        if isinstance(tensor, Assembled):
            self._sum_by_groups(tensor, found)
        else:
            assert isinstance(tensor, Computed)
            self._multiply_by_tiles(tensor, found)
        return decision

    def _decide(self, tensor: Tensor, found: Gathered) -> Decision:
        env, machine, total = self._env, self._context.machine(tensor.device), found.sums[0]
        rows, groups = points(env, {*found.rows}), max(env.estimate(found.group_count), 1)
        terms = [var for var in total.over if var not in found.rows]
        factors = [x for x in postorder(total.args) if isinstance(x, Read) and x.dtype.is_float]
        dtype = min((x.dtype for x in factors), key=lambda x: x.itemsize, default=total.dtype)
        if isinstance(tensor, Assembled):
            size, picks, visits = points(env, found.others), rows, float(groups)
            rows *= points(env, terms)
            plain = Work(picks * size * _UNSHARED_UPDATE, launches=1)
            is_in_place = tensor.update and isinstance(tensor.update.under.base, Stored)
            uses = 2 * picks + (0 if is_in_place else groups)
        else:
            size = points(env, [*found.others, *terms])
            uses = picks = points(env, {var for digit in found.key for var in digit.free})
            visits = groups * -math.expm1(-picks / groups)  # so many matrices are likely picked
            plain = Work(picks * size * _UNSHARED_READ)
        passing = lambda times: Work(passes=((times / groups, groups * size * dtype.itemsize),))
        sorting = rows * (groups + chunk_length(groups) + _ROW_OVERHEAD) + groups**2
        grouped = Work(sorting + visits * size * PACKING, _SORTING_LAUNCHES) + passing(visits)
        padded = max(rows, visits * SHORT_EXTENT)  # a register tile has several rows
        grouped += multiplying(padded * size, dtype)
        options: dict[Choice, float | str] = {
            Choice.INLINE: seconds(plain + passing(uses) + Work(rows * size), machine),
            Choice.GROUPED: seconds(grouped, machine),
        }
        if isinstance(tensor, Assembled) and must_not_race(self._context, tensor):
            options[Choice.INLINE] = "its scatter would add in no fixed order"
        return decide(tensor.origin, f"group.{tensor.origin.name}", options, self._context.policy)

    def _groups(self, user: Tensor, found: Gathered, rows: list[Var]) -> Groups:
        """Sort the rows, unless an earlier product has done so by the same key."""
        count, groups = product(var.extent for var in rows), found.group_count
        number = where(found.is_live, found.number, position(groups)).to(I32)
        formula = lambda at: Rewriter(_digits(rows, at[0])).expr(number)
        key = formula([self._rows.setdefault(count, Var(count)).index]), groups, user.origin.epoch
        if key not in self._sorted:
            keys = define(self._env, user.device, [count], formula)
            self._sorted[key] = Groups.by_key(keys, groups)
        return self._sorted[key]

    def _multiply_by_tiles(self, tensor: Computed, found: Gathered) -> None:
        (total,), machine = found.sums, self._context.machine(tensor.device)
        # Each product then takes the rows in one order, so that all can share a sort.
        reads = (x for x in postorder([found.number]) if isinstance(x, Read))
        order = [var for read in reads for index in read.at for var in index.digits() or ()]
        rows = [*dict.fromkeys(var for var in (*order, *found.rows) if var in found.rows)]
        tile, step, group, row = self._groups(tensor, found, rows).tiles(machine)
        new = Rewriter(_digits(rows, row) | _digits(found.group, group))
        terms = tuple(var for var in total.over if var not in rows)
        factors = tuple(map(new.expr, total.args))
        value = self._dot(tensor, found, terms, factors)
        batch = [var for var in found.others if var in total.args[0].free]
        loops = (tile, *batch, step, *(var for var in found.others if var not in batch))
        if len(terms) == len(total.over):
            self._finish(tensor, Write(loops, tuple(map(new.index, found.at)), value), found)
            return
        # Several rows add up to one result, as the experts of a token do.
        summed = [var for var in total.over if var in rows]
        at = [*indices_of(summed), *found.at]
        shape = [*(var.extent for var in summed), *tensor.shape]
        write = Write(loops, tuple(map(new.index, at)), value)
        parts = FromMemory.of(self._env, tensor.device, shape, write)
        term = parts.at(indices_of([*summed, *tensor.over]))
        tensor.define(Reduce(reducers.SUM, tuple(summed), (term,), False))
        self._analysis.absorbed[parts] = found.nodes
        _place_before(tensor, tensor.reads)

    def _sum_by_groups(self, tensor: Assembled, found: Gathered) -> None:
        start, machine = tensor.writes[0], self._context.machine(tensor.device)
        group = Var(found.group_count)
        loops, digits = (group, *found.others), _digits(found.group, group.index)
        at = tuple(index.substitute(digits) for index in found.at)
        own = {var: i for index, i in zip(start.at, at, strict=True) for var in index.free}
        value = Inliner(tensor.origin.epoch).all(Rewriter(own).expr(start.value), is_copy)
        for total in found.sums:
            if total is not found.sums[0]:  # each kernel has one product
                value = FromMemory(self._env, tensor.type, [Write(loops, at, value)]).at(at)
            rows = [*found.rows, *total.over]

            def part(step: Var, row: Index) -> Expr:
                factors = tuple(map(Rewriter(_digits(rows, row)).expr, total.args))
                return self._dot(tensor, found, (step,), factors)

            groups = self._groups(tensor, found, rows)
            value += groups.summed(group.index, found.others, part, machine)
        self._finish(tensor, Write(loops, at, value), found)

    def _dot(
        self, tensor: Tensor, found: Gathered, over: tuple[Var, ...], factors: tuple[Expr, ...]
    ) -> Expr:
        node = tensor.origin
        if not any(x.op in LIBRARY_OPS for x in (node, *found.nodes)):
            # The program's own multiplication is rounded before it is added.
            return Reduce(reducers.SUM, over, (factors[0] * factors[1],), node.replicated)
        if node.replicated:
            return Reduce(reducers.DOT, over, factors, True)
        return library_dot(over, factors, self._context.machine(tensor.device))

    def _finish(self, tensor: Tensor, write: Write, found: Gathered) -> None:
        """Have a write define the tensor, or the last of the elementwise ops that alone use it."""
        _place_before(tensor, [x for x in postorder(write.operands) if isinstance(x, Read)])
        inliner, nodes = Inliner(tensor.origin.epoch), found.nodes
        while step := self._epilogue(tensor):
            nodes, offset = [*nodes, tensor.origin], dot(write.at, tensor.strides)
            tensor, read = step
            dims = memory_order(self._env, tensor.type)
            place = unflatten(offset, [tensor.shape[dim] for dim in dims])
            at = tuple(place[dims.index(dim)] for dim in range(tensor.ndim))
            body = inliner.all(tensor.body, lambda x: is_copy(x) and (is_gather(x) or not x.reads))
            new = Rewriter(dict(zip(tensor.over, at, strict=True)), replaced={read: write.value})
            write = replace(write, at=at, value=new.expr(body))
        tensor.become(FromMemory(self._env, tensor.type, [write]))
        tensor.update, self._analysis.absorbed[tensor] = None, [*nodes, *inliner.nodes]

    def _epilogue(self, tensor: Tensor) -> tuple[Computed, Read] | None:
        """Return the only reader of a tensor and its read, if it has the tensor's layout."""
        readers = readers_of(self._analysis.tensors)[tensor]
        if len(readers) != 1 or tensor in self._analysis.required:
            return None
        (reader,) = readers
        read = next(read for read in reader.reads if read.tensor is tensor)
        if not isinstance(reader, Computed) or reader.reductions or reader.update:
            return None
        is_alike = dot(read.at, tensor.strides) is dot(indices_of(reader.over), reader.strides)
        is_alike &= reader.type.numel == tensor.type.numel and read.mask is TRUE
        return (reader, read) if is_alike and reader.origin.epoch == tensor.origin.epoch else None


def _digits(variables: Sequence[Var], number: Index) -> dict[Var, Index]:
    return dict(zip(variables, unflatten(number, [var.extent for var in variables]), strict=True))


def _place_before(user: Tensor, reads: Sequence[Read]) -> None:
    """Give all the new tensors behind some reads their places in the graph's order."""
    for tensor in (read.tensor for read in reads):
        if tensor.origin is None and isinstance(tensor, Computed | Assembled):
            _place_before(user, tensor.reads)
            placed_before(user, tensor)
