"""The programs that are raced on a GPU, at sizes that fill an H100.

A builder makes its tensors on the default device, and passes each long extent through `n`. That is
the identity, except in a rehearsal, which needs sizes that Triton's interpreter gets through.
"""

import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn, rand, randint, randn
from torch._higher_order_ops.associative_scan import associative_scan
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from benchmarks.programs import indexed, matrices
from benchmarks.programs.recurrences import scanned
from benchmarks.programs.registry import Program, chosen

BF16 = torch.bfloat16
Extent = Callable[[int], int]
Function = Callable[..., Any]


@dataclass(frozen=True)
class GpuWorkload:
    name: str
    suite: str
    builder: Callable[[Extent], Program]
    trains: bool
    # Given Inductor and the arguments, it writes the program with a special kernel or API.
    specialist: Callable[..., Function] | None = None
    unmasked: float = 1.0  # the share of its products' terms that a mask leaves
    is_random: bool = False
    scans: bool = False  # torch's `scan` refuses the mode that counts products

    def build(self, device: str, is_small: bool = False) -> Program:
        """Return a fresh function and arguments, equal to those of every other build."""
        torch.manual_seed(0)
        with torch.device(device):
            return self.builder(math.isqrt if is_small else int)


WORKLOADS: dict[str, GpuWorkload] = {}


def workload(suite: str, trains: bool = False, **others: Any) -> Callable[[Function], Function]:
    def register(builder: Function) -> Function:
        name = builder.__name__
        WORKLOADS[name] = GpuWorkload(name, suite, builder, trains, **others)
        return builder

    return register


def select(names: Sequence[str]) -> list[GpuWorkload]:
    """Return the workloads that `names` name, directly or by their suite, or else all."""
    return chosen(names or [*WORKLOADS], WORKLOADS)


def _by_hand(name: str) -> Callable[..., Function]:
    return lambda *_: getattr(importlib.import_module("benchmarks.gpu.by_hand"), name)


def half(*shape: int, grad: bool = False, scale: float = 1.0) -> Tensor:
    return (randn(*shape) * scale).to(BF16).requires_grad_(grad)


@workload("example")
def kernel_product(n: Extent) -> Program:
    """The example of the README."""

    def fn(x, y, b):
        return (-(x[:, None] - y[None]).square().sum(-1)).exp() @ b

    return fn, (randn(n(20_000), 3), randn(n(20_000), 3), randn(n(20_000)))


@workload("bandwidth")
def bias_gelu(n: Extent) -> Program:
    return lambda x, b: F.gelu(x + b), (half(n(32768), n(4096)), half(n(4096)))


@workload("bandwidth")
def swiglu(n: Extent, grad: bool = False) -> Program:
    return lambda x, y: F.silu(x) * y, tuple(half(n(16384), n(8192), grad=grad) for _ in "xy")


@workload("bandwidth", trains=True)
def swiglu_step(n: Extent) -> Program:
    return swiglu(n, grad=True)


@workload("bandwidth")
def transposed_add(n: Extent) -> Program:
    return lambda a, b: (a + b.t()).relu(), (randn(n(8000), n(8000)), randn(n(8000), n(8000)))


@workload("bandwidth")
def softmax(n: Extent) -> Program:
    return lambda x: (x * 0.125).softmax(-1), (half(n(32768), n(4096)),)


@workload("bandwidth", specialist=_by_hand("softmax_long"))
def softmax_long(n: Extent) -> Program:
    return lambda x: x.softmax(-1), (half(n(1024), n(131072)),)


@workload("bandwidth")
def residual_layer_norm(n: Extent) -> Program:
    def fn(x, r, w, b):
        return F.layer_norm(x + r, (768,), w, b)

    return fn, (half(n(131072), 768), half(n(131072), 768), half(768), half(768))


@workload("bandwidth", trains=True)
def rms_norm_step(n: Extent) -> Program:
    def fn(x, w):
        h = x.float()
        return w * (h * (h.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)

    return fn, (half(n(32768), n(4096), grad=True), half(n(4096), grad=True))


@workload("bandwidth", trains=True)
def cross_entropy_step(n: Extent) -> Program:
    logits, targets = half(n(4096), n(50257), grad=True), randint(n(50257), (n(4096),))
    return lambda x, t: F.cross_entropy(x.float(), t), (logits, targets)


@workload("bandwidth")
def column_statistics(n: Extent) -> Program:
    def fn(x, g):
        return (x * g).sum(0), g.sum(0), x.var(0)

    return fn, (randn(n(65536), n(768)), randn(n(65536), n(768)))


@workload("bandwidth", is_random=True)
def dropout_residual(n: Extent) -> Program:
    return lambda x, r: F.dropout(x, 0.1) + r, (half(n(32768), n(2048)), half(n(32768), n(2048)))


@workload("bandwidth", specialist=_by_hand("long_cumsum"))
def long_cumsum(n: Extent) -> Program:
    return lambda x: (x.square() + 1).cumsum(0), (randint(-9, 9, (n(1 << 25),)),)


@workload("outer")
def rope(n: Extent) -> Program:
    def fn(q, pos, inv_freq):
        angle = torch.outer(pos, inv_freq)
        angle = torch.cat((angle, angle), -1)
        lo, hi = q.chunk(2, -1)
        return q * angle.cos().to(q.dtype) + torch.cat((-hi, lo), -1) * angle.sin().to(q.dtype)

    positions, frequencies = torch.arange(float(n(4096))), 1e4 ** -(torch.arange(64) / 64)
    return fn, (half(n(8), n(32), n(4096), 128), positions, frequencies)


@workload("outer")
def adafactor_update(n: Extent) -> Program:
    def fn(g, row, col):
        square = g * g + 1e-30
        row, col = row.lerp(square.mean(1), 0.1), col.lerp(square.mean(0), 0.1)
        u = g * torch.outer(row / row.mean(), col).rsqrt()
        return u / u.square().mean().sqrt().clamp(min=1.0), row, col

    return fn, (randn(n(8192), n(8192)), rand(n(8192)), rand(n(8192)))


@workload("outer")
def delta_rule_step(n: Extent) -> Program:
    def fn(state, q, k, v, decay, beta):
        state = state * decay[..., None, None]
        error = v - torch.einsum("bhkv,bhk->bhv", state, k)
        state = state + torch.einsum("bhk,bhv->bhkv", k, error * beta[..., None])
        return torch.einsum("bhkv,bhk->bhv", state, q), state

    heads, size = (n(256), n(16)), n(128)
    q, k, v = (F.normalize(randn(*heads, size), dim=-1) for _ in "qkv")
    return fn, (randn(*heads, size, size), q, k, v, rand(heads), rand(heads))


@workload("outer", specialist=_by_hand("gaussian_matvec"))
def gaussian_matvec(n: Extent) -> Program:
    def fn(x, y, b):
        return (-((x[:, None] - y[None]) ** 2).sum(-1)).exp() @ b

    return fn, (randn(n(16384), 3), randn(n(16384), 3), randn(n(16384), 4))


@workload("outer", specialist=_by_hand("nbody"))
def nbody(n: Extent) -> Program:
    def fn(pos, mass):
        d = pos[None] - pos[:, None]
        return (d * (mass * (d.square().sum(-1) + 0.01) ** -1.5)[..., None]).sum(1)

    return fn, (randn(n(12288), 3), rand(n(12288)))


@workload("outer", specialist=_by_hand("sinkhorn_step"))
def sinkhorn_step(n: Extent) -> Program:
    def fn(x, y, g):
        cost = (x[:, None] - y[None]).square().sum(-1)
        f = -0.1 * ((g[None] - cost) / 0.1).logsumexp(1)
        return f, -0.1 * ((f[:, None] - cost) / 0.1).logsumexp(0)

    return fn, (rand(n(16000), 2), rand(n(16000), 2), torch.zeros(n(16000)))


@workload("outer", trains=True)
def kernel_mmd_step(n: Extent) -> Program:
    def fn(x, y):
        def k(a, b):
            return (-(a[:, None] - b[None]).square().sum(-1)).exp().mean()

        return k(x, x) + k(y, y) - 2 * k(x, y)

    return fn, (randn(n(8192), 3, requires_grad=True), randn(n(8192), 3) + 0.5)


@workload("outer")
def fourier_sum(n: Extent) -> Program:
    def fn(points, frequencies, weights):
        return torch.exp(-2j * math.pi * (frequencies @ points.T)) @ weights

    count = n(12000)
    return fn, (rand(count, 2), randn(count, 2), randn(count, dtype=torch.complex64))


def _attention(n: Extent, change: Function, visible: Function, size: int, grad: bool) -> Program:
    def fn(q, k, v):
        at = torch.arange(q.size(-2), device=q.device)
        scores = change(q @ k.mT * size**-0.5)
        return scores.masked_fill(~visible(at[:, None], at), -math.inf).softmax(-1) @ v

    return fn, tuple(half(n(2), n(16), n(4096), size, grad=grad) for _ in "qkv")


def _flex(change: Function, visible: Function) -> Callable[..., Function]:
    def specialist(compile: Function, q: Tensor, *_: Tensor) -> Function:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        length, is_visible = q.size(-2), lambda b, h, i, j: visible(i, j)
        mask = create_block_mask(is_visible, None, None, length, length, device=q.device)
        flex = compile(lambda *qkv: flex_attention(*qkv, lambda s, b, h, i, j: change(s), mask))
        return lambda q, k, v: flex(q, k, v)

    return specialist


def _library(**settings: Any) -> Callable[..., Function]:
    return lambda *_: lambda q, k, v: F.scaled_dot_product_attention(q, k, v, **settings)


def _unchanged(scores: Tensor) -> Tensor:
    return scores


def _capped(scores: Tensor) -> Tensor:
    return (scores / 30).tanh() * 30


def _causal(i: Tensor, j: Tensor) -> Tensor:
    return i >= j


def _window(i: Tensor, j: Tensor) -> Tensor:
    return (i >= j) & (i - j < 512)


@workload("attention", specialist=_library(is_causal=True), unmasked=0.5)
def causal_attention(n: Extent) -> Program:
    return _attention(n, _unchanged, _causal, 128, grad=False)


@workload("attention", trains=True, specialist=_library(is_causal=True), unmasked=0.5)
def causal_attention_step(n: Extent) -> Program:
    return _attention(n, _unchanged, _causal, 128, grad=True)


@workload("attention", specialist=_flex(_capped, _causal), unmasked=0.5)
def softcap_attention(n: Extent) -> Program:
    return _attention(n, _capped, _causal, 64, grad=False)


@workload("attention", trains=True, specialist=_flex(_capped, _causal), unmasked=0.5)
def softcap_attention_step(n: Extent) -> Program:
    return _attention(n, _capped, _causal, 64, grad=True)


@workload("attention", specialist=_flex(_unchanged, _window), unmasked=15 / 128)
def window_attention(n: Extent) -> Program:
    return _attention(n, _unchanged, _window, 64, grad=False)


@workload("attention", specialist=_library())
def decode_attention(n: Extent) -> Program:
    def fn(q, k, v):
        return (q @ k.mT * 128**-0.5).softmax(-1) @ v

    return fn, tuple(half(n(2), n(8), length, 128) for length in (4, n(32768), n(32768)))


@workload("wide", trains=True, specialist=_by_hand("linear_cross_entropy_step"))
def linear_cross_entropy_step(n: Extent) -> Program:
    def fn(h, w, t):
        return F.cross_entropy(F.linear(h, w).float(), t)

    rows, width, words = n(8192), n(2048), n(50304)
    hidden, weight = half(rows, width, grad=True), half(words, width, grad=True, scale=0.02)
    return fn, (hidden, weight, randint(words, (rows,)))


@workload("wide", trains=True)
def contrastive_loss_step(n: Extent) -> Program:
    def fn(image, text):
        logits = (F.normalize(image) @ F.normalize(text).T).float() * 14
        same = torch.arange(len(logits), device=image.device)
        return F.cross_entropy(logits, same) + F.cross_entropy(logits.T, same)

    return fn, (half(n(16384), n(512), grad=True), half(n(16384), n(512), grad=True))


@workload("wide")
def retrieval(n: Extent) -> Program:
    queries, documents = half(n(1024), n(384)), half(n(500_000), n(384))
    return lambda q, docs: (q @ docs.T).topk(10)[0], (queries, documents)


@workload("wide", specialist=_by_hand("nearest_neighbours"))
def nearest_neighbours(n: Extent) -> Program:
    def fn(x, y):
        return (x[:, None] - y[None]).square().sum(-1).topk(16, largest=False)[0]

    return fn, (randn(n(16000), 3), randn(n(16000), 3))


@workload("wide")
def kmeans_assign(n: Extent) -> Program:
    def fn(x, c):
        return (c.square().sum(1) - 2 * x @ c.T).amin(1)

    return fn, (randn(n(262144), n(128)), randn(n(2048), n(128)))


@workload("indexed")
def edge_network(n: Extent) -> Program:
    nodes, width, hidden = n(250_000), n(64), n(256)
    weights = randn(2 * width, hidden) / 11, randn(hidden, width) / 16
    edges = randint(nodes, (2, n(2_000_000)))
    return indexed.edge_network(1)[0], (randn(nodes, width), *edges, *weights)


@workload("indexed")
def experts(n: Extent) -> Program:
    """Eager copies a matrix for each token and expert, which here takes 4 GiB."""
    width, hidden = n(256), n(512)
    weights = randn(width, 8) / 16, randn(8, hidden, width) / 16, randn(8, width, hidden) / 23
    return indexed.experts(1)[0], (randn(n(2048), width), *weights)


@workload("indexed")
def top_p_filter(n: Extent) -> Program:
    return indexed.top_p_filter()[0], (randn(n(256), n(128_256)) * 3,)


@workload("indexed")
def small_gaussians(n: Extent) -> Program:
    return indexed.small_gaussians(n(4_000_000))


@workload("indexed")
def patch_filter(n: Extent) -> Program:
    return indexed.patch_filter()[0], (randn(n(16), n(1024) // 32, 128, 128),)


@workload("recurrent", scans=True)
def kalman_filter(n: Extent) -> Program:
    return matrices.kalman_filter(n(65_536), n(100))


@workload("recurrent", scans=True)
def delta_rule_scan(n: Extent, grad: bool = False) -> Program:
    def fn(*sequences):
        def step(state, q, k, v, decay):
            state = state * decay[..., None, None]
            error = v - torch.einsum("bhkv,bhk->bhv", state, k)
            state = state + k[..., None] * error[..., None, :]
            return state, torch.einsum("bhkv,bhk->bhv", state, q)

        return scanned(step, sequences[0].new_zeros(*heads, size, size), *sequences)

    steps, heads, size = n(512), (n(8), n(16)), n(64)
    q, k, v = (F.normalize(randn(steps, *heads, size), dim=-1) for _ in "qkv")
    return fn, tuple(x.requires_grad_(grad) for x in (q, k, v, 1 - rand(steps, *heads) / 9))


@workload("recurrent", trains=True, scans=True)
def delta_rule_scan_step(n: Extent) -> Program:
    return delta_rule_scan(n, grad=True)


@workload("recurrent", scans=True)
def selective_scan(n: Extent, grad: bool = False) -> Program:
    def fn(x, dt, b, c, a):
        def step(h, x, dt, b, c):
            h = h * (dt[..., None] * a).exp() + (dt * x)[..., None] * b[:, None]
            return h, (h * c[:, None]).sum(-1)

        return scanned(step, a.new_zeros(x.size(1), *a.shape), x, dt, b, c)

    batches, channels, states = (n(512), n(8)), n(1536), n(16)
    x, dt = randn(*batches, channels), rand(*batches, channels)
    args = x, dt, randn(*batches, states), randn(*batches, states), -rand(channels, states)
    return fn, tuple(each.requires_grad_(grad) for each in args)


@workload("recurrent", trains=True, scans=True)
def selective_scan_step(n: Extent) -> Program:
    return selective_scan(n, grad=True)


@workload("recurrent", scans=True)
def gated_cell_scan(n: Extent) -> Program:
    def fn(xs, w):
        def step(h, x):
            gate, new = (x + h @ w).chunk(2, -1)
            h = torch.lerp(h, new.tanh(), gate.sigmoid())
            return h, h.clone()

        return scanned(step, xs.new_zeros(xs.size(1), width), xs)

    width = n(128)
    return fn, (randn(n(512), n(256), 2 * width), randn(width, 2 * width) / 12)


def linear_recurrence(n: Extent) -> Program:
    def fn(a, b):
        combine = lambda early, late: (early[0] * late[0], early[1] * late[0] + late[1])
        return associative_scan(combine, (a.sigmoid(), b), 0)[1]

    return fn, (randn(n(4096), n(16384)), randn(n(4096), n(16384)))


if torch.__version__ >= "2.14":  # earlier ones refuse the tensors of a plan or a rehearsal
    workload("recurrent", scans=True)(linear_recurrence)


class _Call(nn.Module):
    def __init__(self, model: nn.Module, call: Function) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *args: Any) -> Any:
        return self.call(self.model, *args)


class _HalfProducts(TorchFunctionMode):
    """Casts the operands of products as autocast does, since that leaves meta tensors alone."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.linear, F.conv2d, F.scaled_dot_product_attention):
            args = tree_map_only(Tensor, lambda x: x.to(BF16), args)
        return func(*args, **kwargs or {})


def _under_autocast(model: nn.Module, x: Tensor) -> Tensor:
    with _HalfProducts() if x.is_meta else torch.autocast(x.device.type, BF16):
        return model(x)


def _llama(n: Extent, layers: int, hidden: int) -> nn.Module:
    import transformers

    heads, size = max(n(hidden) // 128, 4), 2 * n(64)
    config = transformers.LlamaConfig(
        vocab_size=n(32000),
        hidden_size=heads * size,
        intermediate_size=n(hidden * 11 // 4),
        num_hidden_layers=n(layers),
        num_attention_heads=heads,
        num_key_value_heads=4,
    )
    return transformers.LlamaForCausalLM(config).to(BF16)


def _resnet(n: Extent, name: str) -> nn.Module:
    import torchvision

    model = torchvision.models.get_model(name)
    if n is not int:  # the first of its four stages will do for a rehearsal
        model.layer2 = model.layer3 = model.layer4 = nn.Identity()
        model.fc = nn.Linear(model.fc.in_features // 8, 10)
    return model


def _logits(model: nn.Module, ids: Tensor) -> Tensor:
    return model(ids, use_cache=False).logits


@workload("models")
def llama_prefill(n: Extent) -> Program:
    return _Call(_llama(n, 4, 2048).eval(), _logits), (randint(n(32000), (n(4), n(2048))),)


@workload("models")
def llama_decode(n: Extent) -> Program:
    return _Call(_llama(n, 4, 4096).eval(), _logits), (randint(n(32000), (1, 1)),)


@workload("models")
def bert(n: Extent) -> Program:
    import transformers

    widths = {"hidden_size": 64 * n(12), "intermediate_size": n(3072)}
    config = transformers.BertConfig(num_hidden_layers=n(4), num_attention_heads=n(12), **widths)
    model = transformers.BertModel(config).to(BF16).eval()
    return _Call(model, lambda m, ids: m(ids)[0]), (randint(30000, (n(64), n(256))),)


@workload("models")
def resnet50(n: Extent) -> Program:
    return _resnet(n, "resnet50").to(BF16).eval(), (half(n(64), 3, n(224), n(224)),)


@workload("models")
def int8_linear(n: Extent) -> Program:
    def fn(x, w, s):
        return F.linear(x, w.to(x.dtype)) * s

    weight = randint(-127, 128, (n(14336), n(8192)), dtype=torch.int8)
    return fn, (half(1, n(8192)), weight, half(n(14336), scale=0.01))


@workload("training", trains=True)
def llama_step(n: Extent) -> Program:
    def loss(model, ids):
        return model(ids, labels=ids, use_cache=False).loss

    return _Call(_llama(n, 2, 2048).train(), loss), (randint(n(32000), (n(4), n(2048))),)


@workload("training", trains=True)
def vit_step(n: Extent) -> Program:
    import timm

    side = n(16) * n(14)
    sizes = {"img_size": side, "patch_size": n(16), "embed_dim": n(64) * n(12), "num_heads": n(12)}
    model = timm.create_model("vit_base_patch16_224", depth=n(3), **sizes).train()
    return _Call(model, _under_autocast), (randn(n(64), 3, side, side),)


@workload("training", trains=True)
def resnet18_step(n: Extent) -> Program:
    model = _resnet(n, "resnet18").train()
    return _Call(model, _under_autocast), (randn(n(128), 3, n(224), n(224)),)
