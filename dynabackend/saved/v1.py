"""Writes and reads format 1. Its members, and the fields that are read here, are fixed for good.

    version             the number, as text
    function.json       the options, the version of torch, and what the programs were built for
    trace.json          how to call the graphs
    eager.json          Dynamo's graph, for second derivatives and overlapping arguments
    ROLE.json           each ATen graph (`caching/graph_format.py`)
    wrappers.pickle     AOTAutograd's wrappers, unless the call is direct
    ROLE/N.pickle       each program with its kernels

A graph may call our `complex_*` ops, and its nodes may have the note `dynabackend_replicated`.
Both keep their meaning, as do the names of options and modes. The `overlap_test` is Python source
over the arguments `a0, a1, ...`, `math` and `torch`.
"""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any, NamedTuple

import torch

from dynabackend.caching.graph_format import StoredGraph
from dynabackend.calling.direct import DirectCall
from dynabackend.calling.replay import JointSummary
from dynabackend.calling.wrapping import Calling, Captured


class Contents(NamedTuple):
    options: dict[str, Any]
    torch_version: str
    captured: Captured
    eager: bytes | None  # Dynamo's graph as text
    programs: dict[str, tuple[str | None, list[bytes]]]  # by role: their code key, and each pickled


def write(contents: Contents) -> dict[str, bytes]:
    options, version, captured, eager, programs = contents
    assert captured.calling
    graphs = {role: [x.frozen, x.has_symbols, x.hints] for role, x in captured.graphs.items()}
    trace = {"calling": asdict(captured.calling) | {"is_repeatable": False}, "graphs": graphs}
    built = {role: [key, len(dumped)] for role, (key, dumped) in programs.items()}
    function = {"options": options, "torch": version, "programs": built}
    members = {
        "function.json": json.dumps(function).encode(),
        "trace.json": json.dumps(trace, default=_plain).encode(),
        "eager.json": eager,
        "wrappers.pickle": captured.wrappers,
    }
    for role, graph in captured.graphs.items():
        members[f"{role}.json"] = graph.text.encode()
        members |= {f"{role}/{n}.pickle": data for n, data in enumerate(programs[role][1])}
    return {name: data for name, data in members.items() if data}


def _plain(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value).removeprefix("torch.")


def read(members: dict[str, bytes]) -> Contents:
    function, trace = json.loads(members["function.json"]), json.loads(members["trace.json"])
    written = trace["calling"]
    calling = Calling(
        mutated=written["mutated"],
        overlaps=[*map(tuple, written["overlaps"])],
        is_static=written["is_static"],
        direct=written["direct"] and DirectCall(*written["direct"]),
        overlap_test=written["overlap_test"],
        joint=written["joint"] and _joint(written["joint"]),
    )
    graphs = {
        role: StoredGraph(role, frozen, has_symbols, members[f"{role}.json"].decode(), hints)
        for role, (frozen, has_symbols, hints) in trace["graphs"].items()
    }
    captured = Captured(graphs, calling, None if calling.direct else members["wrappers.pickle"])
    programs = {
        role: (key, [members[f"{role}/{n}.pickle"] for n in range(count)])
        for role, (key, count) in function["programs"].items()
    }
    eager = members.get("eager.json")
    return Contents(function["options"], function["torch"], captured, eager, programs)


def _joint(written: dict[str, Any]) -> JointSummary:
    converted: dict[str, Any] = {
        "device_types": set(written["device_types"]),
        "random_devices": [*map(torch.device, written["random_devices"])],
        "tangent_types": [
            (getattr(torch, x), torch.device(y)) for x, y in written["tangent_types"]
        ],
    }
    return JointSummary(**written | converted)
