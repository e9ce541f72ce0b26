"""What has been registered for operators, with the dispatcher and in torch's Python tables."""

import os
import re
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import torch

from dynabackend.torch_api import required

with required():
    from torch._C._dynamo.guards import dict_version
    from torch._library.simple_registry import singleton as _python_rules
    from torch._meta_registrations import _meta_lib_dont_use_me_use_register_meta as _metas
    from torch._ops import OperatorBase, OpOverloadPacket, _higher_order_ops

    # Tracing takes these kernels from Python's tables, so they need no closer look.
    _TORCHS_OWN = {*_metas._op_impls, *(x for x in torch.library._impls if x.startswith("prims/"))}

TORCHS_NAMESPACES = ("aten", "prims", "quantized")

_KERNEL = re.compile(r"^(\w+)(?:\[alias\])?: (?:registered at )?(.*?)(?::\d+)? ::", re.MULTILINE)
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_CUSTOM_OPS_FILE = torch._library.custom_ops.__file__
# Tracing takes an op's result from its fake rule, and calls none of these.
_DEVICE_KEY = re.compile(
    r"CompositeExplicitAutograd\w*|(Sparse|SparseCsr|Quantized|NestedTensor|Mkldnn)?"
    r"(CPU|CUDA|HIP|XPU|MPS|MTIA|HPU|XLA|Meta|PrivateUse1)"
)
# `custom_op` writes these kernels itself. They run the user's code only for a gradient.
_GENERATED_KEYS = ("Autograd", "ADInplaceOrView", "BackendSelect")


def _kernels(name: str) -> list[tuple[str, str]]:
    """Return the dispatch key of each of an op's kernels, with the file that registered it."""
    return _KERNEL.findall(torch._C._dispatch_dump(name))


_harmless: set[str] = set()  # the registrations, when they were last found to be


@required()
def overridden_op() -> str | None:
    """Return one of torch's own ops for which Python code outside torch has registered a rule."""
    for name, entry in list(_python_rules._data.items()):
        if name.startswith("aten::") and (
            entry.fake_impl.kernel or entry.torch_dispatch_rules._data
        ):
            return name
    return next((op.name() for op, _ in overridden_kernels()), None)


@required()
def overridden_kernels() -> list[tuple[Any, str]]:
    """Return each of torch's own ops that has a Python kernel from elsewhere, with its key."""
    registered = set() if torch.library._impls == _harmless else set(torch.library._impls)
    found = []
    for registration in registered - _TORCHS_OWN:
        namespace, name, key = registration.split("/")
        if namespace in TORCHS_NAMESPACES:
            key = key or "CompositeImplicitAutograd"
            file = dict(_kernels(f"{namespace}::{name}")).get(key, "")
            # A rule that comes without a `Library` of its own gets one from `torch.library`.
            if not file.startswith(_TORCH_FOLDER) or file == torch.library.__file__:
                found.append((torch._library.utils.lookup_op(f"{namespace}::{name}"), key))
    if registered and not found:
        _harmless.clear()
        _harmless.update(registered)
    return found


@required()
def rules_of(op: Any) -> set[str]:
    """Return the dispatch keys of a custom op at which tracing may run the user's code.

    Its fake rule is not among them, nor the gradient of an op that `custom_op` has made.
    """
    keys = {
        key
        for key, file in _kernels(op.name()) or [("Unknown", "")]
        if not (_DEVICE_KEY.fullmatch(key) or (key in _GENERATED_KEYS and file == _CUSTOM_OPS_FILE))
    }
    if any(rule_tables_of(op)) or _python_rules.find(op.name()).torch_dispatch_rules._data:
        keys.add("Python")
    return keys


@required()
def effect_of(op: Any) -> Any:
    return _python_rules.find(op.name()).effect.effect


@required()
def effects_of_aten() -> list[tuple[str, Any]]:
    entries = (x for x in list(_python_rules._data.items()) if x[0].startswith("aten::"))
    return sorted((name, x.effect.effect) for name, x in entries if x.effect.effect)


# An op's rules for dispatch keys, for modes and for transforms.
rule_tables_of = attrgetter("py_kernels", "python_key_table", "functorch_table")


@required()
def torchs_ops() -> tuple[list[Any], list[dict[str, Any]]]:
    """Return each of torch's ops that has been looked up, and the tables that gain further ones.

    Whatever has been put in the place of an op is among them.
    """
    is_ours = lambda op: type(op).__module__.startswith("dynabackend.")  # our source is in the key
    ops, tables = [x for x in _higher_order_ops.values() if not is_ours(x)], [_higher_order_ops]
    for namespace in TORCHS_NAMESPACES:
        tables.append(vars(getattr(torch.ops, namespace)))
        for name, packet in list(tables[-1].items()):
            if type(packet) is OpOverloadPacket and packet.__name__ == name:
                tables.append(vars(packet))
                ops += map(tables[-1].get, packet._dir)
            elif callable(packet):
                ops.append(packet)
    return ops, tables


def namespace_of(op: Any) -> str | None:
    """Return the namespace of an op, and None for anything else."""
    if issubclass(type(op), OperatorBase):
        return op.namespace
    return str(op).partition(".")[0] if issubclass(type(op), OpOverloadPacket) else None


def is_torchs(op: Any) -> bool:
    return namespace_of(op) in (*TORCHS_NAMESPACES, "higher_order")
