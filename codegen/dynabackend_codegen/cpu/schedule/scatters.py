"""Divides a scan or a scatter among threads, although some of its loops must run in order."""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile

from dynabackend_codegen.cost.access import contiguous_variable
from dynabackend_codegen.cost.work import MEMORY_ACCESS_COST
from dynabackend_codegen.cpu.schedule.setting import Setting
from dynabackend_codegen.cpu.schedule.stage import MANY_TASKS, Stage
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.dots import is_dot
from dynabackend_codegen.ir.expr import Reduce, Scan, const, load
from dynabackend_codegen.ir.index import Indirect, Var
from dynabackend_codegen.ir.kernel import Nest, Store, StoreMode
from dynabackend_codegen.ir.sizes import is_static, normal, product
from dynabackend_codegen.ir.traversal import postorder
from dynabackend_codegen.staging.names import label
from dynabackend_codegen.staging.scratch import Scratch

_WIDE_ROW_BYTES = 1024  # the prefetcher takes a narrower row's lines from the threads beside it
_GAP = 64  # in elements, between the copies of a result
_UPDATES_FOR_A_COPY = 4  # each element of each copy takes at least so many updates on average
_WORK_FOR_AN_INDEX = 2  # an update takes at least this many times as long as finding its place


def ordered_stages(nest: Nest, setting: Setting, scratch: Scratch) -> list[Stage]:
    (store,), sizes = nest.stores, setting.sizes
    bound = {var for node in nest.reductions for var in node.over}
    shared = {var for var in store.colliding if not store.is_partitioned_by(var)}
    apart = set(nest.parallel) - bound - shared
    if store.colliding and store.over[-1] in apart and _walks_across(nest, store, setting):
        store = replace(store, over=(store.over[-1], *store.over[:-1]))
        nest = replace(nest, stores=(store,))
    plain = Stage(replace(nest, parallel=tuple(takewhile(apart.__contains__, store.over))))
    if sizes.points(plain.nest.parallel) >= setting.machine.fewest_tasks:
        return [plain]
    work = sizes.work(nest.nodes) + sizes.points(store.over) * 2 * MEMORY_ACCESS_COST
    is_long = store.colliding and work >= setting.machine.parallel_work
    if is_long and (stages := _in_copies(store, setting, scratch)):
        return stages
    *others, last = store.over
    is_plain = not (nest.reductions or nest.scans)
    is_wide = sizes.extent(last) * store.buffer.dtype.itemsize >= _WIDE_ROW_BYTES
    if is_wide and last in apart and store.index.stride(last) == 1 and is_plain:
        return [Stage(replace(nest, parallel=(last,)), enclosing=tuple(others))]
    for atom, _ in store.index.terms if shared else ():
        if isinstance(atom, Indirect) and atom.free and store.is_partitioned_by(atom):
            finding = postorder(atom.values)
            pays = work > _WORK_FOR_AN_INDEX * sizes.work(finding)
            is_simple = not any(isinstance(node, Reduce | Scan) for node in finding)
            if is_simple and setting.choices.flag(f"{label(store)}.owners", pays):
                return [Stage(replace(nest, parallel=()), owned=atom)]
    return [plain]


def _walks_across(nest: Nest, store: Store, setting: Setting) -> bool:
    """Return whether the innermost loop has the longest stride, and reads nothing in order."""
    last, size = store.over[-1], setting.sizes.size
    longest, _ = max(store.index.terms, key=lambda term: abs(size(term[1])))
    reads = (contiguous_variable(node.index) for node in nest.loads)
    is_plain = not (last.limit or nest.reductions or nest.scans)
    return longest is last and store.index.stride(last) != 1 and is_plain and last not in reads


def _product_lane(store: Store) -> Var | None:
    """Return the columns of a matrix product whose rows a store scatters, if it does."""
    totals = [node for node in postorder(store.operands) if isinstance(node, Reduce)]
    if len(totals) != 1 or not is_dot(totals[0]) or len(store.over) != 2:
        return None
    sides = [tuple(var for var in store.over if var in factor.free) for factor in totals[0].args]
    is_product = {*sides} == {store.over[:1], store.over[1:]} and store.colliding == store.over[:1]
    return store.over[1] if is_product else None


def _in_copies(store: Store, setting: Setting, scratch: Scratch) -> list[Stage] | None:
    """Add each part of the updates to a result of its own, if the result is far smaller than they.

    The number of parts depends on the sizes and the host, and not on the number of threads.
    """
    sizes, dtype, atoms = setting.sizes, store.buffer.dtype, [x for x, _ in store.index.terms]
    if store.mode is not StoreMode.ADD or not all(isinstance(x, Var | Indirect) for x in atoms):
        return None
    length = product(x.extent if isinstance(x, Var) else x.limit for x in atoms)  # type: ignore[union-attr]
    is_dense = store.index.bounds() == (0, normal(length - 1))
    if not (is_dense and all(map(store.is_partitioned_by, atoms))) or dtype.itemsize < 4:  # type: ignore[arg-type]
        return None
    cores, lane = min(setting.host.cores, MANY_TASKS), _product_lane(store)
    most = sizes.points(store.over) // (_UPDATES_FOR_A_COPY * (sizes.size(length) + _GAP))
    count = min(cores, most)
    count *= count >= max(min(cores, setting.machine.fewest_tasks), 2)
    if lane:  # a product has far more work for each update, and its tiles need this form
        count = min(cores, max(sizes.points(store.over) // max(sizes.size(length), 1), 1))
    count += count == 1
    if not (count := setting.choices.take(f"{label(store)}.parts", count, lambda: (0, 2, 3, 8))):
        return None
    stride = (-(-length // _GAP) + 1) * _GAP if is_static(length) else normal(length + _GAP)
    copies = scratch.allot(f"partial_{label(store)}", dtype, normal(count * stride))
    part, place = Var(count, "part"), Var(length, "place")
    first = part.index * stride
    start = Store(copies, first + place.index, const(-0.0, dtype), (part, place))
    update = Store(copies, first + store.index, store.value, (part, *store.over), store.mode)
    rows = max(store.colliding, key=sizes.extent)
    total = Reduce(reducers.SUM, (part,), (load(copies, start.index),), False)
    end = Store(store.buffer, place.index, load(store.buffer, place.index) + total, (place,))
    return [
        Stage(Nest((start,), (part, place))),
        Stage(Nest((update,), (part,)), rows, part, product_lane=lane),
        Stage(Nest((end,), (place,))),
    ]
