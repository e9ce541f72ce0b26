"""Convolutions, by our own kernels and by the library."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from dynabackend.graph.graph import tensors_in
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
    (80, 80, (3, 3), {"padding": 1, "groups": 20}),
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
    assert not compiled.library_calls and not compiled.fallbacks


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
    assert not compiled.library_calls and not compiled.fallbacks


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
def test_a_convolution_writes_straight_into_the_next_ones_padded_image(kind, space, freeze, tiled):
    model = nn.Sequential(kind(16, 256, 1), nn.ReLU(), kind(256, 32, 3, padding=2))
    compiled = compile_strict(model.requires_grad_(False), dynamic=True, freeze=freeze)
    for more in (0, 5):
        x = randn(2 + more, 16, *(size + more for size in space))
        torch.testing.assert_close(compiled(x), model(x))
    first, _ = (each for each in compiled.compilations[0].plan.launches if not each.is_frozen)
    (padded,) = first.written
    assert padded.strides[1] == 1 and not compiled.library_calls


@pytest.mark.parametrize("seed", range(12))
def test_random_settings_and_their_gradients(seed, tiled):
    draw = random.Random(seed)
    rank, groups, transposed = draw.choice([1, 2, 2]), draw.choice([1, 1, 2, 16]), seed % 3 == 0
    inputs, outputs = (draw.choice([1, 3, 20] if groups < 16 else [1, 1, 2]) for _ in range(2))
    window, stride, gap, pad = (
        [draw.choice(values) for _ in range(rank)]
        for values in ([1, 2, 3, 5], [1, 2, 3], [1, 1, 2], [0, 1, 2])
    )
    more = [draw.randrange(max(pair)) * transposed for pair in zip(stride, gap, strict=True)]
    filters = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
    shapes = (2, inputs * groups, *[12, 17][:rank]), (*filters, *window), (outputs * groups,)
    args = [randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def fn(x, weight, bias):
        settings = stride, pad, gap, transposed, more, groups
        return torch.convolution(x.sin(), weight, bias, *settings).tanh()

    target = "reference" if seed % 2 else "cpu"
    assert not check(fn, *args, target=target, dynamic=seed % 4 == 1).library_calls


class InvertedResidual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(8, 24, 1, bias=False),
            nn.BatchNorm2d(24),
            nn.SiLU(),
            nn.Conv2d(24, 24, 3, stride=2, padding=1, groups=24),
            nn.Hardswish(),
        )
        self.gate, self.project = nn.Conv2d(24, 24, 1), nn.Conv2d(24, 8, 1)

    def forward(self, x):
        y = self.body(x)
        return (
            self.project(y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid()) + x[..., ::2, ::2]
        )


def test_training_saves_images_in_the_layout_of_its_kernels(tiled):
    x = randn(3, 8, 14, 10, dtype=torch.float64, requires_grad=True)
    compiled = check(InvertedResidual().double(), x)
    saved = tensors_in(compiled.compilations[1].plan.graph.inputs)
    wide = [each for each in saved if each.shape[:2] == (3, 24) and each.shape[2:] != (1, 1)]
    assert wide and all(each.strides[1] == 1 for each in wide) and not compiled.library_calls


def test_an_image_that_aten_reads_keeps_eagers_layout(tiled):
    def fn(x, w):
        y = F.conv2d(x, w, padding=1).relu()
        return F.conv2d(y, w), y.flatten(1).cummax(-1).values, y.view(2, -1)[:, 3]

    check(fn, randn(2, 16, 6, 7), randn(16, 16, 3, 3) / 12, fallbacks=1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_round_once(dtype, tiled):
    args = [each.to(dtype) for each in (randn(2, 16, 9, 9), randn(24, 16, 3, 3), randn(24))]
    compiled = compile_strict(F.conv2d)
    exact = F.conv2d(*(each.double() for each in args))
    torch.testing.assert_close(
        compiled(*args), exact.to(dtype), rtol=torch.finfo(dtype).eps, atol=1e-5
    )
    assert compiled.launches and not compiled.library_calls
