"""Passes arguments to an FX graph, and explains the error when the graph cannot take them."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from dynabackend.graph.graph import reachable
from dynabackend.torch_api.core import TreeSpec, tree_flatten, tree_leaves, tree_unflatten
from dynabackend.torch_api.ops import codegen_of, tree_flatten_spec

_LEAF_TYPES = frozenset({torch.Tensor, torch.nn.Parameter, type(None), int, float, bool})
_MOST_NAMED_ARGUMENTS = 6


class Convention:
    """Maps a call to its *values*: one for each parameter of `forward`, defaults included."""

    def __init__(self, module: fx.GraphModule) -> None:
        module.code  # noqa: B018 - a lazy module writes its `forward` only now
        self._signature = inspect.signature(module.forward)
        parameters = self._signature.parameters.values()
        is_plain = all(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
        self._positional_count = len(parameters) if is_plain else None
        self._placeholders = module.graph.find_nodes(op="placeholder")
        # A graph that was traced with containers flattens them itself.
        pytree_info = getattr(codegen_of(module.graph), "pytree_info", None)
        self._structures: list[TreeSpec] | None = None
        self._keywords: list[str] = []
        if pytree_info:
            self._structures = pytree_info.in_spec.children()
            kinds = [structure.type for structure in self._structures]
            if pytree_info.in_spec.type is tuple and kinds == [tuple, dict]:
                positional, named = self._structures
                self._structures = positional.children() + named.children()
                self._keywords = named.context

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Return the structure of a call's values, if there are containers, and then its leaves."""
        if kwargs or len(args) != self._positional_count:
            args = self._bind(args, kwargs)
        if _LEAF_TYPES.issuperset(map(type, args)):
            return [None, *args]
        leaves, structure = tree_flatten(args)
        return [structure, *leaves]

    def unflatten(self, flat: Sequence[Any]) -> Sequence[Any]:
        """Return the values from a list that starts with what `flatten` gave."""
        structure, *leaves = flat
        if structure is None:
            return leaves[: len(self._signature.parameters)]
        return tree_unflatten(leaves[: structure.num_leaves], structure)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            expected = ", ".join(self._signature.parameters)
            raise TypeError(f"{error}: the graph takes ({expected})") from None
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    def leaf_names(self, flat: Sequence[Any]) -> list[str]:
        pairs = zip(self._signature.parameters, self.unflatten(flat), strict=True)
        return [name for name, value in pairs for _ in tree_leaves(value)]

    def call(self, module: torch.nn.Module, values: Sequence[Any]) -> Any:
        if self._positional_count is None:
            named: Any = dict(zip(self._signature.parameters, values, strict=True))
            bound = inspect.BoundArguments(self._signature, named)
            return module(*bound.args, **bound.kwargs)
        count = len(values) - len(self._keywords)
        return module(*values[:count], **dict(zip(self._keywords, values[count:], strict=True)))

    def interpret(self, replica: fx.GraphModule, values: Sequence[Any]) -> Any:
        """Run the graph node by node, so that errors and traced ops can name their node."""
        if "forward" in vars(replica):  # it has been replaced, and the graph is not what runs
            return self.call(replica, values)
        inputs = dict(zip(self._placeholders, self._flat_inputs(values), strict=True))

        def forward(*args: Any, **kwargs: Any) -> Any:
            result = _Interpreter(replica, inputs).run(
                initial_env=dict(inputs), enable_io_processing=False
            )
            return replica.graph.process_outputs(result)

        vars(replica)["forward"] = forward
        return self.call(replica, values)  # its hooks may check the arguments too

    def _flat_inputs(self, values: Sequence[Any]) -> Sequence[Any]:
        if self._structures is None:
            return values
        inputs = []
        names = self._signature.parameters
        for name, value, structure in zip(names, values, self._structures, strict=True):
            try:
                found = tree_flatten_spec(value, structure)
            except (LookupError, TypeError, RuntimeError, AttributeError):
                found = None
            if found is None or len(tree_leaves(value)) != structure.num_leaves:
                expected = tree_unflatten(["..."] * structure.num_leaves, structure)
                raise TypeError(f"argument {name!r} must have the structure {expected}")
            inputs += found
        return inputs


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, inputs: dict[fx.Node, Any]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._inputs = inputs

    def run_node(self, node: fx.Node) -> Any:
        try:
            return super().run_node(node)
        except Exception as error:
            raise self._refusal(node, error) from error

    def _refusal(self, node: fx.Node, error: Exception) -> Exception:
        upstream = reachable(node.all_input_nodes, lambda source: source.all_input_nodes)
        arguments = [source for source in upstream if source in self._inputs]
        lines = [f"the graph cannot take this call. At its node {node.name!r}: {error}"]
        for argument in arguments[:_MOST_NAMED_ARGUMENTS]:
            value = self._inputs[argument]
            line = f"argument {argument.target!r} is {_describe(value)}"
            if isinstance(traced := argument.meta.get("val"), torch.Tensor):
                line += f"; the graph was traced with {_describe(traced)}"
            elif value is None and isinstance(error, TypeError | AttributeError):
                line += "; the graph may need a tensor there"
            lines.append(line)
        kinds = (IndexError, ValueError, TypeError)
        other = TypeError if isinstance(error, AttributeError) else RuntimeError
        return next((kind for kind in kinds if isinstance(error, kind)), other)("\n  ".join(lines))


def _describe(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    shape = "ragged" if value.is_nested else str(list(value.shape))
    return f"a {value.dtype} tensor of shape {shape} on {value.device}"
