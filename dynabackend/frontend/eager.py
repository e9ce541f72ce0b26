"""Runs a Dynamo graph as the user's program would have run."""

from __future__ import annotations

from typing import Any

from torch import fx
from torch._higher_order_ops.wrap import tag_activation_checkpoint


def run_eagerly(module: fx.GraphModule, *args: Any) -> Any:
    return _Eager(module).run(*args)


class _Eager(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False  # errors keep eager's messages

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Called as it stands, a traced checkpoint recomputes with fresh random numbers.
        if target is tag_activation_checkpoint:
            return run_eagerly(*args)
        return super().call_function(target, args, kwargs)
