"""Compiles a graph on demand, into one variant for each kind of call, and tries them in turn."""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from dynabackend.caching.programs import Compiler
from dynabackend.errors import CompileError, FallbackWarning, LeftToEager
from dynabackend.options import parse_options
from dynabackend.pipeline import Observer
from dynabackend.standalone.calling import Convention
from dynabackend.standalone.examples import Examples, is_supported, kind_of
from dynabackend.standalone.guards import Guard, write_guard
from dynabackend.standalone.state import State, outline, shallow_copy, torch_settings
from dynabackend.standalone.tracing import trace
from dynabackend.standalone.watching import Unwatchable
from dynabackend.torch_api import core
from dynabackend.torch_api.ops import compile_lock

log = logging.getLogger(__name__)

MOST_VARIANTS = 64
# A module that only fills a cache on its first call can be compiled at a later attempt.
_MOST_REFUSALS = 3


def compile_graph(
    gm: fx.GraphModule | torch.export.ExportedProgram, options: Mapping[str, Any] | None = None
) -> CompiledGraph:
    """Compile a graph from `make_fx`, `torch.export` or `symbolic_trace` for inference.

    The result is called as `gm` is. It checks each call, and compiles a variant when none fits.
    """
    return CompiledGraph(gm, options)


@dataclass(frozen=True)
class _Packing:
    """Recovers a call's arguments from its list of leaves.

    It holds the arguments' leaves, their structure, torch's settings and the module's tensors.
    """

    count: int  # of the arguments' leaves
    structure: core.TreeSpec | None

    def values(self, leaves: Sequence[Any]) -> Sequence[Any]:
        own = leaves[: self.count]
        return own if self.structure is None else core.tree_unflatten(own, self.structure)


@dataclass(frozen=True)
class _Variant:
    accepts: Guard
    run: Callable[..., Any]  # takes the leaves
    kinds: list[Any]
    shapes: list[Any]


class CompiledGraph:
    def __init__(
        self,
        gm: fx.GraphModule | torch.export.ExportedProgram,
        options: Mapping[str, Any] | None = None,
        observer: Observer | None = None,
    ) -> None:
        module = gm.module() if isinstance(gm, torch.export.ExportedProgram) else gm
        if not isinstance(module, fx.GraphModule):
            raise TypeError(
                "compile_graph takes a torch.fx.GraphModule or a torch.export.ExportedProgram, not "
                f"{type(gm).__name__}. For other callables use torch.compile."
            )
        self._module = module
        self._options = parse_options(options=options)
        self._compiler = Compiler(self._options, observer).compile_aten_graph
        self._warned: set[str] = set()
        self._start()

    def _start(self) -> None:
        """Forget every variant, and read the graph as it is now."""
        module = self._module
        self._convention = Convention(module)
        self._sees_offsets = any(
            word in str(node.target)
            for node in module.graph.nodes
            for word in ("as_strided", "storage_offset")
        )
        self._cache: list[tuple[State, list[_Variant]]] = []  # the latest in use comes first
        self._refusals: list[tuple[list[Any], str]] = []  # the outline of the modules, and why
        self._forward = module.forward

    @property
    def variant_count(self) -> int:
        return sum(len(variants) for _, variants in self._cache)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        was_enabled = torch.is_grad_enabled()
        core.set_grad_enabled(False)  # a fraction of the cost of `torch.no_grad`
        try:
            return self._run(args, kwargs)
        finally:
            core.set_grad_enabled(was_enabled)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._module.forward != self._forward:
            self._start()
        given, structure = self._convention.flatten(args, kwargs)
        if core.are_transforms_active():
            packing = _Packing(len(given), structure)
            return self._run_uncompiled(
                packing, "it is called under a torch.func transform", *given
            )
        own = [*given, structure, torch_settings()]
        if found := self._find(own):
            return found[0].run(*found[1])
        packing = _Packing(len(given), structure)
        with compile_lock:
            run = self._prepare(packing, own)
        return run()

    def _find(self, own: list[Any]) -> tuple[_Variant, list[Any]] | None:
        """Return the variant that can take a call, and `own` followed by the module's tensors."""
        cache = self._cache
        for entry in cache:
            if (tensors := entry[0].read([])) is not None:
                leaves = own + tensors
                for variant in entry[1]:
                    if variant.accepts(leaves):
                        if entry is not cache[0]:
                            self._cache = [entry, *(x for x in self._cache if x is not entry)]
                        return variant, leaves
        return None

    def _prepare(self, packing: _Packing, own: list[Any]) -> Callable[[], Any]:
        """Compile a variant if possible, and return the call to make once the lock is released."""
        if found := self._find(own):  # another thread has just compiled it
            return functools.partial(found[0].run, *found[1])
        code = outline(self._module)
        self._refusals = [refusal for refusal in self._refusals if refusal[0] == code]
        modules = list(self._module.modules())
        self._cache = [
            (state, variants)
            for state, variants in self._cache
            if state.modules == modules and (variants or state.fits())
        ]
        if self.variant_count >= MOST_VARIANTS:
            reason = f"its calls need more than {MOST_VARIANTS} variants"
        elif len(self._refusals) >= _MOST_REFUSALS:
            reason = self._refusals[-1][1]
        else:
            try:
                return self._add_variant(packing, own)
            except Unwatchable as refusal:
                self._refusals.append((code, reason := str(refusal)))
        return functools.partial(self._run_uncompiled, packing, reason, *own)

    def _add_variant(self, packing: _Packing, own: list[Any]) -> Callable[[], Any]:
        entry = next((entry for entry in self._cache if entry[0].fits()), None)
        state, variants = entry or (State(self._module), [])
        leaves = own + (state.read([]) or [])
        supported = [*map(is_supported, leaves)]
        if entry is None:
            self._cache = [(state, variants), *self._cache]
        if not all(supported):
            names = [*self._convention.leaf_names(packing.values(leaves)), "", "", *state.names]
            reason = f"{names[supported.index(False)]!r} is not a plain tensor or a constant"
            return functools.partial(self._run_uncompiled, packing, reason, *leaves)
        try:
            variants.append(variant := self._compile(packing, state, leaves, variants))
        except (CompileError, Unwatchable):
            raise
        except Exception as error:
            return functools.partial(self._run_untraceable, packing, leaves, variants, error)
        return functools.partial(variant.run, *leaves)

    def _compile(
        self, packing: _Packing, state: State, leaves: list[Any], variants: list[_Variant]
    ) -> _Variant:
        kinds, shapes = [*map(kind_of, leaves)], [*map(_shape, leaves)]
        alike = [variant for variant in variants if variant.kinds == kinds]
        varied = {n for n, shape in enumerate(shapes) if any(v.shapes[n] != shape for v in alike)}
        function = functools.partial(self._interpret, packing, state)
        uncompiled = functools.partial(self._run_uncompiled, packing)

        def attempt(symbolic: set[int]) -> _Variant:
            with torch.inference_mode(False), torch.no_grad():
                examples = Examples(leaves, symbolic, self._sees_offsets)
                try:
                    run = trace(function, examples, self._compiler, uncompiled)
                except LeftToEager as reason:
                    run = functools.partial(uncompiled, str(reason))
            return _Variant(write_guard(leaves, examples), run, kinds, shapes)

        if varied:
            resized = {n for n in varied if isinstance(leaves[n], torch.Tensor)}
            try:
                return attempt({*range(packing.count), *resized})
            except Exception as error:  # some ops can be traced only with known sizes
                if isinstance(error, CompileError | Unwatchable):
                    raise
                log.info("tracing with symbolic sizes failed: %s", error)
        return attempt(set())

    def _interpret(self, packing: _Packing, state: State, leaves: list[Any]) -> Any:
        return state.call(self._convention, packing.values(leaves), leaves[packing.count + 2 :])

    def _run_untraceable(
        self, packing: _Packing, leaves: list[Any], variants: list[_Variant], error: Exception
    ) -> Any:
        """Run a call that failed to trace, to learn whether it or the tracer is at fault."""
        guard = write_guard(leaves, Examples(leaves, (), offsets=False))
        result = self._convention.interpret(shallow_copy(self._module), packing.values(leaves))
        cause = error.__cause__ or error
        reason = f"tracing it failed with {type(cause).__name__}: {cause}"
        if self._options.strict:
            raise CompileError(f"compile_graph: {reason}") from error
        self._warn(reason)
        run = functools.partial(self._run_uncompiled, packing, reason)
        variants.append(_Variant(guard, run, [], []))
        return result

    def _run_uncompiled(self, packing: _Packing, reason: str | None, *leaves: Any) -> Any:
        result = self._convention.call(self._module, packing.values(leaves))
        if reason:
            self._warn(reason)
        return result

    def _warn(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            message = f"dynabackend: a graph runs uncompiled, because {reason}"
            warnings.warn(message, FallbackWarning, stacklevel=2)


def _shape(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.shape
    return leaf if type(leaf) is int else None
