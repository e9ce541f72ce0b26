"""The processor that code is generated for."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import llvmlite.binding as llvm

_AVX2 = ("sse4.1", "sse4.2", "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_X86_LEVELS = {
    "avx512": ("x86-64-v4", _AVX512),
    "avx2": ("x86-64-v3", _AVX2),
    "baseline": ("x86-64", ("sse2",)),
}
_USUAL_L2_BYTES = 512 << 10


@dataclass(frozen=True)
class Host:
    triple: str
    cpu: str
    features: str  # as LLVM writes them: "+avx2,-avx512f"
    vector_bits: int
    vector_registers: int
    has_fma: bool
    has_masked_memory: bool  # loads and stores take a mask, for every element size
    l2_bytes: int
    cores: int = 1  # how many the machine has, however many threads are in use
    has_sleef: bool = False  # `sleef.linked` has found the vector math functions

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @functools.cached_property
    def _enabled(self) -> frozenset[str]:
        return _enabled_in(self.features)

    def has(self, *features: str) -> bool:
        return self._enabled.issuperset(features)


def native_host() -> Host:
    """Describe this processor, or the lower instruction set that DYNABACKEND_CPU names."""
    return _native_host(os.environ.get("DYNABACKEND_CPU", ""))


@functools.cache
def _native_host(level: str) -> Host:
    machine = _describe(llvm.get_process_triple(), llvm.get_host_cpu_name(), _native_features())
    cores = os.cpu_count() or 1
    if not level:
        return replace(machine, cores=cores)
    if level not in _X86_LEVELS:
        raise ValueError(f"DYNABACKEND_CPU is {level!r}; it must be one of {list(_X86_LEVELS)}")
    missing = [feature for feature in _X86_LEVELS[level][1] if not machine.has(feature)]
    if missing:
        raise ValueError(f"DYNABACKEND_CPU is {level!r}, but this CPU lacks {', '.join(missing)}")
    return replace(named_host(level), cores=cores)


@functools.cache
def named_host(name: str) -> Host:
    """Describe a generic "avx512", "avx2", "baseline" or "neon" processor."""
    if name == "neon":
        return _describe("aarch64-unknown-linux-gnu", "generic", "+neon")
    if name not in _X86_LEVELS:
        raise ValueError(f"unknown CPU {name!r}; it must be one of {[*_X86_LEVELS, 'neon']}")
    triple = llvm.get_process_triple()
    if not triple.startswith("x86_64"):
        triple = "x86_64-unknown-linux-gnu"
    cpu, features = _X86_LEVELS[name]
    return _describe(triple, cpu, ",".join(f"+{feature}" for feature in features))


def _describe(triple: str, cpu: str, features: str) -> Host:
    enabled = _enabled_in(features)
    if enabled.issuperset(_AVX512):
        # LLVM tunes for 256-bit registers on most Intel processors unless told otherwise.
        return Host(triple, cpu, f"{features},-prefer-256-bit", 512, 32, True, True, _l2_bytes())
    if enabled.issuperset(_AVX2):
        return Host(triple, cpu, features, 256, 16, True, False, _l2_bytes())
    if triple.startswith(("aarch64", "arm64")):
        return Host(triple, cpu, features, 128, 32, True, False, _l2_bytes())
    return Host(triple, cpu, features, 128, 16, False, False, _l2_bytes())


def _enabled_in(features: str) -> frozenset[str]:
    return frozenset(item[1:] for item in features.split(",") if item.startswith("+"))


def _native_features() -> str:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot ask every system; the CPU's name then implies them
        features = ""
    return ",".join(filter(None, [features, *_arm_dot_features()]))


def _arm_dot_features() -> list[str]:
    """LLVM leaves these to be implied by the CPU's name, where `Host.has` would not see them."""
    if not llvm.get_process_triple().startswith(("aarch64", "arm64")):
        return []
    try:
        listed = Path("/proc/cpuinfo").read_text().split()
    except OSError:
        listed = ["asimddp"] * (sys.platform == "darwin")  # all of Apple's have it
    return [name for flag, name in (("asimddp", "+dotprod"), ("bf16", "+bf16")) if flag in listed]


@functools.cache
def _l2_bytes() -> int:
    """Return the size of the L2 data cache that one core sees."""
    readers = {"darwin": _sysctl_l2_bytes, "win32": _windows_l2_bytes}
    try:
        found = readers.get(sys.platform, _sysfs_l2_bytes)()
    except (OSError, ValueError):
        found = 0
    return found or _USUAL_L2_BYTES


def _sysfs_l2_bytes() -> int:
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        level, kind = ((cache / name).read_text().strip() for name in ("level", "type"))
        if level == "2" and kind != "Instruction":
            return int((cache / "size").read_text().strip("K\n")) << 10
    return 0


def _sysctl_l2_bytes() -> int:
    command = ["/usr/sbin/sysctl", "-n", "hw.l2cachesize"]
    return int(subprocess.run(command, capture_output=True, text=True).stdout)


def _windows_l2_bytes() -> int:
    ask = ctypes.CDLL("kernel32").GetLogicalProcessorInformation
    length = ctypes.c_uint32(0)
    ask(None, ctypes.byref(length))
    records = ctypes.create_string_buffer(length.value)
    if ask(records, ctypes.byref(length)):
        # Each is a SYSTEM_LOGICAL_PROCESSOR_INFORMATION, in which relation 2 describes a cache.
        for relation, level, size in struct.iter_unpack("<8xI4xB3xI8x", records.raw):
            if relation == 2 and level == 2:
                return size
    return 0
