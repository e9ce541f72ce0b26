"""A seeded slice of the sweep. `python -m tests.conformance.sweep` runs all of it."""

import itertools
import random

import pytest
import torch

from dynabackend.ops.promotion import pointwise
from dynabackend.ops.registry import LOWERINGS, Lowering
from tests.conformance.op_db import DTYPES, ENTRIES, VARIANTS, applies, check_entry
from tests.conformance.outcomes import Verdict

CASES_FOR_EACH_VARIANT = 24


@pytest.mark.parametrize("variant", VARIANTS)
def test_slice(variant):
    cases = list(itertools.product(sorted(ENTRIES), DTYPES))
    random.Random(variant).shuffle(cases)
    valid = (case for case in cases if applies(ENTRIES[case[0]], case[1], variant))
    outcomes = {
        (name, dtype): check_entry(ENTRIES[name], dtype, variant, samples=3)
        for name, dtype in itertools.islice(valid, CASES_FOR_EACH_VARIANT)
    }
    assert not {case: o.notes for case, o in outcomes.items() if o.verdict is Verdict.MISMATCH}
    usual = Verdict.REFUSED if variant == "errors" else Verdict.GENERATED
    assert sum(o.verdict is usual for o in outcomes.values()) >= CASES_FOR_EACH_VARIANT // 3


@pytest.mark.parametrize("name", ["cumsum", "scatter_add", "index_add", "addr", "outer"])
def test_runs_wholly_as_generated_code(name):
    assert check_entry(ENTRIES[name], torch.float32, "contiguous").verdict is Verdict.GENERATED


def test_a_wrong_lowering_is_found(monkeypatch):
    slightly_off = Lowering(lambda x: pointwise(lambda v: v * -1.0001, x), takes_context=False)
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.neg.default, slightly_off)
    assert check_entry(ENTRIES["neg"], torch.float32, "contiguous").verdict is Verdict.MISMATCH
