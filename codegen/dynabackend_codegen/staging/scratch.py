"""Memory through which one stage hands values to a later one."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from dynabackend_codegen.ir.dtypes import DType
from dynabackend_codegen.ir.expr import Buffer, Expr, load
from dynabackend_codegen.ir.index import Index, Var, flatten
from dynabackend_codegen.ir.kernel import Store
from dynabackend_codegen.ir.sizes import Size, product
from dynabackend_codegen.staging.names import label


class Scratch:
    """Allots buffers, and builds the stores that fill them and the values that read them."""

    def __init__(self) -> None:
        self.lengths: dict[Buffer, Size] = {}

    def allot(self, name: str, dtype: DType, length: Size) -> Buffer:
        taken = {buffer.name for buffer in self.lengths}
        names = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
        buffer = Buffer(next(each for each in names if each not in taken), dtype)
        self.lengths[buffer] = length
        return buffer

    def dense(self, name: str, dtype: DType, over: Sequence[Var]) -> tuple[Buffer, Index]:
        """Return a new buffer with an element for each point of `over`, and its index."""
        shape = [var.extent for var in over]
        return self.allot(name, dtype, product(shape)), flatten([v.index for v in over], shape)

    def save(
        self, value: Expr, over: Sequence[Var], stores: list[Store], role: str = "saved"
    ) -> Expr:
        """Return a load of `value`, and add its store to `stores` unless one holds it already."""
        for store in stores:
            if store.value is value and store.over == tuple(over):
                return load(store.buffer, store.index)
        buffer, index = self.dense(f"{role}_{label(value)}", value.dtype, over)
        stores.append(Store(buffer, index, value, tuple(over)))
        return load(buffer, index)

    def hoist(
        self, values: Iterable[Expr], order: Sequence[Var]
    ) -> tuple[list[Store], dict[Expr, Expr]]:
        """Return stores for an earlier stage, and the loads that then stand for `values`."""
        stores: list[Store] = []
        return stores, {x: self.save(x, spanned(x, order), stores) for x in values}


def spanned(value: Expr, order: Sequence[Var]) -> list[Var]:
    """Return the variables of `order` that `value` depends on."""
    return [var for var in order if var in value.free]
