"""Where our tiled kernels beat the libraries that ATen calls. Rules, so that results repeat."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from dynabackend.graph.values import Tensor
from dynabackend.ops.registry import Context

if TYPE_CHECKING:
    from dynabackend_codegen.cpu.host import Host

_FEW_ROWS = 64
_CHANNEL_BLOCK = 8
_MANY_OUTPUTS = 32
_FEW_KEYS = 512
# Beyond these, torch's attention gains by working in blocks and by skipping masked ones.
MOST_KEYS = 4096
_MOST_KEYS_BACKWARD = 1024
# MKL uses 256-bit vectors on AMD processors, and these have no wider units to leave idle.
_NARROW_AMD = ("znver1", "znver2", "znver3", "znver4")


def _host() -> Host:
    from dynabackend_codegen.cpu.host import native_host  # loads llvmlite

    return native_host()


def _can_tile(context: Context, x: Tensor, *dtypes: torch.dtype) -> bool:
    return not context.runs_on_gpu(x.device) and x.dtype in dtypes and _host().vector_bits >= 256


def tiles_beat_library(context: Context, x: Tensor) -> bool:
    """Of a product with `x` on its left. On Intel, MKL loses only if it packs for few rows."""
    return _can_tile(context, x, torch.float32, torch.float64) and (
        _host().cpu.startswith("znver") or context.env.estimate(x.shape[-2]) <= _FEW_ROWS
    )


def tiles_beat_library_convolution(context: Context, x: Tensor) -> bool:
    return _can_tile(context, x, torch.float32)


def channel_block(inputs: int, outputs: int) -> int:
    """How many channels lie side by side in a convolution's padded copy of its input.

    With the outputs in lanes, a tile then uses the whole of each cache line that it reads. That
    pays beside the small caches that come with 256-bit vectors.
    """
    pays = _host().vector_bits == 256 and outputs >= _MANY_OUTPUTS
    return _CHANNEL_BLOCK if pays and inputs % _CHANNEL_BLOCK == 0 else 1


def most_keys(is_backward: bool) -> int:
    """Of an attention that is ours, where products are."""
    cpu = _host().cpu
    if not cpu.startswith("znver") or cpu in _NARROW_AMD:
        return _FEW_KEYS
    return _MOST_KEYS_BACKWARD if is_backward else MOST_KEYS


def panel_columns(terms: int, itemsize: int) -> int:
    """How many columns of a weight a register tile takes: fewer if they would not stay cached."""
    from dynabackend_codegen.cpu.schedule.tiling import panel_vectors  # loads llvmlite

    host = _host()
    return panel_vectors(terms, host) * host.vector_bits // (8 * itemsize)
