"""Follows `torch.use_deterministic_algorithms` when it is turned on after a graph was compiled.

Dynamo guards only forward passes on the setting, and `compile_graph` does not use Dynamo.
"""

from __future__ import annotations

from typing import Any

import torch

from dynabackend.fusion.plan import Plan
from dynabackend.ops.determinism import depends_on_order
from dynabackend.options import Options
from dynabackend.runtime.program import Run


def unless_deterministic(run: Run, plan: Plan, options: Options, otherwise: Run) -> Run:
    """If `run` has writes that race, calls made under the setting go to `otherwise` instead."""
    on_gpu = [x for x in plan.launches if options.generator_for(x.device.type) == "gpu"]
    stores = (store for launch in on_gpu for nest in launch.kernel.nests for store in nest.stores)
    if not any(map(depends_on_order, stores)):
        return run

    def guarded(args: list[Any]) -> Any:
        return otherwise(args) if torch.are_deterministic_algorithms_enabled() else run(args)

    return guarded
