"""The gradient of a top-k of pairs goes through the chosen elements, and stores no matrix."""

import itertools
import math

import pytest
import torch
from torch import randn

from dynabackend.planning.decision import Choice
from dynabackend_codegen.ir import interning
from tests.planning.plans import largest_temporary
from tests.support import check


def squared(x, y):
    return (x[:, None] - y[None]).square().sum(-1)


SPARSE = {
    "neighbours": lambda x, y: squared(x, y).topk(5, largest=False).values,
    "retrieval": lambda x, y: (x @ y.T / 3).topk(4).values.softmax(-1),
    "down columns": lambda x, y: torch.cdist(x, y, 1).topk(3, dim=0).values,
    "kth": lambda x, y: squared(x, y).sqrt().kthvalue(3).values,
}


def points():
    return [randn(n, 4, dtype=torch.float64, requires_grad=True) for n in (150, 1901)]


def is_sparse(compiled):
    return any(x.choice is Choice.SPARSE for x in compiled.compilations[-1].plan.decisions)


@pytest.mark.parametrize("name", SPARSE)
def test_only_chosen_elements_are_visited(name):
    compiled = check(SPARSE[name], *points(), memory_budget=0, dynamic=name == "retrieval")
    assert is_sparse(compiled) and largest_temporary(compiled) < 10_000


def test_a_matrix_with_other_uses_is_still_not_stored():
    def fn(x, y):
        distances = squared(x, y)
        return distances.topk(5).values + distances.mean()

    compiled = check(fn, *points(), memory_budget=0)
    assert not is_sparse(compiled) and largest_temporary(compiled) < 10_000


@pytest.mark.parametrize("side", [0, 1])
def test_an_infinity_spoils_the_gradients_that_it_spoils_in_eager(side):
    """Eager multiplies it by the zeros too. Where it is only ever chosen, it stays infinite."""
    args = [each.detach().abs() for each in points()]
    args[1][7, 2] = math.inf
    if side:
        args[0][5:, 2] *= -1
    fn = lambda x, y: (x @ y.T).topk(4).values
    assert is_sparse(check(fn, *(each.requires_grad_() for each in args), memory_budget=0))


def test_added_tensors_keep_their_order_in_a_process_that_has_compiled_much():
    interning._serials = itertools.count(interning.next_serial() + 10**9)  # it must never go back
    assert is_sparse(check(SPARSE["retrieval"], *points(), memory_budget=0))
