"""The results of `scripts/gpu-check`, as one JSON file and as tables."""

import json
import statistics
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.gpu.workloads import WORKLOADS
from benchmarks.harness.host import describe_host
from benchmarks.harness.jobs import Result
from benchmarks.harness.output import ABSENT, duration, ratio, table

RACE, OURS = "workloads", "dynabackend"
PEERS = ("eager", "inductor", "specialist")
COLUMNS = (*PEERS, OURS, "reduce-overhead")
_LOGGED_CHARACTERS = 200_000


class Record:
    """The results so far. They are written again after each job, so an interrupted run has them."""

    def __init__(self, folder: Path, is_rehearsal: bool) -> None:
        self.results, self.log = folder / "results.json", folder / "jobs.log"
        self.is_rehearsal, self.started = is_rehearsal, time.monotonic()
        self.host, self.card = describe_host(), dict[str, Any]()
        self.problems: list[str] = []
        self.parts: dict[str, dict[str, Result]] = {}
        folder.mkdir(parents=True, exist_ok=True)
        self.log.write_text("")
        self.write()  # an earlier run's results must not pass for this one's

    @property
    def has_passed(self) -> bool:
        statuses = {result.status for part in self.parts.values() for result in part.values()}
        return not self.problems and statuses - {"skipped"} == {"passed"}

    def write(self) -> None:
        parts = {
            part: {job: vars(result) for job, result in results.items()}
            for part, results in self.parts.items()
        }
        summary, log = self.summary(), self.log.read_text(errors="replace")[-_LOGGED_CHARACTERS:]
        head = {"rehearsal": self.is_rehearsal, "host": self.host, "card": self.card}
        record = head | {"problems": self.problems, **parts, "summary": summary, "log": log}
        self.results.write_text(json.dumps(record, indent=1) + "\n")
        self.results.with_name("summary.md").write_text(summary)

    def summary(self) -> str:
        versions = ", ".join(f"{name} {value}" for name, value in self.host["versions"].items())
        took = f"It took {time.monotonic() - self.started:.0f} s on {self.host['cores']} cores."
        sections = ["# GPU check", f"{self.card.get('name', 'No GPU')}; {versions}. {took}"]
        if self.is_rehearsal:
            sections.append(
                "A rehearsal: nothing ran on a GPU. Times are those of Triton's interpreter at "
                "small sizes, and aot_eager stands in for Inductor."
            )
        if RACE in self.parts:
            sections += _tables(self.parts[RACE], self.card["rates"])
        lines = [f"- {problem}" for problem in self.problems]
        for part, results in self.parts.items():
            counts = Counter(result.status for result in results.values())
            lines.append(f"- {part}: {', '.join(f'{n} {status}' for status, n in counts.items())}")
            noted: dict[str, list[str]] = {}
            for job, result in results.items():
                if result.status in ("failed", "skipped") or (part == RACE and result.detail):
                    noted.setdefault(f"{result.status}: {gist(result)}", []).append(job)
            for note, jobs in noted.items():
                others = f" and {len(jobs) - 3} more" * (len(jobs) > 3)
                lines.append(f"  - {', '.join(jobs[:3])}{others}, {note}")
        return "\n\n".join([*sections, "\n".join(lines)]) + "\n"


def gist(result: Result) -> str:
    """Return one line: the first that pytest marks as the error, or else the last."""
    lines = result.detail.strip().splitlines() or [result.status]
    errors = (line[1:].strip() for line in lines if line.startswith("E ") and line[1:].strip())
    return next(errors, lines[-1])[:300]


def _tables(results: dict[str, Result], rates: dict[str, float]) -> list[str]:
    def figure(name: str, contestant: str, key: str) -> float | None:
        data = results[name].data
        return data["entries"].get(contestant, {}).get(key) if data else None

    def speedup(name: str, peer: str) -> float | None:
        theirs, ours = (figure(name, who, "device_seconds") for who in (peer, OURS))
        return theirs / ours if theirs and ours else None

    def share(name: str) -> str:
        if not (seconds := figure(name, OURS, "device_seconds")):
            return ABSENT
        least = {
            kind: n / rates[kind] for kind, n in results[name].data["work"].items() if kind in rates
        }
        copying = least.pop("copy")
        bound, kind = max((copying, "copy"), (sum(least.values()), "GEMM"))
        return f"{bound / seconds:.0%} of {kind}"

    def cells(name: str, key: str, shown: Callable[[float], str]) -> list[str]:
        figures = (figure(name, contestant, key) for contestant in COLUMNS)
        return [name, *(ABSENT if each is None else shown(each) for each in figures)]

    def mean(suite: str, peer: str) -> str:
        speedups = [speedup(name, peer) for name in results if WORKLOADS[name].suite == suite]
        known = [each for each in speedups if each]
        return ratio(statistics.geometric_mean(known) if known == speedups else None)

    over = [f"over {peer}" for peer in PEERS]
    speeds = [
        [*cells(x, "device_seconds", duration), *(ratio(speedup(x, p)) for p in PEERS), share(x)]
        for x in results
    ]
    suites = dict.fromkeys(WORKLOADS[name].suite for name in results)
    others: list[tuple[str, str, Callable[[float], str]]] = [
        ("wall time", "wall_seconds", duration),
        ("peak memory", "peak_bytes", lambda count: f"{count / 2**20:,.0f} MiB"),
        ("error against float64", "error", "{:.1e}".format),
    ]
    gemm = [f"{rates[f'torch.{x}'] / 1e12:.3g} TFLOP/s in {x}" for x in ("float32", "bfloat16")]
    return [
        f"It copies {rates['copy'] / 1e9:.0f} GB/s, and multiplies at {' and '.join(gemm)}.",
        table(["device time", *COLUMNS, *over, "our share"], speeds),
        table(["geometric mean", *over], [[x, *(mean(x, p) for p in PEERS)] for x in suites]),
        *(table([title, *COLUMNS], [cells(x, *how) for x in results]) for title, *how in others),
    ]
