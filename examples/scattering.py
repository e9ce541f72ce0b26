"""The sound field of many point sources, near and far. No complex matrix is ever stored."""

import argparse
import math

import torch
from torch import Tensor

WAVENUMBER = 6.0


@torch.compile(backend="dynabackend")
def helmholtz_sum(targets: Tensor, sources: Tensor, strengths: Tensor) -> Tensor:
    r = (targets[:, None] - sources[None]).norm(dim=-1)
    return (torch.exp(1j * WAVENUMBER * r) / (4 * math.pi * r)) @ strengths


@torch.compile(backend="dynabackend")
def fourier_sum(frequencies: Tensor, sources: Tensor, strengths: Tensor) -> Tensor:
    return torch.exp(-1j * (frequencies @ sources.T)) @ strengths


def main(points: int) -> float:
    """Far away, the field is a spherical wave times the Fourier transform of the sources."""
    torch.manual_seed(0)
    sources, strengths = torch.rand(points, 3) - 0.5, torch.randn(points, dtype=torch.complex64)
    directions, radius = torch.nn.functional.normalize(torch.randn(points, 3)), 200.0
    field = helmholtz_sum(directions * radius, sources, strengths)
    wave = torch.exp(torch.tensor(1j * WAVENUMBER * radius)) / (4 * math.pi * radius)
    far_field = wave * fourier_sum(WAVENUMBER * directions, sources, strengths)
    error = ((field - far_field).norm() / field.norm()).item()
    print(f"{points} sources: the far-field formula is off by {error:.2%}")
    return error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=20_000)
    main(parser.parse_args().points)
