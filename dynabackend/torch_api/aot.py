"""Private parts of AOTAutograd."""

from collections.abc import Collection
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from dynabackend.torch_api import require, required

with required():
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch import config, partitioners
    from torch._functorch._aot_autograd import runtime_wrappers
    from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
    from torch._functorch._aot_autograd.schemas import OutputType, ViewAndMutationMeta
    from torch._functorch.aot_autograd import aot_module_simplified
    from torch._functorch.partitioners import must_recompute
    from torch._guards import TracingContext, detect_fake_mode, tracing
    from torch._inductor import config as inductor_config

    is_primal, is_tangent = partitioners._is_primal, partitioners._is_tangent
    extract_forward_and_backward = partitioners._extract_fwd_bwd_modules
    _mark: Any = getattr(runtime_wrappers, "maybe_mark_dynamic_helper", None) or (
        runtime_wrappers.mark_dynamo_propagated_dynamic_indices
    )

require(partitioners, "default_partition", "cleanup_recompute_tags", "force_save_bw_mutation_src")
require(partitioners, "has_recomputable_ops", "has_recomputable_rng_ops", "functionalize_rng_ops")
require(config, "activation_memory_budget", "force_non_lazy_backward_lowering")
# An attribute of a result that tells later graphs which dims vary, which saves a recompilation.
_mark(_probe := SimpleNamespace(), {0})
(VARYING_DIMS,) = vars(_probe)
REGION_BUDGET = "_region_activation_memory_budget"  # a key of a node's custom metadata
BOXED_FLAG = "_boxed_call"  # set on a function that takes its arguments as one list
# Outside this context FX drops unused random draws, and later ones differ from eager's.
keeping_random_draws = partial(inductor_config.patch, fallback_random=True)


@required()
def from_tracing(name: str) -> Any:
    """Return an attribute of the current `TracingContext`, or None if there is no context."""
    return getattr(context, name) if (context := TracingContext.try_get()) else None


traced_metadata = partial(from_tracing, "fw_metadata")  # of the graph now being compiled
has_trial_run = partial(from_tracing, "fakify_first_call")  # DDP's, with fake tensors


@required()
def compiled_function(earlier: Collection[type]) -> Any:
    """Return the `autograd.Function` of the training graph that was traced last.

    Only closures refer to it, so it is found among the subclasses that are not in `earlier`.
    """
    for function in reversed(torch.autograd.Function.__subclasses__()):
        if function not in earlier and hasattr(function, "compiled_fw"):
            require(function, "metadata", "maybe_subclass_metadata")
            return function
    raise AttributeError("no new subclass of autograd.Function has the attribute 'compiled_fw'")
