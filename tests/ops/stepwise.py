"""Runs a lowering with no fusion: each tensor that it defines is stored by the interpreter.

That takes about a millisecond, so tests can afford every dtype, layout and special value.
Sizes may be symbolic, and one lowering can be run on any arguments that meet its guards.
"""

import math
import warnings

import pytest
import sympy
import torch
from torch.utils._pytree import tree_leaves, tree_map

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Computed, Read, Stored, Write
from dynabackend.ops.build import define, indices_of
from dynabackend.ops.registry import LOWERINGS, Context
from dynabackend.options import Options
from dynabackend.shapes.env import SizeEnv
from dynabackend.shapes.types import KERNEL_DTYPES, TensorType
from dynabackend_codegen.cpu.host import native_host
from dynabackend_codegen.cpu.machine import machine_of
from dynabackend_codegen.ir.expr import Buffer, load
from dynabackend_codegen.ir.index import dot
from dynabackend_codegen.ir.interpreter import interpret
from dynabackend_codegen.ir.kernel import Kernel, Nest, Store
from dynabackend_codegen.ir.sizes import estimate, normal
from dynabackend_codegen.ir.traversal import Rewriter
from tests.support import assert_same

DTYPES = list(KERNEL_DTYPES)
FLOATS = [dtype for dtype in DTYPES if dtype.is_floating_point]


def memory_of(x):
    span = 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    flat = x.as_strided([span if x.numel() else 0], [1])
    return (flat.view(torch.uint16) if x.dtype == torch.bfloat16 else flat).numpy()


def tensors_of(args):
    return [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]


class Stepwise:
    """`op` lowered for these arguments. Raises `Unsupported` if it declines."""

    def __init__(self, op, args, kwargs, symbolic=False):
        self.env, self.inputs, self.symbolic = SizeEnv(), [], symbolic
        args, kwargs = tree_map(self._stored, (args, kwargs))
        context = (
            [Context(self.env, Options(), lambda _: machine_of(native_host()))]
            if LOWERINGS[op].takes_context
            else []
        )
        self.result = LOWERINGS[op].function(*context, *args, **kwargs)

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
        kind = TensorType(tuple(shape), tuple(strides), x.dtype, x.device)
        self.inputs.append(Stored(self.env, kind))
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

        def sized(tensor):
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
                target = memory[tensor] = torch.empty_strided(*sized(tensor), dtype=tensor.dtype)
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
            window = base.as_strided(*sized(tensor), offset)
            mapped = define(self.env, tensor.device, tensor.shape, tensor.at)
            torch.testing.assert_close(stored(mapped), window, rtol=0, atol=0, equal_nan=True)
            return window

        return tree_map(result, self.result)


def lowered(op, *args, **kwargs):
    """The result of `op` by our lowering. Raises `Unsupported` if that declines."""
    return Stepwise(op, args, kwargs)(args, kwargs)


def assert_like_eager(op, *args, within=None, **kwargs):
    """Returns eager's result. Where eager raises, we must decline or raise the same type."""
    try:
        with warnings.catch_warnings(action="ignore"):
            expected = op(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        with pytest.raises((Unsupported, type(error))):
            lowered(op, *args, **kwargs)
        return None
    assert_same(lowered(op, *args, **kwargs), expected, **(within or {}))
    return expected


def agrees(op, *args, exact=False, **kwargs):
    """Asserts that `op` gives eager's result, or is refused as eager refuses it.

    Returns whether there was a result. `exact` asks for equal bits, apart from those of NaNs.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            expected = op(*args, **kwargs)
    except (RuntimeError, ValueError, IndexError, OverflowError) as error:
        try:
            lowered(op, *args, **kwargs)
        except Unsupported:
            return False
        except type(error) as ours:
            assert str(ours) == str(error)
            return False
        raise AssertionError(f"{describe(op, args, kwargs)} should be refused") from error
    actual = lowered(op, *args, **kwargs)
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        _assert_matches(ours, theirs, exact, lambda text: f"{describe(op, args, kwargs)}: {text}")
    return True


def _assert_matches(actual, expected, exact, message):
    assert layout(actual) == layout(expected), message(f"{layout(actual)} != {layout(expected)}")
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    torch.testing.assert_close(actual, expected, equal_nan=True, msg=message, **tolerance)
    if exact:
        signs = [x.signbit() & ~x.isnan() for x in (actual, expected)]
        assert torch.equal(*signs), message("the signs of zeros differ")


def layout(x):
    strides = [step for step, n in zip(x.stride(), x.shape, strict=True) if n > 1 and x.numel()]
    return x.dtype, tuple(x.shape), strides


def describe(op, args, kwargs):
    show = lambda x: layout(x) if isinstance(x, torch.Tensor) else x
    return f"{op}{tree_map(show, args)} {kwargs or ''}"


def edge_values(dtype):
    """32 values, so that eager takes its vector path for all of them."""
    if dtype == torch.bool:
        return torch.tensor([False, True] * 16)
    if dtype.is_floating_point:
        sizes = [0, 1e-3, 0.1, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 7, 19.5, 41, 200, math.inf]
        values = [sign * float(size) for size in sizes for sign in (1, -1)]
        return torch.tensor([*values, 0.9, math.nan], dtype=dtype)
    info = torch.iinfo(dtype)
    small = [*range(-9, 10), 15, 16, 31, 32, 63, 64, 100, -100, 127]
    return torch.tensor([*small, info.min, info.min + 1, info.max - 1, info.max]).to(dtype)


def edge_pairs(first, second=None):
    """Two contiguous tensors that hold every pair of edge values."""
    a, b = edge_values(first), edge_values(second or first)
    return a.repeat_interleave(len(b)), b.repeat(len(a))
