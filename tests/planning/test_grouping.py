"""Products whose matrices an index picks run over groups of rows, and copy no matrix."""

import pytest
import torch
import torch.nn.functional as F
from torch import randint, randn

from dynabackend.planning import decision, grouping
from dynabackend.planning.decision import Choice
from tests.gpu.programs import deterministic
from tests.support import assert_same, check, compare, compile_strict

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture
def always(monkeypatch):
    """Groups every product that can be, however small it is."""

    def decide(subject, name, options, policy):
        return decision.decide(subject, name, {**options, Choice.INLINE: "a test"}, policy)

    monkeypatch.setattr(grouping, "decide", decide)


def grouped(compiled):
    """The number of grouped products in each graph."""
    plans = (each.plan for each in compiled.compilations)
    return [sum(each.choice is Choice.GROUPED for each in plan.decisions) for plan in plans]


def written(compiled):
    return [tensor for launch in compiled.launches for tensor in launch.written]


def largest_stored(compiled):
    assert not compiled.library_calls
    return max(x.estimated_numel for x in written(compiled))


def operands(rows=37, groups=5, columns=19, terms=23, grad=False, dtype=torch.float32):
    x, w = randn(rows, terms, dtype=dtype), randn(groups, columns, terms, dtype=dtype) / 4
    return x.requires_grad_(grad), w.requires_grad_(grad), randint(groups, (rows,))


def by_einsum(x, w, i):
    return torch.einsum("tk,tnk->tn", x, w[i])


def pairs(i):
    return torch.stack((i, i.flip(0)), 1)


SPELLINGS = {
    "bmm": lambda x, w, i: torch.bmm(x[:, None], w.index_select(0, i).mT),
    "matmul": lambda x, w, i: (w[i - 5] @ x[..., None]).tanh(),
    "sum": lambda x, w, i: (x[:, None] * w[i]).sum(-1),
    "embedding": lambda x, w, i: F.embedding(i, w.flatten(1), 2).view(-1, 19, 23) @ x[..., None],
    "two_experts": lambda x, w, i: torch.einsum("tk,tenk->ten", x, w[pairs(i)]),
    "bias": lambda x, w, i: torch.baddbmm(w[:, :, :1][i], w[i], x[..., None]).relu(),
    "gathered_rows": lambda x, w, i: by_einsum(x[i * 7], w, i),
    "by_sequence": lambda x, w, i: x[:36].view(12, 3, 23) @ w[i[:12]].mT,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_grouped_forward_and_backward(name, always):
    compiled = check(SPELLINGS[name], *operands(grad=True), **CLOSE)
    assert grouped(compiled) == [1, 2]
    assert largest_stored(compiled) <= 5 * 19 * 23


FORWARD_ONLY = {
    "summed_experts": lambda x, w, i: torch.einsum("tek,tenk->tn", pairs(x), w[pairs(i)]),
    "two_indices": lambda x, w, i: by_einsum(x, w[:4].view(2, 2, 19, 23), (i % 2, i // 3)),
    "heads": lambda x, w, i: torch.einsum(
        "thk,thnk->thn",
        x[:, :22].view(-1, 2, 11),
        w[:, :, :22].view(5, 19, 2, 11).transpose(1, 2)[i],
    ),
    "quantised": lambda x, w, i: torch.einsum(
        "tk,tnk->tn", x, (w * 9).to(torch.int8)[i] * w[:, :, :1][i]
    ),
}


@pytest.mark.parametrize("name", FORWARD_ONLY)
def test_other_forms_are_grouped(name, always):
    assert grouped(check(FORWARD_ONLY[name], *operands(), **CLOSE)) == [1]


def test_the_interpreter_agrees(always):
    compiled = check(by_einsum, *operands(grad=True), target="reference", **CLOSE)
    assert grouped(compiled) == [1, 2]


@pytest.mark.cpu_only
def test_a_mixture_of_experts_shares_one_sort_and_stores_no_matrix_for_a_token():
    def experts(x, router, up, down):
        weight, chosen = (x @ router).softmax(-1).topk(2)
        hidden = F.silu(torch.einsum("td,tkhd->tkh", x, up[chosen]))
        return torch.einsum("tkh,tkdh,tk->td", hidden, down[chosen], weight)

    args = randn(150, 48), randn(48, 6), randn(6, 80, 48) / 7, randn(6, 48, 80) / 9
    compiled = check(experts, *(x.requires_grad_() for x in args), rtol=1e-3, atol=1e-3)
    assert grouped(compiled) == [2, 4]
    assert largest_stored(compiled) <= 300 * 80
    orders = [x for x in compiled.launches if x.written[0].shape == (300,)]
    assert sum(x.written[0].dtype is torch.int64 for x in orders) == 2  # one in each graph


@pytest.mark.parametrize("dynamic", [False, True])
def test_any_routing_gives_eagers_results(dynamic, always):
    compiled = compile_strict(by_einsum, dynamic=dynamic)
    for rows in (150, 131) if dynamic else (150,):
        x, w, i = operands(rows, grad=True)
        for index in (i, i * 0 + 4, i * 0, i // 3 * 3, i.sort()[0], (i == 0).long()):
            compare(compiled, by_einsum, x, w, index, **CLOSE)
    assert grouped(compiled) == [1, 2]


def test_many_rows_for_small_matrices_are_summed_in_tiles(always):
    x, w, i = operands(1100, 3, 17, 18, grad=True)
    compiled = check(by_einsum, x, w, i * (i != 1), rtol=1e-4, atol=1e-3)
    assert any(x.shape[1:] == (17, 18) and x.shape[0] > 3 for x in written(compiled))


@pytest.mark.parametrize("sizes", [(2, 1), (1, 3), (3, 9)])
def test_the_smallest_sizes(sizes, always):
    check(by_einsum, *operands(*sizes, columns=4, terms=3, grad=True), **CLOSE)


def test_expanded_operands_whose_addresses_ignore_the_index(always):
    def fn(x, w, i):
        return by_einsum(x, w, i), w.index_add(0, i, x[:, :45, None] * x[:, None])

    x, w, i = operands(333, 7, 45, 70)
    for args in ((x, w[:1].expand_as(w)), (x[:1].expand_as(x), w)):
        assert grouped(check(fn, *args, i, rtol=1e-4, atol=1e-3)) == [2]


def test_unused_matrices_and_other_rows_spread_no_nan(always):
    x, w, i = operands()
    i, x[3, 0], w[2] = i * (i != 2), torch.inf, torch.nan
    check(by_einsum, x.requires_grad_(), w.requires_grad_(), i, **CLOSE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_accurate_as_eager(dtype, always):
    def run(fn, x, w, i):
        x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
        return (result := fn(x, w, i)), *torch.autograd.grad(result, (x, w), result.detach())

    compiled, (x, w, i) = compile_strict(by_einsum), operands(70, 3, 33, 48, dtype=dtype)
    exact = run(by_einsum, x.double(), w.double(), i)
    for ours, eager, want in zip(
        run(compiled, x, w, i), run(by_einsum, x, w, i), exact, strict=True
    ):
        assert ours.dtype is dtype
        assert (ours - want).abs().max() <= 2 * (eager - want).abs().max()
    assert grouped(compiled) == [1, 2]


def test_a_sum_of_half_precision_products_still_rounds_each(always):
    x, w, i = operands(dtype=torch.float16)
    x[0, :2], w[:, 0, :2] = 300, torch.tensor([300, -300])  # two terms overflow, and do not cancel
    check(SPELLINGS["sum"], x, w, i, rtol=1e-3, atol=1e-5)


def test_second_derivatives_are_grouped_too(always):
    def penalty(fn, x, w, i):
        first = torch.autograd.grad(fn(x, w, i).sin().sum(), (x, w), create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), (x, w))

    compiled, args = compile_strict(by_einsum), operands(grad=True, dtype=torch.float64)
    assert_same(penalty(compiled, *args), penalty(by_einsum, *args), strides=False)
    assert sum(grouped(compiled)) > 6
    assert largest_stored(compiled) <= 5 * 19 * 23


@pytest.mark.cpu_only
@pytest.mark.parametrize("bad", [5, -6, 1 << 40])
def test_a_bad_index_raises_eagers_error(bad, always):
    def outer(x, w, i):
        return w.index_add(0, i, x[:, :19, None] * x[:, None])

    x, w, i = operands()
    for fn, error in ((by_einsum, IndexError), (outer, RuntimeError)):
        compiled = check(fn, x, w, i, **CLOSE)
        assert grouped(compiled) == [1]
        for run in (fn, compiled):
            with pytest.raises(error):
                run(x, w, torch.cat((i[1:], torch.tensor([bad]))))


@pytest.mark.cpu_only
def test_a_row_for_each_matrix_is_left_ungrouped():
    assert grouped(check(by_einsum, *operands(4, 64, 64, 64), **CLOSE)) == [0]


GROUPED_MM = {
    "rows": lambda: (randn(40, 16), randn(4, 24, 16).mT),
    "terms": lambda: (randn(40, 16).T, randn(40, 24)),
    "columns": lambda: (randn(4, 24, 16), randn(16, 40)),
}


@pytest.mark.parametrize("name", GROUPED_MM)
def test_grouped_mm(name):
    a, b = (x.bfloat16().requires_grad_() for x in GROUPED_MM[name]())
    fn = lambda a, b, ends: torch._grouped_mm(a, b, ends)
    compiled = compile_strict(fn)
    for ends in ([8, 8, 32, 40], [0, 40, 40, 40]):
        compare(compiled, fn, a, b, torch.tensor(ends, dtype=torch.int32), rtol=2e-2, atol=1e-2)
    assert len(compiled.compilations) == 2 and compiled.launches and not compiled.fallbacks


def test_grouped_mm_ends_at_the_last_row_and_refuses_falling_offsets():
    a, b = (x.bfloat16() for x in GROUPED_MM["rows"]())
    compiled = compile_strict(lambda *args: torch._grouped_mm(*args), target="reference")
    result = compiled(a, b, torch.tensor([0, 20, 20, 99], dtype=torch.int32))
    assert_same(result, torch.cat((a[:20] @ b[1], a[20:] @ b[3])), rtol=2e-2, atol=1e-2)
    for ends in ([-3, 20, 30, 40], [30, 20, 35, 40]):
        with pytest.raises(RuntimeError, match="offsets"):
            compiled(a, b, torch.tensor(ends, dtype=torch.int32))


@pytest.mark.cpu_only
def test_on_a_gpu_the_gradient_needs_no_atomics_and_so_is_deterministic():
    pytest.importorskip("triton")
    with deterministic():
        compiled = compile_strict(by_einsum, target="cuda:90", dry_run=True)
        compiled(*operands(grad=True)).sum().backward()
    sources = [x.source for each in compiled.compilations for x in each.kernels.values()]
    assert not compiled.fallbacks and not any("atomic" in source for source in sources)
    assert any("tl.dot" in source for source in sources)


def test_a_programs_own_multiplications_are_rounded_before_they_are_added(always):
    x, w, i = operands(terms=2)
    x[:, 1], w[..., 1] = -x[:, 0], w[..., 0]  # unrounded, one term would not cancel the other
    compiled = check(SPELLINGS["sum"], x, w, i, rtol=0, atol=0)
    assert grouped(compiled) == [1]


def test_terms_that_the_program_rounds_stay_rounded(always):
    def fn(x, w, i):
        outer = torch.bmm(x[:, :, None], x[:, None]).half().float()
        terms = (x[:, None] * w[i]).bfloat16().float()
        return terms.sum(2), outer.new_zeros(5, 23, 23).index_add(0, i, outer)

    x, w, i = operands()
    x[0] *= 1000  # its outer product overflows in float16
    check(fn, x, w, i, **CLOSE)
