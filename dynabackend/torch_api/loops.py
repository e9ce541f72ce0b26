"""Private parts of torch's loop operators, and what it takes to define one of our own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import fx

from dynabackend.torch_api import required
from dynabackend.torch_api.wrappers import without_autocast

with required():
    from torch._C import DispatchKey, _are_functorch_transforms_active
    from torch._dispatch.python import suspend_functionalization
    from torch._guards import detect_fake_mode
    from torch._higher_order_ops.associative_scan import associative_scan_op
    from torch._higher_order_ops.cond import cond_op
    from torch._higher_order_ops.map import map_impl as map_op
    from torch._higher_order_ops.scan import scan_op
    from torch._higher_order_ops.while_loop import while_loop_op, while_loop_stack_output_op
    from torch._ops import HigherOrderOperator
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch._subclasses.functional_tensor import disable_functional_mode
    from torch.fx.experimental.proxy_tensor import (
        ProxyTorchDispatchMode,
        disable_proxy_modes_tracing,
        track_tensor_tree,
    )
    from torch.utils._pytree import tree_map

    below_autograd = torch._C._AutoDispatchBelowAutograd


class LoopOperator(HigherOrderOperator):
    """An operator whose graphs are functional ATen graphs already, so tracing only records them."""

    def __init__(
        self,
        name: str,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        differentiated: Callable[..., Any],
    ) -> None:
        super().__init__(name, cacheable=True)
        self._run = run
        self.py_impl(DispatchKey.CompositeExplicitAutograd)(run)
        self.py_impl(DispatchKey.Autograd)(differentiated)
        self.py_functionalize_impl(self._functionalized)
        self.py_impl(ProxyTorchDispatchMode)(self._recorded)

        @self.py_impl(FakeTensorMode)
        def _(mode: FakeTensorMode, *args: Any) -> Any:
            with mode:
                return fake(*args)

    def __call__(self, *args: Any) -> Any:
        with without_autocast():  # the casts are in the graphs
            call = self._run if _are_functorch_transforms_active() else super().__call__
            return call(*args)

    def _functionalized(self, context: Any, *args: Any) -> Any:
        with context.redispatch_to_next():
            return context.wrap_tensors(self(*context.unwrap_tensors(args)))

    def _recorded(self, mode: Any, *args: Any) -> Any:
        tracer = mode.tracer
        for graph in (each for each in args if isinstance(each, fx.GraphModule)):
            if graph not in tracer.root.children():
                tracer.root.register_module(tracer.get_fresh_qualname("body"), graph)
        proxy = tracer.create_proxy("call_function", self, tree_map(tracer.unwrap_proxy, args), {})
        with disable_proxy_modes_tracing():
            results = self(*args)
        return track_tensor_tree(results, proxy, constant=None, tracer=tracer)


@contextmanager
def outside_tracing(values: Sequence[Any]) -> Iterator[Callable[..., list[Any]]]:
    """Have ops run on fake tensors, unseen by whatever is tracing `values` now.

    It yields a function that gives new fake tensors like some tensors, and keeps other values.
    """

    def faked(items: Sequence[Any]) -> list[Any]:
        return [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
            if isinstance(x, torch.Tensor)
            else x
            for x in items
        ]

    with (
        suspend_functionalization(),
        disable_functional_mode(),
        disable_proxy_modes_tracing(),
        detect_fake_mode(values) or FakeTensorMode(allow_non_fake_inputs=True),
        torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(),
    ):
        yield faked
