"""Measures how much a process grows while it serves MiniLM requests of varied shapes."""

import math
import random
import sys
import time
from collections.abc import Sequence

import torch

from benchmarks.harness.contestants import CONTESTANTS, NO_COMPILE_WORKERS
from benchmarks.harness.host import proc_bytes
from benchmarks.harness.isolation import in_fresh_process
from benchmarks.harness.output import command_line, duration, progress, publish, table
from benchmarks.programs.models import pretrained


def requests(count: int) -> list[tuple[int, int]]:
    """Return batch sizes up to 32 and lengths up to 256. Most are small, as in a real service."""
    draw = random.Random(0)

    def size(least: int, most: int) -> int:
        return round(math.exp(draw.uniform(math.log(least), math.log(most))))

    return [(size(2, 32), size(8, 256)) for _ in range(count)]


def serve(name: str, count: int) -> dict[str, float]:
    """Return the bytes that the first answer and the later ones add, and the later ones' time."""
    model = pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def embed(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return model(ids, attention_mask=mask)[0].mean(1)

    compiled, sizes, seconds = CONTESTANTS[name].compile(embed), [], []
    with torch.no_grad():
        embed(torch.ones(1, 2, dtype=torch.long), torch.ones(1, 2))  # it reads the weights in
        sizes.append(proc_bytes("self/status", "VmRSS"))
        for batch, length in requests(count):
            mask = (torch.arange(length) < torch.randint(4, length + 1, (batch, 1))).long()
            ids, start = torch.randint(1000, 20000, (batch, length)), time.perf_counter()
            compiled(ids, mask)
            seconds.append(time.perf_counter() - start)
            sizes.append(proc_bytes("self/status", "VmRSS"))
    return {"first": sizes[1] - sizes[0], "all": max(sizes) - sizes[0], "seconds": sum(seconds[1:])}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = command_line("benchmarks.service", __doc__, "service")
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument(
        "--peers", nargs="+", choices=CONTESTANTS, default=["eager", "dynabackend-dynamic"]
    )
    options, data = parser.parse_args(arguments), {}
    for name in options.peers:
        progress(name)
        data[name] = in_fresh_process(serve, name, options.requests, environment=NO_COMPILE_WORKERS)
    rows = [
        [name, *(f"{x[key] / 2**20:.0f} MiB" for key in ("first", "all")), duration(x["seconds"])]
        for name, x in data.items()
    ]
    header = ["contestant", "growth by the first answer", "greatest growth", "later requests"]
    publish(options.output, "A service", [table(header, rows)], data)
    return 0


if __name__ == "__main__":
    sys.exit(main())
