"""Under `torch.use_deterministic_algorithms(True)`, no GPU kernel has writes that race."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from dynabackend import compile_graph
from dynabackend.backend import backend
from dynabackend.targets import gpu
from dynabackend_codegen.ir.kernel import StoreMode
from tests.gpu.programs import deterministic
from tests.support import check, compile_strict

pytest.importorskip("triton")

OPTIONS = {"strict": True, "target": "cuda:90"}
# Each takes a 12 x 12 matrix and 12 indices. For those of gradients, the backward pass scatters.
SCATTERS = {
    "index_add": lambda x, i: x.index_add(0, i, x),
    "half_index_add": lambda x, i: x.half().index_add(0, i, x.half()),
    "scatter_add": lambda x, i: x.scatter_add(0, i.expand(12, 12), x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i.expand(12, 12), x, "sum"),
    "index_put_accumulate": lambda x, i: x.index_put((i,), x, accumulate=True),
    "index_put": lambda x, i: x.index_put((i,), x),
    "index_copy": lambda x, i: x.index_copy(0, i, x),
    "scatter": lambda x, i: x.scatter(0, i.expand(12, 12), x),
}
GRADIENTS = {
    "embedding": lambda x, i: F.embedding(i, x),
    "indexing": lambda x, i: x[i],
    "gather": lambda x, i: x.gather(0, i.expand(12, 12)),
    "max_pool": lambda x, i: F.max_pool2d(x[None], 3, 1),
}


def for_a_gpu(fn, **options):
    return compile_strict(lambda *args: fn(*args).sin(), target="cuda:90", dry_run=True, **options)


def arguments(rows=12, requires_grad=False):
    return torch.randn(rows, 12, requires_grad=requires_grad), torch.randint(12, (rows,))


def racing_writes(compiled):
    assert compiled.launches
    stores = [s for launch in compiled.launches for n in launch.kernel.nests for s in n.stores]
    return [store.mode for store in stores if store.mode is not StoreMode.ONCE]


@pytest.mark.parametrize("name", SCATTERS | GRADIENTS)
def test_colliding_writes_are_left_to_aten(name):
    def run():
        compiled = for_a_gpu((SCATTERS | GRADIENTS)[name])
        result = compiled(*arguments(requires_grad=name in GRADIENTS))
        if result.requires_grad:
            result.sum().backward()
        return compiled

    assert racing_writes(run())
    with deterministic():
        compiled = run()
    assert not racing_writes(compiled)
    assert any("deterministic" in reason for reason in compiled.fallbacks)


def test_integer_additions_stay_in_kernels():
    compiled = for_a_gpu(lambda x, i: i.index_add(0, i, i))
    with deterministic():
        compiled(*arguments())
    assert racing_writes(compiled) == [StoreMode.ADD] and not compiled.fallbacks


def test_cpu_kernels_write_in_order_and_keep_their_scatters():
    with deterministic():
        check(SCATTERS["index_add"], *arguments(), exact=True)


@pytest.fixture
def raced(monkeypatch):
    """For each kernel that is launched, whether its writes race. The kernels compute nothing."""
    seen = []

    def run(compiled, *arguments):
        stores = [store for nest in compiled.kernel.kernel.nests for store in nest.stores]
        seen.append(any(store.mode is not StoreMode.ONCE for store in stores))
        return 0

    monkeypatch.setattr(gpu, "is_interpreting", lambda: True)
    monkeypatch.setattr(gpu.TritonKernel, "run", run)
    torch.compiler.reset()
    return seen


@pytest.mark.parametrize("entry", ["torch.compile", "compile_graph"])
def test_each_call_follows_the_setting(entry, raced):
    fn = lambda x, i: x.index_add(0, i, x).sin()
    if entry == "compile_graph":
        compiled = compile_graph(make_fx(fn)(*arguments()), OPTIONS)
    else:
        compiled = torch.compile(fn, backend=backend, options=OPTIONS)
    for is_on in (False, True, False, True):
        raced.clear()
        with deterministic(is_on):
            compiled(*arguments())
        assert raced and any(raced) != is_on


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("in_forward", [False, True])
def test_each_backward_pass_follows_the_setting(in_forward, dynamic, raced):
    fn = torch.compile(lambda x, i: x[i].sin(), backend=backend, options=OPTIONS, dynamic=dynamic)
    for rows in (13, 700) if dynamic else (12,):
        for is_on in (False, True):
            with deterministic(in_forward):
                result = fn(*arguments(rows, requires_grad=True))
            raced.clear()
            with deterministic(is_on):
                result.sum().backward()
            assert raced
            if is_on or not in_forward:  # what was compiled under the setting serves without it too
                assert any(raced) != is_on
