"""Shows whether our kernels meet each requirement, and counts the instructions in their loops.

It compiles for an H100, needs no GPU, and times nothing. Limits are upper ones, but for programs.
"""

import sys
from collections.abc import Iterable, Sequence

import triton

from benchmarks.gpu.counts import CARD, Counts, Loops
from benchmarks.gpu.requirements import PROGRAMS, REQUIREMENTS, Requirement
from benchmarks.gpu.resources import largest_bytes
from benchmarks.harness.output import ABSENT, command_line, progress, publish, table
from benchmarks.programs.registry import chosen

# Of the other programs, no one loop says much.
_LOOPED = {name for each in REQUIREMENTS if each.names is not PROGRAMS for name in each.names}


def _instructions(kernels: Iterable[Loops]) -> str:
    each = (" + ".join(f"{n:.1f}" for n in x.instructions) for x in kernels if x.instructions)
    return ", ".join(each) or ABSENT


def _cells(counts: Counts) -> dict[str, str]:
    loops = [x.loops for x in counts.busiest] if counts.workload.name in _LOOPED else []
    products = (str(x.products) for x in counts.busiest if x.products and loops)
    cells = {
        "workload": counts.workload.name,
        "launches": counts.launch_count(),
        "MiB": -(-largest_bytes(counts.plans) // 2**20),
        "programs": min((x.programs for x in counts.busiest), default=ABSENT),
        "products": ", ".join(products) or ABSENT,
        "spilled bytes": max((x.binary.spilled_bytes for x in counts.launches), default=0),
        "shuffles": sum(x.shuffles for x in loops) if loops else ABSENT,
        "instructions": _instructions(loops),
        "by hand": _instructions(counts.by_hand),
    }
    return {name: str(cell) for name, cell in cells.items()}


def _verdict(requirement: Requirement, outcomes: dict[str, bool]) -> list[str]:
    missed = [name for name, holds in outcomes.items() if not holds]
    share = f"{len(outcomes) - len(missed)} of {len(outcomes)}"
    return [*requirement[:2], "no" if missed else "yes", share, ", ".join(missed) or ABSENT]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = command_line("benchmarks.gpu.instructions", __doc__, "gpu-instructions")
    parser.add_argument("names", nargs="*", help="workloads, variations or suites (default: all)")
    options = parser.parse_args(arguments)
    try:
        workloads = chosen(options.names or [*PROGRAMS], PROGRAMS)
    except ValueError as error:
        parser.error(str(error))
    outcomes: list[tuple[Requirement, dict[str, bool]]] = [(each, {}) for each in REQUIREMENTS]
    rows = []
    for number, workload in enumerate(workloads, 1):
        progress(f"[{number}/{len(workloads)}] {workload.name}")
        rows.append(_cells(counts := Counts(workload)))
        for requirement, found in outcomes:
            if workload.name in requirement.names:
                found[workload.name] = requirement.holds(counts)
        verdicts = [_verdict(*each) for each in outcomes if each[1]]
        sections = [
            f"Static counts for {CARD} with Triton {triton.__version__}; nothing ran on a GPU.",
            table(["programs", "requirement", "met", "by", "missed by"], verdicts),
            table([*rows[0]], [[*row.values()] for row in rows]),
        ]
        data = {"requirements": verdicts, "workloads": rows}
        publish(options.output, "GPU kernels", sections, data, quiet=number < len(workloads))
    return 0


if __name__ == "__main__":
    sys.exit(main())
