import pytest
import torch

from benchmarks import ops
from benchmarks.programs.ops_cases import CASES, Operands


def test_every_lowered_op_has_a_case():
    assert ops.ops_without_a_case() == []


def test_eager_runs_every_case():
    operands = Operands("small", "contiguous", torch.float32)
    for name in CASES.keys() - {"_fused_rms_norm_backward"}:  # only CUDA has a kernel for it
        fn, tensors = ops.as_function(CASES[name](operands))
        fn(*tensors)


def test_a_variant_is_compiled_and_checked():
    variant = ops.Variant("avg_pool2d", "small", "channels_last", "bfloat16", "backward", "dynamic")
    result = ops.race(variant, rounds=1)
    assert (result.failure, result.route) == ("", "kernels")


def test_a_wrong_result_is_found():
    x = torch.randn(100)
    with pytest.raises(ValueError, match="off by"):
        ops.check(x * 1.01, x, x.double, x.dtype, has_values=True)


def test_a_loss_is_ours_only_if_dynamo_alone_is_quicker():
    variant = ops.Variant("add")
    assert not ops.Result(variant, eager=50e-6, ours=90e-6).is_loss
    assert not ops.Result(variant, eager=150e-6, ours=220e-6, dynamo=215e-6).is_our_loss
    assert ops.Result(variant, eager=150e-6, ours=400e-6, dynamo=215e-6).is_our_loss
