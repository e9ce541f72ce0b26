import pytest
import torch
import torch.nn.functional as F

from dynabackend.ops.registry import aten
from tests.ops.stepwise import assert_like_eager
from tests.support import check, compare, compile_strict


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def test_embeddings_fuse_with_a_norm():
    def fn(words, places, ids):
        return F.layer_norm(F.embedding(ids, words) + places, [37])

    check(fn, torch.randn(50, 37), torch.randn(7, 37), torch.randint(50, (3, 7)), kernels=1)


def test_embedding_gradients_with_duplicates_and_dynamic_sizes():
    def fn(weight, ids):
        return F.embedding(ids, weight, 1), F.embedding(ids, weight, scale_grad_by_freq=True)

    compiled = check(fn, leaf(6, 37), torch.randint(6, (3, 19)), dynamic=True)
    compare(compiled, fn, leaf(5, 70), torch.randint(5, (2, 11)))


def test_gathers_and_their_gradients():
    def fn(x, i, j):
        return (
            *(x[i], x[:, j, i], x[i, :, j], x[..., i - 3], x.take(j * 20 - 7)),
            *(x.index_select(2, i.int()), x.gather(2, i.expand(4, 5, 19))),
        )

    check(fn, leaf(4, 5, 37), torch.randint(4, [19]), torch.randint(5, (3, 1)))


def test_scatters():
    def fn(x, source, i):
        places = i.expand(5, 19)
        return (
            *(x.scatter(1, places, source), x.scatter(1, places, 2.5), x.index_fill(1, i - 3, 9)),
            *(x.scatter_add(1, places, source).relu(), x.index_add(1, i, source, alpha=2)),
            *(x.t().index_put((i,), source.t(), True), x.t().index_copy(0, i, source.t())),
        )

    check(fn, torch.randn(5, 37), torch.randn(5, 19), torch.randint(7, [19]))


def test_assignment_through_a_mask_is_a_choice():
    def fn(x, row):
        y = x.clone()
        y[x > 0] = 3.0
        y[x[:, 0] < 0] = row
        return y

    check(fn, torch.randn(9, 37), torch.randn(37), kernels=1, exact=True)


def test_a_bad_index_raises_but_never_from_behind_a_mask():
    def fn(x, i):
        return F.pad(x[i + 4], (3, 9))

    x, i = torch.randn(3), torch.tensor([-4, -3, -2, -5, -7])
    compiled = check(fn, x, i, exact=True)
    for bad in (-1, -8, 2**40):
        with pytest.raises(IndexError):
            compiled(x, torch.tensor([-4, -3, bad, -5, -7]))


def test_a_bad_index_in_a_scatter_raises():
    compiled = compile_strict(lambda x, i: x.scatter_add(0, i, x))
    with pytest.raises(RuntimeError, match="out of range"):
        compiled(torch.ones(3), torch.tensor([0, 2**40, 1]))


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("place", [-4, -1, 0, 3])
def test_indices_wrap_and_fail_as_in_eager(size, place):
    x, i = torch.randn(size, size, size), torch.tensor([place])
    for dim in range(3):
        piece, places = x.narrow(dim, 0, 1).clone(), i.view(1, 1, 1)
        assert_like_eager(aten.index_select.default, x, dim, i)
        assert_like_eager(aten.gather.default, x, dim, places)
        assert_like_eager(aten.scatter.src, x, dim, places, piece)
        assert_like_eager(aten.index_add.default, x, dim, i, piece)
        assert_like_eager(aten.index_copy.default, x, dim, i, piece)
        assert_like_eager(aten.index_fill.int_Scalar, x, dim, i, 2)
    assert_like_eager(aten.embedding.default, x[0], i)
    assert_like_eager(aten.take.default, x, i)
    assert_like_eager(aten.index.Tensor, x, [None, i])
    assert_like_eager(aten.index_put.default, x, [i], torch.tensor(2.0))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.bfloat16], ids=str)
def test_accumulation_in_narrow_dtypes(dtype):
    x, source = torch.zeros(3, dtype=dtype), torch.full([4], 100).to(dtype)
    assert_like_eager(aten.scatter_add.default, x, 0, torch.tensor([0, 2, 2, 2]), source)


def test_a_scatter_into_a_computed_tensor_without_dims():
    fn = lambda x, place: ((x * 2).scatter_add(0, place, x), x.max(0).values + x.gather(0, place))
    check(fn, torch.tensor(1.5, requires_grad=True), torch.tensor(0), exact=True)


def test_one_update_in_each_row_is_a_formula_that_checks_its_bounds():
    def fn(x, index, new):
        flags = (x > 0).scatter_add(1, index, new > 0)
        return (x * 2).scatter(1, index, new), (x.t() + 1).scatter_add(0, index.t(), new.t()), flags

    x, index, new = torch.randn(7, 19), torch.randint(19, (7, 1)), torch.randn(7, 3)
    compiled = check(fn, x, index, new, exact=True)
    assert all(len(launch.kernel.nests) == 1 for launch in compiled.launches)
    for wrong in (-1, 19):
        index[3] = wrong
        with pytest.raises(RuntimeError, match="scatter"):
            compiled(x, index, new)


def test_rows_that_scatter_apart_are_shared_among_threads():
    def fn(x, index, values):
        return x.scatter(1, index, values), x.scatter(0, index % 3, values)

    index = torch.randint(500, (300, 500))
    compiled = check(fn, torch.randn(300, 500), index, torch.randn(300, 500), exact=True)
    stores = [launch.kernel.nests[-1].stores[0] for launch in compiled.launches]
    apart = sorted([*map(store.is_partitioned_by, store.over)] for store in stores)
    assert apart == [[False, True], [True, False]]


@pytest.mark.parametrize("dynamic", [False, True])
def test_writes_along_an_arange_are_formulas(dynamic):
    def fn(x, index, new):
        rows, changed = torch.arange(len(x)), [x * 2, x + 1, x.permute(1, 0, 2) - 1]
        changed[0][rows, index] = new
        changed[1][rows, :, rows] += 3
        changed[2].index_put_((index, rows), new[0], accumulate=True)
        return changed, x[rows, index]

    x, index, new = leaf(7, 19, 9), torch.randint(-19, 19, (7,)), leaf(7, 9)
    compiled = check(fn, x, index, new, dynamic=dynamic)
    nests = (nest for x in compiled.compilations[0].plan.launches for nest in x.kernel.nests)
    assert not any(store.index.values or store.colliding for nest in nests for store in nest.stores)
    index[3] = 19
    with pytest.raises(IndexError):
        compiled(x, index, new)
