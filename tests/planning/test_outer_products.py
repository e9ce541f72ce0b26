"""Outer products, however they are spelled."""

import pytest
import torch
from torch import randn

from dynabackend_codegen.ir import prims
from tests.planning.plans import check_fused, evaluations, largest_loop, largest_temporary
from tests.support import assert_same, check, compile_strict

SPELLINGS = {
    "outer": torch.outer,
    "ger": torch.ger,
    "addr": lambda u, v: torch.addr(u.new_zeros(()), u, v, beta=0),
    "kron": lambda u, v: torch.kron(u, v).view(len(u), len(v)),
    "kron of matrices": lambda u, v: torch.kron(u[:, None], v[None]),
    "einsum": lambda u, v: torch.einsum("i,j->ij", u, v),
    "transposed einsum": lambda u, v: torch.einsum("j,i->ji", v, u).t(),
    "broadcast": lambda u, v: u[:, None] * v,
    "repeat": lambda u, v: u[:, None].repeat(1, len(v)) * v.expand(len(u), -1),
    "mm": lambda u, v: u[:, None] @ v[None],
    "bmm": lambda u, v: torch.bmm(u.view(1, -1, 1), v.view(1, 1, -1))[0],
    "tensordot": lambda u, v: torch.tensordot(u, v, 0),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_fuses_and_does_one_index_work_once(name):
    def fn(u, v, x):
        return (SPELLINGS[name](u.exp(), v.sin()) + x).relu()

    compiled = check_fused(fn, randn(300), randn(500), randn(300, 500))
    assert largest_temporary(compiled) <= 500
    assert (evaluations(compiled, prims.EXP), evaluations(compiled, prims.SIN)) == (300, 500)


@pytest.mark.parametrize("dynamic", [False, True])
def test_every_spelling_gives_eagers_bits_and_strides(dynamic):
    fn = lambda u, v: [spelling(u, v) for spelling in SPELLINGS.values()]
    compiled = check(fn, randn(19), randn(74)[::2], exact=True, dynamic=dynamic)
    assert not compiled.library_calls


def test_dtypes_promote_as_in_eager():
    def fn(x, n):
        vectors = [x, x.double(), x.bfloat16(), n, n.to(torch.uint8), n > 2]
        return [torch.outer(u, v) for u, v in zip(vectors, vectors[1:] + vectors[:1], strict=True)]

    check(fn, randn(19), torch.randint(6, (19,)), exact=True)


def test_batches_and_gradients():
    def fn(u, v, x):
        batched = torch.einsum("bi,bj->bij", u, v) + u[:, :, None] @ v[:, None]
        return batched.tanh(), torch.addr(x, u[0], v[0], beta=0.5, alpha=-2), torch.kron(u, v)

    args = [randn(*shape, requires_grad=True) for shape in [(3, 11), (3, 13), (11, 13)]]
    assert not check(fn, *args).library_calls


def test_addr_with_beta_zero_ignores_nans():
    x = torch.full((5, 7), torch.nan)
    check(lambda x, u, v: torch.addr(x, u, v, beta=0), x, randn(5), randn(7), exact=True)


def test_vectors_of_length_zero_and_one():
    fn = lambda u, v: [torch.outer(u[:n], v[:m]) for n, m in [(0, 5), (4, 0), (1, 5), (4, 1)]]
    check(fn, randn(4), randn(5), exact=True)


def into(u, v, out):
    return torch.outer(u + 1, v, out=out)


def test_out_of_the_right_size_is_written_in_place():
    u, v, out = randn(5), randn(7), torch.zeros(5, 7)
    compiled = check(into, u, v, out, kernels=1, exact=True)
    assert compiled(u, v, out) is out and largest_temporary(compiled) == 0


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize(
    "make_out", [lambda: torch.empty(0), lambda: torch.zeros(3, 3), lambda: torch.zeros(7, 5).t()]
)
def test_any_other_out_is_resized_or_filled_as_in_eager(make_out):
    u, v, ours, theirs = randn(5), randn(7), make_out(), make_out()
    assert compile_strict(into, fullgraph=False)(u, v, ours) is ours
    assert_same(ours, into(u, v, theirs), exact=True)


@pytest.mark.parametrize("op", [torch.outer, torch.ger])
@pytest.mark.parametrize("shapes", [((), (3,)), ((3,), (2, 3))])
def test_vectors_of_another_rank_raise_eagers_error(op, shapes):
    with pytest.raises(RuntimeError, match="Expected 1-D argument"):
        compile_strict(lambda u, v: op(u, v) + 1, fullgraph=False)(*map(randn, shapes))


LOW_RANK = {
    "matrix-vector": lambda u, v, w: torch.outer(u, v) @ w,
    "vector-matrix": lambda u, v, w: w @ torch.outer(v, u),
    "matrix-matrix": lambda u, v, w: torch.outer(u, v) @ torch.stack([w, w * w, v], 1),
    "row sums": lambda u, v, w: torch.outer(u, v).sum(1),
    "column means": lambda u, v, w: (u[:, None] * v).mean(0),
    "total": lambda u, v, w: torch.outer(u, v).sum(),
    "rank two": lambda u, v, w: (torch.outer(u, v) + torch.outer(u * u, w)) @ w,
    "scaled": lambda u, v, w: (0.5 * torch.einsum("i,j->ij", u, v)) @ w,
    "quadratic form": lambda u, v, w: u @ torch.outer(u, v) @ w,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", LOW_RANK)
def test_reassociate_makes_low_rank_algebra_linear(name, dynamic):
    args = torch.rand(700), torch.rand(900), torch.rand(900)
    compiled = check_fused(LOW_RANK[name], *args, reassociate=True, dynamic=dynamic)
    assert largest_loop(compiled) <= 4 * 900


def test_without_reassociate_each_product_is_rounded_as_written():
    u, v = torch.full((40,), 1e-30), torch.full((50,), 3e38)  # the sum of `v` alone overflows
    check(lambda u, v: torch.outer(u, v).sum(1), u, v, kernels=1)
