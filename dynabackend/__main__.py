"""The command line. Each command imports what it needs, so that `--help` answers at once."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from dynabackend.options import parse_options


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except OSError as error:
        print(f"python -m dynabackend: error: {error}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m dynabackend",
        description="With no command: compiles an outer-product program and a small Transformer, "
        "checks them against eager, and prints what fused and the measured speed-up.",
    )
    parser.set_defaults(run=_demo)
    commands = parser.add_subparsers(title="commands", metavar="[command]")

    summary = "run a script, and report on whatever it gives to torch.compile"
    explain = commands.add_parser("explain", help=summary, description=summary)
    kind = explain.add_mutually_exclusive_group()
    kind.add_argument("--target", type=_target, help="cpu, or a GPU such as cuda:90")
    kind.add_argument("--timed", action="store_true", help="measure each step as the script runs")
    explain.add_argument("--html", type=Path, metavar="FILE", help="also save the report as a page")
    explain.add_argument("script", type=_existing_file, help="a Python file")
    rest = explain.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")
    rest.required = False
    explain.set_defaults(run=_explain)

    summary = "show versions, CPU features, threads, GPUs and the cache"
    commands.add_parser("info", help=summary, description=summary).set_defaults(run=_info)

    cache = commands.add_parser("cache", help="manage the cache of compiled kernels")
    cache.add_argument("action", choices=["clear"], help="clear: remove every entry")
    cache.set_defaults(run=_clear_cache)
    return parser


def _existing_file(name: str) -> Path:
    if not Path(name).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {name!r}")
    return Path(name)


def _target(name: str) -> str:
    try:
        parse_options(options={"target": name})
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return name


def _demo(arguments: argparse.Namespace) -> int:
    from dynabackend.report.demo import run_demo

    return 0 if run_demo() else 1


def _explain(arguments: argparse.Namespace) -> int:
    from dynabackend.report.script import explain_script

    page = arguments.html and arguments.html.resolve()  # the script may change directory
    report, status = explain_script(
        arguments.script, arguments.arguments, arguments.target, arguments.timed
    )
    print(report)
    if page:
        report.save(page)
    if not (report.graphs or status):
        print(f"{arguments.script} ran no graph through torch.compile.", file=sys.stderr)
        return 1
    return status


def _info(arguments: argparse.Namespace) -> int:
    from dynabackend.report.machine import describe_machine

    print(describe_machine())
    return 0


def _clear_cache(arguments: argparse.Namespace) -> int:
    from dynabackend_codegen.cache import DiskCache

    cache = DiskCache()
    entries = cache.usage().entries
    cache.clear()
    print(f"Removed {entries} entries from {cache.directory()}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
