"""Checks one entry of PyTorch's `op_db` against eager, in one dtype and one variant.

The whole backend runs, with its partitioner. Dynamo is left out and the valid samples share one
graph, which makes a check some tenths of a second.
A difference counts only if AOTAutograd's graph, run through ATen, does not have it too. A result
where eager raises always counts, unless it is listed here.
"""

import copy
import functools
import random
import warnings
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from dynabackend.backend import backend
from tests.conformance.outcomes import (
    AGREEING,
    Outcome,
    Verdict,
    differences,
    is_inexact,
    route_taken,
    widened,
)
from tests.support import run_with_gradients, twin
from tests.tracing import Traced, through_aten

ENTRIES = {entry.full_name: entry for entry in common_methods_invocations.op_db}
_FLOATING = ("float32", "float64", "bfloat16", "float16", "complex64", "complex128")
DTYPES = [getattr(torch, name) for name in (*_FLOATING, "int64", "int32", "uint8", "bool")]
VARIANTS = ["contiguous", "noncontiguous", "dynamic", "gradients", "errors"]

# The sample generators of some entries yield thousands, with nothing new after the first.
SAMPLES_CONSIDERED = 200

# Tracing turns `out=` into a copy, which drops eager's check of its dtype in these entries.
# Any other result where eager raises is a mismatch.
UNCHECKED_OUT = {"amax", "amin", "aminmax", "complex", "gather", "multinomial"}

# Eager's float64 results have only six digits, so `test_special.py` asks mpmath instead.
INEXACT_IN_EAGER = {f"special.bessel_{kind}" for kind in ("j0", "j1", "y0", "y1")}

# Half floats often tie, and torch leaves open which of the equal elements gets which gradient.
OPEN_TIES = {"sort", "msort", "topk", "kthvalue"}


def applies(entry, dtype, variant, device="cpu"):
    if dtype == torch.float64 and entry.full_name in INEXACT_IN_EAGER:
        return False
    if variant == "errors":
        return entry.error_inputs_func is not None and dtype == torch.float32
    if variant == "gradients" and dtype.itemsize == 2 and entry.name in OPEN_TIES:
        return False
    if variant == "gradients":
        return is_inexact(dtype) and dtype in entry.supported_backward_dtypes(device)
    return entry.supports_dtype(dtype, device)


def check_entry(entry, dtype, variant, samples=4, seed=0, target=None, device="cpu"):
    """Returns an outcome for each of the chosen samples."""
    # Random ops reseed inside their entry, which a graph does not record. We seed around the call.
    unseeded = lambda op, *args, **kwargs: op(*args, **kwargs)
    with (
        mock.patch.object(common_methods_invocations, "wrapper_set_seed", unseeded),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.manual_seed(seed)
        check = _Check(entry, variant, target)
        if variant == "errors":
            return [check.of_invalid(error.sample_input) for error in entry.error_inputs(device)]
        return check.of_valid(_choose_samples(entry, dtype, variant, samples, seed, device))


def _choose_samples(entry, dtype, variant, count, seed, device):
    offered = entry.sample_inputs(device, dtype, variant == "gradients", set_seed=False)
    offered = [sample for sample, _ in zip(offered, range(SAMPLES_CONSIDERED), strict=False)]
    chosen = random.Random(seed).sample(offered, min(count, len(offered)))
    if variant == "noncontiguous":
        chosen = [s.noncontiguous() if _is_strided(s) else s for s in chosen]
    return chosen


def _is_strided(sample):
    leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
    return all(x.layout == torch.strided for x in leaves if isinstance(x, torch.Tensor))


def _at_indices(call, indices):
    """Torch leaves open which of equal elements is chosen, so the elements are compared."""
    x, args, kwargs = call
    dim = args[1] if args[1:] else kwargs.get("dim", -1)
    return x.detach().gather(dim, indices.unsqueeze(dim) if indices.ndim < x.ndim else indices)


class _Program:
    """An op on several samples, as one function of their tensors."""

    def __init__(self, entry, samples, shares_memory=False):
        self.entry = entry
        self.shares_memory = shares_memory  # some samples are invalid only because they overlap
        self.leaves, self.spec = tree_flatten(
            [(s.input, s.args, s.kwargs) for s in samples],
            is_leaf=lambda x: isinstance(x, torch.Size),
        )
        self.tensors = [x for x in self.leaves if isinstance(x, torch.Tensor)]

    def _calls(self, tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        return tree_unflatten(leaves, self.spec)

    def __call__(self, *tensors):
        calls = self._calls(tensors)
        return tree_leaves([self.entry.op(x, *args, **kwargs) for x, args, kwargs in calls])

    def observe(self, function, prepare=twin):
        """Results, inputs after the call, and gradients."""
        tensors = (
            copy.deepcopy(self.tensors) if self.shares_memory else [*map(prepare, self.tensors)]
        )
        results, gradients = run_with_gradients(function, tensors)
        if "empty" in self.entry.name:
            results = [
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).zero_() for x in results
            ]
        if self.entry.name in ("topk", "kthvalue"):
            results = list(results)
            results[1::2] = map(_at_indices, self._calls(tensors), results[1::2])
        return [*results, *tensors, *(gradient.contiguous() for gradient in gradients)]

    @functools.cached_property
    def in_float64(self):
        def widen(x):
            if not (isinstance(x, torch.Tensor) and is_inexact(x.dtype)):
                return twin(x)
            return widened(x.detach()).requires_grad_(x.requires_grad)

        return self.observe(self, widen)

    def differences(self, actual, expected):
        return differences(actual, expected, lambda: self.in_float64)


class _Check:
    def __init__(self, entry, variant, target):
        self.entry = entry
        self.dynamic = variant == "dynamic"
        self.options = {"strict": True, "target": target}

    def of_valid(self, samples):
        """Samples that fail together are checked one by one, so that each is counted for itself."""
        together = self._of_valid(_Program(self.entry, samples))
        if together.verdict in AGREEING or len(samples) == 1:
            return [together] * len(samples)
        alone = [self._of_valid(_Program(self.entry, [sample])) for sample in samples]
        if together.verdict is Verdict.MISMATCH and all(o.verdict in AGREEING for o in alone):
            alone[0] = together
        return alone

    def _of_valid(self, program):
        # Dynamo hands no sparse input to a backend, and tracing one can abort the process.
        if any(x.layout != torch.strided for x in program.tensors):
            return Outcome(Verdict.UNREACHED, ["it has a sparse input"])
        expected = _attempt(program, program)
        if _failed(expected):
            return Outcome(Verdict.UNREACHED, [repr(expected)])
        actual, compilations = self._ours(program)
        wrong = {0: repr(actual)} if _failed(actual) else program.differences(actual, expected)
        if not wrong:
            return route_taken(compilations)
        baseline, was_traced = self._baseline(program)
        if not (compilations or was_traced):
            return Outcome(Verdict.UNREACHED, [repr(baseline)])
        if _failed(baseline) and _failed(actual):
            return Outcome(Verdict.INHERITED, [repr(baseline)])
        both_ran = not (_failed(actual) or _failed(baseline))
        inherited = program.differences(baseline, expected) if both_ran else {}
        ours = [f"value {place}: {text}" for place, text in wrong.items() if place not in inherited]
        if ours:
            return Outcome(Verdict.MISMATCH, ours)
        return Outcome(Verdict.INHERITED, list(inherited.values()))

    def of_invalid(self, sample):
        program = _Program(self.entry, [sample], shares_memory=True)
        expected = _attempt(program, program)
        if not _failed(expected):
            return Outcome(Verdict.UNREACHED, ["eager accepts it"])
        actual, compilations = self._ours(program)
        baseline, was_traced = self._baseline(program)
        if _failed(actual) and not (compilations or was_traced):
            return Outcome(Verdict.UNREACHED, [repr(actual)])
        if type(actual) is type(expected):  # without a compilation, a decomposition refused it
            return Outcome(Verdict.REFUSED if compilations else Verdict.UNREACHED)
        note = f"{repr(actual) if _failed(actual) else 'a result'} instead of {expected!r}"
        if type(actual) is not type(baseline):
            return Outcome(Verdict.MISMATCH, [note])
        if _failed(actual):
            return Outcome(Verdict.INHERITED, [note])
        is_known = "out" in sample.kwargs and self.entry.full_name in UNCHECKED_OUT
        return Outcome(Verdict.ACCEPTED if is_known else Verdict.MISMATCH, [note])

    def _ours(self, program):
        compilations = []
        ours = functools.partial(backend, options=self.options, observer=compilations.append)
        return _attempt(program, Traced(program, ours, self.dynamic)), compilations

    def _baseline(self, program):
        traced = Traced(program, through_aten, self.dynamic)
        return _attempt(program, traced), traced.compiled is not None


def _attempt(program, function):
    try:
        return program.observe(function)
    except Exception as error:
        return error


def _failed(result):
    return isinstance(result, Exception)
