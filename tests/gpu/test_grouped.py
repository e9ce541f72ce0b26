"""Loops whose bounds are read from tensors, in Triton's interpreter."""

import pytest

from tests.gpu.test_interpreted import interpreted

pytest.importorskip("triton")


def test_grouped_products_and_their_gradients_agree_with_eager(pytestconfig):
    file = pytestconfig.rootpath / "tests" / "planning" / "test_grouping.py"
    chosen = "two_experts or summed_in_tiles or (test_grouped_mm and rows)"
    plugins = ["-p", "tests.gpu.retarget", "-p", "no:cacheprovider"]
    assert "3 passed" in interpreted(pytestconfig, "pytest", "-q", *plugins, file, "-k", chosen)
