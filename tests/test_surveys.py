"""The record of a machine follows what it can do, and no noise changes it."""

import threading
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from dynabackend.caching import keys
from dynabackend.options import Options
from dynabackend.targets import cpu, reference, surveys
from dynabackend_codegen.cost.machine import Survey
from dynabackend_codegen.cpu.host import named_host, native_host
from dynabackend_codegen.cpu.machine import machine_of
from dynabackend_codegen.cpu.units import HALVED, WHOLE, WITH_ADDITIONS
from dynabackend_codegen.gpu import machine as gpu_machine
from dynabackend_codegen.gpu.arch import GpuArch
from dynabackend_codegen.ir.dots import NARROW_DOT
from dynabackend_codegen.ir.dtypes import BF16, F16, F32, F64, I8
from tests.planning.plans import nodes_of
from tests.support import check, compile_strict

USUAL = {WHOLE: 1.0, HALVED: 1.0, WITH_ADDITIONS: 2.0, "f32": 1.1, "bf16": 5.0}


def record(**changes):
    seconds = USUAL | {name.replace("_", " "): time for name, time in changes.items()}
    return machine_of(named_host("avx512"), Survey(frozenset([BF16]), seconds=seconds))


@pytest.mark.parametrize("probe", USUAL)
@pytest.mark.parametrize("noise", [0.85, 1.2])
def test_noise_changes_no_record(probe, noise):
    assert record(**{probe: USUAL[probe] * noise}) == record()


def test_timings_that_are_far_off_change_it():
    usual = record()
    assert record(half_vectors=0.5).operation == 2 * usual.operation
    assert record(with_additions=1.0).math_factor < usual.math_factor
    assert record(f32=2.3).products(F32).matrix_library == 2 * usual.products(F32).matrix_library
    assert record(bf16=0.6).products(BF16).matrix_library < usual.products(BF16).ours


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_product_goes_to_the_library_only_in_a_type_that_it_is_quick_at(dtype, monkeypatch):
    survey = Survey(frozenset([BF16]), seconds={WHOLE: 1.0, "bf16": 0.3})
    monkeypatch.setattr(cpu, "survey_of_cpu", lambda host: survey)
    x, weight = torch.randn(128, 256, dtype=dtype), torch.randn(256, 256, dtype=dtype) / 16
    compiled = check(lambda x, w: F.linear(x, w).relu(), x, weight, rtol=0.02, atol=0.02)
    assert bool(compiled.library_calls) == (dtype is torch.bfloat16)


def host_with(name, *features):
    host = named_host(name)
    return replace(host, features=",".join([host.features, *(f"+{x}" for x in features)]))


AVX512_DOTS = "avx512bf16", "avx512vnni"
# Each host, the types that its library takes, and likely times in those of a float32 multiply-add.
HOSTS = {
    "zen 3": (host_with("avx2"), [I8], {"f32": 1.3, "i8": 30}),
    "zen 4": (host_with("avx512", *AVX512_DOTS), [BF16, I8], {HALVED: 0.5, "bf16 attention": 3}),
    "ice lake": (host_with("avx512", "avx512vnni"), [BF16, I8], {"bf16": 3, "i8": 0.3}),
    "cooper lake": (host_with("avx512", *AVX512_DOTS), [BF16, I8], {"bf16 dots": 1, "bf16": 1.2}),
    "sapphire rapids": (
        host_with("avx512", *AVX512_DOTS, "amx-bf16", "amx-int8"),
        [F16, BF16, I8],
        {"bf16 dots": 2, "bf16": 0.25, "f16": 1.6},
    ),
    "graviton 2": (host_with("neon", "dotprod"), [I8], {"i8": 30}),
    "graviton 3": (host_with("neon", "dotprod", "bf16"), [BF16, I8], {"bf16": 0.35, "i8": 30}),
}


@pytest.mark.parametrize(
    ("name", "plans"),
    [
        ("zen 3", "own own own own own"),
        ("zen 4", "dots dots own dots own"),
        ("ice lake", "own own own dots own"),
        ("cooper lake", "dots dots own dots own"),
        ("sapphire rapids", "own library own library own"),
        ("graviton 2", "own own own dots own"),
        ("graviton 3", "dots library own dots own"),
    ],
)
def test_the_plans_of_other_hosts(name, plans):
    host, fast, seconds = HOSTS[name]
    machine = machine_of(host, Survey(frozenset(fast), seconds={WHOLE: 1.0, **seconds}))
    matrices = lambda rows, dtype: [torch.empty(n, 1024, dtype=dtype) for n in (rows, 1024)]
    heads = [torch.empty(1, 8, n, 64, dtype=torch.bfloat16) for n in (1, 512, 512)]
    programs = [
        (F.linear, matrices(4, torch.bfloat16)),
        (F.linear, matrices(256, torch.bfloat16)),
        (F.linear, matrices(256, torch.float16)),
        (lambda a, b: torch._int_mm(a, b.T), matrices(256, torch.int8)),
        (F.scaled_dot_product_attention, heads),
    ]
    assert [plan_on(machine, *each) for each in programs] == plans.split()


def plan_on(machine, program, args):
    """Return who does a program's product. Nothing is run."""
    with mock.patch.object(cpu, "machine_of", lambda *_: machine):
        compiled = compile_strict(lambda *args: program(*args), target="reference")
        with mock.patch.object(reference, "interpret", lambda *_: 0):
            compiled(*args)
    if compiled.library_calls:
        return "library"
    is_narrow = (getattr(x, "reducer", None) is NARROW_DOT for x, _ in nodes_of(compiled))
    return "dots" if any(is_narrow) else "own"


def test_keys_cover_the_survey(monkeypatch):
    graph = SimpleNamespace(reader=SimpleNamespace(devices=[torch.device("cpu")]))
    key = lambda: keys.code_key(graph, Options())
    before, real = key(), surveys.survey_of_cpu(native_host())
    monkeypatch.setattr(cpu, "survey_of_cpu", lambda _: replace(real, is_tuned=not real.is_tuned))
    assert key() != before


def test_a_cpu_is_timed_once_for_a_cache_and_keeps_its_threads(tmp_path, monkeypatch):
    monkeypatch.setenv("DYNABACKEND_CACHE_DIR", str(tmp_path))
    survey = lambda: surveys._survey_of_cpu.__wrapped__(native_host(), frozenset(), "none")
    counts = torch.get_num_threads(), threading.active_count()
    with torch.autocast("cpu"), torch._subclasses.FakeTensorMode():
        first = survey()
    assert (torch.get_num_threads(), threading.active_count()) == counts
    assert not native_host().has_fma or first.seconds.keys() >= {WHOLE, "f32"}
    surveys.save_timings()
    monkeypatch.setattr(surveys, "_least_seconds", None)
    assert survey() == first


def test_a_real_card_is_described_by_its_properties_and_timings(monkeypatch):
    arch = GpuArch.parse("cuda:89")
    named = gpu_machine.machine_of(arch)
    properties = SimpleNamespace(
        name="a card",
        multi_processor_count=named.processors // 2,
        L2_cache_size=6 << 20,
        memory_clock_rate=1_000_000,
        memory_bus_width=400,
    )
    nominal = lambda dtype: 2 * named.operation * named.products(dtype).matrix_library
    timings = Survey(seconds={"f16": 1.5 * nominal(F16), "f64": 30 * nominal(F64)})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(surveys, "_survey_of_gpu", lambda *_: timings)
    real = gpu_machine.machine_of(arch, card=surveys.card_of(torch.device("cuda"), False))
    assert (real.processors, real.cache_bytes) == (named.processors // 2, 2 << 20)
    assert real.memory_byte == pytest.approx(1e-11)
    assert real.products(F16) == named.products(F16)
    assert real.products(F64) == named.products(F64).times(32)
