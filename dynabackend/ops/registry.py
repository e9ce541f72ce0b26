"""The table of ops. A lowering is both an op's type rule and its formula.

It is called with the op's own arguments, tensors being `graph.values.Tensor`s and symbolic
integers sympy expressions, and returns tensors with eager's sizes, strides and dtypes. It raises
`Unsupported` to leave the op to ATen.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from dynabackend.errors import Unsupported
from dynabackend.options import Options
from dynabackend.shapes.env import SizeEnv
from dynabackend.torch_api.ops import schema_of
from dynabackend_codegen.choices import Policy, by_cost
from dynabackend_codegen.cost.machine import Machine

aten = torch.ops.aten
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Context:
    """Holds the settings that a lowering cannot learn from its tensors."""

    env: SizeEnv
    options: Options
    # Gives the record of the target for a device, or None if no kernels are generated for it.
    machine_for: Callable[[torch.device], Machine | None]
    policy: Policy = by_cost
    is_training: bool = False  # the graph is a forward or a backward one
    replicated: bool = False  # see `Node.replicated`

    def machine(self, device: torch.device) -> Machine:
        machine = self.machine_for(device)
        if machine is None:
            raise Unsupported(f"no kernels are generated for {device.type} tensors")
        return machine

    def runs_on_gpu(self, device: torch.device) -> bool:
        return self.machine(device).writes_race


class Form(enum.Enum):
    """Says how an op fuses, which decides whether backward saves or recomputes its result."""

    VIEW = enum.auto()
    ELEMENTWISE = enum.auto()  # each element is a formula of a few elements of the operands
    FILL = enum.auto()  # elementwise, and it reads no more of its operands than their types
    REDUCTION = enum.auto()
    PRODUCT = enum.auto()
    STORED = enum.auto()  # its operands and results are in memory


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    takes_context: bool
    form: Form = Form.STORED


LOWERINGS: dict[Any, Lowering] = {}
LIBRARY_OPS: set[Any] = set()
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}


def overloads(*ops: Any) -> list[Any]:
    """Expand a packet such as `aten.add` to its overloads that return new tensors or views."""
    found = []
    for op in ops:
        if not hasattr(op, "overloads"):
            found.append(op)
            continue
        for overload in (getattr(op, name) for name in op.overloads()):
            schema = schema_of(overload)
            returns_tensors = any("Tensor" in str(result.type) for result in schema.returns)
            takes_names = any("str" in str(a.type) and "dim" in a.name for a in schema.arguments)
            if returns_tensors and not schema.is_mutable and not takes_names:
                found.append(overload)
    return found


def lowers(
    *ops: Any, context: bool = False, form: Form = Form.STORED
) -> Callable[[Function], Function]:
    """Registers a lowering. With `context`, its first argument is the `Context`.

    Views, and ops that torch tags `pointwise`, need no `form`.
    """

    def register(function: Function) -> Function:
        for op in overloads(*ops):
            if op in LOWERINGS:
                raise ValueError(f"{op} has two lowerings")
            is_pointwise = torch.Tag.pointwise in op.tags
            LOWERINGS[op] = Lowering(function, context, Form.ELEMENTWISE if is_pointwise else form)
        return function

    return register


def decomposes(*ops: Any) -> Callable[[Function], Function]:
    """Registers a function of torch tensors that AOTAutograd traces in place of the op.

    Use it only where a lowering cannot do: when part of the op must stay a call, as a random draw
    must. It may return NotImplemented to keep the op whole.
    """

    def register(function: Function) -> Function:
        DECOMPOSITIONS.update(dict.fromkeys(overloads(*ops), function))
        return function

    return register


def library(*ops: Any) -> None:
    """Marks ops for which a call into torch's libraries is the plan, not a fallback."""
    LIBRARY_OPS.update(overloads(*ops))
