"""Runs one op's lowering in the reference interpreter, with nothing else of the compiler.

That takes about a millisecond, so tests can afford every dtype, layout and special value.
"""

import math
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

from dynabackend.errors import Unsupported
from dynabackend.graph.values import Computed, Read, Stored
from dynabackend.ops.build import indices_of, variables
from dynabackend.ops.registry import LOWERINGS, Context
from dynabackend.options import Options
from dynabackend.shapes.env import SizeEnv
from dynabackend.shapes.types import KERNEL_DTYPES, TensorType
from dynabackend_codegen.index import dot
from dynabackend_codegen.interpreter import interpret
from dynabackend_codegen.ir import Buffer, load
from dynabackend_codegen.kernel import Kernel, Nest, Store
from dynabackend_codegen.traversal import Rewriter

DTYPES = list(KERNEL_DTYPES)
FLOATS = [dtype for dtype in DTYPES if dtype.is_floating_point]


def memory_of(x):
    span = 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    flat = x.as_strided([span if x.numel() else 0], [1])
    return (flat.view(torch.uint16) if x.dtype == torch.bfloat16 else flat).numpy()


def lowered(op, *args, **kwargs):
    """The result of `op` by our lowering. Raises `Unsupported` if that declines."""
    env, buffers, arrays = SizeEnv(), {}, {}

    def stored(x):
        if not isinstance(x, torch.Tensor):
            return x
        tensor = Stored(env, TensorType(tuple(x.shape), x.stride(), x.dtype, x.device))
        buffers[tensor] = Buffer(f"in{len(buffers)}", tensor.element)
        arrays[buffers[tensor]] = memory_of(x)
        return tensor

    def inline(node):
        if not isinstance(node, Read):
            return node
        if isinstance(node.tensor, Computed):
            located = dict(zip(node.tensor.over, node.at, strict=True))
            return Rewriter(located, after=inline).expr(node.tensor.body)
        return load(buffers[node.tensor], dot(node.at, node.tensor.strides), node.mask)

    def evaluate(tensor):
        result = torch.empty_strided(tensor.shape, tensor.strides, dtype=tensor.dtype)
        over = tuple(variables(tensor.shape))
        at, out = indices_of(over), Buffer("out", tensor.element)
        value = Rewriter(after=inline).expr(tensor.at(at))
        store = Store(out, dot(at, tensor.strides), value, over)
        kernel = Kernel((Nest((store,), ()),), (*arrays, out))
        if status := interpret(kernel, [*arrays.values(), memory_of(result)], [], []):
            fault = kernel.faults[status - 1]
            raise fault.error(fault.message)
        return result

    lowering = LOWERINGS[op]
    context = [Context(env, Options())] if lowering.takes_context else []
    args, kwargs = tree_map(stored, (args, kwargs))
    return tree_map(evaluate, lowering.function(*context, *args, **kwargs))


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
        assert_same(ours, theirs, exact, lambda text: f"{describe(op, args, kwargs)}: {text}")
    return True


def assert_same(actual, expected, exact, message):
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
