"""The ways of running a program that are compared, and the proof that each really compiled it."""

import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
import torch._inductor.config
from torch._dynamo.utils import counters

from benchmarks.harness.accuracy import PEER_LEEWAY
from benchmarks.programs.registry import Workload

# Inductor's pool of compile workers would take cores from whoever is being timed.
NO_COMPILE_WORKERS = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}


class NotCompiled(Exception):
    """A contestant would have been measured running something other than its own code."""


def graphs_compiled() -> int:
    return counters["stats"]["unique_graphs"]


@dataclass(frozen=True)
class Contestant:
    name: str
    backend: str | Callable[..., Any] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    dynamic: bool = False
    inference_only: bool = False
    is_floor: bool = False  # it computes nothing, and shows what no backend can avoid
    requires: str = "torch"
    while_compiling: Callable[[], AbstractContextManager[Any]] = nullcontext

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.requires) is not None

    @property
    def leeway(self) -> float:
        return 1 if self.backend == "dynabackend" else PEER_LEEWAY

    def enters(self, workload: Workload) -> bool:
        if workload.is_second_order:  # other compilers have no second derivatives
            is_first_order = self.while_compiling is _without_second_derivatives
            if is_first_order or self.backend not in (None, "dynabackend"):
                return False
        return not (workload.trains and self.inference_only)

    def compile(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        if self.backend is None:
            return fn
        backend: str | Callable[..., Any] = self.backend
        if backend == "dynabackend":
            # By name it would have to be installed. The import is late, as part of a first call.
            backend = importlib.import_module("dynabackend.backend").backend
        options = dict(self.options) or None
        return torch.compile(fn, backend=backend, dynamic=self.dynamic, options=options)

    @contextmanager
    def first_call(self) -> Iterator[None]:
        """Surrounds `compile` and the first call of its result, which must compile something."""
        before = graphs_compiled()
        # Contestants share code objects, and past its limit Dynamo quietly runs them eagerly.
        with self.while_compiling(), torch._dynamo.config.patch(recompile_limit=64):
            yield
        if self.backend is not None and graphs_compiled() == before:
            raise NotCompiled(f"Dynamo compiled nothing for {self.name}")


def _capturing_scalars() -> AbstractContextManager[Any]:
    return torch._dynamo.config.patch(capture_scalar_outputs=True)  # Inductor's `scan` needs it


def _inductor_freezing() -> AbstractContextManager[Any]:
    # Dynamo reads this setting too, before a backend's options take effect.
    return torch._inductor.config.patch(freezing=True)


@contextmanager
def _openvino() -> Iterator[None]:
    # Importing OpenVINO reports usage over the network, unless this package is missing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    from openvino.frontend.pytorch.torchdynamo.execute import compiled_cache

    before = len(compiled_cache)
    with torch._dynamo.config.patch(prepare_freezing=True):
        yield
    if len(compiled_cache) == before:
        raise NotCompiled("OpenVINO gave the whole graph to Inductor or to eager")


def _doing_nothing(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    results = [torch.zeros(64) for _ in module.graph.output_node().args[0]]
    return lambda *args: results


def _allocating(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """Return a function that only allocates a result, in the cheapest way that torch has."""
    empty, dtype = torch._C._dynamo.guards._empty_strided_cpu, torch.float32
    return lambda *args: (empty((64,), (1,), dtype),)


def _without_second_derivatives() -> AbstractContextManager[Any]:
    return mock.patch("dynabackend.calling.wrapping.complete")


_STRICT = {"strict": True}
_OPENVINO_F32 = {"aot_autograd": True, "config": {"INFERENCE_PRECISION_HINT": "f32"}}

CONTESTANTS = {
    each.name: each
    for each in (
        Contestant("eager"),
        Contestant("aot_eager", "aot_eager"),
        Contestant("inductor", "inductor", while_compiling=_capturing_scalars),
        Contestant("inductor-dynamic", "inductor", dynamic=True),
        Contestant(
            "inductor-freezing",
            "inductor",
            {"freezing": True},
            inference_only=True,
            while_compiling=_inductor_freezing,
        ),
        Contestant(
            "openvino",
            "openvino",
            _OPENVINO_F32,
            inference_only=True,
            requires="openvino",
            while_compiling=_openvino,
        ),
        Contestant("dynabackend", "dynabackend", _STRICT),
        Contestant("dynabackend-autotune", "dynabackend", _STRICT | {"mode": "max-autotune"}),
        Contestant("dynabackend-dynamic", "dynabackend", _STRICT, dynamic=True),
        Contestant(
            "dynabackend-freeze", "dynabackend", _STRICT | {"freeze": True}, inference_only=True
        ),
        # Its options differ only so that Dynamo tells it from the usual one.
        Contestant(
            "dynabackend-first-order",
            "dynabackend",
            _STRICT | {"freeze": False},
            while_compiling=_without_second_derivatives,
        ),
        *(
            Contestant(name + "-dynamic" * dynamic, backend, {}, dynamic, True, is_floor=True)
            for name, backend in (("do-nothing", _doing_nothing), ("only-allocate", _allocating))
            for dynamic in (False, True)
        ),
    )
}
