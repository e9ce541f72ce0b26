"""Checks one entry of PyTorch's `op_db` against eager, in one dtype and one variant.

Dynamo is left out and all the samples share one graph, which makes a check some tenths of a second.
A difference counts only if AOTAutograd's graph, run through ATen, does not have it too.
"""

import functools
import random
import warnings
from unittest import mock

import torch
from torch._functorch.aot_autograd import aot_function
from torch._functorch.compilers import nop
from torch._functorch.partitioners import default_partition
from torch.testing._internal import common_methods_invocations
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from dynabackend.errors import CompileError
from dynabackend.ops.registry import DECOMPOSITIONS
from dynabackend.options import Options
from dynabackend.variants import compile_aten_graph
from tests.conformance.outcomes import Outcome, Verdict, differences, route_taken
from tests.support import run_with_gradients, twin

ENTRIES = {entry.full_name: entry for entry in common_methods_invocations.op_db}
DTYPES = [
    getattr(torch, name)
    for name in ("float32", "float64", "bfloat16", "float16", "int64", "int32", "uint8", "bool")
]
VARIANTS = ["contiguous", "noncontiguous", "dynamic", "gradients", "errors"]

# The sample generators of some entries yield thousands, with nothing new after the first.
SAMPLES_CONSIDERED = 200


def applies(entry, dtype, variant):
    if variant == "errors":
        return entry.error_inputs_func is not None and dtype == torch.float32
    if variant == "gradients":
        return dtype.is_floating_point and dtype in entry.supported_backward_dtypes("cpu")
    return entry.supports_dtype(dtype, "cpu")


def check_entry(entry, dtype, variant, samples=4, seed=0, target=None):
    # Random ops reseed inside their entry, which a graph does not record. We seed around the call.
    unseeded = lambda op, *args, **kwargs: op(*args, **kwargs)
    with (
        mock.patch.object(common_methods_invocations, "wrapper_set_seed", unseeded),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.manual_seed(seed)
        check = _Check(entry, variant, Options(strict=True, target=target))
        if variant == "errors":
            return check.of_errors([error.sample_input for error in entry.error_inputs("cpu")])
        return check.of_samples(_choose_samples(entry, dtype, variant, samples, seed))


def _choose_samples(entry, dtype, variant, count, seed):
    offered = entry.sample_inputs("cpu", dtype, variant == "gradients", set_seed=False)
    offered = [sample for sample, _ in zip(offered, range(SAMPLES_CONSIDERED), strict=False)]
    chosen = random.Random(seed).sample(offered, min(count, len(offered)))
    if variant == "noncontiguous":
        chosen = [s.noncontiguous() if _is_strided(s) else s for s in chosen]
    return chosen


def _is_strided(sample):
    leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
    return all(x.layout == torch.strided for x in leaves if isinstance(x, torch.Tensor))


class _Program:
    """An op on several samples, as one function of their tensors."""

    def __init__(self, entry, samples):
        self.entry = entry
        self.leaves, self.spec = tree_flatten(
            [(s.input, s.args, s.kwargs) for s in samples],
            is_leaf=lambda x: isinstance(x, torch.Size),
        )
        self.tensors = [x for x in self.leaves if isinstance(x, torch.Tensor)]

    def __call__(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        calls = tree_unflatten(leaves, self.spec)
        return tree_leaves([self.entry.op(x, *args, **kwargs) for x, args, kwargs in calls])

    def observe(self, function, prepare=twin):
        """Results, inputs after the call, and gradients."""
        tensors = [prepare(x) for x in self.tensors]
        results, gradients = run_with_gradients(function, tensors)
        if "empty" in self.entry.name:
            results = [
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).zero_() for x in results
            ]
        return [*results, *tensors, *(gradient.contiguous() for gradient in gradients)]

    @functools.cached_property
    def in_float64(self):
        def widen(x):
            if not (isinstance(x, torch.Tensor) and x.is_floating_point()):
                return twin(x)
            return x.detach().double().requires_grad_(x.requires_grad)

        return self.observe(self, widen)

    def differences(self, actual, expected):
        return differences(actual, expected, lambda: self.in_float64)


class _Check:
    def __init__(self, entry, variant, options):
        self.entry = entry
        self.dynamic = variant == "dynamic"
        self.options = options
        self.compilations = []

    def _compiled(self, program):
        compiler = functools.partial(
            compile_aten_graph, options=self.options, observer=self.compilations.append
        )
        backward = functools.partial(compiler, role="backward")
        return self._traced(program, compiler, backward, DECOMPOSITIONS)

    def _traced(self, program, forward=nop, backward=nop, decompositions=None):
        return aot_function(
            lambda *tensors: program(*tensors),
            lambda *args: forward(*args),
            lambda *args: backward(*args),
            default_partition,
            decompositions,
            keep_inference_input_mutations=True,
            dynamic=self.dynamic,
        )

    def of_samples(self, samples):
        program = _Program(self.entry, samples)
        expected = _attempt(program, program)
        actual = expected if _failed(expected) else _attempt(program, self._compiled(program))
        wrong = {0: repr(actual)} if _failed(actual) else program.differences(actual, expected)
        if not wrong:
            return route_taken(self.compilations)
        baseline = expected if _failed(expected) else _attempt(program, self._traced(program))
        if _failed(baseline):
            return Outcome(Verdict.INHERITED, [repr(baseline)])
        inherited = {} if _failed(actual) else program.differences(baseline, expected)
        ours = [f"value {place}: {text}" for place, text in wrong.items() if place not in inherited]
        if ours:
            return Outcome(Verdict.MISMATCH, ours)
        return Outcome(Verdict.INHERITED, list(inherited.values()))

    def of_errors(self, samples):
        wrong = []
        for sample in samples:
            program = _Program(self.entry, [sample])
            actual = _attempt(program, self._compiled(program))
            if self.compilations or isinstance(actual, CompileError):  # else tracing refused it
                self.compilations.clear()
                baseline = _attempt(program, self._traced(program))
                if _failed(baseline) and type(actual) is not type(baseline):
                    got = repr(actual) if _failed(actual) else "a result"
                    wrong.append(f"{got} instead of {baseline!r}")
        return Outcome(Verdict.MISMATCH if wrong else Verdict.REFUSED, wrong)


def _attempt(program, function):
    try:
        return program.observe(function)
    except Exception as error:
        return error


def _failed(result):
    return isinstance(result, Exception)
