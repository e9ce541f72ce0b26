"""What a streamed matrix adds to the peak resident size, at sizes where it would be large.

Needs Linux with glibc.
"""

from benchmarks.harness.contestants import CONTESTANTS
from benchmarks.harness.footprint import footprint
from benchmarks.harness.isolation import in_fresh_process
from benchmarks.harness.output import command_line, progress, publish, table
from benchmarks.programs import streaming
from benchmarks.workloads import WORKLOADS
from dynabackend.runtime import recycling

# At these sizes each workload's matrix would take 512 MiB and 4 GiB.
SIZES = {
    "nearest_neighbours": (11_586, 32_768),
    "retrieval": (3_356, 26_844),
    "softcap_attention": (4_096, 11_586),
    "window_attention": (5_793, 16_384),
    "linear_cross_entropy": (4_195, 33_555),
    "contrastive_loss": (11_586, 32_768),
    "biased_attention": (5_793, 16_384),
}
OURS = ("dynabackend", "dynabackend-dynamic")


def added_bytes(name: str, size: int, contestant_name: str) -> int:
    """Return the peak of a second call, beyond its inputs, results and gradients."""
    contestant, trains = CONTESTANTS[contestant_name], WORKLOADS[name].trains
    program = getattr(streaming, name)(size)
    # Blocks that the first call left for reuse would hide the second one's.
    found, _, results = footprint(contestant, program, trains, between_calls=recycling.release)
    return max(0, found.call_bytes - sum(result.nbytes for result in results.values()))


def main() -> None:
    parser = command_line("benchmarks.streamed_memory", __doc__, "streamed_memory")
    parser.add_argument("names", nargs="*", default=[*SIZES], help=", ".join(SIZES))
    options, found = parser.parse_args(), {}
    if unknown := set(options.names) - SIZES.keys():
        parser.error(f"{min(unknown)} is not streamed; these are: {', '.join(SIZES)}")
    for name in options.names:
        progress(name)
        found[name] = [
            in_fresh_process(added_bytes, name, size, contestant, environment={})
            for size in SIZES[name]
            for contestant in OURS
        ]
    header = ["workload", "512 MiB", "512 MiB, dynamic", "4 GiB", "4 GiB, dynamic"]
    rows = [[name, *(f"{n / 2**20:.1f} MiB" for n in added)] for name, added in found.items()]
    publish(options.output, "Memory of streamed matrices", [table(header, rows)], {"bytes": found})


if __name__ == "__main__":
    main()
