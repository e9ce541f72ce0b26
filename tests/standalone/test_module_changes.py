"""`compile_graph` follows every change to the modules that a graph calls."""

import dataclasses
import functools
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.nn.modules import module as hooks
from torch.nn.utils import parametrizations, parametrize, prune

import dynabackend
from dynabackend.standalone import watching
from tests.standalone.support import Checked

pytestmark = pytest.mark.filterwarnings("error::dynabackend.errors.FallbackWarning")
randn = torch.randn

GAIN = 1.0


class _Leaves(fx.Tracer):
    def is_leaf_module(self, module, name):
        return True


def calling(*modules):
    """A graph that calls each module, and has not traced into any."""
    root = nn.Sequential(*modules, nn.Tanh())
    return fx.GraphModule(root, _Leaves().trace(root))


def assert_follows(gm, change, x):
    check = Checked(gm)
    check(x)
    before = check.run(x)
    change()
    count = check(x)
    assert not torch.equal(check.run(x), before), "the change has no effect"
    assert check(x) == count


def doubled(module, args, result):
    return 2 * result


def shifted(module, args):
    return (args[0] + 1,)


class Negated(nn.Module):
    def forward(self, x):
        return -x


def wrap_forward(module):
    inner = module.forward
    module.forward = lambda *args: inner(*args) + 1


def bind_forward(module):
    module.forward = types.MethodType(lambda self, x: x * self.bias, module)


LINEAR_CHANGES = {
    "hook": lambda m: m.register_forward_hook(doubled),
    "pre-hook": lambda m: m.register_forward_pre_hook(shifted),
    "hook with keywords": lambda m: m.register_forward_hook(
        lambda module, args, kwargs, result: result * module.bias, with_kwargs=True
    ),
    "wrapped forward": wrap_forward,
    "bound forward": bind_forward,
    "class": lambda m: setattr(m, "__class__", Negated),
    "parametrization": lambda m: parametrize.register_parametrization(m, "weight", Negated()),
    "spectral norm": lambda m: parametrizations.spectral_norm(m).eval(),
    "pruning": lambda m: prune.l1_unstructured(m, "weight", 0.5),
    "pruning and a hook": lambda m: prune.identity(m, "weight").register_forward_hook(doubled),
}


@pytest.mark.parametrize("name", LINEAR_CHANGES)
def test_a_change_to_a_called_module(name):
    linear = nn.Linear(8, 8)
    assert_follows(calling(linear), lambda: LINEAR_CHANGES[name](linear), randn(4, 8))


@pytest.mark.parametrize("name", ["hook", "pre-hook", "wrapped forward"])
def test_a_change_to_the_graph_module(name):
    gm = calling(nn.Linear(8, 8))
    assert_follows(gm, lambda: LINEAR_CHANGES[name](gm), randn(4, 8))


def test_an_edit_of_the_graph_is_seen_once_it_is_recompiled():
    gm = fx.symbolic_trace(lambda x: torch.sin(x))

    def edit():
        gm.graph.find_nodes(op="call_function", target=torch.sin)[0].target = torch.cos
        gm.recompile()

    assert_follows(gm, edit, randn(5))


def test_removing_a_hook_or_going_back_to_a_mode_compiles_nothing():
    linear = nn.Linear(8, 8)
    gm, x = calling(linear, nn.BatchNorm1d(8)), randn(4, 8)
    check = Checked(gm.eval())
    check(x)
    with linear.register_forward_hook(doubled):
        assert check(x) == 2
    assert [check(x), (gm.train(), check(x))[1], (gm.eval(), check(x))[1]] == [2, 3, 3]


def test_the_order_of_hooks():
    linear = nn.Linear(8, 8)
    first = linear.register_forward_hook(doubled)
    linear.register_forward_hook(lambda module, args, result: result + 1)
    assert_follows(calling(linear), lambda: linear._forward_hooks.move_to_end(first.id), randn(8))


def test_global_hooks_are_given_the_module_itself():
    linear = nn.Linear(8, 8)
    check, x = Checked(calling(linear)), randn(4, 8)
    check(x)
    with hooks.register_module_forward_hook(lambda m, _, y: 2 * y if m is linear else y):
        assert check(x) == 2
    with hooks.register_module_forward_pre_hook(shifted):
        assert check(x) == 3
    with hooks.register_module_forward_hook(doubled):
        assert check(x) == 4
    assert check(x) == 4


def test_backward_hooks_play_no_part():
    linear = nn.Linear(8, 8)
    check = Checked(calling(linear))
    check(randn(4, 8))
    linear.register_full_backward_hook(lambda *_: pytest.fail("there is no backward pass"))
    linear.register_full_backward_pre_hook(lambda *_: pytest.fail("there is no backward pass"))
    assert [check(randn(4, 8)), check(randn(5, 8))] == [1, 2]


def test_a_function_as_a_setting():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
    assert_follows(calling(layer), lambda: setattr(layer, "activation", F.gelu), randn(4, 8))


def test_a_private_setting_changed_in_place():
    conv = nn.Conv1d(2, 2, 3, padding="same", padding_mode="reflect")

    def change():
        conv._reversed_padding_repeated_twice[:] = [2, 0]

    assert_follows(calling(conv), change, randn(1, 2, 9))


def test_a_method_of_one_of_torchs_classes(monkeypatch):
    change = functools.partial(monkeypatch.setattr, nn.ReLU, "forward", Negated.forward)
    assert_follows(calling(nn.ReLU()), change, randn(9))


@pytest.mark.parametrize(
    "change",
    [
        lambda inner: inner.append(Negated()),
        lambda inner: inner.insert(0, Negated()),
        lambda inner: inner.pop(1),
        lambda inner: inner.__setitem__(1, nn.Sigmoid()),
    ],
)
def test_submodules_added_removed_and_replaced(change):
    inner = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
    assert_follows(calling(inner), lambda: change(inner), randn(4, 8))


def test_tied_weights_may_part():
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)
    second.weight = first.weight
    change = lambda: setattr(second, "weight", nn.Parameter(randn(8, 8)))
    assert_follows(calling(first, second), change, randn(4, 8))


def test_the_weights_of_a_recurrent_module():
    gru = nn.GRU(4, 4)
    change = lambda: setattr(gru, "bias_ih_l0", nn.Parameter(randn(12)))
    gru.register_forward_hook(lambda module, args, result: result[0])
    assert_follows(calling(gru), change, randn(2, 1, 4))


@dataclasses.dataclass
class Config:
    gain: float = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


class Settings(nn.Module):
    shared = 1.0

    def __init__(self):
        super().__init__()
        self.list, self.dict, self.nested = [1.0], {"gain": 1.0}, ([1.0], {"a": [1.0]})
        self.set, self.array = {1}, np.ones(2)
        self.config, self.slotted = Config(), Slotted()
        self.namespace = types.SimpleNamespace(gain=1.0)
        self.tensor, self.tensors = torch.ones(8), [torch.ones(8)]
        self.partial = functools.partial(F.leaky_relu, negative_slope=0.5)
        self.unregistered = [nn.Linear(8, 8)]

    def forward(self, x):
        gains = [*self.list, *self.dict.values(), self.nested[1]["a"][0], len(self.set), GAIN]
        gains += [self.config.gain, self.slotted.gain, self.namespace.gain, self.shared]
        gains += [float(self.array[1]), getattr(self, "added", 1.0), self.tensor, *self.tensors]
        for gain in gains:
            x = x * gain
        return self.unregistered[0](self.partial(x))


SETTING_CHANGES = {
    "list item": lambda m, _: m.list.__setitem__(0, 2.0),
    "list length": lambda m, _: m.list.append(2.0),
    "dict item": lambda m, _: m.dict.update(gain=2.0),
    "dict key": lambda m, _: m.dict.update(other=2.0),
    "nested": lambda m, _: m.nested[1]["a"].insert(0, 2.0),
    "set": lambda m, _: m.set.add(2),
    "array": lambda m, _: m.array.fill(2),
    "object": lambda m, _: setattr(m.config, "gain", 2.0),
    "slot": lambda m, _: setattr(m.slotted, "gain", 2.0),
    "namespace": lambda m, _: setattr(m.namespace, "gain", 2.0),
    "new attribute": lambda m, _: setattr(m, "added", 2.0),
    "class attribute": lambda _, patch: patch.setattr(Settings, "shared", 2.0),
    "global": lambda _, patch: patch.setitem(globals(), "GAIN", 2.0),
    "partial": lambda m, _: m.partial.keywords.update(negative_slope=0.1),
    "tensor": lambda m, _: setattr(m, "tensor", randn(8)),
    "tensor to number": lambda m, _: setattr(m, "tensor", 2.0),
    "number to tensor": lambda m, _: m.list.__setitem__(0, randn(8)),
    "elements in a list": lambda m, _: m.tensors[0].mul_(2),
    "tensor in a list": lambda m, _: m.tensors.__setitem__(0, randn(4, 8)),
    "module in a list": lambda m, _: m.unregistered[0].reset_parameters(),
}


@pytest.mark.parametrize("name", SETTING_CHANGES)
def test_a_setting_of_any_kind(name, monkeypatch):
    module = Settings()
    assert_follows(calling(module), lambda: SETTING_CHANGES[name](module, monkeypatch), randn(4, 8))


def test_an_equal_setting_or_a_new_tensor_compiles_nothing():
    module = Settings()
    check, x = Checked(calling(module)), randn(4, 8)
    check(x)
    module.list, module.tensors, module.tensor = [float("1")], [randn(8)], randn(8)
    assert check(x) == 1


def test_what_a_hook_closes_over():
    linear, gain, shift = nn.Linear(8, 8), 1.0, randn(8)
    linear.register_forward_hook(lambda module, args, result: result * gain + shift)
    check, x = Checked(calling(linear)), randn(4, 8)
    check(x)
    shift = randn(8)
    assert check(x) == 1
    gain = 2.0
    assert check(x) == 2


def test_a_hook_that_keeps_results_sees_every_call():
    linear, kept = nn.Linear(8, 8), []
    check, inputs = Checked(calling(linear)), randn(5, 4, 8)
    handle = linear.register_forward_hook(lambda module, args, result: kept.append(result))
    with pytest.warns(dynabackend.FallbackWarning, match="changes Python values"):
        for x in inputs:
            check.run(x)
    handle.remove()
    assert {type(result) for result in kept} == {torch.Tensor}
    torch.testing.assert_close(torch.stack(kept), linear(inputs))
    check(inputs[0])


class Counting(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.count, self.table = start, None

    def forward(self, x):
        self.count += 1
        return x * self.count


def test_a_module_that_counts_its_calls():
    x = torch.full((3,), 0.1)
    expected = [(x * n).tanh() for n in range(1, 6)]
    in_tensor = Checked(calling(Counting(torch.zeros(()))))
    torch.testing.assert_close([in_tensor.run(x) for _ in expected], expected)
    assert in_tensor.compilations[0].plan.launches
    in_python = dynabackend.compile_graph(calling(Counting(0)))
    with pytest.warns(dynabackend.FallbackWarning, match="changes Python values"):
        torch.testing.assert_close([in_python(x) for _ in expected], expected)


def test_a_module_that_fills_a_cache_is_compiled_at_its_second_call():
    class Caching(nn.Module):
        def forward(self, x):
            if not hasattr(self, "table"):
                self.table = torch.arange(3.0)
            return x * self.table

    check = Checked(calling(Caching()))
    with pytest.warns(dynabackend.FallbackWarning, match="changes Python values"):
        check.run(randn(3))
    assert check(randn(3)) == 1


def test_the_check_has_a_bounded_cost():
    module = nn.ReLU()
    module.history = list(range(watching.MOST_VALUES + 1))
    gm, x = calling(module), randn(3)
    with pytest.warns(dynabackend.FallbackWarning, match="more than 10000 Python values"):
        assert torch.equal(dynabackend.compile_graph(gm)(x), gm(x))
