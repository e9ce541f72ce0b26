"""Private parts of torch's linear algebra: how it reports failures, and what it factorises."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from dynabackend.torch_api import required
from dynabackend.torch_api.core import without_dispatch_modes

with required():
    check_errors = torch.ops.aten._linalg_check_errors.default

# Tracing gives these a gradient that suits singular matrices too, and has NaN for its derivative.
TRACED_ONLY_ONCE = {torch.ops.aten._linalg_det.default}

STEP_SHIFT = 32


def _largest(code: torch.Tensor) -> float:
    return (code.max() if code.ndim else code).item()


def raise_first_failure(codes: Sequence[torch.Tensor], names: Sequence[str]) -> None:
    """Raise eager's error for the first factorisation that failed, if any did.

    Each has a code for every matrix, which is positive if it failed. The code is then LAPACK's
    `info`, plus the step of a loop at which that happened, shifted left by `STEP_SHIFT`.
    """
    failed = [n for n, code in enumerate(codes) if code.numel() and _largest(code) > 0]
    if failed:
        steps = {n: codes[n].long() >> STEP_SHIFT for n in failed}
        step, n = min((int(steps[n][codes[n] > 0].min()), n) for n in failed)
        info = torch.where((codes[n] > 0) & (steps[n] == step), codes[n], 0).int().contiguous()
        check_errors(info, names[n], is_matrix=not info.ndim)


@functools.cache
def factorises_transpose(op: Any) -> bool:
    """Return whether the LU factors that `op` gives for a contiguous matrix are its transpose's."""
    with without_dispatch_modes():
        a = torch.tensor([[1.0, 0.5], [0.0, 1.0]], dtype=torch.float32, device="cpu")
        results = op(a, a) if op is torch.ops.aten._linalg_solve_ex else op(a)
        factors = next(x for x in results[1:] if x.ndim == 2)
        return bool(factors[1, 0])
