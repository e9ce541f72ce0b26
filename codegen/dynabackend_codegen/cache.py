"""A disk cache of bytes, private to the user. Whatever goes wrong with it costs only a miss."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import os
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

DEFAULT_LIMIT_BYTES = 512 << 20
# Each shard keeps to its share of the limit, so a write never has to list the whole cache.
SHARDS = 64
# A large entry is cut into pieces for successive shards, each a part of what a shard may hold.
_PIECES_IN_A_SHARD = 4
_SUFFIX, _LATER_PIECE = ".entry", "+"
CHECKSUM_BYTES = hashlib.sha256().digest_size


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
        self._piece_bytes = self._shard_bytes // _PIECES_IN_A_SHARD

    def directory(self) -> Path:
        return self._root

    def get(self, key: str) -> bytes | None:
        pieces: dict[Path, bytes] = {}
        try:
            if not (self._piece_bytes and self._is_trusted(self._root)):
                return None
            for path in self._paths(key):
                with path.open("rb") as file:
                    # Entries hold code that will run, so ask about the very file that was opened.
                    if not is_private(os.fstat(file.fileno())):
                        return None
                    pieces[path] = file.read()
                if len(pieces[path]) < self._piece_bytes:
                    break
        except OSError:
            return None
        content = b"".join(pieces.values())
        data = content[CHECKSUM_BYTES:]
        if content[:CHECKSUM_BYTES] != checksum(key, data):
            return None
        with contextlib.suppress(OSError):
            for path in pieces:
                os.utime(path)
        return data

    def put(self, key: str, data: bytes) -> None:
        if not self._piece_bytes:
            return
        content, size = checksum(key, data) + data, self._piece_bytes
        if len(content) >= size * _PIECES_IN_A_SHARD * SHARDS:
            message = f"dynabackend cannot cache {len(data)} bytes, which exceed its cache's limit."
            warnings.warn(message, stacklevel=1)
            return
        with contextlib.suppress(OSError):
            # The last piece is always short, which marks it as the last.
            for start, path in zip(
                range(0, len(content) + 1, size), self._paths(key), strict=False
            ):
                for folder in (self._root, path.parent):
                    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                    if not self._is_trusted(folder):
                        return
                _write_atomically(path, content[start : start + size])
                self._trim(path.parent)

    def usage(self) -> Usage:
        files = _entries(self._shards())
        firsts = [path for path in files if _LATER_PIECE not in path.name]
        return Usage(len(firsts), sum(status.st_size for status in files.values()))

    def clear(self) -> None:
        """Removes every entry, and nothing else that the directory may hold."""
        for path in _entries(self._shards()):
            path.unlink(missing_ok=True)

    def _shards(self) -> list[Path]:
        return [self._root / f"{number:02x}" for number in range(SHARDS)]

    def _paths(self, key: str) -> Iterator[Path]:
        """Yield the file of each piece that the entry may have."""
        digest = checksum(key, b"")
        for number in itertools.count():
            name = f"{digest.hex()}{_LATER_PIECE}{number}" if number else digest.hex()
            yield self._root / f"{(digest[0] + number) % SHARDS:02x}" / (name + _SUFFIX)

    def _is_trusted(self, folder: Path) -> bool:
        if is_private(folder.stat()):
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


@functools.cache
def source_digest(package_folder: str) -> str:
    """Return a digest of a package's code, for the keys of entries that depend on it."""
    hasher = hashlib.sha256()
    for folder, subfolders, names in os.walk(package_folder):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith((".py", ".pyc"))):
            with open(f"{folder}/{name}", "rb", buffering=0) as file:
                hasher.update(name.encode() + file.read())
    return hasher.hexdigest()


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


def is_private(status: os.stat_result) -> bool:
    if sys.platform == "win32":  # access lists, not modes, protect a user's profile there
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass") + b"\0" + data).digest()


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
