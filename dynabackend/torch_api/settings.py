"""The settings of torch that tracing or a meta kernel may read, as keys of caches need them."""

from typing import Any

import torch

from dynabackend.torch_api import required

with required():
    from torch._dynamo import config as _dynamo_config
    from torch._functorch import config as _functorch_config
    from torch.fx.experimental import _config as _shape_config
    from torch.utils._device import DeviceContext

_C: Any = torch._C
_SWITCHES = [
    f"_get_{name}"
    for names in (
        "cudnn_enabled cudnn_benchmark cudnn_deterministic mkldnn_enabled nnpack_enabled qengine",
        "flash_sdp_enabled mem_efficient_sdp_enabled math_sdp_enabled cudnn_sdp_enabled",
        "overrideable_sdp_enabled sdp_priority_order math_sdp_allow_fp16_bf16_reduction",
        "deterministic_algorithms deterministic_algorithms_warn_only",
        "deterministic_fill_uninitialized_memory",
    )
    for name in names.split()
]


@required()
def kernel_settings() -> list[Any]:
    """Return the settings on which the types and the values of ATen's results depend."""
    backends: Any = torch.backends
    precise = (backends.mkldnn.matmul, backends.mkldnn.conv, backends.cuda.matmul)
    casting = filter(torch.is_autocast_enabled, _C._autocast_supported_devices())
    return [
        torch.compiler.config.cache_key_tag,
        torch.get_default_dtype(),
        [(device, torch.get_autocast_dtype(device)) for device in casting],
        [each.fp32_precision for each in precise],
        [getattr(_C, name)() for name in _SWITCHES if hasattr(_C, name)],
    ]


@required()
def tracing_settings() -> list[Any]:
    """Return the further settings on which the graphs that AOTAutograd traces depend."""
    einsum: Any = torch.backends.opt_einsum
    return [
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_anomaly_enabled(),
        torch.is_autocast_cache_enabled(),
        # An `autocast` block inside the graph may leave its dtype to these.
        [*map(torch.get_autocast_dtype, _C._autocast_supported_devices())],
        torch.get_default_device(),
        torch.backends.mha.get_fastpath_enabled(),
        (einsum.is_available(), einsum.enabled, einsum.strategy),
        _C._is_view_replay_enabled(),
        _C._is_torch_function_enabled(),
        *map(_numbers_in, (_dynamo_config, _functorch_config, _shape_config)),
    ]


def _numbers_in(config: Any) -> list[tuple[str, Any]]:
    """Return a configuration's flags and numbers. Its texts and sets name files and loggers."""
    names = (k for k, entry in config._config.items() if not getattr(entry, "deprecated", False))
    values = ((name, getattr(config, name)) for name in names)
    return [(name, value) for name, value in values if isinstance(value, int | float)]


@required()
def runs_users_code_in_tracing(module: torch.fx.GraphModule) -> bool:
    """Return whether a mode, a transform or a hook would take part in tracing `module`."""
    modes = torch.overrides._get_current_function_mode_stack()
    ddp = getattr(torch._guards.TracingContext.try_get(), "ddp_optimizer_ctx", None)
    return bool(
        any(type(mode) is not DeviceContext for mode in modes)
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or ddp
        or hasattr(module, "saved_tensors_hooks_pack_0")
        or any("_checkpoint_context_fn" in getattr(each, "meta", ()) for each in module.modules())
        or _functorch_config.joint_custom_pass
    )


# Their functions call back into the user's program, or look things up in tables of this process.
STATEFUL_MODULES = ("torch._dynamo", "torch._higher_order_ops", "torch.distributed")


@required()
def is_decomposed_in_tracing(op: Any) -> bool:
    keys = _C.DispatchKey
    has_rule = {keys.CompositeImplicitAutograd, keys.Functionalize} & op.py_kernels.keys()
    return bool(has_rule) or op.has_kernel_for_dispatch_key(keys.CompositeImplicitAutograd)
