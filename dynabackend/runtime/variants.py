"""Dispatches the calls of a graph to a few variants, each behind guards on its symbolic sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import fx

from dynabackend.frontend.importing.signature import Inputs, Signature
from dynabackend.graph.graph import tensors_in
from dynabackend.runtime.fallback import through_aten, warn_of_graph
from dynabackend.runtime.program import Run
from dynabackend.torch_api.aot import BOXED_FLAG
from dynabackend.torch_api.dynamo import current_stance
from dynabackend.torch_api.ops import compile_lock
from dynabackend_codegen.ir.sizes import is_static

# The first variants fix short extents and plan for small sizes; later ones take any.
SPECIALISED_VARIANTS = 4
# After this many, an op that needs a size as a constant is left to ATen and pins nothing.
PINNING_VARIANTS = 12
MOST_VARIANTS = 32

# Takes a source of fresh typed inputs, and a source of functions for the calls that fail a guard.
VariantCompiler = Callable[[Callable[[], Inputs], Callable[[], Run]], Run]


class Variants:
    def __init__(
        self,
        module: fx.GraphModule,
        signature: Signature,
        frozen: Collection[int],
        compiler: VariantCompiler,
    ) -> None:
        """Compile nothing yet. `frozen` holds the positions of the inputs that never change."""
        self._module = module
        self._signature = signature
        self._frozen = frozen
        self._compiler = compiler
        self._count = 0

    def first(self) -> Run:
        """Return the boxed function that takes all calls, compiled now if its sizes are known."""
        values = self._signature.traced_values
        run = self._next() if values is None else self._compile(values)
        setattr(run, BOXED_FLAG, True)
        return run

    def _next(self) -> Run:
        """Return a function that compiles a variant for the sizes of its first call."""
        compiled: list[Run] = []

        def run(args: list[Any]) -> Any:
            if not compiled:
                values = self._signature.values_in(args)
                stance = current_stance() if self._count else "default"
                if stance == "eager_on_recompile":
                    return through_aten(self._module)(args)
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

    def _inputs(self, values: Sequence[int]) -> Inputs:
        inputs = self._signature.instantiate(values, self._count <= SPECIALISED_VARIANTS)
        inputs.env.pins_sizes = self._count <= PINNING_VARIANTS
        for tensor in tensors_in([inputs.values[position] for position in self._frozen]):
            tensor.is_frozen = all(map(is_static, (*tensor.shape, *tensor.strides)))
        return inputs

    def _compile(self, values: Sequence[int]) -> Run:
        self._count += 1
        if self._count > MOST_VARIANTS:  # the call is valid, so not even `strict` refuses it
            cause = f"a graph's sizes call for more than {MOST_VARIANTS} variants"
            warn_of_graph(self._module, cause, is_failure=False)
            return through_aten(self._module)
        with compile_lock:
            return self._compiler(functools.partial(self._inputs, values), self._next)
