"""Compiles a function, runs it beside eager, and looks at what the compiler did."""

from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves, tree_map

from dynabackend.backend import backend
from dynabackend.graph.graph import Route
from dynabackend.planning import decision, routes
from dynabackend.planning.decision import Choice

# Where a test reads this, torch 2.11 itself behaves otherwise.
IS_OLD_TORCH = torch.__version__ < "2.14"


@dataclass
class Compiled:
    """A function compiled in strict mode, with a record of its compilations."""

    function: object = None
    compilations: list = field(default_factory=list)
    dynamo_graphs: int = 0

    def __call__(self, *args, **kwargs):
        return self.function(*args, **kwargs)

    @property
    def launches(self):
        return [launch for c in self.compilations for launch in c.plan.launches]

    def calls(self, route):
        nodes = (node for c in self.compilations for node in c.plan.graph.calls)
        return [node for node in nodes if node.route is route]

    @property
    def fallbacks(self):
        return [f"{node.op_name}: {node.reason}" for node in self.calls(Route.FALLBACK)]

    @property
    def library_calls(self):
        return [node.op_name for node in self.calls(Route.LIBRARY)]


def compile_strict(fn, *, dynamic=False, fullgraph=True, **options):
    torch._dynamo.reset()
    compiled = Compiled()

    def counting_backend(module, examples):
        compiled.dynamo_graphs += 1
        settings = {"strict": True, **options}
        return backend(module, examples, options=settings, observer=compiled.compilations.append)

    compiled.function = torch.compile(
        fn, backend=counting_backend, dynamic=dynamic, fullgraph=fullgraph
    )
    return compiled


def prefer(monkeypatch, *choices):
    """Has planning take the first of `choices` wherever it is legal, whatever it costs."""

    def decide(subject, name, options, policy):
        legal = [choice for choice in choices if not isinstance(options.get(choice, ""), str)]
        return decision.decide(subject, name, options, lambda _, usual, __: [*legal, usual][0])

    monkeypatch.setattr(routes, "decide", decide)


def own_kernels(monkeypatch):
    """Takes our own kernels for products, whichever library this host has."""

    def decide(subject, name, options, policy):
        return decision.decide(subject, name, {**options, Choice.LIBRARY: "a test"}, policy)

    monkeypatch.setattr(routes, "decide", decide)


def twin(value):
    """A copy with the same strides, offset and requires_grad."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided or value.is_conj() or value.is_neg():
        return value.detach().clone()
    storage = value.untyped_storage().clone()
    copied = value.new_empty(0).set_(storage, value.storage_offset(), value.shape, value.stride())
    return copied.requires_grad_(value.requires_grad)


def assert_same(actual, expected, *, exact=False, strides=True, rtol=None, atol=None):
    """Values, dtypes and the strides of every dim longer than 1."""
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    assert len(actual) == len(expected)
    if exact:
        rtol = atol = 0
    for number, (got, want) in enumerate(zip(actual, expected, strict=True)):
        label = lambda message: f"result {number}: {message}"
        torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True, msg=label)
        if strides and isinstance(want, torch.Tensor) and want.numel():
            layouts = [
                [s for n, s in zip(t.shape, t.stride(), strict=True) if n > 1] for t in (got, want)
            ]
            assert layouts[0] == layouts[1], label(f"strides {got.stride()}, not {want.stride()}")


def run_with_gradients(fn, args, parameters=()):
    """Results, then the gradients of a fixed random projection of them."""
    torch.manual_seed(0)
    results = fn(*args)
    sources = [t for t in (*tree_leaves(args), *parameters) if isinstance(t, torch.Tensor)]
    sources = [t for t in sources if t.requires_grad]
    outputs = [t for t in tree_leaves(results) if isinstance(t, torch.Tensor) and t.requires_grad]
    if not (sources and outputs):
        return results, []
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(t.shape, generator=generator).to(t) for t in outputs]
    return results, torch.autograd.grad(outputs, sources, seeds, materialize_grads=True)


def compare(compiled, fn, *args, **tolerances):
    """Checks results, gradients and mutated inputs against eager."""
    parameters = list(fn.parameters()) if isinstance(fn, torch.nn.Module) else []
    ours, theirs = tree_map(twin, args), tree_map(twin, args)
    actual, actual_gradients = run_with_gradients(compiled, ours, parameters)
    expected, expected_gradients = run_with_gradients(fn, theirs, parameters)
    assert_same(actual, expected, **tolerances)
    assert_same(ours, theirs, **tolerances)
    assert_same(actual_gradients, expected_gradients, **{**tolerances, "strides": False})


def check(
    fn, *args, kernels=None, fallbacks=0, exact=False, strides=True, rtol=None, atol=None, **options
):
    """Compiles `fn` and compares it with eager. Kernels must have run, and `fallbacks` ops not."""
    compiled = compile_strict(fn, **options)
    compare(compiled, fn, *args, exact=exact, strides=strides, rtol=rtol, atol=atol)
    assert compiled.launches, "no kernel was generated"
    assert kernels is None or len(compiled.launches) == kernels, [k.ops for k in compiled.launches]
    assert len(compiled.fallbacks) == fallbacks, compiled.fallbacks
    return compiled
