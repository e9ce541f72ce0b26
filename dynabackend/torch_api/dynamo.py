"""Private parts of Dynamo."""

from functools import partial
from typing import Any

from dynabackend.torch_api import reader, require, required
from dynabackend.torch_api.symbols import assume, expr_of

with required():
    from torch import _TorchCompileWrapper as CompileWrapper
    from torch._dynamo import convert_frame, eval_frame, external_utils, pgo
    from torch._dynamo.eval_frame import OptimizedModule, reset_code, set_code_exec_strategy
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX as RESUME_PREFIX
    from torch._dynamo.source import ConstantSource, GlobalStateSource, LocalSource
    from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
    from torch._dynamo.trace_rules import check as is_skipped
    from torch._dynamo.types import FrameAction, FrameExecStrategy
    from torch._functorch import config as functorch_config
    from torch._guards import Guard, TracingContext
    from torch.fx.experimental.symbolic_shapes import DimDynamic, StrictMinMaxConstraint

    current_frame, WRAPPERS_FILE = InstructionTranslator.current_tx, external_utils.__file__

RECOMPILE_LIMIT = "torch._dynamo.config.recompile_limit"
current_stance = partial(reader(eval_frame, "_stance.stance"), eval_frame)
codes_seen = partial(reader(convert_frame, "input_codes.seen"), convert_frame)  # weak references
SIZES_SEEN, _ = require(pgo, "_CODE_STATE", "CodeState")
require(InstructionTranslatorBase, "log_graph_break")
require(convert_frame, "format_error_msg")
INTERNAL_CALLERS = ("torch._", "torch.nn.attention")  # they call `torch.compile` themselves


def hidden_from_dynamo(function: Any) -> Any:
    """Do what `torch.compiler.disable` does, at no cost for each call."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


@required()
def guard_dual_level() -> None:
    """Make Dynamo recompile the current graph when forward-mode autograd is turned on or off."""
    if TracingContext.try_get():
        install_guard(Guard(GlobalStateSource(), GuardBuilder.DUAL_LEVEL))


@required()
def takes_size_guards() -> bool:
    """Return whether a call that fails a new guard on sizes would get a graph of its own.

    A saved function raises instead, and so does a range that was given to `mark_dynamic`.
    """
    fake_mode = getattr(TracingContext.try_get(), "fake_mode", None)
    inputs = (fake_mode.shape_env.tracked_fakes if fake_mode and fake_mode.shape_env else ()) or ()
    constraints = (getattr(x.symbolic_context, "constraint_sizes", None) or () for x in inputs)
    has_range = any(isinstance(c, StrictMinMaxConstraint) for each in constraints for c in each)
    return not (has_range or functorch_config.bundled_autograd_cache)


def new_symbol(env: Any, hint: int | None, is_size: bool) -> Any:
    """Return a symbol for a size or any integer. Without a `hint`, it depends on data."""
    if hint is None:
        unbacked = env.create_unbacked_symint()
        if is_size:
            assume(unbacked >= 0)
        return expr_of(unbacked)
    create = env.create_symbol if is_size else env.create_unspecified_symbol
    return create(hint, ConstantSource(f"n{len(env.var_to_range)}"), DimDynamic.DUCK)


@required()
def uncompiled(module: Any) -> Any:
    return uncompiled(module._orig_mod) if isinstance(module, OptimizedModule) else module


@required()
def import_backend_wrapper() -> None:
    """Import what `torch.compile` puts around any backend, which takes hundreds of modules."""
    from torch._dynamo.repro import after_dynamo
