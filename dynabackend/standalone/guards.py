"""Writes the test of whether a variant can take a call, as one Python function of its leaves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from dynabackend.runtime.source import Source
from dynabackend.standalone.examples import Examples
from dynabackend.torch_api.core import is_zero_tensor
from dynabackend.torch_api.symbols import expr_of

Guard = Callable[[list[Any]], bool]


def write_guard(leaves: Sequence[Any], examples: Examples) -> Guard:
    """Return a test of whether a call fits the variant that was traced on `examples`.

    `leaves` holds the real values that the examples stand for.
    """
    source = Source({})
    symbols: set[sympy.Symbol] = set()
    relations: list[str] = []

    def require(condition: str) -> None:
        source.add(f"if not ({condition}): return False")

    def match(code: str, value: int | torch.SymInt, is_size: bool = True) -> None:
        # The expression as it was made: what tracing learnt of it later is among the guards.
        size = value if isinstance(value, int) else expr_of(value, simplified=False)
        if isinstance(size, sympy.Symbol) and size not in symbols:
            symbols.add(size)
            source.add(f"{size} = {code}")
            relations.extend([f"{size} >= 2"] * is_size)
        else:
            relations.append(f"{code} == {source.formula(size)}")

    names = [f"a{position}" for position in range(len(leaves))]
    require(f"len(args) == {len(leaves)}")
    source.add(f"{', '.join(names)}, = args")
    # Types come first, since patterns of None are what most often tell variants apart.
    tensor_types = source.bind((torch.Tensor, torch.nn.Parameter), "tensor_types")
    for name, leaf in zip(names, leaves, strict=True):
        is_tensor = isinstance(leaf, torch.Tensor)
        kind = f"in {tensor_types}" if is_tensor else f"is {source.bind(type(leaf), 'kind')}"
        require(f"type({name}) {kind}")

    for position, (name, leaf) in enumerate(zip(names, leaves, strict=True)):
        if isinstance(leaf, torch.Tensor):
            require(_is_like(source, name, leaf))
            shape, strides, offset = examples.layouts[position]
            if all(isinstance(value, int) for value in (*shape, *strides)):
                require(f"{name}.shape == {shape} and {name}.stride() == {strides}")
            else:
                source.add(f"{name}_layout = (*{name}.shape, *{name}.stride())")
                require(f"len({name}_layout) == {2 * len(shape)}")
                for slot, value in enumerate((*shape, *strides)):
                    match(f"{name}_layout[{slot}]", value)
            if examples.has_offsets:
                match(f"{name}.storage_offset()", offset)
        elif position in examples.passed:
            match(name, examples.values[position], is_size=False)
        elif isinstance(leaf, complex) or (isinstance(leaf, float) and not abs(leaf) > 0):
            require(f"repr({name}) == {repr(leaf)!r}")  # NaN is unequal to itself, and -0.0 == 0.0
        elif leaf is not None:
            require(f"{name} is {source.bind(leaf)} or {name} == {source.bind(leaf)}")

    for guard in examples.shape_env.guards:
        if not guard.expr.free_symbols <= symbols:
            raise NotImplementedError(f"the call does not determine whether {guard.expr}")
        relations.append(f"({source.formula(guard.expr)})")
    source.add(f"return {' and '.join(relations) or True}")
    return source.build()


def _is_like(source: Source, name: str, tensor: torch.Tensor) -> str:
    flags = ["is_nested", "is_neg()", *["is_conj()"] * tensor.is_complex()]
    place = "is_cpu" if tensor.is_cpu else f"device == {source.bind(tensor.device, 'device')}"
    checks = [f"dtype is {source.bind(tensor.dtype, 'dtype')}", place, "layout is torch.strided"]
    checks = [*(f"{name}.{c}" for c in checks), *(f"not {name}.{f}" for f in flags)]
    return " and ".join([*checks, f"not {source.bind(is_zero_tensor)}({name})"])
