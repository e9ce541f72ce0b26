"""Private parts of operators and FX graphs."""

from typing import Any

import torch

from dynabackend.torch_api import reader, required

with required():
    from torch._higher_order_ops import auto_functionalize, triton_kernel_wrap
    from torch._higher_order_ops.wrap import tag_activation_checkpoint
    from torch._inductor.inductor_prims import fma as inductor_fma
    from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket
    from torch.fx._pytree import tree_flatten_spec

    # The functional forms of a user's mutating op and Triton kernel, and their implementations.
    custom_op_wrapper, MUTATED_BASES = auto_functionalize.auto_functionalized_v2, "_all_bases"
    run_custom_op = auto_functionalize.auto_functionalized_v2_dense
    triton_wrapper = triton_kernel_wrap.triton_kernel_wrapper_functional
    run_triton = triton_kernel_wrap.triton_kernel_wrapper_functional_dense

schema_of, overload_name = reader(inductor_fma, "_schema"), reader(inductor_fma, "_overloadname")
codegen_of = reader(torch.fx.Graph(), "_codegen")


def is_mutating(op: Any) -> bool:
    return isinstance(op, OpOverload) and op._schema.is_mutable


@required()
def unwrap_custom_op(op: Any) -> Any:
    return op._opoverload if isinstance(op, torch.library.CustomOpDef) else op
