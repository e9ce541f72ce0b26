"""Opens the disk cache, unless torch's settings disable caching."""

from __future__ import annotations

import torch

from dynabackend_codegen.cache import DiskCache


def disk_cache() -> DiskCache:
    return DiskCache(limit_bytes=0) if torch.compiler.config.force_disable_caches else DiskCache()
