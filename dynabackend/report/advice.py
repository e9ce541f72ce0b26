"""Suggests what a user could change, for each reason that the compiler gives."""

from __future__ import annotations

from dynabackend.graph.graph import Node

# The first entry whose phrase occurs in the reason applies.
_FOR_BOUNDARIES = {
    "it is an output": "",
    "it is an input's new value": "",
    "saved for backward": "call under torch.no_grad() if you need no gradients",
    "matrix product": "elementwise ops fuse after a product, and anything around a narrow one",
    "reads it from memory": "kernels end where a call into ATen begins",
    "in-place op": "use the out-of-place form of that op",
    "piece by piece": "torch.where and gathers fuse, while scatters, scans and long joins do not",
    "need it whole": "reductions share a kernel when they run along the same dims",
    "the quickest": "nothing: storing it is the faster choice",
    "share its pass": "nothing: storing it is the faster choice",
    "several uses": "nothing: storing it is the faster choice",
    "shares no loop": "reductions share a kernel when they run over the same sizes",
    "frozen parameters": "",
    "large enough": "nothing: splitting here bounds compile time",
}
_FOR_FALLBACKS = {
    "failed with": "this is a bug in dynabackend; the option strict=True gives its traceback",
    "depends on data": "keep shapes fixed, with torch.where or a mask, to fuse across it",
    "no kernels are generated": "use a real dtype on a CPU or CUDA device",
    "not a plain strided tensor": "pass a dense tensor: to_dense(), resolve_conj(), resolve_neg()",
    "different devices": "move the operands to one device first",
    "copies between devices": "move the tensor before the compiled function",
}


def for_boundary(reason: str) -> str:
    return _look_up(_FOR_BOUNDARIES, reason, "")


def for_fallback(node: Node) -> str:
    if node.binds:
        return _FOR_FALLBACKS["depends on data"]
    if _is_seeded(node):
        return "nothing: ATen draws the numbers, so that a seed gives eager's"
    if getattr(node.op, "namespace", "aten") not in ("aten", "prims", "higher_order"):
        return "give the op a decomposition with dynabackend.register_decomposition"
    return _look_up(_FOR_FALLBACKS, node.reason, "write it with ops that fuse, if it takes long")


def _is_seeded(node: Node) -> bool:
    return any(tag.name == "nondeterministic_seeded" for tag in getattr(node.op, "tags", ()))


def _look_up(table: dict[str, str], reason: str, default: str) -> str:
    return next((advice for phrase, advice in table.items() if phrase in reason), default)
