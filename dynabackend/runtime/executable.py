"""A finished program: Python source and the objects that it names. It needs no plan to run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch

from dynabackend.runtime.seeds import with_seeds_on_host
from dynabackend_codegen.ir.kernel import FAULT_BITS

if TYPE_CHECKING:
    from dynabackend.planning.capturing import Capture
    from dynabackend_codegen.ir.expr import Fault

Run = Callable[[list[Any]], Any]  # it empties the list, so that inputs can be freed early

# The globals that take a call which fails a guard, and one that is made under the profiler.
OTHERWISE, PROFILED = "otherwise", "profiled"
ANY_SIZE = "any_size"  # if it is true, a program also takes the sizes that its plan does not suit


@dataclass(frozen=True)
class Tuned:
    """Says where tuning has left the defaults. Ops are given by their places in the FX graph."""

    routes: dict[int, str] = field(default_factory=dict)  # of products
    calls: set[int] = field(default_factory=set)  # other ops that are left to ATen
    excesses: set[Any] = field(default_factory=set)  # each such region's bytes, of the budget
    # By the position of a launch: its config, and the sizes for which that was chosen.
    configs: dict[int, tuple[dict[str, str], tuple[int, ...]]] = field(default_factory=dict)


class Request(NamedTuple):
    """Says which variant of a graph to build."""

    values: tuple[int, ...] = ()  # of the signature's unknowns
    is_specialised: bool = True  # it fixes short extents, and plans for small sizes
    pins_sizes: bool = True  # an op may guard on a size's exact value
    is_general: bool = False  # it stores nothing pairwise, so that no size is too large for it
    tuned: Tuned | None = None


@dataclass
class Executable:
    text: str  # it defines `run`
    namespace: dict[str, Any]
    guards: str  # the start of `text`, up to where it has accepted a call
    seeds: tuple[int, ...] = ()  # the positions of the inputs that seed attention's dropout
    capture: Capture | str | None = None  # how to replay it as a CUDA graph
    request: Request = field(default_factory=Request)
    is_storable: bool = True  # running it in another process would hide no warning or check
    # Gives the same program with an event around each kernel.
    with_events: Callable[[], Executable | None] | None = None
    # It stands in for `function` until all fields are the tuned program's. `when_tuned` follows.
    tuning: Callable[[Run], Run] | None = None
    when_tuned: Callable[[], None] | None = None

    def function(self, otherwise: Run, any_size: bool = False) -> Run:
        """Return the program as a boxed function. Calls that fail a guard go to `otherwise`."""
        if self.tuning and not any_size:
            return self.tuning(otherwise)
        ways, with_events = {OTHERWISE: otherwise, ANY_SIZE: any_size}, self.with_events

        @functools.cache
        def profiled() -> Run:
            other = with_events and with_events()
            return define(other.text, other.namespace | ways) if other else otherwise

        scope = self.namespace | ways | {PROFILED: lambda args: profiled()(args)}
        run = with_seeds_on_host(define(self.text, scope), self.seeds)
        capture = self.capture
        if capture is None or isinstance(capture, str) or not _has_graphs(capture.device):
            return run
        from dynabackend.runtime.cuda_graphs.replayer import Replayer

        # Only the calls that this very program takes are captured.
        scope |= {PROFILED: run, "replay": Replayer(run, capture, self.seeds)}
        return define(f"{self.guards}    return replay(args)\n", scope)


def define(text: str, namespace: dict[str, Any]) -> Run:
    scope = dict(namespace)
    exec(compile(text, "<dynabackend program>", "exec"), scope)
    return scope.pop("run")


def _has_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_available()


def raise_fault(faults: Sequence[Sequence[Fault]], code: int) -> NoReturn:
    kernel, number = divmod(code, 1 << FAULT_BITS)
    if number > len(faults[kernel]):
        raise torch.OutOfMemoryError("dynabackend: a kernel could not allocate its scratch memory")
    fault = faults[kernel][number - 1]
    raise fault.error(fault.message)
