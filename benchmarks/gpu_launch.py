"""The host's time for one launch, beside Inductor's, against a stand-in for the CUDA driver.

It needs no GPU. The driver's own time, which is the same for both, is left out, and so are the
allocation of results and the check of the current device.
"""

import sys
from collections.abc import Callable

import torch

from benchmarks.gpu_counts import COUNTED_TARGET, compilations_of, gpu_kernels, inductor_counts
from benchmarks.harness.gpu_inductor import load_kernel, make_launchable
from benchmarks.harness.output import command_line, duration, publish, ratio, table
from benchmarks.harness.race import median_seconds
from benchmarks.harness.stand_in_driver import StandInDriver
from benchmarks.workloads import WORKLOADS
from dynabackend.targets.gpu import TritonKernel
from dynabackend_codegen.gpu.arch import GpuArch
from dynabackend_codegen.gpu.loading import load

NAMES = ("tiny_chain", "residual_layer_norm", "adam_step")
ROUNDS, CALLS = 31, 500


def launches(name: str) -> dict[str, Callable[[], object]]:
    """Ways to launch the one kernel of a workload, as each side's generated program does."""
    import triton

    ((launch, kernel),) = gpu_kernels(compilations_of(WORKLOADS[name], COUNTED_TARGET)).items()
    ours, usual = TritonKernel(kernel, launch.device), load(kernel.code_for([])).launch
    tensors = tuple(torch.empty(16, dtype=tensor.dtype) for tensor in launch.tensors)
    (source,) = inductor_counts(WORKLOADS[name]).sources
    theirs, stream = load_kernel(source), triton.runtime.driver.active.get_current_stream
    make_launchable(theirs)
    kinds = [kind for kind in theirs.triton_meta["signature"].values() if kind != "constexpr"]
    args = [torch.empty(16) if kind.startswith("*") else 64 for kind in kinds]
    return {
        "dynabackend": lambda: ours.run(tensors, [], []),
        "Inductor": lambda: theirs.run(*args, stream=stream(0)),
        "Triton's own": lambda: usual(*tensors),
    }


def main() -> int:
    options = command_line("benchmarks.gpu_launch", __doc__, "gpu-launch").parse_args()
    driver, data = StandInDriver(GpuArch.parse(COUNTED_TARGET)), {}
    for name in NAMES:
        ways = launches(name)
        with driver.recording() as launched:
            for work in (*ways.values(), *ways.values()):
                work()
        assert len(launched) == 2 * len(ways)
        seconds = median_seconds([*ways.values()], ROUNDS, 0, CALLS)
        data[name] = dict(zip(ways, seconds, strict=True))
    rows = [
        [name, *map(duration, times.values()), ratio(times["Inductor"] / times["dynabackend"])]
        for name, times in data.items()
    ]
    sections = [table(["kernel", *ways, "Inductor / ours"], rows)]
    publish(options.output, "Host time of a GPU launch, on a stand-in driver", sections, data)
    return 0


if __name__ == "__main__":
    sys.exit(main())
