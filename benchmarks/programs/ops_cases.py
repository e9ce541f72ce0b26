"""The calls that `benchmarks.ops` times: at least one for each op that has a lowering.

A case is named after its op, with a label after a colon where an op has several.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dynabackend.torch_api.core import TorchDispatchMode

aten = torch.ops.aten
SIZES = {"large": (8, 64, 56, 56), "small": (2, 16, 28, 28)}
LAYOUTS = ("contiguous", "transposed", "channels_last")


@dataclass(frozen=True)
class Operands:
    """Makes the tensors of one size, layout and dtype. Each has about as many elements as `x`."""

    size: str
    layout: str
    dtype: torch.dtype

    def __call__(self, *shape: int, low: float | None = None, high: float = 1.0) -> Tensor:
        values = torch.randn(shape) if low is None else torch.empty(shape).uniform_(low, high)
        return self.arranged(values.to(self.dtype))

    def arranged(self, x: Tensor) -> Tensor:
        if self.layout == "transposed" and x.ndim > 1:
            return x.mT.contiguous().mT
        if self.layout == "channels_last" and x.ndim > 2:
            return x.movedim(1, -1).contiguous().movedim(-1, 1)
        return x

    def integers(self, high: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return self.arranged(torch.randint(high, shape or self.shape, dtype=dtype))

    def distinct(self, dim: int) -> Tensor:
        """Return a matrix with no ties along `dim`, even in bfloat16."""
        ranks = torch.randn(self.rows, self.columns).argsort(dim)
        return self.arranged((ranks + 15_000).short().view(torch.bfloat16).to(self.dtype))

    def between(self, low: float, high: float) -> Tensor:
        return self(*self.shape, low=low, high=high)

    def image(self, rank: int, shrink: int = 1) -> Tensor:
        """Return a batch with `rank` spatial dims, each of which is shortened `shrink` times."""
        batch, channels, side, _ = self.shape
        sides = {1: [side * side], 2: [side, side], 3: [side // 4, side // 2, 8]}[rank]
        return self(batch, channels, *(n // shrink for n in sides))

    shape = property(lambda self: SIZES[self.size])
    channels = property(lambda self: self.shape[1])
    side = property(lambda self: self.shape[2])
    count = property(lambda self: math.prod(self.shape))
    rows = property(lambda self: self.count // self.columns)
    columns = property(lambda self: self.channels * 16)
    x = property(lambda self: self(*self.shape))
    unit = property(lambda self: self.between(0.05, 0.95))
    positive = property(lambda self: self.between(1.1, 8))
    mask = property(lambda self: self.integers(2, dtype=torch.bool))
    photo = property(lambda self: self.integers(256, 4, 3, *[self.side * 6] * 2, dtype=torch.uint8))
    matrix = property(lambda self: self(self.rows, self.columns))
    square = property(lambda self: self(self.columns, self.columns))
    vector = property(lambda self: self(self.count))
    row = property(lambda self: self(self.columns))
    per_channel = property(lambda self: self(self.channels, low=0.5))
    some_rows = property(lambda self: torch.randperm(self.rows)[: self.rows // 2])
    any_rows = property(lambda self: self.integers(self.rows, self.rows))
    any_columns = property(lambda self: self.integers(self.columns, self.rows, self.columns))


@dataclass(frozen=True)
class Call:
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


CASES: dict[str, Callable[[Operands], Call]] = {}


def op_of(name: str) -> Any:
    namespace, _, op = name.partition(":")[0].rpartition(".")
    return getattr(getattr(torch.ops, namespace or "aten"), op)


def case(names: str, arguments: Callable[[Operands], list[Any]], **kwargs: Any) -> None:
    for name in names.split():
        assert name not in CASES, name
        CASES[name] = lambda t, name=name: Call(op_of(name), tuple(arguments(t)), kwargs)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[Any, Call] = {}

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls.setdefault(op.overloadpacket, Call(op, args, kwargs or {}))
        return op(*args, **(kwargs or {}))


def gradient_case(name: str, forward: str) -> None:
    """Add the call of the op `name` that autograd makes for the case `forward`."""

    def build(t: Operands) -> Call:
        call = CASES[forward](t)
        floats = [x for x in call.args if isinstance(x, Tensor) and x.is_floating_point()]
        leaves = [x.requires_grad_() for x in floats[: 3 if "norm" in name else 1]]
        result = call.op(*call.args, **call.kwargs)
        result = result if isinstance(result, Tensor) else result[0]
        seed = torch.randn_like(result)
        with _Recorder() as recorder:
            torch.autograd.grad(result, leaves, seed)
        return recorder.calls[op_of(name)]

    CASES[name] = build


def gradients(forwards: str) -> None:
    for forward in forwards.split():
        op, colon, label = forward.partition(":")
        gradient_case(f"{op.removesuffix('_forward')}_backward{colon}{label}", forward)


# Elementwise ops.
_ANY = "abs neg sign floor ceil trunc round frac exp expm1 sin cos tan atan sinh cosh tanh erf erfc"
_ANY += " sigmoid"
_POSITIVE = "sqrt rsqrt reciprocal log log2 log10 log1p lgamma"
_BESSEL = "bessel_j0 bessel_j1 bessel_y0 bessel_y1 i0e i1 i1e entr modified_bessel_i0"
_BESSEL += " modified_bessel_i1 modified_bessel_k0 modified_bessel_k1 scaled_modified_bessel_k0"
_BESSEL += " scaled_modified_bessel_k1"
case(_ANY, lambda t: [t.x])
case("sgn signbit angle isnan isinf isposinf isneginf exp2 asinh deg2rad rad2deg", lambda t: [t.x])
case("sinc nan_to_num frexp i0 tril triu relu leaky_relu silu gelu mish softplus", lambda t: [t.x])
case("elu celu hardtanh hardsigmoid hardswish hardshrink softshrink glu", lambda t: [t.x])
case("log_sigmoid_forward", lambda t: [t.x])
case("gelu:tanh", lambda t: [t.x], approximate="tanh")
case(f"{_POSITIVE} acosh digamma", lambda t: [t.positive])
case(" ".join(f"special_{name}" for name in _BESSEL.split()), lambda t: [t.positive])
case("asin acos atanh logit", lambda t: [t.unit])
case("mvlgamma", lambda t: [t.positive, 2])
case("add sub rsub mul copysign eq ne lt le gt ge maximum minimum fmax fmin", lambda t: [t.x, t.x])
case("atan2 hypot logaddexp logaddexp2 heaviside nextafter", lambda t: [t.x, t.x])
case("div true_divide floor_divide fmod remainder", lambda t: [t.x, t.positive])
case("xlogy special_xlog1py", lambda t: [t.x, t.positive])
case("floor_divide:integers remainder:integers", lambda t: [t.integers(9999), t.integers(99) + 1])
case("add:broadcast", lambda t: [t.x, t(t.channels, 1, 1)])
case("pow", lambda t: [t.positive, t.x])
case("pow:scalar mul:scalar clamp_min clamp_max", lambda t: [t.positive, 2.5])
case("ldexp", lambda t: [t.x, t.integers(8, dtype=torch.int32)])
case("addcmul addcdiv lerp prims.fma", lambda t: [t.x, t.x, t.positive])
case("clamp threshold", lambda t: [t.x, -0.5, 0.5])
case("logical_and logical_or logical_xor", lambda t: [t.mask, t.mask])
case("logical_not", lambda t: [t.mask])
case("bitwise_not", lambda t: [t.integers(999)])
case("bitwise_and bitwise_or bitwise_xor", lambda t: [t.integers(999), t.integers(999)])
case("bitwise_left_shift bitwise_right_shift", lambda t: [t.integers(999), t.integers(9)])
case("__lshift__ __rshift__", lambda t: [t.integers(999), t.integers(9)])
case("where", lambda t: [t.mask, t.x, t.x])
case("masked_fill native_dropout_backward", lambda t: [t.x, t.mask, 2.0])
case("_prelu_kernel", lambda t: [t.x, t(1, t.channels, 1, 1)])
case("addr", lambda t: [t.matrix, t(t.rows), t.row])
case("linalg_cross", lambda t: [t(t.count // 4, 3), t(t.count // 4, 3)])
case("isin", lambda t: [t.integers(99), torch.arange(8)])
gradients("sigmoid tanh silu gelu gelu:tanh mish softplus elu hardtanh hardsigmoid hardswish logit")
gradients("threshold leaky_relu _prelu_kernel log_sigmoid_forward hardshrink softshrink glu")


def _foreach(names: str, lists: int) -> None:
    def arguments(t: Operands) -> list[Any]:
        return [[t(t.rows // 4, t.columns, low=0.1) for _ in range(4)] for _ in range(lists)]

    ops = (f"_foreach_{name}" for name in names.split())
    case(" ".join(op for op in ops if hasattr(aten, op)), arguments)  # torch 2.11 lacks some


_foreach(f"{_ANY} {_POSITIVE} asin acos clone zero max norm", 1)
_foreach("add sub mul div pow copy maximum minimum clamp_min clamp_max", 2)
_foreach("addcmul addcdiv lerp", 3)

# New tensors and copies.
case("zeros ones empty", lambda t: [t.shape])
case("full", lambda t: [t.shape, 2.0])
case("zeros_like ones_like empty_like zero clone lift_fresh_copy", lambda t: [t.x])
case("clone:contiguous", lambda t: [t.x], memory_format=torch.contiguous_format)
case("clone:channels_last", lambda t: [t.x], memory_format=torch.channels_last)
case("full_like fill", lambda t: [t.x, 2.0])
case("new_zeros new_ones new_empty", lambda t: [t.row, t.shape])
case("new_full", lambda t: [t.row, t.shape, 2.0])
case("scalar_tensor", lambda t: [2.0])
case("empty_strided", lambda t: [t.shape, t.x.stride()])
case("new_empty_strided", lambda t: [t.row, t.shape, t.x.stride()])
case("empty_permuted", lambda t: [t.shape, [0, 2, 3, 1]])
case("copy", lambda t: [t.x, t.x])
case("_to_copy", lambda t: [t.x], dtype=torch.float16)
case("_to_copy:bytes", lambda t: [t.photo], dtype=torch.float32)
case("prims.convert_element_type", lambda t: [t.x, torch.int32])
case("eye", lambda t: [t.columns])
case("arange", lambda t: [t.count])
case("linspace logspace", lambda t: [0, 2, t.count])


def _view(names: str, arguments: Callable[[Operands], list[Any]]) -> None:
    case(" ".join(f"{name} {name}_copy" for name in names.split()), arguments)


_view("alias detach t", lambda t: [t.matrix])
_view("permute", lambda t: [t.x, [0, 2, 3, 1]])
_view("transpose", lambda t: [t.x, 1, 2])
_view("expand", lambda t: [t.row, [t.rows, -1]])
_view("unsqueeze squeeze unbind", lambda t: [t.x, 0])
_view("slice", lambda t: [t.x, 3, 1, -1])
_view("select", lambda t: [t.x, 0, 1])
_view("split", lambda t: [t.x, t.channels // 4, 1])
_view("split_with_sizes", lambda t: [t.x, [4, t.channels - 4], 1])
_view("diagonal", lambda t: [t.x, 0, 2, 3])
_view("unfold", lambda t: [t.matrix, 1, 16, 8])
_view("view", lambda t: [t.vector, t.shape])
_view("as_strided", lambda t: [t.vector, [t.rows - 1, t.columns], [t.columns, 1], 3])
case("lift_fresh", lambda t: [t.x])
case("unsafe_split", lambda t: [t.x, t.channels // 4, 1])
case("unsafe_split_with_sizes", lambda t: [t.x, [4, t.channels - 4], 1])
case("_unsafe_view", lambda t: [t.vector, t.shape])
case("reshape", lambda t: [t.x, [-1]])
case("narrow_copy", lambda t: [t.x, 1, 2, t.channels - 4])
gradients("slice select diagonal unfold")
case("im2col", lambda t: [t.image(2, 2), [3, 3], [1, 1], [1, 1], [1, 1]])
case("im2col:patches", lambda t: [t.x, [4, 4], [1, 1], [0, 0], [4, 4]])
case(
    "col2im",
    lambda t: [t(t.shape[0], 72, t.side**2), [t.side] * 2, [3, 3], [1, 1], [1, 1], [1, 1]],
)
case(
    "col2im:patches",
    lambda t: [t.image(2, 4).flatten(2), [t.side] * 2, [4, 4], [1, 1], [0, 0], [4, 4]],
)

# Ops that move elements.
case("cat stack", lambda t: [[t.x, t.x], 1])
case("cat:last stack:last", lambda t: [[t.x, t.x], -1])
case("slice_scatter", lambda t: [t.matrix, t(t.rows, t.columns // 2), 1, 0, None, 2])
case("select_scatter", lambda t: [t.matrix, t.row, 0, 3])
case("diagonal_scatter", lambda t: [t.square, t.row])
case("as_strided_scatter", lambda t: [t.vector, t(t.count // 2), [t.count // 2], [2]])
case("diag_embed", lambda t: [t(*t.shape[:3])])
case("constant_pad_nd", lambda t: [t.x, [1, 1, 1, 1]])
for _rank in (1, 2, 3):
    _pads = f"reflection_pad{_rank}d replication_pad{_rank}d"
    case(_pads, lambda t, rank=_rank: [t.image(rank), [2] * 2 * rank])
    gradients(_pads)
case("flip", lambda t: [t.x, [3]])
case("rot90", lambda t: [t.x, 1, [2, 3]])
case("roll", lambda t: [t.x, [3, 3], [2, 3]])
case("repeat", lambda t: [t.image(2, 2), [1, 1, 2, 2]])
case("pixel_shuffle pixel_unshuffle", lambda t: [t.x, 2])
case("embedding", lambda t: [t.matrix, t.any_rows])
case("index_select", lambda t: [t.matrix, 0, t.any_rows])
case("index_select:columns", lambda t: [t.matrix, 1, torch.randperm(t.columns)])
case("gather", lambda t: [t.matrix, 1, t.any_columns])
case("take", lambda t: [t.matrix, t.integers(t.count)])
case("index _unsafe_index", lambda t: [t.matrix, [t.any_rows]])
case("scatter scatter_add", lambda t: [t.matrix, 1, t.matrix.argsort(1), t.matrix])
case("scatter_reduce", lambda t: [t.matrix, 1, t.any_columns, t.matrix, "sum"])
case("index_reduce", lambda t: [t.matrix, 0, t.any_rows, t.matrix, "amax"])
case("index_add", lambda t: [t.matrix, 0, t.any_rows, t.matrix])
case("index_copy", lambda t: [t.matrix, 0, t.some_rows, t(t.rows // 2, t.columns)])
case("index_fill", lambda t: [t.matrix, 0, t.some_rows, 2.0])
case("put", lambda t: [t.matrix, torch.randperm(t.count)[: t.count // 4], t(t.count // 4)])
case("index_put _unsafe_index_put", lambda t: [t.matrix, [t.some_rows], t(t.rows // 2, t.columns)])
case("index_put:accumulate", lambda t: [t.matrix, [t.any_rows], t.matrix, True])
case("embedding_dense_backward", lambda t: [t.matrix, t.any_rows, t.rows, -1, False])

# Reductions.
for _label, _dim in (("", 1), (":columns", 0)):
    _many = "sum nansum mean amax amin logsumexp var std var_mean std_mean count_nonzero"
    case(f"{_many} ".replace(" ", f"{_label} "), lambda t, dim=_dim: [t.matrix, [dim]])
    _one = "max min argmax argmin cumsum logcumsumexp"
    case(f"{_one} ".replace(" ", f"{_label} "), lambda t, dim=_dim: [t.matrix, dim])
    case(
        f"prod{_label} cumprod{_label}",
        lambda t, dim=_dim: [t(t.rows, t.columns, low=0.99, high=1.01), dim],
    )
    case(f"topk{_label} kthvalue{_label}", lambda t, dim=_dim: [t.distinct(dim), 5, dim])
    case(f"sort{_label}", lambda t: [t.matrix], stable=True, dim=_dim)
    case(f"median{_label} nanmedian{_label}", lambda t, dim=_dim: [t.matrix, dim])
    case(f"any{_label} all{_label}", lambda t, dim=_dim: [t.matrix > 3, dim])
    case(f"linalg_vector_norm{_label} norm{_label}", lambda t, dim=_dim: [t.matrix, 2, [dim]])
    case(f"_softmax{_label} _log_softmax{_label}", lambda t, dim=_dim: [t.matrix, dim, False])
    gradient_case(f"_softmax_backward_data{_label}", f"_softmax{_label}")
    gradient_case(f"_log_softmax_backward_data{_label}", f"_log_softmax{_label}")
case("sum:all max:all argmax:all var:all aminmax", lambda t: [t.x])
case("sort:all", lambda t: [t.vector], stable=True)
case("sort:short", lambda t: [t(t.count // 16, 16)], stable=True)
case("sort:integers", lambda t: [t.integers(t.count, t.count)], stable=True)
case("median:all", lambda t: [t.x])
case("searchsorted", lambda t: [t.matrix.sort().values, t.matrix])
case("bucketize", lambda t: [t.x, t.row.sort().values])
case("trace", lambda t: [t.square])
case("_safe_softmax", lambda t: [t.x, -1])
case("dist", lambda t: [t.x, t.x])
case("_cdist_forward", lambda t: [t(t.rows // 4, 32), t(t.rows // 4, 32), 1.0, None])
case("_euclidean_dist", lambda t: [t(t.rows, 32), t(t.rows, 32)])
case("_pdist_forward", lambda t: [t(t.rows // 4, 64).contiguous(), 2.0])
gradients("_cdist_forward _pdist_forward")
case("_logcumsumexp", lambda t: [t.vector, 0])
case("histc", lambda t: [t.x, 100, -3, 3])
case("bincount", lambda t: [t.integers(1000, t.count)])


# Norms and losses.
def _batch(t: Operands) -> list[Tensor]:
    return [t.x, *(t.per_channel for _ in range(4))]


case("native_layer_norm", lambda t: [t.matrix, [t.columns], t.row, t.row, 1e-5])
case("_fused_rms_norm", lambda t: [t.matrix, [t.columns], t.row, 1e-5])
case(
    "_fused_rms_norm_backward",
    lambda t: [t.matrix, t.matrix, [t.columns], t(t.rows, 1, low=0.5), t.row, [True, True]],
)
case("native_group_norm", lambda t: [*_batch(t)[:3], *t.shape[:2], t.side**2, 8, 1e-5])
case("native_batch_norm", lambda t: [*_batch(t)[:3], None, None, True, 0.1, 1e-5])
case("_native_batch_norm_legit", lambda t: [*_batch(t)[:3], True, 0.1, 1e-5])
case("_native_batch_norm_legit_functional", lambda t: [*_batch(t), True, 0.1, 1e-5])
case("_native_batch_norm_legit_no_training", lambda t: [*_batch(t), 0.1, 1e-5])
case("_batch_norm_no_update _batch_norm_with_update_functional", lambda t: [*_batch(t), 0.1, 1e-5])
case(
    "batch_norm_backward",
    lambda t: [t.x, *_batch(t), t.per_channel, True, 1e-5, [True] * 3, torch.empty(0).byte()],
)
case("nll_loss_forward", lambda t: [t.matrix, t.integers(t.columns, t.rows), None, 1, -100])
case(
    "nll_loss2d_forward",
    lambda t: [t.x, t.integers(t.channels, t.shape[0], t.side, t.side), None, 1, -100],
)
case("mse_loss smooth_l1_loss huber_loss", lambda t: [t.x, t.x])
case("binary_cross_entropy binary_cross_entropy_with_logits", lambda t: [t.unit, t.unit])
case("multi_margin_loss", lambda t: [t.matrix, t.integers(t.columns, t.rows)])
case(
    "multilabel_margin_loss_forward",
    lambda t: [t(t.rows, 64), t.integers(64, t.rows, 64).where(torch.arange(64) < 3, -1), 1],
)
gradients("native_layer_norm native_group_norm native_batch_norm nll_loss_forward mse_loss")
gradients("nll_loss2d_forward smooth_l1_loss huber_loss binary_cross_entropy")

# Pooling. Ops that have no lowering are here too, since tracing may take them apart.
for _rank in (1, 2, 3):
    for _label, _window in (("", (3, 2, 1)), (":halving", (2, 2, 0)), (":same", (5, 1, 2))):
        _max = f"max_pool{_rank}d{'_with_indices' * (_rank > 1)}{_label}"
        _pools = f"{_max} avg_pool{_rank}d{_label}" + f" max_pool2d{_label}" * (_rank == 2)
        case(_pools, lambda t, r=_rank, window=_window: [t.image(r), *([n] * r for n in window)])
        gradients(f"{_max} avg_pool2d{_label}" * (_rank == 2))
    for _label, _count in (("", 7), (":uneven", 5)):
        case(
            f"{'_' * (_rank > 1)}adaptive_avg_pool{_rank}d{_label} "
            f"adaptive_max_pool{_rank}d{_label}",
            lambda t, rank=_rank, count=_count: [t.image(rank), [count] * rank],
        )
gradients("_adaptive_avg_pool2d _adaptive_avg_pool2d:uneven adaptive_max_pool2d")
case("max_pool2d:bytes", lambda t: [t.photo, [3, 3], [2, 2]])


# Resampling.
def _resampling(op: str, rank: int, *corners: bool) -> None:
    for label, shrink, factor in (("", 2, 2.0), (":uneven", 1, 0.7)):
        case(
            op + label, lambda t, s=shrink, f=factor: [t.image(rank, s), None, *corners, [f] * rank]
        )
        gradients(op + label)
    if rank == 2:
        case(f"{op}:bytes", lambda t: [t.photo, [t.side * 4] * 2, *corners, None])


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _resampling(f"upsample_nearest{_rank}d", _rank)
    _resampling(f"_upsample_nearest_exact{_rank}d", _rank)
    _resampling(f"upsample_{_linear}{_rank}d", _rank, False)
for _op in ("upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"):
    _resampling(_op, 2, False)
case("grid_sampler_2d", lambda t: [t.x, t(t.shape[0], t.side, t.side, 2, low=-1), 0, 0, False])
case("grid_sampler_3d", lambda t: [t.image(3), t(t.shape[0], 8, 8, 8, 3, low=-1), 0, 0, False])


# Batches of small matrices.
def _definite(t: Operands) -> Tensor:
    roots = torch.randn(t.count // 64, 4, 4)
    return t.arranged((roots @ roots.mT + torch.eye(4)).to(t.dtype))


def _sides(t: Operands) -> Tensor:
    return t(t.count // 64, 4, 2)


case("_linalg_det _linalg_slogdet linalg_inv_ex linalg_cholesky_ex", lambda t: [_definite(t)])
case("linalg_lu linalg_lu_factor_ex", lambda t: [_definite(t)])
case("_linalg_solve_ex", lambda t: [_definite(t), _sides(t)])
case("cholesky_solve", lambda t: [_sides(t), _definite(t).tril()])
case("linalg_solve_triangular", lambda t: [_definite(t), _sides(t)], upper=False)
case("linalg_lu_solve", lambda t: [*torch.linalg.lu_factor(_definite(t)), _sides(t)])
case("lu_unpack", lambda t: [*torch.linalg.lu_factor(_definite(t))])


# Products.
def _bytes(t: Operands, rows: int) -> Tensor:
    return t.integers(127, rows, t.columns, dtype=torch.int8)


case("mm", lambda t: [t(t.rows // 4, t.columns), t.square])
case("addmm", lambda t: [t.row, t(t.rows // 4, t.columns), t.square])
case("_int_mm", lambda t: [_bytes(t, t.rows // 4), _bytes(t, t.columns)])
case("_weight_int8pack_mm", lambda t: [t(16, t.columns), _bytes(t, t.rows), t(t.rows)])
case(
    "_grouped_mm",
    lambda t: [t(256, t.columns), t(8, t.columns, 256), torch.arange(32, 257, 32).int()],
)
case("bmm", lambda t: [t.x.flatten(0, 1), t.x.flatten(0, 1)])
case("baddbmm", lambda t: [t.x.flatten(0, 1) for _ in range(3)])
case("mv", lambda t: [t.matrix, t.row])
case("addmv", lambda t: [t(t.rows), t.matrix, t.row])
case("dot vdot", lambda t: [t.vector, t.vector])
case(
    "convolution",
    lambda t: [t.x, t(*[t.channels] * 2, 3, 3), None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1],
)
case(
    "_scaled_dot_product_flash_attention_for_cpu",
    lambda t: [t(t.shape[0], 8, t.channels * 2, 64).contiguous() for _ in range(3)],
)
gradients("convolution _scaled_dot_product_flash_attention_for_cpu")
