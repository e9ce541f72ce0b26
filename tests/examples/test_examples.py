"""The programs in examples/, at small sizes, and the code in docs/outer-products.md."""

import itertools
import re
from pathlib import Path

import pytest
import torch

from dynabackend.pipeline import Pipeline
from examples import kernel_ridge_regression, kmeans, sinkhorn, state_space_decode
from tests.planning.plans import is_in_place, largest_temporary
from tests.support import Compiled

pytestmark = pytest.mark.filterwarnings("error::dynabackend.errors.FallbackWarning")


@pytest.fixture
def compiled(monkeypatch):
    """A record of all that the test compiles, which must be kernels alone."""
    record, compile_module = Compiled(), Pipeline.compile_module

    def recording(*args, **kwargs):
        record.compilations.append(compile_module(*args, **kwargs))
        return record.compilations[-1]

    torch._dynamo.reset()
    monkeypatch.setattr(Pipeline, "compile_module", recording)
    yield record
    assert record.launches and record.library_calls + record.fallbacks == []


def test_kernel_ridge_regression_averages_the_noise_away(compiled):
    assert kernel_ridge_regression.main(points=2100) < 0.07
    assert largest_temporary(compiled) <= 2100


def test_sinkhorn_finds_the_shift(compiled):
    assert sinkhorn.main(points=2100) < 0.04
    assert largest_temporary(compiled) <= 2100


def test_kmeans_descends(compiled):
    history = kmeans.main(points=30_000, clusters=150, steps=8)
    assert all(after <= before * (1 + 1e-6) for before, after in itertools.pairwise(history))
    assert history[-1] < history[0] / 2
    assert largest_temporary(compiled) <= 30_000


def test_a_decode_step_is_one_kernel_that_agrees_with_eager(compiled):
    assert state_space_decode.main(batch=3, channels=200) < 1e-6
    assert len(compiled.compilations) == len(compiled.launches) == 2  # with a gate and without
    assert is_in_place(compiled)


def test_the_guide_runs_as_written(compiled):
    guide = (Path(__file__).parents[2] / "docs/outer-products.md").read_text()
    namespace = {"__name__": "__main__"}  # Dynamo may import the module that a function names
    for sample in re.findall(r"```python\n(.*?)```", guide, re.DOTALL):
        exec(sample, namespace)
