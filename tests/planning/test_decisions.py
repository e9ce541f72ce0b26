"""Pins the choices that planning makes, on a fixed machine."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import dynabackend
from dynabackend.planning import decision, patches
from dynabackend.planning.decision import Choice
from tests.planning.plans import largest_loop, largest_temporary
from tests.support import check, compare, compile_strict

pytestmark = pytest.mark.usefixtures("fixed_machine")


def decisions(compiled, op):
    found = (d for c in compiled.compilations for d in c.plan.decisions)
    return [
        d
        for d in found
        if getattr(d.subject, "origin", d.subject).op_name.startswith(f"aten.{op}.")
    ]


def power_iteration(x, v):
    matrix = (-(x[:, None] - x).square().sum(-1)).sin().exp()
    for _ in range(6):
        v = F.normalize(matrix @ v, dim=0)
    return v


def test_a_dear_matrix_with_many_readers_is_stored():
    compiled = check(power_iteration, randn(1200, 3), randn(1200))
    (chosen,) = decisions(compiled, "exp")
    assert chosen.choice is Choice.STORE
    assert chosen.seconds < chosen.rejected[Choice.RECOMPUTE]


def test_beyond_the_budget_it_is_recomputed():
    compiled = check(power_iteration, randn(1200, 3), randn(1200), memory_budget=1 << 20)
    (chosen,) = decisions(compiled, "exp")
    assert chosen.choice is Choice.RECOMPUTE
    assert chosen.rejected == {Choice.STORE: "it is beyond the memory budget"}
    assert largest_temporary(compiled) <= 3 * 1200


def test_with_symbolic_sizes_each_call_is_held_to_the_budget():
    compiled = compile_strict(power_iteration, dynamic=True, memory_budget=4 << 20)
    for n in (900, 1200, 901):
        compare(compiled, power_iteration, randn(n, 3), randn(n))
    assert [d.choice for d in decisions(compiled, "exp")] == [Choice.STORE, Choice.RECOMPUTE]


def test_the_budget_is_not_spent_where_it_buys_no_time():
    compiled = check(
        lambda x, v: (x[:, None] - x).sin() @ v, randn(1200), randn(1200), atol=1e-3, rtol=1e-3
    )
    assert [d.choice for d in decisions(compiled, "sin")] == [Choice.INLINE]


@pytest.mark.parametrize("budget", [-1, 0.5, "1GB"])
def test_a_budget_is_a_number_of_bytes(budget):
    with pytest.raises(Exception, match="'memory_budget' must be a number of bytes"):
        compile_strict(torch.sin, memory_budget=budget)(randn(3))


def test_a_products_route_depends_on_what_reads_it():
    def route(fn):
        compiled = check(fn, randn(1024, 32), randn(4096, 32), rtol=1e-4, atol=1e-4)
        return decisions(compiled, "mm")[0].choice

    assert route(lambda a, b: (a @ b.T).amax(1)) is Choice.FUSE
    assert route(lambda a, b: (a @ b.T).relu()) is not Choice.FUSE


def test_explain_prints_each_choice_with_what_it_rejected():
    text = str(dynabackend.explain(power_iteration)(randn(1200, 3), randn(1200)))
    assert re.search(r"from aten.exp.default: store at [\d.]+ .s; not recompute, at", text)
    assert re.search(r"predicted time: [\d.]+ .s", text)


def test_a_history_is_filled_row_by_row():
    def fn(state):
        history = state.new_zeros(12, *state.shape)
        for step in range(12):
            state = state.sin() + history[step // 2]
            history[step] = state
        return history

    compiled = check(fn, randn(5000, requires_grad=True))
    stores = (s for k in compiled.launches for nest in k.kernel.nests for s in nest.stores)
    written = sum(math.prod(var.extent for var in store.over) for store in stores)
    assert written <= 5 * (12 * 5000)  # a copy at each step, both ways, would make that 24


def test_a_view_of_an_input_that_is_read_before_and_after_is_patched():
    def fn(table, rows, index):
        before = table[1, index] * 2
        table[1].index_add_(0, index, rows)
        table[2, 5:8] = before
        return before, table[1, index] + table[2, 6]

    compiled = check(fn, randn(3, 4000, 16), randn(3, 16), torch.tensor([7, 2, 7]))
    assert largest_loop(compiled) <= 3 * 16


def test_a_patch_may_cover_all_of_its_tensor(monkeypatch):
    def decide(subject, name, options, policy):
        return decision.decide(subject, name, options, lambda *_: Choice.PATCH)

    monkeypatch.setattr(patches, "decide", decide)
    check(lambda x: torch.ops.aten.slice_backward(x, [1], 0, 0, 70, 1) * 2, randn(1))
