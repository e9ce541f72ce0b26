"""Times an MLP in bfloat16 and float16 against the same in float32, from 1 row to 300."""

import sys
from functools import partial

import torch
from torch import nn

from benchmarks.harness.contestants import CONTESTANTS
from benchmarks.harness.output import command_line, duration, progress, publish, ratio, table
from benchmarks.harness.race import race_alike
from benchmarks.workloads import Program, Workload

MOST = 1.05  # times the float32 one's time
ROWS = (1, 2, 4, 8, 12, 16, 24, 29, 40, 64, 100, 128, 200, 300)
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def mlp(rows: int, width: int, dtype: torch.dtype) -> Program:
    layers = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
    return nn.Sequential(*layers).to(dtype), (torch.randn(rows, width).to(dtype),)


def main() -> int:
    parser = command_line("benchmarks.half_rows", __doc__, "half_rows")
    parser.add_argument("rows", nargs="*", type=int, default=ROWS)
    parser.add_argument("--width", type=int, default=1024, help="of the MLP (default: 1024)")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each count (default: 1)")
    options = parser.parse_args()
    lines, data = [], {}
    for rows in options.rows:
        progress(f"{rows} rows")
        workloads = (Workload("mlp", "", partial(mlp, rows, options.width, x)) for x in DTYPES)
        with torch.no_grad():
            single, *halves = data[str(rows)] = race_alike(
                workloads, CONTESTANTS["dynabackend"], options.seconds
            )
        lines.append([str(rows), duration(single), *(ratio(time / single) for time in halves)])
    header = ["rows", "float32", "bfloat16 / float32", "float16 / float32"]
    publish(options.output, "Half precision against float32", [table(header, lines)], data)
    return int(any(max(halves) > MOST * single for single, *halves in data.values()))


if __name__ == "__main__":
    sys.exit(main())
