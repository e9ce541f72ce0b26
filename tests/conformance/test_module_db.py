"""A seeded slice. `python -m tests.conformance.module_db` runs all of it."""

import random

import pytest
import torch

from dynabackend.ops.promotion import pointwise
from dynabackend.ops.registry import LOWERINGS, Lowering
from tests.conformance.module_db import MODES, MODULES, check_module
from tests.conformance.outcomes import Verdict

MODULES_FOR_EACH_MODE = 5


@pytest.mark.parametrize("mode", MODES)
def test_slice(mode):
    names = random.Random(mode).sample(sorted(MODULES), MODULES_FOR_EACH_MODE)
    outcomes = {name: check_module(MODULES[name], mode, samples=1)[0] for name in names}
    assert not {name: o.notes for name, o in outcomes.items() if o.verdict is Verdict.MISMATCH}
    assert any(outcome.verdict is Verdict.GENERATED for outcome in outcomes.values())


def test_a_wrong_gradient_is_found(monkeypatch):
    identity = Lowering(lambda grad, _: pointwise(lambda v: v, grad), takes_context=False)
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.tanh_backward.default, identity)
    (outcome,) = check_module(MODULES["nn.Tanh"], "training", samples=1)
    assert outcome.verdict is Verdict.MISMATCH and "not close" in outcome.notes[0]
