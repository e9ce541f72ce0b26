"""A call that raises has made eager's updates, and has run each op with side effects once."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch._higher_order_ops import effects
from torch.fx.experimental.proxy_tensor import make_fx

import dynabackend
from tests.support import assert_same, check, compile_strict

calls = []


@torch.library.custom_op("failing::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    calls.append(total.data_ptr())
    total.add_(x.sum())
    if x.max() > 99:
        raise IndexError("it is too large")


@torch.library.custom_op("failing::ticket", mutates_args=())
def ticket(x: torch.Tensor) -> torch.Tensor:
    calls.append(None)
    if x.max() > 99:
        raise IndexError("it is too large")
    return x * 0 + len(calls)


ticket.register_fake(torch.empty_like)
effects._register_effectful_op(torch.ops.failing.ticket.default, effects._EffectType.ORDERED)


def after_a_custom_op(a, b, table, index):
    accumulate(a, table)
    b.add_(a)
    found = table[index]
    table.add_(1)
    return found


def twice_around_custom_ops(a, b, table, index):
    b.add_(a)
    accumulate(a, table)
    b[1:].mul_(3)
    accumulate(b, table)
    b[0] = 5
    found = table[index]
    b.zero_()
    accumulate(a, found)
    return found


def in_a_custom_op(a, b, table, index):
    a.mul_(2)
    b.add_(1)
    accumulate(a, index)
    b.add_(1)
    return a + b


def in_a_temporary(a, b, table, index):
    accumulate(total := a * 2, table)
    F.batch_norm(table[:, None], b[:1], b[1:2], training=True)
    return total[index]


def after_an_effect(a, b, table, index):
    a.add_(ticket(table)[0])
    b.mul_(ticket(table)[0] + torch.rand(()))
    found = table[index]
    a.add_(ticket(found)[0])
    return found


def in_an_effect(a, b, table, index):
    a.add_(ticket(table)[0])
    b.add_(ticket(index)[0])


def before_an_effect(a, b, table, index):
    found = table[index]
    return found * ticket(table)[0]


def beside_both(a, b, table, index):
    b.add_(ticket(table)[0])
    accumulate(a, b[:2] * 0 + 1)
    b.add_(ticket(table)[0])
    return table[index]


def outcome(run, size, weight=None):
    state = torch.ones(size), torch.ones(size), torch.arange(10.0)
    calls.clear()
    torch.manual_seed(0)
    extra = () if weight is None else (weight,)
    run(*state, torch.tensor([1, 2]), *extra)
    with pytest.raises((IndexError, RuntimeError)):
        run(*state, torch.tensor([1, 1 << 30]), *extra)
    return state, len(calls), torch.rand(2)


CUSTOM = (after_a_custom_op, twice_around_custom_ops, in_a_custom_op, in_a_temporary)


@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize(
    "fn", [*CUSTOM, after_an_effect, in_an_effect, before_an_effect, beside_both]
)
def test_updates_stop_where_eagers_do(fn, size):
    compiled = compile_strict(fn)
    assert_same(outcome(compiled, size), outcome(fn, size))
    assert compiled.launches


@pytest.mark.parametrize("fn", [twice_around_custom_ops, after_an_effect])
def test_in_training(fn):
    step, weight = lambda *args: fn(*args[:4]) * args[4].exp(), torch.ones(2, requires_grad=True)
    compiled = compile_strict(step)
    assert_same(outcome(compiled, 4, weight), outcome(step, 4, weight))
    assert compiled.compilations[0].role == "forward"


def without_effects(a, b, table, index):
    a.add_(F.dropout(b))
    found = table[index]
    b.add_(1)
    return found


def test_in_inference_mode():
    with torch.inference_mode():
        assert_same(outcome(compile_strict(without_effects), 99), outcome(without_effects, 99))


@pytest.mark.filterwarnings("error::dynabackend.errors.FallbackWarning")
@pytest.mark.parametrize("fn", [without_effects, twice_around_custom_ops])
def test_without_dynamo(fn):
    graph = make_fx(fn)(torch.ones(4), torch.ones(4), torch.ones(10), torch.tensor([1, 2]))
    compiled = dynabackend.compile_graph(graph, {"strict": True})
    assert_same(outcome(compiled, 4), outcome(graph, 4))
    assert compiled.variant_count == 1


def test_a_custom_op_alone_gets_its_argument_and_no_note():
    def fn(cache, table, index):
        accumulate(cache, table)
        return table[index] + cache[0]

    args = torch.ones(4), torch.ones(10), torch.tensor([1, 2])
    check(fn, *args, fallbacks=2)(*args)  # the other is the copy of the cache onto itself
    assert calls[-1] == args[0].data_ptr()


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_a_collective_is_not_repeated():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def fn(a, b, table, index):
        total = collectives.all_reduce(table * 2, "sum", dist.group.WORLD)
        a.add_(total.sum())
        total = collectives.all_reduce(total + 1, "sum", dist.group.WORLD) * 1
        b.add_(total.sum())
        return total[index]

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        compiled, expected = compile_strict(fn), outcome(fn, 4)
        outcome(compiled, 4)
        with torch.profiler.profile() as profile:
            assert_same(outcome(compiled, 4), expected)
    finally:
        dist.destroy_process_group()
    assert sum(event.name == "c10d::allreduce_" for event in profile.events()) == 4
    assert compiled.launches
