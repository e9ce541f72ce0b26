"""Products of bfloat16 and int8 that use the host's dot instructions."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from dynabackend.targets import cpu
from dynabackend_codegen.cost.machine import Survey
from dynabackend_codegen.cpu.dots import dot_instructions
from dynabackend_codegen.cpu.host import native_host
from dynabackend_codegen.ir.dots import WORD_DOTS
from dynabackend_codegen.ir.dtypes import BF16, I8
from dynabackend_codegen.ir.expr import Reduce
from dynabackend_codegen.ir.traversal import postorder
from tests.planning.plans import assert_accurate
from tests.support import assert_same, check, compile_strict, own_kernels

pytestmark = pytest.mark.skipif(
    len(dot_instructions(native_host())) < 2, reason="this processor lacks dot instructions"
)


@pytest.fixture(autouse=True)
def with_dots(monkeypatch):
    """Takes the instructions however quick they are here, and blocks even small products."""
    monkeypatch.setattr(cpu, "native_host", lambda: replace(native_host(), l2_bytes=64 << 10))
    monkeypatch.setattr(cpu, "survey_of_cpu", lambda _: Survey(frozenset([BF16, I8])))
    own_kernels(monkeypatch)


def halves(*shape):
    return torch.randn(shape).bfloat16()


def octets(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def word_dots(compiled):
    kernels = (kernel for each in compiled.compilations for kernel in each.kernels.values())
    nests = (each.stage.nest for kernel in kernels for each in kernel.schedule.stages)
    return [x for n in nests for x in n.nodes if isinstance(x, Reduce) and x.reducer in WORD_DOTS]


def checked(fn, *args, **options):
    compiled = compile_strict(fn, **options)
    assert_accurate(compiled, fn, *args, ulps=0.5)
    assert compiled.launches
    return compiled


@pytest.mark.parametrize(
    ("rows", "terms", "columns", "transposed", "dynamic"),
    [
        (3, 257, 131, "b", False),
        (12, 1024, 200, "b", False),
        (70, 1103, 93, "b", False),
        (70, 2206, 93, "", False),
        (93, 1103, 70, "a", False),
        (40, 130, 300, "ab", False),
        (13, 259, 131, "b", True),
        (70, 258, 93, "", True),
    ],
)
@pytest.mark.parametrize(("fn", "draw"), [(torch.mm, halves), (torch._int_mm, octets)])
def test_any_layout_and_length(fn, draw, rows, terms, columns, transposed, dynamic):
    def operands(terms):
        a, b = draw(rows, terms), draw(terms, columns)
        return [
            x.T.contiguous().T if n in transposed else x for n, x in zip("ab", (a, b), strict=True)
        ]

    multiply = lambda a, b: fn(a, b)
    compiled = checked(multiply, *operands(terms), dynamic=dynamic)
    assert word_dots(compiled)
    for more in (1, 2, 3) if dynamic else ():
        assert_accurate(compiled, multiply, *operands(terms + more), ulps=0.5)
    assert len(compiled.compilations) == 1


def test_words_may_start_at_any_element_and_read_nothing_beside_the_factors():
    def fn(x, w):
        return F.linear(x[:, 1:66], w[:, 2:67])

    x, w = halves(20, 69), halves(50, 71)
    x[:, 0] = x[:, 66:] = w[:, :2] = w[:, 67:] = math.nan
    assert word_dots(checked(fn, x, w))


@pytest.mark.parametrize("terms", [64, 65])
def test_nans_and_infinities_are_eagers(terms):
    x, w = halves(20, terms), halves(50, terms)
    x[0, 0], x[1, -1], x[2, 1], x[3, -1], x[4, :2] = (
        math.nan,
        math.nan,
        math.inf,
        -math.inf,
        math.inf,
    )
    w[0, 1], w[1, -1], w[2, 7] = 0, 0, math.inf
    assert word_dots(checked(lambda x, w: F.linear(x, w), x, w))


def test_the_extremes_of_int8_are_exact_and_wrap():
    a, b = (torch.full((n, 140_000), -128, dtype=torch.int8) for n in (3, 4))
    a[1], b[2] = 127, 127
    compiled = compile_strict(lambda a, b: torch._int_mm(a, b.T))
    assert_same(compiled(a, b), (a.long() @ b.long().T).int())
    assert word_dots(compiled)


@pytest.mark.parametrize(
    ("fn", "rows", "flushes"),
    [
        (lambda x, w: F.linear(x, w), 40, True),
        (lambda x, w: F.linear(x, w), 2, False),
        (lambda x, w: F.linear(x.float(), w.float()), 40, False),
        (lambda x, w: (x[:, None].float() * w).sum(-1), 40, False),
    ],
)
def test_subnormal_factors_count_where_they_do_in_eager(fn, rows, flushes):
    x, w = torch.full((rows, 64), 2.0**-130).bfloat16(), torch.full((24, 64), 2.0**100).bfloat16()
    compiled = compile_strict(fn)
    assert compiled(x, w).unique().item() == (0 if flushes else 2.0**-24)
    assert torch.equal(compiled(x, w), fn(x, w)) and bool(word_dots(compiled)) == flushes


def test_without_its_library_eager_keeps_subnormals_and_so_do_we(monkeypatch):
    monkeypatch.setattr(cpu, "survey_of_cpu", lambda _: Survey())
    assert not word_dots(checked(lambda x, w: F.linear(x, w), halves(40, 64), halves(24, 64)))


@pytest.mark.parametrize("rows", [4, 40])
def test_a_product_keeps_its_neighbours(rows):
    def fn(x, w, scale, b):
        return F.silu(F.linear(x, w.to(x.dtype) * scale, b))

    compiled = checked(fn, halves(rows, 512), octets(900, 512), halves(900, 1) / 999, halves(900))
    assert len(compiled.launches) == 1 and word_dots(compiled)


@pytest.mark.parametrize("freeze", [False, True])
def test_convolutions_and_frozen_weights(freeze):
    nn = torch.nn
    layers = nn.Conv2d(3, 64, 5), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1), nn.Flatten(2)
    model = nn.Sequential(*layers, nn.Linear(90, 128)).bfloat16().requires_grad_(False)
    compiled = check(model, halves(2, 3, 13, 14), rtol=0.02, atol=0.01, freeze=freeze)
    assert len(word_dots(compiled)) == 3


def test_a_weights_gradient_fills_its_last_words_at_any_size():
    fn = lambda x, grad: torch.nn.grad.conv2d_weight(x, (24, 16, 3, 3), grad, padding=1)
    compiled = checked(fn, halves(3, 16, 7, 9), halves(3, 24, 7, 9), dynamic=True)
    assert_accurate(compiled, fn, halves(4, 16, 6, 10), halves(4, 24, 6, 10), ulps=0.5)
    assert word_dots(compiled)


@pytest.mark.parametrize(
    ("keys", "is_causal", "dynamic"), [(160, False, False), (261, True, False), (261, True, True)]
)
def test_both_products_of_attention(keys, is_causal, dynamic):
    fn = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
    compiled = checked(fn, *(halves(2, 3, keys, 32) for _ in range(3)), dynamic=dynamic)
    assert len(compiled.launches) == 1
    scores, *_, weighted = word_dots(compiled)
    assert scores in postorder(weighted.args)
    if dynamic:
        assert_accurate(compiled, fn, *(halves(2, 3, keys + 1, 32) for _ in range(3)), ulps=0.5)


def test_attention_keeps_subnormal_numbers():
    fn = lambda q, k, v: F.scaled_dot_product_attention(q, k, v)
    q, k, v = (halves(1, 2, 128, 32) for _ in range(3))
    compiled = checked(fn, q, k, v)
    assert word_dots(compiled)
    assert compiled(q, k, torch.full_like(v, 2.0**-130)).unique().item() == 2.0**-130
    q, k = q * 2.0**-127, k * 2.0**125
    assert (compiled(q, k, v) - fn(q.double(), k.double(), v.double())).abs().max() < 0.004


def test_attention_written_out_with_a_mask_and_its_gradients():
    def fn(q, k, v, mask):
        return (q @ k.mT / 8 + mask).softmax(-1) @ v

    args = [halves(3, 131, 64).requires_grad_() for _ in range(3)]
    assert word_dots(check(fn, *args, halves(131, 131), rtol=0.03, atol=0.03))


def test_a_recomputed_product_keeps_its_bits():
    """The gradient of a minimum finds its element by equality."""
    fn = lambda x, y: (x @ y.T).float().amin(1)
    x, y = halves(900, 64).requires_grad_(), halves(1500, 64)
    compiled = compile_strict(fn, memory_budget=0)
    (gradient,) = torch.autograd.grad(compiled(x, y).sum(), x)
    assert gradient.isfinite().all() and gradient.any(1).all()
