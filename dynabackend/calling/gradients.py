"""Compiles a backward pass as a differentiable function of a call's inputs and tangents.

That function is a training graph like any other. Its own backward pass may be compiled in the same
way, which gives derivatives of any order.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from dynabackend.calling.examples import Examples, Variant, is_supported, kind_of, varied
from dynabackend.errors import CompileError, FallbackWarning
from dynabackend.graph.traced import module_of
from dynabackend.torch_api import core
from dynabackend.torch_api.dynamo import current_stance
from dynabackend.torch_api.ops import compile_lock
from dynabackend.torch_api.wrappers import TracingContext, tracing

Compiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]
Gradients = Sequence[Tensor | None]
# Takes the inputs, a tangent or None for each output, and the positions of the inputs that are
# wanted. It returns a gradient for each of those.
Differentiator = Callable[[Sequence[Any], Gradients, Sequence[int]], Gradients]

MOST_VARIANTS = 16


class CompiledGradients:
    """Compiles a variant for each kind of request, when it first comes.

    Sizes are constants in the first variant. Those that have changed since are symbols in the next.
    """

    def __init__(
        self, differentiate: Differentiator, compiler: Compiler, parameters: Collection[int]
    ) -> None:
        self._differentiate = differentiate
        self._compiler = compiler
        self._parameters = parameters
        self._variants: list[Variant] = []

    def __call__(
        self, inputs: Sequence[Any], tangents: Gradients, wanted: Sequence[int]
    ) -> Gradients:
        """Return what `differentiate` does, which also takes the calls that cannot be compiled."""
        args = [*map(_resolved, (*inputs, *tangents))]
        flags = (isinstance(x, Tensor) and x.requires_grad for x in args)
        request = (len(inputs), tuple(wanted), core.is_any_autocast_enabled(), *flags)
        if core.dual_level() < 0 and (run := self._find([*args, request])):
            return run(*args)
        return self._differentiate(inputs, tangents, wanted)

    def _find(self, leaves: list[Any]) -> Any:
        for variant in self._variants:
            if variant.accepts(leaves):
                return variant.run
        if current_stance() != "default" or not all(map(is_supported, leaves)):
            return None
        if len(self._variants) >= MOST_VARIANTS:
            _warn(f"they call for more than {MOST_VARIANTS} variants")
            return None
        with compile_lock, core.without_dispatch_modes(), torch.autograd.set_detect_anomaly(False):
            self._variants.append(variant := self._compile(leaves))
        return variant.run

    def _compile(self, leaves: list[Any]) -> Variant:
        mode = core.FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        examples = Examples(leaves, varied(leaves, self._variants), mode)
        fakes = [
            torch.nn.Parameter(x, x.requires_grad) if n in self._parameters else x
            for n, x in zip(examples.passed, examples.inputs, strict=True)
        ]

        def gradients(*inputs: Any) -> Gradients:
            *args, (count, wanted, *_) = examples.leaves_with(inputs)
            return tuple(self._differentiate(args[:count], args[count:], wanted))

        try:
            with tracing(TracingContext(mode)):
                run = self._compiler(module_of(gradients, len(fakes)), fakes)
            return examples.variant(lambda *leaves: run(*[leaves[n] for n in examples.passed]))
        except CompileError:
            raise
        except Exception as error:  # as when eager has no second derivative of some op
            _warn(str(error).partition("\n")[0])
            kinds = [*map(kind_of, leaves)]
            return Variant(lambda others: [*map(kind_of, others)] == kinds, None, [], {})


def _warn(cause: str) -> None:
    message = f"dynabackend: gradients with create_graph=True run eagerly here, since {cause}"
    warnings.warn(message, FallbackWarning, stacklevel=2)


def _resolved(x: Any) -> Any:
    return x.resolve_conj() if isinstance(x, Tensor) and x.is_conj() else x
