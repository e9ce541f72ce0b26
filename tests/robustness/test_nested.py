import pytest
import torch

from tests.support import assert_same, compile_strict


def jagged(lengths):
    values = torch.randn(sum(lengths), 19, requires_grad=True)
    return values, torch.tensor([0, *lengths]).cumsum(0)


def elementwise(x, weight):
    return torch.nn.functional.gelu(x * weight) + x


def along_features(x, weight):
    return torch.nn.functional.layer_norm(x, (19,), weight).softmax(-1) * x


def along_the_ragged_dim(x, weight):
    return (x * weight).to_padded_tensor(0.0, (x.size(0), 32, 19)).tanh().sum(1)


@pytest.mark.parametrize("fn", [elementwise, along_features, along_the_ragged_dim])
def test_jagged_tensors_are_fused_forward_and_backward_for_all_lengths(fn):
    compiled, weight = compile_strict(fn, dynamic=True), torch.randn(19, requires_grad=True)
    for lengths in ([3, 6, 2], [7, 0, 30], [1, 2, 4, 5, 9]):
        values, offsets = jagged(lengths)
        results = []
        for run in (compiled, fn):
            y = run(torch.nested.nested_tensor_from_jagged(values, offsets), weight)
            y = y.values() if y.is_nested else y
            results.append((y, torch.autograd.grad(y.square().sum(), (values, weight))))
        assert_same(*results, rtol=1e-5, atol=1e-5)
    assert compiled.dynamo_graphs == 1
    assert [(c.role, bool(c.plan.launches)) for c in compiled.compilations] == [
        ("forward", True),
        ("backward", True),
    ]
    assert fn is along_the_ragged_dim or not compiled.fallbacks


def test_strided_nested_tensors_run_beside_kernels():
    def scale(dense):
        return dense.exp().sum()

    def fn(nested, dense):
        return nested.relu() * scale(dense)

    args = torch.nested.nested_tensor([torch.randn(n, 19) for n in (3, 6)]), torch.randn(37)
    compiled = compile_strict(fn, fullgraph=False)
    assert_same(compiled(*args).unbind(), fn(*args).unbind())


@pytest.mark.parametrize("training", [False, True])
def test_an_encoder_with_a_padding_mask(training):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 1).train(training)
    compiled, x = compile_strict(encoder), torch.randn(3, 7, 16)
    padding = torch.arange(7) >= torch.tensor([[7], [2], [5]])
    with torch.set_grad_enabled(training):
        actual, expected = (run(x, src_key_padding_mask=padding) for run in (compiled, encoder))
    assert_same(actual[~padding], expected[~padding])
    assert compiled.launches
