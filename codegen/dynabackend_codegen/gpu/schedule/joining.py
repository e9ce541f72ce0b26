"""Groups independent stages into launches. The programs of one launch divide its stages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from dynabackend_codegen.choices import Choices
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.gpu.schedule.stages import Stage
from dynabackend_codegen.ir.expr import Buffer
from dynabackend_codegen.staging.names import labels

_USUAL_WARPS = 4


@dataclass
class _Launch:
    stages: list[Stage] = field(default_factory=list)
    used: set[Buffer] = field(default_factory=set)
    written: set[Buffer] = field(default_factory=set)


def join(
    stages: Sequence[Stage], machine: Machine, choices: Choices
) -> tuple[tuple[Stage, ...], ...]:
    """Put each stage in the first launch that it can share, after all that it depends on."""
    launches: list[_Launch] = []
    for stage, name in labels(stages, lambda stage: stage.scope.rstrip(".")).items():
        used = {buffer for buffer, _ in stage.accesses}
        written = {store.buffer for store in stage.nest.stores}
        chosen = None
        for launch in reversed(launches):
            if launch.written & used or launch.used & written:
                break
            has_room = len(launch.used | used) <= machine.joined_tensors
            if has_room and _can_share(launch.stages[0], stage):
                chosen = launch
        if chosen is None or not choices.flag(f"{name}.join", True):
            launches.append(chosen := _Launch())
        chosen.stages.append(stage)
        chosen.used |= used
        chosen.written |= written
    return tuple(tuple(launch.stages) for launch in launches)


def _can_share(first: Stage, second: Stage) -> bool:
    """A launch has one number of warps, and the registers and shared memory of its largest part."""
    return not any(stage.pipelining or stage.chunking for stage in (first, second)) and max(
        first.warps, _USUAL_WARPS
    ) == max(second.warps, _USUAL_WARPS)
