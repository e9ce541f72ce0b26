"""Short programs from fields outside deep learning, on which compiling must not cost speed."""

import math

import torch
import torch.nn.functional as F
from torch import rand, randint, randn

from benchmarks.programs.registry import Program, workload

SUITE = "fields"
field = workload(SUITE)


@field
def heat_steps() -> Program:
    def fn(u):
        u = u.clone()
        for _ in range(4):
            around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
            u[1:-1, 1:-1] += 0.2 * (around - 4 * u[1:-1, 1:-1])
        return u

    return fn, (rand(768, 768),)


@field
def periodic_wave() -> Program:
    def fn(u, previous):
        around = sum(u.roll(shift, dim) for dim in range(3) for shift in (1, -1))
        return 2 * u - previous + 0.1 * (around - 6 * u)

    return fn, (randn(96, 96, 96), randn(96, 96, 96))


@field
def lattice_boltzmann() -> Program:
    steps = [(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1)]

    def fn(f, directions, weights):
        density = f.sum(-1, keepdim=True)
        velocity = f @ directions / density
        along = velocity @ directions.T
        speed = velocity.square().sum(-1, keepdim=True)
        f = f + 0.6 * (weights * density * (1 + 3 * along + 4.5 * along**2 - 1.5 * speed) - f)
        return torch.stack([f[..., n].roll(step, (0, 1)) for n, step in enumerate(steps)], -1)

    return fn, (rand(400, 300, 9) + 1, torch.tensor(steps).float(), rand(9))


@field
def game_of_life() -> Program:
    def fn(cells):
        alive = sum(cells.roll((x, y), (0, 1)) for x in (-1, 0, 1) for y in (-1, 0, 1)) - cells
        return ((alive == 3) | ((alive == 2) & (cells == 1))).to(torch.uint8)

    return fn, (randint(2, (1500, 1500), dtype=torch.uint8),)


@field
def spring_mesh() -> Program:
    def fn(x, first, second, rest):
        gap = x[second] - x[first]
        length = gap.norm(dim=1, keepdim=True)
        force = (length - rest) * gap / (length + 1e-6)
        return torch.zeros_like(x).index_add(0, first, force).index_add(0, second, -force)

    ends = (randint(20_000, (100_000,)) for _ in range(2))
    return fn, (randn(20_000, 3), *ends, rand(100_000, 1))


@field
def lorenz_history() -> Program:
    def fn(state):
        history = state.new_empty(16, *state.shape)
        for step in range(16):
            x, y, z = state.unbind(1)
            rate = torch.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], 1)
            history[step] = state = state + 0.005 * rate
        return history

    return fn, (randn(20_000, 3),)


@field
def asian_option() -> Program:
    def fn(noise):
        paths = 100 * (0.0001 + 0.01 * noise).cumsum(1).exp()
        return (paths.mean(1) - 100).clamp(min=0).mean()

    return fn, (randn(10_000, 252),)


@field
def page_rank() -> Program:
    def fn(rank, source, target, degree):
        for _ in range(3):
            given = (rank / degree)[source]
            rank = 0.15 + 0.85 * torch.zeros_like(rank).scatter_add(0, target, given)
        return rank

    ends = (randint(50_000, (500_000,)) for _ in range(2))
    return fn, (rand(50_000), *ends, rand(50_000) * 10 + 5)


@field
def graph_convolution() -> Program:
    def fn(x, weight, source, target, norm):
        messages = (x @ weight)[source] * norm[:, None]
        return x.new_zeros(len(x), 64).index_add(0, target, messages).relu()

    ends = (randint(10_000, (80_000,)) for _ in range(2))
    return fn, (randn(10_000, 128), randn(128, 64) / 11, *ends, rand(80_000))


@field
def graph_attention() -> Program:
    def fn(x, left, right, source, target):
        scores = F.leaky_relu((x * left).sum(-1)[source] + (x * right).sum(-1)[target], 0.2).exp()
        totals = scores.new_zeros(x.shape[:2]).index_add(0, target, scores)
        messages = x[source] * (scores / totals[target])[..., None]
        return torch.zeros_like(x).index_add(0, target, messages)

    ends = (randint(5000, (50_000,)) for _ in range(2))
    return fn, (randn(5000, 4, 16), randn(4, 16) / 4, randn(4, 16) / 4, *ends)


@field
def shortest_paths() -> Program:
    def fn(d):
        for k in range(12):
            d = torch.minimum(d, d[:, k, None] + d[k])
        return d

    return fn, (rand(700, 700),)


@field
def label_propagation() -> Program:
    def fn(labels, source, target):
        labels = labels.scatter_reduce(0, target, labels[source], "amin")
        return labels[labels]

    return fn, (torch.arange(100_000), *(randint(100_000, (400_000,)) for _ in range(2)))


@field
def triangle_count() -> Program:
    def fn(adjacent):
        degree = adjacent.sum(1)
        return (adjacent @ adjacent * adjacent).sum(1) / (degree * (degree - 1)).clamp(min=1)

    return fn, ((rand(800, 800) < 0.05).float(),)


@field
def fir_filter() -> Program:
    return lambda x, taps: F.conv1d(x, taps, padding=32), (randn(8, 1, 48_000), randn(1, 1, 65))


@field
def mel_spectrogram() -> Program:
    def fn(x, window, bank):
        spectrum = torch.fft.rfft(x.unfold(-1, 400, 160) * window)
        return ((spectrum.real**2 + spectrum.imag**2) @ bank + 1e-6).log()

    return fn, (randn(8, 48_000), torch.hann_window(400), rand(201, 80))


@field
def rolling_statistics() -> Program:
    def fn(x):
        windows = x.unfold(1, 50, 1)
        return (x[:, 49:] - windows.mean(-1)) / windows.std(-1)

    return fn, (randn(32, 4000),)


@field
def haar_wavelet() -> Program:
    def fn(x):
        details = []
        for _ in range(6):
            even, odd = x[:, ::2], x[:, 1::2]
            x = (even + odd) / math.sqrt(2)
            details.append((even - odd) / math.sqrt(2))
        return torch.cat([x, *details[::-1]], 1)

    return fn, (randn(64, 16_384),)


@field
def autocorrelation() -> Program:
    def fn(x):
        x = x - x.mean(1, keepdim=True)
        return torch.stack([(x[:, lag:] * x[:, :-lag]).mean(1) for lag in range(1, 17)], 1)

    return fn, (randn(128, 4000),)


@field
def median_filter() -> Program:
    def fn(x):
        return F.pad(x, (2, 2), "reflect").unfold(-1, 5, 1).median(-1).values - x

    return fn, (randn(4, 8, 8000),)


@field
def factorisation_step() -> Program:
    def fn(users, items, who, what, ratings):
        u, v = users[who], items[what]
        error = (ratings - (u * v).sum(1))[:, None] * 0.01
        users.index_add_(0, who, error * v)
        items.index_add_(0, what, error * u)
        return error.square().mean()

    tables = randn(100_000, 64) / 8, randn(20_000, 64) / 8
    return fn, (*tables, randint(100_000, (4096,)), randint(20_000, (4096,)), rand(4096))


@field
def factorisation_machine() -> Program:
    def fn(table, features):
        e = F.embedding(features, table)
        return (0.5 * (e.sum(1).square() - e.square().sum(1)).sum(1)).sigmoid()

    return fn, (randn(200_000, 16) / 10, randint(200_000, (4096, 26)))


@field
def feature_interactions() -> Program:
    def fn(e, rows, columns):
        return torch.cat([e[:, 0], (e @ e.mT)[:, rows, columns]], 1)

    return fn, (randn(1024, 27, 32), *torch.tril_indices(27, 27, -1))


@field
def bagged_history() -> Program:
    def fn(table, seen, candidates):
        taste = F.embedding_bag(seen, table, mode="mean")
        return F.cosine_similarity(taste[:, None], table[candidates], dim=-1)

    return fn, (randn(50_000, 64), randint(50_000, (512, 50)), randint(50_000, (512, 100)))


@field
def ranking_quality() -> Program:
    def fn(scores, relevance):
        gains = relevance.gather(1, scores.topk(10).indices)
        return (gains / torch.arange(2, 12, device=gains.device).log2()).sum(1).mean()

    return fn, (randn(1000, 2000), rand(1000, 2000))


@field
def advantage_estimates() -> Program:
    def fn(rewards, values, ended):
        advantages, last = torch.zeros_like(rewards), 0
        for t in reversed(range(len(rewards))):
            going = 1 - ended[t]
            surprise = rewards[t] + 0.99 * values[t + 1] * going - values[t]
            advantages[t] = last = surprise + 0.95 * going * last
        return advantages

    return fn, (randn(32, 2048), randn(33, 2048), (rand(32, 2048) < 0.05).float())


@field
def clipped_policy_loss() -> Program:
    def fn(logits, actions, old, advantages):
        logs = logits.log_softmax(1)
        ratio = (logs.gather(1, actions[:, None])[:, 0] - old).exp()
        advantages = (advantages - advantages.mean()) / advantages.std()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        return 0.01 * (logs.exp() * logs).sum(1).mean() - gain.mean()

    return fn, (randn(16_384, 18), randint(18, (16_384,)), -rand(16_384) - 2, randn(16_384))


@field
def replay_buffer() -> Program:
    def fn(frames, new, slots, sampled):
        frames[slots] = new
        return frames[sampled].float() / 255

    frames, new = (randint(256, (n, 84, 84), dtype=torch.uint8) for n in (5000, 16))
    return fn, (frames, new, torch.arange(16) + 100, randint(5000, (128,)))


@field
def value_iteration() -> Program:
    def fn(transitions, rewards, values):
        for _ in range(3):
            values = (rewards + 0.9 * transitions @ values).amax(1)
        return values

    return fn, (rand(600, 6, 600) / 300, randn(600, 6), randn(600))


@field
def categorical_projection() -> Program:
    def fn(chances, rewards, atoms):
        moved = (rewards[:, None] + 0.99 * atoms).clamp(-10, 10)
        nearness = (1 - (moved[:, None] - atoms[:, None]).abs() / 0.4).clamp(0, 1)
        return (nearness * chances[:, None]).sum(-1)

    return fn, (randn(512, 51).softmax(1), randn(512), torch.linspace(-10, 10, 51))


@field
def kalman_filters() -> Program:
    def fn(mean, spread, motion, seen):
        noise = 0.1 * torch.eye(4, device=mean.device)
        mean, spread = mean @ motion.T, motion @ spread @ motion.T + noise
        gain = spread[:, :, 0] / (spread[:, :1, 0] + 1)
        mean = mean + gain * (seen - mean[:, :1])
        return mean, spread - gain[:, :, None] * spread[:, None, 0]

    roots = randn(20_000, 4, 4)
    return fn, (randn(20_000, 4), roots @ roots.mT, randn(4, 4), randn(20_000, 1))
