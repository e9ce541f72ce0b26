"""Private parts of operators and FX graphs."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from dynabackend.torch_api import reader, require, required
from dynabackend_codegen.locks import undoing

with required():
    from torch._decomp import global_decomposition_table
    from torch._dynamo.convert_frame import compile_lock
    from torch._functorch.autograd_function import autograd_function_apply
    from torch._higher_order_ops import auto_functionalize, effects, triton_kernel_wrap
    from torch._higher_order_ops.flex_attention import flex_attention
    from torch._higher_order_ops.flex_attention import sdpa_dense as dense_flex_attention
    from torch._higher_order_ops.wrap import tag_activation_checkpoint
    from torch._inductor.inductor_prims import fma as inductor_fma
    from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket
    from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
    from torch._subclasses.fake_tensor import fake_tensor_tls
    from torch._subclasses.functional_tensor import FunctionalTensor
    from torch.fx._pytree import tree_flatten_spec

    with_effects, _update_count = effects.with_effects, torch._functionalize_mutation_counter

    # The functional forms of a user's mutating op and Triton kernel, and their implementations.
    custom_op_wrapper, MUTATED_BASES = auto_functionalize.auto_functionalized_v2, "_all_bases"
    run_custom_op = auto_functionalize.auto_functionalized_v2_dense
    triton_wrapper = triton_kernel_wrap.triton_kernel_wrapper_functional
    run_triton = triton_kernel_wrap.triton_kernel_wrapper_functional_dense

    # All of our compiling holds Dynamo's lock, since one of our own beside it could deadlock.
    # The thread that held it at a fork does not exist in the child.
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=compile_lock._at_fork_reinit)  # type: ignore[attr-defined]

schema_of, overload_name = reader(inductor_fma, "_schema"), reader(inductor_fma, "_overloadname")
codegen_of = reader(torch.fx.Graph(), "_codegen")
require(inductor_fma, "py_kernels", "_dispatch_cache")
require(fake_tensor_tls, "allow_non_fake_inputs_override")


def is_mutating(op: Any) -> bool:
    return isinstance(op, OpOverload) and op._schema.is_mutable


def traced_update_count(tensor: torch.Tensor) -> int:
    """Return how often tracing has seen a tensor's storage written to, and 0 outside tracing."""
    return _update_count(tensor.elem) if isinstance(tensor, FunctionalTensor) else 0


def overloads_of(op: Any) -> list[Any]:
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, OperatorBase) else []


def is_custom_update(op: Any) -> bool:
    """Return whether a call in Dynamo's graph is to a mutating op that is not ATen's."""
    return any(is_mutating(each) and each.namespace != "aten" for each in overloads_of(op))


def has_effects(op: Any) -> bool:
    """Return whether a call in Dynamo's graph is to an op with side effects, such as printing."""
    return any(map(effects.has_effects, overloads_of(op)))


@required()
def unwrap_custom_op(op: Any) -> Any:
    return op._opoverload if isinstance(op, torch.library.CustomOpDef) else op


@required()
def composites_with_meta_kernels() -> list[OpOverload]:
    """List the ops that torch takes apart on a GPU, and keeps whole on meta tensors."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    ops = (op for table in global_decomposition_table.values() for op in table)
    return [
        op
        for op in ops
        if isinstance(op, OpOverload)
        and torch.DispatchKey.Meta in op.py_kernels
        and has(op.name(), "CompositeImplicitAutograd")
        and not has(op.name(), "CUDA")
    ]


@contextmanager
def faking_real_operands() -> Iterator[None]:
    """Have tracing on this thread accept a real tensor as an operand, and make it a constant."""
    earlier = fake_tensor_tls.allow_non_fake_inputs_override
    fake_tensor_tls.allow_non_fake_inputs_override = True
    try:
        yield
    finally:
        fake_tensor_tls.allow_non_fake_inputs_override = earlier


@contextmanager
def python_kernels(kernels: Mapping[tuple[Any, str], Callable[..., Any] | None]) -> Iterator[None]:
    """Set the kernels that tracing prefers to ATen's, by op and dispatch key. None removes one."""

    def install(kernels: Mapping[tuple[Any, str], Callable[..., Any] | None]) -> None:
        for (op, name), kernel in kernels.items():
            op.py_kernels.pop(key := getattr(torch.DispatchKey, name), None)
            if kernel is not None:
                op.py_kernels[key] = kernel
            op._dispatch_cache.clear()

    with compile_lock:  # the tables are shared by all threads
        earlier = {(op, x): op.py_kernels.get(getattr(torch.DispatchKey, x)) for op, x in kernels}
        with undoing(lambda: install(earlier)):
            install(kernels)
            yield
