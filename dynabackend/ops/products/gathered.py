"""Finds the products in which an index picks each row's matrix, and the gradients of those.

Views are index maps, so one form is left of `einsum`, `bmm`, `matmul` and a sum of products.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import Any, cast

from dynabackend.graph.graph import Node, reachable
from dynabackend.graph.values import Assembled, Computed, Read, Tensor
from dynabackend.ops.registry import LIBRARY_OPS
from dynabackend_codegen.ir import prims, reducers
from dynabackend_codegen.ir.dtypes import DType
from dynabackend_codegen.ir.expr import TRUE, Apply, Check, Const, Expr, Reduce, looped, position
from dynabackend_codegen.ir.index import Index, Indirect, Var, flatten, in_order, undividing
from dynabackend_codegen.ir.kernel import StoreMode
from dynabackend_codegen.ir.sizes import Size, product
from dynabackend_codegen.ir.traversal import Rewriter, postorder

_AMPLE_ROWS = 32  # a matrix that serves so many neighbouring rows is an ordinary factor
_LONGEST_CHAIN = 16  # of elementwise ops between a gather and its product


@dataclass
class Gathered:
    """Sums of products, whose `rows` fall into groups by the value of `key`."""

    at: list[Index]  # the element of the result that they go to
    rows: list[Var]
    key: list[Index]  # the digits of a row's group
    group: list[Var]  # what stands for each digit, wherever only the group matters
    others: list[Var]  # the remaining variables of the result
    sums: list[Reduce]  # each has two factors, and may reduce some of the rows
    is_live: Expr = TRUE  # a row for which this is false is in no group
    nodes: list[Node] = field(default_factory=list)  # the ops whose formulas it holds

    @property
    def group_count(self) -> Size:
        return product(var.extent for var in self.group)

    @property
    def number(self) -> Expr:
        return position(flatten(self.key, [var.extent for var in self.group]))


class Inliner:
    """Puts formulas in the place of reads. It drops checks, which then run by themselves."""

    def __init__(self, epoch: int) -> None:
        self._epoch = epoch
        self.nodes: dict[Node, None] = {}

    def once(self, node: Expr, wanted: Callable[[Computed], bool]) -> Expr:
        if isinstance(node, Check):
            return node.value
        source = node.tensor if isinstance(node, Read) and node.mask is TRUE else None
        if not (isinstance(source, Computed) and wanted(source)):
            return node
        if source.origin and source.origin.epoch != self._epoch:
            return node
        assert isinstance(node, Read)
        self.nodes.update({source.origin: None} if source.origin else {})
        return source.formula_at(node.at)

    def all(self, value: Expr, wanted: Callable[[Computed], bool]) -> Expr:
        """Inline the wanted tensors behind a value, but not those behind its indices."""
        for _ in range(_LONGEST_CHAIN):
            changes = {
                x: new for x in _outside_reads(value) if (new := self.once(x, wanted)) is not x
            }
            if not changes:
                break
            value = Rewriter(replaced=changes).expr(value)
        return value

    def peeled(self, value: Expr, result: DType) -> Expr:
        """Return the operation behind any copies of a float, and roundings that a product may omit.

        Those are a matrix product's own, and any to the type of its `result`.
        """

        def is_plain(x: Computed) -> bool:
            narrows = _is_cast(x.body) and x.element.bits <= x.body.operands[0].dtype.bits
            is_library = x.origin is not None and x.origin.op in LIBRARY_OPS
            may_omit = not narrows or is_library or x.element is result
            return may_omit and (not x.reductions or x.reductions == [x.body])

        while True:
            inner = value.operands[0] if _is_cast(value) else self.once(value, is_plain)
            if inner is value:
                return value
            value = inner

    def products(self, value: Expr, result: DType, depth: int = 3) -> list[Reduce] | None:
        """Return the sums of products that a value is the total of, if it is one."""
        match self.peeled(value, result):
            case Apply(prims.ADD, (a, b)) if depth:
                left, right = (self.products(x, result, depth - 1) for x in (a, b))
                return left and right and left + right
            case Apply(prims.MUL, factors, value.dtype):
                return [Reduce(reducers.DOT, (), factors, False)]
            case Reduce(reducers.DOT, over, factors) as total if total.dtype is value.dtype:
                own = Rewriter({var: Var(var.extent).index for var in over})
                return [Reduce(reducers.DOT, own.bound(over), tuple(map(own.expr, factors)), False)]
        return None


def _is_cast(value: Expr) -> bool:
    """Return whether a value converts one float to another."""
    return value.applies(prims.CAST) and value.operands[0].dtype.is_float and value.dtype.is_float


def is_copy(x: Computed) -> bool:
    """Return whether a tensor is a constant, or only moves elements."""
    return isinstance(x.body.value if isinstance(x.body, Check) else x.body, Read | Const)


def is_gather(x: Computed) -> bool:
    return any(index.values for read in x.reads for index in read.at)


def gathers(tensors: Iterable[Tensor]) -> set[Tensor]:
    """Return the gathers among tensors that come in order, and their elementwise results."""
    found: set[Tensor] = set()
    for x in (x for x in tensors if isinstance(x, Computed) and not x.reductions):
        if is_gather(x) or any(read.tensor in found for read in x.reads):
            found.add(x)
    return found


def gathered_weights(tensor: Computed, gathered: Container[Tensor]) -> Gathered | None:
    """Match `x @ w[index]`. `gathered` holds what `gathers` has found."""
    total, inliner = tensor.body, Inliner(tensor.origin.epoch)
    if not (isinstance(total, Reduce) and total.dtype.is_float):
        return None
    factors = total.args if total.reducer is reducers.DOT else ()
    if total.reducer is reducers.SUM and (terms := inliner.products(total.args[0], total.dtype, 0)):
        factors = () if terms[0].over else terms[0].args
    for row, weight in (factors, factors[::-1]) if factors else ():
        row = inliner.all(row, is_copy)
        is_divided = any(index.quotients() for x in postorder([row]) for index in x.indices)
        if row.free.issuperset(looped(tensor.over)) and not is_divided:
            continue  # no element of it serves several results, so the weight need not be expanded
        weight = inliner.all(weight, lambda x: x in gathered or is_copy(x))
        whole = Reduce(reducers.DOT, total.over, (row, weight), False)
        at, (whole,) = _undivided([var.index for var in tensor.over], [whole])
        row, weight = whole.args
        picks = [atom for atom in picks_in(weight) if not atom.free.isdisjoint(row.free)]
        key, group, by_group = key_of(picks, [weight])
        weight, keyed = by_group.expr(weight), {var for digit in key for var in digit.free}
        others = [var for var in _variables(at) if var in weight.free]
        rows = [var for var in _variables(at) if var not in others]
        rows += [var for var in whole.over if var in keyed]
        own = tensor.env.estimate(product(var.extent for var in rows if var not in keyed))
        is_product = not (row.free.issuperset(others) or keyed.issuperset(whole.over))
        if picks and is_product and own < _AMPLE_ROWS:
            sums = [Reduce(reducers.DOT, whole.over, (row, weight), False)]
            return Gathered(at, rows, key, group, others, sums, nodes=[*inliner.nodes])
    return None


def scattered_products(tensor: Tensor, epoch: int) -> Gathered | None:
    """Match outer products that are added to the matrices which an index picks."""
    writes, inliner = tensor.writes if isinstance(tensor, Assembled) else (), Inliner(epoch)
    if [write.mode for write in writes] != [StoreMode.ONCE, StoreMode.ADD]:
        return None
    value, is_live = writes[1].value, cast(Expr, TRUE)
    match inliner.once(value, is_copy):
        case Apply(prims.SELECT, (condition, term, Const(value=0))):
            value, is_live = term, condition
    if not (value.dtype.is_float and (terms := inliner.products(value, tensor.element))):
        return None
    direct = lambda x: Reduce(
        x.reducer, x.over, tuple(inliner.all(y, is_copy) for y in x.args), False
    )
    loops = [var.index for var in writes[1].over]
    indices, (is_live, *sums) = _undivided([*writes[1].at, *loops], [is_live, *map(direct, terms)])
    at, loops = indices[: tensor.ndim], indices[tensor.ndim :]
    picks = _picks(at)
    key, group, by_group = key_of(picks, [position(index) for index in at])
    at, keyed = [*map(by_group.index, at)], {var for digit in key for var in digit.free}
    extents = [product(var.extent for var in index.digits() or ()) for index in at]
    others = [var for var in _variables(at) if var not in group]
    rows = [var for var in _variables(loops) if var not in others]
    size = tensor.env.estimate

    def is_outer(a: Expr, b: Expr) -> bool:
        return bool(a.free & keyed) and not (a.free - b.free).isdisjoint(others)

    found = Gathered(at, rows, key, group, others, sums, is_live, nodes=[*inliner.nodes])
    is_whole = extents == [*tensor.shape] and len(_variables(at)) == sum(len(i.free) for i in at)
    # With more groups than that, sorting the rows would take longer than their products.
    is_dense = size(found.group_count) <= size(product(var.extent for var in others))
    is_sum = all(is_outer(*x.args) and is_outer(*x.args[::-1]) for x in sums)
    return found if picks and is_whole and is_dense and is_sum and is_live.free <= {*rows} else None


def _outside_reads(value: Expr) -> list[Expr]:
    """Return the nodes of a value, down to its reads, and without those of its checks' tests."""
    return reachable([value], lambda x: () if isinstance(x, Read | Check) else x.operands)


def _variables(indices: Iterable[Index]) -> list[Var]:
    return [*dict.fromkeys(var for i in indices for var in i.digits() or in_order(i.free))]


def picks_in(value: Expr) -> list[Indirect]:
    """Return the indices from tensors by which a value reads."""
    return _picks(i for x in _outside_reads(value) if isinstance(x, Read) for i in x.at)


def _picks(indices: Iterable[Index]) -> list[Indirect]:
    """Return the parts of some indices that are read from tensors."""
    atoms = dict.fromkeys(atom for index in indices for atom, _ in index.terms)
    is_data = lambda atom: any(isinstance(node, Read) for node in postorder(atom.values))
    return [atom for atom in atoms if isinstance(atom, Indirect) and atom.free and is_data(atom)]


def key_of(picks: list[Indirect], values: list[Expr]) -> tuple[list[Index], list[Var], Rewriter]:
    """Return the digits of a key, their variables, and what puts those into `values`.

    A variable of the rows that a value also uses outside the picks is a digit too.
    """
    group = [Var(atom.limit) for atom in picks]
    known = {atom.value: position(var.index) for atom, var in zip(picks, group, strict=True)}
    left = {var for value in values for var in Rewriter(replaced=known).expr(value).free}
    shared = {var: Var(var.extent) for var in in_order(left) if any(var in x.free for x in picks)}
    key = [*(atom.value.as_index(atom.limit) for atom in picks), *(var.index for var in shared)]
    rewriter = Rewriter({old: new.index for old, new in shared.items()}, replaced=known)
    return key, [*group, *shared.values()], rewriter


def _undivided(at: list[Index], values: list[Expr]) -> tuple[list[Index], list[Any]]:
    """Split variables until the reshapes between the ops are undone."""
    while True:
        nodes = postorder([*values, *(value for index in at for value in index.values)])
        indices = [*at, *(index for node in nodes for index in node.indices)]
        if not (split := next(filter(None, map(undividing, indices)), None)):
            return at, values
        new = Rewriter(split)
        at, values = [*map(new.index, at)], [*map(new.expr, values)]
