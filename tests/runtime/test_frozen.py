import gc
import weakref

import pytest
import torch
from torch import nn, randn

from dynabackend.runtime import frozen_values
from tests.support import assert_same, check, compare, compile_strict, own_kernels


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 64, 3, padding=1)
        self.norm = nn.BatchNorm2d(64)
        self.head = nn.Linear(64, 128)
        self.gain = nn.Parameter(randn(128))
        self.eval()

    def forward(self, x):
        pixels = self.norm(self.conv(x)).relu().flatten(2).mT.contiguous()
        return self.head(pixels) * self.gain.softmax(0)


@pytest.fixture(autouse=True)
def inference(monkeypatch):
    own_kernels(monkeypatch)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("dynamic", [False, True])
def test_work_on_parameters_is_done_once(dynamic):
    net, x = Net(), randn(2, 8, 9, 9)
    compiled = check(net, x, freeze=True, dynamic=dynamic, rtol=1e-4, atol=1e-5)
    once = [launch for launch in compiled.launches if launch.is_frozen]
    assert {"_softmax", "addmm"} <= {op for launch in once for op in launch.ops}
    before = compiled(x)
    net.gain.neg_()
    assert_same(compiled(x), before, exact=True)


def test_without_the_option_a_changed_weight_is_seen():
    net, x = Net(), randn(2, 8, 9, 9)
    compiled = check(net, x, rtol=1e-4, atol=1e-5)
    for parameter in net.parameters():
        parameter.data.mul_(-2)
    assert_same(compiled(x), net(x), rtol=1e-4, atol=1e-5)


def test_modules_that_share_a_graph_keep_their_own_values():
    compiled, x = compile_strict(lambda net, x: net(x), freeze=True), randn(2, 8, 9, 9)
    nets = [Net(), Net()]
    for net in nets * 2:
        assert_same(compiled(net, x), net(x), rtol=1e-4, atol=1e-5)
    assert compiled.dynamo_graphs == 1 and any(launch.is_frozen for launch in compiled.launches)
    watcher = weakref.ref(net.gain)
    del net, nets[1]
    gc.collect()
    assert watcher() is None


def test_a_constant_output_is_still_a_fresh_tensor():
    net = Net()
    compiled = check(lambda x: (net.gain.exp(), x + net.gain.exp()), randn(128), freeze=True)
    compiled(randn(128))[0].zero_()
    assert_same(compiled(torch.zeros(128)), (net.gain.exp(),) * 2)


def test_a_plain_attribute_is_not_frozen():
    net = Net()
    net.logits, net.pinned = randn(128), randn(128)
    net.register_buffer("table", randn(128))
    torch._dynamo.mark_static_address(net.pinned)
    fn = lambda x: x * net.logits.softmax(0) + net.pinned.exp() + net.table.sin()
    compiled = check(fn, randn(4, 128), freeze=True)
    assert [launch.ops for launch in compiled.launches if launch.is_frozen] == [["sin"]]
    net.logits.normal_(), net.pinned.normal_()
    assert_same(compiled(x := randn(4, 128)), fn(x))


def test_all_shapes_share_one_packed_copy():
    layer = nn.Linear(512, 384)
    compiled, before = compile_strict(layer, freeze=True), len(frozen_values._shared)
    for rows in (16, 17, 18, 100):
        compare(compiled, layer, randn(rows, 512), rtol=1e-4, atol=1e-5)
    assert sum(launch.is_frozen for launch in compiled.launches) == 4
    assert len(frozen_values._shared) <= before + 1
