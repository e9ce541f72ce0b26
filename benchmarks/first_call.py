"""How long the first call takes in a fresh process, against aot_eager, which only traces.

The clock starts once torch and Dynamo are imported and the model is built, and so it includes
importing the backend.
"""

import compileall
import random
import statistics
import tempfile
import time
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

import dynabackend
import dynabackend_codegen
from benchmarks.harness.contestants import CONTESTANTS
from benchmarks.harness.isolation import in_fresh_process
from benchmarks.harness.output import command_line, duration, progress, publish, ratio, table
from benchmarks.harness.step import Step
from benchmarks.workloads import Program, Workload, select

BASELINE = "aot_eager"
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


def time_first_call(name: str, workload: Workload) -> float:
    contestant, program = CONTESTANTS[name], workload.build()
    start = time.perf_counter()
    with torch.set_grad_enabled(workload.trains), contestant.first_call():
        Step(program, workload.trains, contestant.compile).results()
    return time.perf_counter() - start


def measure(workload: Workload, names: Sequence[str], repeats: int) -> dict[str, float]:
    """Median seconds by column. A warm run is a second process on the cold run's caches."""
    times: dict[str, list[float]] = {}
    progress(f"{workload.name}:", end="")
    for name in [BASELINE, *names] * repeats:
        with tempfile.TemporaryDirectory() as caches:
            environment = dict.fromkeys(CACHE_VARIABLES, caches)
            for column in [name] if name == BASELINE else [f"{name}, cold", f"{name}, warm"]:
                seconds = in_fresh_process(time_first_call, name, workload, environment=environment)
                times.setdefault(column, []).append(seconds)
                progress(f" {column} {duration(seconds)};", end="")
    progress("")
    return {column: statistics.median(each) for column, each in times.items()}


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
        choices=[name for name in CONTESTANTS if name != BASELINE],
        default=["dynabackend"],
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
    columns = [column for column in results[workloads[0].name] if column != BASELINE]
    rows = [
        [
            name,
            duration(times[BASELINE]),
            *(f"{duration(times[c])} {ratio(times[c] / times[BASELINE]):>6}" for c in columns),
        ]
        for name, times in results.items()
    ]
    legend = f"Time of the first call, and its ratio to {BASELINE}: lower is better."
    sections = [table(["program", BASELINE, *columns], rows), legend]
    publish(options.output, "First call", sections, {"seconds": results})


if __name__ == "__main__":
    main()
