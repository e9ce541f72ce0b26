"""What kernels must show in their plans and machine code, for each kind of program."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch

from benchmarks.gpu.counts import CARD, Counts
from benchmarks.gpu.variations import VARIATIONS
from benchmarks.gpu.workloads import WORKLOADS
from benchmarks.gpu_counts import elements
from benchmarks.harness import sass
from dynabackend.options import Options
from dynabackend.report.traffic import temporary_bytes
from dynabackend_codegen.gpu.arch import GpuArch

PROGRAMS = WORKLOADS | VARIATIONS
_FULL = 9 * GpuArch.parse(CARD).processors // 10  # one wave of large tiles may leave a few idle
_WORK_OF_A_PROGRAM = 1 << 13  # with less for each, a kernel is over in about the time of its launch
_CHUNK_ROWS = 4096


class Requirement(NamedTuple):
    row: str
    text: str
    names: Collection[str]
    holds: Callable[[Counts], bool]
    reads_code: bool = False


def _of(suite: str, *names: str) -> list[str]:
    return [*names, *(name for name, each in PROGRAMS.items() if each.suite == suite)]


def _stores_no_pairs(counts: Counts) -> bool:
    q, k, *_ = counts.workload.build("meta")[1]
    lengths = Counter(x.size(-2) for x in (q, k))
    return not any(lengths <= Counter(map(x.env.estimate, x.shape)) for x in counts.stored)


def _has_few_launches(counts: Counts) -> bool:
    masks_by_data = len(counts.workload.build("meta")[1]) > 3
    return counts.launch_count("inference", "forward") <= 3 + masks_by_data


def _fills_device(counts: Counts) -> bool:
    return all(x.programs >= _FULL or x.work < _FULL * _WORK_OF_A_PROGRAM for x in counts.launches)


def _splits_all(counts: Counts) -> bool:
    return all(launch.programs >= _FULL for launch in counts.busiest)


def _fits_memory(counts: Counts) -> bool:
    """Beside the matrix, the operands may each have a copy and a sum in float32."""
    rows, columns, *_ = counts.workload.build("meta")[1]
    room = max(Options().memory_budget, _CHUNK_ROWS * len(columns) * columns.itemsize)
    room += 6 * (rows.numel() + columns.numel())
    return all(temporary_bytes(x.plan, x.plan.graph.returned) <= room for x in counts.plans)


def _is_near_hand(counts: Counts) -> bool:
    limit = 1.25 * counts.by_hand[0].instructions[-1]
    return all(launch.loops.instructions[-1] <= limit for launch in counts.busiest)


def _reads_twice(counts: Counts) -> bool:
    """A scan that programs share reads its terms once more, for the totals of its chunks."""
    return max(counts.reads) <= 2 + any(x.stages[0].nest.scans for x in counts.launches)


def _saves_no_copy(counts: Counts) -> bool:
    logits = counts.workload.build("meta")[1][0]
    return not any(
        x.dtype is torch.float32 and elements(x) >= logits.numel() for x in counts.stored
    )


_ATTENTION = [name for name in _of("attention") + _of("other_attention") if "decode" not in name]
_BACKWARD = [name for name in _ATTENTION if PROGRAMS[name].trains]
_CAUSAL = ("causal_attention", "head_40", "head_80_float16", "dynamic_length", "grouped_queries")
_DECODING = _of("other_decoding", "decode_attention")
_LOSSES = _of("other_losses", "linear_cross_entropy_step", "contrastive_loss_step")
_BY_HAND = ("gaussian_matvec", "nbody", "sinkhorn_step", "nearest_neighbours")
_PAIRS = _of("other_pairs", *_BY_HAND, "kernel_mmd_step", "fourier_sum", "retrieval")
_SOFTMAX = ("softmax", "softmax_long", "few_log_softmax", "softmax_scan", "product_softmax")
_ENTROPY = ("cross_entropy_step", "smoothed_cross_entropy_step")

REQUIREMENTS = (
    Requirement("Attention", "No stored mask or scores", _ATTENTION, _stores_no_pairs),
    Requirement("Attention", "3 launches; 4 if data sets the mask", _ATTENTION, _has_few_launches),
    Requirement(
        "Attention",
        "16 instructions a score, if causal",
        _CAUSAL,
        lambda counts: counts.busiest[0].loops.instructions[-1] <= 16,
        reads_code=True,
    ),
    Requirement(
        "Attention",
        "No serialised wgmma",
        _ATTENTION,
        lambda counts: not any(sass.has_serialised_products(x.binary) for x in counts.busiest),
        reads_code=True,
    ),
    Requirement(
        "Its backward",
        "Seven products in two kernels",
        _BACKWARD,
        lambda counts: sorted(counts.products("backward")) == [3, 4],
    ),
    Requirement("Decoding", "Keys and values read once", _DECODING, lambda x: max(x.reads) == 1),
    Requirement("Decoding", "Split over the whole device", _DECODING, _splits_all),
    Requirement("Losses", "No product in backward", _LOSSES, lambda x: not x.products("backward")),
    Requirement("Losses", "Within the budget or 4,096 rows", _LOSSES, _fits_memory),
    Requirement("Losses", "48 launches", _LOSSES, lambda counts: counts.launch_count() <= 48),
    Requirement(
        "Pairs",
        "No shuffle or checked division",
        _PAIRS,
        lambda counts: not any(x.loops.shuffles or x.loops.divisions for x in counts.busiest),
        reads_code=True,
    ),
    Requirement("Pairs", "1.25x the instructions by hand", _BY_HAND, _is_near_hand, True),
    Requirement("Long rows", "Softmax reads twice; thrice with a scan", _SOFTMAX, _reads_twice),
    Requirement("Long rows", "No float32 copy of the logits", _ENTROPY, _saves_no_copy),
    Requirement(
        "Long rows", "A scan uses the whole device", _of("other_scans", "long_cumsum"), _splits_all
    ),
    Requirement(
        "Every kernel",
        "No spills",
        PROGRAMS,
        lambda counts: not any(launch.binary.spilled_bytes for launch in counts.launches),
        reads_code=True,
    ),
    Requirement("Every kernel", f"{_FULL} programs, given work for them", PROGRAMS, _fills_device),
)
