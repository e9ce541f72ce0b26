import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.export import Dim, export
from torch.fx.experimental.proxy_tensor import make_fx

import dynabackend
from dynabackend.graph.graph import Route
from dynabackend.options import Options
from dynabackend.pipeline import Pipeline
from dynabackend.standalone import compiled
from dynabackend_codegen.ir.printing import fingerprint
from tests.standalone.support import Checked
from tests.support import assert_same, compile_strict

pytestmark = pytest.mark.filterwarnings("error::dynabackend.errors.FallbackWarning")
randn = torch.randn


def outer(a, b):
    return (a[:, None] * b[None, :]).tanh().sum(1)


def add(x, y):
    return x + y


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 4)
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("shift", randn(4))

    def forward(self, x, scale=2.0):
        return self.norm(self.linear(x)).relu().mul(scale) + self.shift


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_one_symbolic_variant_serves_all_sizes(mode):
    check = Checked(make_fx(outer, tracing_mode=mode)(randn(4), randn(5)))
    counts = [check(randn(n), randn(m)) for n, m in [(4, 5), (4, 5), (7, 7), (33, 2), (9, 100)]]
    assert counts == [1, 1, 2, 2, 2]
    assert not check.compilations[0].inputs.sources and check.compilations[1].inputs.sources
    assert check(randn(1), randn(5)) == 3


def test_public_entry_point():
    gm, x = fx.symbolic_trace(add), randn(3, requires_grad=True)
    result = dynabackend.compile_graph(gm)(x, y=x)
    assert torch.equal(result, x + x) and not result.requires_grad and torch.is_grad_enabled()
    with pytest.raises(TypeError, match="GraphModule"):
        dynabackend.compile_graph(add)
    with pytest.raises(ValueError, match="Valid options"):
        dynabackend.compile_graph(gm, {"stric": True})


def test_each_difference_of_type_is_guarded():
    check = Checked(fx.symbolic_trace(add))
    x = randn(4, 4)
    others = [x, x.t(), randn(4, 8)[:, ::2], randn(4).expand(4, 4), x.double(), x[0], x[:1], 2.0]
    for count, other in enumerate(others, 1):
        assert check(x, other) == count
    assert [check(x, other) for other in others] == [len(others)] * len(others)
    assert check(x, randn(5, 4)[1:]) == len(others)
    assert check.run(x.to("meta"), x.to("meta")).is_meta


def test_relations_between_sizes_and_strides_are_guarded():
    check = Checked(fx.symbolic_trace(add))
    check(randn(2, 3), randn(2, 3))
    assert check(randn(4, 5), randn(4, 5)) == check(randn(6, 9), randn(6, 9)) == 2
    assert check(randn(6, 9), randn(6, 12)[:, :9]) == check(randn(3, 4), randn(3, 7)[:, :4]) == 3
    assert check(randn(6, 9), randn(6, 1)) == 4
    with pytest.raises(RuntimeError, match=r"(?s)must match.*'x' is .*\[6, 9\].*'y' is .*\[6, 8\]"):
        check.run(randn(6, 9), randn(6, 8))


def test_scalars_are_guarded_by_type_and_value():
    check = Checked(fx.symbolic_trace(lambda x, s: 1 / (x * s)))
    x = torch.arange(1, 5)
    assert [check(x, s) for s in (1, 1.0, True, 0.0, -0.0)] == [1, 2, 3, 4, 5]
    assert check(x, float("nan")) == check(x, float("nan")) == 6
    assert [check(x, n) for n in (2, -3, 0, 40)] == [7] * 4


def test_an_int_that_names_a_dim_is_specialised():
    check = Checked(fx.symbolic_trace(lambda x, dim: (x.sum(dim), x.size(dim), None)))
    for dim in (0, 1, -1, 0, 1):
        check(randn(3, 4), dim)


def test_none_patterns_flip_in_any_order():
    check = Checked(fx.symbolic_trace(lambda x, w, b: F.layer_norm(x, (8,), w, b)))
    patterns = list(itertools.product([randn(8), None], repeat=2))
    for w, b in [*patterns, *reversed(patterns)]:
        check(randn(3, 8), w, b)
    assert [len(c.plan.launches[0].tensors) for c in check.compilations] == [4, 3, 3, 2]


def test_a_placeholder_traced_as_none():
    check = Checked(make_fx(lambda x, b: x.exp() if b is None else x + b)(randn(3), None))
    check(randn(3), None)


def test_modules_methods_and_defaults():
    check = Checked(fx.symbolic_trace(Block().eval()))
    assert [check(randn(5, 6)), check(randn(5, 6), scale=2.0), check(randn(5, 6), 3.0)] == [1, 1, 2]


def test_current_parameters_buffers_and_settings_are_seen():
    gm = fx.symbolic_trace(Block().eval())
    check, x = Checked(gm), randn(5, 6)
    check(x)
    gm.linear.weight.data.mul_(2)
    gm.linear.bias = nn.Parameter(randn(4))
    gm.shift = randn(4)
    assert check(x) == 1
    gm.linear.weight.data = randn(6, 4).t()
    assert check(x) == 2
    gm.linear.bias = None
    assert check(x) == 3
    gm.norm.eps = 0.5
    assert check(x) == 4
    gm.norm = nn.Tanh()
    check(x)
    with torch.autocast("cpu"):
        assert check.run(x).dtype == gm(x).dtype
        assert check.run.variant_count == 2


def test_buffers_are_updated_in_training_mode():
    ours, theirs = Block(), Block()
    theirs.load_state_dict(ours.state_dict())
    run = dynabackend.compile_graph(fx.symbolic_trace(ours), {"strict": True})
    for x in (randn(5, 6), randn(5, 6)):
        torch.testing.assert_close(run(x), theirs(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


class Nested(Block):
    def forward(self, pair, *, extra, mask=None):
        y = super().forward(pair[0] * pair[1]) + extra["bias"]
        return {"y": y, "rest": (y.sum(), mask)}


@pytest.mark.parametrize("unlifted", [False, True])
def test_exported_programs_with_containers_and_keywords(unlifted):
    def call(n):
        return ((randn(n, 6), randn(n, 6)),), {"extra": {"bias": randn(4)}, "mask": None}

    batch = {0: Dim("batch")}
    shapes = {"pair": (batch, batch), "extra": {"bias": None}, "mask": None}
    program = export(Nested().eval(), *call(3), dynamic_shapes=shapes)
    check = Checked(program.module() if unlifted else program)
    assert [check(*args, **kwargs) for args, kwargs in map(call, (3, 5, 8))] == [1, 2, 2]
    args, kwargs = call(3)
    with pytest.raises(TypeError, match=r"'extra' must have the structure \{'bias'"):
        check.run(*args, extra={"other": randn(4)}, mask=None)
    with pytest.raises(RuntimeError, match="pair"):
        check.run((randn(3, 6), randn(4, 6)), **kwargs)


def test_a_static_export_refuses_other_sizes():
    class Mean(nn.Module):
        def forward(self, x):
            return x.sum(0) / x.shape[0]

    check = Checked(export(Mean(), (randn(4, 3),)))
    check(randn(4, 3))
    with pytest.raises(RuntimeError, match=r"(?s)'x' is .*\[5, 3\].*traced with .*\[4, 3\]"):
        check.run(randn(5, 3))


def test_data_dependent_sizes():
    check = Checked(fx.symbolic_trace(lambda x: (x[x > 0] * 2).exp()))
    assert [check(x) for x in (randn(9), -torch.ones(9), randn(20), randn(30))] == [1, 1, 2, 2]


def update(x, y):
    x.add_(y).mul_(2)
    return x, x[1:], y.t(), x + y


@pytest.mark.parametrize("tracer", [fx.symbolic_trace, lambda f: make_fx(f)(*randn(2, 3, 3))])
def test_mutation_and_aliased_outputs(tracer):
    check = Checked(tracer(update))
    for n in (3, 4, 5):
        check(randn(n + 1, n)[1:], randn(n, n))
        x, y = randn(n + 1, n)[1:], randn(n, n)
        same, rows, transposed, _ = check.run(x, y)
        assert same is x and x._version > 0
        assert (rows.data_ptr(), transposed.data_ptr()) == (x[1:].data_ptr(), y.data_ptr())


def test_overlap_with_a_mutated_argument_is_guarded():
    gm = fx.symbolic_trace(lambda x, y: x.mul_(2) + y)
    check = Checked(gm)
    check(randn(4), randn(4))
    check.run(*randn(8).chunk(2))  # neighbours in one storage do not overlap
    with pytest.warns(dynabackend.FallbackWarning, match="overlap"):
        for start in (0, 1, 3, 4):
            ours, theirs = torch.arange(8.0), torch.arange(8.0)
            actual = check.run(ours[start : start + 4], ours[:4])
            assert torch.equal(actual, gm(theirs[start : start + 4], theirs[:4]))
            assert torch.equal(ours, theirs)


def test_a_graph_that_sees_storage_offsets():
    check = Checked(fx.symbolic_trace(lambda x: x * x.storage_offset()))
    for start in (0, 2, 1, 0):
        check(randn(8)[start : start + 4])


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "disguise",
    [torch._neg_view, torch.conj, torch.Tensor.to_sparse, lambda x: x.as_subclass(Subclass)],
)
def test_tensors_that_are_not_plain_never_reach_a_variant(disguise):
    gm = fx.symbolic_trace(add)
    run = dynabackend.compile_graph(gm)
    x = randn(4, dtype=torch.complex64 if disguise is torch.conj else torch.float32)
    run(x, x)
    with pytest.warns(dynabackend.FallbackWarning, match="'y' is not a plain"):
        actual = run(x, disguise(x))
    assert type(actual) is type(gm(x, disguise(x))) and torch.equal(actual, gm(x, disguise(x)))


def test_a_returned_size_is_never_stale():
    check = Checked(fx.symbolic_trace(lambda x: (x.exp(), x.shape)))
    for n in (2, 3, 4):
        assert check.run(randn(n))[1] == (n,)


def test_inference_mode():
    check = Checked(fx.symbolic_trace(update))
    with torch.inference_mode():
        check(randn(3, 3), randn(3, 3))


def test_the_number_of_variants_is_bounded(monkeypatch):
    monkeypatch.setattr(compiled, "MOST_VARIANTS", 2)
    check = Checked(fx.symbolic_trace(add))
    with pytest.warns(dynabackend.FallbackWarning, match="more than 2 variants") as caught:
        assert [check(randn(3), n / 2) for n in range(5)] == [1, 2, 2, 2, 2]
    assert len(caught) == 1


def test_a_graph_that_cannot_be_traced_still_runs():
    graph = fx.Graph()
    graph.output(graph.call_method("sum", (graph.call_method("numpy", (graph.placeholder("x"),)),)))
    gm = fx.GraphModule({}, graph)
    run = dynabackend.compile_graph(gm)
    with pytest.warns(dynabackend.FallbackWarning, match="tracing it failed"):
        assert [run(torch.ones(3)), run(torch.ones(3) * 2)] == [3, 6]
    with pytest.raises(dynabackend.CompileError, match="tracing it failed"):
        dynabackend.compile_graph(gm, {"strict": True})(torch.ones(3))


def product(a, b):
    return torch.mm(a.exp(), b)


@pytest.mark.parametrize("traced", [True, False])
@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ([(2, 3)], TypeError, r"missing .*'b(_1)?'.*takes \(a(_1)?, b(_1)?\)"),
        ([(2, 3), (3, 2), (1,)], TypeError, r"too many .*takes \(a"),
        ([None, (3, 2)], (TypeError, RuntimeError), r"'a(_1)?' is None; .*tensor"),
        ([(2, 3), (4, 2)], RuntimeError, r"(?s)cannot be multiplied.*'b(_1)?' is .*\[4, 2\]"),
        ([(2, 3), (3,)], RuntimeError, r"(?s)must be a matrix.*'b(_1)?' is .*\[3\]"),
    ],
)
def test_a_call_that_the_program_cannot_take(traced, args, error, message):
    valid = randn(2, 3), randn(3, 2)
    run = dynabackend.compile_graph(
        make_fx(product)(*valid) if traced else fx.symbolic_trace(product)
    )
    with warnings.catch_warnings(action="error"), pytest.raises(error, match=message):
        run(*(shape and randn(shape) for shape in args))
    assert run.variant_count == 0


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
def test_the_same_kernels_come_out_without_metadata(mode):
    def program(q, k, x):
        features = torch.addbmm(x.sum(), q.relu(), k).softmax(1)
        found = x.nonzero()
        return (features @ features.t()).tanh(), (found * 2 + 1).sum(0), found.float().sqrt()

    args = randn(3, 90, 200), randn(3, 200, 110), randn(7, 6).relu()
    gm = make_fx(program, tracing_mode=mode)(*args)
    examples = [node.meta["val"] for node in gm.graph.find_nodes(op="placeholder")]

    def kernels():
        seen = []
        run = Pipeline(Options(strict=True), seen.append).compile_aten_graph(gm, examples)
        assert_same(run(list(args)), program(*args))
        ((plan, sources),) = [(c.plan, c.inputs.sources) for c in seen]
        assert bool(sources) == (mode == "symbolic") and plan.graph.env.data_dependent
        assert Route.LIBRARY in {node.route for node in plan.graph.calls}
        return [(fingerprint(launch.kernel), str(launch.sizes)) for launch in plan.launches]

    with_metadata = kernels()
    for node in gm.graph.nodes:
        node.meta.clear()
    assert kernels() == with_metadata and len(with_metadata) >= 3


DRAWS = {
    "rand_like": torch.rand_like,
    "used by an unused value": lambda x: torch.randn_like(x).exp(),
    "dropout": lambda x: F.dropout(x, 0.5),
    "in place": lambda x: torch.empty_like(x).uniform_(),
    "multinomial": lambda x: torch.multinomial(x, 3),
    "bernoulli": torch.bernoulli,
    "randperm": lambda x: torch.randperm(x.size(0)),
    "rrelu": lambda x: F.rrelu(-x, training=True),
}


@pytest.mark.parametrize("way", ["compile_graph", "inference", "training"])
@pytest.mark.parametrize("name", DRAWS)
def test_an_unused_draw_still_moves_the_generator(name, way):
    def program(x):
        DRAWS[name](x)
        y = torch.rand_like(x) + x
        DRAWS[name](x)
        return y

    if way == "compile_graph":
        check = Checked(fx.symbolic_trace(program))
        run, compilations = check.run, check.compilations
    else:
        run = compile_strict(program)
        compilations = run.compilations
    for size in (8, 9):
        x, results = torch.rand(size, requires_grad=way == "training"), []
        for function in (run, program):
            torch.manual_seed(0)
            results.append((function(x), torch.rand(3)))
        assert_same(*results, exact=True)
    assert compilations[0].plan.launches
