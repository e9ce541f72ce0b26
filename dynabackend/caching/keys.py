"""The keys of entries. Each covers all that its entry depends on, or else there is no entry."""

from __future__ import annotations

import hashlib
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import fx

import dynabackend
import dynabackend_codegen
from dynabackend.caching import torch_state
from dynabackend.caching.graph_format import GraphWriter, StoredGraph
from dynabackend.caching.names import NotStorable
from dynabackend.calling.wrapping import is_module_state
from dynabackend.graph.traced import nodes_in
from dynabackend.importing.signature import is_plain
from dynabackend.options import Options
from dynabackend.targets.selection import targets_for
from dynabackend.torch_api import core, modules, registrations, settings
from dynabackend.torch_api.ops import HigherOrderOperator, overloads_of, schema_of
from dynabackend.torch_api.saving import TRITON_CALLS
from dynabackend.torch_api.shape_effects import KnownSizes
from dynabackend.torch_api.wrappers import has_trial_run
from dynabackend_codegen.cache import source_digest

_PYTHONS_MODULES = ("builtins", "math", "operator")
# The names of the functions by which a graph turns on autocast, gradients or a transform.
_CASTING = re.compile("autocast")
_TRANSFORMING = re.compile("functorch|vmap|forward_ad|dual|fwd_grad")


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode(errors="surrogatepass")).hexdigest()


# Read on import, since the files may be upgraded while a process goes on running the old ones.
SOFTWARE = digest(
    source_digest(dynabackend.__path__[0]),
    source_digest(dynabackend_codegen.__path__[0]),
    str(torch.__version__),
    torch.version.git_version,
    sympy.__version__,
    sys.version_info[:2],
)


def code_key(graph: StoredGraph, options: Options) -> str | None:
    """Return a key for the software and hardware of a graph's kernels, if they can be stored."""
    targets = filter(None, map(targets_for(options), graph.reader.devices))
    identities = [target.identity for target in targets]
    return None if None in identities else digest(SOFTWARE, identities)


def program_key(graph: StoredGraph, options: Options, *facts: Any) -> str | None:
    _refuse_changed_ops()
    code, whole = code_key(graph, options), (graph.text, graph.role, graph.frozen)
    return code and digest(code, whole, facts, options, settings.kernel_settings())


def trace_key(
    module: fx.GraphModule,
    written: GraphWriter,
    examples: Sequence[Any],
    options: Options,
    sizes: KnownSizes,
) -> str:
    """Return the key of the ATen graphs that Dynamo's graph is traced to.

    The entry itself holds the state of torch's modules, since tracing imports some of them.
    """
    if written.has_tensors or has_trial_run() or settings.runs_users_code_in_tracing(module):
        raise NotStorable("tracing would use more than the graph and its inputs")
    _refuse_changed_ops()
    for target, name in written.named.items():
        _refuse_unknown_code(target, name)
    placeholders = module.graph.find_nodes(op="placeholder")
    storages: dict[Any, int] = {}
    inputs = [_input(node, x, storages) for node, x in zip(placeholders, examples, strict=True)]
    tensors = [x for x in examples if isinstance(x, torch.Tensor)]
    # What a training graph saves for its backward pass depends on sizes and on the machine.
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    # A graph may name a kind of device, and leave the choice to the current one.
    values = (node.meta.get("example_value") for node in nodes_in(module))
    devices = sorted({x.device for x in values if isinstance(x, torch.Tensor)}, key=str)
    return digest(
        SOFTWARE,
        written.text,
        inputs,
        [*_custom_calls(module, " ".join(written.named.values()))],
        options,
        [(device, _hardware(device, options)) for device in devices],
        settings.kernel_settings(),
        settings.tracing_settings(),
        registrations.effects_of_aten(),
        sizes.description(),
        sorted(sizes.hints.items()) if trains else None,
    )


def _hardware(device: torch.device, options: Options) -> Any:
    target = targets_for(options)(device)
    return target and (target.machine if device.type == "cpu" else target.identity)


def _refuse_changed_ops() -> None:
    """Nobody has registered a lowering or a decomposition if the ops are not imported yet."""
    if (ops := sys.modules.get("dynabackend.ops")) and not ops.is_unchanged():
        raise NotStorable("a lowering or a decomposition of the user's may take part")


def _refuse_unknown_code(target: Any, name: str) -> None:
    """Let through only what does the same wherever the versions of torch and Python are equal."""
    module = name.partition(":")[0]
    if isinstance(target, HigherOrderOperator):
        is_known = module.startswith("torch.") and TRITON_CALLS not in name
    else:
        is_known = modules.is_watched(module) or module.lstrip("_") in _PYTHONS_MODULES
        is_known &= not module.startswith(settings.STATEFUL_MODULES)
    if not is_known:
        raise NotStorable(f"the graph calls {name}, whose code may change")


def _custom_calls(module: fx.GraphModule, names: str) -> Iterator[Any]:
    """Yield all that tracing learns of each custom op, if it runs none of their rules.

    Their fake rules have left their results in the graph. `names` are those of its functions.
    """
    casts = core.is_any_autocast_enabled() or settings.casts_in_backward() or _CASTING.search(names)
    idle_rules = ("FuncTorch",) if casts else ("FuncTorch", "Autocast")
    may_train = torch.is_grad_enabled() or "set_grad_enabled" in names
    for node in nodes_in(module):
        target: Any = node.target
        if not (ops := overloads_of(target)) or registrations.is_torchs(target):
            continue
        seen = [each.meta.get("example_value") for each in (node, *node.all_input_nodes)]
        values = core.tree_leaves(seen)
        needs_gradients = any(getattr(x, "requires_grad", False) for x in values)
        if (
            "example_value" not in node.meta
            or (needs_gradients and may_train)
            or _TRANSFORMING.search(names)
            # The op itself is run on constants, and its result then stands in the trace.
            or any(getattr(x, "constant", None) is not None for x in values[:1])
            or any(map(torch_state.is_in_a_table, (target, *ops)))
            or any(not x.startswith(idle_rules) for op in ops for x in registrations.rules_of(op))
        ):
            raise NotStorable(f"tracing runs code that is registered for {target}")
        facts = [(str(schema_of(op)), op.tags, registrations.effect_of(op)) for op in ops]
        yield facts, [*map(_traced, values)]


def _input(placeholder: fx.Node, example: Any, storages: dict[Any, int]) -> Any:
    traced = placeholder.meta.get("example_value")
    if isinstance(example, torch.SymInt) and isinstance(traced, torch.SymInt):
        return str(traced)
    is_real = isinstance(example, torch.Tensor) and is_plain(example) and not core.is_fake(example)
    if not (is_real and isinstance(traced, torch.Tensor)):
        raise NotStorable(f"{placeholder.name} is not a plain tensor that Dynamo has seen")
    storage = storages.setdefault(core.storage_of(example), len(storages))
    is_view = core.base_of(example) is not None
    flags = (example.requires_grad, example.is_leaf, example.is_inference(), is_view)
    has_gradient = example.requires_grad and example.is_leaf
    gradient = getattr(example, "grad_dtype", None) if has_gradient else None
    state = (type(example), is_module_state(placeholder, example))
    return _traced(traced), storage, flags, gradient, state


def _traced(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return str(value)
    if not is_plain(value):
        raise NotStorable(f"a custom op takes or gives a {type(value).__name__}")
    return str((value.shape, value.stride(), value.storage_offset(), value.dtype, value.device))
