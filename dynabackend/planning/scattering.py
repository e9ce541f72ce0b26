"""Has a product add its rows to their places as it makes them, so that they are never stored.

That is the end of an edge network, and the gradient of its start.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from dynabackend.graph.graph import readers_of
from dynabackend.graph.values import Assembled, Computed, Read, Tensor, Write
from dynabackend.ops.build import indices_of
from dynabackend.ops.operands import without_checks
from dynabackend.ops.products.gathered import Inliner
from dynabackend.planning.costs import nbytes, points
from dynabackend.planning.findings import Analysis
from dynabackend.planning.packing import stored_before
from dynabackend_codegen.ir.expr import looped
from dynabackend_codegen.ir.kernel import StoreMode
from dynabackend_codegen.ir.traversal import postorder


def join_scatters(found: Analysis, products: Iterable[Computed]) -> None:
    """Give each scatter that alone uses some columns of a product a tiled product of its own."""
    readers, context = readers_of(found.tensors), found.context
    for product in products:
        chain: list[Tensor] = [product]
        while len(users := readers[chain[-1]]) == 1 and _is_epilogue(users[0], product):
            chain += users
        scatters = [x for x in users if isinstance(x, Assembled) and _adds_rows(x, chain[-1])]
        if len({*scatters}) < len(users) or any(x in found.required for x in chain):
            continue
        machine, counts = context.machine(product.device), [_updates(x) for x in scatters]
        # Without atomics, each task adds to a copy of the result, and those must be small.
        least = 0 if machine.writes_race else machine.fewest_tasks
        pays = all(n >= least * x.estimated_numel for n, x in zip(counts, scatters, strict=True))
        pays &= nbytes(product) > machine.cache_bytes and sum(counts) <= product.estimated_numel
        pays &= min(nbytes(x.tensor) for x in product.reads) <= machine.local_bytes  # the weights
        is_in_step = all(x.origin.epoch == product.origin.epoch for x in (*chain, *scatters))
        name = f"scatter.{product.origin.name}"
        if is_in_step and context.policy(name, pays, lambda: (False, True)):
            found.scattered |= {_join(scatter, chain) for scatter in scatters}
            found.absorbed |= {scatter: [x.origin for x in chain] for scatter in scatters}
    if found.scattered:
        found.gemms |= found.scattered
        found.survey()


def _is_epilogue(tensor: Tensor, product: Tensor) -> bool:
    is_plain = isinstance(tensor, Computed) and not tensor.reductions
    return is_plain and tensor.type.numel == product.type.numel


def _updates(scatter: Assembled) -> int:
    return points(scatter.env, scatter.writes[1].over)


def _adds_rows(scatter: Assembled, source: Tensor) -> bool:
    """Return whether a tensor adds the rows of `source` to the rows that an index picks."""
    if [write.mode for write in scatter.writes] != [StoreMode.ONCE, StoreMode.ADD]:
        return False
    write = scatter.writes[1]
    loops = looped(write.over)
    reads = [x for x in postorder([write.value]) if isinstance(x, Read) and x.tensor is source]
    picked = {var for index in write.at for value in index.values for var in value.free}
    is_by_rows = len(loops) == 2 and picked == {loops[0]} and write.value.dtype.is_float
    return is_by_rows and len(reads) == 1 and reads[0].free == {*loops}


def _join(scatter: Assembled, chain: Sequence[Tensor]) -> Tensor:
    start, write = scatter.writes
    loops = looped(write.over)
    inliner = Inliner(scatter.origin.epoch)
    value = inliner.all(without_checks(write.value), chain.__contains__)
    own = stored_before(scatter, value, loops)
    own.origin = chain[0].origin
    update = Write(write.over, write.at, own.at(indices_of(loops)), write.mode)
    scatter.become(Assembled(scatter.env, scatter.type, [start, update]))
    return own
