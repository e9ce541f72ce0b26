"""Common shapes get the schedules, and the machine code, that a person would write for them."""

import dataclasses
import re
import subprocess
import sys

import pytest

from dynabackend_codegen.choices import IllegalChoice
from dynabackend_codegen.gpu.machine import machine_of
from dynabackend_codegen.gpu.schedule.extents import SizeClass
from dynabackend_codegen.gpu.schedule.stages import MappingKind
from dynabackend_codegen.gpu.schedule.staging import choose, space
from dynabackend_codegen.gpu.schedule.tiling import Hardware
from dynabackend_codegen.gpu.target import GpuArch, GpuKernel
from dynabackend_codegen.ir import reducers
from dynabackend_codegen.ir.dtypes import BF16, F16, F32, I64
from tests.codegen.gpu import cases
from tests.codegen.gpu.building import Builder, reduce
from tests.codegen.gpu.interpreted import drawn_policy


def target(case, *args, symbolic=False, arch="cuda:90"):
    builder = Builder(symbolic)
    case(builder, *args)
    return GpuKernel(builder.kernel(), "kernel", "A test.", GpuArch.parse(arch), **builder.options)


def setting(name):
    arch = GpuArch.parse("cuda:90")
    return cases.build(name).kernel(), SizeClass({}), Hardware(arch, machine_of(arch))


def kinds(stage):
    return {var.name: mapping.kind for var, mapping in stage.mappings.items()}


def blocks(stage):
    return {var.name: mapping.block for var, mapping in stage.mappings.items()}


def compiled(kernel):
    pytest.importorskip("triton")
    return kernel.compile_ahead_of_time()


def kernel_product(b, points, features):
    i, j, d, c = b.loops(points, points, features, 4)
    distance, _ = cases.squared_distance(b, i, j, d)
    b.output(reduce(reducers.DOT, j, cases.exp(-distance), b.input(j, c)), i, c)
    b.nest(i)


@pytest.mark.parametrize("text", ["cuda", "cuda:9", "cpu", "hip:942", "cuda:90 "])
def test_unknown_targets_are_refused(text):
    with pytest.raises(ValueError, match="cuda:90"):
        GpuArch.parse(text)


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_row_that_fits_is_loaded_once(symbolic):
    kernel = target(cases.softmax, 4096, 1000, symbolic=symbolic)
    assert [kinds(stage) for stage in kernel.schedule.stages] == [
        {"i": MappingKind.GRID, "j": MappingKind.WHOLE}
    ]
    assert kernel.source.count("tl.load") == 1


def test_logsumexp_of_long_rows_takes_one_pass():
    kernel = target(cases.logsumexp, 256, 50257)
    assert [kinds(stage) for stage in kernel.schedule.stages] == [
        {"i": MappingKind.GRID, "j": MappingKind.LOOP}
    ]
    assert kernel.source.count("tl.load") == 1


def test_few_outputs_take_two_stages_without_atomics():
    kernel = target(cases.full_reduction, 4096, 4096)
    first, _ = kernel.schedule.stages
    assert first.programs({}) >= 132
    assert "atomic" not in kernel.source


def test_column_sums_share_the_pass_over_the_rows():
    first, second = target(cases.rows_and_columns, 4096, 1024).schedule.stages
    assert (kinds(first)["i"], kinds(first)["j"]) == (MappingKind.SPLIT, MappingKind.WHOLE)
    assert not any(buffer.name.startswith("in") for buffer, _ in second.accesses)


def test_a_mean_of_row_results_is_not_left_to_one_program():
    first, _ = target(cases.mean_of_row_results).schedule.stages
    assert kinds(first)["i"] is MappingKind.GRID


def test_transposed_operands_are_read_by_whole_cache_lines():
    (stage,) = target(cases.transposed).schedule.stages
    assert min(blocks(stage).values()) >= 32


@pytest.mark.parametrize("features", [3, 64])
def test_pairwise_memory_is_linear(features):
    points = 200_000
    assert target(kernel_product, points, features).scratch_bytes([]) <= 8 * points * features


@pytest.mark.parametrize("symbolic", [False, True])
def test_indices_are_wide_only_when_they_must_be(symbolic):
    assert "int64" not in target(cases.bias, 1 << 15, 1 << 15, symbolic=symbolic).source
    assert "int64" in target(cases.bias, 1 << 16, 1 << 16, symbolic=symbolic).source


def test_empty_work_launches_nothing():
    assert target(cases.pointwise, 0, symbolic=True).launch_count == 0


def test_blocks_warps_and_parts_can_be_supplied():
    values = {"block.i": "2", "warps": "2", "parts.i": "4"}
    values = {f"partial_sum_i.{name}": value for name, value in values.items()}
    first = space(*setting("rows_and_columns-100-256")).build(values).stages[0]
    assert (blocks(first)["i"], first.warps, first.programs({})) == (2, 2, 4)
    assert "partial_sum_i.*" in str(first)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("transposed", {"out0.block.i": "3"}, "cannot be 3"),
        ("transposed", {"out0.block.z": "4"}, "no choice out0.block.z"),
        ("fixed_order_sums_agree-40", {"nest0.out0.block.kk": "8"}, "cannot be 8; it can be 1$"),
    ],
)
def test_illegal_schedules_are_refused(name, values, message):
    with pytest.raises(IllegalChoice, match=message):
        space(*setting(name)).build(values)


@pytest.mark.parametrize("name", ["rows_and_columns-100-256", "forces", "scans-5-100"])
def test_a_schedule_is_rebuilt_from_its_printed_choices(name):
    given = setting(name)
    for seed in range(5):
        drawn = choose(*given, drawn_policy(seed))
        assert str(space(*given).build(drawn.choices.printed)) == str(drawn)


def test_writing_source_imports_neither_triton_torch_nor_llvmlite(pytestconfig):
    program = (
        "import sys; from tests.codegen.gpu.interpreted import build, target_of;"
        "target_of(build('forces')).source;"
        "sys.exit(bool({'triton', 'torch', 'llvmlite'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", program], cwd=pytestconfig.rootpath, check=True)


@pytest.mark.parametrize(
    "case",
    [
        (cases.pointwise, 1 << 20),
        (cases.transposed,),
        (cases.concatenation,),
        (cases.softmax, 4096, 1000),
    ],
    ids=lambda case: case[0].__name__,
)
def test_contiguous_kernels_move_128_bits_at_a_time(case):
    (binary,) = compiled(target(*case))
    accesses = re.findall(r"(?:ld|st)\.global\S*", binary.assembly)
    assert accesses and all(".v4." in access for access in accesses)


def test_arithmetic_rounds_as_eager_does():
    (binary,) = compiled(target(cases.pointwise, 1 << 20))
    instructions = set(re.findall(r"\b(?:fma|div|sqrt|mul|add)\.\S*f32", binary.assembly))
    assert instructions == {"mul.rn.f32", "add.rn.f32", "div.rn.f32", "sqrt.rn.f32"}


@pytest.mark.parametrize("allow_tf32", [False, True])
def test_matrix_products_use_tf32_only_if_allowed(allow_tf32):
    kernel = target(cases.attention, F32, allow_tf32)
    assert kernel.source.split("def kernel")[1].count("tl.dot") == 2  # scores are never stored
    assert any(".tf32" in binary.assembly for binary in compiled(kernel)) == allow_tf32


def test_half_attention_fits_a_card_whose_tensor_cores_triton_leaves_unused():
    def case(b):
        h, i, j, d, c = b.loops(32, 4096, 4096, 128, 128)
        q, k, v = (b.input(h, *over, dtype=F16).to(F32) for over in ((i, d), (j, d), (j, c)))
        score = reduce(reducers.DOT, d, q, k)
        b.output(reduce(reducers.DOT, j, cases.exp(score).to(F16).to(F32), v), h, i, c)
        b.nest(h, i)

    (binary,) = compiled(target(case, arch="cuda:75"))
    assert binary.spilled_bytes == 0 and binary.shared_bytes <= 64 << 10
    assert "mma" not in binary.assembly


def test_a_product_in_tensor_memory_can_be_reduced_to_a_scalar():
    def case(b):
        i, j, d = b.loops(4096, 4096, 64)
        score = reduce(reducers.DOT, d, *(b.input(v, d, dtype=BF16).to(F32) for v in (i, j)))
        b.output(reduce(reducers.MAX, (i, j), score))

    binaries = compiled(target(case, arch="cuda:100"))
    assert any(binary.tensor_memory_columns for binary in binaries)


@pytest.mark.parametrize("columns", [100, 1 << 20])
def test_a_reducer_compiles_from_its_row_alone(columns):
    def case(b):
        i, j = b.loops(2, columns)
        x = b.input(i, j)
        # These copies declare nothing that would give the emitter a faster way for them.
        b.output(reduce(dataclasses.replace(reducers.EXP_SUM, rescaled_by=None), j, x, x), i)
        b.output(reduce(dataclasses.replace(reducers.ARGMIN), j, x, x.to(I64)), i)
        b.output(reduce(dataclasses.replace(reducers.RUNNING_MAX, is_running_max=False), j, x), i)
        b.nest(i)

    kernel = target(case)
    assert "def combine_" in kernel.source
    assert all(binary.binary.startswith(b"\x7fELF") for binary in compiled(kernel))


def test_checks_are_compiled_in():
    (binary,) = compiled(target(cases.gather, 9))
    assert "__assertfail" in binary.assembly


@pytest.mark.parametrize(
    ("arch", "case"),
    [
        *((arch, (cases.layer_norm, BF16, 4096)) for arch in ("cuda:80", "cuda:100", "hip:gfx942")),
        ("cuda:90", (kernel_product, 4096, 3)),
        ("cuda:90", (cases.rows_and_columns, 4096, 1024)),
        ("cuda:90", (cases.logsumexp, 2, 1 << 20)),
        ("cuda:90", (cases.nearest_neighbours,)),
        ("cuda:90", (cases.delta_rule,)),
        ("cuda:90", (cases.scatter_add, BF16)),
        ("cuda:90", (cases.scans, 5, 100)),
        ("cuda:90", (cases.index_arithmetic,)),
        ("cuda:90", (cases.bias, 1 << 16, 1 << 16)),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0].__name__,
)
def test_kernels_compile_without_spilling(arch, case):
    binaries = compiled(target(*case, arch=arch))
    assert binaries
    for binary in binaries:
        assert binary.binary.startswith(b"\x7fELF")
        assert binary.registers > 0 and binary.spilled_bytes == 0
