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
_PRODUCTS = _ops("mm bmm")
_OF_COMPLEX = _ops("abs angle sgn polar vdot var std logsumexp linalg_vector_norm silu")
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
    if any(_lacks_nans(actual[name], theirs) for name, theirs in expected.items()):
        with _LayerNormWithoutNans():
            mended = run(lambda x: x)
        expected = {
            name: mended[name].where(x.isnan() & ~actual[name].isnan(), x)
            if _lacks_nans(actual[name], x)
            else x
            for name, x in expected.items()
        }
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
                with _InFloat64(), _AccurateStatistics():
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


def _lacks_nans(ours, theirs):
    return ours.shape == theirs.shape and bool((theirs.isnan() & ~ours.isnan()).any())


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


def _is_complex(x):
    return isinstance(x, torch.Tensor) and x.is_complex()


def _widened(x):
    if isinstance(x, torch.dtype) and (x.is_floating_point or x.is_complex):
        return torch.promote_types(x, torch.float64)
    if not (_is_float(x) or _is_complex(x)):
        return x
    # The strides decide whether a later `reshape` or `contiguous` shares memory.
    return torch.empty_strided(x.shape, x.stride(), dtype=_widened(x.dtype)).copy_(x)


class _InFloat64(TorchFunctionMode):
    """Turns each cast to a floating type into a cast to float64."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.float:
            func = torch.Tensor.double
        elif func is torch.Tensor.to and isinstance(args[1], torch.dtype):
            args = args[0], _widened(args[1])
        return func(*args, **kwargs or {})


def _moments(x, dims):
    """Returns the mean, the sum of squared deviations and the count, with little rounding error."""
    mean = x.mean(dims, keepdim=True)
    mean += (x - mean).mean(dims, keepdim=True)
    return mean, (x - mean).square().sum(dims, keepdim=True), x.numel() // max(mean.numel(), 1)


class _AccurateStatistics(TorchDispatchMode):
    """Eager adds the terms of these ops one by one, so in float64 it is no reference for itself."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, aten = kwargs or {}, torch.ops.aten
        results = func(*args, **kwargs)
        if (
            func in (aten.var.correction, aten.std.correction)
            and _is_float(args[0])
            and args[0].numel()
        ):
            _, squares, count = _moments(args[0], args[1] if args[1:] else None)
            lost = kwargs.get("correction")
            variance = squares / max(count - (1 if lost is None else lost), 0)
            better = [variance.sqrt() if func is aten.std.correction else variance]
        elif func is aten.native_batch_norm.default and args[5]:
            x, weight, bias, *_, eps = args
            mean, squares, count = _moments(x, [0, *range(2, x.ndim)])
            rstd = (squares / count + eps).rsqrt()
            y = (x - mean) * rstd * (1 if weight is None else weight.view_as(mean))
            better = [y if bias is None else y + bias.view_as(mean), mean, rstd]
        else:
            return results
        for result, x in zip(tree_leaves(results), better, strict=True):
            x = x.where(squares.isfinite(), math.nan).reshape(result.shape)
            result.copy_(x.where(x.isfinite() & result.isfinite(), result))
        return results


class _LayerNormWithoutNans(TorchDispatchMode):
    """Gives huge finite rows the statistics that eager gives them at other lengths.

    At some lengths eager merges in an empty partial result, weighing an infinite square by zero.
    """

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **kwargs or {})
        if func is torch.ops.aten.native_layer_norm.default:
            x, shape, weight, bias, eps = args
            dims, count = [*range(-len(shape), 0)], math.prod(shape)
            x = x.to(torch.promote_types(x.dtype, torch.float32))
            variance, mean = torch.var_mean(x, dims, correction=0, keepdim=True)
            rstd = (variance * count / count + eps).rsqrt()  # the sum overflows first
            y = (x - mean) * rstd * (1 if weight is None else weight)
            is_spurious = results[2].isnan() & x.isfinite().all(dims, keepdim=True)
            mended = y if bias is None else y + bias, mean, rstd
            for result, value in zip(results, mended, strict=True):
                result.copy_(value.where(is_spurious, result))
        elif func is torch.ops.aten.native_layer_norm_backward.default and results[0] is not None:
            grad, x, shape, _, rstd = args[:5]
            is_finite = (grad.isfinite() & x.isfinite()).all([*range(-len(shape), 0)], keepdim=True)
            results[0].masked_fill_(is_finite & (rstd == 0), 0)  # the row's result is constant
        return results


class _OtherRounding(TorchDispatchMode):
    """Runs each op as another valid implementation might: in float64, off by an ULP or two.

    An op with several steps also gets operands that are off, which is what exposes cancellation.
    """

    def __init__(self, seed):
        super().__init__()
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, op = kwargs or {}, func.overloadpacket
        results = func(*args, **kwargs)
        if any(map(_is_complex, tree_leaves((args, results)))):
            rounds = any(op in ops for ops in (_ARITHMETIC, _FUNCTIONS, _SUMS, _OF_COMPLEX))
            return self._of_complex(func, args, kwargs, results) if rounds else results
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
        if op in _PRODUCTS:
            exact = [func(*self._nudged_factors(*args, limits))]
        else:
            exact = in_float64(lambda x: self._nudged(x, limits, 1) if has_steps else x)
        summed = torch.finfo(torch.promote_types(floats[0].dtype, torch.float32))
        if op is torch.ops.aten._log_softmax:
            # It subtracts the log of a rounded sum, which is near 1 if one element dominates.
            total = exact[0].amax(args[1], keepdim=True).neg().exp()
            exact[0] -= ((self._nudged(total, summed, 1) - total) / total).where(total > 1, 0)
        for place, result in enumerate(tree_leaves(results)):
            if _is_float(result):
                ulps = 1 if op in _ARITHMETIC else 2
                result.copy_(self._nudged(exact[place].double(), torch.finfo(result.dtype), ulps))
                if op not in _SUMS:
                    continue
                may_overflow = bounds[place] > limits.max
                if op is torch.ops.aten.mean and result.numel():
                    may_overflow |= bounds[place] * (args[0].numel() // result.numel()) > summed.max
                if self.random.random() < 0.5:
                    result.masked_fill_(may_overflow, math.nan)
                elif (is_nan := may_overflow & result.isnan()).any():
                    # Finite terms give NaN only in an order that overflows in both directions.
                    has_finite_terms = in_float64(lambda x: x * 0)[place].isfinite()
                    result.masked_fill_(is_nan & has_finite_terms, math.inf)
        return results

    def _of_complex(self, func, args, kwargs, result):
        """Every complex op has several steps, so its operands are off as well as its result."""
        tensors = [x for x in (*tree_leaves(args), result) if _is_float(x) or _is_complex(x)]
        parts = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in tensors]
        limits = torch.finfo(result.dtype)
        if all(_same(x, x.round()).all() and (x.abs() < 1 / limits.eps).all() for x in parts):
            return result

        def nudged(x, ulps=1):
            if _is_complex(x):
                x = _widened(x.clone())
                return torch.complex(*(nudged(part, ulps) for part in (x.real, x.imag)))
            if _is_float(x):
                places = torch.randint(1 << 62, x.shape, generator=self.generator)
                return self._nudged(x.double().contiguous(), limits, ulps, places)
            return _widened(x)

        return result.copy_(nudged(func(*tree_map(nudged, args), **tree_map(nudged, kwargs)), 2))

    def _nudged_factors(self, a, b, limits):
        """Each term of a product rounds on its own, even where a column of `b` is constant."""
        terms = torch.randint(1 << 62, (b.shape[-2], 1), generator=self.generator)
        return self._nudged(a.double(), limits, 1), self._nudged(b.double(), limits, 1, terms)

    def _nudged(self, x, limits, ulps, groups=0):
        """Equal elements of a group move alike, so ties stay ties and constant rows constant."""
        salt, factor = self.random.getrandbits(63), self.random.getrandbits(63) | 1
        bits = x.view(torch.int64) ^ torch.as_tensor(groups, device=x.device)
        noise = ((bits ^ (bits >> 32) ^ salt) * factor).double() * (ulps / 2**63)
        moved = x + noise * x.abs().clamp(min=limits.tiny) * limits.eps
        stays = (x == 0) | ~x.isfinite() | ((x.abs() <= limits.max) & (moved.abs() > limits.max))
        return x.where(stays, moved)
