import pytest
import torch
from torch import randn

from tests.support import check


@pytest.mark.parametrize(
    "update",
    [
        lambda state, rows, new: state.index_copy_(0, rows, new),
        lambda state, rows, new: state.index_add_(0, rows, new),
        lambda state, rows, new: state.add_(new[rows].sum(0)),
    ],
)
def test_a_bad_index_leaves_the_input_as_it_was(update):
    state, new = randn(6, 40), randn(2, 40)
    compiled = check(update, state, torch.tensor([1, 0]), new)
    before = state.clone()
    with pytest.raises((IndexError, RuntimeError)):
        compiled(state, torch.tensor([7, 1]), new)
    assert torch.equal(state, before)
