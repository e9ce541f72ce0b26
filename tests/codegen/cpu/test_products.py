"""Matrix products that are blocked for the caches."""

import os
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from dynabackend.targets import cpu
from dynabackend_codegen.choices import Supplied
from dynabackend_codegen.cpu.host import native_host
from dynabackend_codegen.ir.expr import Reduce
from tests.fuzz import harness
from tests.fuzz.inputs import tensor
from tests.planning.plans import assert_accurate
from tests.support import compile_strict, own_kernels


@pytest.fixture(autouse=True)
def small_caches(monkeypatch):
    """With a small cache, small products need all the blocks that large ones do."""
    monkeypatch.setattr(cpu, "native_host", lambda: replace(native_host(), l2_bytes=64 << 10))
    own_kernels(monkeypatch)


def stages_of(compiled):
    kernels = (kernel for each in compiled.compilations for kernel in each.kernels.values())
    return [each.stage for kernel in kernels for each in kernel.schedule.stages]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
def test_any_layout_at_awkward_sizes(transposed, dynamic):
    def operand(name, rows, columns):
        return randn(columns, rows).t() if name in transposed else randn(rows, columns)

    compiled = compile_strict(torch.mm, dynamic=dynamic)
    assert_accurate(compiled, torch.mm, operand("a", 331, 1103), operand("b", 1103, 293))
    (stage,) = stages_of(compiled)
    assert stage.product_lane and stage.outer_axis in stage.blocks


def test_threads_share_the_terms_of_a_small_result():
    fn = lambda a, b: a.t() @ b
    compiled = compile_strict(fn)
    assert_accurate(compiled, fn, randn(9001, 40), randn(9001, 48))
    assert stages_of(compiled)[0].part


def test_a_long_epilogue_has_a_loop_of_its_own():
    fn = lambda x, w, b: F.gelu(F.linear(x, w, b))
    compiled = compile_strict(fn)
    assert_accurate(compiled, fn, randn(4001, 24), randn(50, 24), randn(50))
    (stage,) = stages_of(compiled)
    assert stage.defers_epilogue


@pytest.mark.parametrize("block", [0, 12, 48])
def test_tiles_convert_their_rows_in_runs_that_end_with_each_block(block, monkeypatch):
    choices = Supplied({"out0.block.k": str(block), "rows.widens": "False"})
    monkeypatch.setattr(
        cpu.CpuTarget, "of", lambda of=cpu.CpuTarget.of: replace(of(), policy=choices)
    )
    compiled = compile_strict(lambda x, w: F.linear(x, w))
    assert_accurate(compiled, F.linear, randn(70, 331).half(), randn(93, 331).half(), ulps=0.5)
    (stage,) = stages_of(compiled)
    assert stage.run and bool(stage.outer_axis) == bool(block)


def test_sums_along_the_lanes_leave_a_long_epilogue_to_a_later_stage():
    fn = lambda x, w: F.gelu(F.linear(x, w))
    compiled = compile_strict(fn)
    assert_accurate(compiled, fn, randn(3, 256), randn(4001, 256))
    sums, _ = stages_of(compiled)
    assert isinstance(sums.nest.stores[0].value, Reduce)


def test_a_window_reads_a_widened_copy_of_a_half_image():
    fn = lambda x, w: F.conv2d(x[:, 1:], w).relu()
    compiled = compile_strict(fn)
    assert_accurate(compiled, fn, randn(2, 4, 19, 21).half(), randn(64, 3, 5, 5).half(), ulps=0.5)
    assert stages_of(compiled)[0].name.startswith("wide")


def int8(packed, scale):
    return packed.to(scale.dtype) * scale[:, :1]


def int4_side_by_side(packed, scale):
    nibbles = torch.stack((packed & 15, packed >> 4 & 15), -1).view(len(packed), -1, 32)
    return ((nibbles.to(scale.dtype) - 8) * scale[..., None]).flatten(1)


def int4_in_halves(packed, scale):
    nibbles = torch.cat((packed & 15, packed >> 4 & 15), -1).view(len(packed), -1, 32)
    return ((nibbles - 8).to(scale.dtype) * scale[..., None]).flatten(1)


@pytest.mark.parametrize("rows", [1, 19])
@pytest.mark.parametrize("unpack", [int8, int4_side_by_side, int4_in_halves])
def test_quantised_weights_are_never_stored(unpack, rows):
    fn = lambda x, packed, scale: F.linear(x, unpack(packed, scale))
    packed = torch.randint(-128, 128, (8003, 1024 if unpack is int8 else 512), dtype=torch.int8)
    compiled = compile_strict(fn)
    assert_accurate(compiled, fn, randn(rows, 1024), packed, randn(8003, 32))
    written = [tensor for launch in compiled.launches for tensor in launch.written]
    assert [tensor.shape for tensor in written] == [(rows, 8003)]


def random_product(draw):
    """Return a product or a convolution with an epilogue, and its operands."""
    dtype = draw.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16])
    epilogue = draw.choice([torch.clone, F.silu, lambda y: y * y.shape[-1] + 1])

    def operand(*shape):
        order = draw.sample(range(len(shape)), len(shape))
        return tensor(shape, dtype, "normal", draw.randrange(999), order=order, grad=True)

    if draw.random() < 0.5:
        count, (rows, terms, columns) = draw.choice([1, 3]), draw.choices([9, 24, 50, 131], k=3)
        operands = operand(count, rows, terms), operand(count, terms, columns)
        return lambda a, b: (epilogue(a @ b),), operands
    groups, stride, window = draw.choice([1, 1, 2, 20]), draw.choice([1, 2]), draw.choice([1, 3])
    first, second = operand(20, 10, 1, 1), operand(20, 20 // groups, window, window)

    def program(x, first, second):
        return (epilogue(F.conv2d(F.conv2d(x, first), second, None, stride, 1, 1, groups)),)

    return program, (operand(2, 10, 7, 9), first, second)


@pytest.mark.parametrize("seed", range(int(os.environ.get("DYNABACKEND_PRODUCT_SEEDS", 6))))
def test_random_blocks_tiles_and_layouts(seed):
    draw = random.Random(seed)
    program, operands = random_product(draw)
    assert harness.check(program, [operands], decisions=seed, dynamic=seed % 4 == 3).kernels


def test_blocks_of_a_symbolic_extent_are_even_at_any_size():
    fn = lambda x, w: x.T @ w
    compiled = compile_strict(fn, dynamic=True)
    for rows, columns in (400, 270), (259, 301), (513, 257):
        assert_accurate(compiled, fn, randn(300, rows), randn(300, columns))
    blocked = [var for var in stages_of(compiled)[0].nest.stores[0].over if var.limit]
    assert blocked and not any(isinstance(var.extent, int) for var in blocked)


def test_rows_that_are_packed_by_vectors_may_have_a_mask_along_their_terms():
    fn = lambda x, w: F.pad(x.float(), (3, 5), value=2.0) @ w
    compiled = compile_strict(fn)
    x, w = randn(2001, 32).half(), randn(40, 64)
    torch.testing.assert_close(compiled(x, w), fn(x, w), rtol=1e-4, atol=1e-4)
    assert [bool(stage.product_lane) for stage in stages_of(compiled)] == [True]
