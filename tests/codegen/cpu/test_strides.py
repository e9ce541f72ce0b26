"""Lanes and loop orders for operands that lie across them."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from tests.codegen.cpu.test_schedule import extents, stages_of
from tests.fuzz.harness import guarded_empty
from tests.support import check, own_kernels


@pytest.mark.parametrize(
    ("dtype", "dynamic"), [(torch.float32, True), (torch.float64, False), (torch.int16, False)]
)
def test_a_masked_load_is_transposed_and_stays_in_bounds(dtype, dynamic):
    x = guarded_empty((3, 37, 45), (37 * 45, 1, 37), dtype).copy_(randn(3, 37, 45) * 99)
    compiled = check(lambda x: F.pad(x, (2, 3, 1, 5)) + 1, x, exact=True, dynamic=dynamic)
    assert torch.equal(compiled(x), F.pad(x, (2, 3, 1, 5)) + 1)  # `check` passes a copy
    (kernel,) = compiled.compilations[0].kernels.values()
    assert "gather" not in kernel.source


def test_narrow_groups_take_narrow_vectors_and_share_their_pixels(monkeypatch):
    own_kernels(monkeypatch)
    x = randn(2, 40, 17, 19).contiguous(memory_format=torch.channels_last)
    ((_, mapping, _),) = stages_of(lambda x, w: F.conv2d(x, w, groups=5), x, randn(40, 8, 3, 3))
    assert (mapping.width, extents(mapping.lanes)) == (8, [8])
    assert [var.extent for var in mapping.parallel] == [2, 15, 17, 5, 8]


def test_a_stack_of_transposed_tensors_is_tiled():
    x = randn(4, 64, 80).mT
    for dim in (1, 3):
        ((_, mapping, _),) = stages_of(lambda x, y: torch.stack([x, y + 1], dim), x, x.clone())
        assert (extents(mapping.lanes), [*mapping.tiles.values()]) in (([64], [16]), ([80], [16]))


def test_a_scatter_finishes_each_slice_before_the_next():
    x, rows = randn(400, 300).T, torch.randperm(300)[:200]
    *_, (stage, mapping, _) = stages_of(lambda x, rows: x.index_fill(0, rows, 2.0), x, rows)
    assert [var.extent for var in stage.nest.stores[0].over] == [400, 200]
    assert extents(mapping.parallel) == [400]
