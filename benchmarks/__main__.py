"""Races eager, Inductor and dynabackend, after checking each one's results against float64."""

import sys
from collections.abc import Sequence

import torch._inductor.config

from benchmarks.harness import limits, predictions
from benchmarks.harness.contestants import CONTESTANTS, Contestant
from benchmarks.harness.host import copy_bandwidth, keep_freed_memory
from benchmarks.harness.output import command_line, duration, progress, publish
from benchmarks.harness.race import Outcome, race
from benchmarks.harness.standings import DYNAMIC, STATIC, Standings
from benchmarks.workloads import SUITES, Workload, select


def race_all(
    workloads: Sequence[Workload], contestants: Sequence[Contestant], seconds: float
) -> list[Outcome]:
    outcomes = []
    for number, workload in enumerate(workloads, 1):
        progress(f"[{number}/{len(workloads)}] {workload.name}:", end="")
        outcome = race(workload, contestants, seconds, lambda s: progress(f" {s}", end=""))
        progress(f" -> {', '.join(duration(each.seconds) for each in outcome.timings.values())}")
        outcomes.append(outcome)
    return outcomes


def main() -> int:
    parser = command_line("benchmarks", __doc__, "speed")
    parser.add_argument(
        "names",
        nargs="*",
        default=SUITES,
        help=f"workloads, or suites: {', '.join(SUITES)} (default: all)",
    )
    parser.add_argument(
        "--peers",
        nargs="+",
        choices=CONTESTANTS,
        default=["eager", "inductor", "dynabackend"],
        metavar="PEER",
        help=f"the columns, from {', '.join(CONTESTANTS)} (default: eager inductor dynabackend)",
    )
    parser.add_argument("--dynamic", action="store_true", help="add dynabackend with dynamic=True")
    parser.add_argument(
        "--caching-allocator",
        action="store_true",
        help="race again with glibc keeping all freed memory, and add our speed then",
    )
    parser.add_argument("--predicted", action="store_true", help="add the cost model's predictions")
    parser.add_argument(
        "--seconds", type=float, default=3.0, help="timing for each workload (default: 3)"
    )
    options = parser.parse_args()
    try:
        workloads = select(options.names)
    except ValueError as unknown:
        parser.error(str(unknown))
    names = [*dict.fromkeys([*options.peers, *[DYNAMIC] * options.dynamic])]
    contestants = [CONTESTANTS[name] for name in names]
    if missing := [each.requires for each in contestants if not each.installed]:
        parser.error(f"{', '.join(missing)} is not installed: pip install '.[peers]'")

    torch._inductor.config.compile_threads = 1  # no pool of workers beside the timed code
    bandwidth = copy_bandwidth()
    outcomes, cached = race_all(workloads, contestants, options.seconds), []
    if options.caching_allocator:
        keep_freed_memory()
        cached = race_all(workloads, contestants, options.seconds)
    standings = Standings(outcomes, names, bandwidth, cached)
    sections, data = standings.sections(), standings.data()
    sections += limits.sections(outcomes, data)
    if options.predicted:
        timed = [each for each in outcomes if STATIC in each.timings]
        data["predicted"] = {x.workload: predictions.predicted_seconds(x.workload) for x in timed}
        sections += predictions.sections(timed, data["predicted"])
    publish(options.output, "Speed", sections, data)
    return int(any(outcome.failures for outcome in (*outcomes, *cached)))


if __name__ == "__main__":
    sys.exit(main())
