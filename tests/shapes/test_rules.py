"""Our rules for sizes, strides and dtypes against eager's, on generated shapes and layouts."""

import warnings
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

import dynabackend.ops  # noqa: F401
from dynabackend.errors import Unsupported
from dynabackend.ops.registry import aten
from tests.ops.stepwise import DTYPES, Stepwise, describe, layout

RANK = 4


@dataclass
class Operands:
    """Makes tensors of the drawn sizes, each in the next of the drawn layouts."""

    sizes: list
    layouts: list
    dtype: torch.dtype
    dim: int
    made: int = 0

    def __call__(self, dims="abcd", dtype=None, below=7):
        """`dims` spells the shape: a letter for a drawn size, a digit for itself."""
        shape = [int(d) if d.isdigit() else self.sizes["abcd".index(d)] for d in dims]
        order, kinds = self.layouts[self.made % len(self.layouts)]
        self.made += 1
        strides, step = [0] * len(shape), 1
        for dim in (dim for dim in reversed(order) if dim < len(shape)):
            if kinds[dim] != "expanded":
                strides[dim] = step * (2 if kinds[dim] == "sliced" else 1)
                step = strides[dim] * max(shape[dim], 1)
        values = torch.randint(below, [step], generator=torch.Generator().manual_seed(self.made))
        return values.to(dtype or self.dtype).as_strided(shape, strides)

    def real(self, dims="abcd"):
        return self(dims, self.dtype if self.dtype == torch.float64 else torch.float32)

    def index(self, dims):
        return self(dims, torch.int64, below=1)


CASES = {
    "add": lambda t: (aten.add.Tensor, t(), t("b1d", torch.int16)),
    "mul": lambda t: (aten.mul.Tensor, t("a1c1"), t("bcd")),
    "clone": lambda t: (aten.clone.default, t()),
    "permute": lambda t: (aten.permute.default, t(), [2, 0, -1, 1]),
    "expand": lambda t: (aten.expand.default, t("a1c1"), [1, 2, -1, 3, -1, 1]),
    "unsqueeze": lambda t: (aten.unsqueeze.default, t(), t.dim),
    "squeeze": lambda t: (aten.squeeze.dims, t(), [0, 2, -1]),
    "slice": lambda t: (aten.slice.Tensor, t(), t.dim, -3, 4, 2),
    "select": lambda t: (aten.select.int, t(), t.dim, -2),
    "split": lambda t: (aten.split.Tensor, t(), 2, t.dim),
    "diagonal": lambda t: (aten.diagonal.default, t(), t.dim, 3, 1),
    "unfold": lambda t: (aten.unfold.default, t(), t.dim, 2, 2),
    "flatten": lambda t: (aten.reshape.default, t(), [-1]),
    "reshape": lambda t: (aten.reshape.default, t("a6c4"), [-1, 1, 3, 2, 2]),
    "sum": lambda t: (aten.sum.dim_IntList, t(), [t.dim]),
    "mean": lambda t: (aten.mean.dim, t.real(), [0, 2], True),
    "max": lambda t: (aten.max.dim, t(), t.dim),
    "argmin": lambda t: (aten.argmin.default, t()),
    "any": lambda t: (aten.any.dim, t(), t.dim, True),
    "var_mean": lambda t: (aten.var_mean.correction, t.real(), [t.dim]),
    "logsumexp": lambda t: (aten.logsumexp.default, t.real(), [t.dim]),
    "cumsum": lambda t: (aten.cumsum.default, t(), t.dim),
    "softmax": lambda t: (aten._softmax.default, t.real(), t.dim, False),
    "safe_softmax": lambda t: (aten._safe_softmax.default, t.real(), t.dim),
    "layer_norm": lambda t: (aten.native_layer_norm.default, t.real("abc5"), [5], None, None, 0.1),
    "batch_norm": lambda t: (aten.native_batch_norm.default, t.real(), *[None] * 4, True, 0, 0.1),
    "mse_loss": lambda t: (aten.mse_loss.default, t.real(), t.real(), 0),
    "huber_loss": lambda t: (aten.huber_loss.default, t.real(), t.real(), 0),
    "logits_loss": lambda t: (
        (aten.binary_cross_entropy_with_logits.default, t.real(), t.real(), None, None, 0)
    ),
    "cat": lambda t: (aten.cat.default, [t(), t(dtype=torch.int16)], t.dim),
    "long_cat": lambda t: (aten.cat.default, [t()] * 5, t.dim),
    "stack": lambda t: (aten.stack.default, [t(), t()], t.dim),
    "stack_to_image": lambda t: (aten.stack.default, [t("abc"), t("abc")], t.dim),
    "pad": lambda t: (aten.constant_pad_nd.default, t(), [1, -1, 0, 2], 1),
    "crop": lambda t: (aten.constant_pad_nd.default, t(), [0, -1, -1, 0]),
    "reflect": lambda t: (aten.reflection_pad2d.default, t(), [1, 0, -1, 1]),
    "flip": lambda t: (aten.flip.default, t(), [t.dim]),
    "roll": lambda t: (aten.roll.default, t(), [3], [t.dim]),
    "repeat": lambda t: (aten.repeat.default, t("abc"), [2, 1, 3, 1]),
    "pixel_shuffle": lambda t: (aten.pixel_shuffle.default, t("a8cd"), 2),
    "diag_embed": lambda t: (aten.diag_embed.default, t("abc"), t.dim, 0, 2),
    "index": lambda t: (aten.index.Tensor, t(), [None, t.index("c1"), t.index("cd")]),
    "index_apart": lambda t: (aten.index.Tensor, t(), [t.index("bd"), None, t.index("d")]),
    "index_select": lambda t: (aten.index_select.default, t(), t.dim, t.index("3")),
    "gather": lambda t: (aten.gather.default, t(), t.dim, t.index("abcd")),
    "scatter_add": lambda t: (aten.scatter_add.default, t(), t.dim, t.index("abcd"), t()),
    "index_put": lambda t: (aten.index_put.default, t(), [None, t.index("2")], t("d"), True),
    "max_pool": lambda t: (aten.max_pool2d_with_indices.default, t(), [3], [2], [1], [1], True),
    "avg_pool": lambda t: (aten.avg_pool2d.default, t.real(), [2, 3], [2], [0, 1], True, False),
    "adaptive_pool": lambda t: (aten._adaptive_avg_pool2d.default, t.real(), [2, 3]),
}

sizes = st.lists(st.sampled_from([3, 2, 4, 5, 1, 2, 1, 6, 3, 4, 0]), min_size=RANK, max_size=RANK)
orders = st.sampled_from([[0, 1, 2, 3], [0, 2, 3, 1]]) | st.permutations(range(RANK))
kinds = st.sampled_from(["dense"] * 4 + ["sliced", "expanded"])
layouts = st.tuples(orders, st.just(["dense"] * RANK) | st.tuples(*[kinds] * RANK))


def eager(op, args):
    try:
        with warnings.catch_warnings(action="ignore"):
            return op(*args)
    except (RuntimeError, IndexError):
        return None


def assert_agrees(lowering, op, args):
    expected, what = eager(op, args), describe(op, args, None)
    assert expected is not None, f"{what} should be refused"
    for ours, theirs in zip(tree_leaves(lowering(*args)), tree_leaves(expected), strict=True):
        assert layout(ours) == layout(theirs), what
        torch.testing.assert_close(ours, theirs, equal_nan=True, msg=lambda m: f"{what}: {m}")


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize("name", CASES)
def test_types_and_values_are_eagers(name, symbolic):
    lowered = []

    @settings(
        max_examples=5 if symbolic else 20,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(
        sizes,
        sizes,
        st.lists(layouts, min_size=1, max_size=3),
        st.sampled_from(DTYPES[::-1]),
        st.integers(-RANK, RANK - 1),
    )
    def holds(first_sizes, other_sizes, layouts, dtype, dim):
        choices = layouts, dtype, dim
        op, *args = CASES[name](Operands(first_sizes, *choices))
        try:
            lowering = Stepwise(op, args, {}, symbolic)
        except Unsupported:
            return
        lowered.append(op)
        assert_agrees(lowering, op, args)
        # Whatever else meets the guards must be right too. Sizes 0 and 1 are always constants.
        resized = [a if a < 2 else max(b, 2) for a, b in zip(first_sizes, other_sizes, strict=True)]
        _, *others = CASES[name](Operands(resized, *choices))
        if symbolic and lowering.bind(others) is not None:
            assert_agrees(lowering, op, others)

    holds()
    assert lowered
