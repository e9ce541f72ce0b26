"""A clock that runs the work, and then gives the time that a test has chosen for it."""

import math
from contextlib import contextmanager
from unittest import mock

from dynabackend.tuning import clocks, configs, rounds

MODE = {"mode": "max-autotune-no-cudagraphs"}


@contextmanager
def clock(most_configs=0, **seconds):
    """Work takes a second, unless its name holds a word of `seconds`. Yields the names timed."""
    timed, seconds = [], {"tuned": 0.5, **seconds}

    def measure(work):
        if work.name not in timed[-2:]:  # further laps would show nothing new
            work.prepare()
            work.run()
        timed.append(work.name)
        return min((s for word, s in seconds.items() if word in work.name), default=1.0)

    with (
        mock.patch.object(clocks, "clock_for", lambda *_: measure),
        mock.patch.multiple(configs, _MOST_CONFIGS=most_configs, _MOST_SECONDS=math.inf),
        mock.patch.object(rounds, "_MOST_SECONDS", math.inf),
    ):
        yield timed


def outcome(compiled, role="inference"):
    """Returns the last compilation of a graph, which is the tuned one."""
    return [each for each in compiled.compilations if each.role == role][-1]
