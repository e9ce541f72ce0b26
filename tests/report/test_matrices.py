"""Each large stored matrix is reported, with every reason for it."""

import pytest
import torch
from torch import randn

from dynabackend import explain

pytestmark = pytest.mark.usefixtures("fixed_machine")

N = 1024


def gaps(x, y):
    return (x[:, None] - y).abs()


def test_a_matrix_is_named_with_its_size_and_its_line():
    report = explain(gaps)(*randn(2, N))
    (matrix,) = report.matrices
    assert matrix.bytes == 4 * N * N and matrix.line.file == __file__ and matrix.is_avoidable
    assert f"f32[{N}, {N}], 4.0 MiB, from {matrix.line}" in str(report)


def test_every_obstacle_is_named():
    def program(x, y):
        d = gaps(x, y)
        torch._dynamo.graph_break()
        return d, d.mode(1).values

    (matrix,) = explain(program)(*randn(2, N)).matrices
    assert all(part in matrix.reason for part in ("graph break", "mode at", "it is returned"))
    assert matrix.advice.count("and also") == 2


def test_nothing_is_promised_if_a_product_reads_it_after_the_break():
    def program(x, w):
        x = x.sin()
        torch._dynamo.graph_break()
        return x @ w

    (matrix,) = explain(program, dynamic=True)(randn(N, N), randn(N, 200)).matrices
    assert "graph break" in matrix.reason and matrix.advice.startswith("nothing")
