"""A seeded slice of the sweep. `python -m tests.conformance.sweep` runs all of it."""

import itertools
import random

import pytest
import torch

from dynabackend import pipeline
from dynabackend.ops.promotion import pointwise
from dynabackend.ops.registry import LOWERINGS, Lowering
from tests.conformance import op_db
from tests.conformance.op_db import DTYPES, ENTRIES, VARIANTS, applies, check_entry
from tests.conformance.outcomes import Outcome, Verdict
from tests.conformance.tally import Tally

CASES_FOR_EACH_VARIANT = 24


def verdicts(name, variant="contiguous"):
    return {outcome.verdict for outcome in check_entry(ENTRIES[name], torch.float32, variant)}


@pytest.mark.parametrize("variant", VARIANTS)
def test_slice(variant):
    cases = list(itertools.product(sorted(ENTRIES), DTYPES))
    random.Random(variant).shuffle(cases)
    valid = (case for case in cases if applies(ENTRIES[case[0]], case[1], variant))
    outcomes = [
        ((name, dtype), outcome)
        for name, dtype in itertools.islice(valid, CASES_FOR_EACH_VARIANT)
        for outcome in check_entry(ENTRIES[name], dtype, variant, samples=3)
    ]
    assert not {case: o.notes for case, o in outcomes if o.verdict is Verdict.MISMATCH}
    if variant != "errors":  # tracing stops most of those
        generated = {case for case, o in outcomes if o.verdict is Verdict.GENERATED}
        assert len(generated) >= CASES_FOR_EACH_VARIANT // 3


@pytest.mark.parametrize("name", ["cumsum", "scatter_add", "index_add", "addr", "outer", "topk"])
def test_runs_wholly_as_generated_code(name):
    assert verdicts(name) == {Verdict.GENERATED}


def test_a_wrong_lowering_is_found(monkeypatch):
    slightly_off = Lowering(lambda x: pointwise(lambda v: v * -1.0001, x), takes_context=False)
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.neg.default, slightly_off)
    assert verdicts("neg") == {Verdict.MISMATCH}


def test_gradients_go_through_our_partitioner(monkeypatch):
    assert verdicts("sin", "gradients") == {Verdict.GENERATED}
    monkeypatch.setattr(pipeline, "partition", None)
    assert verdicts("sin", "gradients") == {Verdict.MISMATCH}


def test_invalid_inputs_count_only_if_they_reach_the_compiler():
    assert verdicts("dot", "errors") == {Verdict.UNREACHED}
    assert {Verdict.REFUSED, Verdict.UNREACHED} <= verdicts("gather", "errors")


def test_sparse_inputs_are_not_counted():
    assert verdicts("sparse.sampled_addmm", "gradients") == {Verdict.UNREACHED}


def test_a_result_where_eager_raises_is_a_mismatch_unless_it_is_listed(monkeypatch, capsys):
    tally = Tally()
    tally.add("row", "amax", check_entry(ENTRIES["amax"], torch.float32, "errors"))
    assert "Fails to raise: amax" in capsys.readouterr().out and not tally.has_mismatch
    monkeypatch.setattr(op_db, "UNCHECKED_OUT", set())
    assert Verdict.MISMATCH in verdicts("amax", "errors")


def test_the_table_leaves_out_of_its_total_what_was_not_compiled():
    tally = Tally()
    tally.add("row", "op", map(Outcome, [Verdict.GENERATED, Verdict.INHERITED, Verdict.UNREACHED]))
    assert tally.table().splitlines()[2] == "| row | 2 | 1 | 0 | 0 | 0 | 0 | 0 | 1 | 0 | 1 |"
