"""Convolutions, by our own kernels and by the library."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from dynabackend.targets import cpu
from dynabackend_codegen.cpu.host import native_host
from dynabackend_codegen.cpu.machine import machine_of
from tests.planning.plans import assert_accurate
from tests.support import check, compile_strict, own_kernels

# Input channels, output channels, window, and the other settings.
CASES = [
    (3, 16, (7, 7), {"stride": 2, "padding": 3}),
    (20, 35, (3, 3), {"padding": 1}),
    (24, 35, (3, 3), {"padding": (1, 2), "stride": (2, 1)}),
    (20, 9, (1, 1), {"stride": 2}),
    (6, 10, (3, 2), {"stride": (1, 3), "padding": (2, 0), "dilation": (2, 1), "groups": 2}),
    (18, 18, (3, 3), {"padding": 1, "groups": 18}),
    (1, 5, (4, 4), {"stride": 4}),
]


@pytest.fixture
def tiled(monkeypatch):
    """Takes our own kernels, whatever the rule for this host."""
    own_kernels(monkeypatch)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_strides_padding_dilation_and_groups(layout, tiled):
    def fn(operands):
        return [F.conv2d(*args, **case[-1]) for args, case in zip(operands, CASES, strict=True)]

    operands = [
        (
            randn(2, inputs, 13, 19).to(memory_format=layout),
            randn(outputs, inputs // settings.get("groups", 1), *window),
            randn(outputs) if outputs % 2 else None,
        )
        for inputs, outputs, window, settings in CASES
    ]
    compiled = compile_strict(fn)
    assert_accurate(compiled, fn, operands)
    assert len(compiled.library_calls) == 1 and not compiled.fallbacks  # the depthwise one


def test_one_dimension_no_batch_and_odd_layouts(tiled):
    def fn(x, w, images, filters):
        return (
            F.conv1d(x, w, w[:, 0, 0], stride=2, padding=1),
            F.conv1d(x[0], w, dilation=3, padding="same"),
            F.conv1d(x.mT.contiguous().mT, w),
            F.conv2d(images[0], filters),
            F.conv2d(images.mT[:, :, ::2], filters),
            F.conv2d(images, filters.to(memory_format=torch.channels_last)),
        )

    args = randn(2, 6, 41), randn(17, 6, 3), randn(2, 4, 9, 11), randn(5, 4, 3, 3)
    compiled = compile_strict(fn)
    assert_accurate(compiled, fn, *args)
    assert len(compiled.library_calls) <= 1 and not compiled.fallbacks


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(20, 20, 3, padding=1), nn.BatchNorm2d(20)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        return (self.norm(self.conv(x)) + x).relu()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_batch_norm_residual_and_activation_join_the_convolution(layout, tiled):
    block = Residual().eval().requires_grad_(False).to(memory_format=layout)
    compiled = check(block, randn(2, 20, 14, 14).to(memory_format=layout))
    assert {"convolution", "add", "relu"} <= set(compiled.launches[-1].ops)
    assert not compiled.library_calls


def test_symbolic_sizes(tiled):
    fn = lambda x, w: F.conv2d(x, w, stride=2, padding=1).relu()
    compiled = compile_strict(fn, dynamic=True)
    for batch, height, width in [(2, 15, 20), (4, 8, 37), (7, 30, 9)]:
        assert_accurate(compiled, fn, randn(batch, 6, height, width), randn(10, 6, 3, 3))
    assert compiled.launches and compiled.library_calls + compiled.fallbacks == []


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(("kind", "space"), [(nn.Conv1d, [37]), (nn.Conv2d, [9, 14])])
def test_padded_copies_with_blocks_of_channels(kind, space, freeze, tiled, monkeypatch):
    blocked = replace(machine_of(native_host()), channel_block=8)
    monkeypatch.setattr(cpu, "machine_of", lambda host: blocked)
    model = nn.Sequential(kind(16, 64, 3, padding=1), nn.ReLU(), kind(64, 32, 3, padding=2))
    compiled = compile_strict(model.requires_grad_(False), dynamic=True, freeze=freeze)
    for more in (0, 5):
        x = randn(2 + more, 16, *(size + more for size in space))
        torch.testing.assert_close(compiled(x), model(x))
    stored = [tensor.shape for launch in compiled.launches for tensor in launch.written]
    assert any(shape[1] == shape[-1] == 8 for shape in stored) and not compiled.library_calls


def test_training_and_transposed_convolutions_call_the_library():
    model = nn.Sequential(Residual(), nn.ConvTranspose2d(20, 4, 2, stride=2)).double()
    compiled = check(model, randn(2, 20, 6, 7, dtype=torch.float64, requires_grad=True))
    assert "aten.convolution_backward.default" in compiled.library_calls
