"""Checks PyTorch's `module_db` against eager: `python -m tests.conformance.module_db`.

Modules go through Dynamo. Results, buffers and gradients are compared, and a difference counts only
if the `aot_eager` backend does not have it too. Exits with 1 on a mismatch.
"""

import argparse
import copy
import functools
import itertools
import random
import sys
import warnings

import torch
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.conformance.outcomes import Outcome, Verdict, differences, route_taken
from tests.conformance.tally import Tally
from tests.support import compile_strict, run_with_gradients, twin

MODULES = {entry.name: entry for entry in module_db}
MODES = ["inference", "training", "dynamic"]


def check_module(entry, mode, samples=2, seed=0):
    """An outcome for each of the chosen samples."""
    training = mode != "inference"
    with warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        offered = entry.module_inputs_func(
            entry, device="cpu", dtype=torch.float32, requires_grad=training, training=training
        )
        offered = [sample for sample in offered if sample.forward_input is not None]
        chosen = random.Random(seed).sample(offered, min(samples, len(offered)))
        return [_Sample(entry, sample, training).check(mode == "dynamic") for sample in chosen]


class _Sample:
    def __init__(self, entry, sample, training):
        built, called = sample.constructor_input, sample.forward_input
        self.module = entry.module_cls(*built.args, **built.kwargs).train(training)
        self.arguments = called.args, called.kwargs
        self.training = training
        if entry.is_lazy:
            self.module(*called.args, **called.kwargs)

    def observe(self, compiler=lambda fn: fn, dtype=torch.float32):
        module = copy.deepcopy(self.module).to(dtype)

        def prepare(x):
            is_cast = x.dtype == torch.float32 != dtype
            return x.detach().to(dtype).requires_grad_(x.requires_grad) if is_cast else twin(x)

        arguments = tree_map_only(torch.Tensor, prepare, self.arguments)
        run = compiler(lambda args, kwargs: module(*args, **kwargs))
        with torch.set_grad_enabled(self.training):
            results, gradients = run_with_gradients(run, arguments, module.parameters())
        gradients = [gradient.contiguous() for gradient in gradients]
        return tree_leaves((results, arguments, [*module.buffers()], gradients))

    def differences(self, compiler, expected):
        in_float64 = functools.cache(lambda: self.observe(dtype=torch.float64))
        try:
            return differences(self.observe(compiler), expected, in_float64)
        except Exception as error:
            return {"call": repr(error)}

    def check(self, dynamic):
        settings, compiled = {"dynamic": dynamic, "fullgraph": False}, []

        def ours(fn):
            compiled.append(compile_strict(fn, **settings))
            return compiled[0]

        expected = self.observe()
        wrong = self.differences(ours, expected)
        if not wrong:
            return route_taken(compiled[0].compilations)
        torch._dynamo.reset()
        baseline = functools.partial(torch.compile, backend="aot_eager", **settings)
        inherited = self.differences(baseline, expected)
        notes = [
            f"value {place}: {text}" for place, text in wrong.items() if place not in inherited
        ]
        if notes:
            return Outcome(Verdict.MISMATCH, notes)
        verdict = Verdict.INHERITED if compiled[0].compilations else Verdict.UNREACHED
        return Outcome(verdict, [*wrong.values()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", help="names such as nn.Linear; by default all")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--samples", type=int, default=4, help="the most to take of each module")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print a line for every sample")
    arguments = parser.parse_args()
    if unknown := set(arguments.modules) - MODULES.keys():
        parser.error(f"module_db has no entry {', '.join(sorted(unknown))}")
    tally = Tally(arguments.verbose)
    for name, mode in itertools.product(arguments.modules or MODULES, arguments.modes):
        tally.add(mode, name, check_module(MODULES[name], mode, arguments.samples, arguments.seed))
    print(tally.table())
    return tally.has_mismatch


if __name__ == "__main__":
    sys.exit(main())
