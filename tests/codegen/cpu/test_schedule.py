"""The schedules and loop trees that typical regions get, and faults that the fuzzer found."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from dynabackend.options import Options
from dynabackend.pipeline import Pipeline
from dynabackend.targets.cpu import CpuTarget
from dynabackend_codegen.choices import IllegalChoice, Supplied
from dynabackend_codegen.cpu.host import named_host, native_host
from dynabackend_codegen.cpu.machine import machine_of
from dynabackend_codegen.cpu.native import CpuKernel
from dynabackend_codegen.cpu.schedule.loops import Tail
from dynabackend_codegen.cpu.schedule.schedule import choose, space
from tests.fuzz.harness import guarded_empty
from tests.support import check, compare

HOST = named_host("avx512")
MACHINE = machine_of(HOST)


def kernel_of(fn, *args, **options):
    (launch,) = check(fn, *args, rtol=1e-3, atol=1e-3, **options).launches
    return launch.kernel


def stages_of(fn, *args, **options):
    for each in choose(kernel_of(fn, *args, **options), HOST, MACHINE).stages:
        yield each.stage, each.mapping, each.tree


def extents(variables):
    return sorted(var.extent for var in variables)


def test_pairwise_sums_have_lanes_on_points_and_coordinates_in_registers():
    def fn(x, y, b):
        return (-(x[:, None] - y).square().sum(-1)).exp() @ b

    ((_, schedule, tree),) = stages_of(fn, randn(512, 3), randn(400, 3), randn(400, 4))
    assert extents(schedule.lanes) == extents(schedule.parallel) == [512]
    assert extents(schedule.unrolled) == [3, 4]
    assert not tree.arrays


def test_softmax_keeps_its_exponentials_for_the_last_pass():
    ((_, schedule, tree),) = stages_of(lambda x: x.softmax(-1), randn(100, 1000))
    assert (extents(schedule.parallel), extents(schedule.lanes)) == ([100], [1000])
    assert [extents(array.dims) for array in tree.arrays.values()] == [[1000]]


def test_one_long_sum_is_shared_among_threads_in_parts():
    first, last = stages_of(lambda x: x.sin().sum(), randn(100_000))
    assert first[1].parallel == (first[0].part,) and first[0].part.extent >= 8
    assert not last[1].parallel


def test_a_transposed_operand_is_read_in_square_tiles():
    ((_, schedule, _),) = stages_of(lambda a, b: a + b.t(), randn(200, 300), randn(300, 200))
    assert list(schedule.tiles.values()) == [schedule.width]


def test_two_passes_over_a_pairwise_matrix_do_not_keep_it():
    def fn(x, y):
        distances = (x[:, :, None] - y[:, None]).square().sum(-1)
        return (distances - distances.amax((1, 2), keepdim=True)).abs().sum((1, 2))

    for _, _, tree in stages_of(fn, randn(8, 400, 20) / 8, randn(8, 410, 20) / 8):
        assert [400, 410] not in [extents(array.dims) for array in tree.arrays.values()]


@pytest.mark.parametrize(("name", "vector"), [("avx512", 16), ("avx2", 8), ("neon", 4)])
def test_vectors_have_the_width_of_the_host(name, vector):
    (launch,) = check(lambda x: F.silu(x), randn(1001)).launches
    source = CpuKernel(launch.kernel, named_host(name), MACHINE, threaded=True).source
    assert f"fdiv <{vector} x float>" in source and "llvm.masked.store" in source


def test_a_tail_of_one_half_precision_element_writes_nothing_after_it():
    out = guarded_empty((17,), (1,), torch.bfloat16).fill_(1)
    compiled = check(lambda x, y: x.mul_(y), out, randn(17).bfloat16(), exact=True)
    y = randn(17).bfloat16()
    assert torch.equal(compiled(out, y), y)


def test_a_value_used_in_an_inner_and_an_outer_pass():
    def fn(q, k, v, w):
        scores = q @ k.mT
        peak = scores.amax(-1, keepdim=True)
        heads = ((scores - peak).exp() @ v).transpose(0, 1)
        return peak, (heads[:, None] * w).sum((2, 3)).softmax(-1)

    args = randn(4, 48, 16), randn(4, 48, 16), randn(4, 48, 16), randn(48, 4, 16)
    check(fn, *(x / 2 for x in args), rtol=1e-3, atol=1e-4)


def test_a_last_tile_overlaps_only_where_nothing_is_updated():
    def fresh(state, x, y):
        return (x[:, None] - y).square().sum(-1).sqrt().sum(1) + state

    def updated(state, x, y):
        state += (x[:, None] - y).square().sum(-1).sqrt().sum(1)

    for fn in (fresh, updated):
        ((_, _, tree),) = stages_of(fn, randn(333), randn(333, 3), randn(400, 3))
        assert [loop.tail is Tail.OVERLAPPED for loop in tree.parallel] == [fn is fresh]


def test_a_small_store_does_not_unroll_the_heads_of_attention():
    def fn(q, k, v):
        scores = torch.einsum("ihd,jhd->hij", q, k)
        total = scores.exp().sum(-1)
        return torch.einsum("hij,jhd->ihd", scores.exp(), v), total.t().contiguous()

    for _, schedule, _ in stages_of(fn, *(randn(256, 4, 32) / 4 for _ in "qkv")):
        assert not schedule.unrolled


@pytest.mark.parametrize("step", [1, 2**22, 2**40 + 1])
def test_integers_convert_exactly_whether_or_not_they_fit_in_32_bits(step):
    def fn(x, n):
        places = torch.arange(len(x)) * step
        return x * (places[:, None] - places), n.float(), n.double()

    check(fn, randn(1000), torch.arange(-500, 500) * step, exact=True)


@pytest.mark.parametrize("order", ["rising", "falling", "shuffled"])
def test_a_long_online_sum_follows_its_peak(order):
    x = torch.linspace(-300, 300, 40_000)
    x = {"rising": x, "falling": -x, "shuffled": x[torch.randperm(len(x))]}[order]
    check(lambda x, y: (x * y[:, None]).logsumexp(1), x, torch.rand(40))


def weighted_mean(q, k, v):
    return (q @ k.T).softmax(-1) @ v


def test_a_schedule_prints_and_is_made_again_from_its_choices():
    kernel = kernel_of(weighted_mean, randn(200, 5), randn(300, 5), randn(300, 3))
    usual = choose(kernel, HOST, MACHINE)
    other = space(kernel, HOST, MACHINE).build({"out0.tile.i": "3", "out0.split.l": "64"})
    assert "3 at a time" in str(other) and "for lo < 5" in str(other) and "lo <" not in str(usual)
    for schedule in (usual, other):
        assert str(space(kernel, HOST, MACHINE).build(schedule.choices.printed)) == str(schedule)


@pytest.mark.parametrize(
    ("values", "message"),
    [({"out0.tile.i": "99"}, "cannot be 99; it can be"), ({"tile": "2"}, "has no choice tile")],
)
def test_an_illegal_schedule_is_refused(values, message):
    with pytest.raises(IllegalChoice, match=message):
        space(kernel_of(torch.sin, randn(1000)), HOST, MACHINE).build(values)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("splits", [{"i": 48}, {"l": 64}, {"i": 48, "l": 96, "li": 32, "ii": 16}])
def test_loops_split_at_any_depth(splits, dynamic):
    values = {f"out0.split.{var}": str(block) for var, block in splits.items()}
    host, seen = native_host(), []
    target = CpuTarget(machine_of(host), host, Supplied(values))
    pipeline = Pipeline(Options(strict=True), seen.append, lambda _: target)
    torch._dynamo.reset()
    compiled = torch.compile(weighted_mean, backend=pipeline.compile_captured, dynamic=dynamic)
    compare(compiled, weighted_mean, randn(205, 5), randn(300, 5), randn(300, 3))
    (kernel,) = seen[0].kernels.values()
    assert values.items() <= kernel.schedule.choices.printed.items()


def test_a_product_that_feeds_another_is_blocked_along_the_axis_between_them():
    def fn(x, keys, values):
        return (x @ keys.T).tanh() @ values

    args = randn(600, 96) / 10, randn(9001, 96), randn(9001, 128)
    ((stage, _, tree),) = stages_of(fn, *args, memory_budget=0)
    assert stage.outer_axis in stage.blocks
    assert all(max(extents(array.dims)) < 9001 for array in tree.arrays.values())


def test_an_empty_loop_has_nothing_to_prefetch():
    def fn(x, y):
        return (x * y).sum(0) + y

    check(fn, randn(0, 300, 400), randn(300, 400), dynamic=True)


def test_a_sum_that_one_stage_computes_twice_has_a_fixed_order():
    def fn(x, y):
        distances = (x[:, :, None] - y[:, None]).square().sum(-1)
        return (distances == distances.amin((1, 2), keepdim=True)).sum((1, 2))

    stages = stages_of(fn, randn(8, 500, 40), randn(8, 600, 40), memory_budget=0)
    sums = [task.subject for *_, tree in stages for task in tree.sums]
    distances = [node for node in sums if node.over[0].extent == 40]
    assert len(distances) == 2 and all(node.fixed_order for node in distances)
