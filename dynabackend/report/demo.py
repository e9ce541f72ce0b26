"""Compiles two programs, checks them against eager and times both versions."""

from __future__ import annotations

import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from dynabackend.report.explain import Recorder, Report
from dynabackend.report.render import text

_ROUNDS = 9
_SECONDS_A_ROUND = 0.05


def kernel_sums(x: torch.Tensor, y: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    distances = ((x[:, None, :] - y[None, :, :]) ** 2).sum(-1)
    return (torch.exp(-distances) * weights).sum(1)


def run_demo() -> bool:
    """Run the demonstration, and return whether both programs agree with eager."""
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    threads = text.counted(torch.get_num_threads(), "thread")
    print(f"torch {torch.__version__}, float32, on {device}, {threads}")
    with device, torch.no_grad():
        points = torch.randn(2000, 3), torch.randn(2000, 3), torch.rand(2000)
        layer = nn.TransformerDecoderLayer(128, 4, 512, batch_first=True, activation="gelu")
        transformer = nn.TransformerDecoder(layer, num_layers=2).eval()
        tokens = torch.randn(4, 64, 128), torch.randn(4, 64, 128)
    with torch.no_grad():
        agreements = [
            _show("Outer product: Gaussian sums over 2000 x 2000 points", kernel_sums, points),
            _show("Transformer: 2 decoder layers of width 128, 4 x 64 tokens", transformer, tokens),
        ]
    return all(agreements)


def _show(title: str, program: Callable[..., Any], args: Sequence[torch.Tensor]) -> bool:
    print(f"\n{title}", flush=True)
    report = Report()
    compiled = torch.compile(program, backend=Recorder(report), options={"strict": True})
    actual, expected = compiled(*args), program(*args)
    print(f"  {text.summary(report)}")
    fused_ops = Counter(", ".join(sorted(k.ops)) for k in report.kernels if len(k.ops) > 1)
    for ops, count in fused_ops.items():
        print(f"    fused in {text.counted(count, 'kernel')}: {ops}")
    ours = text.format_bytes(sum(graph.bytes_moved for graph in report.graphs))
    theirs = text.format_bytes(sum(graph.eager_bytes_moved for graph in report.graphs))
    print(f"  moves {ours}; eager moves {theirs}")
    try:
        torch.testing.assert_close(actual, expected)
    except AssertionError as mismatch:
        print(f"  DIFFERS from eager: {mismatch}")
        return False
    print(f"  agrees with eager: the largest difference is {(actual - expected).abs().max():.1e}")
    rounds = [(_seconds(program, args), _seconds(compiled, args)) for _ in range(_ROUNDS)]
    eager, fused = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"  eager {eager * 1e3:.2f} ms, dynabackend {fused * 1e3:.2f} ms: {eager / fused:.2f}x "
        f"(medians of {_ROUNDS} interleaved rounds)"
    )
    return True


def _seconds(function: Callable[..., Any], args: Sequence[torch.Tensor]) -> float:
    """Return the mean time of one call, over one round of calls."""
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _SECONDS_A_ROUND or not calls:
        function(*args)
        if args[0].is_cuda:
            torch.cuda.synchronize()
        calls += 1
    return elapsed / calls
