"""The lines of the user's program that nodes came from."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable
from typing import NamedTuple

import torch

from dynabackend.graph.graph import Node

_FRAME = re.compile(r'File "(.+)", line (\d+), in .*(?:\n {4}(.*))?')
_TORCH_DIRECTORY = os.path.dirname(torch.__file__) + os.sep


class SourceLine(NamedTuple):
    file: str
    number: int
    text: str

    def __str__(self) -> str:
        line = f"{_as_imported(self.file)}:{self.number}  {self.text}".rstrip()
        return "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)


def _as_imported(file: str) -> str:
    """Return a file's path from the folder on `sys.path` that holds it, or else all of it."""
    folders = (os.path.join(os.path.abspath(folder), "") for folder in sys.path)
    return min((file.removeprefix(folder) for folder in folders), key=len, default=file)


def users_line(stack: Iterable[SourceLine]) -> SourceLine | None:
    """Find the innermost frame outside torch, or the innermost of all if there is none."""
    frames = list(stack)
    own = [frame for frame in frames if not frame.file.startswith(_TORCH_DIRECTORY)]
    return (own or frames)[-1] if frames else None


def source_lines(nodes: Iterable[Node]) -> list[SourceLine]:
    """Return the distinct source lines of the nodes, in the nodes' order."""
    stacks = (_FRAME.findall(trace) for trace in dict.fromkeys(n.stack_trace or "" for n in nodes))
    lines = (
        users_line(SourceLine(file, int(number), text.strip()) for file, number, text in stack)
        for stack in stacks
    )
    return list(dict.fromkeys(filter(None, lines)))
