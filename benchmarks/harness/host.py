"""The machine that a measurement was made on."""

import ctypes
import importlib.metadata
import os
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness.race import seconds_per_call

_PACKAGES = (
    "dynabackend",
    "torch",
    "triton",
    "llvmlite",
    "transformers",
    "timm",
    "openvino",
    "pykeops",
)


def proc_field(file: str, name: str) -> str:
    """The value of a `name: value` line in a file under Linux's /proc."""
    for line in Path("/proc", file).read_text().splitlines():
        key, _, value = line.partition(":")
        if key.strip() == name:
            return value.strip()
    raise LookupError(f"/proc/{file} has no {name}")


def proc_bytes(file: str, name: str) -> int:
    return int(proc_field(file, name).removesuffix("kB")) * 1024


def describe_host() -> dict[str, Any]:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, LookupError):
        cpu = proc_field("cpuinfo", "model name")
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "cpu": cpu,
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
    }


def copy_bandwidth(size: int = 256 << 20) -> float:
    """Bytes read plus bytes written per second, in a copy that is too large for the caches."""
    source = torch.ones(size // 4)
    target = source.clone()
    return 2 * size / min(seconds_per_call(target.copy_, [source]) for _ in range(8))


def keep_freed_memory() -> None:
    """Has glibc serve every block from its heap, and give none back. This cannot be undone."""
    trim_threshold, most_mappings = -1, -4
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(most_mappings, 0)
    mallopt(trim_threshold, 2**31 - 1)
