"""Times a few CPU schedules under `mode="max-autotune"`, and remembers the fastest."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from dynabackend.graph.values import Tensor
from dynabackend.planning.plan import Launch
from dynabackend.targets.caching import disk_cache
from dynabackend.targets.target import CompiledKernel
from dynabackend_codegen.choices import Choices, IllegalChoice, Policy, Supplied, by_cost
from dynabackend_codegen.cpu.jit import COMPILER

Kernel = TypeVar("Kernel", bound=CompiledKernel)

_MOST_TRIALS = 12
_TRIAL_SECONDS = 0.02
_SHORTEST_TUNED = 20e-6  # the time of a shorter kernel is mostly that of its launch
_LEAST_GAIN = 1.03  # a smaller one is likely to be noise
_KINDS = ("lanes", "tile", "prefetch", "copies", "order")  # of choices, the weightiest first


def fastest(launch: Launch, load: Callable[[Policy], Kernel], target: str) -> Kernel:
    """Return the fastest kernel that `load` gives. `target` names all else that it depends on."""
    cache, key = disk_cache(), f"tuned {COMPILER} {target} {launch.fingerprint}"
    if (remembered := cache.get(key)) is not None:
        return load(Supplied(json.loads(remembered)))
    best, env = load(by_cost), launch.tensors[0].env
    if env.data_dependent:  # made-up sizes might not fit together
        return best
    tensors = [*map(_made_up, launch.tensors)]
    sizes: Any = [*map(env.hint, launch.sizes)]

    def seconds(kernel: Kernel) -> float:
        least, end = math.inf, time.perf_counter() + _TRIAL_SECONDS
        for count in range(100):
            start = time.perf_counter()
            kernel.run(tensors, sizes, [1.0] * len(launch.scalars))
            least = min(least, time.perf_counter() - start)
            if count and start > end:
                break
        return least

    values: dict[str, str] = {}
    choices = best.schedule.choices  # type: ignore[attr-defined]
    changes = list(_neighbours(choices)) if seconds(best) > _SHORTEST_TUNED else []
    for name, value in changes[:_MOST_TRIALS]:
        try:
            trial = load(Supplied(values | {name: value}))
        except IllegalChoice:  # an earlier change has ruled it out
            continue
        if seconds(trial) * _LEAST_GAIN < seconds(best):
            best, values = trial, values | {name: value}
    cache.put(key, json.dumps(values).encode())
    return best


def _neighbours(choices: Choices) -> Iterator[tuple[str, str]]:
    """Yield each choice's values that lie next to the one that was taken."""
    for kind in _KINDS:
        for name, value in choices.made.items():
            legal = list(choices.legal[name]()) if kind in name.split(".") else []
            if value in legal and not (kind == "tile" and value == 1):
                place = legal.index(value)
                nearby = legal[max(place - 1, 0) : place + 2]
                yield from (
                    (name, str(other)) for other in nearby if other != value and other != ()
                )


def _made_up(tensor: Tensor) -> torch.Tensor:
    """Return memory for a kernel's operand: floats near 1, and integers that are valid indices."""
    shape, strides = (
        [tensor.env.hint(n) or 0 for n in sizes] for sizes in (tensor.shape, tensor.strides)
    )
    length = 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True))
    if tensor.dtype.is_floating_point:
        return torch.linspace(0.5, 1, length, dtype=tensor.dtype, device="cpu")
    return torch.zeros(length, dtype=tensor.dtype, device="cpu")
