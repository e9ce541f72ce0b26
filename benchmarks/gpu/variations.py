"""Other programs of the workloads' kinds, at awkward sizes. They are only planned and compiled."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, rand, randint, randn

from benchmarks.gpu.workloads import BF16, Function, GpuWorkload, half

VARIATIONS: dict[str, GpuWorkload] = {}
Inputs = Callable[[], Sequence[Tensor]]


def _add(name: str, suite: str, fn: Function, inputs: Inputs, trains: bool = False) -> None:
    VARIATIONS[name] = GpuWorkload(name, suite, lambda _: (fn, tuple(inputs())), trains)


def _places(x: Tensor, dim: int = -2) -> Tensor:
    return torch.arange(x.size(dim), device=x.device)


def _behind(q: Tensor, k: Tensor) -> Tensor:
    return _places(q)[:, None] - _places(k)


def _scores(q: Tensor, k: Tensor) -> Tensor:
    return q @ k.mT / math.sqrt(q.size(-1))


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None) -> Tensor:
    if groups := q.size(1) // k.size(1) - 1:
        k, v = (x.repeat_interleave(groups + 1, 1) for x in (k, v))
    scores = _scores(q, k)
    return (scores if visible is None else scores.masked_fill(~visible, -math.inf)).softmax(-1) @ v


def _causal(q, k, v):
    return _attend(q, k, v, _behind(q, k) >= 0)


def _window(q, k, v):
    return _attend(q, k, v, _behind(q, k).abs() <= 256)


def _prefix(q, k, v):
    return _attend(q, k, v, (_behind(q, k) >= 0) | (_places(k) < 300))


def _documents(q, k, v, document):
    return _attend(q, k, v, (document.mT == document) & (_behind(q, k) >= 0))


def _cached(q, k, v, lengths):
    return _attend(q, k, v, _places(k) < lengths)


def _padded(q, k, v, is_padding):
    return _scores(q, k).masked_fill(is_padding, torch.finfo(q.dtype).min).softmax(-1) @ v


def _alibi(q, k, v):
    slopes = 2 ** (-8 * (_places(q, 1)[:, None, None] + 1) / q.size(1))
    scores = _scores(q, k) - (slopes * _behind(q, k)).to(q.dtype)
    return scores.masked_fill(_behind(q, k) < 0, -math.inf).softmax(-1) @ v


def _additive(q, k, v):
    mask = q.new_full((q.size(-2), k.size(-2)), -math.inf).triu(1)
    return (_scores(q, k) + mask).softmax(-1, dtype=torch.float32).to(q.dtype) @ v


def _einsum(q, k, v):
    scores = torch.einsum("bhid,bhjd->bhij", q, k).masked_fill(_behind(q, k) < 0, -math.inf)
    return torch.einsum("bhij,bhjd->bhid", scores.softmax(-1), v)


def _attention(
    name: str,
    fn: Function,
    queries: tuple[int, int, int, int],
    keys: tuple[int, int] | None = None,  # their heads and length, if those differ
    dtype: torch.dtype = BF16,
    extra: Inputs = tuple,
    is_dynamic: bool = False,
) -> None:
    batch, heads, length, size = queries
    trains = length > 8

    def inputs() -> list[Tensor]:
        shapes = (queries, *[(batch, *(keys or (heads, length)), size)] * 2)
        tensors = [randn(shape, dtype=dtype, requires_grad=trains) for shape in shapes]
        for each in tensors[not trains :] if is_dynamic else ():
            torch._dynamo.mark_dynamic(each, 2)
        return [*tensors, *extra()]

    _add(name, "other_attention" if trains else "other_decoding", fn, inputs, trains)


_attention("head_40", _causal, (8, 16, 1000, 40))
_attention("head_80_float16", _causal, (2, 16, 4097, 80), dtype=torch.float16)
_attention("head_192", _causal, (2, 16, 4096, 192))
_attention("head_256", _causal, (2, 8, 2048, 256))
_attention("dynamic_length", _causal, (2, 16, 3000, 128), is_dynamic=True)
_attention("grouped_queries", _causal, (2, 16, 4096, 128), (4, 4096))
_attention("alibi", _alibi, (2, 16, 4097, 64))
_attention("window_96", _window, (2, 16, 4097, 96))
_attention("prefix", _prefix, (2, 16, 4096, 128))
_attention("additive_mask", _additive, (2, 16, 2048, 128))
_attention("einsum", _einsum, (1, 12, 1000, 64))
_attention("cross", _attend, (2, 16, 1000, 64), (16, 4097))
_attention("cross_77_keys", _attend, (8, 8, 4096, 40), (8, 77))
_attention("documents", _documents, (2, 16, 4096, 64), extra=lambda: [randint(9, (2, 1, 1, 4096))])
_attention("padding", _padded, (16, 16, 1000, 64), extra=lambda: [rand(16, 1, 1, 1000) > 0.5])
_attention("decode_grouped", _attend, (1, 32, 1, 128), (8, 30_001))
_attention("decode_80", _attend, (1, 3, 3, 80), (3, 70_001), torch.float16)
_attention("decode_256", _attend, (1, 8, 2, 256), (8, 20_000))
_attention("decode_dynamic", _attend, (2, 16, 1, 128), (16, 9000), is_dynamic=True)
_attention(
    "decode_cache", _cached, (8, 16, 1, 64), (16, 8192), extra=lambda: [randint(9, (8, 1, 1, 1))]
)


def _sigmoid_loss(x, y):
    signs = 2 * torch.eye(len(x), device=x.device) - 1
    return -F.logsigmoid(signs * ((x @ y.T).float() * 10 - 10)).sum() / len(x)


def _smoothed(logits, targets):
    return F.cross_entropy(logits.float(), targets, label_smoothing=0.1)


def _distances(x: Tensor, y: Tensor) -> Tensor:
    return (x[:, None] - y[None]).square().sum(-1)


def _pairs(name: str, fn: Function, rows: int, columns: int, features: int) -> None:
    inputs = lambda: (randn(rows, features), randn(columns, features))
    _add(name, "other_pairs", lambda x, y: fn(_distances(x, y), y), inputs)


_pairs("gaussian_sum", lambda d, y: (-d / 0.18).exp() @ y[:, 0], 10_007, 30_011, 3)
_pairs("barycentres", lambda d, y: (-d / 0.05).softmax(1) @ y, 10_001, 10_003, 3)
_pairs("few_soft_minima", lambda d, _: (-d / 0.05).logsumexp(1), 777, 100_003, 3)
_pairs("wide_soft_minima", lambda d, _: (-d / 0.05).logsumexp(1), 10_001, 10_003, 16)
_pairs("few_neighbours", lambda d, _: d.topk(8, largest=False), 100, 200_003, 3)
_pairs("chamfer", lambda d, _: d.amin(1).mean() + d.amin(0).mean(), 10_001, 20_003, 3)

_embeddings = lambda: [half(12_001, 768, grad=True) for _ in "xy"]
_add("sigmoid_loss_step", "other_losses", _sigmoid_loss, _embeddings, trains=True)
_logits = lambda: (half(2000, 50_257, grad=True), randint(9, (2000,)))
_add("smoothed_cross_entropy_step", "other_rows", _smoothed, _logits, trains=True)
_add("few_log_softmax", "other_rows", lambda x: x.log_softmax(-1), lambda: [half(3, 2_000_003)])
_add("softmax_scan", "other_rows", lambda x: x.softmax(-1).cumsum(-1), lambda: [randn(5, 300_000)])
_head = lambda: (half(8, 1024), half(128_256, 1024))
_add("product_softmax", "other_rows", lambda x, w: (x @ w.T).float().softmax(-1), _head)
_add("three_scans", "other_scans", lambda x: x.cumsum(1), lambda: [randn(3, 5_000_003)])
_add("column_scans", "other_scans", lambda x: x.logcumsumexp(0), lambda: [randn(1_000_003, 7)])
