"""Reads and writes entries: in the disk cache, and among torch's cache artifacts."""

from __future__ import annotations

import contextlib
import os
import warnings
import zlib

from dynabackend.targets.caching import disk_cache
from dynabackend.torch_api.saving import artifact_folder, record_artifact
from dynabackend_codegen.cache import CHECKSUM_BYTES, checksum, is_private

_PREFIX = "dynabackend-"  # of the keys of artifacts


def load(key: str) -> bytes | None:
    cache = disk_cache()
    if (packed := cache.get(key)) is None and (packed := _shipped(key)) is not None:
        cache.put(key, packed)
    return packed and zlib.decompress(_recorded(key, packed))


def save(key: str, data: bytes) -> None:
    disk_cache().put(key, _recorded(key, zlib.compress(data, 1)))


def _recorded(key: str, packed: bytes) -> bytes:
    record_artifact(_PREFIX + key, checksum(key, packed) + packed)
    return packed


def _shipped(key: str) -> bytes | None:
    """Return the entry if `torch.compiler.load_cache_artifacts` has brought it, undamaged."""
    with contextlib.suppress(OSError):
        for path in artifact_folder(_PREFIX + key).iterdir():
            with path.open("rb") as file:
                status, content = os.fstat(file.fileno()), file.read()
            packed = content[CHECKSUM_BYTES:]
            if not is_private(status):  # it holds code, and torch's folder is in a shared place
                warnings.warn(
                    f"dynabackend is not using the cache artifacts in {path.parents[1]}, since "
                    "other users can write them. Load them under a umask of 022.",
                    stacklevel=1,
                )
            elif content[:CHECKSUM_BYTES] == checksum(key, packed):
                return packed
    return None
