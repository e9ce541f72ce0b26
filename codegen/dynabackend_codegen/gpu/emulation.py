"""Corrections that make Triton's interpreter behave as a GPU does, so the same source runs on both.

As it comes, the interpreter has no libdevice or PTX, does not round to bfloat16, rounds `tl.fma`
twice, adds the terms of `tl.dot` in any order, skips assertions, and reads masked lanes as zero.
This is the one file that knows its internals.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from dynabackend_codegen.gpu.emit import helpers
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import BF16, F32, F64
from dynabackend_codegen.ir.interpreter import apply_primitive, from_storage, to_storage

_LIBDEVICE = {prim.name: prim for prim in prims.PRIMS.values() if prim.is_math}
_LIBDEVICE |= {"rint": prims.ROUND, "trunc": prims.TRUNC, "copysign": prims.COPYSIGN}
_Builder = interpreter.InterpreterBuilder
_cast, _load = _Builder.cast_impl, _Builder.create_masked_load
_splat = _Builder.create_splat
_patch_lang_tensor = interpreter._patch_lang_tensor
# Half of the interpreter's time would go to overflow checks whose results it never reads.
_OPTIONS = interpreter.InterpreterOptions(sanitize_overflow=False)
_patched_modules: set[str] = set()


def emulated(launch: Callable[..., None]) -> Callable[..., list[str]]:
    """Wrap `launch` so that it runs as on a GPU and returns its failed assertions' messages."""

    def run(*args: Any) -> list[str]:
        failures: list[str] = []
        with _corrections(failures), np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN")
            launch(*args)
        return failures

    return run


@contextmanager
def _corrections(failures: list[str]) -> Iterator[None]:
    def device_assert(condition: Any, message: str) -> None:
        if not condition.handle.data.all():
            failures.append(message)

    replacements: list[tuple[Any, str, Any]] = [
        (tl, "device_assert", device_assert),
        (interpreter.interpreter_builder, "options", _OPTIONS),
        (_Builder, "cast_impl", _cast_rounding),
        (_Builder, "create_dot", _dot_in_order),
        (_Builder, "create_fma", _fused_multiply_add),
        (_Builder, "create_maxnumf", lambda builder, a, b: builder.binary_op(a, b, np.fmax)),
        (tl, "inline_asm_elementwise", _instruction),
        (_Builder, "create_splat", _splat_keeping_bools),
        (_Builder, "create_masked_load", _load_with_garbage),
        (interpreter.ReduceOps, "generic_reduce", _reduce_by_halves),
        (interpreter.ScanOps, "generic_scan", _scan_by_doubling),
        (interpreter, "_patch_lang_tensor", _patch_tensor_methods),
        (interpreter.InterpretedFunction, "__call__", _call_device_function),
        *((libdevice, name, functools.partial(_math, prim)) for name, prim in _LIBDEVICE.items()),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield


def _patch_tensor_methods(tensor: Any, scope: Any) -> None:
    """Let tensors be loop bounds, which Triton 3.6 cannot do under numpy 2.4."""
    _patch_lang_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _call_device_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a device function without patching the language again, which is slow."""
    module = function.fn.__module__
    if module.startswith("triton.") and module not in _patched_modules:
        interpreter._patch_lang(function.fn)
        _patched_modules.add(module)
    return function.rewrite()(*args, **kwargs)


def _tensor(data: Any, dtype: Any) -> Any:
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _math(prim: prims.Prim, *args: Any) -> Any:
    tensors = [interpreter.interpreter_semantic.to_tensor(arg) for arg in args]
    widest = max(tensors, key=lambda tensor: len(tensor.shape))
    if any(tensor.dtype != widest.dtype for tensor in tensors):
        raise TypeError(f"libdevice.{prim.name} takes operands of one type")
    dtype = F32 if widest.dtype == tl.float32 else F64
    data = apply_primitive(prim, [tensor.handle.data for tensor in tensors], dtype)
    if widest.shape:
        return _tensor(data, widest.dtype)
    return tl.tensor(TensorHandle(data, widest.dtype), widest.dtype)


def _flushed(data: Any) -> Any:
    return np.where(abs(data) < 2.0**-126, data * 0, data)


_INSTRUCTIONS = {
    helpers.ROUND_TO_BFLOAT16: lambda x: from_storage(to_storage(x, BF16), BF16),
    helpers.FLUSHING_EXP2: lambda x: _flushed(apply_primitive(prims.EXP2, [x], F32)),
    helpers.ROUGH_TANH: lambda x: ((np.tanh(x).view(np.int32) + 0x800) & -0x1000).view(np.float32),
    helpers.FLUSHING_RSQRT: lambda x: 1 / np.sqrt(_flushed(x)),
}


def _instruction(ptx: str, constraints: str, args: Any, dtype: Any, **_: Any) -> Any:
    (operand,) = args
    if operand.dtype != tl.float32:
        raise TypeError(f"{ptx} takes a float32")
    return tl.tensor(
        TensorHandle(_INSTRUCTIONS[getattr(ptx, "value", ptx)](operand.handle.data), dtype),
        operand.type,
    )


def _cast_rounding(builder: Any, source: Any, target: Any) -> Any:
    if source.dtype.scalar == tl.bfloat16:
        source = TensorHandle(from_storage(source.data, BF16), tl.float32)
    if target.scalar == tl.bfloat16:
        return TensorHandle(to_storage(source.data, BF16), tl.bfloat16)
    return _cast(builder, source, target)


def _dot_in_order(builder: Any, left: Any, right: Any, total: Any, precision: Any, *_: Any) -> Any:
    """Multiply with bits that do not depend on the tile, and that tell the instructions apart.

    Plain float32 takes one term at a time. Tensor cores are taken to round after every few terms,
    and for tf32 they ignore the last 13 bits of each factor.
    """
    a, b = (_cast_rounding(builder, factor, tl.float32).data for factor in (left, right))
    step = 16 if left.dtype.scalar != tl.float32 else 8 if "TF32" in str(precision).upper() else 1
    if step == 8:
        a, b = ((x.view(np.int32) & -0x2000).view(np.float32) for x in (a, b))
    a, b, result = a.astype(np.float64), b.astype(np.float64), total.data
    for k in range(0, len(b), step):
        terms = np.einsum("ik,kj->ij", a[:, k : k + step], b[k : k + step])
        result = (result + terms).astype(np.float32)
    return TensorHandle(result, tl.float32)


def _fused_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    dtype = F32 if c.dtype.scalar == tl.float32 else F64
    return TensorHandle(apply_primitive(prims.FMA, [a.data, b.data, c.data], dtype), c.dtype.scalar)


def _splat_keeping_bools(builder: Any, shape: Any, scalar: Any) -> Any:
    """Broadcast a scalar, mending the type that the interpreter gives to a comparison."""
    is_bool = scalar.data.dtype == np.bool_
    return _splat(builder, shape, TensorHandle(scalar.data, tl.int1) if is_bool else scalar)


def _load_with_garbage(builder: Any, pointers: Any, mask: Any, other: Any, *rest: Any) -> Any:
    loaded = _load(builder, pointers, mask, other, *rest)
    if other is None:
        garbage = np.nan if loaded.data.dtype.kind == "f" else 113
        if loaded.dtype == tl.bfloat16:
            garbage = to_storage(np.array([np.nan]), BF16)[0]
        loaded.data[~np.broadcast_to(mask.data.astype(bool), loaded.data.shape)] = garbage
    return loaded


def _combine(operation: Any, left: list[Any], right: list[Any], dtypes: list[Any]) -> list[Any]:
    operands = zip(left + right, dtypes * 2, strict=True)
    results = operation.combine_fn.fn(*(_tensor(np.array(data), dtype) for data, dtype in operands))
    return [r.handle.data for r in (results if isinstance(results, tuple) else (results,))]


def _reduce_by_halves(operation: Any, tensors: Any) -> list[Any]:
    """Reduce as a tree, since the interpreter would make one call for each element."""
    dtypes = [tensor.dtype for tensor in tensors]
    arrays = [np.moveaxis(tensor.handle.data, operation.axis or 0, 0) for tensor in tensors]
    while half := len(arrays[0]) // 2:
        arrays = _combine(operation, [a[:half] for a in arrays], [a[half:] for a in arrays], dtypes)
    kept = (np.moveaxis(x, 0, operation.axis or 0) if operation.keep_dims else x[0] for x in arrays)
    return [*map(operation.to_tensor, kept, dtypes)]


def _scan_by_doubling(operation: Any, tensors: Any) -> list[Any]:
    (tensor,) = tensors
    array, step = np.moveaxis(tensor.handle.data, operation.axis, 0), 1
    while step < len(array):
        (combined,) = _combine(operation, [np.roll(array, step, 0)], [array], [tensor.dtype])
        array, step = np.concatenate([array[:step], combined[step:]]), 2 * step
    return [operation.to_tensor(np.moveaxis(array, 0, operation.axis), tensor.dtype)]
