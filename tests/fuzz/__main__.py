"""Checks the random programs of a range of seeds against eager. Exits with 1 if any fails.

Each failure prints its seed and a script that repeats it.
"""

import argparse
import collections
import faulthandler
import logging
import os
import random
import signal
import sys
import time
import traceback
import warnings

# Idle threads would otherwise spin on the cores of other runs. Torch reads this as it loads.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

from tests.fuzz.harness import check_script
from tests.fuzz.programs import FEATURES, Generator, random_features


class OutOfTime(BaseException):
    """It is no `Exception`, so that no fallback on the way can swallow it."""


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("target", nargs="?", default="cpu")
    parser.add_argument("--only", choices=FEATURES, help="leave out seeds without this feature")
    parser.add_argument("--seconds", type=int, default=60, help="a program fails after this long")
    return parser.parse_args()


def give_up(*_):
    raise OutOfTime("the program took too long")


def main():
    arguments = parse_arguments()
    faulthandler.enable()
    signal.signal(signal.SIGALRM, give_up)
    logging.getLogger("torch._subclasses.fake_tensor").disabled = True
    warnings.filterwarnings("ignore", ".*(degrees of freedom|deprecated on 0-D)")
    rows, skipped = collections.defaultdict(collections.Counter), collections.Counter()
    start = time.monotonic()
    for seed in range(arguments.first, arguments.first + arguments.count):
        print(f"seed {seed}", end="\r", file=sys.stderr)  # a crash leaves this line
        choices = random.Random(seed)
        features = random_features(choices)
        if arguments.only and arguments.only not in features:
            continue
        script = Generator(choices, features, arguments.target).script()
        signal.alarm(arguments.seconds)
        try:
            outcome = check_script(script)
        except (Exception, OutOfTime) as error:
            signal.alarm(0)
            error.__notes__ = []
            print(f"FAILED: seed {seed}\n{traceback.format_exc(limit=-3)}\n{script}", flush=True)
            counts = {"Fail": 1}
        else:
            signal.alarm(0)
            skipped.update([outcome.skipped] if outcome.skipped else [])
            counts = {"Skipped" if outcome.skipped else "Agree": 1}
            counts |= {"Calls": outcome.calls, "Kernels": outcome.kernels}
        for row in ("all", *features):
            rows[row].update(counts)
    columns = ["Agree", "Fail", "Skipped", "Calls", "Kernels"]
    print(f"| Programs | {' | '.join(columns)} |\n| --- |{' ---: |' * len(columns)}")
    for row in ("all", *FEATURES):
        print(f"| {row} | {' | '.join(f'{rows[row][column]:,}' for column in columns)} |")
    for reason, count in skipped.most_common():
        print(f"Skipped {count}: {reason}.")
    print(f"It took {time.monotonic() - start:.0f} s.")
    return bool(rows["all"]["Fail"])


if __name__ == "__main__":
    sys.exit(main())
