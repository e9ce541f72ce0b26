"""Triton kernels written by hand, as baselines for one workload of each family.

They round where eager does, and fuse no multiply with an add that eager keeps apart. Unlike ours,
they take finite and contiguous inputs for granted.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from dynabackend_codegen.gpu.emit.helpers import ROUND_TO_BFLOAT16
from dynabackend_codegen.gpu.loading import is_interpreting

LOG2_E, ROUNDING = tl.constexpr(1.4426950408889634), tl.constexpr(ROUND_TO_BFLOAT16)
INFINITY = tl.constexpr(float("inf"))


class Launch(NamedTuple):
    kernel: Any
    programs: int
    args: tuple[Any, ...]  # tensors, and then constants
    warps: int
    step: int  # the scores, pairs or elements in one step of its loops, or 0 to count none
    has_edge: bool = False  # a loop over masked blocks comes first


def run(launch: Launch) -> None:
    def start() -> None:
        options = {"num_warps": launch.warps, "enable_fp_fusion": False}
        launch.kernel[(launch.programs,)](*launch.args, **options)

    if is_interpreting():
        from dynabackend_codegen.gpu.emulation import emulated

        emulated(start)()
    else:
        start()


Run = Callable[[Launch], None]


@triton.jit
def _rounded(x):
    return tl.inline_asm_elementwise(ROUNDING, "=r,r", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def _rows(matrix, rows, D: tl.constexpr):
    return matrix + rows[:, None] * D + tl.arange(0, D)[None, :]


@triton.jit
def _scores(a, b, D: tl.constexpr):
    return _rounded(_rounded(tl.dot(a, tl.trans(b))) * D**-0.5)


@triton.jit
def _attend(q, k, v, state, rows, start, stop, MASKED: tl.constexpr, STEP: tl.constexpr):
    top, total, result = state
    for first in range(start, stop, STEP):
        keys = first + tl.arange(0, STEP)
        s = _scores(q, tl.load(_rows(k, keys, q.shape[1])), q.shape[1])
        if MASKED:
            s = tl.where(rows[:, None] >= keys[None, :], s, -INFINITY)
        new_top = tl.maximum(top, tl.max(s, 1) * LOG2_E)
        p, rescale = tl.exp2(tl.fma(s, LOG2_E, -new_top[:, None])), tl.exp2(top - new_top)
        values = tl.load(_rows(v, keys, q.shape[1]))
        result = tl.dot(p.to(tl.bfloat16), values, result * rescale[:, None])
        top, total = new_top, tl.fma(total, rescale, tl.sum(p, 1))
    return top, total, result


@triton.jit
def _nothing_yet(ROWS: tl.constexpr, D: tl.constexpr):
    zeros = tl.zeros([ROWS], tl.float32)
    return zeros - INFINITY, zeros, tl.zeros([ROWS, D], tl.float32)


@triton.jit
def _causal(q, k, v, out, log_total, N: tl.constexpr, D: tl.constexpr):
    first = tl.program_id(0) * 128  # the rows of all heads are counted together
    rows = first + tl.arange(0, 128)
    queries = tl.load(_rows(q, rows, D))
    state = _attend(queries, k, v, _nothing_yet(128, D), rows, first, first + 128, True, 64)
    top, total, result = _attend(queries, k, v, state, rows, first // N * N, first, False, 128)
    tl.store(_rows(out, rows, D), result / total[:, None])
    tl.store(log_total + rows, top + tl.log2(total))


@triton.jit
def _score_gradient(s, dp, log_total, row_sum, is_visible, MASKED: tl.constexpr, D: tl.constexpr):
    p = _rounded(tl.exp2(tl.fma(s, LOG2_E, -log_total)))
    if MASKED:
        p = tl.where(is_visible, p, 0.0)
    return p.to(tl.bfloat16), (_rounded(p * (dp - row_sum)) * D**-0.5).to(tl.bfloat16)


@triton.jit
def _key_gradients(q, k, v, do, log_total, row_sum, dk, dv, N: tl.constexpr, D: tl.constexpr):
    first = tl.program_id(0) * 128
    own = first + tl.arange(0, 128)
    keys, values = tl.load(_rows(k, own, D)), tl.load(_rows(v, own, D))
    of_keys, of_values = tl.zeros([128, D], tl.float32), tl.zeros([128, D], tl.float32)
    ends = first, first + 128, (first // N + 1) * N
    for part in tl.static_range(2):
        for start in range(ends[part], ends[part + 1], 32):
            rows = start + tl.arange(0, 32)
            queries, given = tl.load(_rows(q, rows, D)), tl.load(_rows(do, rows, D))
            s, dp = _scores(keys, queries, D), tl.dot(values, tl.trans(given))
            logs, sums = tl.load(log_total + rows)[None, :], tl.load(row_sum + rows)[None, :]
            p, ds = _score_gradient(s, dp, logs, sums, rows[None, :] >= own[:, None], part == 0, D)
            of_values, of_keys = tl.dot(p, given, of_values), tl.dot(ds, queries, of_keys)
    tl.store(_rows(dk, own, D), of_keys.to(tl.bfloat16))
    tl.store(_rows(dv, own, D), of_values.to(tl.bfloat16))


@triton.jit
def _query_gradients(q, k, v, do, log_total, row_sum, dq, N: tl.constexpr, D: tl.constexpr):
    first = tl.program_id(0) * 128
    rows = first + tl.arange(0, 128)
    queries, given = tl.load(_rows(q, rows, D)), tl.load(_rows(do, rows, D))
    logs, sums = tl.load(log_total + rows)[:, None], tl.load(row_sum + rows)[:, None]
    result, starts, stops = tl.zeros([128, D], tl.float32), (first, first // N * N), (128, 0)
    for part in tl.static_range(2):
        for start in range(starts[part], first + stops[part], 64):
            at = start + tl.arange(0, 64)
            keys = tl.load(_rows(k, at, D))
            s, dp = _scores(queries, keys, D), tl.dot(given, tl.trans(tl.load(_rows(v, at, D))))
            _, ds = _score_gradient(s, dp, logs, sums, rows[:, None] >= at[None, :], part == 0, D)
            result = tl.dot(ds, keys, result)
    tl.store(_rows(dq, rows, D), result.to(tl.bfloat16))


def _causal_forward(q: Tensor, k: Tensor, v: Tensor, run: Run) -> tuple[Tensor, Tensor]:
    assert q.size(-2) % 128 == 0
    out, logs = (q.new_empty(shape, dtype=torch.float32) for shape in (q.shape, q.shape[:-1]))
    run(Launch(_causal, logs.numel() // 128, (q, k, v, out, logs, *q.shape[-2:]), 8, 128**2, True))
    return out, logs


def causal_attention(q: Tensor, k: Tensor, v: Tensor, run: Run = run) -> Tensor:
    return _causal_forward(q, k, v, run)[0].to(q.dtype)


def causal_attention_step(q: Tensor, k: Tensor, v: Tensor, run: Run = run) -> list[Tensor]:
    """Return the gradients of the sum of the result."""
    (out, logs), do = _causal_forward(q, k, v, run), torch.ones_like(q)
    known, (dq, dk, dv) = (q, k, v, do, logs, (do * out).sum(-1)), map(torch.empty_like, (q, k, v))
    programs, sizes = logs.numel() // 128, q.shape[-2:]
    run(Launch(_key_gradients, programs, (*known, dk, dv, *sizes), 8, 128 * 32, True))
    run(Launch(_query_gradients, programs, (*known, dq, *sizes), 8, 128 * 64, True))
    return [dq, dk, dv]


@triton.jit
def _decode(q, k, v, out, log_total, ROWS: tl.constexpr, LENGTH: tl.constexpr, D: tl.constexpr):
    part, rows = tl.program_id(0), tl.arange(0, 16)
    queries = tl.load(_rows(q, part // 16 * ROWS + rows, D), rows[:, None] < ROWS, 0.0)
    first, state = part * LENGTH, _nothing_yet(16, D)
    top, total, result = _attend(queries, k, v, state, rows, first, first + LENGTH, False, 64)
    tl.store(_rows(out, part * 16 + rows, D), result / total[:, None])
    tl.store(log_total + part * 16 + rows, (top + tl.log2(total)) / LOG2_E)


def decode_attention(q: Tensor, k: Tensor, v: Tensor, run: Run = run) -> Tensor:
    *heads, rows, size = q.shape
    assert rows <= 16 and k.size(-2) % (16 * 64) == 0
    out, logs = (q.new_empty(*heads, 16, 16, n, dtype=torch.float32) for n in (size, 1))
    args = q, k, v, out, logs, rows, k.size(-2) // 16, size
    run(Launch(_decode, logs.numel() // 16, args, 4, 64 * size))
    return (out * logs.softmax(-3)).sum(-3)[..., :rows, :].to(q.dtype)


@triton.jit
def _row_statistics(row, N: tl.constexpr):
    top, totals = tl.full([], -INFINITY, tl.float32), tl.zeros([2048], tl.float32)
    for first in range(0, N, 2048):
        at = first + tl.arange(0, 2048)
        x = tl.load(row + at, at < N, -INFINITY).to(tl.float32)
        new_top = tl.maximum(top, tl.max(x, 0))
        totals = tl.fma(totals, tl.exp(top - new_top), tl.exp(x - new_top))
        top = new_top
    return top, tl.sum(totals, 0)


@triton.jit
def _softmax(x, out, N: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * N
    top, total = _row_statistics(x + start, N)
    for first in range(0, N, 2048):
        at = first + tl.arange(0, 2048)
        power = tl.exp(tl.load(x + start + at, at < N).to(tl.float32) - top)
        tl.store(out + start + at, (power * (1 / total)).to(tl.bfloat16), at < N)


def softmax_long(x: Tensor, run: Run = run) -> Tensor:
    out = torch.empty_like(x)
    run(Launch(_softmax, len(x), (x, out, x.size(1)), 4, 2048))
    return out


@triton.jit
def _loss_and_gradient(logits, targets, losses, N: tl.constexpr, SCALE: tl.constexpr):
    row, target = logits + tl.program_id(0).to(tl.int64) * N, tl.load(targets + tl.program_id(0))
    top, total = _row_statistics(row, N)
    tl.store(losses + tl.program_id(0), tl.log(total) + top - tl.load(row + target).to(tl.float32))
    tl.debug_barrier()  # the gradient overwrites the logits
    for first in range(0, N, 2048):
        at = first + tl.arange(0, 2048)
        p = tl.exp(tl.load(row + at, at < N).to(tl.float32) - top) * (1 / total)
        tl.store(row + at, (tl.where(at == target, p - 1, p) * SCALE).to(tl.bfloat16), at < N)


class _LinearLoss(torch.autograd.Function):
    """Takes 4,096 rows at a time through the library, and forms both gradients as it goes."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, w: Tensor, targets: Tensor, run: Run) -> Tensor:
        losses = h.new_empty(len(h), dtype=torch.float32)
        ctx.gradients = dh, dw = torch.empty_like(h), torch.zeros_like(w)
        for rows in (slice(first, first + 4096) for first in range(0, len(h), 4096)):
            logits = h[rows] @ w.T
            args = logits, targets[rows], losses[rows], len(w), 1 / len(h)
            run(Launch(_loss_and_gradient, len(logits), args, 4, 2048))
            torch.mm(logits, w, out=dh[rows])
            dw.addmm_(logits.T, h[rows])
        return losses.mean()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Any, ...]:
        return *(each * scale for each in ctx.gradients), None, None


def linear_cross_entropy_step(h: Tensor, w: Tensor, targets: Tensor, run: Run = run) -> Tensor:
    return _LinearLoss.apply(h, w, targets, run)


@triton.jit
def _totals(x, totals, N: tl.constexpr, CHUNK: tl.constexpr):
    total = tl.zeros([2048], tl.int64)
    for first in range(0, CHUNK, 2048):
        at = tl.program_id(0) * CHUNK + first + tl.arange(0, 2048)
        terms = tl.load(x + at, at < N, 0)
        total += terms * terms + 1
    tl.store(totals + tl.program_id(0), tl.sum(total, 0))


@triton.jit
def _scan(x, totals, out, N: tl.constexpr, CHUNK: tl.constexpr):
    chunks = tl.arange(0, 1024)
    carry = tl.sum(tl.load(totals + chunks, chunks < tl.program_id(0), 0), 0)
    for first in range(0, CHUNK, 2048):
        at = tl.program_id(0) * CHUNK + first + tl.arange(0, 2048)
        terms = tl.load(x + at, at < N, 0)
        terms = terms * terms + 1
        tl.store(out + at, carry + tl.cumsum(terms, 0), at < N)
        carry += tl.sum(terms, 0)


def long_cumsum(x: Tensor, run: Run = run) -> Tensor:
    chunk = triton.cdiv(len(x), 1024 * 2048) * 2048
    totals, out = x.new_empty(triton.cdiv(len(x), chunk)), torch.empty_like(x)
    run(Launch(_totals, len(totals), (x, totals, len(x), chunk), 4, 0))
    run(Launch(_scan, len(totals), (x, totals, out, len(x), chunk), 4, 2048))
    return out


@triton.jit
def _column(points, at, c: tl.constexpr, N: tl.constexpr, D: tl.constexpr):
    """Load one coordinate of some points, with zeros past the last. A block has at most 32."""
    if N % 32:
        return tl.load(points + at * D + c, at < N, 0.0)
    else:
        return tl.load(points + at * D + c)


@triton.jit
def _differences(x, y, i, j, N: tl.constexpr):
    a = _column(y, j, 0, N, 3) - _column(x, i, 0, N, 3)
    b = _column(y, j, 1, N, 3) - _column(x, i, 1, N, 3)
    c = _column(y, j, 2, N, 3) - _column(x, i, 2, N, 3)
    return a, b, c, a * a + b * b + c * c


@triton.jit
def _gaussian(x, y, weights, out, N: tl.constexpr):
    i = tl.program_id(0) * 32 + tl.arange(0, 32)
    zeros = tl.zeros([32, 32], tl.float32)
    a, b, c, d = zeros, zeros, zeros, zeros
    for first in range(0, N, 32):
        j = first + tl.arange(0, 32)[None, :]
        _, _, _, distance = _differences(x, y, i[:, None], j, N)
        k = libdevice.exp(-distance)
        a, b = (
            tl.fma(k, _column(weights, j, 0, N, 4), a),
            tl.fma(k, _column(weights, j, 1, N, 4), b),
        )
        c, d = (
            tl.fma(k, _column(weights, j, 2, N, 4), c),
            tl.fma(k, _column(weights, j, 3, N, 4), d),
        )
    for channel in tl.static_range(4):
        tl.store(out + i * 4 + channel, tl.sum((a, b, c, d)[channel], 1), i < N)


def gaussian_matvec(x: Tensor, y: Tensor, weights: Tensor, run: Run = run) -> Tensor:
    out = torch.empty_like(weights)
    run(Launch(_gaussian, triton.cdiv(len(x), 32), (x, y, weights, out, len(x)), 4, 32 * 32))
    return out


@triton.jit
def _forces(x, mass, out, N: tl.constexpr):
    i = tl.program_id(0) * 32 + tl.arange(0, 32)
    zeros = tl.zeros([32, 32], tl.float32)
    a, b, c = zeros, zeros, zeros
    for first in range(0, N, 32):
        j = first + tl.arange(0, 32)[None, :]
        da, db, dc, distance = _differences(x, x, i[:, None], j, N)
        distance += 0.01
        root = tl.rsqrt(distance)
        square = root * root
        cube = square * tl.fma(root, tl.fma(-distance, square, 1.0) * 1.5, root)  # within 2 ULP
        pull = _column(mass, j, 0, N, 1) * cube
        a, b, c = a + da * pull, b + db * pull, c + dc * pull
    for axis in tl.static_range(3):
        tl.store(out + i * 3 + axis, tl.sum((a, b, c)[axis], 1), i < N)


def nbody(x: Tensor, mass: Tensor, run: Run = run) -> Tensor:
    out = torch.empty_like(x)
    run(Launch(_forces, triton.cdiv(len(x), 32), (x, mass, out, len(x)), 4, 32 * 32))
    return out


@triton.jit
def _soft_minimum(x, y, g, out, N: tl.constexpr):
    part, i = tl.program_id(0) % 16, tl.program_id(0) // 16 * 512 + tl.arange(0, 512)
    a, b = tl.load(x + i * 2, i < N)[None, :], tl.load(x + i * 2 + 1, i < N)[None, :]
    top, total = tl.full([512], -3e38, tl.float32), tl.zeros([512], tl.float32)
    for first in range(part * 8, N, 16 * 8):
        j = first + tl.arange(0, 8)[:, None]
        da, db = a - _column(y, j, 0, N, 2), b - _column(y, j, 1, N, 2)
        logit = (_column(g, j, 0, N, 1) - (da * da + db * db)) * 10.0
        if N % 8:
            logit = tl.where(j < N, logit, -INFINITY)
        new_top = tl.maximum(top, tl.max(logit, 0) * LOG2_E)
        powers = tl.exp2(tl.fma(logit, LOG2_E, -new_top[None, :]))
        top, total = new_top, tl.fma(total, tl.exp2(top - new_top), tl.sum(powers, 0))
    tl.store(out + part * N + i, (top + tl.log2(total)) / LOG2_E, i < N)


def sinkhorn_step(x: Tensor, y: Tensor, g: Tensor, run: Run = run) -> tuple[Tensor, Tensor]:
    def half_step(*args: Tensor) -> Tensor:
        parts, programs = x.new_empty(16, len(x)), 16 * triton.cdiv(len(x), 512)
        run(Launch(_soft_minimum, programs, (*args, parts, len(x)), 4, 8 * 512))
        return -0.1 * parts.logsumexp(0)

    f = half_step(x, y, g)
    return f, half_step(y, x, f)


@triton.jit
def _neighbours(x, y, out, N: tl.constexpr):
    """Each thread of one warp keeps the 16 least distances of its own row, unsorted."""
    i, slots, steps = tl.program_id(0) * 32 + tl.arange(0, 32), tl.arange(0, 16), tl.arange(0, 8)
    kept, worst = tl.full([16, 32], INFINITY, tl.float32), tl.full([32], INFINITY, tl.float32)
    for first in range(0, N, 8):
        _, _, _, distance = _differences(x, y, i[None, :], first + steps[:, None], N)
        if N % 8:
            distance = tl.where(first + steps[:, None] < N, distance, INFINITY)
        best = tl.min(distance, 0)
        while tl.max((best < worst).to(tl.int32), 0) > 0:
            slot = tl.min(tl.where(kept == worst[None, :], slots[:, None], 16), 0)
            kept = tl.where(slots[:, None] == slot[None, :], tl.minimum(best, worst)[None, :], kept)
            step = tl.min(tl.where(distance == best[None, :], steps[:, None], 8), 0)
            distance = tl.where(steps[:, None] == step[None, :], INFINITY, distance)
            best, worst = tl.min(distance, 0), tl.max(kept, 0)
    tl.store(out + slots[:, None] * N + i[None, :], kept, i[None, :] < N)


def nearest_neighbours(x: Tensor, y: Tensor, run: Run = run) -> Tensor:
    out = x.new_empty(16, len(x))
    run(Launch(_neighbours, triton.cdiv(len(x), 32), (x, y, out, len(x)), 1, 8 * 32))
    return out.T.sort().values
