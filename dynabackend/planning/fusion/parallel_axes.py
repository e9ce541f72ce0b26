"""A region's parallel axes are the loops that all of its costly values depend on.

A value that lacks some of them can still be computed just once, if the region gives those axes up
and runs them as inner loops. That is how a softmax comes to be one kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from dynabackend.planning.costs import is_short, points
from dynabackend.shapes.env import SizeEnv
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.ir.index import Var


def can_narrow(
    env: SizeEnv, axes: Sequence[Var], kept: Sequence[Var], work: int, machine: Machine
) -> bool:
    """Whether keeping only some rows still leaves enough threads busy, on neighbouring memory."""
    dropped = [var for var in axes if var not in kept]
    if work <= machine.serial_points or is_short(dropped):
        return True
    walks_columns = axes[-1] in kept and points(env, dropped) * 256 > machine.local_bytes
    return points(env, kept) >= machine.fewest_tasks and not walks_columns


def narrowed(
    env: SizeEnv, axes: Sequence[Var], used: set[Var], work: int, machine: Machine
) -> list[Var] | None:
    """Rows, in their order in memory, with which a value that depends on `used` is made once."""
    if is_short(var for var in axes if var not in used):
        return [var for var in axes if var in used]
    leading = list(takewhile(used.__contains__, axes))
    # Between its passes a row keeps what depends on more than the leading variables.
    fits = used <= set(leading) or points(env, axes[len(leading) :]) * 4 <= machine.local_bytes
    return leading if fits and leading and can_narrow(env, axes, leading, work, machine) else None


def evaluations(env: SizeEnv, axes: Sequence[Var], used: set[Var]) -> int:
    """How often a value that depends on `used` is computed, if the rows stay as they are."""
    enclosing = list(axes)
    if used.issubset(axes):
        while enclosing and enclosing[-1] not in used:
            enclosing.pop()
    return points(env, used.union(enclosing))
