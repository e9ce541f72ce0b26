"""Time and peak memory of a Gaussian kernel-matrix product, over its points and features.

Needs Linux with glibc.
"""

import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.harness.contestants import CONTESTANTS, NO_COMPILE_WORKERS
from benchmarks.harness.footprint import (
    LEGEND,
    Footprint,
    check_kernel_product,
    footprint,
    kernel_product,
    kernel_product_bytes,
)
from benchmarks.harness.isolation import fits_in_memory, in_fresh_process
from benchmarks.harness.output import ABSENT, command_line, duration, progress, publish, table
from benchmarks.harness.race import median_seconds
from benchmarks.workloads import gaussian_product

PEERS = ("eager", "inductor", "keops", "dynabackend")
SECONDS_PER_POINT = 0.5

Curves = dict[tuple[int, int], Footprint]  # by features and points


def keops_product(x: Tensor, y: Tensor, b: Tensor) -> Tensor:
    from pykeops.torch import LazyTensor

    return (-LazyTensor(x[:, None]).sqdist(LazyTensor(y[None]))).exp() @ b


def measure(name: str, all_points: Sequence[int], all_features: Sequence[int]) -> Curves:
    keops = name == "keops"
    contestant = CONTESTANTS["eager" if keops else name]
    fn = keops_product if keops else gaussian_product
    footprint(contestant, kernel_product(300, all_features[0], fn=fn), trains=False)
    curves = {}
    for points, features in product(sorted(all_points), all_features):
        if not fits_in_memory(kernel_product_bytes(name, points, features)):
            continue
        program = kernel_product(points, features, fn=fn)
        found, step, results = footprint(contestant, program, trains=False)
        if found.seconds < SECONDS_PER_POINT:
            with torch.no_grad():
                (seconds,) = median_seconds([partial(step.fn, *step.args)], 1, SECONDS_PER_POINT)
            found = replace(found, seconds=seconds)
        check_kernel_product(step, results, contestant.leeway)
        curves[features, points] = found
        progress(f"{name}, {points} x {features}: {duration(found.seconds)}, {found.memory()}")
    return curves


def plot(results: Mapping[str, Curves], all_features: Sequence[int], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4 * len(all_features), 6.5), layout="constrained")
    figure.suptitle("Gaussian kernel-matrix product, N x N points, float32")
    grid = figure.subplots(2, len(all_features), sharex=True, sharey="row", squeeze=False)
    sizes = sorted({points for curves in results.values() for _, points in curves})
    for features, (time_axes, memory_axes) in zip(all_features, grid.T, strict=True):
        for name, curves in results.items():
            line = {n: curves[features, n] for n in sizes if (features, n) in curves}
            milliseconds = [each.seconds * 1e3 for each in line.values()]
            mebibytes = [max(1, each.call_bytes / 2**20) for each in line.values()]
            time_axes.loglog([*line], milliseconds, marker="o", label=name)
            memory_axes.loglog([*line], mebibytes, marker="o")
        time_axes.set_title(f"{features} features")
        memory_axes.set_xlabel("N")
        memory_axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
        memory_axes.set_xticks([], minor=True)
    for axes in grid.flat:
        axes.grid(alpha=0.3)
    grid[0, 0].set_ylabel("time (ms)")
    grid[1, 0].set_ylabel("added peak memory (MiB, at least 1)")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = command_line("benchmarks.scaling", __doc__, "scaling")
    parser.add_argument("--points", nargs="+", type=int, default=[2000, 4000, 8000, 16000])
    parser.add_argument("--features", nargs="+", type=int, default=[3, 16, 64])
    parser.add_argument(
        "--peers",
        nargs="+",
        choices=[*CONTESTANTS, "keops"],
        default=PEERS,
        metavar="PEER",
        help=f"the columns (default: {' '.join(PEERS)})",
    )
    options = parser.parse_args()
    if importlib.util.find_spec("matplotlib") is None:
        parser.error("matplotlib is not installed: pip install '.[bench]'")
    names = [*options.peers]
    if "keops" in names and importlib.util.find_spec("pykeops") is None:
        progress("Leaving out KeOps, which is not installed: pip install '.[peers]'")
        names.remove("keops")

    results = {
        name: in_fresh_process(
            measure, name, options.points, options.features, environment=NO_COMPILE_WORKERS
        )
        for name in names
    }
    times, memories = [], []
    for key in product(options.features, sorted(options.points)):
        label = [str(key[0]), f"{key[1]:,}"]
        found = [curves.get(key) for curves in results.values()]
        times.append(label + [duration(each.seconds) if each else ABSENT for each in found])
        memories.append(label + [each.memory() if each else ABSENT for each in found])
    header = ["features", "N", *names]
    picture = Path(f"{options.output}.png")
    sections = [
        f"![Time and peak memory over N]({picture.name})",
        table(header, times),
        table(header, memories),
        f"A dash marks a point that would not fit in the host's memory.\n{LEGEND}",
    ]
    records = [
        {"contestant": name, "features": features, "points": points, **asdict(found)}
        for name, curves in results.items()
        for (features, points), found in curves.items()
    ]
    publish(options.output, "Scaling", sections, {"measurements": records})
    plot(results, options.features, picture)


if __name__ == "__main__":
    main()
