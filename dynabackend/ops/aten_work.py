"""What ATen's CPU kernels cost, for the ops whose lowerings do not always beat them.

Each function takes an op's first result and its arguments. It returns the work beside reading and
writing them, in elements' shares of a simple vector instruction, or None where the lowering is
always the better one. The rates are fitted to `python -m benchmarks.ops` on AMD Zen 3.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from dynabackend.graph.values import Assembled, Stored, Tensor
from dynabackend.ops.movement.joining import are_byte_blocks
from dynabackend.ops.registry import ATEN_WORK, aten, enters
from dynabackend_codegen.ir.sizes import Size, is_static

_LANES = 8
_COPYING = 2
_CLEARING = 6  # for each element of a gradient that starts as zeros

_prices = partial(enters, ATEN_WORK)


def _is_channels_last(image: Tensor) -> bool:
    size = image.env.estimate
    return image.ndim > 3 and size(image.strides[1]) == 1 and size(image.shape[1]) > 1


def _rate(image: Tensor, vectorised: float, scalar: float) -> float:
    """Choose between two rates. ATen vectorises image ops only across adjacent channels."""
    if not _is_channels_last(image):
        return scalar
    return vectorised * max(1, _LANES / image.env.estimate(image.shape[1]))


def _window(x: Tensor, kernel_size: Sequence[Size]) -> int:
    return math.prod(map(x.env.estimate, kernel_size)) ** (2 // len(kernel_size))


@_prices(aten.max_pool2d_with_indices)
def _max_pool(result: Tensor, x: Tensor, kernel_size: Sequence[Size], *_: Any) -> float:
    return result.estimated_numel * _window(x, kernel_size) * _rate(x, 12, 150)


@_prices(aten.adaptive_max_pool2d)
def _adaptive_max_pool(result: Tensor, x: Tensor, *_: Any) -> float | None:
    return x.estimated_numel * _rate(x, 12, 0) if _is_channels_last(x) else None


@_prices(aten.max_pool2d_with_indices_backward, aten.adaptive_max_pool2d_backward)
def _max_pool_backward(result: Tensor, grad: Tensor, *_: Any) -> float:
    return result.estimated_numel * _CLEARING + grad.estimated_numel * _rate(result, 45, 60)


@_prices(aten.avg_pool2d)
def _avg_pool(result: Tensor, x: Tensor, kernel_size: Sequence[Size], *_: Any) -> float:
    return result.estimated_numel * _window(x, kernel_size) * _rate(x, 10, 50)


@_prices(aten.avg_pool2d_backward)
def _avg_pool_backward(
    result: Tensor, grad: Tensor, x: Tensor, kernel_size: Sequence[Size], *_: Any
) -> float:
    terms = grad.estimated_numel * _window(x, kernel_size)
    return result.estimated_numel * _CLEARING + terms * _rate(x, 10, 50)


@_prices(aten._adaptive_avg_pool2d)
def _adaptive_avg_pool(result: Tensor, x: Tensor, *_: Any) -> float | None:
    # Our loops keep up with ATen's vector kernel only when the windows' sizes are known.
    is_known = all(map(is_static, x.shape[-2:]))
    return x.estimated_numel * 5 if _is_channels_last(x) and not is_known else None


@_prices(aten._adaptive_avg_pool2d_backward)
def _adaptive_avg_pool_backward(result: Tensor, grad: Tensor, x: Tensor) -> float:
    return result.estimated_numel * (_CLEARING + 15) + grad.estimated_numel * _rate(x, 10, 100)


@_prices(aten.upsample_bilinear2d.default, aten.upsample_trilinear3d.default)
def _linear_resize(result: Tensor, x: Tensor, *_: Any) -> float:
    return result.estimated_numel * 2 ** (x.ndim - 2) * _rate(x, 4, 45)


@_prices(aten.upsample_linear1d.default)
def _linear_resize_of_signals(result: Tensor, *_: Any) -> float:
    return result.estimated_numel * 36


@_prices(aten.upsample_nearest1d.default)
def _nearest_resize_of_signals(result: Tensor, x: Tensor, *_: Any) -> float | None:
    is_repetition = result.estimated_numel % x.estimated_numel == 0
    return None if is_repetition else result.estimated_numel * 15


@_prices(aten.reflection_pad2d, aten.replication_pad2d)
def _border_pad(result: Tensor, *_: Any) -> float:
    return result.estimated_numel * 5


@_prices(aten.reflection_pad2d_backward, aten.reflection_pad3d_backward)
@_prices(aten.replication_pad3d_backward)
def _border_pad_backward(result: Tensor, grad: Tensor, *_: Any) -> float | None:
    return grad.estimated_numel * _rate(result, 5, 0) if _is_channels_last(result) else None


@_prices(aten.native_group_norm)
def _group_norm(result: Tensor, x: Tensor, *_: Any) -> float | None:
    return x.estimated_numel * 8 if _is_channels_last(x) else None


@_prices(aten.native_group_norm_backward)
def _group_norm_backward(result: Tensor, grad: Tensor, x: Tensor, *_: Any) -> float | None:
    return x.estimated_numel * 15 if _is_channels_last(x) else None


@_prices(aten.scatter_add, aten.scatter_reduce)
def _scatter_add(result: Tensor, x: Tensor, dim: int, index: Tensor, *_: Any) -> float | None:
    # A small update must stay a lowering, since only that can be made in place.
    is_large = index.estimated_numel * 2 > x.estimated_numel
    return x.estimated_numel * _COPYING + index.estimated_numel * 65 if is_large else None


@_prices(aten.put)
def _put(
    result: Tensor, x: Tensor, index: Tensor, _: Any, accumulate: bool = False
) -> float | None:
    # Its threads race for a place that is named twice, where we keep to one thread.
    is_large = index.estimated_numel * 8 > x.estimated_numel and not accumulate
    return x.estimated_numel * _COPYING + index.estimated_numel * 60 if is_large else None


@_prices(aten.gather.default)
def _gather(result: Tensor, x: Tensor, dim: int, index: Tensor, *_: Any) -> float | None:
    # Its scalar loads beat vector gathers. An expanded index picks whole runs, which we copy.
    is_large = result.estimated_numel * 2 > x.estimated_numel and 0 not in index.strides
    return result.estimated_numel * 60 if is_large and index.base is index else None


@_prices(aten._pdist_forward)
def _pdist(result: Tensor, x: Tensor, *_: Any) -> float:
    return result.estimated_numel * (400 + 4 * x.env.estimate(x.shape[1]))


@_prices(aten.logcumsumexp, aten._logcumsumexp)
def _log_scan(result: Tensor, *_: Any) -> float:
    return result.estimated_numel * 2500


@_prices(aten.sort.default, aten.sort.stable)
def _radix_sort(result: Tensor, x: Tensor, dim: int = -1, descending: bool = False) -> float | None:
    """Price ATen's one quick sort, which it has for a long vector of integers in rising order."""
    has_it = (
        "fbgemm" in torch.backends.quantized.supported_engines
        and torch.backends.openmp.is_available()
    )
    is_rising = not result.origin.kwargs.get("descending", descending)
    takes_it = x.ndim == 1 and x.element.is_int and x.estimated_numel >= 1 << 15 and is_rising
    return x.estimated_numel * x.dtype.itemsize * 150 if has_it and takes_it else None


@_prices(aten.topk)
def _heap_selection(result: Tensor, x: Tensor, *_: Any) -> float | None:
    """A heap passes over most of a long row, where values of 64 bits take us two selections."""
    is_sparse = result.estimated_numel * 64 <= x.estimated_numel
    is_alone = isinstance(x.base, Stored) and x.dtype.itemsize == 8
    return x.estimated_numel * 230 if is_sparse and is_alone else None


def _narrow_copy(result: Tensor, runs: float) -> float | None:
    """Price a copy in `runs` unbroken pieces, which beats our masked loads of narrow elements."""
    return result.estimated_numel * _COPYING + runs * 200 if result.dtype.itemsize < 4 else None


@_prices(aten.cat.default)
def _cat(result: Tensor, pieces: Sequence[Tensor], dim: int = 0) -> float | None:
    if isinstance(result, Assembled) or are_byte_blocks(pieces, dim):  # they need no masks
        return None
    row = result.env.estimate(result.shape[dim] * result.strides[dim])
    return _narrow_copy(result, len(pieces) * result.estimated_numel / row)


@_prices(aten.constant_pad_nd)
def _constant_pad(result: Tensor, *_: Any) -> float | None:
    row = max(map(result.env.estimate, (1, *result.shape[-1:])))
    return _narrow_copy(result, result.estimated_numel / row)
