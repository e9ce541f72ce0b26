"""None, wherever it can stand. It is gone before kernels are made."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from dynabackend.targets import cpu
from dynabackend_codegen.ir.expr import Apply
from tests.support import IS_OLD_TORCH, check, compare, compile_strict


def clamped_norm(x, weight, bias, low):
    return F.layer_norm(x, x.shape[-1:], weight, bias).clamp(low, x.amax(-1, keepdim=True))


def patterns(*optional):
    return list(itertools.product(*((value, None) for value in optional)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_arguments_flip_between_tensor_and_none_in_any_order(dynamic):
    compiled = compile_strict(clamped_norm, dynamic=dynamic)
    calls = patterns(randn(20), randn(20), randn(20)) * 3
    random.Random(0).shuffle(calls)
    for optional in calls:
        compare(compiled, clamped_norm, randn(12, 20), *optional)
    assert compiled.dynamo_graphs == len(compiled.launches) == 8
    for compilation in compiled.compilations:
        (launch,) = compilation.plan.launches
        given = [value for value in compilation.plan.graph.inputs if hasattr(value, "strides")]
        assert len(launch.tensors) == len(given) + 1 and not launch.scalars


def arithmetic(compiled):
    nodes = [node for k in compiled.launches for nest in k.kernel.nests for node in nest.nodes]
    return sorted(node.prim.name for node in nodes if isinstance(node, Apply))


def test_an_absent_operand_costs_no_arithmetic():
    x = randn(12, 20)
    assert arithmetic(check(lambda x: x.clamp(None, 0.5), x)) == ["lt", "select"]
    full, plain = (
        arithmetic(check(lambda x, w, b: F.layer_norm(x, [20], w, b), x, *optional))
        for optional in [(randn(20), randn(20)), (None, None)]
    )
    assert len(plain) < len(full)


def every_slot(x, images, labels, index):
    return (
        F.linear(x, x[:4], None),
        F.rms_norm(x, [20], None),
        F.group_norm(images, 2, None, x[0, :4]),
        F.batch_norm(images, None, None, None, None, training=True),
        F.instance_norm(images),
        F.cross_entropy(x, labels, None),
        F.binary_cross_entropy_with_logits(x, x.sigmoid().detach(), None, pos_weight=None),
        x.clamp(None, x[0]),
        x[:, index],
        images[:, index, :, index],
        x[None, :, None] * 2,
        x.sum(None),
        torch.ops.aten.index_put(x, [None, index], x[:, :3] * 2),
        None,
    )


@pytest.mark.skipif(IS_OLD_TORCH, reason="the backward pass raises in eager")
def test_none_in_every_slot_forward_and_backward():
    x, images = randn(12, 20, requires_grad=True), randn(3, 4, 5, 6, requires_grad=True)
    check(
        every_slot,
        x,
        images,
        torch.randint(20, (12,)),
        torch.tensor([3, 0, 1]),
        atol=1e-4,
        rtol=1e-4,
    )


def test_inputs_that_need_no_gradient_get_none():
    fn = lambda x, weight, bias: F.layer_norm(x, [20], weight, bias)
    for wanted in range(3):
        args = [randn(12, 20), randn(20), randn(20)]
        args[wanted].requires_grad_()
        backward = check(fn, *args).compilations[-1]
        assert backward.role == "backward"
        assert sum(output is not None for output in backward.plan.graph.outputs) == 1


@pytest.mark.cpu_only
def test_kernels_that_patterns_have_in_common_compile_once(monkeypatch):
    def fn(x, y, scale, shift):
        y = y if scale is None else y * scale
        return x.cos().softmax(-1), (y if shift is None else y + shift).atan()

    built, compile_kernel = [], cpu.CpuTarget.build

    def counting(target, launch):
        built.append(launch)
        return compile_kernel(target, launch)

    monkeypatch.setattr(cpu.CpuTarget, "build", counting)
    compiled = compile_strict(fn)
    for optional in patterns(randn(53), randn(53)):
        compare(compiled, fn, randn(17, 47), randn(53), *optional)
    assert len(compiled.launches) == 8
    assert len(built) == 5


def test_many_optionals_need_only_a_higher_recompile_limit():
    def fn(x, *terms):
        return sum((term for term in terms if term is not None), x * 2)

    compiled = compile_strict(fn)
    with torch._dynamo.config.patch(recompile_limit=16):
        for optional in patterns(*(randn(9) for _ in range(4))):
            compare(compiled, fn, randn(9), *optional, exact=True)
    assert len(compiled.launches) == 16
