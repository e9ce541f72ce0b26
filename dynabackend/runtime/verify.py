"""Implements the `verify` option, which compares each kernel with ATen on the same inputs."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dynabackend.errors import VerificationError
from dynabackend.graph.graph import Node, tensors_in
from dynabackend.graph.source_lines import source_lines
from dynabackend.graph.values import Tensor
from dynabackend.options import Options
from dynabackend.planning.plan import Launch, Plan
from dynabackend.runtime.replay import PRELUDE, Replay, producers_and_results, run_jittered
from dynabackend.targets.memory import private_copy

# A difference counts as rounding if, with this margin, some jittered run moves the element as far.
_MARGIN = 8
_JITTERED_RUNS = 64

_SCRIPT = '''"""Compares one compiled region with ATen, on the inputs of the call that failed."""

from pathlib import Path
{prelude}

{region}

inputs = torch.load(Path(__file__).with_name("inputs.pt"))
compiled = torch.compile(region, backend="dynabackend", dynamic={dynamic}, options={options})
torch.testing.assert_close(compiled(*inputs), region(*inputs), equal_nan=True)
print("On its own, the region agrees with ATen.")
'''


class Verifier:
    def __init__(self, plan: Plan, role: str, options: Options) -> None:
        self._plan = plan
        self._role = role
        self._options = options
        self._producers, self._results = producers_and_results(plan.graph)
        self._new_values: dict[Tensor, Tensor] = {
            destination: value for value, destination in plan.destinations.items()
        }

    def before(self, launch: Launch, name_of: Callable[[Tensor], str]) -> Callable[..., Any]:
        """Return a function that makes a launch's check from the variables just before it."""
        graph, steps = self._plan.graph, self._plan.steps
        names = {x: name_of(x) for x in tensors_in([graph.inputs, [*graph.constants]])}
        for step in steps[: steps.index(launch)]:
            if isinstance(step, Node):
                names |= {tensor: name_of(tensor) for tensor in tensors_in(step.result)}
            for tensor in step.written if isinstance(step, Launch) else ():
                names[self._new_values.get(tensor, tensor)] = name_of(tensor)
        written = {self._new_values.get(t, t): name_of(t) for t in launch.written}
        return functools.partial(self._prepare, launch, names, written)

    def _prepare(
        self,
        launch: Launch,
        names: Mapping[Tensor, str],
        written: Mapping[Tensor, str],
        variables: Mapping[str, Any],
    ) -> Callable[[], None]:
        stored = {tensor: variables[name] for tensor, name in names.items() if name in variables}
        overwritten = variables["overwritten"]  # the old elements of the inputs updated so far
        for tensor in stored.keys() & launch.written:
            overwritten[tensor] = private_copy(stored[tensor].detach())
        replay, results = Replay(self._producers, stored | overwritten, variables), []
        # What is only a part of an op has no counterpart. The kernel that ends the op checks it.
        for tensor in (tensor for tensor in written if tensor in self._results):
            replay.add_result(self._results[tensor])
            window = replay.window(self._results[tensor], variables[written[tensor]].detach())
            results.append((tensor, window))
        return functools.partial(self._check, launch, replay, results)

    def _check(
        self, launch: Launch, replay: Replay, results: list[tuple[Tensor, torch.Tensor]]
    ) -> None:
        if not results:
            return
        function = replay.function()
        expected = function(*replay.inputs)
        gaps = gaps_beyond_rounding([x for _, x in results], expected, function, replay.inputs)
        for (tensor, actual), want, gap in zip(results, expected, gaps, strict=True):
            if gap.any():
                worst = tuple(map(int, torch.unravel_index(gap.argmax(), gap.shape)))
                finding = (
                    f"{int(gap.count_nonzero())} of {gap.numel()} elements of the result of "
                    f"{tensor.origin.op_name} differ by more than rounding explains. At "
                    f"{list(worst)} it gives {actual[worst].item()}, and ATen {want[worst].item()}."
                )
                raise VerificationError(self._message(launch, replay, finding))

    def _message(self, launch: Launch, replay: Replay, finding: str) -> str:
        number = self._plan.launches.index(launch) + 1
        lines = [
            f"dynabackend: kernel {number} of the {self._role} graph ({', '.join(launch.ops)}) is "
            "the first that differs from ATen.",
            finding,
            *(f"  {line}" for line in source_lines(launch.nodes)),
        ]
        try:
            lines.append(f"To reproduce it: python {self._write_script(launch, replay)}")
        except OSError as error:
            lines.append(f"No script could be written to reproduce it: {error}")
        return "\n".join(lines)

    def _write_script(self, launch: Launch, replay: Replay) -> Path:
        options = replace(self._options, verify=False, strict=True).changed
        script = Path(tempfile.mkdtemp(prefix="dynabackend-verify-"), "reproduce.py")
        torch.save([*map(private_copy, replay.inputs)], script.with_name("inputs.pt"))
        settings = {"dynamic": bool(launch.sizes), "options": options}
        script.write_text(_SCRIPT.format(prelude=PRELUDE, region=replay.source, **settings))
        return script


def gaps_beyond_rounding(
    actual: Sequence[torch.Tensor],
    expected: Sequence[torch.Tensor],
    function: Callable[..., list[torch.Tensor]],
    inputs: Sequence[torch.Tensor],
    runs: int = _JITTERED_RUNS,
) -> list[torch.Tensor]:
    """Return each result's errors, with 0 where rounding can move `function`'s result as far."""
    gaps = [_gap(got, want) for got, want in zip(actual, expected, strict=True)]
    for gap, want in zip(gaps, expected, strict=True):
        gap.masked_fill_(gap <= _absolute_tolerance(want), 0)
    for seed in range(runs):
        if not any(gap.any() for gap in gaps):
            break
        with contextlib.suppress(RuntimeError, IndexError):  # jitter moved an index too far
            moved = run_jittered(function, inputs, seed)
            for gap, other, want in zip(gaps, moved, expected, strict=True):
                reach = _MARGIN * _gap(other, want)
                gap.masked_fill_(gap <= reach if want.is_floating_point() else reach > 0, 0)
    return gaps


def _gap(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Return the elementwise error: zero for equal values, and infinite if only one is a number."""
    is_same = (actual == expected) | (actual.isnan() & expected.isnan())
    gap = (actual.double() - expected.double()).abs().nan_to_num(torch.inf, torch.inf)
    return (gap if expected.is_floating_point() else gap.clamp(min=1)).masked_fill(is_same, 0)


def _absolute_tolerance(expected: torch.Tensor) -> float:
    """Return the absolute error to allow in a result, for values near zero.

    ATen's own errors there are not always relative: its GELU adds 1 to an erf near -1.
    """
    if not (expected.is_floating_point() and expected.numel()):
        return 0.0
    scale = min(float(expected.nan_to_num().abs().max()), 1.0)
    epsilon = torch.finfo(torch.promote_types(expected.dtype, torch.float32)).eps
    return max(_MARGIN * epsilon * scale, torch.finfo(expected.dtype).tiny)
