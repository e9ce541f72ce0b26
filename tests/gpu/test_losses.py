"""What an H100 would run for wide losses at awkward sizes."""

import math

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from benchmarks.gpu import resources
from benchmarks.gpu.workloads import GpuWorkload
from benchmarks.gpu_counts import gpu_kernels, our_counts
from dynabackend.report.traffic import temporary_bytes

ROWS, CLASSES, WIDTH = 20_002, 20_011, 776


def counting(x):
    return torch.arange(len(x), device=x.device)


def vocabulary(hidden, weight, scale, target):
    logits = ((F.linear(hidden, weight) / 30).tanh() * 30).float()
    logits = logits.masked_fill(counting(weight) >= 20_000, -math.inf)
    loss = F.cross_entropy(logits, target, ignore_index=3)
    return loss + 1e-4 * logits.logsumexp(-1).square().mean()


def by_hand(hidden, weight, scale, target):
    logs = (F.linear(hidden, weight).float() * scale).log_softmax(-1)
    return (logs.exp() * logs).sum(-1).mean() - logs[counting(hidden), target].mean()


def contrastive(hidden, weight, scale, target):
    logits = (hidden @ weight[:ROWS].T).float() * scale.exp()
    return F.cross_entropy(logits, counting(hidden)) + F.cross_entropy(logits.T, counting(hidden))


def sigmoid(hidden, weight, scale, target):
    signs = 2 * (counting(hidden)[:, None] == counting(weight[:ROWS])) - 1
    return -F.logsigmoid(signs * ((hidden @ weight[:ROWS].T).float() * scale.exp() - scale)).sum()


def plans_of(loss, dtype=torch.bfloat16):
    def build(_):
        floats = [torch.empty(n, WIDTH, dtype=dtype) for n in (ROWS, CLASSES)] + [torch.empty(())]
        return loss, (*(x.requires_grad_() for x in floats), torch.empty(ROWS, dtype=torch.int64))

    return resources.plans_of(GpuWorkload("", "", build, trains=True), ["cuda:90"])["cuda:90"]


def launches_for_a_chunk(compilation):
    kernels = gpu_kernels([compilation])
    repeated = (step for step, runs in compilation.plan.runs.items() if runs > 1)
    return sum(kernels[step].launch_count if step in kernels else 1 for step in repeated)


@pytest.mark.parametrize(
    ("loss", "launches"), [(vocabulary, 27), (by_hand, 26), (contrastive, 36), (sigmoid, 26)]
)
def test_a_chunk_takes_three_products_and_one_kernel_that_overwrites_it(loss, launches):
    forward, backward = plans = plans_of(loss)
    assert launches_for_a_chunk(forward) == 4 and our_counts(plans).launches <= launches
    chunk = 4096 * CLASSES * 2
    assert temporary_bytes(forward.plan, forward.plan.graph.returned) < 1.01 * chunk
    assert resources.largest_bytes(plans) <= chunk
    assert not any("tl.dot" in kernel.source for kernel in backward.kernels.values())
    assert not backward.plan.graph.calls


def test_cublas_adds_up_a_float16_gradient_in_float32():
    _, backward = plans_of(vocabulary, torch.float16)
    names = [step.op_name for step in backward.plan.runs if step not in backward.kernels]
    assert "aten.addmm.dtype_out" in names and launches_for_a_chunk(backward) == 3


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: -(x.float().softmax(-1) * x.float().log_softmax(-1)).sum(-1),
        lambda x: torch.ops.aten._log_softmax(x, -1, True)[:, 0].sum(),  # as under autocast
    ],
)
def test_a_softmax_of_half_floats_saves_no_float32_matrix(fn):
    build = lambda _: (fn, (torch.empty(3001, CLASSES, dtype=torch.float16, requires_grad=True),))
    plans = resources.plans_of(GpuWorkload("", "", build, trains=True), ["cuda:90"])["cuda:90"]
    assert resources.largest_bytes(plans) == 3001 * CLASSES * 2
