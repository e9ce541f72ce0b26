import dataclasses
import os
from dataclasses import replace

import pytest

from benchmarks.ulp import elementwise_ir
from dynabackend_codegen.cpu import host as hosts
from dynabackend_codegen.cpu import jit
from dynabackend_codegen.cpu.host import named_host, native_host
from dynabackend_codegen.ir import prims
from dynabackend_codegen.ir.dtypes import F32


@pytest.fixture
def machine_with(monkeypatch):
    def pretend(features):
        monkeypatch.setattr(hosts.llvm, "get_process_triple", lambda: "x86_64-unknown-linux-gnu")
        monkeypatch.setattr(hosts.llvm, "get_host_cpu_name", lambda: "skylake-avx512")
        monkeypatch.setattr(hosts, "_native_features", lambda: features)
        monkeypatch.delenv("DYNABACKEND_CPU", raising=False)
        hosts._native_host.cache_clear()

    yield pretend
    hosts._native_host.cache_clear()


@pytest.mark.parametrize(
    ("name", "traits"),
    [
        ("avx512", (512, 32, True, True)),
        ("avx2", (256, 16, True, False)),
        ("baseline", (128, 16, False, False)),
        ("neon", (128, 32, True, False)),
    ],
)
def test_named_hosts(name, traits):
    assert dataclasses.astuple(named_host(name))[3:7] == traits


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'mmx'.*avx512.*neon"):
        named_host("mmx")


def test_the_native_host_is_found_once_and_has_plausible_caches():
    host = native_host()
    assert host is native_host()
    assert 64 << 10 <= host.l2_bytes <= 64 << 20


def test_unreadable_cache_sizes_have_defaults(monkeypatch):
    def fail():
        raise PermissionError

    monkeypatch.setattr(hosts, "_sysfs_l2_bytes", fail)
    monkeypatch.setattr(hosts, "_sysctl_l2_bytes", fail)
    assert hosts._l2_bytes.__wrapped__() == hosts._USUAL_L2_BYTES


def test_the_environment_can_lower_the_host_but_not_raise_it(machine_with, monkeypatch):
    machine_with(named_host("avx2").features + ",+sse2,-avx512f")
    assert native_host().vector_bits == 256
    monkeypatch.setenv("DYNABACKEND_CPU", "baseline")
    assert native_host() == replace(named_host("baseline"), cores=os.cpu_count())
    monkeypatch.setenv("DYNABACKEND_CPU", "avx512")
    with pytest.raises(ValueError, match="lacks avx512f"):
        native_host()
    monkeypatch.setenv("DYNABACKEND_CPU", "fast")
    with pytest.raises(ValueError, match=r"DYNABACKEND_CPU is 'fast'.*avx2"):
        native_host()


def test_avx512_uses_whole_registers_where_llvm_would_prefer_halves(machine_with):
    machine_with(named_host("avx512").features.removesuffix(",-prefer-256-bit"))
    host = native_host()
    text = elementwise_ir(lambda emit, x: emit.one(prims.MUL, x, x), [F32], [F32], host, 16)
    assembly = jit.assembly(text, host)
    assert "zmm" in assembly and "ymm" not in assembly
