"""Saved functions of every kind. The files of format N are in the folder `saved/N`.

    python -m tests.caching.shipped write N     write them, once, when format N is new
    python -m tests.caching.shipped open N      compare each with eager, and say how that went

Both need `TRITON_INTERPRET=1` for the GPU's kind. Format 1 was written by commit 7661241.
The folders in its code objects' file names were then replaced by neutral ones of the same length.
"""

import inspect
import io
import json
import pickletools
import platform
import sys
import traceback
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import randn
from torch._higher_order_ops.scan import scan as torch_scan
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from dynabackend.backend import backend
from dynabackend.saved import SavedFunction

FOLDER = Path(__file__).with_name("saved")


@torch.library.custom_op("shipped::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_fake(torch.empty_like)
triple.register_autograd(lambda _, gradient: gradient * 3)


def serving(x, total):
    total.add_(x.sum(0))
    return (x * torch.tensor([0.5, 2.0, -1.0])).softmax(-1)


def training(x, weight):
    return (x @ weight).tanh(), x.sin()


def static(x):
    return F.layer_norm(x, [3]).relu()


def dynamic(x, y):
    return (x[:, None] - y[None, 1:]).square().sum(-1).flatten().cumsum(0)


def overlapping(x, y):
    return x.add_(1) * y


def viewing(x, y):
    x.mul_(2)
    return x[1:], y.sin() + x


def complex_valued(z):
    return (z.exp() * z.conj()).abs()


def replicated(x, y):
    return (x[:, None] - y).square().sum(-1).amin(1)


def random(x):
    return checkpoint(lambda x: (x + torch.rand_like(x)).tanh(), x, use_reentrant=False)


def frozen(model, x):
    return model(x).tanh()


def scan(state, steps):
    return torch_scan(lambda state, x: ((state + x).tanh(), state * 2), state, steps)[1] + 1


def custom_op(x):
    return torch.ops.shipped.triple(x.sin()).cos()


def leaf(*shape, dtype=None):
    return randn(*shape, dtype=dtype, requires_grad=True)


def shifted(rows):
    """Two tensors that share memory, except in the call that is traced."""
    whole = randn(6)
    return (randn(5), randn(5)) if rows == 5 else (whole[:5], whole[1:])


def layers():
    model = torch.nn.Sequential(torch.nn.Linear(3, 16), torch.nn.BatchNorm1d(16))
    model[1].running_var.uniform_(1, 2)
    return model.eval().requires_grad_(False)


@dataclass
class Kind:
    fn: Callable
    make: Callable  # the arguments, for a number of rows
    varying: tuple[int, ...] = (0,)  # the arguments whose rows may vary
    options: dict = field(default_factory=dict)
    holds: str = ""  # a text in our part of the file, which shows that it is of this kind


KINDS = {
    "serving": Kind(serving, lambda n: (randn(n, 3), randn(3)), holds='"mutated": [0]'),
    "training": Kind(training, lambda n: (randn(n, 3), leaf(3, 4)), holds="tangents_behind"),
    "static": Kind(static, lambda n: (randn(4, 3),), (), {"mode": "reduce-overhead"}),
    "dynamic": Kind(dynamic, lambda n: (randn(n, 3), randn(n + 2, 3)), (0, 1)),
    "overlapping": Kind(overlapping, shifted, (), holds='"overlap_test": "'),
    "viewing": Kind(viewing, lambda n: (randn(4, 3), randn(3)), (), holds='"direct": null'),
    "complex": Kind(
        complex_valued, lambda n: (leaf(n, dtype=torch.cfloat),), holds="dynabackend.complex_exp"
    ),
    "replicated": Kind(
        replicated,
        lambda n: (leaf(90, 3), leaf(80, 3)),
        (),
        {"memory_budget": 0},
        holds='"dynabackend_replicated":true',
    ),
    "random": Kind(random, lambda n: (leaf(8),), (), holds='"random_devices": ["cpu"]'),
    "frozen": Kind(frozen, lambda n: (layers(), randn(n, 3)), (1,), {"freeze": True}, "freeze"),
    "scan": Kind(scan, lambda n: (randn(3), randn(4, 3)), (), holds="higher_order.scan"),
    "custom_op": Kind(custom_op, lambda n: (leaf(n),), holds="shipped.triple"),
    "gpu": Kind(training, lambda n: (randn(n, 3), leaf(3, 4)), (0,), {"target": "cuda:90"}, "cuda"),
}


def arguments(fn, rows=5):
    return KINDS[fn.__name__].make(rows)


def compile_ahead(fn, kind=None, backend=backend):
    kind = kind or KINDS[fn.__name__]
    args, options = kind.make(5), {"strict": True, **kind.options}
    for position in kind.varying:
        torch._dynamo.mark_dynamic(args[position], 0)
    with torch._dynamo.config.patch(enable_aot_compile=True):  # it is off in torch 2.11
        compiled = torch.compile(fn, backend=backend, fullgraph=True, options=options)
        return compiled.aot_compile((args, {}))


def our_part(file):
    literals = (value for _, value, _ in pickletools.genops(file))
    return next(value for value in literals if isinstance(value, bytes) and value[:2] == b"PK")


def members(file):
    with zipfile.ZipFile(io.BytesIO(our_part(file))) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def outcome(fn, kind, rows):
    """The results, the arguments afterwards, and the first and second derivatives."""
    torch.manual_seed(rows)
    args = kind.make(rows)
    tensors = [x for x in args if isinstance(x, torch.Tensor)]
    found = [*tree_leaves(fn(*args)), *tensors]
    if leaves := [x for x in tensors if x.requires_grad]:
        found += torch.autograd.grad(found[0].square().sum(), leaves)
    if kind.fn is training:
        (slope,) = torch.autograd.grad(fn(*args)[0].sum(), leaves, create_graph=True)
        found += torch.autograd.grad(slope.sum(), leaves)
    return found


def check(loaded, kind):
    for rows in (5, 9):
        actual, expected = (outcome(fn, kind, rows) for fn in (loaded, kind.fn))
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def write_files(folder):
    folder.mkdir()
    inputs = {}
    for name, kind in KINDS.items():

        def noting_inputs(module, examples, **given):
            nodes = module.graph.find_nodes(op="placeholder")
            inputs[name] = [node._dynamo_source.name for node in nodes]
            return backend(module, examples, **given)

        torch._dynamo.reset()
        check(function := compile_ahead(kind.fn, kind, noting_inputs), kind)
        function.save_compiled_function(str(path := folder / f"{name}.bin"))
        assert kind.holds.encode() in b"".join(members(path.read_bytes()).values()), name
    index = {"torch": torch.__version__, "python": platform.python_version(), "inputs": inputs}
    (folder / "index.json").write_text(json.dumps(index, indent=1) + "\n")


def load_our_part(file, fn, inputs):
    """Stands in for torch's part, which opens only on the very same torch and Python."""
    graph = SavedFunction.deserialize_compile_artifacts(our_part(file))

    def call(*args):
        scope = {"L": inspect.signature(fn).bind(*args).arguments}
        return graph(*(eval(source, scope) for source in inputs))

    return call


def open_files(folder):
    """Returns, for each kind, the number of kernels that were built for it or else its failure."""
    from dynabackend.pipeline import Pipeline

    def counting(*args, real=Pipeline.compile_module):
        done = real(*args)
        kernels.extend(done.kernels)
        return done

    Pipeline.compile_module = counting
    index, report = json.loads((folder / "index.json").read_text()), {}
    is_same = (index["torch"], index["python"]) == (torch.__version__, platform.python_version())
    for name, inputs in index["inputs"].items():
        kind, file, kernels = KINDS[name], (folder / f"{name}.bin").read_bytes(), []
        try:
            if is_same:
                check(torch.compiler.load_compiled_function(io.BytesIO(file)), kind)
            else:
                check(load_our_part(file, kind.fn, inputs), kind)
            report[name] = len(kernels)
        except Exception:
            report[name] = traceback.format_exc()
    return report


if __name__ == "__main__":
    torch.set_num_threads(1)  # Dynamo guards on it
    command, version = sys.argv[1:]
    if command == "write":
        write_files(FOLDER / version)
    else:
        print(json.dumps(open_files(FOLDER / version)))
