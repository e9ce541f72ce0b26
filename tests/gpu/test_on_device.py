"""What only a GPU can check. With TRITON_INTERPRET=1, most of it is rehearsed on CPU tensors."""

import os
import time
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from dynabackend.errors import FallbackWarning
from dynabackend.options import Options
from dynabackend.targets.gpu import GpuTarget
from dynabackend.tuning.clocks import device_seconds
from dynabackend_codegen.gpu.target import GpuKernel
from tests.codegen.gpu.cases import CASES, build
from tests.codegen.gpu.interpreted import MARGINS, compare
from tests.gpu import orders
from tests.gpu.programs import PROGRAMS
from tests.support import assert_same, check, compile_strict, run_with_gradients

IS_REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"
HAS_GPU = torch.cuda.is_available() and not IS_REHEARSAL
DEVICE, OPTIONS = ("cpu", {"target": "cuda:90"}) if IS_REHEARSAL else ("cuda", {})

pytestmark = pytest.mark.skipif(not (HAS_GPU or IS_REHEARSAL), reason="needs a GPU")
not_rehearsed = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")

# The first would end the process with its assertion. The others ask for the reference's last bit
# of every math function, which libdevice does not promise.
NOT_FOR_DEVICES = ("gather-10", "float_primitives-f32", "float_primitives-f64")


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_agree_with_eager(name):
    PROGRAMS[name](DEVICE, **OPTIONS)


@pytest.mark.parametrize("name", [name for name in CASES if name not in NOT_FOR_DEVICES])
@pytest.mark.parametrize("alignment", MARGINS)
def test_kernels_agree_with_the_reference(alignment, name):
    builder = build(name)
    arch = GpuTarget.of(torch.device(DEVICE), Options(**OPTIONS)).arch
    kernel = GpuKernel(builder.kernel(), "kernel", name, arch)
    compare(builder, kernel, device=DEVICE, margin=MARGINS[alignment])


@not_rehearsed
def test_timings_leave_out_the_hosts_time():
    x = torch.zeros(8, device="cuda")

    def slow_to_launch():
        time.sleep(0.02)
        x.add_(1)

    assert 0 < min(device_seconds(slow_to_launch, x.device) for _ in range(5)) < 0.01


@not_rehearsed
def test_autotuning_updates_arguments_once():
    x, y = torch.randn(2, 1 << 20, device="cuda")
    check(lambda x, y: x.add_(y), x.clone(), y, exact=True, mode="max-autotune")


@not_rehearsed
def test_cuda_graphs_can_capture_launches():
    fn = lambda x: x / x.square().sum()
    compiled, x = compile_strict(fn), torch.randn(1 << 20, device="cuda")
    compiled(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = compiled(x)
    x.normal_()
    graph.replay()
    assert compiled.launches
    torch.testing.assert_close(result, fn(x), rtol=1e-5, atol=0)


@not_rehearsed
def test_indices_beyond_32_bits():
    x = torch.ones((1 << 31) + 5, dtype=torch.int8, device="cuda")
    x[-2] = 7
    compiled = compile_strict(lambda x: (x + 1).argmax())
    assert compiled(x) == (1 << 31) + 3 and compiled.launches


@not_rehearsed
def test_replayed_graphs_train_as_eager_does():
    layer = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).cuda()
    compiled, kept = compile_strict(layer, mode="reduce-overhead"), []
    replay = torch.cuda.CUDAGraph.replay
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay
    ) as spy:
        for _ in range(6):
            x = torch.randn(32, 64, device="cuda", requires_grad=True)
            kept.append(
                [run_with_gradients(f, [x], [*layer.parameters()]) for f in (compiled, layer)]
            )
    assert spy.call_count == 10
    for ours, eagers in kept:
        assert_same(ours, eagers, rtol=1e-4, atol=1e-4, strides=False)


@not_rehearsed
def test_replayed_graphs_train_in_any_order_of_calls():
    orders.check_all("cuda", mode="reduce-overhead")


@not_rehearsed
def test_replayed_attention_with_dropout_has_its_own_seed_in_the_backward_pass():
    def fn(q, v):
        return F.scaled_dot_product_attention(q, q, v, dropout_p=0.3)

    q, v = (torch.randn(2, 2, 64, 32, device="cuda", requires_grad=True) for _ in range(2))
    compiled = compile_strict(fn, mode="reduce-overhead")
    compiled(q, v), compiled(q, v)  # so that the first backward pass follows a replay
    for _ in range(4):
        result = compiled(q, v)
        (gradient,) = torch.autograd.grad(result.sum(), v)
        # The result is linear in `v`, so the two agree only if both passes dropped the same terms.
        torch.testing.assert_close((gradient * v).sum(), result.sum(), rtol=1e-3, atol=1e-2)


@not_rehearsed
def test_random_numbers_work_after_a_failed_capture():
    @torch.library.custom_op("on_device::waiting", mutates_args=())
    def waiting(x: torch.Tensor) -> torch.Tensor:
        return x * x.sum().item()

    waiting.register_fake(torch.empty_like)
    compiled = compile_strict(lambda x: waiting(x + 1), mode="reduce-overhead")
    x = torch.ones(4, device="cuda")
    compiled(x)
    with pytest.warns(FallbackWarning, match="capturing a CUDA graph failed"):
        assert compiled(x).tolist() == [16] * 4
    assert torch.rand(4, device="cuda").max() < 1
    doubled = compile_strict(lambda x: x * 2, mode="reduce-overhead")
    assert all(doubled(x).tolist() == [2] * 4 for _ in range(3))
