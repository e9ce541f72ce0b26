"""Recomputes a fused region through ATen, and measures how far rounding can move its results."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch

from dynabackend.graph.graph import Graph, Node, Route, map_leaves, may_alias
from dynabackend.graph.values import Produced, Tensor, View
from dynabackend.shapes.env import Scalar
from dynabackend.targets import memory
from dynabackend.torch_api.core import TorchDispatchMode, tree_leaves

PRELUDE = "from math import inf, nan\n\nimport torch\nfrom torch import device\n"

# A kernel's op may be a few units in the last place from ATen's. Half types compute in float32.
_JITTER_ULPS = {torch.float16: 1, torch.bfloat16: 1, torch.float32: 4, torch.float64: 4}

# A replay changes no input, and takes operands in whatever layout planning has given them.
_STAND_INS = {
    "aten.copy_.default": "aten.copy.default",
    "aten.view.default": "aten.reshape.default",
    "aten._unsafe_view.default": "aten.reshape.default",
}

# For each result of a lowered op: its node, and the subscripts that pick it from the op's results.
Producers = Mapping[Tensor, tuple[Node, str]]


def producers_and_results(graph: Graph) -> tuple[Producers, dict[Tensor, Tensor]]:
    """The second maps a tensor in memory to the op's result that it is, or that is a view of it."""
    producers: dict[Tensor, tuple[Node, str]] = {}
    results: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        for tensor, subscripts in _subscripted(node.result) if node.route is Route.LOWERED else ():
            if tensor.serial > node.serial and not isinstance(tensor, Produced):
                producers.setdefault(tensor, (node, subscripts))
            if tensor.base.origin is node:
                results.setdefault(tensor.base, tensor)
    return producers, results


def _subscripted(value: Any, subscripts: str = "") -> Iterator[tuple[Tensor, str]]:
    if isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from _subscripted(item, f"{subscripts}[{position}]")
    elif isinstance(value, Tensor):
        yield value, subscripts


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


class Replay:
    """Writes a function that recomputes tensors through ATen from the tensors in `stored`.

    `variables` holds the current sizes and scalars by name.
    """

    def __init__(
        self,
        producers: Producers,
        stored: Mapping[Tensor, torch.Tensor],
        variables: Mapping[str, Any],
    ) -> None:
        self._producers = producers
        self._stored = stored
        self._variables = variables
        self._names: dict[Tensor | Node, str] = {}
        self._lines: list[str] = []
        self._results: list[str] = []
        self.inputs: list[torch.Tensor] = []

    def add_result(self, tensor: Tensor) -> None:
        self._results.append(self._code(tensor))

    @property
    def nodes(self) -> list[Node]:
        return [each for each in self._names if isinstance(each, Node)]

    @property
    def source(self) -> str:
        parameters = ", ".join(f"in{n}" for n in range(len(self.inputs)))
        body = [*self._lines, f"return [{', '.join(self._results)}]"]
        return f"def region({parameters}):\n" + "".join(f"    {line}\n" for line in body)

    def function(self) -> Callable[..., list[torch.Tensor]]:
        namespace: dict[str, Any] = {}
        exec(PRELUDE + self.source, namespace)
        return namespace["region"]

    def window(self, tensor: Tensor, base: torch.Tensor) -> torch.Tensor:
        """Return the view of the real tensor `base` that holds the elements of `tensor`."""
        if not isinstance(tensor, View):
            return base
        return memory.view(base, *self._known((tensor.shape, tensor.strides, tensor.offset)))

    def _code(self, tensor: Tensor) -> str:
        if tensor not in self._names:
            node, subscripts = self._producers.get(tensor, (None, ""))
            if node and not (tensor.base in self._stored and node is tensor.base.origin):
                return self._call(node) + subscripts
            self._names[tensor] = f"in{len(self.inputs)}"
            self.inputs.append(self._input(tensor))
        return self._names[tensor]

    def _input(self, tensor: Tensor) -> torch.Tensor:
        if tensor.base not in self._stored:  # the kernel does not read it as it is
            layout = self._known((tensor.shape, tensor.strides))
            blank = torch.empty_strided(*layout, dtype=tensor.dtype, device=tensor.device)
            memory.span(blank).zero_()
            return blank
        return self.window(tensor, self._stored[tensor.base].detach())

    def _call(self, node: Node) -> str:
        if node not in self._names:
            args, kwargs = self._known((node.args, node.kwargs))
            arguments = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
            op = _STAND_INS.get(node.op_name, node.op)
            name = self._names[node] = f"t{len(self._lines)}"
            self._lines.append(f"{name} = torch.ops.{op}({', '.join(arguments)})")
        return self._names[node]

    def _known(self, values: Any) -> Any:
        def known(value: Any) -> Any:
            if isinstance(value, Tensor):
                return _Code(self._code(value))
            if isinstance(value, sympy.Expr):
                return int(value.subs({s: self._variables[s.name] for s in value.free_symbols}))
            return self._variables[value.name] if isinstance(value, Scalar) else value

        return map_leaves(known, values)


def run_jittered(
    function: Callable[..., list[torch.Tensor]], inputs: Sequence[torch.Tensor], seed: int
) -> list[torch.Tensor]:
    """Run `function` with every input and every op's result perturbed by a rounding error."""
    jitter = _Jitter(seed)
    copies = [jitter.move(memory.private_copy(tensor)) for tensor in inputs]
    with jitter:
        return function(*copies)


class _Jitter(TorchDispatchMode):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not may_alias(op):
                if "empty" in op.__name__:  # any contents are right
                    memory.span(tensor).fill_(
                        math.inf if tensor.is_floating_point() else self._bit()
                    )
                self.move(tensor)
        return result

    def move(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype in _JITTER_ULPS:
            elements = memory.span(tensor)
            signs = torch.randint(2, elements.shape, generator=self._generator).to(elements) * 2 - 1
            elements.mul_(1 + signs * (_JITTER_ULPS[tensor.dtype] * torch.finfo(tensor.dtype).eps))
        return tensor

    def _bit(self) -> int:
        return int(torch.randint(2, (), generator=self._generator))
