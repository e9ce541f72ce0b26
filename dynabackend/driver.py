"""Takes Dynamo's graph through the three stages: capture, compilation and calling."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from dynabackend.calling.bypass import bypassing
from dynabackend.calling.eager import run_eagerly
from dynabackend.calling.wrapping import Captured, wrapped
from dynabackend.options import Options
from dynabackend.runtime.aten_graph import AtenGraph
from dynabackend.runtime.executable import Executable, Request
from dynabackend.runtime.variants import Variants
from dynabackend.torch_api import core
from dynabackend.torch_api.dynamo import guard_dual_level
from dynabackend.torch_api.wrappers import has_trial_run

if TYPE_CHECKING:
    from dynabackend.pipeline import Observer


@dataclass(frozen=True)
class Driver(ABC):
    """`Pipeline` does the work of `trace` and `build`, and `Compiler` puts the cache before it."""

    options: Options
    observer: Observer | None = None  # it is shown each compilation

    @abstractmethod
    def trace(self, module: fx.GraphModule, examples: Sequence[Any]) -> Captured:
        """Trace Dynamo's graph to functional ATen graphs. A training graph is partitioned."""

    @abstractmethod
    def build(self, graph: AtenGraph, request: Request) -> Executable | None:
        """Compile the graph for one class of sizes. With None, ATen is to run those calls."""

    def variants(self, graph: AtenGraph) -> Variants:
        return Variants(graph, functools.partial(self.build, graph), self.options)

    def compile(
        self, module: fx.GraphModule, examples: Sequence[Any], eager: fx.GraphModule | None = None
    ) -> Callable[..., Any]:
        """Compile a graph for real tensors. `eager` stands in for it where it must run as it is."""
        return self._compiled(self.trace(module, examples), eager or module, examples)

    def _compiled(self, captured: Captured, module: fx.GraphModule, examples: Sequence[Any]) -> Any:
        runs = {
            role: self.variants(graph).first(is_lazy=role == "backward" and not self.observer)
            for role, graph in captured.graphs.items()
        }
        return wrapped(captured, runs, lambda: module, examples, self, adapts=True)

    def compile_captured(self, module: fx.GraphModule, examples: Sequence[Any]) -> Any:
        """Return the function that replaces Dynamo's graph, and takes any call that it would."""
        guard_dual_level()
        if core.dual_level() >= 0:  # kernels would drop the tangents of forward mode
            return functools.partial(run_eagerly, module)
        captured, options = self.trace(module, examples), self.options
        function = self._compiled(captured, module, examples)
        is_watched = self.observer or options.verify or options.autotune or options.dry_run
        if captured.bypass is not None and not (is_watched or has_trial_run()):
            function = bypassing(module, captured.bypass, function)
        has_inputs = any(isinstance(example, torch.Tensor) for example in examples)
        # Dynamo guards on the types of inputs, and AOTAutograd itself answers DDP's trial run.
        if (has_inputs and not any(map(core.is_fake, examples))) or has_trial_run():
            return function

        # Fake tensors have no memory. A graph that was compiled with them may still get real ones.
        def call(*args: Any) -> Any:
            is_faking = core.active_fake_mode() is not None or any(map(core.is_fake, args))
            return run_eagerly(module, *args) if is_faking else function(*args)

        return call
