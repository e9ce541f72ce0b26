"""Compiles a backward pass as a differentiable function of a call's inputs and tangents.

That function is a training graph like any other. Its own backward pass may be compiled in the same
way, which gives derivatives of any order.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from dynabackend.errors import CompileError, FallbackWarning
from dynabackend.importing.signature import is_plain
from dynabackend.torch_api import core
from dynabackend.torch_api.dynamo import LocalSource, current_stance
from dynabackend.torch_api.ops import compile_lock
from dynabackend.torch_api.wrappers import TracingContext, tracing

Compiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]
Gradients = Sequence[Tensor | None]
# Takes the inputs, a tangent or None for each output, and the positions of the inputs that are
# wanted. It returns a gradient for each of those.
Differentiator = Callable[[Sequence[Any], Gradients, Sequence[int]], Gradients]
Sizes = tuple[int, ...]

MOST_VARIANTS = 16


class _Variant(NamedTuple):
    sizes: Sizes  # those that it was traced for
    accepts: Callable[[Sizes], bool]
    run: Callable[..., Gradients] | None  # there is none if tracing failed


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
        self._variants: dict[Any, list[_Variant]] = {}

    def __call__(
        self, inputs: Sequence[Any], tangents: Gradients, wanted: Sequence[int]
    ) -> Gradients:
        """Return what `differentiate` does, which also takes the calls that cannot be compiled."""
        args = [_resolved(x) for x in (*inputs, *tangents)]
        if core.dual_level() < 0 and all(map(_is_supported, args)):
            args = [_dense(x) if isinstance(x, Tensor) else x for x in args]
            if run := self._find(args, len(inputs), tuple(wanted)):
                return run(*(x for x in args if x is not None))
        return self._differentiate(inputs, tangents, wanted)

    def _find(self, args: list[Any], input_count: int, wanted: Sequence[int]) -> Any:
        kind = (wanted, core.is_any_autocast_enabled(), *map(_kind, args))
        variants = self._variants.setdefault(kind, [])
        sizes = tuple(size for x in args for size in _sizes(x))
        for variant in variants:
            if variant.accepts(sizes):
                return variant.run
        if current_stance() != "default":
            return None
        if sum(map(len, self._variants.values())) >= MOST_VARIANTS:
            _warn(f"they call for more than {MOST_VARIANTS} variants")
            return None

        def gradients(*given: Any) -> Gradients:
            rest = iter(given)
            every = [None if is_absent else next(rest) for is_absent in absent]
            return tuple(self._differentiate(every[:input_count], every[input_count:], wanted))

        absent = [x is None for x in args]
        varies = [any(v.sizes[n] != size for v in variants) for n, size in enumerate(sizes)]
        with compile_lock:
            variants.append(self._compile(gradients, args, sizes, varies))
        return variants[-1].run

    def _compile(
        self, function: Callable[..., Gradients], args: list[Any], sizes: Sizes, varies: list[bool]
    ) -> _Variant:
        env, sources = ShapeEnv(), [LocalSource(f"t{n}") for n in range(len(sizes))]
        mode = core.FakeTensorMode(shape_env=env, allow_non_fake_inputs=True)
        traced: list[Any] = list(sizes)
        for n, size in enumerate(sizes):
            if varies[n] and size > 1:
                symbol = env.create_symbol(size, sources[n], DimDynamic.DUCK)
                traced[n] = env.create_symintnode(symbol, hint=size, source=sources[n])
        with core.without_dispatch_modes(), torch.autograd.set_detect_anomaly(False):
            with mode:
                examples = self._examples(args, traced)
            try:
                with tracing(TracingContext(mode)):
                    run = self._compiler(_module_of(function, len(examples)), examples)
            except CompileError:
                raise
            except Exception as error:  # as when eager has no second derivative of some op
                _warn(str(error).partition("\n")[0])
                return _Variant(sizes, lambda _: True, None)
        if not any(varies):
            return _Variant(sizes, sizes.__eq__, run)
        guards = env.produce_guards(traced, sources, ignore_static=False)
        code: Any = compile(" and ".join(f"({guard})" for guard in guards), "<guards>", "eval")
        return _Variant(sizes, functools.partial(env.evaluate_guards_expression, code), run)

    def _examples(self, args: list[Any], sizes: list[Any]) -> list[Any]:
        """Return a fake for each argument that is there. They share nothing, unlike real ones."""
        examples, rest = [], iter(sizes)
        for position, x in enumerate(args):
            if isinstance(x, Tensor):
                shape, order = [next(rest) for _ in x.shape], _memory_order(x)
                fake = torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)
                fake = torch.nn.Parameter(fake, False) if position in self._parameters else fake
                examples.append(fake.requires_grad_(x.requires_grad))
            elif x is not None:
                examples.append(next(rest))
        return examples


def _module_of(function: Callable[..., Gradients], count: int) -> fx.GraphModule:
    """Wrap a function as Dynamo would hand it over. Tracing looks inside the one call."""
    graph = fx.Graph()
    inputs = tuple(graph.placeholder(f"x{n}") for n in range(count))
    graph.output(graph.call_function(function, inputs))
    return fx.GraphModule(torch.nn.Module(), graph)


def _warn(cause: str) -> None:
    message = f"dynabackend: gradients with create_graph=True run eagerly here, since {cause}"
    warnings.warn(message, FallbackWarning, stacklevel=2)


def _resolved(x: Any) -> Any:
    return x.resolve_conj() if isinstance(x, Tensor) and x.is_conj() else x


def _is_supported(x: Any) -> bool:
    return is_plain(x) if isinstance(x, Tensor) else x is None or type(x) is int


def _memory_order(x: Tensor) -> list[int]:
    dims = range(x.ndim)
    return list(dims) if x.is_contiguous() else sorted(dims, key=x.stride, reverse=True)


def _dense(x: Tensor) -> Tensor:
    """Return `x` or a copy, such that the order of its dims and their sizes give its strides."""
    is_dense = x.is_contiguous() or x.detach().permute(_memory_order(x)).is_contiguous()
    return x if is_dense else x.clone()


def _kind(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.dtype, x.device, x.requires_grad, *_memory_order(x)
    return type(x)


def _sizes(x: Any) -> Sequence[int]:
    return x.shape if isinstance(x, Tensor) else () if x is None else (x,)
