"""Sweeps `op_db` against eager: `python -m tests.conformance.sweep`. Exits with 1 on a mismatch."""

import argparse
import collections
import itertools
import sys

import torch

from tests.conformance.op_db import DTYPES, ENTRIES, VARIANTS, applies, check_entry
from tests.conformance.outcomes import Verdict


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    names = [str(dtype).removeprefix("torch.") for dtype in DTYPES]
    parser.add_argument("entries", nargs="*", help="names in op_db; by default all")
    parser.add_argument("--dtypes", nargs="+", choices=names, default=names)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--samples", type=int, default=8, help="the most to take of each entry")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", help='"reference" runs kernels in the interpreter')
    parser.add_argument("--verbose", action="store_true", help="print a line for every check")
    arguments = parser.parse_args()
    if unknown := set(arguments.entries) - ENTRIES.keys():
        parser.error(f"op_db has no entry {', '.join(sorted(unknown))}")
    return arguments


def main():
    arguments = parse_arguments()
    counts = collections.defaultdict(collections.Counter)
    cases = itertools.product(arguments.dtypes, arguments.variants, arguments.entries or ENTRIES)
    for dtype, variant, name in cases:
        case = ENTRIES[name], getattr(torch, dtype), variant
        if applies(*case):
            outcome = check_entry(*case, arguments.samples, arguments.seed, arguments.target)
            counts[dtype, variant][outcome.verdict] += 1
            if arguments.verbose or outcome.verdict is Verdict.MISMATCH:
                notes = " ".join("; ".join(outcome.notes).split())[:400]
                print(outcome.verdict.value, name, dtype, variant, notes, flush=True)
    print(" " * 24 + "".join(f"{verdict.value:>11}" for verdict in Verdict))
    for (dtype, variant), row in counts.items():
        print(f"{dtype:10}{variant:14}" + "".join(f"{row[verdict]:11}" for verdict in Verdict))
    return any(row[Verdict.MISMATCH] for row in counts.values())


if __name__ == "__main__":
    sys.exit(main())
