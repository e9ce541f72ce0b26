"""The table of ops. A lowering is both an op's type rule and its formula.

It is called with the op's own arguments, tensors being `graph.values.Tensor`s and symbolic
integers sympy expressions, and returns tensors with eager's sizes, strides and dtypes. It raises
`Unsupported` to leave the op to ATen.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import torch

from dynabackend.errors import Unsupported
from dynabackend.options import Options
from dynabackend.shapes.env import SizeEnv
from dynabackend.torch_api.ops import schema_of
from dynabackend_codegen.choices import Policy, by_cost
from dynabackend_codegen.cost.machine import Machine

aten = torch.ops.aten
Function = TypeVar("Function", bound=Callable[..., Any])


def _read_no_size(tensor: Any) -> NoReturn:
    raise Unsupported("the size of its result depends on data")


@dataclass(frozen=True)
class Context:
    """Holds the settings that a lowering cannot learn from its tensors."""

    env: SizeEnv
    options: Options
    # Gives the record of the target for a device, or None if no kernels are generated for it.
    machine_for: Callable[[torch.device], Machine | None]
    policy: Policy = by_cost
    is_training: bool = False  # the graph is a forward or a backward one
    # Gives a symbol for the value of a 0-D integer tensor, which is then computed and read first.
    read_size: Callable[[Any], Any] = _read_no_size
    wanted: Container[int] | None = None  # which of an op's several results are used, if known

    def is_wanted(self, result: int) -> bool:
        return self.wanted is None or result in self.wanted

    def machine(self, device: torch.device) -> Machine:
        machine = self.machine_for(device)
        if machine is None:
            raise Unsupported(f"no kernels are generated for {device.type} tensors")
        return machine


class Form(enum.Enum):
    """Says how an op fuses, which decides whether backward saves or recomputes its result."""

    VIEW = enum.auto()
    ELEMENTWISE = enum.auto()  # each element is a formula of a few elements of the operands
    REDUCTION = enum.auto()
    PRODUCT = enum.auto()  # a matrix product that reads its operands from memory
    STORED = enum.auto()  # its operands and results are in memory


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    takes_context: bool


LOWERINGS: dict[Any, Lowering] = {}
LIBRARY_OPS: dict[Any, str] = {}  # with the field of `ProductCosts` that prices each
ATEN_WORK: dict[Any, Callable[..., float | None]] = {}  # see `ops.aten_work`
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
# While we trace, these replace torch's Python kernels, by op and dispatch key. None removes one.
TRACING_KERNELS: dict[tuple[Any, str], Callable[..., Any] | None] = {}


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


def lowers(*ops: Any, context: bool = False) -> Callable[[Function], Function]:
    """Registers a lowering. With `context`, its first argument is the `Context`."""

    def register(function: Function) -> Function:
        for op in overloads(*ops):
            if op in LOWERINGS:
                raise ValueError(f"{op} has two lowerings")
            LOWERINGS[op] = Lowering(function, context)
        return function

    return register


def enters(table: dict[Any, Any], *ops: Any) -> Callable[[Function], Function]:
    """Return a decorator that makes a function the entry of some ops in a table."""

    def register(function: Function) -> Function:
        table.update(dict.fromkeys(overloads(*ops), function))
        return function

    return register


def decomposes(*ops: Any) -> Callable[[Function], Function]:
    """Registers a function of torch tensors that AOTAutograd traces in place of the op.

    Use it only where a lowering cannot do: when part of the op must stay a call, as a random draw
    must. It may return NotImplemented to keep the op whole.
    """
    return enters(DECOMPOSITIONS, *ops)


def keep_whole(*ops: Any) -> None:
    """Stop tracing from taking apart ops that have ATen kernels and gradients of their own."""
    for op in overloads(*ops):
        TRACING_KERNELS[op, "Autograd"] = TRACING_KERNELS[op, "CompositeImplicitAutograd"] = None


def library(*ops: Any, kind: str = "matrix_library") -> None:
    """Mark ops for which a call into torch's libraries is a route to plan with, not a fallback."""
    LIBRARY_OPS.update(dict.fromkeys(overloads(*ops), kind))
