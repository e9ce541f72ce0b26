import re
import runpy
import tempfile

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dynabackend
from dynabackend.ops.registry import LOWERINGS, aten
from dynabackend.runtime import verify
from tests.support import check, compile_strict, run_with_gradients

randn = torch.randn


@pytest.fixture(autouse=True)
def scripts_go_to(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def wrong_cosine(monkeypatch):
    monkeypatch.setitem(LOWERINGS, aten.cos.default, LOWERINGS[aten.sin.default])


def program(x):
    middle = torch.mode(x.exp(), -1).values
    return (middle.cos() * 2).t()


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_first_wrong_kernel_is_named_with_a_script(dynamic, wrong_cosine, monkeypatch):
    with pytest.raises(dynabackend.VerificationError) as caught:
        compile_strict(program, dynamic=dynamic, verify=True)(randn(10, 12, 14))
    message = str(caught.value)
    assert "kernel 2 of the inference graph (cos, mul)" in message
    assert "return (middle.cos() * 2).t()" in message and "mode" not in message
    script = re.search(r"python (.+)", message)[1]
    with pytest.raises(AssertionError, match="not close"):
        runpy.run_path(script)
    monkeypatch.undo()
    torch._dynamo.reset()
    runpy.run_path(script)


def test_backward_kernels_are_checked(wrong_cosine):
    with pytest.raises(dynabackend.VerificationError, match="of the backward graph"):
        run_with_gradients(compile_strict(torch.sin, verify=True), [randn(9, requires_grad=True)])


def test_updates_in_place_are_checked(wrong_cosine):
    with pytest.raises(dynabackend.VerificationError):
        compile_strict(lambda x: x.cos_(), verify=True)(randn(9))


def test_an_op_is_checked_after_its_operand_was_updated():
    pairs = [randn(5), randn(7)], [randn(5), randn(7)]
    check(lambda xs, ys: torch._foreach_add_(xs, ys, alpha=0.5), *pairs, verify=True)


def test_a_small_error_is_found(monkeypatch):
    exact = LOWERINGS[aten.mul.Tensor]
    off = lambda x, y: exact.function(x, y * 1.0001)
    monkeypatch.setitem(LOWERINGS, aten.mul.Tensor, type(exact)(off, False))
    with pytest.raises(dynabackend.VerificationError):
        compile_strict(lambda x: (x * 3.0).softmax(0), verify=True)(randn(100))


def update(x, y):
    x.mul_(y).tanh_()
    return x.sum(), torch.zeros_like(y)[1:] + x[x > 0].mean() * x.shape[0]


@pytest.mark.parametrize("dynamic", [False, True])
def test_mutation_and_data_dependent_sizes_pass(dynamic):
    check(update, randn(40), randn(40), verify=True, dynamic=dynamic, fallbacks=1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_rounding_and_cancellation_pass(dtype, monkeypatch):
    def cancelling(x):
        y = F.layer_norm(x + 100, x.shape[1:])
        return y.sum(1), (x.exp().log() - x) > 0, F.dropout(x.sigmoid()).argmax(0), F.gelu(x * 3)

    jittered = []
    original = verify.run_jittered
    monkeypatch.setattr(verify, "run_jittered", lambda *a: jittered.append(a) or original(*a))
    compile_strict(cancelling, verify=True)(randn(50, 1000, dtype=dtype))
    assert jittered, "no result differed from ATen's at all"


def test_a_transformer_layer_passes():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1)
    compiled = compile_strict(layer, verify=True)
    run_with_gradients(compiled, [randn(10, 3, 16)], list(layer.parameters()))
    assert [c.role for c in compiled.compilations] == ["forward", "backward"]
