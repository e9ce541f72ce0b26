"""What is saved for the backward pass, and what is computed again."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from dynabackend.autodiff.min_cut import NEVER, Choice, cheapest_cut
from tests.support import assert_same, check, compare, compile_strict


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def saved_by(compiled, *args):
    """The tensors that the compiled backward graph reads, less arguments and their copies."""
    output = compiled(*args)
    saved = output.grad_fn.saved_tensors
    return [t for t in saved if not any(t.equal(arg) for arg in args)]


def distances(x, y):
    return (x[:, None] - y[None]).square().sum(-1)


PAIRWISE = {
    "gaussian": lambda x, y, b: (-distances(x, y)).exp() @ b,
    "expanded": lambda x, y, b: (
        (2 * x @ y.T - x.square().sum(1, True) - y.square().sum(1)).exp() @ b
    ),
    "softmax": lambda x, y, b: (-distances(x, y)).softmax(1) @ b,
    "log_softmax": lambda x, y, b: (-distances(x, y)).log_softmax(0) @ b,
    "nearest": lambda x, y, b: distances(x, y).amin(1),
    "cdist": lambda x, y, b: torch.cdist(x, y, 1.0).neg().logsumexp(1),
    "outer": lambda x, y, b: torch.outer(x[:, 0], y[:, 0]).tanh().sum(0),
}


@pytest.mark.parametrize(
    ("name", "dynamic"),
    [*((name, False) for name in PAIRWISE), ("gaussian", True), ("expanded", True)],
)
def test_pairwise_values_are_not_saved(name, dynamic):
    rows, columns = (20, 30) if dynamic else (200, 300)
    args = leaf(rows, 3), leaf(columns, 3), leaf(columns, 2)
    compiled = check(PAIRWISE[name], *args, dynamic=dynamic)
    assert all(tensor.numel() <= 3 * columns for tensor in saved_by(compiled, *args))
    assert compiled.dynamo_graphs == 1


def test_a_recomputed_sum_has_the_bits_that_its_minimum_is_found_by():
    x, y = leaf(400, 24, dtype=torch.float32), leaf(500, 24, dtype=torch.float32)
    compiled = check(lambda x, y: distances(x, y).amin(1), x, y, rtol=1e-4, atol=1e-4)
    assert [tensor.numel() for tensor in saved_by(compiled, x, y)] == [400]


def test_row_statistics_of_a_pairwise_softmax_are_saved():
    args = leaf(200, 3), leaf(300, 3), leaf(300, 2)
    saved = saved_by(compile_strict(PAIRWISE["softmax"]), *args)
    assert [tensor.shape for tensor in saved] == [(200, 1)] * 2


MEMORY_SCRIPT = """
import resource, sys, torch
from tests.support import compile_strict

def step(fn, n):
    args = [torch.randn(size, requires_grad=True) for size in ((n, 3), (n + 1, 3), (n + 1, 4))]
    fn(*args).sum().backward()
    assert all(arg.grad.isfinite().all() for arg in args)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak >> (20 if sys.platform == "darwin" else 10)

def product(x, y, b):
    return (-((x[:, None] - y[None]) ** 2).sum(-1)).exp() @ b

dynamic = compile_strict(product, dynamic=True)
before = step(dynamic, 100)
step(dynamic, 20000)
print(step(compile_strict(product), 20000) - before, "torch._inductor.lowering" in sys.modules)
"""


def test_a_kernel_product_of_20000_points_trains_in_linear_memory():
    command, root = [sys.executable, "-c", MEMORY_SCRIPT], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    mebibytes, imported_inductor = done.stdout.split()
    assert int(mebibytes) < 128
    assert imported_inductor == "False"


def test_a_norm_saves_only_its_row_statistics():
    args = leaf(64, 256), leaf(64, 256), leaf(256)
    compiled = check(lambda x, gate, w: F.rms_norm(x * F.silu(gate), (256,), w), *args)
    assert {tensor.shape for tensor in saved_by(compiled, *args)} == {(64, 1)}


def test_matrix_products_and_masks_are_saved():
    args = leaf(64, 200), leaf(200, 48)
    compiled = check(lambda x, w: F.dropout((x @ w).sin(), 0.5).cos(), *args, fallbacks=1)
    assert {t.dtype for t in saved_by(compiled, *args)} == {torch.float64, torch.bool}


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_mutated_input_is_not_recomputed_from(requires_grad):
    def fn(x, y):
        energy = (-distances(x, y)).exp().sum(1)
        x.mul_(2)
        return energy

    x, y = leaf(100, 3).requires_grad_(requires_grad), leaf(120, 3)
    sources = [x, y] if requires_grad else [y]
    ours, theirs = (
        torch.autograd.grad(f(x * 1, y).sum(), sources) for f in (compile_strict(fn), fn)
    )
    assert_same(ours, theirs, strides=False)


def test_what_eager_does_not_save_may_be_modified_before_the_backward_pass():
    def fn(x, y):
        shifted = x + 1
        return shifted, (shifted * 2).sin().sum() + (-distances(x, y)).exp().sum()

    def gradients(f):
        h = x * 1
        shifted, loss = f(h, y)
        h.zero_()
        shifted.zero_()
        return torch.autograd.grad(loss, [x, y])

    x, y = leaf(100, 3), leaf(120, 3)
    assert_same(gradients(compile_strict(fn)), gradients(fn), strides=False)


def block(x, w):
    return F.dropout(F.layer_norm(x @ w, (40,)).tanh(), 0.3) @ w


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_checkpoint_saves_its_inputs_and_replays_its_random_numbers(dynamic):
    def fn(x, w):
        return checkpoint(
            block, checkpoint(block, x, w, use_reentrant=False), w, use_reentrant=False
        )

    args = leaf(30, 40), leaf(40, 40)
    compiled = compile_strict(fn, dynamic=dynamic)
    compare(compiled, fn, *args)
    assert compiled.launches
    assert [t.shape for t in saved_by(compiled, *args) if t.dtype != torch.uint8] == [(30, 40)]


def test_a_selective_checkpoint_saves_what_its_policy_names():
    def policy(context, op, *args, **kwargs):
        is_saved = op is torch.ops.aten.sin.default
        return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE

    def contexts():
        return create_selective_checkpoint_contexts(policy)

    def fn(x, w):
        body = lambda x, w: (x @ w).sin().exp() @ w
        return checkpoint(body, x, w, use_reentrant=False, context_fn=contexts)

    x, w = leaf(30, 40), leaf(40, 40)
    assert_same(saved_by(check(fn, x, w), x, w), [(x @ w).sin()])


@st.composite
def choices(draw):
    costs, found = st.integers(0, 9), {}
    for value in range(draw(st.integers(1, 7))):
        operands = tuple(draw(st.sets(st.integers(0, value - 1), max_size=2))) if value else ()
        found[value] = Choice(draw(costs), draw(costs | st.just(NEVER)), operands)
    return found, draw(st.sets(st.sampled_from(list(found)), min_size=1))


@given(choices())
def test_the_cut_is_the_cheapest(problem):
    options, needed = problem

    def cost(recomputed):
        read = needed.union(*(options[value].operands for value in recomputed))
        saving = sum(options[value].saving for value in read - recomputed)
        return saving + sum(options[value].recomputing for value in recomputed)

    saved, recomputed = cheapest_cut(needed, options)
    assert saved == needed.union(*(options[v].operands for v in recomputed)) - recomputed
    subsets = (itertools.combinations(options, n) for n in range(len(options) + 1))
    assert cost(recomputed) == min(cost(set(each)) for each in itertools.chain(*subsets))
