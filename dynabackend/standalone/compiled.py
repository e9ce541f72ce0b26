"""A graph compiled on demand: one variant for each kind of call, tried in turn."""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import TreeSpec, tree_unflatten

from dynabackend.errors import CompileError, FallbackWarning
from dynabackend.options import parse_options
from dynabackend.standalone.calling import Convention
from dynabackend.standalone.examples import Examples, is_supported, kind_of
from dynabackend.standalone.guards import Guard, write_guard
from dynabackend.standalone.state import State
from dynabackend.standalone.tracing import trace
from dynabackend.variants import Observer, compile_aten_graph
from dynabackend_codegen.locks import fork_safe_lock

log = logging.getLogger(__name__)

MOST_VARIANTS = 64

_tracing = fork_safe_lock()


def compile_graph(
    gm: fx.GraphModule | torch.export.ExportedProgram, options: Mapping[str, Any] | None = None
) -> CompiledGraph:
    """Compiles a graph from `make_fx`, `torch.export` or `symbolic_trace` for inference.

    The result is called as `gm` is. It checks each call, and compiles a variant when none fits.
    """
    return CompiledGraph(gm, options)


@dataclass(frozen=True)
class _Packing:
    """A call's leaves are those of its arguments, then their structure, then the state's values."""

    count: int  # of the arguments' leaves
    structure: TreeSpec | None
    state: State

    def values(self, leaves: Sequence[Any]) -> Sequence[Any]:
        own = leaves[: self.count]
        return own if self.structure is None else tree_unflatten(own, self.structure)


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
        self._compiler = functools.partial(
            compile_aten_graph, options=self._options, observer=observer
        )
        self._convention = Convention(module)
        self._sees_offsets = any(
            word in str(node.target)
            for node in module.graph.nodes
            for word in ("as_strided", "storage_offset")
        )
        self._cache: tuple[State, list[_Variant]] = (State(module), [])
        self._warned: set[str] = set()

    @property
    def variant_count(self) -> int:
        return len(self._cache[1])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        was_enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)  # a fraction of the cost of `torch.no_grad`
        try:
            return self._run(args, kwargs)
        finally:
            torch._C._set_grad_enabled(was_enabled)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, structure = self._convention.flatten(args, kwargs)
        state, variants = self._cache
        while (held := state.read([])) is None:
            state, variants = self._cache = (State(self._module), [])
        count, leaves = len(leaves), [*leaves, structure, *held]
        if not torch._C._are_functorch_transforms_active():
            for variant in variants:
                if variant.accepts(leaves):
                    return variant.run(*leaves)
        packing = _Packing(count, structure, state)
        if obstacle := self._obstacle(packing, leaves):
            return self._run_uncompiled(packing, obstacle, *leaves)
        with _tracing:
            found = next((variant for variant in variants if variant.accepts(leaves)), None)
            try:
                if found is None:
                    variants.append(found := self._compile(packing, leaves, variants))
            except CompileError:
                raise
            except Exception as error:
                failure = error
        if found is None:
            return self._run_untraceable(packing, leaves, variants, failure)
        return found.run(*leaves)

    def _obstacle(self, packing: _Packing, leaves: list[Any]) -> str | None:
        """Why no variant is compiled for this call, if there is a reason."""
        if torch._C._are_functorch_transforms_active():
            return "it is called under a torch.func transform"
        supported = [*map(is_supported, leaves)]
        if not all(supported):
            names = [*self._convention.leaf_names(packing.values(leaves)), "", *packing.state.names]
            return f"{names[supported.index(False)]!r} is not a plain tensor or a constant"
        if self.variant_count >= MOST_VARIANTS:
            return f"its calls need more than {MOST_VARIANTS} variants"
        return None

    def _compile(self, packing: _Packing, leaves: list[Any], variants: list[_Variant]) -> _Variant:
        kinds, shapes = [*map(kind_of, leaves)], [*map(_shape, leaves)]
        alike = [variant for variant in variants if variant.kinds == kinds]
        varied = {n for n, shape in enumerate(shapes) if any(v.shapes[n] != shape for v in alike)}
        function = functools.partial(self._interpret, packing)
        if_overlapping = functools.partial(
            self._run_uncompiled, packing, "a tensor that it mutates may overlap another"
        )

        def attempt(symbolic: set[int]) -> _Variant:
            with torch.inference_mode(False), torch.no_grad():
                examples = Examples(leaves, symbolic, self._sees_offsets)
                run = trace(function, examples, self._compiler, if_overlapping)
            return _Variant(write_guard(leaves, examples), run, kinds, shapes)

        if varied:
            resized = {n for n in varied if isinstance(leaves[n], torch.Tensor)}
            try:
                return attempt({*range(packing.count), *resized})
            except Exception as error:  # some ops can be traced only with known sizes
                if isinstance(error, CompileError):
                    raise
                log.info("tracing with symbolic sizes failed: %s", error)
        return attempt(set())

    def _interpret(self, packing: _Packing, leaves: list[Any]) -> Any:
        replica = packing.state.replica(leaves[packing.count + 1 :])
        return self._convention.interpret(replica, packing.values(leaves))

    def _run_untraceable(
        self, packing: _Packing, leaves: list[Any], variants: list[_Variant], error: Exception
    ) -> Any:
        """Only the real call can tell whether its arguments are at fault, or tracing is."""
        guard = write_guard(leaves, Examples(leaves, (), offsets=False))
        result = self._interpret(packing, leaves)
        cause = error.__cause__ or error
        reason = f"tracing it failed with {type(cause).__name__}: {cause}"
        if self._options.strict:
            raise CompileError(f"compile_graph: {reason}") from error
        self._warn(reason)
        run = functools.partial(self._run_uncompiled, packing, reason)
        variants.append(_Variant(guard, run, [], []))
        return result

    def _run_uncompiled(self, packing: _Packing, reason: str, *leaves: Any) -> Any:
        result = self._convention.call(self._module, packing.values(leaves))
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
