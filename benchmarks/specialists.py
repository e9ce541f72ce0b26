"""Races streamed matrices against the libraries that were written for each of them."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.harness.contestants import CONTESTANTS, Contestant
from benchmarks.harness.footprint import footprint
from benchmarks.harness.output import command_line, duration, progress, publish, ratio, table
from benchmarks.harness.race import race
from benchmarks.workloads import WORKLOADS

OURS = CONTESTANTS["dynabackend"]


@dataclass(frozen=True)
class Specialist(Contestant):
    """It runs a program of its own. `prepare` is given the arguments, and is not timed."""

    prepare: Callable[..., Callable[..., Any]] | None = None
    workload: str = ""

    def compile(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        assert self.prepare
        return super().compile(self.prepare(*WORKLOADS[self.workload].build()[1]))


def faiss_search(k: int, metric: str) -> Callable[..., Callable[..., Tensor]]:
    def prepare(_: Tensor, points: Tensor) -> Callable[..., Tensor]:
        import faiss

        index = getattr(faiss, f"IndexFlat{metric}")(points.size(1))
        index.add(points.numpy())
        return lambda queries, _: torch.from_numpy(index.search(queries.numpy(), k)[0])

    return prepare


def keops_neighbours(x: Tensor, y: Tensor) -> Tensor:
    from pykeops.torch import LazyTensor

    return LazyTensor(x[:, None]).sqdist(LazyTensor(y[None])).Kmin(16, dim=1)


def keops_retrieval(q: Tensor, docs: Tensor) -> Tensor:
    from pykeops.torch import LazyTensor

    return -(-(LazyTensor(q[:, None]) | LazyTensor(docs[None]))).Kmin(10, dim=1)


def flex(window: float, score_mod: Any = None) -> Callable[..., Callable[..., Tensor]]:
    def prepare(q: Tensor, *_: Tensor) -> Callable[..., Tensor]:
        is_seen = lambda b, h, i, j: (i >= j) & (i - j < min(window, q.size(-2)))
        mask = create_block_mask(is_seen, None, None, q.size(-2), q.size(-2), q.device)
        return lambda q, k, v: flex_attention(q, k, v, score_mod, mask)

    return prepare


def fused_window(q: Tensor, *_: Tensor) -> Callable[..., Tensor]:
    mask = torch.ones(q.size(-2), q.size(-2), dtype=torch.bool).tril().triu(-255)
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask)


def fused_bias(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor) -> Callable[..., Tensor]:
    ahead = torch.arange(q.size(-2)) - torch.arange(q.size(-2))[:, None]
    bias = (slopes[None, :, None, None] * ahead).masked_fill(ahead > 0, -math.inf)
    return lambda q, k, v, _: F.scaled_dot_product_attention(q, k, v, bias)


FAISS, KEOPS = Specialist("faiss", requires="faiss"), Specialist("KeOps", requires="pykeops")
FLEX, FUSED = Specialist("flex_attention", "inductor"), Specialist("fused attention")
# Fused attention has no soft cap, and on a CPU `flex_attention` has no backward pass.
RIVALS = {
    "nearest_neighbours": [(FAISS, faiss_search(16, "L2")), (KEOPS, lambda *_: keops_neighbours)],
    "retrieval": [(FAISS, faiss_search(10, "IP")), (KEOPS, lambda *_: keops_retrieval)],
    "softcap_attention": [(FLEX, flex(math.inf, lambda s, *_: (s / 30).tanh() * 30))],
    "window_attention": [(FLEX, flex(256)), (FUSED, fused_window)],
    "biased_attention": [(FUSED, fused_bias)],
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = command_line("benchmarks.specialists", __doc__, "specialists")
    parser.add_argument("names", nargs="*", default=[*RIVALS], help=", ".join(RIVALS))
    parser.add_argument("--seconds", type=float, default=3.0)
    options, rows, outcomes = parser.parse_args(arguments), [], []
    if unknown := set(options.names) - RIVALS.keys():
        parser.error(f"{min(unknown)} has no specialists; these have: {', '.join(RIVALS)}")
    torch._inductor.config.compile_threads = 1
    for name in options.names:
        progress(name)
        workload = WORKLOADS[name]
        rivals = [replace(x, prepare=how, workload=name) for x, how in RIVALS[name] if x.installed]
        outcomes.append(outcome := race(workload, [OURS, *rivals], options.seconds))
        for each in (OURS, *rivals):
            if each.name in outcome.failures or OURS.name in outcome.failures:
                rows.append([name, each.name, outcome.failures.get(each.name, ""), "", ""])
                continue
            seconds, ours = (outcome.timings[x.name].seconds for x in (each, OURS))
            memory = footprint(each, workload.build(), workload.trains)[0].memory()
            rows.append([name, each.name, duration(seconds), ratio(seconds / ours), memory])
    header = ["workload", "contestant", "time", "our lead", "memory of a call (with what is kept)"]
    data = {"outcomes": [*map(asdict, outcomes)]}
    publish(options.output, "Beside the specialists", [table(header, rows)], data)
    return int(any(OURS.name in outcome.failures for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
