"""A finished program: Python source and the objects that it names. It needs no plan to run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch

from dynabackend.errors import note_updated_inputs
from dynabackend.runtime.seeds import with_seeds_on_host
from dynabackend.torch_api.cuda import allows_tf32
from dynabackend_codegen.ir.kernel import FAULT_BITS

if TYPE_CHECKING:
    from dynabackend.planning.capturing import Capture
    from dynabackend_codegen.ir.expr import Fault

Run = Callable[[list[Any]], Any]  # it empties the list, so that inputs can be freed early

# The globals that take a call which fails a guard, and one that is made under the profiler.
OTHERWISE, PROFILED = "otherwise", "profiled"


class Member(NamedTuple):
    """Stands for an attribute whose value differs between processes, such as a kernel's address."""

    owner: Any
    name: str


class Tuned(NamedTuple):
    """Says where tuning has left the defaults. Ops are given by their places in the FX graph."""

    routes: tuple[tuple[int, str], ...] = ()  # of products
    calls: tuple[int, ...] = ()  # other ops that are left to ATen
    excesses: tuple[Any, ...] = ()  # the bytes that each such region takes of the memory budget
    # The position of a launch, its config, and the sizes for which that was chosen.
    configs: tuple[tuple[int, dict[str, str], tuple[int, ...]], ...] = ()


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
    fails_after_updating: bool = False
    restored: tuple[int, ...] = ()  # the positions of the inputs that a failed call puts back
    has_races: bool = False  # some of its results depend on the order in which writes land
    tf32: bool | None = None  # the setting that its products follow, if it may have any
    seeds: tuple[int, ...] = ()  # the positions of the inputs that seed attention's dropout
    capture: Capture | str | None = None  # how to replay it as a CUDA graph
    request: Request = field(default_factory=Request)
    is_storable: bool = True  # running it in another process would hide no warning or check
    # Gives the same program with an event around each kernel.
    with_events: Callable[[], Executable | None] | None = None
    # It stands in for `function` until all fields are the tuned program's. `when_tuned` follows.
    tuning: Callable[[Executable, Run, Run], Run] | None = None
    when_tuned: Callable[[], None] | None = None

    def function(self, otherwise: Run, if_settings_differ: Run) -> Run:
        """Return the program as a boxed function. Calls that fail a guard go to `otherwise`."""
        if self.tuning:
            return self.tuning(self, otherwise, if_settings_differ)
        profiled: list[Run] = []
        with_events = self.with_events

        def run_profiled(args: list[Any]) -> Any:
            if not profiled:
                other = with_events() if with_events else None
                profiled.append(other.defined(otherwise, otherwise) if other else otherwise)
            return profiled[0](args)

        run = self.defined(otherwise, run_profiled)
        if self.restored:
            run = _restoring(run, self.restored)
        if self.fails_after_updating:
            run = _noting_updates(run)
        run = with_seeds_on_host(run, self.seeds)
        if replay := _replayer(run, self.capture, self.seeds):
            # Only the calls that this very program takes are captured.
            ways = {OTHERWISE: otherwise, PROFILED: run, "replay": replay}
            run = define(f"{self.guards}    return replay(args)\n", self.namespace | ways)
        if self.has_races or self.tf32 is not None:
            run = _guarding_settings(run, if_settings_differ, self.has_races, self.tf32)
        return run

    def defined(self, otherwise: Run, profiled: Run) -> Run:
        """Execute the source, and return the bare function that it defines."""
        return define(self.text, self.namespace | {OTHERWISE: otherwise, PROFILED: profiled})


def define(text: str, namespace: dict[str, Any]) -> Run:
    scope = {name: getattr(*x) if type(x) is Member else x for name, x in namespace.items()}
    exec(compile(text, "<dynabackend program>", "exec"), scope)
    return scope.pop("run")


def _restoring(run: Run, positions: Sequence[int]) -> Run:
    def restoring(args: list[Any]) -> Any:
        copies = [(args[n], args[n].clone()) for n in positions]
        try:
            return run(args)
        except Exception:
            for tensor, copy in copies:
                tensor.detach().copy_(copy)
            raise

    return restoring


def _noting_updates(run: Run) -> Run:
    def noting(args: list[Any]) -> Any:
        try:
            return run(args)
        except Exception as error:
            note_updated_inputs(error)
            raise

    return noting


def _replayer(run: Run, capture: Capture | str | None, seeds: Sequence[int]) -> Run | None:
    if capture is None or isinstance(capture, str) or not _has_graphs(capture.device):
        return None
    from dynabackend.runtime.cuda_graphs.replayer import Replayer

    return Replayer(run, capture, seeds)


def _has_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_available()


def _guarding_settings(run: Run, otherwise: Run, has_races: bool, tf32: bool | None) -> Run:
    """Dynamo guards only forward passes on these settings, and `compile_graph` has no Dynamo."""

    def guarded(args: list[Any]) -> Any:
        if has_races and torch.are_deterministic_algorithms_enabled():
            return otherwise(args)
        return run(args) if tf32 is None or tf32 == allows_tf32() else otherwise(args)

    return guarded


def raise_fault(faults: Sequence[Sequence[Fault]], code: int) -> NoReturn:
    kernel, number = divmod(code, 1 << FAULT_BITS)
    if number > len(faults[kernel]):
        raise torch.OutOfMemoryError("dynabackend: a kernel could not allocate its scratch memory")
    fault = faults[kernel][number - 1]
    raise fault.error(fault.message)


def raise_unmet(condition: str) -> NoReturn:
    raise RuntimeError(f"data-dependent sizes do not fit together: expected {condition}")
