"""Decides whether a program's results are as accurate as the guarantees promise.

An element passes if its error against a float64 run is at most four units, or twice eager's largest
error in units. An element's unit is its ULP, unless the program is ill-conditioned there. Then it
is the element's largest error over runs in which the ops round in other valid ways.
"""

import math
import random

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

FEW_UNITS = 4
MOST_ROUNDINGS = 24


def _ops(names):
    return {getattr(torch.ops.aten, name) for name in names.split()}


# An op that is not listed here runs as in eager, so leaving one out makes the judge stricter.
_ARITHMETIC = _ops("add sub mul div _to_copy")
_FUNCTIONS = _ops("exp log log1p sqrt rsqrt reciprocal pow sin cos tanh sigmoid")
_SUMS = _ops(
    "sum mean cumsum dot mv mm bmm convolution convolution_backward scatter_add index_add "
    "unfold_backward"
)
_COMPOSITES = _ops(
    "var std logsumexp linalg_vector_norm silu silu_backward tanh_backward sigmoid_backward "
    "_softmax _softmax_backward_data _log_softmax _log_softmax_backward_data native_layer_norm "
    "native_layer_norm_backward native_batch_norm native_batch_norm_backward"
)


def faults(actual, expected, run):
    """Returns a message for each tensor in `actual` that is wrong, by name.

    `expected` holds eager's tensors under the same names. `run(prepare)` runs the program eagerly
    once more, on what `prepare` makes of each input.
    """
    found, doubts, true = {}, {}, None
    for name, theirs in expected.items():
        ours = actual[name]
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            found[name] = f"{ours.dtype} {[*ours.shape]}, not {theirs.dtype} {[*theirs.shape]}"
        elif _same(ours, theirs).all():
            continue
        elif not theirs.is_floating_point():
            found[name] = _describe(ours != theirs, ours=ours, eager=theirs)
        else:
            if true is None:
                with _InFloat64():
                    true = run(_widened)
            doubts[name] = _Doubt(ours, theirs, true[name])
    for seed in range(MOST_ROUNDINGS):
        doubts = {name: doubt for name, doubt in doubts.items() if doubt.wrong().any()}
        if not doubts:
            break
        with _OtherRounding(seed):
            other = run(lambda x: x)
        for name, doubt in doubts.items():
            doubt.allow(other[name])
    for name, doubt in doubts.items():
        if (wrong := doubt.wrong(max(FEW_UNITS, 2 * doubt.eagers_units()))).any():
            values = {"ours": doubt.ours, "eager": doubt.theirs, "float64": doubt.true}
            found[name] = _describe(wrong, **values, unit=doubt.unit)
    return found


def _same(a, b):
    return (a == b) | (a.isnan() & b.isnan())


def _describe(wrong, **tensors):
    first = tuple(wrong.nonzero()[0].tolist())
    values = ", ".join(f"{name} {x[first].item():.17g}" for name, x in tensors.items())
    return f"{int(wrong.sum())} of {wrong.numel()} elements are wrong. At {[*first]}: {values}"


class _Doubt:
    """Holds a tensor that differs from eager's, and what is known of its conditioning so far."""

    def __init__(self, ours, theirs, true):
        limits = torch.finfo(theirs.dtype)
        self.ours, self.theirs = ours.double(), theirs.double()
        # Where a narrow type overflows or absorbs an infinity, eager is the only reference.
        self.true = true.where(true.isfinite() & theirs.isfinite(), self.theirs)
        self.unit = limits.eps * self.true.abs().nan_to_num(0, 0).clamp(min=limits.tiny)

    def _error(self, x):
        return (x - self.true).abs().nan_to_num(math.inf, math.inf).where(~_same(x, self.true), 0)

    def allow(self, other):
        self.unit = self.unit.maximum(self._error(other.double()))

    def eagers_units(self):
        return (self._error(self.theirs) / self.unit).nan_to_num(0).max().item()

    def wrong(self, units=FEW_UNITS):
        bound = torch.maximum(2 * self._error(self.theirs), units * self.unit)
        return self._error(self.ours) > bound


def _is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def _widened(x):
    if isinstance(x, torch.dtype) and x.is_floating_point:
        return torch.float64
    if not _is_float(x):
        return x
    # The strides decide whether a later `reshape` or `contiguous` shares memory.
    return torch.empty_strided(x.shape, x.stride(), dtype=torch.float64).copy_(x)


class _InFloat64(TorchFunctionMode):
    """Turns each cast to a floating type into a cast to float64."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.float:
            func = torch.Tensor.double
        elif func is torch.Tensor.to and isinstance(args[1], torch.dtype):
            args = args[0], _widened(args[1])
        return func(*args, **kwargs or {})


class _OtherRounding(TorchDispatchMode):
    """Runs each op as another valid implementation might: in float64, off by an ULP or two.

    An op with several steps also gets operands that are off, which is what exposes cancellation.
    """

    def __init__(self, seed):
        super().__init__()
        self.random = random.Random(seed)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, op = kwargs or {}, func.overloadpacket
        results = func(*args, **kwargs)
        floats = [x for x in tree_leaves(results) if _is_float(x)]
        if not (floats and any(op in ops for ops in (_ARITHMETIC, _FUNCTIONS, _SUMS, _COMPOSITES))):
            return results
        limits = torch.finfo(floats[0].dtype)

        def in_float64(change):
            def operand(x):
                if isinstance(x, torch.Tensor):
                    return change(x.double()) if _is_float(x) else x
                return _widened(x)

            return tree_leaves(func(*tree_map(operand, args), **tree_map(operand, kwargs)))

        # These bound the partial sums, in any order of addition.
        bounds = in_float64(lambda x: x.abs().nan_to_num(0, 0)) if op in _SUMS else floats
        if op in _ARITHMETIC or op in _SUMS:
            tensors = filter(_is_float, [*tree_leaves(args), *floats])
            is_small = not any((x.abs() > 1 / limits.eps).any() for x in filter(_is_float, bounds))
            if is_small and all(_same(x, x.round()).all() for x in tensors):
                return results
        has_steps = op in _SUMS or op in _COMPOSITES
        exact = in_float64(lambda x: self._nudged(x, limits, 1) if has_steps else x)
        for place, result in enumerate(tree_leaves(results)):
            if _is_float(result):
                ulps = 1 if op in _ARITHMETIC else 2
                result.copy_(self._nudged(exact[place].double(), torch.finfo(result.dtype), ulps))
                if op in _SUMS and self.random.random() < 0.5:
                    result.masked_fill_(bounds[place] > limits.max, math.nan)
        return results

    def _nudged(self, x, limits, ulps):
        """Equal elements move alike, so ties stay ties and constant rows stay constant."""
        salt, factor = self.random.getrandbits(63), self.random.getrandbits(63) | 1
        bits = x.view(torch.int64)
        noise = ((bits ^ (bits >> 32) ^ salt) * factor).double() * (ulps / 2**63)
        moved = x + noise * x.abs().clamp(min=limits.tiny) * limits.eps
        stays = (x == 0) | ~x.isfinite() | ((x.abs() <= limits.max) & (moved.abs() > limits.max))
        return x.where(stays, moved)
