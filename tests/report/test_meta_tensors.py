"""On meta tensors, `explain` shows the plan that a GPU would get."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

import dynabackend


def steps(report):
    calls = [call.op for call in (*report.library_calls, *report.fallbacks)]
    return [kernel.ops for kernel in report.kernels], calls


def test_casts_copies_and_factories_are_planned_as_on_a_device():
    def fn(x):
        ramp = torch.arange(x.size(1), device=x.device) + torch.full_like(x, 2) + x.new_ones(1)
        return (x.t().contiguous().t().clone().half() * ramp).softmax(-1)

    on_meta = dynabackend.explain(fn)(torch.empty(1 << 20, 1 << 16, device="meta"))
    with FakeTensorMode():
        on_fake = dynabackend.explain(fn, "cuda:90")(torch.empty(1 << 20, 1 << 16))
    assert steps(on_meta) == steps(on_fake) and not on_meta.fallbacks
    assert "@triton.jit" in on_meta.kernels[0].source


def test_constants_can_be_traced():
    fn = lambda x: x[:, [0, 2]] * torch.tensor([2.0, 3.0], device=x.device)
    report = dynabackend.explain(fn)(torch.empty(1 << 30, 4, device="meta"))
    assert report.kernels and not report.fallbacks


def test_a_loss_keeps_its_gradient():
    x = torch.empty(4096, 50257, device="meta", requires_grad=True)
    target = torch.empty(4096, dtype=torch.long, device="meta")
    report = dynabackend.explain(lambda x, t: F.cross_entropy(x, t), "cuda:80")(x, target)
    assert [bool(graph.kernels) for graph in report.graphs] == [True, True]
    assert not report.fallbacks


@pytest.mark.parametrize(("dtype", "kind"), [(torch.half, "flash"), (torch.float, "efficient")])
def test_attention_is_a_call_of_the_library(dtype, kind):
    q = torch.empty(2, 16, 4096, 64, dtype=dtype, device="meta", requires_grad=True)
    mask = torch.empty(4096, 4096, dtype=torch.bool, device="meta") if kind != "flash" else None
    report = dynabackend.explain(lambda q: F.scaled_dot_product_attention(q, q, q, mask))(q)
    assert [kind in call.op for call in report.library_calls] == [True, True]
    assert not report.fallbacks
