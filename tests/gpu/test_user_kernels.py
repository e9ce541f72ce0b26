"""A user's own Triton kernel inside a compiled function. Triton's interpreter runs it on a CPU."""

import pytest
import torch

from tests.support import assert_same, compile_strict

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def add_twice(source, target, size: tl.constexpr):
    at = tl.arange(0, size)
    tl.store(target + at, tl.load(target + at) + 2 * tl.load(source + at))


@pytest.fixture
def targets(monkeypatch):
    """The address that each launch wrote to."""
    from torch._higher_order_ops import triton_kernel_wrap
    from triton.runtime.interpreter import InterpretedFunction

    found, run = [], add_twice.run
    if DEVICE == "cpu":
        run = InterpretedFunction(add_twice.fn).run
        monkeypatch.setattr(torch.utils._triton, "has_triton", lambda: True)
        # Without a driver torch cannot tell what a kernel writes, and assumes that it is all.
        monkeypatch.setattr(triton_kernel_wrap.log, "disabled", True)

    def recording(*args, **kwargs):
        found.append((args[1] if args[1:] else kwargs["target"]).data_ptr())
        return run(*args, **kwargs)

    monkeypatch.setattr(add_twice, "run", recording)
    return found


def into_a_temporary(x, state):
    y = x.sin()
    add_twice[(1,)](x, y, 128)
    return y + 1


def into_an_input(x, state):
    before = state * 3
    add_twice[(1,)](x.cos(), state, 128)
    return before + state


@pytest.mark.parametrize("fn", [into_a_temporary, into_an_input])
def test_a_users_kernel_runs_between_ours(fn, targets):
    x, state = torch.randn(2, 128, device=DEVICE)
    x, state, twin = x.clone(), state.clone(), state.clone()
    compiled = compile_strict(fn)
    assert_same((compiled(x, state), state), (fn(x, twin), twin))
    assert len(compiled.launches) >= 2
    assert (targets[0] == state.data_ptr()) == (fn is into_an_input)
