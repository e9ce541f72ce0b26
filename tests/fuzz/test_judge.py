"""The judge must refuse small errors where a program is well-conditioned, and only there."""

import math
import statistics

import pytest
import torch
import torch.nn.functional as F

from tests.fuzz.judge import faults


def is_refused(function, ours, *inputs):
    def run(prepare):
        return {"result": function(*map(prepare, inputs))}

    return bool(faults({"result": ours}, run(lambda x: x), run))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "function", [torch.tanh, lambda x: x.square().sum(1), lambda x: x.softmax(1)]
)
def test_an_error_of_one_ulp_passes_and_one_of_forty_does_not(function, dtype):
    x, eps = torch.rand(16, 100).to(dtype), torch.finfo(dtype).eps
    assert not is_refused(function, function(x) * (1 + eps), x)
    ours = function(x)
    ours.view(-1)[5] *= 1 + 40 * eps
    assert is_refused(function, ours, x)


def test_a_large_row_does_not_hide_an_error_in_a_small_one():
    x = torch.rand(2, 100) * torch.tensor([[1e20], [1e-20]])
    assert is_refused(lambda x: x.sum(1), x.sum(1) * torch.tensor([1, 1.0001]), x)


def test_sums_of_small_integers_get_no_allowance():
    x = torch.tensor([3.0, -3.0] * 500)
    assert is_refused(torch.sum, torch.tensor(1e-10), x)


def test_cancellation_is_no_fault_even_where_eager_is_exact():
    x = torch.tensor([1e6, -1e6, 0.3])
    in_another_order = x[2] + x[0] + x[1]
    assert abs(in_another_order - 0.3) > 0.01
    assert not is_refused(lambda x: x.cumsum(0)[-1], in_another_order, x)
    assert is_refused(lambda x: x.cumsum(0)[-1], torch.tensor(5.0), x)


def test_a_later_op_may_magnify_a_valid_rounding():
    def function(x):
        return (x.exp() * 1e4).sin()

    x = torch.rand(1000)
    ours = (x.exp().nextafter(torch.tensor(9.0)) * 1e4).sin()
    assert (ours - function(x)).abs().max() > 1e-3
    assert not is_refused(function, ours, x)


def test_the_reference_widens_the_programs_own_casts():
    def run(prepare):
        dtypes.append(prepare(x).to(torch.float16).float().dtype)
        return {"result": prepare(x).sin()}

    x, dtypes = torch.rand(8), []
    faults({"result": x}, {"result": x.sin()}, run)
    assert dtypes[0] == torch.float64 and dtypes[1] == torch.float32


def test_a_constant_row_must_normalise_to_zero():
    x = torch.full((4, 768), 1000.1)
    assert is_refused(lambda x: F.layer_norm(x, [768]), torch.full_like(x, 1e-3), x)


def test_overflow_is_a_fault_unless_another_order_of_addition_gives_it():
    infinite = torch.tensor(math.inf)
    scores, values = torch.randn(200), torch.full((200,), 1e38)
    assert is_refused(lambda s, v: s.softmax(0) @ v, infinite, scores, values)
    assert not is_refused(lambda x: x.cumsum(0)[-1], infinite, torch.tensor([3e38, -3e38, 3e38]))


@pytest.mark.parametrize("ours", [math.nan, -math.inf, 1.0])
def test_eagers_infinities_must_be_kept(ours):
    assert is_refused(torch.sum, torch.tensor(ours), torch.tensor([0.5, math.inf]))
    assert is_refused(lambda x: x * x, torch.tensor(ours), torch.tensor(1e30))


def test_eagers_nans_must_be_kept_and_none_added():
    assert is_refused(torch.sum, torch.tensor(0.5), torch.tensor([0.5, math.nan]))
    assert is_refused(torch.sum, torch.tensor(math.nan), torch.tensor([0.5, 0.25]))


def test_integers_shapes_and_dtypes_must_be_equal():
    x = torch.arange(4) + (1 << 40)
    assert is_refused(torch.neg, 1 - x, x)
    assert is_refused(torch.neg, -x[None], x)
    assert is_refused(torch.neg, -x.double(), x)


def test_float64_statistics_are_judged_against_the_exact_value():
    x = torch.randint(-3, 3, (5, 2, 200), generator=torch.manual_seed(0)).double()[..., ::2]
    values = x[:, 0].flatten().tolist()
    mean, deviation = statistics.fmean(values), statistics.pstdev(values)

    def normalised(x):
        return F.batch_norm(x, None, None, training=True, eps=1e-300)[:, 0]

    for function, exact in [
        (normalised, (x[:, 0] - mean) / deviation),
        (lambda x: x[:, 0].std(correction=0), torch.tensor(deviation, dtype=x.dtype)),
    ]:
        assert not is_refused(function, exact, x)
        assert is_refused(function, exact * (1 + 1e-13), x)


def test_the_log_softmax_of_a_dominant_element_has_the_error_of_a_sum_near_one():
    def function(x):
        return x.log_softmax(0)[0]

    eps = torch.finfo(torch.float32).eps
    x = torch.stack([torch.zeros(200), torch.linspace(-6, -5, 200)])
    errors = (function(x) - function(x.double())).abs()
    assert errors.max() > eps / 4  # which is dozens of ULP of the result
    lucky = x[:, errors.argmin()]
    assert not is_refused(function, function(lucky) + eps, lucky)
    assert is_refused(function, function(lucky) + 10 * eps, lucky)


def test_a_mean_may_overflow_where_its_sum_may():
    infinite, x = torch.tensor(math.inf), torch.tensor([2e38, -2e38, 2e38, -1e38])
    assert not is_refused(torch.mean, infinite, x)
    assert is_refused(torch.mean, infinite, x / 4)
    assert is_refused(torch.mean, infinite.half(), torch.full((8,), 3e4).half())


def test_a_nan_of_two_overflows_may_be_an_infinity_and_no_other_nan_may():
    x, infinite = torch.tensor([3e38, -3e38] * 64), torch.tensor(math.inf)
    assert x.sum().isnan() and x.cumsum(0)[-1] == 0
    assert not is_refused(torch.sum, infinite, x)
    x[5] = math.nan
    assert is_refused(torch.sum, infinite, x)


def test_the_terms_of_a_product_with_constant_columns_round_separately():
    def function(t, w):
        y = t @ w
        return y[0, 0] - y[0, 1]

    t = torch.tensor([[-1.0, 0, 1, -1, 1, -3, 3]])
    w = torch.tensor([0.3894, 0.3893]).repeat(7, 1)
    assert not is_refused(function, torch.tensor(6e-8), t, w)  # an ULP of one partial sum
    assert is_refused(function, torch.tensor(1e-5), t, w)


@pytest.mark.parametrize("row", [[1e25, 1e25], [0, 1e25]])
def test_layer_norm_need_not_give_the_nan_that_eager_gives_at_some_lengths_only(row):
    def function(x):
        return F.layer_norm(x, x.shape)

    x = torch.tensor(row)
    assert function(x).isnan().all() and not function(x.repeat(33)).any()
    assert not is_refused(function, torch.zeros(2), x)
    assert is_refused(function, torch.full((2,), 5.0), x)
    assert is_refused(function, torch.zeros(2), torch.tensor([math.inf, 1e25]))
