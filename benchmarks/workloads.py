"""The programs that are measured: plain PyTorch as a user writes it, at usual sizes.

A suite whose name ends in `training` runs forward and backward; the others run under `no_grad`.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn, randn

from benchmarks.programs import (  # noqa: F401  (they fill the table)
    fields,
    indexed,
    matrices,
    models,
    ordering,
    pitfalls,
    recurrences,
    routed,
    science,
    streaming,
)
from benchmarks.programs.registry import WORKLOADS, Program, Workload, chosen, workload

__all__ = ["MEMORY_BOUND_SUITES", "SUITES", "WORKLOADS", "Program", "Workload", "select"]

SUITES = (
    "elementwise",
    "reduction",
    "outer",
    "outer_extra",
    "models",
    "training",
    "streaming",
    "streaming_training",
    "complex",
    "language",
    "language_extra",
    "half_language",
    "vision",
    "vision_training",
    fields.SUITE,
    "forces_training",
    "indexed",
    "matrices",
    "ordering",
    "routed",
    "routed_training",
    "size_changes",
    "pitfalls",
    "pitfalls_training",
    "calls",
    "calls_training",
    "recurrent",
    "recurrent_training",
    "unrolled",
    "unrolled_training",
)
MEMORY_BOUND_SUITES = ("elementwise", "reduction")


def select(names: Sequence[str]) -> list[Workload]:
    """The workloads that `names` name, directly or by their suite, in suite order."""
    return sorted(chosen(names, WORKLOADS), key=lambda each: SUITES.index(each.suite))


@workload("elementwise")
def bias_gelu() -> Program:
    return lambda x, b: F.gelu(x + b), (randn(2048, 3072), randn(3072))


@workload("elementwise")
def swiglu() -> Program:
    return lambda x, y: F.silu(x) * y, (randn(4096, 4096), randn(4096, 4096))


@workload("elementwise")
def lstm_gates() -> Program:
    def fn(gates, c):
        i, f, g, o = gates.chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c

    return fn, (randn(256, 4096), randn(256, 1024))


@workload("elementwise")
def adam_step() -> Program:
    def fn(p, g, m, v):
        m.lerp_(g, 0.1)
        v.mul_(0.999).addcmul_(g, g, value=0.001)
        return p.addcdiv_(m, v.sqrt() + 1e-8, value=-1e-3)

    return fn, (randn(1 << 22), randn(1 << 22), randn(1 << 22), torch.rand(1 << 22))


@workload("elementwise")
def transposed_add() -> Program:
    return lambda a, b: (a + b.t()).relu(), (randn(2000, 2000), randn(2000, 2000))


@workload("elementwise")
def tiny_chain() -> Program:
    return lambda x, y: (x * y + 1).tanh() * x - y, (randn(64), randn(64))


@workload("outer")
def rope() -> Program:
    def fn(q, pos, inv_freq):
        angle = torch.outer(pos, inv_freq)
        angle = torch.cat((angle, angle), -1)
        lo, hi = q.chunk(2, -1)
        return q * angle.cos() + torch.cat((-hi, lo), -1) * angle.sin()

    return fn, (randn(32, 1024, 128), torch.arange(1024.0), 1e4 ** -(torch.arange(64) / 64))


@workload("outer")
def alibi_softmax() -> Program:
    def fn(scores, slopes):
        pos = torch.arange(scores.size(-1), device=scores.device)
        distance = pos[None, :] - pos[:, None]
        biased = scores + slopes[:, None, None] * distance
        return biased.masked_fill(distance > 0, -math.inf).softmax(-1)

    return fn, (randn(16, 512, 512), 2 ** -torch.linspace(0.5, 8, 16))


@workload("outer")
def adafactor_update() -> Program:
    def fn(g, row, col):
        square = g * g + 1e-30
        row, col = row.lerp(square.mean(1), 0.1), col.lerp(square.mean(0), 0.1)
        u = g * torch.outer(row / row.mean(), col).rsqrt()
        return u / u.square().mean().sqrt().clamp(min=1.0), row, col

    return fn, (randn(2048, 2048), torch.rand(2048), torch.rand(2048))


@workload("outer")
def delta_rule_step() -> Program:
    def fn(state, q, k, v, decay, beta):
        state = state * decay[..., None, None]
        error = v - torch.einsum("bhkv,bhk->bhv", state, k)
        state = state + torch.einsum("bhk,bhv->bhkv", k, error * beta[..., None])
        return torch.einsum("bhkv,bhk->bhv", state, q), state

    q, k, v = (F.normalize(randn(8, 16, 128), dim=-1) for _ in range(3))
    return fn, (randn(8, 16, 128, 128), q, k, v, torch.rand(8, 16), torch.rand(8, 16))


@workload("outer")
def rank1_updates() -> Program:
    def fn(h, s, y):  # the BFGS inverse-Hessian update
        rho, hy = 1 / (y @ s), h @ y
        h = torch.addr(h, s, s, alpha=1.0) + torch.outer(s, s) * (rho * rho * (y @ hy) + rho - 1)
        return h - rho * (torch.ger(hy, s) + torch.ger(s, hy))

    s = randn(2048)
    return fn, (randn(2048, 2048), s, s + 0.1 * randn(2048))


def gaussian_product(x: Tensor, y: Tensor, b: Tensor) -> Tensor:
    return (-((x[:, None] - y[None]) ** 2).sum(-1)).exp() @ b


@workload("outer")
def gaussian_matvec() -> Program:
    return gaussian_product, (randn(4096, 3), randn(4096, 3), randn(4096, 4))


@workload("outer")
def nbody() -> Program:
    def fn(pos, mass):
        d = pos[None] - pos[:, None]
        return (d * (mass * (d.square().sum(-1) + 0.01) ** -1.5)[..., None]).sum(1)

    return fn, (randn(2048, 3), torch.rand(2048))


@workload("outer")
def sinkhorn_step() -> Program:
    def fn(x, y, g):
        cost = (x[:, None] - y[None]).square().sum(-1)
        f = -0.1 * ((g[None] - cost) / 0.1).logsumexp(1)
        return f, -0.1 * ((f[:, None] - cost) / 0.1).logsumexp(0)

    return fn, (torch.rand(3000, 2), torch.rand(3000, 2), torch.zeros(3000))


@workload("reduction")
def softmax() -> Program:
    return lambda x: (x * 0.125).softmax(-1), (randn(4096, 1000),)


@workload("reduction")
def residual_layer_norm() -> Program:
    return lambda x, r, w, b: F.layer_norm(x + r, (768,), w, b), (
        randn(4096, 768),
        randn(4096, 768),
        randn(768),
        randn(768),
    )


@workload("reduction")
def rms_norm() -> Program:
    def fn(x, w):
        h = x.float()
        return w * (h * (h.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)

    return fn, (randn(2048, 4096).bfloat16(), randn(4096).bfloat16())


@workload("reduction")
def cross_entropy() -> Program:
    return F.cross_entropy, (randn(256, 50257), torch.randint(50257, (256,)))


@workload("reduction")
def column_statistics() -> Program:
    return lambda x, g: ((x * g).sum(0), g.sum(0), x.var(0)), (randn(8192, 768), randn(8192, 768))


def cloud(*shape: int) -> Tensor:
    """Points as far apart as normal ones in 3-D, so that a kernel of them does not underflow."""
    return randn(shape) * math.sqrt(3 / shape[-1])


@workload("outer_extra")
def kmeans_assign() -> Program:
    def fn(points, centroids):
        return ((points[:, None, :] - centroids[None, :, :]) ** 2).sum(-1).argmin(1)

    return fn, (randn(20000, 16), randn(256, 16))


@workload("outer_extra")
def cdist_nearest() -> Program:
    return lambda x, y: torch.cdist(x, y).min(1).values, (randn(4096, 8), randn(4096, 8))


@workload("outer_extra")
def chamfer() -> Program:
    def fn(x, y):
        d = (x.unsqueeze(2) - y.unsqueeze(1)).pow(2).sum(3)
        return d.min(2).values.mean(1) + d.min(1).values.mean(1)

    return fn, (randn(4, 2048, 3), randn(4, 2048, 3))


@workload("outer_extra")
def matern_matvec() -> Program:
    def fn(x, y, b):
        r = math.sqrt(3) * (x[:, None] - y[None]).norm(dim=-1)
        return ((1 + r) * torch.exp(-r)) @ b

    return fn, (cloud(3000, 16), cloud(3000, 16), randn(3000))


@workload("outer_extra")
def expanded_rbf() -> Program:
    def fn(x, y, b):
        d = (x * x).sum(1, keepdim=True) + (y * y).sum(1) - 2 * x @ y.T
        return torch.exp(-0.5 * d.clamp(min=0)) @ b

    return fn, (cloud(4096, 64), cloud(4096, 64), randn(4096, 1))


@workload("outer_extra")
def kernel_regression() -> Program:
    def fn(queries, keys, values):
        d = (queries[:, :, None] - keys[:, None]).square().sum(-1)
        return torch.softmax(-d / 0.5, dim=-1) @ values

    return fn, (cloud(8, 1024, 8), cloud(8, 1024, 8), randn(8, 1024, 2))


@workload("outer_extra")
def kernel_density() -> Program:
    def fn(x, samples):
        count, features = samples.shape
        z = (x[:, None] - samples) / 0.5
        log_norm = math.log(count) + features * math.log(0.5 * math.sqrt(2 * math.pi))
        return torch.logsumexp(-0.5 * (z * z).sum(-1), dim=1) - log_norm

    return fn, (randn(2000, 4), randn(5000, 4))


@workload("outer_extra")
def lennard_jones() -> Program:
    def fn(pos):
        d = pos[:, None] - pos[None]
        d = d - 14.0 * torch.round(d / 14.0)  # the nearest periodic image
        r2 = (d * d).sum(-1)
        inverse6 = (1 / r2) ** 3
        interacting = (r2 < 2.5**2) & ~torch.eye(len(pos), dtype=torch.bool, device=pos.device)
        return 0.5 * torch.where(interacting, 4 * (inverse6**2 - inverse6), 0.0).sum()

    sites = torch.arange(12) * (14.0 / 12)
    return fn, (torch.cartesian_prod(sites, sites, sites) + 0.03 * randn(12**3, 3),)


@workload("outer_extra")
def box_iou() -> Program:
    def fn(a, b):
        area_a = (a[:, 2] - a[:, 0]) * (a[:, 3] - a[:, 1])
        area_b = (b[:, 2] - b[:, 0]) * (b[:, 3] - b[:, 1])
        sides = torch.min(a[:, None, 2:], b[:, 2:]) - torch.max(a[:, None, :2], b[:, :2])
        sides = sides.clamp(min=0)
        overlap = sides[..., 0] * sides[..., 1]
        return overlap / (area_a[:, None] + area_b - overlap)

    def boxes(count):
        corner = torch.rand(count, 2)
        return torch.cat((corner, corner + 0.1 + 0.4 * torch.rand(count, 2)), 1)

    return fn, (boxes(4000), boxes(1000))


@workload("outer_extra")
def selective_state_step() -> Program:
    def fn(state, x, dt, a, b, c, skip=None, gate=None, dt_bias=None):
        dt = F.softplus(dt if dt_bias is None else dt + dt_bias)
        decay = torch.exp(torch.einsum("bd,dn->bdn", dt, a))
        state.copy_(state * decay + torch.einsum("bd,bn->bdn", dt, b) * x[..., None])
        y = torch.einsum("bdn,bn->bd", state, c)
        if skip is not None:
            y = y + skip * x
        return y if gate is None else y * F.silu(gate)

    x, dt, gate = (randn(32, 5120) for _ in range(3))
    a, b, c = -0.1 - torch.rand(5120, 16), randn(32, 16), randn(32, 16)
    return fn, (randn(32, 5120, 16), x, dt, a, b, c, randn(5120), gate, None)


@workload("outer_extra")
def linear_attention_step() -> Program:
    def fn(state, normaliser, q, k, v):
        q, k = F.elu(q) + 1, F.elu(k) + 1
        state += k.unsqueeze(-1) @ v.unsqueeze(-2)
        normaliser += k
        return (q.unsqueeze(-2) @ state).squeeze(-2) / (q * normaliser).sum(-1, keepdim=True)

    q, k, v = (randn(64, 16, 64) for _ in range(3))
    return fn, (randn(64, 16, 64, 64), torch.rand(64, 16, 64), q, k, v)


@workload("training")
def decoder_layer() -> Program:
    layer = nn.TransformerDecoderLayer(256, 4, 1024, dropout=0.0, activation="gelu")
    return layer, (randn(256, 256, requires_grad=True), randn(256, 256))


@workload("training")
def gated_norm() -> Program:
    def fn(x, gate, w):
        return F.rms_norm(x * F.silu(gate), (1024,), w)

    return fn, tuple(randn(*s, requires_grad=True) for s in ((4096, 1024), (4096, 1024), (1024,)))


@workload("training")
def kernel_mmd() -> Program:
    def fn(x, y):
        def k(a, b):
            return (-(a[:, None] - b[None]).square().sum(-1)).exp().mean()

        return k(x, x) + k(y, y) - 2 * k(x, y)

    return fn, (randn(2048, 3, requires_grad=True), randn(2048, 3))
