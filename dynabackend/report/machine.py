"""Describes the machine and the installation, for `python -m dynabackend info`."""

from __future__ import annotations

import importlib.metadata
import platform

import torch

from dynabackend.report.render.text import format_bytes
from dynabackend_codegen.cache import DiskCache
from dynabackend_codegen.cpu.host import native_host

_NOTABLE_FEATURES = ("sse2", "avx2", "fma", "f16c", "avx512f", "avx512bf16", "neon", "sve")


def describe_machine() -> str:
    host, cache = native_host(), DiskCache()
    usage = cache.usage()
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    rows = {
        **{name: _version(name) for name in ("dynabackend", "torch", "llvmlite", "triton")},
        "Python": platform.python_version(),
        "CPU": f"{host.cpu} ({host.triple}), {host.vector_bits}-bit vectors",
        "features": ", ".join(filter(host.has, _NOTABLE_FEATURES)) or "not reported",
        "threads": str(torch.get_num_threads()),
        "GPU": ", ".join(gpus) or "none",
        "cache": f"{cache.directory()}: {usage.entries} entries, {format_bytes(usage.bytes)}",
    }
    return "\n".join(f"{label:<12} {value}" for label, value in rows.items())


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
