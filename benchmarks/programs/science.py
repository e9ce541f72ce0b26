"""Programs on complex numbers and on forces. A builder takes the size that memory grows with."""

import math

import torch
from torch import Tensor, nn, rand, randn

from benchmarks.programs.registry import Program, workload


@workload("streaming", large_sizes=(20_000,))
def fourier_sum(n: int = 3000) -> Program:
    def fn(points, frequencies, weights):
        return torch.exp(-2j * math.pi * (frequencies @ points.T)) @ weights

    return fn, (rand(n, 2), randn(n, 2), randn(n, dtype=torch.complex64))


@workload("complex", large_sizes=(20_000,))
def helmholtz_sum(n: int = 3000) -> Program:
    def fn(targets, sources, strengths):
        r = (targets[:, None] - sources[None]).norm(dim=-1)
        return (torch.exp(8j * r) / (4 * math.pi * r)) @ strengths

    return fn, (rand(n, 3) + 1, rand(n, 3), randn(n, dtype=torch.complex64))


@workload("complex")
def complex_rotary(n: int = 2048) -> Program:
    def fn(x, turns):
        pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * turns[:, None]).flatten(3)

    angles = torch.outer(torch.arange(n), 1e4 ** -torch.linspace(0, 1, 64))
    return fn, (randn(2, n, 32, 128), torch.polar(torch.ones_like(angles), angles))


@workload("complex")
def split_step(n: int = 512) -> Program:
    """One step of the nonlinear Schroedinger equation, in which the FFTs stay library calls."""

    def fn(wave, potential, energies):
        wave = wave * torch.exp(-0.01j * (potential + wave.abs() ** 2))
        return torch.fft.ifft2(torch.fft.fft2(wave) * torch.exp(-0.01j * energies))

    return fn, (randn(n, n, dtype=torch.complex64), rand(n, n), rand(n, n) * 100)


def force_loss(energy: Tensor, x: Tensor, target: Tensor) -> Tensor:
    (slope,) = torch.autograd.grad(energy, x, create_graph=True)
    return (slope + target).square().mean()


@workload("forces_training", is_second_order=True, large_sizes=(20_000,))
def pairwise_forces(n: int = 2000) -> Program:
    """A screened Coulomb energy, whose charges and range are learnt."""

    def fn(x, charges, screening, target):
        r = ((x[:, None] - x[None]).square().sum(-1) + 0.01).sqrt()
        energy = (charges[:, None] * charges[None] * (-screening * r).exp() / r).sum() / 2
        return force_loss(energy, x, target)

    leaves = rand(n, 3) * 10, randn(n), torch.tensor(0.5)
    return fn, (*(leaf.requires_grad_() for leaf in leaves), randn(n, 3))


@workload("forces_training", is_second_order=True)
def mlp_forces(n: int = 8192) -> Program:
    """The energy of each sample comes from a network with three hidden layers of 64."""
    hidden = (layer for size in (3, 64, 64) for layer in (nn.Linear(size, 64), nn.SiLU()))
    model = nn.Sequential(*hidden, nn.Linear(64, 1, bias=False))

    def fn(x, target):
        return force_loss(model(x).sum(), x, target)

    return fn, (randn(n, 3, requires_grad=True), randn(n, 3))


@workload("forces_training", is_second_order=True)
def mlp_forces_small() -> Program:
    return mlp_forces(1024)


@workload("forces_training", is_second_order=True, traces_autograd=True)
def mlp_forces_traced() -> Program:
    return mlp_forces()


@workload("forces_training", is_second_order=True, traces_autograd=True)
def shooting_traced(n: int = 1000) -> Program:
    """Landmarks follow a geodesic for three steps, each with the gradients of a Hamiltonian."""

    def fn(q, p, target):
        for _ in range(3):
            kernel = (-(q[:, None] - q[None]).square().sum(-1)).exp()
            energy = (p * (kernel @ p)).sum() / 2
            by_q, by_p = torch.autograd.grad(energy, (q, p), create_graph=True)
            q, p = q + 0.1 * by_p, p - 0.1 * by_q
        return (q - target).square().mean()

    return fn, (randn(n, 3, requires_grad=True), (randn(n, 3) / 10).requires_grad_(), randn(n, 3))
