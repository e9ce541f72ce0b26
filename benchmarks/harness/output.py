"""What every benchmark command prints and writes: progress, Markdown tables and JSON."""

import argparse
import json
import sys
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks.harness.host import describe_host

ABSENT = "-"


def command_line(module: str, description: str | None, stem: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    parser.add_argument(
        "--output",
        type=Path,
        default=Path(__file__).parents[1] / "results" / stem,
        metavar="STEM",
        help=f"write STEM.md and STEM.json (default: benchmarks/results/{stem})",
    )
    return parser


def progress(message: str, end: str = "\n") -> None:
    print(message, end=end, file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    for unit, scale in (("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def ratio(value: float | None) -> str:
    return ABSENT if value is None else f"{value:.2f}x"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table that also lines up in a terminal."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        padded = [cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]
        return f"| {' | '.join(padded)} |"

    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return "\n".join(map(line, (header, rule, *rows)))


def publish(
    stem: Path, title: str, sections: Sequence[str], data: Mapping[str, Any], quiet: bool = False
) -> None:
    host, now = describe_host(), datetime.now(UTC)
    versions = ", ".join(f"{name} {version}" for name, version in host["versions"].items())
    machine = "{cpu} ({vectors}), {threads} threads on {cores} cores, {system}".format(**host)
    text = "\n\n".join([f"# {title}", f"{machine}.\n{versions}.", *sections]) + "\n"
    record = {"date": now.isoformat(timespec="seconds"), "arguments": sys.argv[1:], "host": host}
    stem.parent.mkdir(parents=True, exist_ok=True)
    Path(f"{stem}.md").write_text(text)
    Path(f"{stem}.json").write_text(json.dumps({**record, **data}, indent=1) + "\n")
    if not quiet:
        print(f"\n{text}")
        progress(f"Wrote {stem}.md and {stem}.json")
