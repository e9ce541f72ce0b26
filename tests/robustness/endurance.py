"""Memory over many calls and many compilations: `python -m tests.robustness.endurance`."""

import gc
import itertools
import resource
import sys
from pathlib import Path

import torch

from dynabackend.backend import backend

_constants = itertools.count(2)


def compile_anew(observer=None):
    """A function whose kernels no earlier one had."""
    torch._dynamo.reset()
    scale = next(_constants)

    def fn(x):
        y = (x * scale).softmax(1)
        return (y - y.mean(0)).cummax(-1).values.sum()

    def strict(module, examples):
        return backend(module, examples, options={"strict": True}, observer=observer)

    return torch.compile(fn, backend=strict, dynamic=False, fullgraph=True)


def footprint():
    """Python's live allocations, and the process's resident bytes."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return sys.getallocatedblocks(), pages * resource.getpagesize()


def growth(action, times):
    """Of the footprint, after a warm-up of a tenth as many."""
    for _ in range(times // 10):
        action()
    before = footprint()
    for _ in range(times):
        action()
    return [late - early for late, early in zip(footprint(), before, strict=True)]


if __name__ == "__main__":
    x, compiled = torch.randn(5, 37, requires_grad=True), compile_anew()
    for name, action, times in [
        ("calls", lambda: compiled(x).backward(), 100_000),
        ("compile-and-reset rounds", lambda: compile_anew()(x).backward(), 200),
    ]:
        blocks, resident = growth(action, times)
        print(
            f"{times} {name}: {blocks:+} Python allocations, {resident / 2**20:+.1f} MiB resident"
        )
