"""The unit of work that is checked and timed: a forward pass, and in training its backward."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from benchmarks.workloads import Program


def modules_of(fn: Callable[..., Any]) -> list[nn.Module]:
    """`fn` if it is a module, or else the modules that it closes over."""
    if isinstance(fn, nn.Module):
        return [fn]
    captured = inspect.getclosurevars(fn).nonlocals.values()
    return [each for each in captured if isinstance(each, nn.Module)]


def in_float64(program: Program) -> Program:
    """The same program on the same values, in double precision. What it holds changes in place."""

    def widen(arg: Any) -> Any:
        if isinstance(arg, Tensor) and (arg.is_floating_point() or arg.is_complex()):
            dtype = torch.promote_types(arg.dtype, torch.float64)
            return arg.detach().to(dtype).requires_grad_(arg.requires_grad)
        return arg

    fn, args = program
    for module in modules_of(fn):
        module.double()
    for cell in getattr(fn, "__closure__", None) or ():
        cell.cell_contents = widen(cell.cell_contents)
    return fn, tuple(map(widen, args))


def cotangent(output: Tensor) -> Tensor:
    """The gradient fed to `output`: the same values whatever its precision and strides."""
    generator = torch.Generator(output.device).manual_seed(1)
    return torch.randn(output.shape, generator=generator, device=output.device).to(output)


class Step:
    """A program bound to its arguments. The caller sets the grad mode, so it is not timed."""

    def __init__(
        self,
        program: Program,
        trains: bool,
        compile: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda fn: fn,
    ) -> None:
        fn, self.args = program
        self.fn = compile(fn)
        self.trains = trains
        self.inputs = {
            f"input {n}": arg for n, arg in enumerate(self.args) if isinstance(arg, Tensor)
        }
        parameters = {
            name: value for module in modules_of(fn) for name, value in module.named_parameters()
        }
        self._leaves = {
            name: value for name, value in (self.inputs | parameters).items() if value.requires_grad
        }
        self._cotangents: list[Tensor] = []

    def timed_call(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """What to call in a timing loop, with no frame of ours around an inference call."""
        return (self._forward_and_backward, ()) if self.trains else (self.fn, self.args)

    def results(self) -> dict[str, Tensor]:
        """Runs once, and names the outputs and gradients."""
        if self.trains:
            outputs, gradients = self._forward_and_backward()
            found = {f"gradient of {n}": g for n, g in zip(self._leaves, gradients, strict=True)}
        else:
            outputs, found = tree_leaves(self.fn(*self.args)), {}
        return {f"output {n}": output.detach() for n, output in enumerate(outputs)} | found

    def _forward_and_backward(self) -> tuple[list[Tensor], tuple[Tensor, ...]]:
        outputs = tree_leaves(self.fn(*self.args))
        if not self._cotangents:
            self._cotangents = [cotangent(output) for output in outputs]
        return outputs, torch.autograd.grad(outputs, [*self._leaves.values()], self._cotangents)
