"""Peak memory of a kernel-matrix product, of workloads and of a service, each in a fresh process.

Needs Linux with glibc.
"""

from dataclasses import asdict, replace
from itertools import product
from typing import Any

import torch

from benchmarks.harness.contestants import CONTESTANTS, NO_COMPILE_WORKERS
from benchmarks.harness.footprint import (
    LEGEND,
    Footprint,
    check_kernel_product,
    footprint,
    growth,
    held_bytes,
    kernel_product,
    kernel_product_bytes,
)
from benchmarks.harness.isolation import fits_in_memory, in_fresh_process
from benchmarks.harness.output import ABSENT, command_line, duration, progress, publish, table
from benchmarks.harness.step import Step
from benchmarks.programs.models import embedding_service
from benchmarks.workloads import WORKLOADS, Workload, select
from dynabackend.runtime import recycling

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
    found, step, _ = footprint(CONTESTANTS[name], program, workload.trains)
    return replace(found, held_bytes=held_bytes(step)) if workload.trains else found


def measure_large(name: str, workload_name: str, size: int) -> Footprint:
    workload = WORKLOADS[workload_name]
    # Blocks that the first call left for reuse would hide the second one's.
    return footprint(CONTESTANTS[name], workload.build(size), workload.trains, recycling.release)[0]


def measure_service(name: str, count: int) -> tuple[int, int, float]:
    return growth(CONTESTANTS[name], *embedding_service(count))


def mebibytes(count: int) -> str:
    return f"{count / 2**20:,.2f} MiB"


def main() -> None:
    parser = command_line("benchmarks.memory", __doc__, "memory")
    add = parser.add_argument
    add(
        "--points", nargs="*", type=int, help="sizes N of the N x N product (default: 20000 200000)"
    )
    add("--workloads", nargs="*", help="suites or workloads (default: models)")
    add(
        "--large", nargs="+", default=[], metavar="NAME", help="suites or workloads, at large sizes"
    )
    add("--requests", type=int, default=0, help="the growth of a service over so many requests")
    parser.add_argument(
        "--peers",
        nargs="+",
        choices=CONTESTANTS,
        default=PEERS,
        metavar="PEER",
        help=f"the columns (default: {' '.join(PEERS)})",
    )
    options = parser.parse_args()
    is_usual = not (options.large or options.requests)  # these two replace the defaults
    sizes = [20_000, 200_000] * is_usual if options.points is None else options.points
    try:
        workloads = select(
            ["models"] * is_usual if options.workloads is None else options.workloads
        )
        large = select(options.large)
    except ValueError as unknown:
        parser.error(str(unknown))
    if large and not any(each.large_sizes for each in large):
        parser.error("none of these workloads has large sizes")

    records: list[dict[str, Any]] = []

    def measure(label: str, name: str, fn: Any, *args: Any) -> Footprint:
        progress(f"{label}, {name}:", end=" ")
        found = in_fresh_process(fn, name, *args, environment=NO_COMPILE_WORKERS)
        progress(found.memory())
        records.append({"program": label, "contestant": name, **asdict(found)})
        return found

    sections, rows = [], []
    for points, trains in product(sizes, (False, True)):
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

    def usual_cell(workload: Workload, name: str) -> str:
        if not CONTESTANTS[name].enters(workload):
            return ABSENT
        found = measure(workload.name, name, measure_workload, workload.name)
        return found.memory() + f", {mebibytes(found.held_bytes)} of inputs kept" * workload.trains

    def large_cell(workload: Workload, size: int, name: str) -> str:
        found = measure(f"{workload.name}, {size:,}", name, measure_large, workload.name, size)
        results = min(found.result_bytes, found.call_bytes)
        return f"{mebibytes(found.call_bytes - results)} + {mebibytes(results)} of results"

    if rows := [[each.name, *(usual_cell(each, name) for name in static)] for each in workloads]:
        sections.append(table(["workload", *static], rows))
    ours = [name for name in options.peers if CONTESTANTS[name].backend == "dynabackend"]
    if rows := [
        [f"{each.name}, {size:,}", *(large_cell(each, size, name) for name in ours)]
        for each in large
        for size in each.large_sizes
    ]:
        sections.append(table(["workload, size", *ours], rows))

    rows = []
    for name in options.peers if options.requests else ():
        found = in_fresh_process(
            measure_service, name, options.requests, environment=NO_COMPILE_WORKERS
        )
        records.append({"program": "service", "contestant": name, "growth": found})
        rows.append([name, *map(mebibytes, found[:2]), duration(found[2])])
    if rows:
        header = ["service", "growth by the first answer", "greatest growth", "later requests"]
        sections.append(table(header, rows))
    publish(options.output, "Peak memory", [*sections, LEGEND], {"measurements": records})


if __name__ == "__main__":
    main()
