"""Specialises a function without Dynamo: the fakes that it is traced on, and a guard on its calls.

A call is a list of *leaves*, each a plain tensor or a constant.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from dynabackend.graph.traced import empty_at
from dynabackend.importing.signature import is_plain
from dynabackend.runtime.source import Source
from dynabackend.targets.memory import PLAIN_TYPES
from dynabackend.torch_api.core import FakeTensorMode, TreeSpec, is_zero_tensor
from dynabackend.torch_api.dynamo import new_symbol
from dynabackend.torch_api.symbols import expr_of

_IMMUTABLE = (
    *(type(None), type(...), int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)

Place = tuple[int, int]  # the position of a leaf, and a dim of it. An int has one dim.


def is_constant(value: Any) -> bool:
    """Return whether a value is immutable and not symbolic, so that a variant can embed it."""
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return isinstance(value, _IMMUTABLE)


def is_supported(value: Any) -> bool:
    if type(value) in PLAIN_TYPES:
        return is_plain(value)
    return is_constant(value) or isinstance(value, TreeSpec)


def kind_of(leaf: Any) -> Any:
    """Return the properties of a leaf that even a variant with symbolic sizes fixes."""
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, leaf.device, leaf.ndim
    return int if type(leaf) is int else (type(leaf), leaf)


def sizes_of(leaves: Sequence[Any]) -> dict[Place, int]:
    shapes = (x.shape if isinstance(x, torch.Tensor) else [x] * (type(x) is int) for x in leaves)
    return {(n, dim): size for n, shape in enumerate(shapes) for dim, size in enumerate(shape)}


class Variant(NamedTuple):
    accepts: Callable[[list[Any]], bool]
    run: Any  # it takes the leaves
    kinds: list[Any]
    sizes: dict[Place, int]


def varied(leaves: Sequence[Any], variants: Sequence[Variant]) -> set[Place]:
    """Return the sizes of a call that some variant of the same kinds had otherwise."""
    kinds, sizes = [*map(kind_of, leaves)], sizes_of(leaves)
    return {
        x for each in variants if each.kinds == kinds for x in sizes if each.sizes[x] != sizes[x]
    }


class Examples:
    """Holds a fake for each leaf, in which the sizes at the places `symbolic` are symbols.

    Where the mode takes equal sizes to stay equal, it takes ints for sizes too. Without `offsets`,
    the traced function cannot tell where its tensors start.
    """

    def __init__(
        self,
        leaves: Sequence[Any],
        symbolic: Collection[Place],
        mode: FakeTensorMode,
        offsets: bool = False,
    ) -> None:
        self.mode, self._symbolic, self._has_offsets = mode, symbolic, offsets
        self._env: Any = mode.shape_env
        self._kinds, self._sizes = [*map(kind_of, leaves)], sizes_of(leaves)
        # Tracing may change a tensor's layout in place, so each is noted as it is made.
        self._layouts: dict[int, Any] = {}
        self._values = [self._fake(n, leaf) for n, leaf in enumerate(leaves)]
        # The positions of the compiled function's inputs. The other leaves are built into it.
        kinds = torch.Tensor | torch.SymInt
        self.passed = [n for n, value in enumerate(self._values) if isinstance(value, kinds)]
        self.inputs = [self._values[n] for n in self.passed]

    def leaves_with(self, inputs: Sequence[Any]) -> list[Any]:
        given = dict(zip(self.passed, inputs, strict=True))
        return [given.get(n, value) for n, value in enumerate(self._values)]

    def _fake(self, position: int, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            is_symbolic = (position, 0) in self._symbolic
            return self._symbol(leaf, is_size=self._env.duck_shape) if is_symbolic else leaf
        shape = [
            self._symbol(size) if (position, dim) in self._symbolic else size
            for dim, size in enumerate(leaf.shape)
        ]
        is_static = all(type(size) is int for size in shape)
        strides = leaf.stride() if is_static else self._strides(leaf, shape)
        offset = leaf.storage_offset() if self._has_offsets else 0
        self._layouts[position] = tuple(shape), tuple(strides), offset
        with self.mode:
            fake = empty_at(shape, strides, offset, leaf)
        return fake.requires_grad_(leaf.requires_grad and torch.is_grad_enabled())

    def _strides(self, tensor: torch.Tensor, shape: Sequence[Any]) -> list[Any]:
        """Return symbolic strides. Those of a dense tensor are products of its sizes."""
        strides: list[Any] = list(tensor.stride())
        spans: dict[int, Any] = {}
        for dim in sorted(range(tensor.ndim), key=lambda d: (strides[d], tensor.shape[d] > 1, -d)):
            step = tensor.stride(dim)
            strides[dim] = spans[step] if step in spans else self._symbol(step)
            if step and tensor.size(dim) > 1:
                spans[step * tensor.size(dim)] = strides[dim] * shape[dim]
        return strides

    def _symbol(self, value: int, is_size: bool = True) -> Any:
        if is_size and value < 2:
            return value
        return self._env.create_symintnode(new_symbol(self._env, value, is_size), hint=value)

    def variant(self, run: Any) -> Variant:
        """Return `run` behind a test of all that tracing has assumed so far."""
        return Variant(self._write_guard(), run, self._kinds, self._sizes)

    def _write_guard(self) -> Callable[[list[Any]], bool]:
        source, symbols, relations = Source({}), set[sympy.Symbol](), list[str]()

        def require(condition: str) -> None:
            source.add(f"if not ({condition}): return False")

        def match(code: str, value: int | torch.SymInt) -> None:
            # The expression as it was made: what tracing learnt of it later is among the guards.
            size = value if isinstance(value, int) else expr_of(value, simplified=False)
            if isinstance(size, sympy.Symbol) and size not in symbols:
                symbols.add(size)
                source.add(f"{size} = {code}")
                relations.extend([f"{size} >= 2"] if size.is_positive else [])
            else:
                relations.append(f"{code} == {source.formula(size)}")

        names = [f"a{position}" for position in range(len(self._values))]
        require(f"len(args) == {len(names)}")
        source.add(f"{', '.join(names)}, = args")
        # Types come first, since patterns of None are what most often tell variants apart.
        for name, value in zip(names, self._values, strict=True):
            if isinstance(value, torch.Tensor):
                require(f"type({name}) in {source.bind(PLAIN_TYPES, 'tensor_types')}")
            else:
                kind = int if isinstance(value, torch.SymInt) else type(value)
                require(f"type({name}) is {source.bind(kind, 'kind')}")

        for position, (name, value) in enumerate(zip(names, self._values, strict=True)):
            if isinstance(value, torch.Tensor):
                require(_is_like(source, name, value))
                shape, strides, offset = self._layouts[position]
                if all(isinstance(size, int) for size in shape):
                    require(f"{name}.shape == {shape} and {name}.stride() == {strides}")
                else:
                    source.add(f"{name}_layout = (*{name}.shape, *{name}.stride())")
                    require(f"len({name}_layout) == {2 * len(shape)}")
                    for slot, size in enumerate((*shape, *strides)):
                        match(f"{name}_layout[{slot}]", size)
                if self._has_offsets:
                    match(f"{name}.storage_offset()", offset)
            elif isinstance(value, torch.SymInt):
                match(name, value)
            elif isinstance(value, complex) or (isinstance(value, float) and not abs(value) > 0):
                require(f"repr({name}) == {repr(value)!r}")  # since NaN != NaN and -0.0 == 0.0
            elif value is not None:
                require(f"{name} is {source.bind(value)} or {name} == {source.bind(value)}")

        for guard in self._env.guards:
            if not guard.expr.free_symbols <= symbols:
                raise NotImplementedError(f"the call does not determine whether {guard.expr}")
            relations.append(f"({source.formula(guard.expr)})")
        source.add(f"return {' and '.join(relations) or True}")
        return source.build()


def _is_like(source: Source, name: str, tensor: torch.Tensor) -> str:
    flags, device = ["is_nested", "is_neg()", *["is_conj()"] * tensor.is_complex()], tensor.device
    place = "is_cpu" if device.type == "cpu" else f"device == {source.bind(device, 'device')}"
    checks = [f"dtype is {source.bind(tensor.dtype, 'dtype')}", place, "layout is torch.strided"]
    checks = [*(f"{name}.{c}" for c in checks), *(f"not {name}.{f}" for f in flags)]
    return " and ".join([*checks, f"not {source.bind(is_zero_tensor)}({name})"])
