"""The zip archive that is our part of a saved function, and what any version of it holds."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from dynabackend.caching.programs import StoredGraph
from dynabackend.caching.records import Parts
from dynabackend.calling.wrapping import Calling


@dataclass(frozen=True)
class Contents:
    """What the reader of a version makes of the members, in today's types."""

    options: dict[str, Any]
    torch_version: str
    calling: Calling
    graphs: dict[str, StoredGraph]  # by role
    wrappers: bytes | None  # AOTAutograd's, pickled
    eager: bytes | None  # Dynamo's graph as text
    programs: dict[str, tuple[str | None, list[bytes]]]  # by role: their code key, and each pickled


def pack(version: int, parts: Parts) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in {"version": str(version).encode(), **parts}.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def unpack(data: bytes) -> tuple[int, Parts]:
    with reporting_damage(), zipfile.ZipFile(io.BytesIO(data)) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
        # Members have checksums, but their list has none. Its length is in the last record.
        if len(parts) != int.from_bytes(data[-12:-10], "little"):
            raise ValueError("members are missing")
        return int(parts["version"]), parts


@contextmanager
def reporting_damage() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each kind of damage has an exception of its own
        raise RuntimeError(
            f"dynabackend: the saved function is truncated or damaged ({error!r}). Save it again."
        ) from None
