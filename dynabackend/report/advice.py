"""Suggests what a user could change, for each reason that the compiler gives."""

from __future__ import annotations

import enum
import re
from collections.abc import Mapping
from typing import Any

from dynabackend.graph.graph import Node
from dynabackend.importing.reinplacing import InPlace
from dynabackend.runtime.draws import is_draw
from dynabackend.torch_api import ops
from dynabackend.torch_api.dynamo import RECOMPILE_LIMIT


class Advice(enum.StrEnum):
    """All that a report may advise. A test follows each member, and sees the problem go.

    Those that start with "nothing" say why no change would help.
    """

    # For an op that is left to ATen.
    DECOMPOSE = "give the op a formula of ops that fuse, with dynabackend.register_decomposition"
    OUT_OF_PLACE = "write the update with torch's own in-place ops, in place of the custom op"
    FIXED_SHAPE = "keep the shape with torch.where: d[mask].sum() is torch.where(mask, d, 0).sum()"
    FIXED_BINS = "if the values are small integers, count them with bincount and a minlength"
    PASS_INDEX = "if the counts stay the same, repeat an arange once, outside, and index with that"
    WHERE = "if both branches are cheap, compute both and choose with torch.where"
    FIXED_TRIPS = "if a number of steps always suffices, take that many in a for loop"
    FUSING_STEP = "move the op that is named out of the step, and apply it to all steps at once"
    PLAIN_VIEW = "use slices, view, expand or unfold in place of as_strided"
    CONVERT_FIRST = "convert the tensor to a usual dtype once, before the compiled function"
    MOVE_OUTSIDE = "move the tensor to its device outside the compiled function"
    NO_EFFECT = "move that print, assertion or other effect out of the compiled function"
    EVAL = "if this is dropout in inference, call eval() on the model. Training needs the draw"
    UNORDERED = "if the last bits may vary, turn torch.use_deterministic_algorithms off"
    DISABLE = (
        "move that part into a function under torch.compiler.disable, and the rest is compiled"
    )
    REPORT = "this is a bug in dynabackend; the option strict=True gives its traceback"
    EAGERS_NUMBERS = "nothing: ATen draws the numbers, so that a seed gives eager's"
    LIBRARY = "nothing: a tuned library, or a kernel of your own, does this work"
    QUICKER = "nothing: ATen's kernel is the quicker one here"
    # For a value that is stored.
    NO_GRAD = "call under torch.no_grad() if you need no gradients"
    NO_BUDGET = 'pass options={"memory_budget": 0}, which recomputes it and may take longer'
    FREEZE = 'if they never change, pass options={"freeze": True}, which computes it once'
    REDUCE_INSIDE = "move the code that reduces it into the compiled function"
    ONE_SIDE = "remove that break, or make the matrix and reduce it on the same side of it"
    REDUCE_IN_CALLEE = "remove the breaks in that caller, or reduce it before it is returned"
    IN_CHUNKS = "if its rows are independent, call the compiled function on a few of them at a time"
    REDUCE_PIECES = "reduce each piece before you join them"
    SET_BY_MASK = "set those elements with torch.where on a mask, such as a comparison of aranges"
    CHECKPOINT = "nothing removes it, but torch.utils.checkpoint frees it until the backward pass"
    PROPORTIONAL = "nothing: it is not much larger than what it is made from"
    # For a graph break.
    BRANCH_ON_TENSORS = "choose with torch.where or torch.cond, in place of `if`"
    FULLGRAPH = "pass fullgraph=True, under which Dynamo traces values that depend on data"
    RAISE_LIMIT = f"raise {RECOMPILE_LIMIT}, or pass fewer kinds of argument"
    MOVE_LINE = "move that line out of the compiled function, or write it with tensor ops"


_BY_OP = {
    r"^cond$": Advice.WHERE,
    r"^while_loop": Advice.FIXED_TRIPS,
    r"\.as_strided": Advice.PLAIN_VIEW,
    r"\._?unique": Advice.FIXED_BINS,
    r"\.repeat_interleave": Advice.PASS_INDEX,
    r"\._?(assert|print)|^print": Advice.NO_EFFECT,
    r"\._?(fft_|linalg_|cholesky|lu_|ormqr|geqrf|triangular_solve|mkldnn_|cudnn_)": Advice.LIBRARY,
    r"c10d|^triton_kernel": Advice.LIBRARY,
}
_BY_REASON = {
    "failed with": Advice.REPORT,
    "quicker|as quick|is faster|little to gain|large enough to fill": Advice.QUICKER,
    "its body|a step ": Advice.FUSING_STEP,
    "other mutating ops": Advice.OUT_OF_PLACE,
    r"no kernels are generated for torch\.": Advice.CONVERT_FIRST,
    r"(different|between) devices|another device|generated for \w+ tensors": Advice.MOVE_OUTSIDE,
    "deterministic algorithms": Advice.UNORDERED,
}
FOR_BOUNDARIES = {"saved for backward": Advice.NO_GRAD, "in-place op": Advice.OUT_OF_PLACE}
FOR_BREAKS = {
    "Data-dependent branching": Advice.BRANCH_ON_TENSORS,
    r"Tensor\.item\(\)|Dynamic shape operator|Data dependent operator": Advice.FULLGRAPH,
    "(?i)recompile.?limit": Advice.RAISE_LIMIT,
    "": Advice.MOVE_LINE,
}
FOR_PIECES = {
    "^(cat|stack)$": Advice.REDUCE_PIECES,
    "scatter$|^(index_put|index_fill|copy)$": Advice.SET_BY_MASK,
    "": Advice.IN_CHUNKS,
}


def for_fallback(node: Node) -> Advice:
    op = called_op(node)
    if op is not node.op and (ops.is_mutating(op) or ops.has_effects(op)):
        own = Advice.OUT_OF_PLACE if ops.is_mutating(op) else Advice.NO_EFFECT
        return look_up(_BY_OP, str(op)) or own
    if is_draw(op, node.args if op is node.op else (), node.kwargs):
        is_mask = re.search(r"\.(bernoulli\.p|native_dropout)", str(op))
        return Advice.EVAL if is_mask else Advice.EAGERS_NUMBERS
    is_torchs = getattr(op, "namespace", "") == "aten"
    return (
        look_up(_BY_REASON, node.reason)
        or look_up(_BY_OP, node.op_name)
        or (Advice.FIXED_SHAPE if node.binds and is_torchs else None)
        or (Advice.DECOMPOSE if isinstance(op, ops.OpOverload) else Advice.LIBRARY)
    )


def called_op(node: Node) -> Any:
    """Return the op that the user's program has where tracing has put a wrapper around it."""
    is_wrapper = isinstance(node.op, ops.HigherOrderOperator | InPlace)
    inner = (x for x in node.args[:2] if is_wrapper and isinstance(x, ops.OperatorBase))
    return next(inner, node.op)


def for_matrix_in_aten(node: Node) -> Advice:
    advice = for_fallback(node)
    is_custom = getattr(node.op, "namespace", "aten") not in ("aten", "prims", "higher_order")
    return advice if advice is Advice.FIXED_SHAPE or is_custom else Advice.IN_CHUNKS


def look_up(table: Mapping[str, Advice], text: str) -> Any:
    """Return the advice of the first pattern that occurs in the text, or None."""
    return next((advice for pattern, advice in table.items() if re.search(pattern, text)), None)
