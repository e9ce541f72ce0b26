"""Kernels for AArch64 give the right answers. Without qemu and a cross compiler, this skips."""

import functools
import random
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import randn

from benchmarks import ulp
from dynabackend.options import Options
from dynabackend.pipeline import Pipeline
from dynabackend.targets import cpu
from dynabackend_codegen.cost.machine import Survey
from dynabackend_codegen.cpu import jit
from dynabackend_codegen.cpu.emit.math import expansion
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import BF16, BOOL, F16, F32, F64, I8, I32, I64, DType
from tests.codegen.cpu import test_instructions as instructions
from tests.codegen.cpu.aarch64.emulator import arm, elementwise, emulator  # noqa: F401
from tests.codegen.cpu.test_math import operands_for
from tests.fuzz.harness import check_random_program
from tests.support import compare, own_kernels
from tests.tracing import Traced

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.xdist_group("aarch64"),
]


@pytest.fixture
def host(arm, monkeypatch):  # noqa: F811
    monkeypatch.setattr(ulp, "elementwise", elementwise)
    monkeypatch.setattr(instructions, "elementwise", elementwise)
    return arm


@pytest.mark.parametrize("dtype", [BOOL, I8, I32, I64, F32, F64], ids=str)
def test_primitives(dtype, host):
    instructions.test_primitives_match_numpy(dtype, host, 4)


@pytest.mark.parametrize("source", DType, ids=str)
def test_casts(source, host):
    instructions.check_casts(source, host, 4)


def test_rounding(host):
    instructions.test_only_fma_fuses(F32, I32, host, 4)
    for dtype in (F16, BF16):
        instructions.test_half_types_widen_exactly_and_round_to_nearest_even(dtype, host, 8)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("prim", ulp.MATH_PRIMS, ids=str)
def test_math(prim, dtype, host):
    operands = operands_for(prim, dtype, 5000 if dtype is F32 else 120)
    results = ulp.math_function(prim, dtype, host, 4)(*operands)
    is_eagers = dtype is F64 and (prim is prims.LGAMMA or not expansion(prim, dtype, host))
    assert ulp.ulp_errors(results, ulp.reference(prim, operands)).max() <= (4 if is_eagers else 2)


def run(program, *args, dynamic=False):
    """Compares a program and its gradients with eager, and returns its kernels."""
    seen, listed = [], lambda *args: [program(*args)]
    compiled = Traced(listed, Pipeline(Options(strict=True), seen.append).compile_captured, dynamic)
    compare(compiled, listed, *args, rtol=1e-4, atol=1e-4)
    kernels = [kernel.kernel for done in seen for kernel in done.kernels.values()]
    assert kernels and all(kernel.host.is_arm for kernel in kernels)
    return kernels


def layer(x, w, b):
    return F.layer_norm(F.gelu(F.linear(x, w, b)), b.shape).softmax(-1)


PROGRAMS = {
    "attention": (lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v, [(2, 83, 16)] * 3),
    "convolution": (lambda x, w: F.conv2d(x, w, padding=1).relu(), [(1, 8, 9, 11), (12, 8, 3, 3)]),
    "neighbours": (lambda x, y: (x[:, None] - y).square().sum(-1).topk(3)[0], [(61, 3), (90, 3)]),
    "transposes and scans": (lambda x, y: (x + y.T).cumsum(1).bfloat16(), [(37, 50), (50, 37)]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name, monkeypatch):
    own_kernels(monkeypatch)
    program, shapes = PROGRAMS[name]
    run(program, *map(randn, shapes))


@pytest.mark.parametrize("arm", ["generic", "apple-m1", "neoverse-v2"], indirect=True)
def test_a_layer_and_its_gradients_on_each_processor(host, monkeypatch):
    own_kernels(monkeypatch)
    args = randn(29, 40), randn(35, 40) / 6, randn(35, requires_grad=True)
    run(layer, *args, dynamic=host.cpu == "neoverse-v2")


@pytest.mark.parametrize("dynamic", [False, True])
def test_narrow_products_take_the_dot_instructions(dynamic, host, monkeypatch):
    graviton = replace(host, cpu="neoverse-v1", features="+neon,+bf16,+dotprod")
    monkeypatch.setattr(cpu, "native_host", lambda: graviton)
    monkeypatch.setattr(cpu, "survey_of_cpu", lambda _: Survey(frozenset([BF16, I8])))
    own_kernels(monkeypatch)
    # Small integers add up exactly, however the instruction rounds.
    x, w = (torch.randint(-9, 10, (n, 131)).bfloat16() for n in (48, 64))
    a, b = (torch.randint(-128, 128, (n, 131), dtype=torch.int8) for n in (48, 64))
    for name, program, args in [
        ("bfdot", lambda x, w: F.linear(x, w).relu(), (x, w)),
        ("sdot", lambda a, b: torch._int_mm(a, b.T), (a, b)),
    ]:
        (kernel,) = run(program, *args, dynamic=dynamic)
        blocks = re.split(r"\n\.LBB|\tb\.", jit.assembly(kernel.source, graviton))
        busiest = max(blocks, key=lambda block: block.count(f"\t{name}"))
        assert len(set(re.findall(rf"\t{name}\tv(\d+)\.4s", busiest))) >= 16
        assert "[sp" not in busiest


def test_threads_share_a_long_sum(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    (kernel,) = run(lambda x: x.sin().mean(), randn(100_003))
    assert "torch_parallel_for" in kernel.source


def test_a_bad_index_raises():
    compiled = Traced(lambda x, i: [x[i] + 1], Pipeline(Options(strict=True)).compile_captured)
    with pytest.raises(IndexError):
        compiled(randn(5), torch.tensor([1, 5]))


def test_random_programs_with_random_schedules():
    assert sum(check_random_program(random.Random(seed)) for seed in range(4))


def test_the_tile_of_a_product_fills_the_registers_and_spills_none(host, monkeypatch):
    own_kernels(monkeypatch)
    kernels = run(lambda x, w: (x @ w).relu(), randn(96, 128) / 11, randn(128, 96))
    blocks = re.split(r"\n\.LBB", "".join(jit.assembly(k.source, host) for k in kernels))
    busiest = max(blocks, key=lambda block: block.count("\tfmla"))
    assert len(set(re.findall(r"\tfmla\tv(\d+)\.4s", busiest))) > 16 and "[sp" not in busiest


@pytest.mark.parametrize("offset", [-1, 8])
def test_the_emulator_notices_an_access_out_of_bounds(offset, host):
    text = f"""define i32 @kernel(ptr %words, i64 %threads) {{
      %buffer = load ptr, ptr %words
      %place = getelementptr i32, ptr %buffer, i64 {offset}
      %value = load i32, ptr %place
      ret i32 %value
    }}"""
    library, array = emulator().load(text, host), np.zeros(8, np.int32)
    with pytest.raises(RuntimeError, match="ended with status"):
        for _ in range(3):  # the guarded side changes from call to call
            emulator().run(library, [(array.ctypes.data, array.nbytes)], [])
