"""Runs programs under changed conditions, each in a forked process, and all on one cache.

`python -m tests.caching.conditions` prints what became of each run: first for the changes that
should find a trace, and then for those that must not.
"""

import functools
import gc
import json
import os
import traceback

import torch
import torch.nn.functional as F
from torch import backends, nn
from torch._functorch import config as functorch_config

from dynabackend.backend import backend
from dynabackend.pipeline import Pipeline

aten, library = torch.ops.aten, torch.library
kept = []  # a library's registrations end with it


def plain(x):
    return F.softsign(torch.square(x)).norm(dim=0) * 1e-40 * 1e30


def attention(x, layer=nn.MultiheadAttention(4, 2).requires_grad_(False)):  # noqa: B008
    return layer(x, x, x)[0]


def custom(x):
    return torch.ops.conditions.op(x) + 1


def batched(x):
    return torch.vmap(torch.ops.conditions.op)(x) + 1


def cast(x):
    with torch.autocast("cpu"):
        return torch.ops.conditions.op(x).float() + 1


def defined(x):
    return torch.ops.conditions.defined(x) + 1


def branching(x):
    return torch.cond(x.sum() > -99, torch.sin, torch.cos, (x,)) + 1


@library.custom_op("conditions::op", mutates_args=())
def op(x: torch.Tensor) -> torch.Tensor:
    return x.float() * 2


op.register_fake(lambda x: torch.empty_like(x, dtype=torch.float32))
library.define("conditions::defined", "(Tensor x) -> Tensor")
library.impl("conditions::defined", "CPU", lambda x: x * 2)
library.register_fake("conditions::defined", torch.empty_like)


def override(namespace, name, key, kernel):
    kept.append(library.Library(namespace, "IMPL"))
    kept[-1].impl(name, kernel, key)


def scaled(owner, name, factor):
    """Replaces a function with one that has its name and its module."""
    real = getattr(owner, name)
    setattr(owner, name, functools.wraps(real)(lambda *a, **k: real(*a, **k) * factor))


def setting(owner, name, value):
    return lambda: setattr(owner, name, value)


def call(function, *args):
    return functools.partial(function, *args)


def halving(x):
    return x / 2


# Each must get a trace of its own.
SETTINGS = {
    "backward_pass_autocast": setting(functorch_config, "backward_pass_autocast", "off"),
    "a list": setting(functorch_config, "backward_pass_autocast", [{"device_type": "cpu"}]),
    "inductor's config": setting(torch._inductor.config, "emulate_precision_casts", True),
    "default dtype": call(torch.set_default_dtype, torch.float64),
    "default device": call(torch.set_default_device, "meta"),
    "autocast's dtype": call(torch.set_autocast_dtype, "cpu", torch.float16),
    "precision": call(torch.set_float32_matmul_precision, "medium"),
    "precision of an op": setting(backends.mkldnn.rnn, "fp32_precision", "bf16"),
    "cuBLAS": setting(backends.cuda.matmul, "allow_fp16_accumulation", True),
    "oneDNN": setting(backends.mkldnn, "deterministic", True),
    "attention": call(backends.cuda.enable_flash_sdp, False),
    "a flag kept in Python": call(backends.mha.set_fastpath_enabled, False),
    "einsum": setting(backends.opt_einsum, "enabled", not backends.opt_einsum.enabled),
    "determinism": call(torch.use_deterministic_algorithms, True),
    "a variable": call(os.environ.__setitem__, "TORCH_SOMETHING_NEW", "1"),
    "one of torch's functions for another": setting(F, "softsign", F.relu),
    "one method for another": setting(torch.Tensor, "abs", torch.Tensor.exp),
}
# These change nothing that a trace depends on.
IDLE = {
    "nothing": lambda: None,
    "a job's variables": call(os.environ.update, {"RANK": "1", "TORCHELASTIC_RUN_ID": "x"}),
    "another folder": call(os.chdir, os.sep),
    "an op that is not used": lambda: op.register_autocast("cpu", torch.float16),
}
# Each program is run as it is, and then with two factors, which closures hold.
CODE = {
    "a method": (plain, lambda n: scaled(torch.Tensor, "abs", n)),
    "a function reached indirectly": (attention, lambda n: scaled(F, "softmax", n)),
    "an ATen kernel": (
        plain,
        lambda n: override("aten", "square", "CompositeImplicitAutograd", lambda x: x * n),
    ),
    "a vmap rule": (batched, lambda n: op.register_vmap(lambda _, dims, x: (x * n, dims[0]))),
    "an autocast rule": (
        cast,
        lambda n: op.register_autocast("cpu", torch.bfloat16 if n == 3 else torch.float16),
    ),
    "an autograd kernel": (
        defined,
        lambda n: override("conditions", "defined", "Autograd", lambda x: x * n),
    ),
}
# Eager does not run these, so only the tracing shows.
TRACING_CODE = {
    "a Python kernel": (
        plain,
        lambda: aten.abs.default.py_impl(torch.DispatchKey.AutogradCPU)(halving),
    ),
    "a decomposition": (
        plain,
        lambda: torch._decomp.decomposition_table.update({aten.acos.default: halving}),
    ),
    "a hook on all modules": (
        branching,
        lambda: nn.modules.module.register_module_forward_hook(lambda *_: None),
    ),
}


def run(program, change, with_eager=True):
    """Returns whether the program was "traced" or its trace "loaded", or else how it failed."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            x, traces = torch.rand(3, 2, 4) * 1e3, []
            real = Pipeline.trace
            Pipeline.trace = lambda *args: traces.append(1) or real(*args)
            change()
            compiled = torch.compile(program, backend=backend, options={"strict": True})
            actual = compiled(x)
            if with_eager:
                torch.testing.assert_close(actual, program(x), rtol=1e-4, atol=1e-30)
            os.write(writer, b"traced" if traces else b"loaded")
        except BaseException:
            os.write(writer, traceback.format_exc()[-2000:].encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        outcome = pipe.read()
    os.waitpid(child, 0)
    return outcome


def main():
    gc.disable()  # a collection would have each child copy all of its memory
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # which must leave no mark on the cache
    for program in (plain, attention, custom, batched, cast, defined, branching):
        torch.compile(program, backend=backend, options={"strict": True})(torch.ones(3, 2, 4))
    torch.set_flush_denormal(False)
    torch._dynamo.reset()
    alike = {name: [run(plain, change)] for name, change in IDLE.items()}
    alike["other programs"] = [run(x, IDLE["nothing"]) for x in (attention, custom, defined)]
    unlike = {name: [run(plain, change)] for name, change in SETTINGS.items()}
    alike["a change again"] = [run(plain, SETTINGS["backward_pass_autocast"])]
    for name, (program, change) in CODE.items():
        unlike[name] = [run(program, call(change, factor)) for factor in (3, 5)]
    for name, (program, change) in TRACING_CODE.items():
        unlike[name] = [run(program, change, with_eager=False)]
    print(json.dumps([alike, unlike]))


if __name__ == "__main__":
    main()
