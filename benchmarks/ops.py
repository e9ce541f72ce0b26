"""Races each op that has a lowering against eager, alone, and checks its results."""

import fnmatch
import itertools
import random
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.harness.output import command_line, duration, progress, publish, ratio, table
from benchmarks.harness.race import describe, median_seconds
from benchmarks.programs.ops_cases import CASES, LAYOUTS, SIZES, Call, Operands, op_of
from dynabackend.backend import backend
from dynabackend.graph.graph import Route
from dynabackend.ops.registry import LOWERINGS
from dynabackend.pipeline import Compilation
from dynabackend.torch_api.core import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

LEAST_RATIO = 0.9
SHORTEST_JUDGED = 100e-6  # below this, the fixed cost of a compiled call decides
ROUNDS = 3
TURN_SECONDS = 0.004
# The error of a whole result, relative to its norm. The tests hold each element to tighter bounds.
TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
AXES = {
    "size": tuple(SIZES),
    "layout": LAYOUTS,
    "dtype": ("float32", "float64", "bfloat16"),
    "direction": ("forward", "backward"),
    "shapes": ("static", "dynamic"),
}


class Variant(NamedTuple):
    case: str
    size: str = "large"
    layout: str = "contiguous"
    dtype: str = "float32"
    direction: str = "forward"  # "backward" times both passes
    shapes: str = "static"


@dataclass
class Result:
    variant: Variant
    eager: float = 0.0
    ours: float = 0.0
    dynamo: float | None = None  # for a loss: eager's kernels, called through `torch.compile`
    route: str = ""
    failure: str = ""

    @property
    def is_loss(self) -> bool:
        return self.eager > SHORTEST_JUDGED and self.eager < LEAST_RATIO * self.ours

    @property
    def is_our_loss(self) -> bool:
        """Whether it also loses to eager's own kernels behind the fixed cost of `torch.compile`."""
        return self.is_loss and self.dynamo is not None and self.dynamo < LEAST_RATIO * self.ours


def ops_without_a_case() -> list[str]:
    # Tracing and the partitioner insert these two. A program's own call never arrives as either.
    inserted = torch.ops.prims.view_of, torch.ops.aten.value_selecting_reduction_backward
    covered = {*map(op_of, CASES), *inserted}
    ours = (op.overloadpacket for op in LOWERINGS if op.namespace in ("aten", "prims"))
    return sorted({str(op) for op in ours if op not in covered})


def as_function(call: Call) -> tuple[Callable[..., Any], list[Tensor]]:
    """Return a call as a function of its tensors, so that its other arguments stay constants."""
    leaves, structure = tree_flatten((call.args, call.kwargs))
    tensors = {f"x{n}": x.detach() for n, x in enumerate(leaves) if isinstance(x, Tensor)}
    names = [_Source(f"x{n}") if isinstance(x, Tensor) else x for n, x in enumerate(leaves)]
    args, kwargs = tree_unflatten(names, structure)
    arguments = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    source = f"lambda {', '.join(tensors)}: op({', '.join(arguments)})"
    scope = {"op": call.op, "torch": torch, "__name__": __name__}
    return eval(source, scope), list(tensors.values())


class _Source(str):
    __repr__ = str.__str__


def stepper(fn: Callable[..., Any], tensors: list[Tensor]) -> Callable[[], Any]:
    leaves = [x for x in tensors if x.requires_grad]
    seeds: list[Tensor] = []

    def both_passes() -> Any:
        results = [x for x in tree_leaves(fn(*tensors)) if x is not None and x.requires_grad]
        if not seeds:
            torch.manual_seed(1)
            seeds.extend(
                torch.empty_like(x).copy_(torch.randn(x.shape).bfloat16()) for x in results
            )
        return results, torch.autograd.grad(results, leaves, seeds, allow_unused=True)

    return both_passes if leaves else lambda: fn(*tensors)


def check(
    actual: Any, expected: Any, exact: Callable[[], Any], dtype: torch.dtype, has_values: bool
) -> None:
    """Raise unless each result is near eager's, or as near as eager's to the `exact` one."""
    for n, (got, want) in enumerate(zip(tree_leaves(actual), tree_leaves(expected), strict=True)):
        if want is None:
            continue
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            raise ValueError(f"a result is {got.dtype} {got.shape}, not {want.dtype} {want.shape}")
        if not has_values or torch.equal(got, want):
            continue
        if not want.is_floating_point():
            raise ValueError("an integer result differs")
        if not (error := _error(got, want)) <= max(TOLERANCES[want.dtype], TOLERANCES[dtype]):
            truth = tree_leaves(exact())[n]
            if not _error(got, truth) <= 2 * _error(want, truth):
                raise ValueError(f"a result is off by {error:.1e} of its norm")


@torch.no_grad()
def _error(got: Tensor, want: Tensor) -> float:
    is_same = (got == want) | (got.isnan() & want.isnan())
    error = (got - want).where(~is_same, 0).norm(dtype=torch.float64)
    return float(error / want.nan_to_num(0, 0, 0).norm(dtype=torch.float64))


def _in_float64(x: Tensor) -> Tensor:
    return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x


def race(variant: Variant, rounds: int = ROUNDS) -> Result | None:
    """Check and time one variant. Return None if torch itself cannot run it."""
    torch.manual_seed(0)
    dtype = getattr(torch, variant.dtype)
    try:
        fn, tensors = as_function(CASES[variant.case](Operands(*variant[1:3], dtype)))
        if variant.direction == "backward":
            floats = [x.requires_grad_() for x in tensors if x.is_floating_point()]
            if not floats or "_backward" in variant.case or "empty" in variant.case:
                return None
        eager = stepper(fn, tensors)
        expected = tree_map_only(Tensor, Tensor.detach, eager())
        if variant.direction == "backward" and not expected[0]:  # no result has a gradient
            return None
    except (RuntimeError, IndexError, TypeError):
        return None

    compilations: list[Compilation] = []
    is_dynamic = variant.shapes == "dynamic"
    torch.compiler.reset()
    settings = {"options": {"strict": True}, "observer": compilations.append}
    compiled = torch.compile(
        fn,
        backend=lambda graph, examples: backend(graph, examples, **settings),
        dynamic=is_dynamic,
        fullgraph=True,
    )
    ours = stepper(compiled, tensors)
    alone = torch.compile(fn, backend=_unchanged, dynamic=is_dynamic, fullgraph=True)
    floor = stepper(alone, tensors)
    try:
        exact = lambda: stepper(fn, [*map(_in_float64, tensors)])()
        check(ours(), expected, exact, dtype, has_values="empty" not in variant.case)
    except Exception as failure:
        try:
            floor()
        except Exception:  # Dynamo cannot trace it for any backend
            return None
        return Result(variant, failure=describe(failure))
    if "kernels" not in (
        route := _route(compilations)
    ):  # an observer keeps it from running eagerly
        ours = stepper(torch.compile(fn, backend=backend, dynamic=is_dynamic), tensors)
        ours()
    result = Result(variant, *median_seconds([eager, ours], rounds, TURN_SECONDS), route=route)
    if result.is_loss:  # a few calls are easily disturbed
        floor()
        result.eager, result.ours, result.dynamo = median_seconds(
            [eager, ours, floor], 2 * rounds, TURN_SECONDS
        )
    return result


def _unchanged(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    return lambda *args: graph.forward(*args)  # the first call replaces a slower `forward`


def _route(compilations: Sequence[Compilation]) -> str:
    plans = [compilation.plan for compilation in compilations]
    calls = [node for plan in plans for node in plan.graph.calls if node.route is not Route.PYTHON]
    counts = {"kernels": sum(len(plan.launches) for plan in plans), "ATen": len(calls)}
    return " and ".join(name for name, count in counts.items() if count) or "no work"


def _row(result: Result) -> list[str]:
    name = " ".join(result.variant)
    if result.failure:
        return [name, "", "", "", "", result.failure]
    times = duration(result.eager), duration(result.ours), ratio(result.eager / result.ours)
    return [name, *times, ratio(result.dynamo and result.eager / result.dynamo), result.route]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = command_line("benchmarks.ops", __doc__, "ops")
    parser.add_argument("cases", nargs="*", default=["*"], help="names or patterns, as in '*pool*'")
    for axis, values in AXES.items():
        parser.add_argument(f"--{axis}", nargs="+", choices=values, default=values)
    parser.add_argument("--sample", type=int, metavar="N", help="run N variants, chosen at random")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the sample")
    parser.add_argument("--list", action="store_true", help="list the cases, and run none")
    options = parser.parse_args(arguments)
    for pattern in options.cases:
        if not fnmatch.filter(CASES, pattern):
            parser.error(f"no case matches {pattern}")
    names = [name for name in CASES if any(fnmatch.fnmatch(name, p) for p in options.cases)]
    missing = f"Lowered ops with no case: {', '.join(ops_without_a_case()) or 'none'}."
    if options.list:
        print(*names, missing, sep="\n")
        return 0
    variants = [Variant(*v) for v in itertools.product(names, *(vars(options)[a] for a in AXES))]
    if options.sample is not None:
        random.Random(options.seed).shuffle(variants)

    results, start = list[Result](), time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        for result in itertools.islice(filter(None, map(race, variants)), options.sample):
            results.append(result)
            progress("  ".join(_row(result)) + "  LOSS" * result.is_our_loss)
    bad = [result for result in results if result.failure or result.is_loss]
    summary = (
        f"{len(results)} variants ran in {duration(time.perf_counter() - start)}. "
        f"{sum(bool(result.failure) for result in results)} failed, and "
        f"{sum(result.is_loss for result in results)} that take eager over "
        f"{duration(SHORTEST_JUDGED)} ran under {ratio(LEAST_RATIO)}. Of those, "
        f"{sum(result.is_our_loss for result in results)} also ran under {ratio(LEAST_RATIO)} of "
        "Dynamo alone, which calls eager's kernels."
    )
    header = ["variant", "eager", "dynabackend", "speed-up", "Dynamo alone", "route"]
    sections = [summary, *([table(header, [*map(_row, bad)])] if bad else []), missing]
    publish(options.output, "Each op alone", sections, {"results": [*map(asdict, results)]})
    return int(any(result.failure or result.is_our_loss for result in results))


if __name__ == "__main__":
    sys.exit(main())
