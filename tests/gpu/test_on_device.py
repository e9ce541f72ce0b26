"""What only a GPU can check."""

import pytest
import torch

from dynabackend_codegen.gpu.target import GpuArch, GpuKernel
from tests.codegen.gpu.cases import CASES, build
from tests.codegen.gpu.interpreted import compare
from tests.gpu.programs import PROGRAMS
from tests.support import check, compile_strict

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# The first would end the process with its assertion. The others ask for the reference's last bit
# of every math function, which libdevice does not promise.
NOT_FOR_DEVICES = ("gather-10", "float_primitives-f32", "float_primitives-f64")


@pytest.mark.parametrize("name", [name for name in CASES if name not in NOT_FOR_DEVICES])
def test_kernels_agree_with_the_reference(name):
    builder = build(name)
    arch = GpuArch.parse("hip:gfx942" if torch.version.hip else "cuda:90")
    compare(builder, GpuKernel(builder.kernel(), "kernel", name, arch), device="cuda")


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_agree_with_eager(name):
    PROGRAMS[name]("cuda")


def test_autotuning_updates_arguments_once():
    x, y = torch.randn(2, 1 << 20, device="cuda")
    check(lambda x, y: x.add_(y), x.clone(), y, exact=True, mode="max-autotune")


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


def test_indices_beyond_32_bits():
    x = torch.ones((1 << 31) + 5, dtype=torch.int8, device="cuda")
    x[-2] = 7
    compiled = compile_strict(lambda x: (x + 1).argmax())
    assert compiled(x) == (1 << 31) + 3 and compiled.launches
