"""Reads and writes entries: in the disk cache, and among torch's cache artifacts."""

from __future__ import annotations

import contextlib
import os
import warnings
import zlib

from dynabackend.targets.caching import disk_cache
from dynabackend.torch_api.saving import artifact_folder, record_artifact
from dynabackend_codegen.cache import CHECKSUM_BYTES, checksum, is_private


def load(key: str) -> bytes | None:
    cache = disk_cache()
    packed = cache.get(key)
    if packed is None and (packed := _shipped(key)) is not None:
        cache.put(key, packed)
    if packed is None:
        return None
    _record(key, packed)
    return zlib.decompress(packed)


def save(key: str, data: bytes) -> None:
    packed = zlib.compress(data, 1)
    disk_cache().put(key, packed)
    _record(key, packed)


def _record(key: str, packed: bytes) -> None:
    record_artifact(_artifact_key(key), checksum(key, packed) + packed)


def _shipped(key: str) -> bytes | None:
    """Return the entry if `torch.compiler.load_cache_artifacts` has brought it, undamaged."""
    with contextlib.suppress(OSError):
        for path in artifact_folder(_artifact_key(key)).iterdir():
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


def _artifact_key(key: str) -> str:
    return f"dynabackend-{key}"
