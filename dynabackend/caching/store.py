"""Reads and writes entries: in the disk cache, and among torch's cache artifacts."""

from __future__ import annotations

import contextlib
import hashlib
import os
import zlib

from dynabackend.targets.caching import disk_cache
from dynabackend.torch_api.saving import artifact_folder, record_artifact

_CHECKSUM_BYTES = hashlib.sha256().digest_size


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
    record_artifact(_artifact_key(key), _checksum(key, packed) + packed)


def _shipped(key: str) -> bytes | None:
    """Return the entry if `torch.compiler.load_cache_artifacts` has brought it, undamaged."""
    with contextlib.suppress(OSError):
        for path in artifact_folder(_artifact_key(key)).iterdir():
            with path.open("rb") as file:
                # Entries hold code that will run, and torch's folder is in a shared place.
                status = os.fstat(file.fileno())
                is_ours = not hasattr(os, "geteuid") or (
                    status.st_uid == os.geteuid() and not status.st_mode & 0o002
                )
                checksum, packed = file.read(_CHECKSUM_BYTES), file.read()
            if is_ours and checksum == _checksum(key, packed):
                return packed
    return None


def _artifact_key(key: str) -> str:
    return f"dynabackend-{key}"


def _checksum(key: str, packed: bytes) -> bytes:
    return hashlib.sha256(key.encode() + packed).digest()
