"""Matrix products, by each route."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from dynabackend.planning.decision import Choice
from tests.planning.plans import assert_accurate, check_fused, temporaries
from tests.support import check, compile_strict, own_kernels, prefer

# Rows, terms and columns: below, at and just past the sizes of vectors and tiles.
SHAPES = [(1, 130, 67), (5, 257, 33), (9, 131, 17), (31, 300, 65), (200, 129, 95), (67, 150, 1)]


@pytest.fixture
def tiled(monkeypatch):
    """Takes our own kernels, whatever the rule for this host."""
    own_kernels(monkeypatch)


@pytest.fixture
def untiled(monkeypatch):
    prefer(monkeypatch, Choice.LIBRARY)


def matrix(rows, columns, transposed=False, dtype=torch.float32):
    return (randn(columns, rows).t() if transposed else randn(rows, columns)).to(dtype)


def products(pairs):
    return [a @ b for a, b in pairs]


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("right", [False, True])
def test_all_transposes_and_odd_sizes(left, right, tiled):
    check_fused(products, [(matrix(m, k, left), matrix(k, n, right)) for m, k, n in SHAPES])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_dtypes(dtype, tiled):
    pairs = [(matrix(m, k, dtype=dtype), matrix(k, n, True, dtype)) for m, k, n in SHAPES[::2]]
    assert not check(products, pairs).library_calls


def test_integers_strided_operands_and_empty_ones(tiled):
    def fn(a, b, n):
        strided = a[::2, 1::2] @ b[:150, ::3], a[:1].expand(20, -1) @ b
        return n @ n.T, strided, a[:0] @ b, a[:, :0] @ b[:0], a @ b[:, :0]

    check_fused(fn, randn(40, 300), randn(300, 50), torch.randint(-9, 9, (20, 150)))


def test_symbolic_sizes(tiled):
    compiled = compile_strict(F.linear, dynamic=True)
    for m, k, n in [(31, 300, 65), (2, 140, 33), (200, 129, 95), (13, 1100, 16), (7, 20, 40)]:
        assert_accurate(compiled, F.linear, randn(m, k), randn(n, k), randn(n))
    assert compiled.dynamo_graphs == 1 and compiled.launches and not compiled.library_calls


def scaled_sums(x, a, b):
    nan = torch.full_like(x, torch.nan)
    return (
        torch.addmm(x, a, b, beta=0.5, alpha=-2),
        torch.addmm(nan, a, b, beta=0),
        torch.addmm(x[:, :1], a, b, alpha=0.25),
        torch.baddbmm(x[0], a.expand(2, -1, -1), b.expand(2, -1, -1), beta=2, alpha=3),
        torch.addmv(x[:, 0], a, b[:, 0], beta=-1, alpha=0.5),
    )


def test_beta_and_alpha(tiled):
    check_fused(scaled_sums, randn(21, 35), randn(21, 140), randn(140, 35))


def feed_forward(x, up, bias, down):
    return x + F.linear(F.gelu(F.linear(x, up, bias)), down)


def feed_forward_operands():
    return randn(3, 20, 136), randn(200, 136) / 12, randn(200), randn(136, 200) / 14


def test_bias_activation_and_residual_join_the_product(tiled):
    compiled = check_fused(feed_forward, *feed_forward_operands(), kernels=2)
    assert len(temporaries(compiled)) == 1


def test_gradients(tiled):
    args = [x.double().requires_grad_() for x in feed_forward_operands()]
    assert not check(feed_forward, *args).library_calls


def test_the_library_route(untiled):
    compiled = check(feed_forward, *feed_forward_operands())
    assert compiled.library_calls == ["aten.addmm.default", "aten.mm.default"]


def test_thin_products_are_no_library_calls():
    x, *weights = feed_forward_operands()
    check_fused(feed_forward, x[0, :1], *weights)


def test_a_changed_weight_is_seen(tiled):
    layer, x = torch.nn.Linear(140, 50).requires_grad_(False), randn(20, 140)
    compiled = check(layer, x)
    layer.weight.data.mul_(2)
    torch.testing.assert_close(compiled(x), layer(x))
