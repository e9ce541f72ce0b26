"""Private parts of tensors, modules, autograd and dispatch modes. None of them loads Dynamo."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef

from dynabackend.torch_api import reader, require, required

with required():
    from torch._dispatch.python import enable_python_dispatcher
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
    from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense
    from torch._prims_common import suggest_memory_format as memory_format_of
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
    from torch.nn.attention import _cur_sdpa_kernel_backends as enabled_attention_kernels
    from torch.utils import _pytree
    from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
    from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
    from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

    keystr, tree_flatten_with_path = _pytree.keystr, _pytree.tree_flatten_with_path
    tree_map_only = _pytree.tree_map_only
    _C: Any = torch._C
    empty_on_cpu = _C._dynamo.guards._empty_strided_cpu
    reinterpret = _C._dynamo.guards._reinterpret_tensor  # `as_strided`, unknown to autograd
    is_zero_tensor = torch.Tensor._is_zerotensor  # all zeros, with no memory
    has_storage = _C._has_storage  # the wrappers of `torch.func` have none
    copy_all = torch._foreach_copy_
    increment_versions = _C._increment_version
    storage_use_count = _C._storage_Use_Count  # takes a `storage_handle`
    set_grad_enabled, is_any_autocast_enabled = _C._set_grad_enabled, _C._is_any_autocast_enabled
    enter_autocast, exit_autocast = torch.amp._enter_autocast, torch.amp._exit_autocast
    active_fake_mode = partial(_C._get_dispatch_mode, _C._TorchDispatchModeKey.FAKE)
    are_transforms_active = _C._are_functorch_transforms_active
    is_batched = _C._functorch.is_legacy_batchedtensor
    _VMAP_MODE = _C.DispatchKeySet(_C._parse_dispatch_key("VmapMode"))
    backward_keeps_graph = _C._autograd._get_current_graph_task_keep_graph
    _will_execute = _C._will_engine_execute_node
    saved_tensor_hooks = _C._autograd._top_saved_tensors_default_hooks
    ProfilerEvent, spin_on_gpu = _C._profiler._RecordFunctionFast, torch.cuda._sleep
    output_metadata = reader(_C._FunctionBase, "_input_metadata")  # takes a function's `ctx`

version_of, base_of = reader(torch.Tensor, "_version"), reader(torch.Tensor, "_base")
storage_handle = reader(torch.UntypedStorage, "_cdata")
dual_level = partial(reader(forward_ad, "_current_level"), forward_ad)  # -1 outside forward mode
(PROFILER_FLAG,) = require(torch.autograd.profiler, "_is_profiler_enabled")

# The names of a module's attributes.
PARAMETERS, BUFFERS, SUBMODULES = require(torch.nn.Module(), "_parameters", "_buffers", "_modules")
HOOK_TABLES = PRE_HOOKS, _ = require(torch.nn.Module(), "_forward_pre_hooks", "_forward_hooks")
COMPILED_CALL, LOADER = require(torch.nn.Module, "_compiled_call_impl", "_load_from_state_dict")
RNN_CACHE_PREFIX, EXPORT_RECORDS = "_flat_weight", ("_in_spec", "_out_spec", "range_constraints")
GLOBAL_HOOK_TABLES = require(torch.nn.modules.module, *(f"_global{name}" for name in HOOK_TABLES))


def storage_of(tensor: torch.Tensor) -> StorageWeakRef:
    """Return a key that is equal for the tensors of one storage, and keeps no memory alive."""
    return StorageWeakRef(tensor.untyped_storage())


def backward_reaches(node: Any) -> bool:
    """Return whether the running backward pass uses the gradient that goes to an autograd node."""
    try:
        return _will_execute(node)
    except RuntimeError:  # it does not answer for a leaf whose gradient `autograd.grad` returns
        return True


@contextmanager
def outside_vmap() -> Iterator[None]:
    """Step out of the vmap around a batched backward pass, which refuses random ops."""
    with _C._ExcludeDispatchKeyGuard(_VMAP_MODE), ExitStack() as stack:
        if are_transforms_active():
            stack.enter_context(temporarily_clear_interpreter_stack())
        yield


@contextmanager
def restoring_modes() -> Iterator[None]:
    """Leave the modes that a failing graph has entered. It has `with` blocks as plain calls."""
    has_gradients, has_tangents = torch.is_grad_enabled(), _C._is_fwd_grad_enabled()
    depth = _C._functorch.get_dynamic_layer_stack_depth()
    allows_hooks = _C._autograd._saved_tensors_hooks_is_enabled()
    try:
        yield
    except BaseException:
        while _C._functorch.get_dynamic_layer_stack_depth() > depth:
            transform = _C._functorch.peek_interpreter_stack().key().name.lower()
            getattr(_C._functorch, f"_{transform}_decrement_nesting")()
        if dual_level() < 0:  # a graph enters forward mode without counting it there
            with suppress(RuntimeError):
                _C._exit_dual_level(level=0)
        if allows_hooks:
            _C._autograd._saved_tensors_hooks_enable()
        set_grad_enabled(has_gradients)
        _C._set_fwd_grad_enabled(has_tangents)
        raise
