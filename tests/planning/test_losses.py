"""A linear layer and its loss store no logits, in either pass."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from benchmarks.programs import streaming
from dynabackend.graph.graph import tensors_in
from dynabackend.options import Options
from dynabackend.pipeline import Pipeline
from dynabackend.report.traffic import temporary_bytes
from tests.planning.plans import temporaries
from tests.support import Compiled, check
from tests.tracing import Traced

ROWS, CLASSES = 701, 1203


def smoothed(hidden, weight, bias, target):
    logits = F.linear(hidden, weight, bias)
    return F.cross_entropy(logits, target, bias.detach().exp(), ignore_index=3, label_smoothing=0.1)


def with_z_loss(hidden, weight, bias, target):
    logits = F.linear(hidden, weight)
    return F.cross_entropy(logits, target) + 0.01 * logits.logsumexp(-1).square().mean()


def symmetric(hidden, weight, bias, target):
    logits = F.normalize(hidden) @ F.normalize(weight[:ROWS]).T * bias[0].exp()
    same = torch.arange(ROWS)
    return F.cross_entropy(logits, same) + F.cross_entropy(logits.T, same)


def sigmoid(hidden, weight, bias, target):
    signs = 2 * (target[:, None] == torch.arange(CLASSES)) - 1
    return -F.logsigmoid(signs * (hidden @ weight.T * bias[0].exp() + bias[1])).sum()


def held_bytes(compiled):
    """Return the size of all temporaries and saved tensors, and of the largest scratch."""
    forward = compiled.compilations[0].plan.graph
    saved = {x.base for x in tensors_in(forward.outputs)[1:]} - {*tensors_in(forward.inputs)}
    scratch = (
        kernel.scratch_bytes([*map(each.inputs.env.estimate, launch.sizes)])
        for each in compiled.compilations
        for launch, kernel in each.kernels.items()
    )
    tensors = [*temporaries(compiled), *saved]
    return sum(x.estimated_numel * x.dtype.itemsize for x in tensors) + max(scratch)


@pytest.mark.parametrize("loss", [smoothed, with_z_loss, symmetric, sigmoid])
def test_losses_have_eagers_gradients_and_store_no_logits(loss):
    shapes = (ROWS, 19), (CLASSES, 19), (CLASSES,)
    floats = [randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    compiled = check(loss, *floats, torch.randint(CLASSES, (ROWS,)), memory_budget=0)
    assert held_bytes(compiled) < ROWS * ROWS * 8 / 2


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("build", "size"),
    [
        (streaming.nearest_neighbours, 32_768),
        (streaming.retrieval, 26_844),
        (streaming.softcap_attention, 11_586),
        (streaming.window_attention, 16_384),
        (streaming.linear_cross_entropy, 33_555),
        (streaming.biased_attention, 16_384),
    ],
)
def test_a_matrix_of_4_gib_takes_under_32_mib(build, size, dynamic):
    (fn, args), compiled = build(size), Compiled()
    # A wide loss would spend its budget on chunks.
    options = {"memory_budget": 0} if build is streaming.linear_cross_entropy else {}
    pipeline = Pipeline(Options(strict=True, **options), compiled.compilations.append)
    Traced(lambda *args: [fn(*args)], pipeline.compile_captured, dynamic).compile(*args)
    assert compiled.launches and held_bytes(compiled) < 32 << 20


def test_a_wide_loss_forms_its_gradients_early_within_the_budget():
    (fn, args), compiled = streaming.linear_cross_entropy(33_555), Compiled()
    pipeline = Pipeline(Options(strict=True), compiled.compilations.append)
    Traced(lambda *args: [fn(*args)], pipeline.compile_captured, False).compile(*args)
    forward, backward = compiled.compilations
    assert max(forward.plan.runs.values()) > 1 and max(backward.plan.runs.values()) == 1
    assert temporary_bytes(forward.plan, set()) < Options().memory_budget
