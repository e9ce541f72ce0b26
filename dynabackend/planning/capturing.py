"""Decides whether a plan can be captured as a CUDA graph, and what a replay then depends on."""

from __future__ import annotations

import re
from dataclasses import dataclass

import torch

from dynabackend.graph.graph import Node, leaves, tensors_in
from dynabackend.graph.values import Opaque, Tensor
from dynabackend.options import Options
from dynabackend.planning.plan import Plan

_MODES = ("reduce-overhead", "max-autotune")
_WAITING_TAGS = {"data_dependent_output", "dynamic_output_shape"}
# These read a device's values on the host, although no tag says so.
_WAITING_OPS = re.compile(
    r"aten\.(histc|_ctc_loss\w*|embedding_renorm\w*|_assert_scalar|_print)\."
    r"|aten\.(masked_fill_?\.Tensor|index_fill_?\.int_Tensor|normal\.\w+_Tensor|l\w+space\.\w*Tensor)"
    r"|raise_first_failure"
)
# Solvers read their status or their step count on the host, in ways that depend on the sizes.
_SOLVERS = re.compile(
    r"aten\._?(linalg_(?!cross|vector_norm)|cholesky|lu_(?!unpack)|geqrf|ormqr|triangular_solve)"
)


@dataclass(frozen=True)
class Capture:
    """What the run-time side must know to replay a plan. Inputs are given by their positions."""

    device: torch.device
    frozen: tuple[int, ...]  # results that were derived from these tensors are cached
    in_place: tuple[int, ...]  # a copy cannot stand in for these
    has_fixed_layouts: bool  # every call has the same shapes and strides
    first_saved: int | None  # the results from this position on go only to the backward pass


def plan_capture(plan: Plan, role: str, options: Options) -> Capture | str | None:
    """Return how to capture `plan`, or why that cannot be done. None means that nobody asked."""
    graph = plan.graph
    tensors = [tensor for launch in plan.launches for tensor in launch.tensors]
    tensors += tensors_in([(node.args, node.kwargs, node.result) for node in graph.calls])
    devices = {tensor.device for tensor in tensors}
    is_for_gpu = ":" in (options.target or "") or any(each.type == "cuda" for each in devices)
    if options.mode not in _MODES or not is_for_gpu:
        return None
    if not devices:
        return "it launches nothing"
    if options.verify:
        return "the option verify compares results on the host"
    if len(devices) > 1:
        return f"it works on several devices: {', '.join(sorted(map(str, devices)))}"
    if any(isinstance(value, Opaque) for value in leaves([graph.inputs, graph.outputs])):
        return "an input or a result is not a plain strided tensor"
    if obstacle := next(filter(None, map(_obstacle, graph.calls)), None):
        return obstacle

    inputs = {n: value for n, value in enumerate(graph.inputs) if isinstance(value, Tensor)}
    updated = {mutation.target for mutation in graph.mutations}
    # Such a call may reach any input through an alias, or read beyond an input's own elements.
    is_unknown = any(node.epoch > 0 or "as_strided" in node.op_name for node in graph.calls)
    return Capture(
        devices.pop(),
        frozen=tuple(n for n, tensor in inputs.items() if tensor.is_frozen),
        in_place=tuple(n for n, tensor in inputs.items() if is_unknown or tensor in updated),
        has_fixed_layouts=role != "backward" and not graph.env.hints,
        first_saved=graph.first_saved,
    )


def _obstacle(call: Node) -> str | None:
    from dynabackend.torch_api.cuda_graphs import FORBIDDEN_CUDAGRAPH_OPS

    ops = (call.op, *call.args[:1])  # a wrapper takes a user's op as its first argument
    tags = {tag.name for op in ops for tag in getattr(op, "tags", ())}
    if call.binds or tags & _WAITING_TAGS or _WAITING_OPS.match(call.op_name) or _has_mask(call):
        return f"{call.op_name} waits for a value from the device"
    if _SOLVERS.match(call.op_name):
        return f"{call.op_name} may wait for a value from the device"
    if "cudagraph_unsafe" in tags or call.op_name in FORBIDDEN_CUDAGRAPH_OPS:
        return f"torch marks {call.op_name} as unsafe for CUDA graphs"
    if any(isinstance(value, Opaque) for value in leaves((call.args, call.kwargs, call.result))):
        return f"{call.op_name} works on an object that a replay would not see"
    if getattr(call.op, "namespace", "") in ("streams", "profiler"):
        return f"{call.op_name} must run on the host at each call"
    is_wrapper = call.op_name.startswith(("triton_kernel", "auto_functionalized"))
    if getattr(call.op, "namespace", "") == "higher_order" and not is_wrapper:
        return f"{call.op_name} runs Python that a replay would skip"
    return None


def _has_mask(call: Node) -> bool:
    """Return whether a call writes through a mask, whose elements ATen counts on the host."""
    indices = tensors_in(call.args[1]) if re.match(r"aten\.\w*index_put", call.op_name) else []
    return any(index.dtype in (torch.bool, torch.uint8) for index in indices)
