"""Rows: the loops that all of a region's costly values depend on.

A value that lacks some of them can still be computed just once, if the region gives those rows up
and runs them as inner loops. That is how a softmax comes to be one kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from dynabackend.fusion.costs import Machine, is_short, points
from dynabackend.shapes.env import SizeEnv
from dynabackend_codegen.index import Var


def can_narrow(
    env: SizeEnv, rows: Sequence[Var], kept: Sequence[Var], work: int, machine: Machine
) -> bool:
    """Whether keeping only some rows still leaves enough threads busy, on neighbouring memory."""
    dropped = [var for var in rows if var not in kept]
    if work <= machine.serial_work or is_short(dropped):
        return True
    walks_columns = rows[-1] in kept and points(env, dropped) * 256 > machine.row_bytes
    return has_enough(env, rows, kept, machine) and not walks_columns


def has_enough(env: SizeEnv, rows: Sequence[Var], kept: Sequence[Var], machine: Machine) -> bool:
    # With few rows to begin with, the target splits the long reductions instead.
    return points(env, kept) >= machine.fewest_rows or points(env, rows) < machine.fewest_rows


def narrowed(
    env: SizeEnv, rows: Sequence[Var], used: set[Var], work: int, machine: Machine, must: bool
) -> list[Var] | None:
    """The rows with which a value that depends on `used` is computed once, if there are any."""
    leading = list(takewhile(used.__contains__, rows))
    kept = [var for var in rows if var in used]
    if is_short(var for var in rows if var not in used):
        return kept
    # Between its passes a row keeps what depends on more than the leading variables.
    fits = used <= set(leading) or points(env, rows[len(leading) :]) * 4 <= machine.row_bytes
    if fits and leading and can_narrow(env, rows, leading, work, machine):
        return leading
    return kept if must or can_narrow(env, rows, kept, work, machine) else None


def evaluations(env: SizeEnv, rows: Sequence[Var], used: set[Var]) -> int:
    """How often a value that depends on `used` is computed, if the rows stay as they are."""
    enclosing = list(rows)
    if used.issubset(rows):
        while enclosing and enclosing[-1] not in used:
            enclosing.pop()
    return points(env, used.union(enclosing))
