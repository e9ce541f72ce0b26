"""A compiled `optimizer.step` is fused, works in place and follows eager."""

import functools

import pytest
import torch
from torch import nn, optim

from tests.support import IS_OLD_TORCH, assert_same, compile_strict

OPTIMIZERS = {
    "sgd": functools.partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": functools.partial(optim.Adam, amsgrad=True),
    "adamw": optim.AdamW,
    "adafactor": functools.partial(optim.Adafactor, eps=(1e-7, 1e-3)),
}
SHAPES = [(12, 20), (20,), (12, 20), (20,)]


def steps(name, foreach, compile, count=4):
    torch.manual_seed(0)
    parameters = [nn.Parameter(torch.randn(shape)) for shape in SHAPES]
    addresses = [parameter.data_ptr() for parameter in parameters]
    optimizer = OPTIMIZERS[name](parameters, lr=0.01, foreach=foreach)
    step = compile(optimizer.step)
    for _ in range(count):
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        step()
    assert addresses == [parameter.data_ptr() for parameter in parameters]
    return step, (parameters, [dict(sorted(optimizer.state[p].items())) for p in parameters])


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_step(name, foreach):
    with torch._dynamo.config.patch(capture_scalar_outputs=name == "adafactor"):
        compiled, ours = steps(name, foreach, functools.partial(compile_strict, fullgraph=False))
    assert_same(ours, steps(name, foreach, lambda step: step)[1])
    assert not compiled.fallbacks
    # SGD's first step makes its momentum, so it is another graph.
    assert 1 <= compiled.dynamo_graphs <= (2 if name == "sgd" else 1)
    plan = compiled.compilations[-1].plan
    updates = [update for update in plan.graph.mutations if update.target.shape in SHAPES]
    assert updates
    if not (IS_OLD_TORCH and name == "adafactor"):
        assert all(update.value in plan.destinations for update in updates)
    if name != "adafactor":
        assert sum(any(t.ndim for t in k.written) for k in plan.launches) <= len(SHAPES)
