"""Private parts of torch's saved functions and cache artifacts, and of rebuilding graphs."""

import inspect
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from dynabackend.torch_api import required

with required():
    from torch._dynamo.aot_compile_types import SerializableCallable
    from torch._dynamo.guards import CheckFunctionManager
    from torch.compiler._cache import CacheArtifactManager
    from torch.fx._lazy_graph_module import _LazyGraphModule as LazyGraphModule
    from torch.utils._sympy import functions as size_functions

    TensorBase = torch._C.TensorBase

# How the names of the ops start that find a user's Triton kernel in a table of this process.
TRITON_CALLS = "ops.higher_order.triton_kernel_wrapper"


@required()
def leave_out_unsavable_guards() -> None:
    """Extend the guard filter of the `aot_compile` that is calling the backend.

    Torch means to leave out the guards on identities, which no other process can check. It misses
    those inside other guards and those on local classes, and then refuses to save the function.
    """
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    caller = next((x for x in frames if x.f_code.co_name == "aot_compile_fullgraph"), None)
    if caller is None:
        return
    hooks = caller.f_locals["hooks"]
    usual, refused = (
        hooks.guard_filter_fn,
        CheckFunctionManager.UNSUPPORTED_SERIALIZATION_GUARD_TYPES,
    )

    def stricter(entries: Sequence[Any]) -> list[bool]:
        hooks.guard_filter_fn = usual  # for the calls that are compiled as usual
        classes = [f"type({x.orig_guard.name})" for x in entries if x.orig_guard._unserializable]
        return [
            is_kept
            and {x.guard_type, *x.derived_guard_types}.isdisjoint(refused)
            and not (x.orig_guard._unserializable or any(c in x.orig_guard.name for c in classes))
            for is_kept, x in zip(usual(entries), entries, strict=True)
        ]

    hooks.guard_filter_fn = stricter


@required()
def record_artifact(key: str, content: bytes) -> None:
    """Have `torch.compiler.save_cache_artifacts` carry `content`.

    It travels as one of AOTAutograd's entries. A type of our own would make torch reject the whole
    archive in a process that loads it before it has imported this package.
    """
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCacheArtifact

    CacheArtifactManager.record_artifact(AOTAutogradCacheArtifact.type(), key, content)


@required()
def artifact_folder(key: str) -> Path:
    """Return where `torch.compiler.load_cache_artifacts` puts what was recorded under `key`."""
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache

    return Path(AOTAutogradCache._get_tmp_dir_for_key(key))


@required()
def values_in_tracing(size: Any) -> dict[Any, Any]:
    """Return the value of each symbol that does not depend on data, in the world of `size`."""
    return size.node.shape_env.backed_var_to_val
