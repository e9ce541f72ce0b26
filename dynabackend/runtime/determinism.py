"""Follows `torch.use_deterministic_algorithms` when it is turned on after a graph was compiled.

Dynamo guards only forward passes on the setting, and `compile_graph` does not use Dynamo.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from dynabackend.ops.movement.determinism import depends_on_order
from dynabackend.planning.plan import Launch
from dynabackend.runtime.program import Run
from dynabackend.targets.target import Target


def unless_deterministic(run: Run, targets: Mapping[Launch, Target], otherwise: Run) -> Run:
    """If `run` has writes that race, send the calls that are made under the setting elsewhere."""
    racing = [launch for launch, target in targets.items() if target.machine.writes_race]
    stores = (store for launch in racing for nest in launch.kernel.nests for store in nest.stores)
    if not any(map(depends_on_order, stores)):
        return run

    def guarded(args: list[Any]) -> Any:
        return otherwise(args) if torch.are_deterministic_algorithms_enabled() else run(args)

    return guarded
