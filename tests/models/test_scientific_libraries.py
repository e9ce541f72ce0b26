"""GeomLoss, GPyTorch and torchdiffeq, each if it is installed."""

import pytest
import torch

from tests.support import assert_same, check, compile_strict

LINEAR = {"memory_budget": 0, "rtol": 1e-3, "atol": 1e-4}


def largest_float_buffer(compiled):
    tensors = (tensor for launch in compiled.launches for tensor in launch.tensors)
    return max(x.estimated_numel for x in tensors if x.dtype.is_floating_point)


def clouds():
    return torch.rand(900, 3, requires_grad=True), torch.rand(800, 3, requires_grad=True)


@pytest.mark.parametrize("loss", ["gaussian", "sinkhorn"])
def test_geomloss_takes_linear_memory(loss):
    geomloss = pytest.importorskip("geomloss")
    settings = {"blur": 1.0, "diameter": 2.0, "debias": False, "backend": "tensorized"}
    compiled = check(geomloss.SamplesLoss(loss, **settings), *clouds(), **LINEAR)
    assert largest_float_buffer(compiled) < 10_000


def test_gpytorchs_distances_take_linear_memory():
    kernels = pytest.importorskip("gpytorch").kernels

    def product(x, y, v):
        return kernels.rbf_kernel.postprocess_rbf(kernels.kernel.sq_dist(x, y)) @ v

    compiled = check(product, *clouds(), torch.randn(800, 2) / 30, **LINEAR)
    assert largest_float_buffer(compiled) < 10_000


def test_a_gpytorch_kernel_trains():
    kernel = pytest.importorskip("gpytorch").kernels.MaternKernel(2.5)
    compiled, args = compile_strict(kernel.forward, fullgraph=False), torch.rand(2, 30, 3)
    ours, theirs = (
        (value := f(*args), torch.autograd.grad(value.sum(), kernel.raw_lengthscale))
        for f in (compiled, kernel.forward)
    )
    assert_same(ours, theirs, rtol=1e-4, atol=1e-5)
    assert compiled.launches and not compiled.fallbacks


class Dynamics(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)

    def forward(self, t, y):
        return self.layer(y).tanh() * t.cos()


@pytest.mark.parametrize("how", ["odeint", "odeint_adjoint", "inside a compiled function"])
def test_dopri5_trains_through_a_compiled_right_hand_side(how):
    torchdiffeq = pytest.importorskip("torchdiffeq")
    dynamics, start = Dynamics(), torch.randn(5, 2, requires_grad=True)
    solver, sources = getattr(torchdiffeq, how, torchdiffeq.odeint), [start, *dynamics.parameters()]
    settings = {"adjoint_params": sources[1:]} if how == "odeint_adjoint" else {}

    @torch.compiler.disable
    def solve(f, y):
        return solver(f, y, torch.tensor([0.0, 1.0]), rtol=1e-5, method="dopri5", **settings)

    def loss(f):
        return solve(f, start * 2).square().sum()

    outer = loss if hasattr(torchdiffeq, how) else compile_strict(loss, fullgraph=False)
    compiled = compile_strict(dynamics)
    ours, theirs = (torch.autograd.grad(x, sources) for x in (outer(compiled), loss(dynamics)))
    assert_same(ours, theirs, rtol=1e-3, atol=1e-4, strides=False)
    assert compiled.launches and not compiled.fallbacks
