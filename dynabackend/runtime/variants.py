"""Dispatches the calls of a graph to a few variants, each behind guards on its symbolic sizes."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

from dynabackend.options import LIVE_MATRICES, Options
from dynabackend.runtime import fallback
from dynabackend.runtime.aten_graph import AtenGraph
from dynabackend.runtime.background import in_background
from dynabackend.runtime.compiling import compiling
from dynabackend.runtime.executable import Executable, Request, Run
from dynabackend.torch_api.dynamo import current_stance
from dynabackend.torch_api.ops import compile_lock
from dynabackend.torch_api.wrappers import BOXED_FLAG, without_autocast

# Variants take short extents as constants for this many different values of them.
SPECIALISED_VARIANTS = 4
# After this many, a variant takes all sizes, and leaves to ATen an op that needs one as a constant.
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
        self._job: threading.Thread | None = None
        self._failures: list[Exception] = []  # of jobs, which only `strict` lets fail
        self._lenient: tuple[int, Run] | None = None  # a chain, with the number of its links

    def first(self, is_lazy: bool = False, built: Sequence[Executable] = ()) -> Run:
        """Return the boxed function that takes all calls, starting with the variants `built`.

        If there are none, one is compiled now for the traced sizes, unless `is_lazy`.
        """
        run = self._next(self._never_waits)
        for executable in reversed(built):
            if executable.request.is_general:
                self._general = executable.function(self._stopgap())
            else:
                run, self._count = executable.function(run), self._count + 1
        self.built += built
        if not (is_lazy or built):
            values = self._graph.signature.traced_values if self._graph.has_symbols else []
            if values is not None and self._never_waits:
                self._general = self._compile_general(values)
            elif values is not None:
                run = self._compile(values, is_limited=False)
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
                if self._count and current_stance() in _STANCES_WITHOUT_COMPILING:
                    return self._without_compiling(args)
                is_limited = self._is_limited(args)
                with compile_lock:
                    compiled[:] = compiled or [self._compile(self._values_in(args), is_limited)]
            return compiled[0](args)

        return run

    def _without_compiling(self, args: list[Any]) -> Any:
        """Run the largest plan that is correct for a call, however ill it suits the sizes."""
        if not self._lenient or self._lenient[0] != len(self.built):
            run: Run = self._refuse
            for executable in sorted(self.built, key=lambda each: math.prod(each.request.values)):
                run = executable.function(run, any_size=True)
            self._lenient = len(self.built), run
        return self._lenient[1](args)

    def _refuse(self, args: list[Any]) -> Any:
        if current_stance() == "fail_on_recompile":
            raise RuntimeError(
                "Detected recompile when torch.compile stance is 'fail_on_recompile': "
                f"dynabackend has no kernels for sizes like {self._values_in(args)}. "
                "Warm up with such sizes first."
            )
        return self._through_aten(args)

    def _meanwhile(self, args: list[Any], compiled: list[Run]) -> Any:
        """Run the general variant, and then have a better one put in `compiled`."""
        values = self._values_in(args)
        if self._general is None:
            with compile_lock:
                self._general = self._general or self._compile_general(values)
        if self._job and self._job.is_alive():  # it is not, in a forked child
            return self._general(args)
        if self._failures:
            raise self._failures.pop()
        is_limited = self._is_limited(args)
        results = self._general(args)

        def build() -> None:
            compiled[:] = compiled or [self._compile(values, is_limited, never_waits=True)]

        if current_stance() not in _STANCES_WITHOUT_COMPILING:
            self._job = in_background(build, self._failures)
        return results

    def _stopgap(self) -> Run:
        """Return a function for the calls that no variant takes, or is going to."""
        waiting = self._next()
        return lambda args: self._through_aten(args) if self._fits_aten(args) else waiting(args)

    def _is_limited(self, args: list[Any]) -> bool:
        """Return whether the limits on variants apply. They give way to the memory budget."""
        return self._count >= min(PINNING_VARIANTS, MOST_VARIANTS) and self._fits_aten(args)

    def _fits_aten(self, args: list[Any]) -> bool:
        needed = fallback.largest_result_bytes(self._graph.module, args) * LIVE_MATRICES
        return needed <= self._options.memory_budget

    @functools.cached_property
    def _through_aten(self) -> Run:
        return fallback.through_aten(self._graph.module)

    def _compile(self, values: Sequence[int], is_limited: bool, never_waits: bool = False) -> Run:
        self._count += 1
        if is_limited and self._count > MOST_VARIANTS:  # not even `strict` refuses a valid call
            cause = f"a graph's sizes call for more than {MOST_VARIANTS} variants"
            fallback.warn_of_aten(self._graph.module, cause, is_failure=False)
            return self._general if never_waits and self._general else self._stopgap()
        request = Request(tuple(values), self._may_specialise(values), pins_sizes=not is_limited)
        return self._function(request, self._next(never_waits))

    def _may_specialise(self, values: Sequence[int]) -> bool:
        if len(self.built) < SPECIALISED_VARIANTS:
            return True
        requests = (each.request for each in self.built if each.request.is_specialised)
        short_extents = self._graph.signature.short_extents
        seen = {tuple(short_extents(request.values).items()) for request in requests}
        return len(seen) < SPECIALISED_VARIANTS or tuple(short_extents(values).items()) in seen

    def _compile_general(self, values: Sequence[int]) -> Run:
        request = Request(tuple(values), is_specialised=False, pins_sizes=False, is_general=True)
        return self._function(request, self._stopgap())

    def _function(self, request: Request, otherwise: Run) -> Run:
        with compiling(), without_autocast():
            executable = self._build(request)
            if executable is None:
                return self._through_aten
            self.built.append(executable)
            return executable.function(otherwise)
