"""Programs on complex numbers. A builder takes the size that memory grows with."""

import math

import torch
from torch import rand, randn

from benchmarks.programs.registry import Program, workload


@workload("streaming")
def fourier_sum(n: int = 3000) -> Program:
    def fn(points, frequencies, weights):
        return torch.exp(-2j * math.pi * (frequencies @ points.T)) @ weights

    return fn, (rand(n, 2), randn(n, 2), randn(n, dtype=torch.complex64))


@workload("complex")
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
