"""Has a stage keep to the range of a loop that a mask leaves, which earlier stages find."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dynabackend_codegen.ir.dtypes import BOOL, I64
from dynabackend_codegen.ir.expr import TRUE, Expr, position, where
from dynabackend_codegen.ir.index import Var
from dynabackend_codegen.ir.kernel import Store
from dynabackend_codegen.staging.mask_bounds import MaskBounds
from dynabackend_codegen.staging.scratch import Scratch, spanned


@dataclass(frozen=True)
class Skipping:
    """While `is_on`, a task loops only over `range(start, stop)` of `var`.

    If `holds` is false after that, a skipped term counted, and the work is done again in full.
    """

    var: Var
    start: Expr
    stop: Expr
    is_on: Expr
    holds: Expr

    @property
    def ends(self) -> tuple[Expr, Expr]:
        """The range to loop over, whether skipping is on or not."""
        end = position(self.var.extent)
        return where(self.is_on, self.start, 0), where(self.is_on, self.stop, end)


def skip_masked(
    bounds: MaskBounds, scratch: Scratch, order: Sequence[Var], is_saved: Callable[[Expr], bool]
) -> tuple[list[Store], Skipping]:
    """Return the stores that earlier stages make, and the skipping that reads them.

    `is_saved` says which of the premise and the ends are too costly for each task to find.
    """
    stores: list[Store] = []

    def found(value: Expr) -> Expr:
        if not is_saved(value):
            return value
        saved = scratch.save(value.to(I64), spanned(value, order), stores)
        return saved.eq(1) if value.dtype is BOOL else saved

    is_on, start, stop = map(found, (bounds.premise, bounds.start, bounds.stop))
    holds = functools.reduce(operator.and_, bounds.conditions.values(), TRUE)
    return stores, Skipping(bounds.var, start, stop, is_on, holds)
