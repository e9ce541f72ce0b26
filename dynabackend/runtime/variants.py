"""Dispatches the calls of a graph to a few variants, each behind guards on its symbolic sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from dynabackend.options import Options
from dynabackend.runtime.aten_graph import AtenGraph
from dynabackend.runtime.background import Job
from dynabackend.runtime.collector import paused_collection
from dynabackend.runtime.executable import Executable, Request, Run
from dynabackend.torch_api.dynamo import current_stance
from dynabackend.torch_api.ops import compile_lock
from dynabackend.torch_api.wrappers import BOXED_FLAG

# The first variants fix short extents and plan for small sizes; later ones take any.
SPECIALISED_VARIANTS = 4
# After this many, an op that needs a size as a constant is left to ATen and pins nothing.
PINNING_VARIANTS = 12
MOST_VARIANTS = 32

Builder = Callable[[Request], Executable | None]  # None leaves the calls to ATen
_STANCES_WITHOUT_COMPILING = ("eager_on_recompile", "fail_on_recompile")


class Variants:
    """A chain of programs, in which each hands the calls that fail its guards to the next.

    With the `background` option, a general variant takes the calls that reach the end of the chain,
    while another thread builds the next link.
    """

    def __init__(self, graph: AtenGraph, build: Builder, options: Options) -> None:
        self.built: list[Executable] = []
        self._graph = graph
        self._build = build
        self._options = options
        self._never_waits = options.background and graph.has_symbols
        self._count = 0
        self._general: Run | None = None
        self._job: Job | None = None

    def first(self, is_lazy: bool = False, built: Sequence[Executable] = ()) -> Run:
        """Return the boxed function that takes all calls, starting with the variants `built`.

        If there are none, one is compiled now for the traced sizes, unless `is_lazy`.
        """
        run = self._next(self._never_waits)
        for executable in reversed(built):
            if executable.request.is_general:
                self._general = executable.function(self._stopgap(), self._next())
            else:
                run, self._count = executable.function(run, self._next()), self._count + 1
        self.built += built
        if not (is_lazy or built):
            values = self._graph.signature.traced_values if self._graph.has_symbols else []
            if values is not None and self._never_waits:
                self._general = self._compile_general(values)
            elif values is not None:
                run = self._compile(values)
        setattr(run, BOXED_FLAG, True)
        return run

    def _values_in(self, args: Sequence[Any]) -> list[int]:
        return self._graph.signature.values_in(args) if self._graph.has_symbols else []

    def _next(self, never_waits: bool = False) -> Run:
        """Return a function that compiles a variant for the sizes of its first call."""
        compiled: list[Run] = []

        def run(args: list[Any]) -> Any:
            if not compiled:
                if never_waits:
                    return self._meanwhile(args, compiled)
                values = self._values_in(args)
                stance = current_stance() if self._count else "default"
                if stance == "eager_on_recompile":
                    return self._through_aten(args)
                if stance == "fail_on_recompile":
                    raise RuntimeError(
                        "Detected recompile when torch.compile stance is 'fail_on_recompile': "
                        f"dynabackend has no kernels for sizes like {values}. "
                        "Warm up with such sizes first."
                    )
                with compile_lock:
                    compiled[:] = compiled or [self._compile(values)]
            return compiled[0](args)

        return run

    def _meanwhile(self, args: list[Any], compiled: list[Run]) -> Any:
        """Run the general variant, and then have a better one put in `compiled`."""
        values = self._values_in(args)
        if self._general is None:
            with compile_lock:
                self._general = self._general or self._compile_general(values)
        if self._job and self._job.is_running():
            return self._general(args)
        if failure := self._job and self._job.take_error():
            raise failure  # only under `strict`
        results = self._general(args)

        def build() -> None:
            compiled[:] = compiled or [self._compile(values, never_waits=True)]

        if current_stance() not in _STANCES_WITHOUT_COMPILING:
            self._job = Job(build)
        return results

    def _stopgap(self) -> Run:
        """Return a function for the calls that even the general variant cannot take."""
        waiting = self._next()

        def run(args: list[Any]) -> Any:
            from dynabackend.runtime.fallback import largest_result_bytes

            fits = largest_result_bytes(self._graph.module, args) <= self._options.memory_budget
            return self._through_aten(args) if fits else waiting(args)

        return run

    @functools.cached_property
    def _through_aten(self) -> Run:
        from dynabackend.runtime.fallback import through_aten

        return through_aten(self._graph.module)

    def _compile(self, values: Sequence[int], never_waits: bool = False) -> Run:
        self._count += 1
        if self._count > MOST_VARIANTS:  # the call is valid, so not even `strict` refuses it
            from dynabackend.runtime.fallback import warn_of_graph

            cause = f"a graph's sizes call for more than {MOST_VARIANTS} variants"
            warn_of_graph(self._graph.module, cause, is_failure=False)
            return self._general or self._through_aten
        limits = (self._count <= SPECIALISED_VARIANTS, self._count <= PINNING_VARIANTS)
        return self._function(Request(tuple(values), *limits), self._next(never_waits))

    def _compile_general(self, values: Sequence[int]) -> Run:
        request = Request(tuple(values), is_specialised=False, pins_sizes=False, is_general=True)
        return self._function(request, self._stopgap())

    def _function(self, request: Request, otherwise: Run) -> Run:
        with compile_lock, paused_collection():
            executable = self._build(request)
            if executable is None:
                return self._through_aten
            self.built.append(executable)
            return executable.function(otherwise, self._next())
