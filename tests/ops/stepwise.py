"""Runs a lowering with no fusion: each tensor that it defines is stored by the interpreter.

Sizes may be symbolic, and one lowering can be run on any arguments that meet its guards.
"""

import warnings

import pytest
import sympy
import torch
from torch.utils._pytree import tree_leaves, tree_map

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Computed, Read, Stored, Write
from dynabackend.ops.build import define, indices_of
from dynabackend.ops.registry import LOWERINGS
from dynabackend.shapes.env import SizeEnv
from dynabackend.shapes.types import TensorType
from dynabackend_codegen.index import dot
from dynabackend_codegen.interpreter import interpret
from dynabackend_codegen.ir import Buffer, load
from dynabackend_codegen.kernel import Kernel, Nest, Store
from dynabackend_codegen.sizes import estimate, normal
from dynabackend_codegen.traversal import Rewriter
from tests.ops.lowered import memory_of
from tests.support import assert_same


def tensors_of(args):
    return [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]


class Stepwise:
    """`op` lowered for these arguments. Raises `Unsupported` if it declines."""

    def __init__(self, op, args, kwargs, symbolic=False):
        self.env, self.inputs, self.symbolic = SizeEnv(), [], symbolic
        args, kwargs = tree_map(self._stored, (args, kwargs))
        self.result = LOWERINGS[op].function(*args, **kwargs)

    def _size(self, value):
        return self.env.input_symbol(value, True) if self.symbolic and value > 1 else value

    def _stored(self, x):
        if not isinstance(x, torch.Tensor):
            return x
        # As in Dynamo, a stride that is another dim's span is written as that product.
        shape, strides, spans = [self._size(n) for n in x.shape], [0] * x.ndim, {}
        for dim in sorted(reversed(range(x.ndim)), key=x.stride):
            step = x.stride(dim)
            strides[dim] = spans[step] if step in spans else self._size(step)
            spans[step * x.shape[dim]] = normal(strides[dim] * shape[dim])
        layout = TensorType(tuple(shape), tuple(strides), x.dtype, x.device)
        self.inputs.append(Stored(self.env, layout))
        return self.inputs[-1]

    def bind(self, args):
        """The values of the symbols for these arguments; None if the lowering is not for them."""
        pairs = [
            pair
            for ours, x in zip(self.inputs, tensors_of(args), strict=True)
            for pair in zip((*ours.shape, *ours.strides), (*x.shape, *x.stride()), strict=True)
        ]
        sizes = {size: value for size, value in pairs if size in self.env.hints}
        fits = all(estimate(size, sizes) == value for size, value in pairs) and all(
            sympy.sympify(guard).subs(sizes) for guard in self.env.guards
        )
        return sizes if fits else None

    def __call__(self, *args):
        sizes = self.bind(args)
        assert sizes is not None, "the guards reject these arguments"
        memory = dict(zip(self.inputs, tensors_of(args), strict=True))

        def layout(tensor):
            return [[estimate(n, sizes) for n in part] for part in (tensor.shape, tensor.strides)]

        def run(tensor, write, target):
            arrays = {Buffer("out", tensor.element): memory_of(target)}

            def loaded(node):
                if not isinstance(node, Read):
                    return node
                buffer = Buffer(f"t{node.tensor.serial}", node.dtype)
                arrays[buffer] = memory_of(stored(node.tensor))
                return load(buffer, dot(node.at, node.tensor.strides), node.mask)

            index = dot(write.at, tensor.strides)
            store = Store(next(iter(arrays)), index, write.value, write.over, write.mode)
            nest = Nest((store.rewritten(Rewriter(after=loaded)),), ())
            kernel = Kernel((nest,), tuple(arrays), tuple(sizes))
            if status := interpret(kernel, list(arrays.values()), list(sizes.values()), []):
                raise kernel.faults[status - 1].error(kernel.faults[status - 1].message)

        def stored(tensor):
            if tensor not in memory:
                target = memory[tensor] = torch.empty_strided(*layout(tensor), dtype=tensor.dtype)
                if isinstance(tensor, Computed):
                    run(tensor, Write(tensor.over, indices_of(tensor.over), tensor.body), target)
                else:
                    for write in tensor.writes:
                        run(tensor, write, target)
            return memory[tensor]

        def result(tensor):
            if tensor is None or tensor.base is tensor:
                return None if tensor is None else stored(tensor)
            # A view is both a window on memory and an index map, and the two must agree.
            base = stored(tensor.base)
            offset = base.storage_offset() + estimate(tensor.offset, sizes)
            window = base.as_strided(*layout(tensor), offset)
            mapped = define(self.env, tensor.device, tensor.shape, tensor.at)
            torch.testing.assert_close(stored(mapped), window, rtol=0, atol=0, equal_nan=True)
            return window

        return tree_map(result, self.result)


def assert_like_eager(op, *args, within=None, **kwargs):
    """Returns eager's result. Where eager raises, we must decline or raise the same type."""
    try:
        with warnings.catch_warnings(action="ignore"):
            expected = op(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        with pytest.raises((Unsupported, type(error))):
            Stepwise(op, args, kwargs)(args, kwargs)
        return None
    assert_same(Stepwise(op, args, kwargs)(args, kwargs), expected, **(within or {}))
    return expected
