"""A stage: loops that threads share out, and run without meeting."""

from __future__ import annotations

from dataclasses import dataclass

from dynabackend_codegen.ir.expr import Buffer, Fault
from dynabackend_codegen.ir.index import Indirect, Var
from dynabackend_codegen.ir.kernel import Nest
from dynabackend_codegen.staging.names import label
from dynabackend_codegen.staging.skipping import Skipping

MANY_TASKS = 64  # a large kernel is split for this many cores
# A stage reports this if it skipped terms that count. It then runs again without skipping.
SKIPPED_TOO_MUCH = Fault(RuntimeError, "a masked term was not neutral")


@dataclass(frozen=True, eq=False)
class Stage:
    """Threads share out `nest.parallel`, which all of the stores have and no reduction binds."""

    nest: Nest
    # A reduced variable whose loop comes right after the parallel ones, outside all others.
    outer_axis: Var | None = None
    part: Var | None = None  # the last parallel axis, if that stands for a range of `outer_axis`
    blocks: frozenset[Var] = frozenset()  # the variables that count the blocks of split loops
    skipping: Skipping | None = None
    switch: Buffer | None = None  # it holds 1 for as long as `skipping` is on
    only_if: tuple[Buffer, int] | None = None  # it runs only if this buffer holds this value
    enclosing: tuple[Var, ...] = ()  # every thread runs these loops, around the parallel ones
    owned: Indirect | None = None  # threads share out the values of this index of a scatter instead
    # If the stage is one product whose loops are in their final order, the variable of its lanes.
    product_lane: Var | None = None
    defers_epilogue: bool = False  # the product's innermost kept loop ends before the stores start
    run: Var | None = None  # each tile converts its own rows, for these few terms at a time

    @property
    def name(self) -> str:
        return label(self.nest.stores[0])
