"""Programs whose matrices are streamed by tiles, for a GPU or for Triton's interpreter.

They are planned for a GPU with tiny caches, so that small sizes take the routes of large ones.
"""

import dataclasses
import math
from contextlib import contextmanager
from unittest import SkipTest, mock

import torch
import torch.nn.functional as F
from torch import randn
from torch.utils.checkpoint import checkpoint

from benchmarks.gpu.workloads import WORKLOADS
from dynabackend.targets import gpu
from dynabackend_codegen.gpu.arch import GpuArch
from dynabackend_codegen.gpu.machine import machine_of
from dynabackend_codegen.ir.expr import Reduce
from tests.planning.plans import largest_temporary
from tests.support import assert_same, compile_strict, run_with_gradients, twin

PROGRAMS = {}


def small_machine(*args):
    return dataclasses.replace(
        machine_of(*args), cache_bytes=8 << 10, serial_points=64, launch=1e-9
    )


def program(test):
    # With few processors there are few programs, each of which is slow to interpret.
    with_few_processors = mock.patch.object(GpuArch, "processors", 4)(test)
    PROGRAMS[test.__name__] = mock.patch.object(gpu, "machine_of", small_machine)(
        with_few_processors
    )
    return test


def streamed(fn, *args, matrix, **options):
    """Compiles `fn`, which must be as accurate as eager and store nothing the size of `matrix`."""
    compiled = compile_strict(fn, memory_budget=0, **options)
    agrees(compiled, fn, *args)
    assert compiled.launches and compiled.library_calls + compiled.fallbacks == []
    assert largest_temporary(compiled) < matrix
    return compiled


def agrees(compiled, fn, *args):
    exact = [
        x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
        for x in args
    ]
    runs = ((compiled, map(twin, args)), (fn, map(twin, args)), (fn, exact))
    results = (torch.utils._pytree.tree_leaves(run_with_gradients(f, list(a))) for f, a in runs)
    for ours, eagers, truth in zip(*results, strict=True):
        if not ours.is_floating_point():
            assert_same(ours, eagers)
            continue
        assert torch.equal(ours.isnan(), eagers.isnan()) and ours.dtype == eagers.dtype
        error, allowed = ((x - truth).nan_to_num(0, 0, 0).abs().max() for x in (ours, eagers))
        floor = 4 * torch.finfo(ours.dtype).eps * truth.nan_to_num(0, 0, 0).abs().max()
        assert error <= max(2 * allowed, floor), (error, allowed)


def kernels(compiled):
    return [each.kernel for c in compiled.compilations for each in c.kernels.values()]


def stages(compiled):
    return [stage for kernel in kernels(compiled) for stage in kernel.schedule.stages]


def products(stage):
    return [x for x in stage.nest.nodes if isinstance(x, Reduce) and stage.is_matrix_product(x)]


@contextmanager
def tf32(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        raise SkipTest("the card has no tf32")
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def heads(device, length, size=12, count=1, dtype=torch.float32, trains=False):
    return [
        randn(count, length, size, device=device).to(dtype).requires_grad_(trains) for _ in "qkv"
    ]


def causal_attention(q, k, v):
    places = torch.arange(q.size(-2), device=q.device)
    ahead = places[None] - places[:, None]
    return (q @ k.mT / 4 + ahead.to(q.dtype) / 16).masked_fill(ahead > 0, -math.inf).softmax(-1) @ v


@program
def attention_takes_one_pass_and_skips_masked_blocks(device, **options):
    def fn(q, k, v):
        places = torch.arange(q.size(-2), device=q.device)
        behind = places[:, None] - places[None]
        return torch.where((behind >= 0) & (behind < 40), q @ k.mT / 4, -math.inf).softmax(-1) @ v

    q, k, v = heads(device, 200, dtype=torch.bfloat16)
    compiled = streamed(fn, q, k, v, matrix=200 * 200, **options)
    (main,) = [stage for stage in stages(compiled) if products(stage)]
    assert main.skipping and main.interior and len(products(main)) == 2
    assert len(kernels(compiled)) == 1  # none stores the mask
    v[0, 190, 3], k[0, 5, 0] = math.inf, math.nan  # in eager, the first reaches every row
    agrees(compiled, fn, q, k, v)


@program
def a_dynamic_length_may_leave_no_masked_block(device, **options):
    fn = lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v
    args = heads(device, 256, dtype=torch.bfloat16)
    for each in args:
        torch._dynamo.mark_dynamic(each, 1)
    compiled = compile_strict(fn, memory_budget=0, **options, dynamic=None)
    compiled(*args)
    agrees(compiled, fn, *args)
    assert any(stage.interior and products(stage) for stage in stages(compiled))


@program
def attention_gradients_recompute_tiles(device, **options):
    compiled = streamed(
        causal_attention, *heads(device, 150, trains=True), matrix=150**2, **options
    )
    tiled = [stage for stage in stages(compiled) if products(stage)]
    assert len(tiled) >= 3 and all(stage.skipping for stage in tiled)


@program
def half_attention_gradients_take_seven_products(device, **options):
    for dtype in (torch.bfloat16, torch.float16):
        args = heads(device, 150, dtype=dtype, trains=True)
        compiled = streamed(causal_attention, *args, matrix=150 * 150, **options)
        tiled = [stage for stage in stages(compiled) if products(stage)]
        assert sorted(len(products(x)) for x in tiled) == [2, 3, 4]
        assert all(stage.skipping for stage in tiled)
        q, k, v = (x.detach() for x in args)
        # The gradient of this value's weights overflows in float16, also where they are masked.
        large = math.inf if dtype is torch.bfloat16 else 2e4
        overflowing = v.clone().index_fill_(1, torch.tensor([140], device=device), large)
        # Rows with one winner, and large means, both make the gradient a small difference.
        for changed in ((q * 300, k, v), (q / 8, k + 20, v + 20), (q, k, overflowing)):
            agrees(compiled, causal_attention, *(x.requires_grad_() for x in changed))


@program
def soft_capped_attention_by_einsum_shares_keys(device, **options):
    def fn(q, k, v):
        k, v = (x.repeat_interleave(2, 0) for x in (k, v))
        scores = (torch.einsum("hid,hjd->hij", q, k) / 8).tanh() * 8
        return torch.einsum("hij,hjd->hid", scores.softmax(-1), v)

    (q, *_), (_, k, v) = (
        heads(device, 70, count=n, dtype=torch.bfloat16, trains=True) for n in (2, 1)
    )
    compiled = streamed(fn, q, k, v, matrix=70 * 70, **options)
    assert sorted(filter(None, (len(products(x)) for x in stages(compiled)))) == [2, 3, 4]
    assert sum("rough_tanh(" in kernel.source for kernel in kernels(compiled)) == 3


@program
def only_a_bfloat16_tanh_is_rough(device, **options):
    x = torch.linspace(-6, 6, 1001, device=device).bfloat16()
    rough, exact = compile_strict(lambda x: (x.tanh(), x.float().tanh().bfloat16()), **options)(x)
    assert torch.equal(exact, x.double().tanh().bfloat16())
    assert (rough.view(torch.int16) - exact.view(torch.int16)).abs().max() <= 1


@program
def decoding_reads_keys_and_values_in_one_stage(device, **options):
    fn = lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v
    for queries, dtype in ((3, torch.bfloat16), (1, torch.bfloat16), (3, torch.float32)):
        q, k, v = heads(device, 700, size=24, count=2, dtype=dtype)
        compiled = streamed(fn, q[:, :queries].clone(), k, v, matrix=700, **options)
        parts, merger = stages(compiled)
        assert any(mapping.part for mapping in parts.mappings.values())
        assert all(buffer.name.startswith(("partial", "out")) for buffer, _ in merger.accesses)
        assert len(products(parts)) == 2 * (queries > 1 and dtype.itemsize == 2)


@program
def cross_entropy_saves_the_logits_as_they_are(device, **options):
    fn = lambda x, target: F.cross_entropy(x.float(), target, ignore_index=5)
    x = randn(3, 9001, device=device).bfloat16().requires_grad_()
    compiled = compile_strict(fn, **options)
    agrees(compiled, fn, x, torch.tensor([9000, 5, 0], device=device))
    buffers = {
        tensor.type for c in compiled.compilations for k in c.kernels for tensor in k.tensors
    }
    assert {each.dtype for each in buffers if each.numel == x.numel()} == {torch.bfloat16}
    assert not any(isinstance(node, Reduce) for node in stages(compiled)[-1].nodes)


@program
def a_softmax_reads_a_few_long_rows_twice(device, **options):
    x = randn(3, 9001, device=device)
    x[1, :5000], x[2, 77] = -math.inf, math.inf
    compiled = streamed(lambda x: (x * 3).softmax(-1), x, matrix=9001, **options)
    reading = [s for s in stages(compiled) if any(b.name == "in0" for b, _ in s.accesses)]
    assert len(reading) == 2 and all(stage.programs({}) > 3 for stage in reading)


def baselines_agree_with_eager(device, **options):
    from benchmarks.gpu import by_hand  # which needs Triton

    for name, workload in WORKLOADS.items():
        if not (baseline := getattr(by_hand, name, None)):
            continue
        fn, args = workload.build(device, is_small=True)
        if "attention" in name:  # they take whole blocks
            lengths = (4, 1024, 1024) if "decode" in name else (256,) * 3
            args = [randn(1, 2, n, 128, device=device).bfloat16() for n in lengths]
        if name == "causal_attention_step":
            exact = [x.double().requires_grad_() for x in args]
            results = baseline(*args), torch.autograd.grad(fn(*exact).sum(), exact)
        else:
            results = (run_with_gradients(f, list(map(twin, args))) for f in (baseline, fn))
        for ours, expected in zip(*map(torch.utils._pytree.tree_leaves, results), strict=True):
            share = 2**-6 if args[0].dtype is torch.bfloat16 else 2**-18
            assert (ours - expected).abs().max() <= share * expected.abs().max(), name


PROGRAMS["baselines_agree_with_eager"] = baselines_agree_with_eager


@program
def rows_that_are_masked_throughout_run_again(device, **options):
    def fn(q, k, v, lengths):
        is_padding = torch.arange(k.size(-2), device=k.device) >= lengths[:, None, None]
        return (q @ k.mT).masked_fill(is_padding, torch.finfo(q.dtype).min).softmax(-1) @ v

    lengths = torch.tensor([50, 0], device=device)
    compiled = streamed(fn, *heads(device, 140, count=2), lengths, matrix=140 * 140, **options)
    assert any("while " in kernel.source for kernel in kernels(compiled))


@program
def losses_over_rows_and_columns_store_no_logits(device, **options):
    def fn(x, y, target):
        logits = F.normalize(x) @ y.T * 3
        return F.cross_entropy(logits, target) + F.cross_entropy(logits.T, target)

    x, y = (randn(100, 10, device=device, requires_grad=True) for _ in range(2))
    streamed(fn, x, y, torch.randint(100, (100,), device=device), matrix=100 * 100, **options)


@program
def a_few_rows_meet_a_half_weight_on_tensor_cores(device, **options):
    def fn(x, w):
        return (F.rms_norm(x, (270,)) @ w.T).float().softmax(-1)

    x, w = (randn(n, 270, device=device).bfloat16() / 4 for n in (5, 300))
    compiled = compile_strict(fn, **options)
    agrees(compiled, fn, x, w)
    assert any(map(products, stages(compiled)))


@program
def recomputed_elements_have_the_bits_of_their_tiles(device, **options):
    def fn(x, y, target):
        scores = x @ y.T
        return (scores == scores.gather(1, target[:, None])).sum(1), (scores == scores[3, 5]).sum()

    x, y = (randn(n, 20, device=device) for n in (170, 190))
    target = torch.randint(190, (170,), device=device)
    with tf32(device):
        compiled = compile_strict(fn, memory_budget=0, **options)
        per_row, overall = compiled(x, y, target)
    assert (per_row >= 1).all() and overall >= 1 and not compiled.library_calls
    assert all("tf32" in kernel.source for kernel in kernels(compiled) if "tl.dot" in kernel.source)


@program
def tf32_factors_are_rounded_to_nearest(device, **options):
    def rounded(x):
        mantissa, exponent = x.double().frexp()
        return ((mantissa * 2**11 + 0.5).floor() / 2**11).ldexp(exponent)

    x, y = (torch.rand(n, 20, device=device) / 32 for n in (70, 190))
    expected = (rounded(x) @ rounded(y).T).amax(1)
    # Rounding must make no zero of this NaN, and no infinity of the largest number.
    x.view(torch.int32)[:2, 0] = torch.tensor([0x7FFFFFFF, 0x7F7FFFFF])
    with tf32(device):
        compiled = compile_strict(lambda x, y: (x @ y.T).amax(1), memory_budget=0, **options)
        found = compiled(x, y)
    assert any(map(products, stages(compiled))) and not compiled.library_calls
    assert found[0].isnan() and found[1].isfinite()
    torch.testing.assert_close(found[2:].double(), expected[2:], rtol=2e-6, atol=0)


@program
def checkpointed_attention_keeps_tensor_cores(device, **options):
    fn = lambda *args: checkpoint(causal_attention, *args, use_reentrant=False)
    args = heads(device, 130, dtype=torch.bfloat16, trains=True)
    streamed(fn, *args, matrix=130 * 130, **options)


@program
def nearest_neighbours_store_no_distances(device, **options):
    fn = lambda x, y: (x[:, None] - y[None]).square().sum(-1).topk(16, largest=False)
    for rows in (20, 70):  # with enough of them, each thread has its own
        x, y = (randn(n, 3, device=device) for n in (rows, 203))
        compiled = streamed(fn, x, y, matrix=rows * 203, **options)
    assert any(stage.warps == 1 and stage.loops(stage.mappings) for stage in stages(compiled))
    y[9:], x[5] = math.nan, math.inf  # these fill the slots only when nothing else is left
    assert_same(compiled(x, y)[0], fn(x, y)[0])
    assert (compiled(x, y)[1].sort().values.diff() > 0).all()


@program
def retrieval_stores_no_scores(device, **options):
    x, y = (randn(n, 12, device=device) for n in (60, 600))
    compiled = streamed(lambda x, y: (x @ y.T).topk(10), x, y, matrix=60 * 600, **options)
    assert any(map(products, stages(compiled)))
