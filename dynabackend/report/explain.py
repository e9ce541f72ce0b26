"""Defines `explain` and the report that it returns."""

from __future__ import annotations

import functools
import html
import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor, fx

from dynabackend.backend import backend
from dynabackend.calling.eager import EagerGraph
from dynabackend.options import parse_options
from dynabackend.pipeline import Compilation
from dynabackend.report import dynamo, isolation, meta_tensors
from dynabackend.report.advice import Advice
from dynabackend.report.breaks import collecting_breaks
from dynabackend.report.describing import describe
from dynabackend.report.findings import Fallback, Findings, GraphReport, Label
from dynabackend.report.matrices import Matrices
from dynabackend.report.ranking import Cost, folded, ranked
from dynabackend.report.render.page import format_page
from dynabackend.report.render.text import format_report
from dynabackend.report.timing import Stopwatch
from dynabackend.torch_api.aot import traced_metadata
from dynabackend.torch_api.core import tree_leaves
from dynabackend.tuning.trials import Trial

_FAILURE = "compiling it failed"


class Report(Findings):
    """Describes what the compiler made of a program. Print it, or `save` it as a page."""

    @property
    def ranking(self) -> list[Cost]:
        """Return the steps, slowest first, with those that repeat in each layer folded."""
        return ranked(folded(self))

    @property
    def trials(self) -> list[Trial]:
        """Return what a `max-autotune` mode has timed for each distinct region."""
        return [trial for graph in self.graphs for trial in graph.trials]

    @property
    def temporary_bytes(self) -> int:
        return sum(graph.temporary_bytes for graph in self.graphs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one self-contained HTML page."""
        Path(path).write_text(format_page(self), encoding="utf-8")

    def save_trials(self, path: str | os.PathLike[str]) -> None:
        """Write `trials` as a JSON list."""
        text = json.dumps([*map(asdict, self.trials)], indent=1)
        Path(path).write_text(text, encoding="utf-8")

    def __repr__(self) -> str:
        return format_report(self)

    def _repr_html_(self) -> str:
        page = html.escape(format_page(self))
        style = "width: 100%; height: 640px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'


def explain(
    fn: Callable[..., Any], target: str | None = None, *, timed: bool = False, **compile_kwargs: Any
) -> Callable[..., Report]:
    """Return a function that compiles `fn`, calls it once, and returns a `Report` on that call.

    `target` is None for the inputs' device, "cpu", or a GPU such as "cuda:90" or "hip:gfx942", for
    which CPU inputs will do. Meta inputs stand for those of a GPU. With `timed`, it calls `fn`
    several more times and measures each step. `compile_kwargs` are those of `torch.compile`.
    """
    if compile_kwargs.pop("backend", "dynabackend") != "dynabackend":
        raise ValueError("explain describes only backend='dynabackend'.")
    mode, chosen = compile_kwargs.pop("mode", None), compile_kwargs.pop("options", None)
    named = options_for(target, mode, chosen, timed).get("target")

    def run(*args: Any, **kwargs: Any) -> Report:
        report = Report()
        recorder = Recorder(report, timed)
        is_meta = any(isinstance(x, Tensor) and x.is_meta for x in tree_leaves((args, kwargs)))
        place = meta_tensors.TARGET if is_meta and named is None else target
        options = options_for(place, mode, chosen, timed)

        def record_inner(module: fx.GraphModule, examples: Sequence[Any], **given: Any) -> Any:
            own = options_for(place, given.get("mode"), given.get("options"), timed)
            return recorder(module, examples, own)

        with (
            isolation.leaving_no_trace(),
            meta_tensors.dispatching_as_on_a_gpu() if is_meta else nullcontext(),
            isolation.redirecting_backend(record_inner),
            collecting_breaks(report.graph_breaks),
        ):
            settings = {"backend": recorder, "options": options, **compile_kwargs}
            call = functools.partial(isolation.compile_apart(fn, **settings), *args, **kwargs)
            recorder.matrices.note_results(tree_leaves(call()))
            if recorder.stopwatch:
                recorder.stopwatch.time_calls(call, (args, kwargs))
        return report

    return run


def options_for(
    target: str | None, mode: str | None, options: Mapping[str, Any] | None, timed: bool
) -> dict[str, Any]:
    given = dict(options or {})
    if mode is not None:
        given["mode"] = mode
    if target is not None:
        given |= {"target": target, "dry_run": not (timed and target == "cpu")}
    parsed = parse_options(options=given)  # here, a mistake is not wrapped in Dynamo's errors
    if timed and parsed.dry_run:
        raise ValueError(
            "explain can time only kernels that run. Leave out `target` and the option 'dry_run', "
            "and pass inputs on the device that you want to time."
        )
    if timed and parsed.verify:
        raise ValueError("explain cannot time kernels under the option 'verify'.")
    if timed:  # the steps of a replayed CUDA graph could not be told apart
        given["mode"] = "max-autotune-no-cudagraphs" if parsed.autotune else "default"
    return given


class Recorder:
    """Compiles graphs as the backend does, and adds each compilation to a report."""

    __name__ = "dynabackend"

    def __init__(self, report: Report, timed: bool = False) -> None:
        self.stopwatch = Stopwatch(report) if timed else None
        self.matrices = Matrices()
        self._report = report
        self._kernel_names: dict[Any, str] = {}

    def __call__(
        self,
        module: fx.GraphModule,
        examples: Sequence[Any],
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        origin = dynamo.origin_of(module, parse_options(options=options))
        graphs, first = self._report.graphs, len(self._report.graphs)
        failed = _not_compiled(origin.function, _FAILURE, Advice.REPORT)
        since: float | None = time.perf_counter()
        shown: dict[int, GraphReport] = {}  # by the identity of each compilation's inputs

        def observe(compilation: Compilation) -> None:
            nonlocal since
            seconds = compilation.seconds
            if since is not None:  # only the first of a trace's compilations waits for it
                waited = time.perf_counter() - since - sum(seconds.values())
                seconds, since = {"AOTAutograd": waited, **seconds}, None
            if compilation.role == "forward" and origin.result_count is None:
                origin.result_count = getattr(traced_metadata(), "num_forward", None)
            graph = describe(compilation, origin, self._kernel_names, self.matrices)
            if self.stopwatch:
                self.stopwatch.instrument(compilation, graph.steps)
            # A graph whose input sizes depend on data is compiled only at its first call.
            graphs[:] = [other for other in graphs if other is not failed]
            key = id(compilation.replaces or compilation.inputs)
            if compilation.replaces:  # tuning has changed it
                seconds, graphs[graphs.index(shown[key])] = shown[key].seconds | seconds, graph
            else:
                graphs.append(graph)
            graph.seconds, shown[key] = dict(seconds), graph

        try:
            compiled = backend(module, examples, options=options, observer=observe)
        except BaseException:  # Dynamo may start this graph again
            del graphs[first:]
            raise
        if isinstance(compiled, EagerGraph):
            graphs[first:] = [_not_compiled(origin.function, compiled.reason, Advice.DISABLE)]
        elif len(graphs) == first:
            graphs.append(failed)
        return compiled


def _not_compiled(function: str, reason: str, advice: Advice) -> GraphReport:
    name = "the whole graph"
    whole = Fallback(name, "", reason=reason, advice=advice, label=Label(name), lines=[])
    return GraphReport(function, "not compiled", steps=[whole])
