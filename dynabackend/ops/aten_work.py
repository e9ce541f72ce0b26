"""What ATen's CPU kernels cost, for the ops whose lowerings do not always beat them.

Each function takes an op's first result and its arguments. It returns the work beside reading and
writing them, in elements' shares of a simple vector instruction. The rates are fitted to
`python -m benchmarks.ops` on AMD Zen 3.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from dynabackend.graph.values import Tensor
from dynabackend.ops.registry import ATEN_WORK, aten, overloads
from dynabackend_codegen.ir.sizes import Size

Work = Callable[..., float]

_LANES = 8
_CLEARING = 6  # for each element of a gradient that starts as zeros


def _prices(*ops: Any) -> Callable[[Work], Work]:
    def register(work: Work) -> Work:
        ATEN_WORK.update(dict.fromkeys(overloads(*ops), work))
        return work

    return register


def _rate(image: Tensor, vectorised: float, scalar: float) -> float:
    """Choose between two rates. ATen vectorises image ops only across adjacent channels."""
    channels = image.env.estimate(image.shape[1])
    if image.ndim < 4 or image.strides[1] != 1 or channels == 1:
        return scalar
    return vectorised * max(1, _LANES / channels)


def _window(x: Tensor, kernel_size: Sequence[Size]) -> int:
    return math.prod(map(x.env.estimate, kernel_size)) ** (2 // len(kernel_size))


@_prices(aten.max_pool2d_with_indices)
def _max_pool(result: Tensor, x: Tensor, kernel_size: Sequence[Size], *_: Any) -> float:
    return result.estimated_numel * _window(x, kernel_size) * _rate(x, 12, 150)


@_prices(aten.max_pool2d_with_indices_backward)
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


@_prices(aten._adaptive_avg_pool2d_backward)
def _adaptive_avg_pool_backward(result: Tensor, grad: Tensor, x: Tensor) -> float:
    return result.estimated_numel * (_CLEARING + 15) + grad.estimated_numel * _rate(x, 10, 100)


@_prices(aten.upsample_bilinear2d.default, aten.upsample_trilinear3d.default)
def _linear_resize(result: Tensor, x: Tensor, *_: Any) -> float:
    return result.estimated_numel * 2 ** (x.ndim - 2) * _rate(x, 4, 45)
