import math

import pytest
import torch
import torch.nn.functional as F

from dynabackend.ops.registry import aten
from tests.ops.stepwise import assert_like_eager
from tests.support import check, compare, compile_strict


def test_cross_entropy_with_dynamic_sizes():
    def batch(rows, classes):
        target = torch.randint(classes, [rows])
        target[1] = -100
        return torch.randn(rows, classes, requires_grad=True), target

    fn = lambda x, target: F.cross_entropy(x, target)
    compare(check(fn, *batch(19, 37), dynamic=True), fn, *batch(70, 11))


def test_cross_entropy_stores_no_log_probabilities():
    fn = lambda x, target: F.cross_entropy(x, target, reduction="none")
    check(fn, torch.randn(19, 301), torch.randint(301, [19]), kernels=1)


def test_weighted_cross_entropy_of_images():
    def fn(x, target, weight):
        return F.cross_entropy(x, target, weight, ignore_index=2, label_smoothing=0.1)

    x = torch.randn(2, 5, 3, 19, requires_grad=True)
    check(fn, x, torch.randint(5, (2, 3, 19)), torch.rand(5))


def test_a_bad_target_raises():
    compiled = compile_strict(lambda x, target: F.cross_entropy(x, target))
    for bad in (5, -1, 2**40):
        with pytest.raises(IndexError, match="out of bounds"):
            compiled(torch.randn(3, 5), torch.tensor([0, bad, 1]))


@pytest.mark.parametrize("reduction", [0, 1, 2])
@pytest.mark.parametrize("weight", [None, torch.tensor([0.5, 2.0, 0.0])])
@pytest.mark.parametrize("target", [[0, 2, 1, 1], [1, 1], [], 2])
def test_ignored_targets_and_degenerate_batches(reduction, weight, target):
    target = torch.tensor(target, dtype=torch.int64)
    x = torch.randn(*target.shape, 3)
    x[..., 1] = -math.inf
    args = x, target, weight, reduction, 1
    loss, total_weight = assert_like_eager(aten.nll_loss_forward.default, *args)
    assert_like_eager(aten.nll_loss_backward.default, torch.randn_like(loss), *args, total_weight)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_elementwise_losses(reduction):
    def fn(x, target, weight):
        options = {"reduction": reduction}
        return (
            F.mse_loss(x, target, **options),
            F.smooth_l1_loss(x, target, beta=0.7, **options),
            F.huber_loss(x, target, delta=0.4, **options),
            F.binary_cross_entropy(x.sigmoid(), target, weight, **options),
            F.binary_cross_entropy_with_logits(x, target, weight, pos_weight=weight, **options),
        )

    check(fn, torch.randn(5, 37, requires_grad=True), torch.rand(5, 37), torch.rand(37))


def test_binary_cross_entropy_at_the_ends_of_its_range():
    p, target = torch.tensor([0.0, 0.0, 1.0, 1.0]), torch.tensor([0.0, 1.0, 0.0, 1.0])
    assert_like_eager(aten.binary_cross_entropy.default, p, target, None, 0)
    assert_like_eager(aten.binary_cross_entropy_backward.default, p + 1, p, target, None, 2)
    assert_like_eager(aten.binary_cross_entropy.default, p + 0.5, target)
    logits = torch.tensor([-200.0, -200.0, 200.0, 200.0])
    assert_like_eager(aten.binary_cross_entropy_with_logits.default, logits, target, None, None, 0)


def test_a_multilabel_margin_is_left_to_aten_which_pairs_only_the_labels():
    labels = torch.randint(50, (6, 50)).where(torch.arange(50) < 3, -1)
    fn = lambda x: F.multilabel_margin_loss(x.tanh(), labels)
    check(fn, torch.randn(6, 50, requires_grad=True), fallbacks=2, dynamic=True)
