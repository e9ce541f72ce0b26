"""Takes the errors of factorisations out into an op of our own, which the host runs.

Kernels only store each matrix's `info`. So a failure is eager's exception on a GPU too, and the
checks of a loop can wait for its end.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from dynabackend.ops.linalg.matrices import LARGEST_SIDE
from dynabackend.ops.recurrence.bodies import inputs_of, outputs_of, part_of, split
from dynabackend.ops.registry import TRACING_KERNELS, aten, decomposes
from dynabackend.torch_api.linalg import STEP_SHIFT, check_errors, raise_first_failure

_library = torch.library.Library("dynabackend", "FRAGMENT")
_library.define("check_factorisations(Tensor[] codes, str[] names) -> ()")
_library.impl("check_factorisations", raise_first_failure, "CompositeExplicitAutograd")
check_factorisations = torch.ops.dynabackend.check_factorisations.default
fx.node.has_side_effect(check_factorisations)
torch.library.register_fake(check_factorisations, lambda *_: None, lib=_library)


def _check(info: torch.Tensor, name: str, *, is_matrix: bool = False) -> None:
    check_factorisations([info], [name])


TRACING_KERNELS[check_errors, "CompositeImplicitAutograd"] = _check


def _checked(op: Any, name: str, *args: Any, check_errors: bool = False, **options: Any) -> Any:
    if not check_errors:
        return NotImplemented
    results = op(*args, **options)
    _check(results[-1], name)
    return results


for _op, _name in {
    aten.linalg_cholesky_ex.default: "linalg.cholesky_ex",
    aten.linalg_inv_ex.default: "linalg.inv_ex",
    aten.linalg_lu_factor_ex.default: "torch.linalg.lu_factor_ex",
    aten._linalg_solve_ex.default: "torch.linalg.solve_ex",
}.items():
    decomposes(_op)(functools.partial(_checked, _op, _name))


@decomposes(aten.cholesky_inverse)
def cholesky_inverse(factor: torch.Tensor, upper: bool = False) -> Any:
    size, device = factor.shape[-1], factor.device
    is_small = guard_or_false(size <= LARGEST_SIDE)
    if not is_small or factor.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    steps = torch.arange(size, dtype=torch.int32, device=device)
    if size > 0:
        first = torch.where(factor.diagonal(0, -2, -1) == 0, steps, size).amin(-1)
        _check(torch.where(first < size, first + 1, 0), "cholesky_inverse")
    identity = torch.eye(size, dtype=factor.dtype, device=device)
    inverse = torch.cholesky_solve(identity, factor, upper)
    return torch.where(steps[:, None] >= steps, inverse, inverse.mT).contiguous().mT.clone()


def checks_in(body: fx.GraphModule) -> list[fx.Node]:
    return body.graph.find_nodes(op="call_function", target=check_factorisations)


def scan_with_checks(
    body: fx.GraphModule, carries: Sequence[torch.Tensor], scan: Callable[..., Any]
) -> tuple[torch.Tensor, ...] | None:
    """Carry the first failure of each matrix through a loop, and check them all after it.

    `scan` takes the new step and its carries. The checks of a nested loop cannot be carried.
    """
    pairs: list[Any] = [x for node in checks_in(body) for x in zip(*node.args, strict=True)]
    infos = [info.meta["val"] for info, _ in pairs]
    if any(info.dtype != torch.int32 for info in infos):
        return None
    unchecked = part_of(body, inputs_of(body), [*(info for info, _ in pairs), *outputs_of(body)])

    def step(*args: Any) -> list[torch.Tensor]:
        codes, others = split(args, len(infos))
        found, results = split(unchecked(*others), len(infos))
        return [*map(_noted, codes, found), *results]

    start = [torch.zeros(x.shape, dtype=torch.int64, device=x.device) for x in infos]
    codes, results = split(scan(step, [*start, *carries]), len(infos))
    check_factorisations(codes, [name for _, name in pairs])
    return tuple(results)


def _noted(code: torch.Tensor, info: torch.Tensor) -> torch.Tensor:
    """Until its matrix fails, a code counts the steps downwards."""
    later = torch.where(info != 0, info - code * (1 << STEP_SHIFT), code - 1)
    return torch.where(code > 0, code, later)
