"""Checks the random programs of a range of seeds against eager. Exits with 1 if any fails.

Each failure prints its seed and a script that repeats it.
"""

import argparse
import collections
import contextlib
import faulthandler
import logging
import multiprocessing
import os
import random
import sys
import time
import traceback
import warnings

# Idle threads would otherwise spin on the cores of other runs. Torch reads this as it loads.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

from tests.fuzz.harness import check_script
from tests.fuzz.programs import FEATURES, Generator, random_features


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("target", nargs="?", default="cpu")
    parser.add_argument("--only", choices=FEATURES, help="leave out seeds without this feature")
    parser.add_argument("--seconds", type=int, default=60, help="a program fails after this long")
    return parser.parse_args()


def serve(connection, target):
    """Answers each seed with its script, and then with an outcome or the text of a failure."""
    faulthandler.enable(all_threads=False)
    logging.getLogger("torch._subclasses.fake_tensor").disabled = True
    warnings.filterwarnings("ignore", ".*(degrees of freedom|deprecated on 0-D)")
    while True:
        choices = random.Random(connection.recv())
        script = Generator(choices, random_features(choices), target).script()
        connection.send(script)
        try:
            connection.send(check_script(script))
        except Exception as error:
            error.__notes__ = []
            connection.send(traceback.format_exc(limit=-3))


class Worker:
    """Runs programs in a child process, so that a crash or a hang costs only one seed."""

    def __init__(self, target, seconds):
        self.target, self.seconds = target, seconds
        self.process = None

    def check(self, seed):
        """Returns the seed's script, and its outcome or the text of its failure."""
        if self.process is None:
            self._start()
        self.connection.send(seed)
        script = self._answer()
        return (script, self._answer()) if self.process else ("", script)

    def _start(self):
        context = multiprocessing.get_context("fork")  # this process never starts torch's threads
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, self.target), daemon=True)
        self.process.start()
        theirs.close()

    def _answer(self):
        has_answer = self.connection.poll(self.seconds)
        if has_answer:
            with contextlib.suppress(EOFError):
                return self.connection.recv()
        process, self.process = self.process, None
        if not has_answer:
            process.kill()
        process.join()
        if has_answer:
            return f"It crashed with exit code {process.exitcode}.\n"
        return f"It took more than {self.seconds} s.\n"


def main():
    arguments = parse_arguments()
    worker, start = Worker(arguments.target, arguments.seconds), time.monotonic()
    rows, skipped = collections.defaultdict(collections.Counter), collections.Counter()
    for seed in range(arguments.first, arguments.first + arguments.count):
        features = random_features(random.Random(seed))
        if arguments.only and arguments.only not in features:
            continue
        print(f"seed {seed}", end="\r", file=sys.stderr)
        script, outcome = worker.check(seed)
        if isinstance(outcome, str):
            print(f"FAILED: seed {seed}\n{outcome}\n{script}", flush=True)
            counts = {"Fail": 1}
        else:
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
