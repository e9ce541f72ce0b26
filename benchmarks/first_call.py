"""How long the first call takes in a fresh process, against backends that generate no code.

`backend="eager"` is Dynamo alone, and aot_eager adds AOTAutograd's tracing. The clock starts once
torch and Dynamo are imported and the model is built, and so it includes importing the backend.
"""

import compileall
import importlib
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import dynabackend
import dynabackend_codegen
from benchmarks.harness.contestants import CONTESTANTS, Contestant
from benchmarks.harness.isolation import in_fresh_process
from benchmarks.harness.output import command_line, duration, progress, publish, ratio, table
from benchmarks.harness.step import Step, modules_of
from benchmarks.workloads import Program, Workload, select

DYNAMO, TRACING, OURS = "Dynamo alone", "aot_eager", "dynabackend"
DEFAULT_WORKLOADS = ("bias_gelu", "softmax", "gaussian_matvec", "models", "decoder_layer")
DEFAULT_NODES = (1_000, 10_000)
# Inductor keeps its precompiled headers in the temporary directory, outside its cache.
CACHE_VARIABLES = ("DYNABACKEND_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")

UNARY = (torch.tanh, torch.sigmoid, torch.relu, torch.sin, torch.abs, torch.neg)
BINARY = (torch.add, torch.sub, torch.mul, torch.maximum)
NODES_PER_BLOCK = 10


def long_graph(nodes: int) -> Program:
    """Blocks of elementwise ops, a reduction and a matrix product, few of them alike."""
    choose = random.Random(0).choice
    blocks = [
        (choose(UNARY), choose(BINARY), choose(UNARY), choose(BINARY))
        for _ in range(nodes // NODES_PER_BLOCK)
    ]

    def fn(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        for first, second, third, fourth in blocks:
            y = fourth(third(second(first(x), bias)), x)
            x = (y * (y.square().mean(-1, keepdim=True) + 1e-6).rsqrt()) @ weight
        return x

    return fn, (torch.randn(64, 128), torch.randn(128, 128) / 128**0.5, torch.randn(128))


def time_first_call(name: str, workload: Workload, saves_to: Path | None = None) -> float:
    contestant = Contestant(name, "eager") if name == DYNAMO else CONTESTANTS[name]
    program = workload.build()
    start = time.perf_counter()
    with torch.set_grad_enabled(workload.trains), contestant.first_call():
        Step(program, workload.trains, contestant.compile).results()
        seconds = time.perf_counter() - start
        if saves_to:
            save(program, contestant, saves_to)
    return seconds


def modules_by_name(program: Program) -> dict[str, torch.nn.Module]:
    return {f"module {n}": module for n, module in enumerate(modules_of(program[0]))}


def save(program: Program, contestant: Contestant, path: Path) -> None:
    fn, args = program
    torch._dynamo.config.enable_aot_compile = True  # it is off in torch 2.11
    options = dict(contestant.options)
    backend = importlib.import_module("dynabackend.backend").backend
    call = (lambda *args: fn(*args)) if isinstance(fn, torch.nn.Module) else fn
    compiled = torch.compile(call, backend=backend, fullgraph=True, dynamic=False, options=options)
    compiled.aot_compile((args, {})).save_compiled_function(str(path), modules_by_name(program))


def time_loading(workload: Workload, path: Path) -> float:
    program = workload.build()

    def load(_: object) -> Callable[..., Any]:
        with path.open("rb") as file:
            return torch.compiler.load_compiled_function(file, external_data=modules)

    modules, start = modules_by_name(program), time.perf_counter()
    with torch.set_grad_enabled(workload.trains):
        Step(program, workload.trains, load).results()
    return time.perf_counter() - start


def measure(workload: Workload, names: Sequence[str], repeats: int) -> dict[str, float]:
    """Median seconds by column. A warm run is a second process on the cold run's caches.

    A saved function is loaded with empty caches.
    """
    times: dict[str, list[float]] = {}

    def run(column: str, caches: str, *call: Any) -> None:
        seconds = in_fresh_process(*call, environment=dict.fromkeys(CACHE_VARIABLES, caches))
        times.setdefault(column, []).append(seconds)
        progress(f" {column} {duration(seconds)};", end="")

    progress(f"{workload.name}:", end="")
    for name in [DYNAMO, TRACING, *names] * repeats:
        with tempfile.TemporaryDirectory() as caches, tempfile.TemporaryDirectory() as empty:
            if name in (DYNAMO, TRACING):
                run(name, caches, time_first_call, name, workload)
                continue
            file = Path(caches, "function") if name == OURS else None
            run(f"{name}, cold", caches, time_first_call, name, workload)
            run(f"{name}, warm", caches, time_first_call, name, workload, file)
            if file:
                run(f"{name}, saved", empty, time_loading, workload, file)
    progress("")
    return {column: statistics.median(each) for column, each in times.items()}


def cell(times: Mapping[str, float], column: str) -> str:
    if column in (DYNAMO, TRACING):
        return duration(times[column])
    baseline = times[TRACING if column.endswith("cold") else DYNAMO]
    return f"{duration(times[column])} {ratio(times[column] / baseline):>6}"


def main() -> None:
    parser = command_line("benchmarks.first_call", __doc__, "first_call")
    parser.add_argument(
        "names", nargs="*", help=f"suites or workloads (default: {' '.join(DEFAULT_WORKLOADS)})"
    )
    parser.add_argument(
        "--nodes",
        nargs="*",
        type=int,
        help="sizes of generated graphs (default: 1000 10000; none if workloads are named)",
    )
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=[name for name in CONTESTANTS if name != TRACING],
        default=[OURS],
        metavar="PEER",
        help="whom to time with empty and warm caches, such as inductor (default: dynabackend)",
    )
    parser.add_argument("--repeats", type=int, default=1, help="take the median of so many runs")
    options = parser.parse_args()
    if not options.names and options.nodes is None:
        options.names, options.nodes = DEFAULT_WORKLOADS, DEFAULT_NODES
    try:
        workloads = select(options.names)
    except ValueError as unknown:
        parser.error(str(unknown))
    for nodes in options.nodes or ():
        workloads.append(Workload(f"{nodes:,} nodes", "graph_size", partial(long_graph, nodes)))
    if not workloads or options.repeats < 1:
        parser.error("nothing to measure")

    # Pip does this for every package but an editable one.
    for package in (dynabackend, dynabackend_codegen):
        compileall.compile_dir(package.__path__[0], quiet=1)
    results = {each.name: measure(each, options.peers, options.repeats) for each in workloads}
    columns = list(results[workloads[0].name])
    rows = [[name, *(cell(times, c) for c in columns)] for name, times in results.items()]
    legend = (
        f"Time of the first call, and its ratio to {TRACING} for a cold start, or to {DYNAMO} "
        "for a warm or a saved one: lower is better."
    )
    sections = [table(["program", *columns], rows), legend]
    publish(options.output, "First call", sections, {"seconds": results})


if __name__ == "__main__":
    main()
