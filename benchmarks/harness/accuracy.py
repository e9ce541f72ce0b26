"""A result is right if its error against float64 is not much more than eager's own."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

# Compilers add in their own order and bring their own math functions. The allowance covers that,
# and is still far below the error of computing a float32 result in half precision.
TIMES_EAGER_ERROR = 4
ERROR_FLOOR = 128 * torch.finfo(torch.float32).eps
# Other compilers do not promise eager's accuracy: Inductor's long float32 sums lose a digit more.
# They get this multiple of the allowance, which still refuses a lowered precision.
PEER_LEEWAY = 4


class WrongResult(Exception):
    pass


def error(actual: Tensor, exact: Tensor) -> float:
    """Return the worst error of an element, relative to its magnitude plus the mean magnitude."""
    actual, exact = (torch.view_as_real(x) if x.is_complex() else x for x in (actual, exact))
    actual, exact = actual.detach().to(torch.float64, copy=True), exact.detach()
    finite = exact.isfinite()
    if not finite.all():
        if not torch.allclose(actual[~finite], exact[~finite], equal_nan=True):
            return math.inf
        actual, exact = actual[finite], exact[finite]
    if exact.numel() == 0:
        return 0.0
    scale = exact.abs()
    scale += scale.mean() + torch.finfo(torch.float64).tiny
    worst = actual.sub_(exact).abs_().div_(scale).max().item()
    return math.inf if math.isnan(worst) else worst


class Reference:
    """This holds eager's results beside those of a float64 run, each tensor under its name."""

    def __init__(self, eager: Mapping[str, Tensor], exact: Mapping[str, Tensor]) -> None:
        self.eager, self.exact = eager, exact
        self._eager_errors = {
            name: error(value, exact[name])
            for name, value in eager.items()
            if value.is_floating_point() or value.is_complex()
        }

    def check(self, results: Mapping[str, Tensor], leeway: float = 1) -> float:
        """Raise `WrongResult`, or return the worst error of any tensor."""
        if results.keys() != self.eager.keys():
            raise WrongResult(f"got {sorted(results)}, where eager has {sorted(self.eager)}")
        return max(self._check_tensor(name, value, leeway) for name, value in results.items())

    def _check_tensor(self, name: str, actual: Tensor, leeway: float) -> float:
        eager, exact = self.eager[name], self.exact[name]
        if (actual.dtype, actual.shape) != (eager.dtype, eager.shape):
            raise WrongResult(
                f"{name} is {actual.dtype}{list(actual.shape)}, "
                f"where eager has {eager.dtype}{list(eager.shape)}"
            )
        if torch.equal(actual, eager):
            return self._eager_errors.get(name, 0.0)
        if name not in self._eager_errors:
            # Rounding decides a near tie of an arg-min, so either precision's answer will do.
            if differing := int(((actual != eager) & (actual != exact)).sum()):
                raise WrongResult(f"{name} differs from eager in {differing} elements")
            return 0.0
        found, eager_error = error(actual, exact), self._eager_errors[name]
        if math.isinf(found) or found > leeway * (TIMES_EAGER_ERROR * eager_error + ERROR_FLOOR):
            raise WrongResult(
                f"{name} is off by {found:.2g} against float64, and eager by {eager_error:.2g}"
            )
        return found
