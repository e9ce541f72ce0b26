"""Runs a Dynamo graph as the user's program would have run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from dynabackend.errors import CompileError, VerificationError, has_updated_inputs
from dynabackend.torch_api.core import enter_autocast, exit_autocast
from dynabackend.torch_api.ops import tag_activation_checkpoint


def run_eagerly(module: fx.GraphModule, *args: Any) -> Any:
    return _Eager(module).run(*args)


def redo_updates(module: fx.GraphModule, error: Exception, *args: Any) -> None:
    """Update the inputs of a failed call as far as eager would have before it raised.

    Compiled code writes to inputs only after every step that can fail, so the call can be repeated.
    """
    is_ours = isinstance(error, CompileError | VerificationError | torch.OutOfMemoryError)
    if not (is_ours or has_updated_inputs(error)):
        with contextlib.suppress(Exception):  # it is the same error again
            run_eagerly(module, *args)


def reporting_errors(compiled: Callable[..., Any], on_error: Callable[..., None]) -> Any:
    """Wrap `compiled` so that any error, and the arguments, pass through `on_error` first."""

    def call(*args: Any) -> Any:
        try:
            return compiled(*args)
        except Exception as error:
            on_error(error, *args)
            raise

    return call


class _Eager(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False  # errors keep eager's messages
        self._autocasts: list[Any] = []

    def run(self, *args: Any, **kwargs: Any) -> Any:
        has_gradients = torch.is_grad_enabled()
        try:
            return super().run(*args, **kwargs)
        except BaseException:
            # The graph has its `with` blocks as plain calls, which an error skips.
            torch.set_grad_enabled(has_gradients)
            for autocast in reversed(self._autocasts):
                exit_autocast(autocast)
            raise

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Called as it stands, a traced checkpoint recomputes with fresh random numbers.
        if target is tag_activation_checkpoint:
            return run_eagerly(*args)
        result = super().call_function(target, args, kwargs)
        if target is enter_autocast:
            self._autocasts.append(result)
        elif target is exit_autocast and args[0] in self._autocasts:
            self._autocasts.remove(args[0])
        return result
