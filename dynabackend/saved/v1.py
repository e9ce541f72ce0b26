"""Reads format 1. Its members and records are fixed for good; only the conversion may change.

    version             the number, as text
    function.json       the options, the version of torch, and what the programs were built for
    trace.json          how to call the graphs: the records below
    eager.json          Dynamo's graph, for second derivatives and overlapping arguments
    ROLE.json           each ATen graph (`caching/graph_format.py`)
    wrappers.pickle     AOTAutograd's wrappers, unless the call is direct
    ROLE/N.pickle       each program with its kernels

A graph may call our `complex_*` ops, and its nodes may have the note `dynabackend_replicated`.
Both keep their meaning, as do the names of options and modes.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

import torch

from dynabackend.caching.programs import StoredGraph
from dynabackend.caching.records import Parts
from dynabackend.calling.direct import DirectCall
from dynabackend.calling.summary import JointSummary
from dynabackend.calling.wrapping import Calling
from dynabackend.saved.archive import Contents


class _Calling(NamedTuple):
    mutated: list[int]
    overlaps: list[list[Any]]
    is_static: bool
    is_repeatable: bool
    direct: list[Any] | None  # a `_Direct`
    overlap_test: str | None  # Python source over the arguments `a0, a1, ...`, `math` and `torch`
    joint: dict[str, Any] | None  # a `_Joint`


class _Direct(NamedTuple):
    input_count: int
    versioned: list[int]
    varying_dims: list[list[int]]


class _Joint(NamedTuple):
    is_read: list[bool]
    is_saved: list[bool]
    device_types: list[str]
    random_devices: list[str]
    has_effects: bool
    forward_bytes: int
    tangent_types: list[tuple[str, str]]  # the names of a dtype and of a device
    tangents_behind: list[int]


def read(parts: Parts) -> Contents:
    function, trace = json.loads(parts["function.json"]), json.loads(parts["trace.json"])
    calling = _Calling(**trace["calling"])
    return Contents(
        options=function["options"],
        torch_version=function["torch"],
        calling=_converted(calling),
        graphs={
            role: StoredGraph(role, frozen, has_symbols, parts[f"{role}.json"].decode(), hints)
            for role, (frozen, has_symbols, hints) in trace["graphs"].items()
        },
        wrappers=None if calling.direct else parts["wrappers.pickle"],
        eager=parts.get("eager.json"),
        programs={
            role: (key, [parts[f"{role}/{n}.pickle"] for n in range(count)])
            for role, (key, count) in function["programs"].items()
        },
    )


def _converted(calling: _Calling) -> Calling:
    direct = _Direct(*calling.direct) if calling.direct else None
    joint = _Joint(**calling.joint) if calling.joint else None
    return Calling(
        mutated=calling.mutated,
        overlaps=[*map(tuple, calling.overlaps)],
        is_static=calling.is_static,
        is_repeatable=calling.is_repeatable,
        direct=direct and DirectCall(direct.input_count, direct.versioned, direct.varying_dims),
        overlap_test=calling.overlap_test,
        joint=joint
        and JointSummary(
            is_read=joint.is_read,
            is_saved=joint.is_saved,
            device_types=set(joint.device_types),
            random_devices=[*map(torch.device, joint.random_devices)],
            has_effects=joint.has_effects,
            forward_bytes=joint.forward_bytes,
            tangent_types=[(getattr(torch, x), torch.device(at)) for x, at in joint.tangent_types],
            tangents_behind=joint.tangents_behind,
        ),
    )
