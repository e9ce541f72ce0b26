"""A disk cache of bytes, private to the user. Whatever goes wrong with it costs only a miss."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

DEFAULT_LIMIT_BYTES = 512 << 20
# Each shard keeps to its share of the limit, so a write never has to list the whole cache.
SHARDS = 64
_SUFFIX = ".entry"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class Usage(NamedTuple):
    entries: int
    bytes: int


class DiskCache:
    """Entries are written atomically, checked when read, and dropped least recently used first.

    With a limit of 0 bytes, nothing is read or written.
    """

    def __init__(self, directory: Path | None = None, limit_bytes: int = DEFAULT_LIMIT_BYTES):
        self._root = directory or _default_directory()
        self._shard_bytes = limit_bytes // SHARDS

    def directory(self) -> Path:
        return self._root

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            if not (self._shard_bytes and self._is_trusted(self._root)):
                return None
            with path.open("rb") as file:
                # Entries hold code that will run, so ask about the very file that was opened.
                if not _is_private(os.fstat(file.fileno())):
                    return None
                checksum, data = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        if checksum != _checksum(path, data):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return data

    def put(self, key: str, data: bytes) -> None:
        path = self._path(key)
        if _CHECKSUM_BYTES + len(data) > self._shard_bytes:
            return
        with contextlib.suppress(OSError):
            for folder in (self._root, path.parent):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                if not self._is_trusted(folder):
                    return
            _write_atomically(path, _checksum(path, data) + data)
            self._trim(path.parent)

    def usage(self) -> Usage:
        files = _entries(self._shards())
        return Usage(len(files), sum(status.st_size for status in files.values()))

    def clear(self) -> None:
        """Removes every entry, and nothing else that the directory may hold."""
        for path in _entries(self._shards()):
            path.unlink(missing_ok=True)

    def _shards(self) -> list[Path]:
        return [self._root / f"{number:02x}" for number in range(SHARDS)]

    def _path(self, key: str) -> Path:
        digest = hashlib.sha256(key.encode(errors="surrogatepass")).digest()
        return self._root / f"{digest[0] % SHARDS:02x}" / (digest.hex() + _SUFFIX)

    def _is_trusted(self, folder: Path) -> bool:
        if _is_private(folder.stat()):
            return True
        warnings.warn(
            f"dynabackend is not using its cache in {self._root}, since other users can write "
            "there. Run `chmod -R go-w` on it, or set DYNABACKEND_CACHE_DIR to a directory of "
            "your own.",
            stacklevel=1,
        )
        return False

    def _trim(self, shard: Path) -> None:
        files = _entries([shard])
        excess = sum(status.st_size for status in files.values()) - self._shard_bytes
        for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
            if excess <= 0:
                break
            path.unlink(missing_ok=True)
            excess -= files[path].st_size


def _default_directory() -> Path:
    if chosen := os.environ.get("DYNABACKEND_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    elif sys.platform == "darwin":
        base = "~/Library/Caches"
    else:
        base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(base), "dynabackend")


def _is_private(status: os.stat_result) -> bool:
    if sys.platform == "win32":  # access lists, not modes, protect a user's profile there
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def _write_atomically(path: Path, content: bytes) -> None:
    # Named like an entry, so that what a killed writer leaves is counted and trimmed like one.
    descriptor, draft = tempfile.mkstemp(_SUFFIX, "draft-", path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _entries(shards: Iterable[Path]) -> dict[Path, os.stat_result]:
    found = {}
    for shard in shards:
        for path in shard.glob(f"*{_SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):  # another process has just removed it
                found[path] = path.stat()
    return found
