"""Rewrites the atomic additions that the hardware lacks."""

from __future__ import annotations

from dynabackend_codegen.ir.dtypes import F32, I32
from dynabackend_codegen.ir.expr import load
from dynabackend_codegen.ir.kernel import Nest, Store, StoreMode
from dynabackend_codegen.ir.sizes import normal
from dynabackend_codegen.staging.scratch import Scratch


def widen_additions(nest: Nest, scratch: Scratch) -> list[Nest]:
    """Have atomic additions to narrow elements work on 32-bit copies.

    Hardware has none for small integers, and those for half floats round at every term.
    """
    before, during, after = [], [], []
    for store in nest.stores:
        dtype, index, over = store.buffer.dtype, store.index, store.over
        if store.mode is not StoreMode.ADD or dtype.itemsize >= 4:
            during.append(store)
            continue
        bounds = index.bounds()
        if bounds is None:
            raise NotImplementedError(f"cannot bound the elements of {store.buffer.name}")
        name = f"sums_{store.buffer.name}"
        wide = scratch.allot(name, F32 if dtype.is_float else I32, normal(bounds[1] + 1))
        old, new = load(store.buffer, index), load(wide, index)
        indexing = tuple(var for var in over if var in index.free)
        before.append(Store(wide, index, old.to(wide.dtype), indexing, StoreMode.LAST_WINS))
        during.append(Store(wide, index, store.value.to(wide.dtype), over, StoreMode.ADD))
        after.append(Store(store.buffer, index, new.to(dtype), indexing, StoreMode.LAST_WINS))
    return [Nest(tuple(stores), nest.parallel) for stores in (before, during, after) if stores]
