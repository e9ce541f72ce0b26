import pytest
import torch
import torch.nn.functional as F

from dynabackend.ops.registry import aten
from tests.ops.stepwise import Stepwise, assert_like_eager
from tests.support import assert_same, check, compare

SUMS = {"rtol": 1e-4, "atol": 1e-4}


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def test_a_residual_layer_norm_is_one_kernel():
    def fn(x, residual, weight, bias):
        return F.layer_norm(x + residual, [37], weight, bias)

    check(fn, torch.randn(3, 7, 37), torch.randn(3, 7, 37), *torch.randn(2, 37), kernels=1)


def test_layer_norm_gradients_with_dynamic_sizes():
    def fn(x, weight, bias):
        return F.layer_norm(x, x.shape[-1:], weight, bias)

    compiled = check(fn, leaf(3, 7, 37), leaf(37), leaf(37), dynamic=True, **SUMS)
    compare(compiled, fn, leaf(5, 2, 70), leaf(70), leaf(70), **SUMS)


def test_absent_and_frozen_parameters():
    def fn(x, weight, bias):
        return (
            *(F.layer_norm(x, [5, 9]), F.layer_norm(x, [9], weight), F.rms_norm(x, [9], weight)),
            F.layer_norm(x, [9], None, bias),
        )

    check(fn, leaf(4, 5, 9), leaf(9), torch.randn(9), **SUMS)


@pytest.mark.parametrize("parameters", [torch.bfloat16, torch.float32], ids=str)
def test_half_precision_training(parameters):
    def fn(x, y, z, weight, mean, variance):
        trained = F.batch_norm(x, mean, variance, weight, training=True)
        return trained, F.layer_norm(y, [6], weight), F.group_norm(z, 2, weight, weight)

    inputs = [torch.randn(3, 6, 6).bfloat16().requires_grad_() for _ in range(3)]
    weight, *statistics = (torch.rand(6).to(parameters) for _ in range(3))
    check(fn, *inputs, weight, *statistics, rtol=2e-2, atol=2e-2)


def test_batch_norm_with_a_workspace_trains_in_mixed_precision():
    fn = lambda *tensors: torch.ops.aten._batch_norm_with_update(*tensors, 0.1, 1e-5)
    x = torch.randn(4, 3, 5).bfloat16().requires_grad_()
    check(fn, x, leaf(3), leaf(3), torch.randn(3), torch.rand(3))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_image_norms(layout):
    def fn(x, weight, bias, mean, variance):
        frozen = F.batch_norm(x, mean + 1, variance + 1, weight, bias)
        trained = F.batch_norm(x, mean, variance, weight, bias, training=True, momentum=0.3)
        return frozen, trained, F.group_norm(x, 3, weight, bias), F.instance_norm(x)

    x = (torch.randn(2, 18, 5, 7) + 3).contiguous(memory_format=layout).requires_grad_()
    check(fn, x, leaf(18), leaf(18), torch.randn(18), torch.rand(18), **SUMS)


@pytest.mark.parametrize("parameters", [torch.bfloat16, torch.float32], ids=str)
def test_saved_statistics_have_eagers_dtype(parameters):
    x, weight = torch.randn(2, 4, 4).bfloat16(), torch.rand(4).to(parameters)
    loose = {"rtol": 2e-2, "atol": 2e-2}
    assert_like_eager(aten.native_layer_norm.default, x, [4], weight, weight, 1e-5, within=loose)
    group_norm = aten.native_group_norm.default
    assert_like_eager(group_norm, x, weight, weight, 2, 4, 4, 2, 1e-5, within=loose)
    batch_norm = aten._native_batch_norm_legit_functional.default
    for training in (False, True):
        assert_like_eager(batch_norm, x, *[weight] * 4, training, 0.1, 1e-5, within=loose)


def test_the_fused_rms_norm_of_gpus_matches_the_composite():
    x, weight, grad = leaf(3, 5, 8), leaf(8), torch.randn(3, 5, 8)
    expected = F.rms_norm(x, [8], weight)
    gradients = torch.autograd.grad(expected, (x, weight), grad)
    args = x.detach(), [8], weight.detach(), None
    y, rstd = Stepwise(aten._fused_rms_norm.default, args, {})(*args)
    assert_same(y, expected)
    args = grad, x.detach(), [8], rstd, weight.detach(), [True, True]
    assert_same(Stepwise(aten._fused_rms_norm_backward.default, args, {})(*args), gradients)


def test_the_batch_norms_that_return_a_workspace():
    x, parameters = torch.randn(3, 4, 5), torch.rand(4, 4).unbind()
    assert_like_eager(aten._batch_norm_no_update.default, x, *parameters, 0.1, 1e-5)
    train = aten._batch_norm_with_update_functional.default
    _, mean, rstd, reserve, *_ = assert_like_eager(train, x, *parameters, 0.1, 1e-5)
    args = *parameters[:3], mean, rstd, True, 1e-5, [True] * 3, reserve
    assert_like_eager(aten.batch_norm_backward.default, torch.randn_like(x), x, *args)


@pytest.mark.parametrize("has_weight", [False, True])
def test_group_norm_with_channels_last(has_weight):
    x = torch.randn(2, 12, 5, 7).contiguous(memory_format=torch.channels_last).requires_grad_()
    parameters = [torch.randn(12, requires_grad=True) for _ in range(2 * has_weight)]
    assert not check(lambda x, *rest: F.group_norm(x, 3, *rest), x, *parameters).library_calls
