"""Torch's `scan`, `associative_scan` and `map`, written in terms of our scan operator."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode

from dynabackend.errors import LeftToEager
from dynabackend.graph.traced import likely, nodes_in, tensors_of
from dynabackend.ops.linalg.checks import checks_in, scan_with_checks
from dynabackend.ops.recurrence.bodies import outputs_of, slices_like, split, trace_body
from dynabackend.ops.recurrence.derivatives import ORIGINAL
from dynabackend.ops.recurrence.hoisting import hoist
from dynabackend.ops.recurrence.operators import Tensors, needs_gradient, python_loop, scan
from dynabackend.torch_api import core
from dynabackend.torch_api.core import tree_leaves
from dynabackend.torch_api.loops import while_loop_op
from dynabackend.torch_api.ops import HigherOrderOperator, OpOverload, has_effects, is_mutating
from dynabackend.torch_api.wrappers import without_autocast

Body = Callable[..., Sequence[torch.Tensor]]

_COLUMNS_THAT_FILL_A_GPU = 1 << 16
_SHORTEST_CHUNKED = 256
_LARGEST_BATCHED_STEP = 64 << 10  # steps that carry nothing all run at once, unless each is large


def scanned(
    function: Body,
    carries: Tensors,
    sequences: Tensors,
    captured: Sequence[Any],
    length: Any,
    reverse: bool = False,
) -> tuple[torch.Tensor, ...]:
    """Return the last carries and the stacked outputs of `function`, which is traced just once."""
    values = [*carries, *sequences, *captured]
    if not any(map(core.is_fake, values)) or any(map(core.is_traceable_wrapper_subclass, values)):
        return python_loop(function, carries, sequences, captured, length, reverse)
    examples = [*slices_like(carries, 0), *slices_like(sequences), *captured]
    watch = _GradientWatch()

    def watched(*args: Any) -> Sequence[torch.Tensor]:
        with watch:
            return function(*args)

    body = trace_body(watched, examples)
    if not _is_pure(body):  # a step that is computed again must give the same result
        return python_loop(function, carries, sequences, captured, length, reverse)
    for number, (old, new) in enumerate(zip(carries, outputs_of(body), strict=False)):
        new = new.meta["val"]
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            raise ValueError(
                f"carry {number} of a scan starts as {old.dtype} of shape {list(old.shape)}, "
                f"but a step returns {new.dtype} of shape {list(new.shape)}"
            )
    is_opaque = watch.has_own_gradients and needs_gradient(values)
    if checks_in(body):
        again = lambda step, state: scanned(step, state, sequences, captured, length, reverse)
        results = None if is_opaque else scan_with_checks(body, carries, again)
        return results or python_loop(function, carries, sequences, captured, length, reverse)
    if is_opaque:
        device = values[0].device.type
        dtype, is_on = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        body.meta[ORIGINAL] = torch.autocast(device, dtype, is_on)(function)
    with without_autocast():  # its casts are in the body by now
        if not (carries or is_opaque) and _largest_bytes(body) <= _LARGEST_BATCHED_STEP:
            stacked = torch.vmap(lambda *given: body(*given, *captured))(*sequences)
            return tuple(x.clone(memory_format=torch.contiguous_format) for x in stacked)
        if not is_opaque:
            body, sequences, captured = hoist(body, sequences, captured)
        return scan(body, [*carries], [*sequences], [*captured], length, reverse)


class _GradientWatch(TorchFunctionMode):
    """Notices a function whose gradient is not that of the ops that it runs."""

    has_own_gradients = False

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_hidden = isinstance(function, HigherOrderOperator)
        self.has_own_gradients |= is_hidden or not torch.is_grad_enabled()
        return function(*args, **(kwargs or {}))


def _largest_bytes(body: fx.GraphModule) -> float:
    """Return the size of the largest value that a step makes, if vmap can take all steps."""
    calls = [node for node in body.graph.nodes if node.op == "call_function"]
    if not all(isinstance(x.target, OpOverload) or x.target is operator.getitem for x in calls):
        return math.inf
    values = (x for node in calls for x in tensors_of(node))
    return max((likely(x.numel()) * x.itemsize for x in values), default=0)


def _is_pure(body: fx.GraphModule) -> bool:
    targets = {node.target for node in nodes_in(body)}
    is_random = any(torch.Tag.nondeterministic_seeded in getattr(x, "tags", ()) for x in targets)
    return not (is_random or any(is_mutating(x) or has_effects(x) for x in targets))


def torch_scan(
    function: Any, carries: Tensors, sequences: Tensors, captured: Sequence[Any], **_: Any
) -> tuple[Any, ...]:
    """The function may return None for some of its outputs."""
    is_none: list[bool] = []

    def step(*args: Any) -> list[torch.Tensor]:
        results = tree_leaves(function(*args))
        is_none[:] = [x is None for x in results]
        return [x for x in results if x is not None]

    results = iter(scanned(step, carries, sequences, captured, sequences[0].shape[0]))
    return tuple(None if absent else next(results) for absent in is_none)


def torch_map_impl(function: Any, sequences: Tensors, captured: Sequence[Any]) -> tuple[Any, ...]:
    return torch_scan(function, [], sequences, captured)


def torch_while_loop(test: Any, function: Any, carries: Any, captured: Any, **options: Any) -> Any:
    """Where gradients are needed, count the trips first, and then scan that many steps."""
    if not any(map(core.is_fake, (*carries, *captured))):
        while test(*carries, *captured):
            carries = function(*carries, *captured)
        return tuple(x.clone() if isinstance(x, torch.Tensor) else x for x in carries)
    if not needs_gradient(carries, captured):
        return while_loop_op(test, function, carries, captured, **options)
    if not all(isinstance(x, torch.Tensor) for x in carries):
        raise LeftToEager("a while_loop that needs gradients carries a Python number")
    detached = lambda xs: tuple(x.detach() if isinstance(x, torch.Tensor) else x for x in xs)
    start: Any = (torch.zeros((), dtype=torch.int64, device=carries[0].device), *detached(carries))
    counting = lambda trips, *args: (trips + 1, *function(*args))
    trips, *_ = while_loop_op(lambda _, *args: test(*args), counting, start, detached(captured))
    return scanned(function, carries, [], captured, trips)


def torch_associative_scan(
    function: Any, sequences: Tensors, captured: Sequence[Any]
) -> tuple[torch.Tensor, ...]:
    """Return every prefix under a pointwise function of the earlier and the later values."""
    length, like = sequences[0].shape[0], sequences[0]
    combine = lambda *args: tree_leaves(function(*args))
    if statically_known_true(length == 0):
        return tuple(x.clone() for x in sequences)
    if like.is_cpu or length < _SHORTEST_CHUNKED or like[0].numel() >= _COLUMNS_THAT_FILL_A_GPU:
        return _prefixes(combine, sequences, captured)
    return in_chunks(combine, sequences, captured)


def _prefixes(combine: Body, sequences: Tensors, captured: Sequence[Any]) -> tuple[Any, ...]:
    count, length = len(sequences), sequences[0].shape[0]
    first = [x[0] for x in sequences]
    if needs_gradient(sequences, captured):
        # A first step that is computed and then ignored could make a gradient NaN.
        twice = lambda *args: [*combine(*args)] * 2
        later = scanned(twice, first, [x[1:] for x in sequences], captured, length - 1)[count:]
        return tuple(torch.cat([x[None], rest]) for x, rest in zip(first, later, strict=True))

    def step(*args: Any) -> list[torch.Tensor]:
        state, terms, (is_first,), constants = split(args, count, count, 1)
        pairs = zip(terms, combine(*state, *terms, *constants), strict=True)
        return [torch.where(is_first, *pair) for pair in pairs] * 2

    starts = torch.arange(length, device=first[0].device) == 0
    return scanned(step, first, [*sequences, starts], captured, length)[count:]


def in_chunks(combine: Body, sequences: Tensors, captured: Sequence[Any]) -> tuple[Any, ...]:
    """Scan chunks side by side, then their totals, and put each chunk after those before it."""
    count, length = len(sequences), sequences[0].shape[0]
    size = 1 << math.isqrt(likely(length) - 1).bit_length()
    if isinstance(length, int):
        size = next((n for n in range(size, size // 4, -1) if length % n == 0), size)
    chunks = (length + size - 1) // size
    steps = torch.arange(chunks * size, device=sequences[0].device)
    padded = sequences
    if not statically_known_true(length % size == 0):  # copies of the last term fill the last chunk
        padded = [x[steps.clamp(max=length - 1)] for x in sequences]
    by_chunk = [x.unflatten(0, (chunks, size)).transpose(0, 1) for x in padded]

    def together(*args: Any) -> Sequence[torch.Tensor]:
        return torch.vmap(lambda *x: combine(*x, *args[2 * count :]))(*args[: 2 * count])

    within = _prefixes(together, by_chunk, captured)
    totals = _prefixes(combine, [x[-1] for x in within], captured)
    later = steps[size:length]
    own = [x[later % size, later // size] for x in within]
    joined = together(*(x[later // size - 1] for x in totals), *own, *captured)
    return tuple(torch.cat([x[:, 0], rest]) for x, rest in zip(within, joined, strict=True))
