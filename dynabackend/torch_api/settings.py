"""The settings of torch that tracing or a meta kernel may read, as keys of caches need them.

They are found by their form, so that one which torch adds later is included. Only those that are
known not to matter are listed.
"""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dynabackend.torch_api import required

with required():
    from torch._functorch import config as _functorch_config
    from torch.utils._config_module import ConfigModule
    from torch.utils._device import DeviceContext

_C: Any = torch._C

_GETTER = re.compile(r"_?(get|is)_\w+")
# These give facts about the build or the process, or are older names that warn.
_NO_SETTING = re.compile(
    r"_available|_version|upgrader|backtrace|thread_name|_threads|_stats|_jit_|accelerator"
    r"|all_dtypes|_group|tracing_state|autocast_(cpu|gpu|ipu|xla)"
)
# Tracing itself switches these, and no kernel depends on them.
_ONLY_FOR_TRACING = re.compile(r"^_?is_|torch_function|autograd|dtensor")
_PRECISIONS = [
    ("generic", "all"),
    *((name, op) for name in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
]

_VARIABLE = re.compile(
    r"(PY)?TORCH|DYNA(MO|BACKEND)_|(AOT|ATEN|FAKE|FX|INDUCTOR|PARTITIONER|TENSORIFY)_"
    r"|(ONEDNN|DNNL|MKLDNN|CUBLAS|CUBLASLT|CUDNN|MIOPEN|HIPBLASLT|NVIDIA_TF32|DISABLE_ADDMM)_"
)
# These name places, logs, or one process among those of a job.
_IDLE_VARIABLE = re.compile(r"_(DIR|PATH|FILE|HOME|TRACE)$|_LOGS|TORCHELASTIC_|_NCCL_|TEST_CURRENT")
_IDLE_OPTIONS = {"base_dir", "debug_dir_root", "log_file_name", "compile_threads", "job_id"}


@functools.cache
def _getters(for_tracing: bool) -> list[Callable[[], Any]]:
    names = [x for x in sorted(vars(_C)) if _GETTER.fullmatch(x) and not _NO_SETTING.search(x)]
    found = [getattr(_C, x) for x in names if bool(_ONLY_FOR_TRACING.search(x)) is for_tracing]
    # Pybind's functions give their signature, and are slow to refuse a call.
    takes_arguments = lambda getter: re.match(r"\w+\([^)]", getter.__doc__ or "")
    return [x for x in found if not takes_arguments(x) and _read(x) != TypeError.__name__]


def _read(getter: Callable[[], Any]) -> str:
    try:
        return repr(getter())
    except Exception as error:  # some refuse once both an old and a new name have been set
        return type(error).__name__


@required()
def kernel_settings() -> list[Any]:
    """Return the settings on which the types and the values of ATen's results depend."""
    casting = filter(torch.is_autocast_enabled, _C._autocast_supported_devices())
    variables = (x for x in os.environ if _VARIABLE.match(x) and not _IDLE_VARIABLE.search(x))
    return [
        torch.compiler.config.cache_key_tag,
        [(device, torch.get_autocast_dtype(device)) for device in casting],
        [_C._get_fp32_precision_getter(*each) for each in _PRECISIONS],
        [*map(_read, _getters(for_tracing=False))],
        sorted((name, os.environ[name]) for name in variables),
    ]


@required()
def tracing_settings() -> list[Any]:
    """Return the further settings on which traced graphs depend, apart from `configuration`."""
    einsum: Any = torch.backends.opt_einsum
    return [
        [*map(_read, _getters(for_tracing=True))],
        str(_C._dispatch_tls_local_include_set()),
        str(_C._dispatch_tls_local_exclude_set()),
        # An `autocast` block inside the graph may leave its dtype to these.
        [*map(torch.get_autocast_dtype, _C._autocast_supported_devices())],
        torch.get_default_device(),
        (einsum.is_available(), einsum.enabled, einsum.strategy),
    ]


def is_configuration(module: Any) -> bool:
    return issubclass(type(module), ConfigModule)


@required()
def configuration(module: Any) -> Iterator[tuple[str, Any]]:
    """Yield the options of one of torch's `config` modules."""
    read = module.__getattr__  # `getattr` would fail first, which is slow
    for name, entry in module._config.items():
        is_idle = name in _IDLE_OPTIONS or getattr(entry, "deprecated", False)
        if not (is_idle or entry.alias or entry.hide):
            yield name, read(name)


@required()
def runs_users_code_in_tracing(module: torch.fx.GraphModule) -> bool:
    """Return whether a mode, a transform or a hook would take part in tracing `module`."""
    modes = torch.overrides._get_current_function_mode_stack()
    ddp = getattr(torch._guards.TracingContext.try_get(), "ddp_optimizer_ctx", None)
    saving_hooks = _C._autograd._top_saved_tensors_default_hooks(True) or ()
    tables = vars(sys.modules["torch.nn.modules.module"]).items()
    subgraphs = [*module.modules()][1:]  # tracing calls them as modules
    return bool(
        any(type(mode) is not DeviceContext for mode in modes)
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or ddp
        or any(isinstance(hook, torch.fx.GraphModule) for hook in saving_hooks)  # they are inlined
        or (subgraphs and any(x for name, x in tables if re.fullmatch("_global_.*_hooks", name)))
        or any("_checkpoint_context_fn" in getattr(each, "meta", ()) for each in module.modules())
        or _functorch_config.joint_custom_pass
    )


def casts_in_backward() -> bool:
    """Return whether backward passes are traced under an autocast of their own."""
    return not isinstance(_functorch_config.backward_pass_autocast, str)


# Their functions call back into the user's program, or look things up in tables of this process.
STATEFUL_MODULES = ("torch._dynamo", "torch._higher_order_ops", "torch.distributed")
