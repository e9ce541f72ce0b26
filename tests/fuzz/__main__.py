"""`python -m tests.fuzz FIRST COUNT [TARGET]` checks the programs of a range of seeds."""

import argparse
import faulthandler
import random
import sys
import traceback

from tests.fuzz.harness import check_random_program

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("first", type=int)
parser.add_argument("count", type=int)
parser.add_argument("target", nargs="?", default="cpu")
arguments = parser.parse_args()
faulthandler.enable()
failures = kernels = 0
for seed in range(arguments.first, arguments.first + arguments.count):
    print(f"seed {seed}", end="\r", file=sys.stderr)
    try:
        kernels += check_random_program(random.Random(seed), arguments.target)
    except Exception:
        failures += 1
        print(f"FAILED: seed {seed}\n{traceback.format_exc(limit=-3)}", flush=True)
print(f"{arguments.count - failures} passed, {failures} failed; {kernels} kernels ran")
sys.exit(bool(failures))
