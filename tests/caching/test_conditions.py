"""A trace serves only the processes that would have traced the same."""

import functools
import inspect
import json
import math
import os
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._config_module import Config, _ConfigEntry
from torch.utils._python_dispatch import TorchDispatchMode

from dynabackend.caching import torch_state
from dynabackend.caching.names import NotStorable
from dynabackend.torch_api import settings
from tests.support import compare


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_processes_under_other_conditions_share_a_cache(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.caching.conditions"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "DYNABACKEND_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    alike, unlike = json.loads(done.stdout.splitlines()[-1])
    assert alike and not {name: runs for name, runs in alike.items() if set(runs) != {"loaded"}}
    assert unlike and not {name: runs for name, runs in unlike.items() if set(runs) != {"traced"}}


def test_every_option_of_aot_autograd_counts():
    config = torch._functorch.config
    usual, options = torch_state.current(), dict(settings.configuration(config))
    assert len(options) > 40
    for name, value in options.items():
        with config.patch({name: not value if isinstance(value, bool) else "another"}):
            assert not torch_state.agree(usual, torch_state.current()), name
    assert torch_state.agree(usual, torch_state.current())


def test_settings_that_torch_adds_later_count(monkeypatch):
    config, states = torch.fx.experimental._config, []
    name = {"name": "new"} if "name" in inspect.signature(_ConfigEntry).parameters else {}
    monkeypatch.setitem(config._config, "new", _ConfigEntry(Config(default="a"), **name))
    monkeypatch.setattr(settings, "_getters", settings._getters.__wrapped__)
    for value in ("a", "b"):
        with monkeypatch.context() as patch:
            patch.setattr(torch._C, "_get_new_switch", lambda: value, raising=False)
            switches = settings.kernel_settings()
        with config.patch(new=value):
            states.append((switches, torch_state.current()))
    assert states[0][0] != states[1][0] and not torch_state.agree(states[0][1], states[1][1])


def users(x):
    return x


def executed_in(module):
    scope = {}
    exec("def gelu(x): return x", vars(module), scope)
    return scope["gelu"]


@pytest.mark.parametrize(
    ("owner", "name", "patch"),
    [
        (F, "gelu", functools.partial(users)),
        (F, "gelu", torch.no_grad()(functools.wraps(F.gelu)(lambda x: x))),
        (F, "gelu", executed_in(F)),
        (F, "gelu", mock.Mock()),
        (F, "gelu", torch.nn.ReLU()),
        (torch.Tensor, "__neg__", users),
        (torch.nn.Parameter, "__neg__", users),
        (torch.autograd.Function, "apply", classmethod(users)),
        (torch.nn.Module, "_call_impl", users),
        (math, "sqrt", users),
        (torch._C._nn, "gelu", users),
        (torch._VF, "dropout", users),
        (torch._refs, "sin", users),
        (torch.functional, "_VF", types.SimpleNamespace()),
        (torch.ops.aten, "sin", users),
        (torch.ops.aten.sin, "default", users),
        (torch._functorch.config, "activation_memory_budget_solver", users),
    ],
)
def test_code_from_elsewhere_is_noticed_wherever_it_is_put(owner, name, patch):
    usual = torch_state.current()
    with mock.patch.object(owner, name, patch), pytest.raises(NotStorable):
        torch_state.current()
    assert torch_state.agree(usual, torch_state.current())


def test_a_function_that_is_changed_in_place_is_noticed(monkeypatch):
    usual = torch_state.current()
    monkeypatch.setattr(F.dropout, "__defaults__", (0.1, True, False))
    assert not torch_state.agree(usual, torch_state.current())
    monkeypatch.setattr(F.softsign, "__code__", users.__code__)
    with pytest.raises(NotStorable):
        torch_state.current()


def test_a_method_that_a_library_adds_is_no_patch(monkeypatch):
    usual = torch_state.current()
    monkeypatch.setattr(torch.nn.Module, "apply_to_all", users, raising=False)
    assert torch_state.agree(usual, torch_state.current())


def test_compiling_one_of_torchs_functions_is_no_patch():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))  # Dynamo patches torch once
    usual = torch_state.current()
    torch.compile(F.softsign, backend="eager")(torch.ones(2))
    torch.cond(torch.tensor(True), torch.sin, torch.cos, (torch.ones(2),))
    assert torch_state.agree(usual, torch_state.current())


def test_torchs_own_code_with_other_arguments_is_told_apart(monkeypatch):
    def state(gelu):
        monkeypatch.setattr(F, "gelu", gelu)
        return torch_state.current()["torch.nn.functional"]

    patches = [F.gelu, *(functools.partial(F.gelu, approximate=x) for x in ("tanh", "none"))]
    patches += [torch.autocast("cpu", x)(F.gelu) for x in (torch.float16, torch.bfloat16)]
    assert len({*map(state, patches)}) == len(patches)


def test_a_custom_op_is_traced_again_after_its_rules_change(work):
    class Mode(TorchDispatchMode):
        pass

    @torch.library.custom_op("test_conditions::convert", mutates_args=())
    def convert(x: torch.Tensor) -> torch.Tensor:
        return x.to(dtype, copy=True)

    def traces():
        compare(work.compile(fn), fn, torch.randn(4))
        return work.traces

    convert.register_fake(lambda x: torch.empty_like(x, dtype=dtype))
    fn, dtype = lambda x: convert(x).sin(), torch.float32
    assert (traces(), traces()) == (1, 0)
    dtype = torch.float64
    assert (traces(), traces()) == (1, 0)
    convert.register_torch_dispatch(Mode, users)
    assert (traces(), traces()) == (1, 1)
