"""`nn.Transformer` and its decoder layer agree with eager in outputs and gradients."""

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support import check, compile_strict

WIDTH, TARGET, SOURCE, BATCH = 8, 3, 5, 2

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor is True")


class Model(nn.Module):
    def __init__(self, whole, masked):
        super().__init__()
        sizes = {"d_model": WIDTH, "nhead": 2, "dim_feedforward": 12, "dropout": 0.0}
        self.whole, self.masked = whole, masked
        self.inner = (
            nn.Transformer(num_encoder_layers=1, num_decoder_layers=1, **sizes)
            if whole
            else nn.TransformerDecoderLayer(**sizes)
        )

    def forward(self, target, source):
        masks = {"tgt_is_causal": False}
        if self.masked:
            padding = (torch.arange(SOURCE) == SOURCE - 1).expand(*source.shape[1:-1], SOURCE)
            masks["tgt_mask"] = torch.ones(TARGET, TARGET, dtype=torch.bool).triu(1)
            masks["memory_key_padding_mask"] = padding
            if self.whole:
                masks["src_key_padding_mask"] = padding
        return self.inner(*((source, target) if self.whole else (target, source)), **masks)


def inputs(batched, strided=False):
    def sequence(length):
        shape = (length, BATCH, WIDTH) if batched else (length, WIDTH)
        if not strided:
            return torch.randn(shape, dtype=torch.float64)
        return torch.randn(*shape[::-1], 2, dtype=torch.float64)[..., 1].transpose(0, -1)

    return sequence(TARGET).requires_grad_(), sequence(SOURCE).requires_grad_()


@pytest.mark.parametrize(
    ("whole", "batched", "masked", "strided"),
    [
        (False, False, False, True),
        (False, False, True, False),
        (False, True, True, True),
        (True, False, True, True),
        (True, True, True, False),
        (True, True, False, True),
    ],
)
def test_outputs_and_gradients(whole, batched, masked, strided):
    check(Model(whole, masked).double(), *inputs(batched, strided))


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("whole", [False, True])
def test_gradcheck_and_gradgradcheck(whole, batched):
    compiled, args = compile_strict(Model(whole, masked=False).double()), inputs(batched)
    with sdpa_kernel(SDPBackend.MATH):
        assert gradcheck(compiled, args, fast_mode=True)
        assert gradgradcheck(compiled, args, fast_mode=True)
    assert compiled.launches and not compiled.fallbacks
