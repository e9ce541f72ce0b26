"""Private parts of AOTAutograd's tracing and partitioning, which are slow to import."""

from functools import partial

from dynabackend.torch_api import require, required
from dynabackend.torch_api.wrappers import OutputType, ViewAndMutationMeta, from_tracing

with required():
    from torch._dynamo.backends.common import aot_autograd
    from torch._dynamo.exc import TorchDynamoException, exceptions_allowed_to_be_fallback
    from torch._functorch import config, partitioners
    from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
    from torch._functorch.aot_autograd import aot_module_simplified
    from torch._functorch.partitioners import must_recompute
    from torch._guards import TracingContext, detect_fake_mode, tracing
    from torch._inductor import config as inductor_config

    is_primal, is_tangent = partitioners._is_primal, partitioners._is_tangent
    extract_forward_and_backward = partitioners._extract_fwd_bwd_modules

require(partitioners, "default_partition", "cleanup_recompute_tags", "force_save_bw_mutation_src")
require(partitioners, "has_recomputable_ops", "has_recomputable_rng_ops", "functionalize_rng_ops")
require(config, "activation_memory_budget", "force_non_lazy_backward_lowering")
# For these errors of a backend, Dynamo starts again or breaks the graph.
HANDLED_BY_DYNAMO = (TorchDynamoException, *exceptions_allowed_to_be_fallback)
REGION_BUDGET = "_region_activation_memory_budget"  # a key of a node's custom metadata
# Outside this context FX drops unused random draws, and later ones differ from eager's.
keeping_random_draws = partial(inductor_config.patch, fallback_random=True)
traced_metadata = partial(from_tracing, "fw_metadata")  # of the graph now being compiled
