import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.autograd.graph import saved_tensors_hooks

from tests.support import check, compile_strict


def network(x, weights):
    for weight in weights:
        x = F.layer_norm(F.dropout((x @ weight).tanh(), 0.1), x.shape[1:])
    return (x @ weights[0]).amax(1)


def arguments():
    return randn(512, 300), [(randn(300, 300) / 17).requires_grad_() for _ in range(4)]


def saved_bytes(budget):
    sizes = {}

    def pack(tensor):
        sizes[tensor.data_ptr()] = tensor.nbytes
        return tensor

    x, weights = arguments()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        compiled = check(network, x, weights, fallbacks=4, rtol=1e-3, atol=1e-3)
    with saved_tensors_hooks(pack, lambda tensor: tensor):
        compiled(x, weights)
    return sum(sizes.values())


def test_a_smaller_budget_saves_less_and_gives_the_same_gradients():
    least, half, most = map(saved_bytes, (0.0, 0.5, 1.0))
    assert least < half <= (least + most) / 2 and least < most * 0.6


def test_a_budget_out_of_range_is_an_error():
    with (
        torch._functorch.config.patch(activation_memory_budget=1.5),
        pytest.raises(Exception, match="between 0 and 1"),
    ):
        compile_strict(network)(*arguments())
