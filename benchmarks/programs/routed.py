"""Programs in which an index picks each row's matrix, and the training steps of such programs."""

import torch
import torch.nn.functional as F
from torch import randint, randn

from benchmarks.programs import indexed
from benchmarks.programs.registry import Program, workload


def _trained(program: Program) -> Program:
    fn, args = program
    return fn, tuple(x.requires_grad_(x.is_floating_point()) for x in args)


def _grouped(x, weights, ends):
    if x.dtype is torch.float64:  # that of the run which checks the others, and which the op lacks
        runs = x.tensor_split(ends[:-1].tolist())
        return torch.cat([run @ weight for run, weight in zip(runs, weights, strict=True)])
    return torch._grouped_mm(x, weights, ends)


@workload("routed")
def adapters(n: int = 1000) -> Program:
    def fn(x, adapter, down, up):
        return x + 2 * (x[:, None] @ down[adapter] @ up[adapter]).squeeze(1)

    return fn, (randn(n, 768), randint(12, (n,)), randn(12, 768, 16) / 28, randn(12, 16, 768) / 4)


@workload("routed")
def relational_graph(n: int = 30_000) -> Program:
    def fn(x, source, target, relation, weights):
        messages = torch.bmm(x[source, None], weights[relation]).squeeze(1)
        return torch.zeros_like(x).index_add_(0, target, messages).relu()

    relation = (torch.rand(n) ** 3 * 11).long()  # the first relations are far the most common
    return fn, (randn(3000, 48), *randint(3000, (2, n)), relation, randn(11, 48, 48) / 7)


@workload("routed")
def sorted_experts(n: int = 1024) -> Program:
    def fn(x, ends, gate_up, down):
        gate, up = _grouped(x, gate_up.mT, ends).chunk(2, -1)
        return _grouped(F.silu(gate) * up, down.mT, ends)

    ends = randint(32, (n,)).bincount(minlength=32).cumsum(0).int()
    weights = randn(32, 384, 256) / 16, randn(32, 256, 192) / 14
    return fn, (randn(n, 256).bfloat16(), ends, *(w.bfloat16() for w in weights))


@workload("routed")
def experts_for_a_few_tokens() -> Program:
    return indexed.experts(4)


@workload("routed_training")
def experts_step() -> Program:
    return _trained(indexed.experts())


@workload("routed_training")
def edge_network_step() -> Program:
    return _trained(indexed.edge_network())


@workload("routed_training")
def adapters_step() -> Program:
    return _trained(adapters())


@workload("routed_training")
def relational_graph_step() -> Program:
    return _trained(relational_graph())
