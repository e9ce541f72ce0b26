"""Sweeps `op_db` against eager: `python -m tests.conformance.sweep`. Exits with 1 on a mismatch."""

import argparse
import itertools
import logging
import sys

import torch

from tests.conformance.op_db import DTYPES, ENTRIES, VARIANTS, applies, check_entry
from tests.conformance.tally import Tally


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    names = [str(dtype).removeprefix("torch.") for dtype in DTYPES]
    parser.add_argument("entries", nargs="*", help="names in op_db; by default all")
    parser.add_argument("--dtypes", nargs="+", choices=names, default=names)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--samples", type=int, default=8, help="the most to take of each entry")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", help='"reference" runs kernels in the interpreter')
    parser.add_argument("--verbose", action="store_true", help="print a line for every sample")
    arguments = parser.parse_args()
    if unknown := set(arguments.entries) - ENTRIES.keys():
        parser.error(f"op_db has no entry {', '.join(sorted(unknown))}")
    return arguments


def main():
    arguments = parse_arguments()
    logging.getLogger("torch._subclasses.fake_tensor").disabled = True  # it logs invalid inputs
    tally = Tally(arguments.verbose)
    cases = itertools.product(arguments.dtypes, arguments.variants, arguments.entries or ENTRIES)
    for dtype, variant, name in cases:
        case = ENTRIES[name], getattr(torch, dtype), variant
        if applies(*case):
            outcomes = check_entry(*case, arguments.samples, arguments.seed, arguments.target)
            row = "invalid inputs" if variant == "errors" else f"{dtype}, {variant}"
            tally.add(row, name, outcomes)
    print(tally.table())
    return tally.has_mismatch


if __name__ == "__main__":
    sys.exit(main())
