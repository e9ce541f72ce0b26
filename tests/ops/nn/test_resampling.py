import math

import pytest
import torch
import torch.nn.functional as F

from dynabackend.ops.registry import TRACING_KERNELS, aten
from tests.ops.stepwise import assert_like_eager
from tests.support import check, compare

LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


def image(rank, channels_last=False, dtype=torch.float32):
    x = torch.randn(2, 9, *(5, 3, 11)[-rank:], dtype=dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("rank", LINEAR)
@pytest.mark.parametrize("factor", [2.0, 3.0, 0.7, 1.7])
def test_each_lowering_picks_eagers_elements(rank, channels_last, factor):
    x = image(rank, channels_last)
    sizes = [int(n * factor) for n in x.shape[2:]]
    lowered = 2 if factor == 2 else 1
    for scales in ([], [factor] * rank):
        for name in (f"upsample_nearest{rank}d", f"_upsample_nearest_exact{rank}d")[:lowered]:
            assert_like_eager(getattr(aten, name).default, x, sizes, *scales)
        for corners in (False, True):
            op = getattr(aten, f"upsample_{LINEAR[rank]}{rank}d").default
            assert_like_eager(op, x, sizes, corners, *scales)


def test_a_centre_on_the_border_of_two_elements_picks_eagers():
    fn = lambda x: F.interpolate(x, 94, mode="nearest-exact") + 1
    check(fn, torch.randn(1, 1, 4), fallbacks=1, exact=True)


def test_infinities_spread_as_in_eager():
    x = image(2)
    x[0, 0, 0, 0], x[1, 1, -1, -1], x[1, 2, 1, 4] = math.inf, -math.inf, math.inf
    for sizes in ([6, 22], [3, 17]):
        assert_like_eager(aten.upsample_bilinear2d.default, x, sizes, False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8], ids=str)
def test_doubling_fuses_and_keeps_bits(dtype):
    x = (torch.rand(2, 3, 9, 27) * 99).to(dtype)
    check(lambda x: F.interpolate(x + 1, scale_factor=2) * 2, x, kernels=1, exact=True)


def test_one_graph_resizes_every_size_in_both_passes():
    def fn(x):
        doubled = F.interpolate(x.sin(), scale_factor=2)
        return doubled + F.interpolate(x, scale_factor=2, mode="bilinear")

    compiled = check(fn, image(2).requires_grad_(), dynamic=True, fallbacks=1)
    assert "upsample_bilinear2d_backward" in compiled.fallbacks[0]
    compare(compiled, fn, torch.randn(3, 4, 13, 20, requires_grad=True))
    assert compiled.dynamo_graphs == 1


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_bytes_are_resized_by_aten_and_so_match_it(mode):
    x = torch.randint(256, (2, 3, 20, 30), dtype=torch.uint8)
    x = x.contiguous(memory_format=torch.channels_last)
    check(lambda x: F.interpolate(x, (9, 14), mode=mode) / 255, x, fallbacks=1, exact=True)


def test_tracing_leaves_torchs_kernels_as_they_were():
    tables = lambda: [dict(op.py_kernels) for op, _ in TRACING_KERNELS]
    before = tables()
    check(lambda x: F.interpolate(x, scale_factor=2), image(1))
    assert tables() == before


def test_only_the_smaller_pass_of_an_enlargement_gathers():
    fn = lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")
    (compilation,) = check(fn, torch.randn(2, 32, 28, 28)).compilations
    last = compilation.plan.launches[-1].kernel.nests[0]
    assert all(index.stride(last.stores[0].over[-1]) in (0, 1) for _, index in last.accesses)
