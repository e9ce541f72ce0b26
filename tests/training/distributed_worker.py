"""One of two gloo processes. It compares compiled training with eager, and names what passed."""

import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from tests.support import assert_same, compare, compile_strict

WIDTH = 512  # a weight fills one bucket of DDP
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        return x + self.norm(self.linear(x)).tanh()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = Layer(), Layer()

    def forward(self, x):
        return self.second(self.first(x))


def trained(model, run):
    torch.manual_seed(1 + dist.get_rank())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        run(torch.randn(4, WIDTH)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [*model.parameters()]


def ddp():
    # A bucket for each layer makes Dynamo split the graph, and call the backend on fake tensors.
    ours, theirs = (DistributedDataParallel(Network(), bucket_cap_mb=1) for _ in range(2))
    compiled = compile_strict(ours, fullgraph=False)
    assert_same(trained(ours, compiled), trained(theirs, theirs))
    assert compiled.dynamo_graphs > 1 and compiled.launches
    with torch.no_grad():
        x = torch.randn(4, WIDTH)
        assert_same(compiled(x), theirs(x))


def fsdp2():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    ours, theirs = Network(), Network()
    for model in (ours, theirs):
        for module in (*model.children(), model):
            fully_shard(module, mesh=mesh)
    compiled = compile_strict(ours, fullgraph=False)
    shards = [[p.to_local() for p in trained(*run)] for run in ((ours, compiled), (theirs, theirs))]
    assert_same(*shards)
    assert compiled.launches


def functional_collectives():
    group = dist.group.WORLD

    def fn(x, w):
        total = collectives.all_reduce(x.detach().exp(), "sum", group)
        peak = collectives.all_reduce(x.detach() * 2, "max", group)
        whole = collectives.all_gather_tensor_autograd(w.sin(), 0, group)
        part = collectives.reduce_scatter_tensor_autograd((whole * x).tanh(), "sum", 0, group)
        return part * (peak / total)[:2]

    torch.manual_seed(dist.get_rank())
    compiled = compile_strict(fn)
    compare(
        compiled, fn, torch.randn(4, 6, requires_grad=True), torch.randn(2, 6, requires_grad=True)
    )
    issued = [
        [name for node in each.plan.graph.calls for name in COLLECTIVES if name in node.op_name]
        for each in compiled.compilations
    ]
    assert issued == [
        ["all_reduce", "all_reduce", "all_gather", "reduce_scatter"],
        ["all_gather", "reduce_scatter"],
    ], issued


if __name__ == "__main__":
    rank, rendezvous = sys.argv[1:]
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=int(rank), world_size=2)
    for scenario in (functional_collectives, ddp, fsdp2):
        scenario()
        print(scenario.__name__, flush=True)
    dist.destroy_process_group()
