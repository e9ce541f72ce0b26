"""The functions in the files of `saved/`, which `write_files` wrote.

Write the files of a version once, when that version is new, and never again.
"""

from pathlib import Path

import torch

from dynabackend.backend import backend
from dynabackend.saved import VERSION

FOLDER = Path(__file__).with_name("saved")


def serving(x, total):
    total.add_(x.sum(0))
    return (x * torch.tensor([0.5, 2.0, -1.0])).softmax(-1)


def training(x, weight):
    return (x @ weight).tanh(), x.sin()


def arguments(fn, rows=5):
    if fn is serving:
        return torch.randn(rows, 3), torch.randn(3)
    return torch.randn(rows, 3), torch.randn(3, 4, requires_grad=True)


def compile_ahead(fn, **options):
    args, options = arguments(fn), {"strict": True, **options}
    torch._dynamo.mark_dynamic(args[0], 0)
    with torch._dynamo.config.patch(enable_aot_compile=True):  # it is off in torch 2.11
        compiled = torch.compile(fn, backend=backend, fullgraph=True, options=options)
        return compiled.aot_compile((args, {}))


def write_files():
    for fn in (serving, training):
        compile_ahead(fn).save_compiled_function(str(FOLDER / f"{fn.__name__}-{VERSION}.bin"))
