"""The memory of a large result is used again only once nothing can see it."""

import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef

from dynabackend.backend import backend
from dynabackend.options import Options
from dynabackend.pipeline import Pipeline
from dynabackend.runtime import recycling
from tests.support import assert_same, compile_strict

COUNT = recycling.SMALLEST_BYTES // 4


@pytest.fixture(scope="module")
def increment():
    return compile_strict(lambda x: x + 1)


@pytest.fixture(autouse=True)
def empty_pool():
    recycling.release()


@pytest.fixture
def frequent_thread_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(usual)


def filled(value):
    return torch.full((COUNT,), float(value))


def allocate(count=COUNT):
    return recycling.recycled_empty_on_cpu((count,), (1,), torch.float32)


def watch(tensor):
    return StorageWeakRef(tensor.untyped_storage())


def over(storage):
    return torch.empty(0).set_(storage)


def saved_by_autograd(result):
    weight = filled(0).requires_grad_()
    loss = (weight * result).sum()
    return lambda: torch.autograd.grad(loss, weight)[0]


def holding(hold, read=lambda held: held):
    def start(result):
        held = hold(result)
        return lambda: read(held)

    return start


HOLDERS = {
    "itself": holding(lambda t: t),
    "view": holding(lambda t: t[5:9]),
    "detached": holding(lambda t: t.data),
    "parameter": holding(torch.nn.Parameter),
    "other dtype": holding(lambda t: t.view(torch.int32), lambda t: t.view(torch.float32)),
    "numpy": holding(lambda t: t.numpy()[3:], torch.from_numpy),
    "storage": holding(lambda t: t.untyped_storage(), over),
    "slice of storage": holding(lambda t: t.untyped_storage()[:64], over),
    "dlpack": holding(torch.utils.dlpack.to_dlpack, torch.from_dlpack),
    "shared memory": holding(
        lambda t: torch.UntypedStorage._new_shared_fd_cpu(*t.untyped_storage()._share_fd_cpu_()),
        over,
    ),
    "lazy clone": holding(torch._lazy_clone),
    "autograd": saved_by_autograd,
}


def test_a_dropped_result_is_used_again(increment):
    first = watch(increment(filled(0)))
    assert not first.expired()
    assert watch(increment(filled(1))) == first


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_result_that_is_still_held_is_never_overwritten(increment, holder):
    read = HOLDERS[holder](increment(filled(0)))
    for value in (5, 6):
        assert_same(increment(filled(value)), filled(value + 1))
    assert read().unique().tolist() == [1]


def test_a_weak_reference_never_sees_a_later_result(increment):
    reference = weakref.ref(increment(filled(0)).untyped_storage())
    increment(filled(5))
    assert reference() is None


@pytest.mark.parametrize(
    "spoil",
    [
        lambda t: t.resize_(2 * COUNT),
        lambda t: t.untyped_storage().resize_(0),
        lambda t: t.numpy(),
        lambda t: t.share_memory_(),
        lambda t: t.add_(1).requires_grad_(),
    ],
)
def test_results_are_ordinary_whatever_became_of_earlier_ones(increment, spoil):
    spoil(increment(filled(0)))
    result = increment(filled(1))
    assert not (result._is_view() or result._version or result.requires_grad or result.is_shared())
    assert result.untyped_storage().nbytes() == result.nbytes
    assert_same(result.resize_(2 * COUNT)[:COUNT], filled(2))


def test_results_are_inference_tensors_only_in_inference_mode():
    for mode in (True, False, True):
        with torch.inference_mode(mode):
            assert allocate().is_inference() == mode


def test_idle_blocks_are_freed_before_another_size_is_allocated():
    first = watch(allocate())
    allocate(COUNT + 1)
    assert first.expired()


@pytest.mark.parametrize("count", [recycling.MOST_BYTES // 20, recycling.MOST_BYTES // 3])
def test_what_is_kept_is_bounded(count):
    held = [allocate(count) for _ in range(min(50, recycling.MOST_BYTES // count))]
    watched = [*map(watch, held)]
    held.clear()
    kept = sum(not reference.expired() for reference in watched)
    assert kept == (256 << 20) // (4 * count)  # as documented


def test_a_step_that_needs_many_sizes_in_turn_finds_them_all_again():
    def step():
        saved = [allocate(COUNT + n) for n in range(60)]
        addresses = [tensor.data_ptr() for tensor in saved]
        saved.clear()
        return [*addresses, *(allocate(COUNT + 100 + n).data_ptr() for n in range(20))]

    first = step()
    assert step() == first and len(set(first)) == 80


def test_one_block_of_scratch_serves_every_smaller_size():
    def scratch(count):
        return recycling.recycled_scratch((count,), (1,), torch.uint8)

    small = watch(scratch(4 * COUNT))
    address = scratch(16 * COUNT).data_ptr()
    assert small.expired() and scratch(5 * COUNT).data_ptr() == address


def test_resetting_dynamo_frees_what_is_kept():
    kept = watch(torch.compile(lambda x: x * 2, backend=backend)(filled(0)))
    assert not kept.expired()
    torch._dynamo.reset()
    assert kept.expired()


def test_threads_never_get_the_same_block(frequent_thread_switches):
    def work(number):
        for _ in range(500):
            storage = allocate()[:1].fill_(number).untyped_storage()
            for _ in range(3):  # the only hold changes from one kind to the other
                tensor, storage = over(storage), None
                storage, tensor = tensor.untyped_storage(), None
            assert over(storage)[0] == number

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def two_passes(x):
    y = x.exp().cumsum(0)
    return (y - y.flip(0)).cumsum(0)


def test_concurrent_calls_share_no_scratch():
    # In torch 2.11 `fullgraph` sets a flag of the whole process, which threads can leave set.
    compiled, start = compile_strict(two_passes, fullgraph=False), threading.Barrier(4)
    inputs = [torch.randn(COUNT) for _ in range(4)]
    expected = [compiled(x) for x in inputs]
    assert len(compiled.launches) > 1

    def work(x, result):
        start.wait()
        return all(torch.equal(compiled(x), result) for _ in range(20))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, inputs, expected))


def test_a_call_from_within_a_call_shares_no_scratch():
    @torch.library.custom_op("recycling::again", mutates_args=())
    def again(x: torch.Tensor, depth: torch.Tensor) -> torch.Tensor:
        return current([x + 1, depth - 1])[0].clone() if depth else x.clone()

    def fn(x, depth):
        kept = x.cumsum(0)
        return (kept + again(x.sin(), depth).cumsum(0).flip(0),)

    again.register_fake(lambda x, depth: torch.empty_like(x))
    args = torch.randn(COUNT).double(), torch.tensor(3)
    current = lambda boxed: fn(*boxed)
    expected = fn(*args)
    current = Pipeline(Options(strict=True)).compile_aten_graph(
        make_fx(fn, tracing_mode="fake")(*args), args
    )
    for _ in range(2):
        assert_same(current([*args]), expected)
