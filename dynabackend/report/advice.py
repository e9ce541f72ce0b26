"""Suggests what a user could change, for each reason that the compiler gives."""

from __future__ import annotations

from dynabackend.graph.graph import Node
from dynabackend.graph.source_lines import SourceLine
from dynabackend.report.findings import Cause, place_of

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
    "max-autotune": "nothing: its trial is in this report",
    "failed with": "this is a bug in dynabackend; the option strict=True gives its traceback",
    "its body calls": "write the step with ops that fuse, so that the whole loop is one kernel",
    "depends on data": "keep shapes fixed, with torch.where or a mask, to fuse across it",
    "no kernels are generated": "use a real dtype on a CPU or CUDA device",
    "not a plain strided tensor": "pass a dense tensor: to_dense(), resolve_conj(), resolve_neg()",
    "different devices": "move the operands to one device first",
    "copies between devices": "move the tensor before the compiled function",
}
_DECOMPOSE = "give the op a decomposition with dynabackend.register_decomposition"

# The tests make each of these changes, and check that the matrix is then gone.
IN_CHUNKS = "if its rows are independent, call the compiled function on a few of them at a time"
PROPORTIONAL = "nothing: it is not much larger than what it is made from"
_WITHOUT_BUDGET = 'pass options={"memory_budget": 0}, which recomputes it and may take longer'
IN_BUDGET = Cause("storing it is the quickest, and it fits the memory budget", _WITHOUT_BUDGET)
SAVED_IN_BUDGET = Cause("it is saved for backward, within the memory budget", _WITHOUT_BUDGET)
SAVED = Cause(
    "it is saved for backward",
    "nothing removes it, but torch.utils.checkpoint frees it until the backward pass",
    can_change=False,
)
BESIDE_PRODUCT = Cause(
    "a matrix product, convolution or attention writes or reads it", PROPORTIONAL, can_change=False
)
FROM_PARAMETERS = Cause(
    "each call computes it again from parameters alone",
    'if they never change, pass options={"freeze": True}, which computes it once and keeps it',
)
RETURNED = Cause("it is returned", "move the code that reduces it into the compiled function")


def across_break(line: SourceLine) -> Cause:
    place = place_of(line)
    return Cause(
        f"it is still needed after the graph break at {place}",
        f"remove that break, or make the matrix and reduce it on the same side of {place}",
    )


def into_broken_caller(function: str, line: SourceLine) -> Cause:
    return Cause(
        f"{function} returns it to {place_of(line)}, which a graph break keeps out of this graph",
        f"remove the breaks in that caller, or move the code that reduces it into {function}",
    )


def for_matrix_in_aten(node: Node, op: str) -> str:
    if node.binds and op in ("index", "masked_select"):
        return "keep its shape with torch.where: d[mask].sum() is torch.where(mask, d, 0).sum()"
    if op in ("sort", "argsort", "kthvalue"):
        return f"if you need only a few of each row's extremes, use topk. Otherwise, {IN_CHUNKS}"
    if _is_custom(node):
        return f"{_DECOMPOSE}. Otherwise, {IN_CHUNKS}"
    return IN_CHUNKS


def for_assembled_matrix(op: str) -> str:
    if op in ("cat", "stack"):
        return "reduce each piece before you join them"
    if op.endswith("scatter") or op in ("index_put", "index_fill", "copy"):
        return "set those elements with torch.where on a mask, such as a comparison of aranges"
    return IN_CHUNKS


def for_boundary(reason: str) -> str:
    return _look_up(_FOR_BOUNDARIES, reason, "")


def for_fallback(node: Node) -> str:
    if node.binds:
        return _FOR_FALLBACKS["depends on data"]
    if _is_seeded(node):
        return "nothing: ATen draws the numbers, so that a seed gives eager's"
    if _is_custom(node):
        return _DECOMPOSE
    return _look_up(_FOR_FALLBACKS, node.reason, "write it with ops that fuse, if it takes long")


def _is_custom(node: Node) -> bool:
    return getattr(node.op, "namespace", "aten") not in ("aten", "prims", "higher_order")


def _is_seeded(node: Node) -> bool:
    return any(tag.name == "nondeterministic_seeded" for tag in getattr(node.op, "tags", ()))


def _look_up(table: dict[str, str], reason: str, default: str) -> str:
    return next((advice for phrase, advice in table.items() if phrase in reason), default)
