"""Each private part of torch does what the compiler takes it to do."""

import re
import subprocess
import sys
import weakref

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from dynabackend.torch_api import aot, core, dynamo, ops, require, required, symbols, wrappers
from tests.support import compile_strict

aten = torch.ops.aten


def raises_naming(name):
    return pytest.raises(RuntimeError, match=f"{re.escape(torch.__version__)}.*{name}")


def test_what_is_missing_is_named_with_the_version():
    with raises_naming("_absent"), required():
        from torch._guards import _absent  # noqa: F401
    with raises_naming("_absent"):
        require(torch.Tensor, "_version", "_absent")
    with raises_naming("_absent"), aot.tracing(aot.TracingContext(None)):
        aot.from_tracing("_absent")


def test_a_training_graph_whose_function_is_not_found_does_not_compile(monkeypatch):
    monkeypatch.setattr(torch.autograd.Function, "__subclasses__", list, raising=False)
    with pytest.raises(Exception, match=f"{re.escape(torch.__version__)}.*autograd.Function"):
        compile_strict(lambda x: x.sin())(torch.randn(3, requires_grad=True))


def test_the_eager_parts_load_without_dynamo():
    script = (
        "import sys, dynabackend.__main__\n"
        "assert 'torch' not in sys.modules\n"
        "import dynabackend.torch_api.core, dynabackend.torch_api.symbols\n"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_tensors():
    x = core.empty_on_cpu((2, 3), (1, 2), torch.int16)
    assert (x.shape, x.stride(), x.dtype) == ((2, 3), (1, 2), torch.int16)
    handle = core.storage_handle(storage := x.untyped_storage())
    users = core.storage_use_count(handle)
    window = core.reinterpret(x[1:], (2,), (2,), 2)  # the offset is added to that of `x[1:]`
    assert window.data_ptr() == storage.data_ptr() + 6 and core.base_of(window) is None
    assert core.storage_use_count(handle) == users + 1
    assert core.base_of(x.t()) is x
    assert core.version_of(x) == 0 and core.version_of(x.zero_()) == 1
    core.increment_versions((x,))
    assert core.version_of(x) == 2
    assert core.is_zero_tensor(torch._efficientzerotensor(2)) and not core.is_zero_tensor(x)


def test_modes():
    flags = (
        core.active_fake_mode,
        lambda: core.dual_level() >= 0,
        core.is_any_autocast_enabled,
        lambda: getattr(torch.autograd.profiler, core.PROFILER_FLAG),
    )
    modes = (
        core.FakeTensorMode(),
        torch.autograd.forward_ad.dual_level(),
        torch.autocast("cpu"),
        torch.profiler.profile(),
    )
    for is_on, mode in zip(flags, modes, strict=True):
        with mode:
            assert is_on()
        assert not is_on()
    with core.FakeTensorMode(), core.without_dispatch_modes():
        assert not core.is_fake(torch.ones(1))
    assert torch.vmap(lambda x: x * core.are_transforms_active())(torch.ones(1)).item()
    with torch.nn.attention.sdpa_kernel(math := torch.nn.attention.SDPBackend.MATH):
        assert core.enabled_attention_kernels() == [math]
    with torch.autograd.graph.saved_tensors_hooks(abs, repr):
        assert core.saved_tensor_hooks(False) == (abs, repr)


@pytest.mark.parametrize("retain_graph", [False, True])
def test_backward_passes(retain_graph):
    seen = []

    class Sum(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.sum(0))

        @staticmethod
        def backward(ctx, gradient):
            seen.extend([core.backward_keeps_graph(), [*core.output_metadata(ctx)[0].shape]])
            seen.append(core.is_batched(gradient))

    Sum.apply(torch.ones(2, 3, requires_grad=True)).sum().backward(retain_graph=retain_graph)
    assert seen == [retain_graph, [3], False]


def test_modules():
    norm = torch.nn.BatchNorm1d(2)
    tables = vars(norm)
    assert "weight" in tables[core.PARAMETERS] and "running_mean" in tables[core.BUFFERS]
    assert [*vars(torch.nn.Sequential(norm))[core.SUBMODULES].values()] == [norm]
    with norm.register_forward_pre_hook(print):
        assert [*tables[core.PRE_HOOKS].values()] == [print]
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert [len(vars(torch.nn.modules.module)[t]) for t in core.GLOBAL_HOOK_TABLES] == [0, 1]
    assert any(key.startswith(core.RNN_CACHE_PREFIX) for key in vars(torch.nn.RNN(1, 1)))
    assert dynamo.uncompiled(torch.compile(norm, backend="eager")) is norm


def test_operators_and_graphs():
    assert ops.schema_of(aten.add.Tensor).name == "aten::add"
    assert ops.is_mutating(aten.add_.Tensor) and not ops.is_mutating(aten.add.Tensor)
    assert ops.overload_name(aten.add.Tensor) == "Tensor"

    @torch.library.custom_op("contracts::same", mutates_args=())
    def same(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    assert ops.unwrap_custom_op(same) is torch.ops.contracts.same.default
    x = torch.ones(1)
    graph = make_fx(lambda xs: xs[0] + xs[1])([x, x + 1]).graph
    assert ops.codegen_of(graph).pytree_info.in_spec.num_leaves == 2


def test_symbols():
    env = ShapeEnv()
    size = env.create_symintnode(env.create_symbol(5, dynamo.LocalSource("n")), hint=5)
    assert symbols.hint_of(2 * size) == 10 and not symbols.is_ragged(size) and not env.guards
    assert symbols.hint_of(env.create_unbacked_symint()) is None
    symbols.assume(size == 5)
    assert symbols.expr_of(size) == 5 and symbols.expr_of(size, simplified=False).is_Symbol
    ragged = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged).size(1)
    assert symbols.is_ragged(ragged) and symbols.hint_of(ragged) is None


def test_what_dynamo_and_aot_autograd_tell_a_backend():
    seen = {}

    def boxed(module, examples):
        seen["metadata"] = aot.traced_metadata()
        run = lambda args: module(*args)
        setattr(run, wrappers.BOXED_FLAG, True)
        return run

    def backend(module, examples):
        seen.update(code=dynamo.current_frame().f_code, has_trial_run=wrappers.has_trial_run())
        earlier = set(torch.autograd.Function.__subclasses__())
        compiled = aot.aot_autograd(fw_compiler=boxed)(module, examples)
        seen["function"] = wrappers.compiled_function(earlier)
        return compiled

    def fn(x, y):
        return x * y.add_(1)

    result = torch.compile(fn, backend=backend)(torch.ones(2, requires_grad=True), torch.ones(2))
    assert result.tolist() == [2, 2] and isinstance(result.grad_fn, seen["function"]._backward_cls)
    assert sorted(info.mutates_data for info in seen["metadata"].input_info) == [False, True]
    assert seen["code"] is fn.__code__ and not seen["has_trial_run"]
    assert weakref.ref(fn.__code__) in dynamo.codes_seen() and not dynamo.is_skipped(fn.__code__)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert dynamo.current_stance() == "fail_on_recompile"
