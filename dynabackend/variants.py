"""A compiled graph: a few variants, each behind guards of our own on its symbolic sizes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from dynabackend.frontend.signature import Inputs, Signature
from dynabackend.graph.graph import tensors_in
from dynabackend.options import Options
from dynabackend.pipeline import Compilation, compile_module, warn_of_fallback
from dynabackend.runtime.determinism import unless_deterministic
from dynabackend.runtime.frozen import with_frozen_values
from dynabackend.runtime.program import Program, Run
from dynabackend.runtime.verify import Verifier
from dynabackend_codegen.locks import fork_safe_lock
from dynabackend_codegen.sizes import is_static

# The first variants fix short extents and plan for small sizes; later ones take any.
SPECIALISED_VARIANTS = 4
# After this many, an op that needs a size as a constant is left to ATen and pins nothing.
PINNING_VARIANTS = 12
MOST_VARIANTS = 32

Observer = Callable[[Compilation], None]

_compiling = fork_safe_lock()


def compile_aten_graph(
    module: fx.GraphModule,
    examples: Sequence[Any],
    options: Options,
    role: str = "inference",
    observer: Observer | None = None,
    parameters: Collection[int] = (),
) -> Run:
    """A boxed function for a functional ATen graph whose inputs have the types of `examples`.

    `parameters` holds the positions of the inputs that the `freeze` option applies to.
    """
    frozen = parameters if options.freeze else ()
    variants = _Variants(module, Signature(examples), options, role, observer, frozen)
    run = variants.next_variant(variants.signature.traced_values)
    run._boxed_call = True  # type: ignore[attr-defined]
    return run


class _Variants:
    def __init__(
        self,
        module: fx.GraphModule,
        signature: Signature,
        options: Options,
        role: str,
        observer: Observer | None,
        frozen: Collection[int],
    ) -> None:
        self.frozen = frozen
        self.module = module
        self.signature = signature
        self.options = options
        self.role = role
        self.observer = observer
        self.count = 0

    def next_variant(self, values: Sequence[int] | None = None) -> Run:
        """For calls in which the unknowns have `values`; by default, those of its first call."""
        if values is not None:
            return self._compile(values)
        compiled: list[Run] = []

        def run(args: list[Any]) -> Any:
            if not compiled:
                stance = torch._dynamo.eval_frame._stance.stance if self.count else "default"
                if stance == "eager_on_recompile":
                    return self._through_aten()(args)
                if stance == "fail_on_recompile":
                    raise RuntimeError(
                        "Detected recompile when torch.compile stance is 'fail_on_recompile': "
                        f"dynabackend has no {self.role} kernels for sizes like "
                        f"{self.signature.values_in(args)}. Warm up with such sizes first."
                    )
                with _compiling:
                    compiled[:] = compiled or [self._compile(self.signature.values_in(args))]
            return compiled[0](args)

        return run

    def _inputs(self, values: Sequence[int]) -> Inputs:
        inputs = self.signature.instantiate(values, self.count <= SPECIALISED_VARIANTS)
        inputs.env.pins_sizes = self.count <= PINNING_VARIANTS
        for tensor in tensors_in([inputs.values[position] for position in self.frozen]):
            tensor.is_frozen = all(map(is_static, (*tensor.shape, *tensor.strides)))
        return inputs

    def _compile(self, values: Sequence[int]) -> Run:
        self.count += 1
        if self.count > MOST_VARIANTS:  # the call is valid, so not even `strict` refuses it
            cause = f"a graph's sizes call for more than {MOST_VARIANTS} variants"
            warn_of_fallback(cause, _traced_results(self.module), is_failure=False)
            return self._through_aten()
        try:
            with _compiling:
                make_inputs = functools.partial(self._inputs, values)
                compilation = compile_module(self.module, self.role, make_inputs, self.options)
            if self.observer:
                self.observer(compilation)
            if self.options.dry_run:
                return self._through_aten()
            sources = compilation.inputs.sources
            verifier = (
                Verifier(compilation.plan, self.role, self.options) if self.options.verify else None
            )
            program = Program(
                compilation.plan, compilation.kernels, sources, self.role == "backward", verifier
            )
            run = (program if verifier else with_frozen_values(program)).function(
                otherwise=self.next_variant()
            )
            return unless_deterministic(run, compilation.plan, self.options, self.next_variant())
        except Exception as error:
            if self.options.strict:
                raise
            cause = f"compiling a graph failed with {type(error).__name__}: {error}"
            warn_of_fallback(cause, _traced_results(self.module))
            return self._through_aten()

    def _through_aten(self) -> Run:
        module = self.module

        def run(args: list[Any]) -> Any:
            return fx.Interpreter(module).boxed_run(args)

        return run


def _traced_results(module: fx.GraphModule) -> Iterator[tuple[int, str]]:
    """Their bytes and types, as far as tracing recorded them: our own types are not to be had."""
    for node in module.graph.nodes:
        value = node.meta.get("val")
        if node.op == "call_function" and isinstance(value, torch.Tensor) and value._base is None:
            shape = [size if isinstance(size, int) else size.node.hint or 1 for size in value.shape]
            yield math.prod(shape) * value.element_size(), f"{value.dtype} {shape}"
