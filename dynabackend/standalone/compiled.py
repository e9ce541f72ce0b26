"""Compiles a graph on demand, into one variant for each kind of call, and tries them in turn."""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from dynabackend.caching.programs import Compiler
from dynabackend.calling.examples import Examples, Place, Variant, is_supported, sizes_of, varied
from dynabackend.errors import CompileError, FallbackWarning, LeftToEager, TracingFailed
from dynabackend.options import parse_options
from dynabackend.pipeline import Observer
from dynabackend.standalone.calling import Convention
from dynabackend.standalone.state import State, outline, shallow_copy, torch_settings
from dynabackend.standalone.tracing import compile_function
from dynabackend.standalone.watching import Unwatchable
from dynabackend.torch_api import core
from dynabackend.torch_api.ops import compile_lock

log = logging.getLogger(__name__)

MOST_VARIANTS = 64
# A module that only fills a cache on its first call can be compiled at a later attempt.
_MOST_REFUSALS = 3
_OVERLAP = "a tensor that it mutates may overlap another"


def compile_graph(
    gm: fx.GraphModule | torch.export.ExportedProgram, options: Mapping[str, Any] | None = None
) -> CompiledGraph:
    """Compile a graph from `make_fx`, `torch.export` or `symbolic_trace` for inference.

    The result is called as `gm` is. It checks each call, and compiles a variant when none fits.
    """
    return CompiledGraph(gm, options)


class CompiledGraph:
    """The leaves of a call are its flat arguments, torch's settings and the modules' tensors."""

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
        self._compiler = Compiler(parse_options(options=options), observer)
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
        self._cache: list[tuple[State, list[Variant]]] = []  # the latest in use comes first
        self._refusals: list[tuple[list[Any], str]] = []  # the outline of the modules, and why
        self._forward = module.forward

    @property
    def variant_count(self) -> int:
        return sum(len(variants) for _, variants in self._cache)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        was_enabled = torch.is_grad_enabled()
        core.set_grad_enabled(False)  # a fraction of the cost of `torch.no_grad`
        try:
            if self._module.forward != self._forward:
                self._start()
            own = [*self._convention.flatten(args, kwargs), torch_settings()]
            if core.are_transforms_active():
                return self._run_uncompiled("it is called under a torch.func transform", *own)
            if found := self._find(own):
                return found[0].run(*found[1])
            with compile_lock:
                run = self._prepare(own)
            return run()
        finally:
            core.set_grad_enabled(was_enabled)

    def _find(self, own: list[Any]) -> tuple[Variant, list[Any]] | None:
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

    def _prepare(self, own: list[Any]) -> Callable[[], Any]:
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
                return self._add_variant(own)
            except Unwatchable as refusal:
                self._refusals.append((code, reason := str(refusal)))
        return functools.partial(self._run_uncompiled, reason, *own)

    def _add_variant(self, own: list[Any]) -> Callable[[], Any]:
        entry = next((entry for entry in self._cache if entry[0].fits()), None)
        state, variants = entry or (State(self._module), [])
        leaves = own + (state.read([]) or [])
        supported = [*map(is_supported, leaves)]
        if entry is None:
            self._cache = [(state, variants), *self._cache]
        if not all(supported):
            names = ["", *self._convention.leaf_names(leaves), "", *state.names]
            reason = f"{names[supported.index(False)]!r} is not a plain tensor or a constant"
            return functools.partial(self._run_uncompiled, reason, *leaves)
        try:
            variants.append(variant := self._compile(state, leaves, variants))
        except (CompileError, Unwatchable):
            raise
        except Exception as error:
            return functools.partial(self._run_untraceable, leaves, variants, error)
        return functools.partial(variant.run, *leaves)

    def _compile(self, state: State, leaves: list[Any], variants: list[Variant]) -> Variant:
        function = functools.partial(state.call, self._convention)
        eager = functools.partial(self._run_uncompiled, _OVERLAP)

        def attempt(symbolic: set[Place]) -> Variant:
            with torch.inference_mode(False), torch.no_grad():
                examples = self._examples(leaves, symbolic)
                try:
                    run = compile_function(function, examples, self._compiler, eager)
                except TracingFailed:
                    raise
                except LeftToEager as reason:
                    run = functools.partial(self._run_uncompiled, str(reason))
            return examples.variant(run)

        if changed := {n for n, _ in varied(leaves, variants)}:
            changed.update(range(len(leaves) - len(state.names)))  # and all of the arguments
            try:
                return attempt({place for place in sizes_of(leaves) if place[0] in changed})
            except (CompileError, Unwatchable):
                raise
            except Exception as error:  # some ops can be traced only with known sizes
                log.info("tracing with symbolic sizes failed: %s", error)
        return attempt(set())

    def _examples(self, leaves: list[Any], symbolic: set[Place]) -> Examples:
        mode = core.FakeTensorMode(shape_env=ShapeEnv(duck_shape=False))
        return Examples(leaves, symbolic, mode, self._sees_offsets)

    def _run_untraceable(self, leaves: list[Any], variants: list[Variant], error: Exception) -> Any:
        """Run a call that failed to trace, to learn whether it or the tracer is at fault."""
        examples, values = self._examples(leaves, set()), self._convention.unflatten(leaves)
        result = self._convention.interpret(shallow_copy(self._module), values)
        cause = error.__cause__ or error
        reason = f"tracing it failed with {type(cause).__name__}: {cause}"
        if self._compiler.options.strict:
            raise CompileError(f"compile_graph: {reason}") from error
        self._warn(reason)
        variants.append(examples.variant(functools.partial(self._run_uncompiled, reason)))
        return result

    def _run_uncompiled(self, reason: str, *leaves: Any) -> Any:
        result = self._convention.call(self._module, self._convention.unflatten(leaves))
        self._warn(reason)  # a call that fails gets no warning
        return result

    def _warn(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            message = f"dynabackend: a graph runs uncompiled, because {reason}"
            warnings.warn(message, FallbackWarning, stacklevel=2)
