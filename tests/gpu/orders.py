"""Orders of forward and backward calls, in all of which CUDA graphs must train as eager does."""

import copy
from unittest import mock

import torch
from torch import nn

from tests.support import assert_same, compile_strict


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = (
            nn.Linear(16, 16),
            nn.Linear(16, 16),
            nn.BatchNorm1d(16),
        )

    def forward(self, x):
        x = self.norm(self.first(x)).sin()
        torch._dynamo.graph_break()
        return self.second(x).sin().square()


def steps(model, xs, kept):
    for x in xs:
        kept.append(model(x))
        kept[-1].sum().backward()
        torch.compiler.cudagraph_mark_step_begin()


def two_forward_calls(model, xs, kept):
    for x in xs:
        kept += [model(x), model(-x)]
        (kept[-1] * kept[-2]).sum().backward()


def graphs_that_are_sometimes_retained(model, xs, kept):
    losses = []
    for x in xs:
        losses.append(model(x).sum())
        losses[-1].backward(retain_graph=len(losses) % 2 == 1)
    for loss in losses[::2]:
        loss.backward(retain_graph=True)
        loss.backward()


def backward_passes_that_come_late_or_never(model, xs, kept):
    kept += map(model, xs)
    steps(model, xs[:2], [])
    with torch.inference_mode():
        kept += map(model, xs[:3])
    for result in kept[1 : len(xs) : 2]:
        result.sum().backward()


def gradients_that_are_kept(model, xs, kept):
    for x in xs:
        kept += torch.autograd.grad(model(x).sum(), x)


def hooks_that_keep_storages(model, xs, kept):
    pack = lambda x: (x.dtype, x.untyped_storage(), x.storage_offset(), x.shape, x.stride())
    unpack = lambda parts: torch.empty(0, dtype=parts[0], device=parts[1].device).set_(*parts[1:])
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        results = [*map(model, xs)]
    for result in results:
        result.sum().backward()


def saved_tensors_that_the_user_views(model, xs, kept):
    for x in xs:
        result = model(x)
        saved = [each[:] for each in getattr(result.grad_fn, "saved_tensors", ()) if each.ndim]
        kept.append(result)
        result.sum().backward()
        held = [*map(torch.clone, saved)]
        model(-x)
        assert all(map(torch.equal, saved, held))


def check_all(device, **options):
    """Each order gives eager's results, gradients and buffers, and graphs are replayed in it."""
    ours = Network().to(device)
    eagers, compiled = copy.deepcopy(ours), compile_strict(ours, fullgraph=False, **options)
    for scenario in [
        steps,
        two_forward_calls,
        graphs_that_are_sometimes_retained,
        backward_passes_that_come_late_or_never,
        gradients_that_are_kept,
        hooks_that_keep_storages,
        saved_tensors_that_the_user_views,
        steps,
    ]:
        values, outcomes, graph = torch.randn(5, 8, 16, device=device), [], torch.cuda.CUDAGraph
        for module, model in ((ours, compiled), (eagers, eagers)):
            module.zero_grad()
            xs, kept = [x.clone().requires_grad_() for x in values], []
            with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as spy:
                scenario(model, xs, kept)
            assert model is eagers or spy.call_count >= 2 * len(xs), scenario.__name__
            gradients = [x.grad for x in (*xs, *module.parameters())]
            outcomes.append((kept, gradients, [*module.buffers()]))
        assert_same(*outcomes, rtol=1e-3, atol=1e-3, strides=False)
