"""Each large stored matrix is reported, and following the advice makes it go away."""

import pytest
import torch
from torch import nn, randn

from dynabackend import explain

pytestmark = pytest.mark.usefixtures("fixed_machine")

N = 1024
MATRIX_BYTES = 4 * N * N
NO_BUDGET = {"memory_budget": 0}


def gaps(x, y):
    return (x[:, None] - y).abs()


def across_a_break(x, y):
    d = gaps(x, y)
    torch._dynamo.graph_break()
    return d.sum(1)


def on_one_side(x, y):
    total = gaps(x, y).sum(1)
    torch._dynamo.graph_break()
    return total


def in_a_broken_loop(x, y):
    for _ in range(2):
        torch._dynamo.graph_break()
        x = gaps(x, y).mean(1)
    return x


def mean_gap(x, y):
    return gaps(x, y).mean(1)


def reduced_by_the_callee(x, y):
    for _ in range(2):
        torch._dynamo.graph_break()
        x = mean_gap(x, y)
    return x


def without_diagonal(x, y):
    d, places = gaps(x, y), torch.arange(N)
    d[places, places] = 9
    return d.amin(1)


def with_where(x, y):
    places = torch.arange(N)
    return torch.where(places[:, None] == places, 9, gaps(x, y)).amin(1)


def pieces(x, y):
    return [gaps(x, part) + n for n, part in enumerate(y.chunk(8))]


def median_of_product(x, y):
    return (x.view(-1, 1).expand(-1, 32).sin() @ y.expand(32, -1).cos()).exp().median(1).values


# A program, parts of the reason and of the advice, and the program as that advice would have it.
CASES = {
    "break": (
        across_a_break,
        "after the graph break at test_matrices.py:",
        "same side",
        on_one_side,
    ),
    "caller": (
        in_a_broken_loop,
        "gaps returns it to test_matrices.py:",
        "into gaps",
        reduced_by_the_callee,
    ),
    "returned": (gaps, "it is returned", "move the code that reduces it", mean_gap),
    "sort": (
        lambda x, y: gaps(x, y).sort().values[:, :3].sum(1),
        "sort at test_matrices.py:",
        "use topk",
        lambda x, y: gaps(x, y).topk(3, largest=False).values.sum(1),
    ),
    "assignment": (without_diagonal, "writes it piece by piece", "torch.where", with_where),
    "join": (
        lambda x, y: torch.cat(pieces(x, y), 1).amax(1),
        "cat at test_matrices.py:",
        "reduce each piece",
        lambda x, y: torch.stack([piece.amax(1) for piece in pieces(x, y)]).amax(0),
    ),
    "mask": (
        lambda x, y: (d := gaps(x, y))[d < 0.1].sum(),
        "index at test_matrices.py:",
        "torch.where(mask, d, 0)",
        lambda x, y: torch.where((d := gaps(x, y)) < 0.1, d, 0).sum(),
    ),
}


def assert_gone(report):
    assert report.kernels and not report.matrices and report.temporary_bytes < MATRIX_BYTES / 4


@pytest.mark.parametrize("name", CASES)
def test_a_change_to_the_code(name):
    (program, reason, advice, changed), args = CASES[name], randn(2, N)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        report = explain(program)(*args)
    matrix = next(matrix for matrix in report.matrices if matrix.type == f"f32[{N}, {N}]")
    assert matrix.bytes == MATRIX_BYTES and matrix.line.file == __file__ and matrix.is_avoidable
    assert reason in matrix.reason and advice in matrix.advice
    assert f"f32[{N}, {N}], 4.0 MiB, from test_matrices.py:" in str(report)
    assert_gone(explain(changed)(*args))
    if name != "returned":
        torch.testing.assert_close(changed(*args), program(*args))


def test_a_product_is_traced_to_the_op_that_needs_what_is_made_of_it():
    x, y = randn(2, N)
    matrices = explain(median_of_product)(x, y).matrices
    assert matrices and all(matrix.reason.startswith("median at") for matrix in matrices)
    assert "a few of them at a time" in matrices[0].advice
    assert_gone(explain(median_of_product)(x[:64], y))


def test_every_obstacle_is_named():
    def program(x, y):
        d = gaps(x, y)
        torch._dynamo.graph_break()
        return d, d.median(1).values

    (matrix,) = explain(program)(*randn(2, N)).matrices
    assert all(part in matrix.reason for part in ("graph break", "median at", "it is returned"))
    assert matrix.advice.count("and also") == 2


@pytest.mark.parametrize("trains", [False, True])
def test_the_memory_budget(trains):
    def program(x, y):
        kernel = (1 + torch.cdist(x, y)).lgamma().lgamma().sin().exp()
        return kernel.sum() if trains else kernel.T @ (1 / kernel.sum(1))

    args = randn(N, 24, requires_grad=trains), randn(N, 24)
    matrices = explain(program)(*args).matrices
    assert matrices and all('{"memory_budget": 0}' in matrix.advice for matrix in matrices)
    assert_gone(explain(program, options=NO_BUDGET)(*args))


def test_a_matrix_made_from_parameters():
    class Normalised(nn.Linear):
        def forward(self, x):
            return x @ self.weight.softmax(0)

    layer, x = Normalised(N, N).requires_grad_(False), randn(64, N)
    assert '{"freeze": True}' in explain(layer)(x).matrices[0].advice
    assert not explain(layer, options={"freeze": True})(x).matrices


def test_nothing_is_promised_for_the_activations_of_a_network():
    layers = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256))
    with torch.no_grad():
        matrices = explain(layers)(randn(2048, 256)).matrices
    assert matrices and not any(matrix.is_avoidable for matrix in matrices)
    assert all(matrix.advice.startswith("nothing") for matrix in matrices)


def test_nothing_is_promised_if_a_product_reads_it_after_the_break():
    def program(x, w):
        x = x.sin()
        torch._dynamo.graph_break()
        return x @ w

    (matrix,) = explain(program, dynamic=True)(randn(N, N), randn(N, 200)).matrices
    assert "graph break" in matrix.reason and matrix.advice.startswith("nothing")
