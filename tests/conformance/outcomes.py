"""How a check of an op or a module is judged."""

import enum
from dataclasses import dataclass, field

import torch

from dynabackend.graph.graph import Route
from tests.support import assert_same


class Verdict(enum.Enum):
    """Each value is the heading of a column."""

    GENERATED = "Generated"  # kernels did all the work
    VIEWS = "Only views"  # there was no work to do
    LIBRARY = "Library call"
    FALLBACK = "Falls back"
    REFUSED = "Raises"  # as eager does on these invalid inputs
    ACCEPTED = "Fails to raise"  # a known case, in which tracing drops eager's check
    INHERITED = "Differs as traced"  # AOTAutograd's graph differs from eager too
    MISMATCH = "Differs"
    UNREACHED = "Not compiled"  # tracing stopped it, so it says nothing of this compiler


AGREEING = (Verdict.GENERATED, Verdict.VIEWS, Verdict.LIBRARY, Verdict.FALLBACK)


@dataclass
class Outcome:
    verdict: Verdict
    notes: list[str] = field(default_factory=list)


def is_inexact(dtype):
    return dtype.is_floating_point or dtype.is_complex


def widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float64))


def differences(actual, expected, in_float64):
    """What is wrong with `actual`, by position. `in_float64` is called only if need be."""
    found = {}
    for place, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        try:
            assert_same(ours, theirs)
        except AssertionError as error:
            if not _is_as_accurate(ours, theirs, lambda: in_float64()[place]):
                found[place] = " ".join(str(error).split()[2:])
    return found


def _is_as_accurate(ours, theirs, in_float64):
    """Whether our error against float64 is at most twice eager's, or 4 ULP of the largest."""
    try:
        true = widened(in_float64().detach())
        finite = theirs.isfinite() & true.isfinite()
        assert is_inexact(theirs.dtype)
        assert_same(ours, theirs, rtol=0, atol=float("inf"))
        assert_same(ours[~finite], theirs[~finite], strides=False)
    except (AssertionError, RuntimeError, AttributeError):
        return False
    our_error, their_error = ((widened(x) - true)[finite].abs().max() for x in (ours, theirs))
    ulp = torch.finfo(theirs.dtype).eps * true[finite].abs().max()
    return bool(our_error <= max(2 * their_error, 4 * ulp))


def route_taken(compilations):
    if not compilations:
        return Outcome(Verdict.UNREACHED, ["no graph reached the compiler"])
    calls = [node for done in compilations for node in done.plan.graph.calls]
    for route, verdict in ((Route.FALLBACK, Verdict.FALLBACK), (Route.LIBRARY, Verdict.LIBRARY)):
        notes = {f"{n.op_name} ({n.reason or route.value})" for n in calls if n.route is route}
        if notes:
            return Outcome(verdict, sorted(notes))
    has_kernels = any(done.plan.launches for done in compilations)
    return Outcome(Verdict.GENERATED if has_kernels else Verdict.VIEWS)
