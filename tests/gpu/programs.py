"""Whole programs, checked against eager on a GPU or, given CPU tensors, in Triton's interpreter.

Usage: TRITON_INTERPRET=1 python -m tests.gpu.programs
"""

import json
import random
import sys
import traceback
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from tests.gpu import sorting, streaming  # noqa: F401  (both fill the table)
from tests.support import check, compare, compile_strict, own_kernels
from tests.tuning.clock import MODE, clock, outcome

PROGRAMS = dict(streaming.PROGRAMS)
FUZZ_SEEDS = range(12)


def program(test):
    PROGRAMS[test.__name__] = test
    return test


@program
def transformer_layer_forward_and_backward(device, **options):
    layer = nn.TransformerDecoderLayer(32, 4, 64, dropout=0.0, activation="gelu", device=device)
    target, memory = randn(9, 32, device=device, requires_grad=True), randn(7, 32, device=device)
    compiled = compile_strict(layer, **options)
    compare(compiled, layer, target, memory, rtol=1e-4, atol=1e-5)
    assert {c.role for c in compiled.compilations if c.kernels} == {"forward", "backward"}


@program
def attention_over_a_single_key(device, **options):
    def fn(q, k, v):
        scores = (q * k).sum(-1, keepdim=True)
        return scores.softmax(-1) * v

    check(fn, *randn(3, 4, 1, 16, device=device), **options)


@program
def one_compile_serves_every_size(device, **options):
    def fn(x, w):
        return F.layer_norm(x, x.shape[-1:], w).softmax(-1), x.square().sum()

    compiled = compile_strict(fn, dynamic=True, **options)
    for rows, columns in ((12, 100), (3, 9000), (700, 17)):
        compare(compiled, fn, randn(rows, columns, device=device), randn(columns, device=device))
    assert compiled.launches and compiled.dynamo_graphs == 1


@program
def special_functions(device, **options):
    names = ["digamma", "i0e", "i1", "bessel_j0", "bessel_y1", "modified_bessel_k0"]
    x = torch.rand(33, device=device) * 4 + 0.1
    check(lambda x: [getattr(torch.special, name)(x) for name in names], x, **options)


@program
def complex_numbers_and_segments(device, **options):
    def fn(z, x, index):
        field = torch.exp(2j * x[:, None] * x) @ (z.sqrt() / (z.log() + 5))
        nearest = x[:4].scatter_reduce(0, index, field.abs(), "amin", include_self=False)
        return field, z.prod(), nearest, x.histc(5, -1, 1)

    z, index = randn(20, dtype=torch.complex64), torch.arange(20) % 4
    args = z.to(device), randn(20, device=device), index.to(device)
    check(fn, *args, rtol=1e-4, atol=1e-4, **options)


@program
def pairwise_gradients(device, **options):
    def fn(x, y):
        return (-(x[:, None] - y[None]).square().sum(-1)).exp().sum(1)

    x, y = (randn(n, 3, device=device, requires_grad=True) for n in (90, 70))
    check(fn, x, y, rtol=1e-5, atol=1e-5, **options)


@program
def half_precision_has_eagers_bits(device, **options):
    for dtype in (torch.float16, torch.bfloat16):
        x, y = (randn(1000, device=device).to(dtype) for _ in range(2))
        check(lambda x, y: (x * y - x) / y, x, y, exact=True, **options)


@program
def unaligned_views_are_updated_in_place(device, **options):
    x, y = randn(40, 70, device=device)[1:, 3:], randn(67, 39, device=device)
    check(lambda x, y: x.mul_(y.t()).sum(0), x, y, **options)


@program
def cpu_scalars_and_empty_tensors(device, **options):
    x, empty = randn(50, device=device), randn(0, 50, device=device)
    check(lambda x, s, e: (x * s + e.sum(0), e + x), x, torch.tensor(0.3), empty, **options)


@program
def gathers_and_scatters(device, **options):
    table = randn(30, 24, device=device, requires_grad=True)
    rows = torch.randint(30, (4, 20), device=device)
    fn = lambda rows, table: F.embedding(rows, table).cumsum(-1)
    compiled = check(fn, rows, table, rtol=1e-5, atol=1e-5, **options)
    if device == "cpu":  # on a GPU, a failed assertion ends the process's use of the device
        with pytest.raises(IndexError):
            compiled(rows + 30, table)


@program
def many_tensors_share_launches(device, **options):
    def fn(xs, ys, scale):
        torch._foreach_mul_(xs, scale)
        return torch._foreach_add(xs, ys), torch._foreach_norm(ys)

    xs, ys = ([randn(n, 3, device=device) for n in (2, 300, 33)] for _ in range(2))
    for dynamic in (False, True):
        compiled = check(fn, xs, ys, 0.5, dynamic=dynamic, **options)
        assert sum(kernel.launch_count for kernel in streaming.kernels(compiled)) == 1


@contextmanager
def deterministic(is_on=True):
    was_on = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(is_on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on)


@program
def deterministic_scatters_have_eagers_bits(device, **options):
    def fn(x, index):
        return x.new_zeros(7).index_add(0, index, x * 3), x[:7].scatter(0, index, x * 3)

    x, index = randn(5000, device=device), torch.randint(7, (5000,), device=device)
    with deterministic():
        check(fn, x, index, exact=True, fallbacks=2, **options)


@program
def a_backward_pass_becomes_deterministic(device, **options):
    table = randn(7, 3, device=device, requires_grad=True)
    rows, weights = torch.randint(7, (900,), device=device), randn(900, 3, device=device)
    fn = lambda rows, table: F.embedding(rows, table) * weights
    compiled = check(fn, rows, table, rtol=1e-4, atol=1e-4, **options)
    results = compiled(rows, table), fn(rows, table)
    with deterministic():
        ours, eagers = (torch.autograd.grad(result, table, weights)[0] for result in results)
    assert torch.equal(ours, eagers) and len(compiled.fallbacks) == 1


@program
def tuning_covers_tiles_warps_and_pipelining(device, **options):
    fn = lambda total, x, w: total.add_((x @ w).relu())
    args = [randn(*shape, device=device) for shape in ((64, 64), (64, 96), (96, 64))]
    compiled = compile_strict(fn, dynamic=True, **MODE, **options)
    with clock(8, warps=0.5), pytest.MonkeyPatch.context() as monkeypatch:
        own_kernels(monkeypatch)
        compare(compiled, fn, *args, rtol=1e-4, atol=1e-4)
    (trial,) = outcome(compiled).trials
    ((launch, default),), ((_, tuned),) = (each.kernels.items() for each in compiled.compilations)
    assert all(kind in " ".join(trial.seconds) for kind in ("block", "warps", "pipelining")), trial
    assert "warps" in trial.winner and [*trial.rejected] == ["library"], trial
    assert "tl.dot" in tuned.source and tuned.source != default.source
    larger = [1000] * len(launch.sizes)
    assert tuned.kernel.code_for(larger) == default.kernel.code_for(larger)


def failure_of(test, *args, **options):
    torch.manual_seed(0)
    try:
        test(*args, **options)
    except Exception:
        return traceback.format_exc()
    return None


def main():
    failures = {name: failure_of(test, "cpu", target="cuda:90") for name, test in PROGRAMS.items()}
    report = {"failures": failures, "imported_llvmlite": "llvmlite" in sys.modules}

    from tests.fuzz.harness import check_random_program  # which does import llvmlite

    kernels = []

    def fuzz(seed):
        kernels.append(check_random_program(random.Random(seed), "cuda:90"))

    failures |= {f"seed {seed}": failure_of(fuzz, seed) for seed in FUZZ_SEEDS}
    print(json.dumps({**report, "random_kernels": sum(kernels)}))


if __name__ == "__main__":
    main()
