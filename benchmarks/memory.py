"""Peak memory of a Gaussian kernel-matrix product and of whole models, each in a fresh process.

Needs Linux with glibc.
"""

from dataclasses import asdict
from itertools import product
from typing import Any

import torch

from benchmarks.harness.contestants import CONTESTANTS, NO_COMPILE_WORKERS
from benchmarks.harness.footprint import (
    LEGEND,
    Footprint,
    check_kernel_product,
    footprint,
    kernel_product,
    kernel_product_bytes,
)
from benchmarks.harness.isolation import fits_in_memory, in_fresh_process
from benchmarks.harness.output import command_line, duration, progress, publish, table
from benchmarks.harness.step import Step
from benchmarks.workloads import WORKLOADS, select

FEATURES = 3
PEERS = ("inductor", "inductor-dynamic", "dynabackend", "dynabackend-dynamic")


def measure_kernel_product(name: str, points: int, trains: bool) -> Footprint:
    footprint(CONTESTANTS[name], kernel_product(300, FEATURES, trains), trains)
    found, step, results = footprint(
        CONTESTANTS[name], kernel_product(points, FEATURES, trains), trains
    )
    check_kernel_product(step, results, CONTESTANTS[name].leeway)
    return found


def measure_workload(name: str, workload_name: str) -> Footprint:
    workload = WORKLOADS[workload_name]
    small = torch.nn.TransformerEncoderLayer(32, 2, 64).eval(), (torch.randn(8, 32),)
    footprint(CONTESTANTS[name], small, workload.trains)
    program = workload.build()
    with torch.set_grad_enabled(workload.trains):
        Step(program, workload.trains).results()  # pages in weights that are mapped from a file
    return footprint(CONTESTANTS[name], program, workload.trains)[0]


def main() -> None:
    parser = command_line("benchmarks.memory", __doc__, "memory")
    parser.add_argument(
        "--points",
        nargs="*",
        type=int,
        default=[20_000, 200_000],
        help="sizes N of the N x N product (default: 20000 200000)",
    )
    parser.add_argument(
        "--workloads", nargs="*", default=["models"], help="suites or workloads (default: models)"
    )
    parser.add_argument(
        "--peers",
        nargs="+",
        choices=CONTESTANTS,
        default=PEERS,
        metavar="PEER",
        help=f"the columns (default: {' '.join(PEERS)})",
    )
    options = parser.parse_args()
    try:
        workloads = select(options.workloads)
    except ValueError as unknown:
        parser.error(str(unknown))

    records: list[dict[str, Any]] = []

    def measure(label: str, name: str, fn: Any, *args: Any) -> Footprint:
        progress(f"{label}, {name}:", end=" ")
        found = in_fresh_process(fn, name, *args, environment=NO_COMPILE_WORKERS)
        progress(found.memory())
        records.append({"program": label, "contestant": name, **asdict(found)})
        return found

    sections, rows = [], []
    for points, trains in product(options.points, (False, True)):
        label = f"{points:,} x {points:,}, forward{' + backward' * trains}"
        cells = []
        for name in options.peers:
            if fits_in_memory(kernel_product_bytes(name, points, FEATURES, trains)):
                found = measure(label, name, measure_kernel_product, points, trains)
                cells.append(f"{found.memory()}, {duration(found.seconds)}")
            else:
                cells.append("would not fit")
        rows.append([label, *cells])
    if rows:
        sections.append(table(["kernel-matrix product", *options.peers], rows))

    static = [name for name in options.peers if not CONTESTANTS[name].dynamic]
    rows = [
        [each.name, *(measure(each.name, n, measure_workload, each.name).memory() for n in static)]
        for each in workloads
    ]
    if rows:
        sections.append(table(["workload", *static], rows))
    publish(options.output, "Peak memory", [*sections, LEGEND], {"measurements": records})


if __name__ == "__main__":
    main()
