"""A matrix that feeds wide products runs in a loop over chunks of its rows."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from dynabackend.graph.graph import Node
from dynabackend.planning import decision
from dynabackend.planning.chunks import choosing
from dynabackend.planning.decision import Choice
from dynabackend.planning.plan import Bracket, Launch
from dynabackend_codegen.ir.expr import Reduce
from tests.planning.plans import largest_temporary, temporaries
from tests.support import assert_same, check, compare, compile_strict, prefer

BATCH, LENGTH, WIDTH, CLASSES = 3, 50, 12, 203


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    def decide(subject, name, options, policy):
        return decision.decide(subject, name, {Choice.CHUNKS: 0.0}, policy)

    monkeypatch.setattr(choosing, "decide", decide)
    monkeypatch.setattr(choosing, "_FEWEST_ROWS", 32)
    monkeypatch.setattr(choosing, "_ROWS_ON_MATRIX_UNITS", 64)


def inputs(dtype=torch.float64, batch=BATCH, length=LENGTH):
    shapes = (batch, length, WIDTH), (CLASSES, WIDTH), (CLASSES,)
    floats = [(randn(shape) / 2).to(dtype).requires_grad_() for shape in shapes]
    target = torch.randint(CLASSES, (batch, length))
    target[0, 7:19] = 3
    return *floats, target


def plain(hidden, weight, bias, target):
    logits = F.linear(hidden, weight, bias).flatten(0, 1)
    logits = logits.float() if logits.itemsize < 4 else logits
    return F.cross_entropy(logits, target.flatten(), ignore_index=3)


def smoothed_with_z_loss(hidden, weight, bias, target):
    logits = (F.linear(hidden, weight) / 3).tanh() * 3
    weights = bias.detach().exp()
    loss = F.cross_entropy(logits.flatten(0, 1), target.flatten(), weights, label_smoothing=0.1)
    return loss + logits.logsumexp(-1).square().mean() / 100 + hidden.square().mean()


def shifted(hidden, weight, bias, target):
    logits = F.linear(hidden, weight)[:, :-1]
    return F.cross_entropy(logits.flatten(0, 1), target[:, 1:].flatten())


def gathered(hidden, weight, bias, target):
    picked = F.linear(hidden, weight).log_softmax(-1).gather(-1, target[..., None])
    return (picked * (target[..., None] != 3)).sum() / 7, F.linear(hidden, weight).argmax(-1)


def sigmoid(hidden, weight, bias, target):
    signs = 2 * (target.view(-1, 1) == torch.arange(CLASSES)) - 1
    logits = hidden.flatten(0, 1) @ weight.T * bias[0].exp() + bias[1]
    return -F.logsigmoid(signs * logits).sum()


def distilled(hidden, weight, bias, target):
    teacher = F.linear(hidden.flip(-1), weight).detach().softmax(-1)
    return F.kl_div(F.linear(hidden, weight).log_softmax(-1), teacher, reduction="sum")


def per_token(hidden, weight, bias, target):
    logits = F.linear(hidden, weight, bias).flatten(0, 1)
    return F.cross_entropy(logits, target.flatten(), reduction="none")


def perplexity(*args):
    return plain(*args).exp()


def symmetric(hidden, weight, bias, target):
    count = BATCH * LENGTH
    logits = F.normalize(hidden.flatten(0, 1)) @ F.normalize(weight[:count]).T * bias[0].exp()
    same = torch.arange(count)
    return F.cross_entropy(logits, same) + F.cross_entropy(logits.T, same)


def mirrored(hidden, weight, bias, target):
    left, right, same = hidden.flatten(0, 1), weight[: BATCH * LENGTH], torch.arange(BATCH * LENGTH)
    return sum(F.cross_entropy(bias[0] * x @ y.T, same) for x, y in ((left, right), (right, left)))


def indexed(hidden, weight, bias, target):
    logits = F.linear(hidden.flatten(0, 1), weight) * bias[0] + bias
    return -logits.log_softmax(1)[torch.arange(BATCH * LENGTH), target.flatten() - 5].mean()


def with_its_parts(hidden, weight, bias, target):
    loss = plain(hidden, weight, bias, target)
    return loss + hidden.square().mean(), loss


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient.clamp(-1e-3, 1e-3))


def clipped(hidden, weight, bias, target):
    logits = Clipped.apply(F.linear(hidden, weight))
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


def loops(compiled):
    """Return the names of the graphs that have a loop."""
    has_loop = lambda plan: any(isinstance(step, Bracket) for step in plan.steps)
    return [each.role for each in compiled.compilations if has_loop(each.plan)]


def budget(dtype=torch.float64):
    return {"memory_budget": BATCH * LENGTH * CLASSES * dtype.itemsize // 2}


def products(compilations):
    """Count the products that all steps make, each once however many chunks there are."""
    steps = [step for each in compilations for step in each.plan.runs]
    nests = (nest for step in steps if isinstance(step, Launch) for nest in step.kernel.nests)
    sums = (x for nest in nests for x in nest.nodes if isinstance(x, Reduce) and len(x.args) == 2)
    return sum(len(x.free) > 1 for x in sums) + sum(isinstance(step, Node) for step in steps)


@pytest.mark.parametrize(
    ("loss", "role", "count", "route"),
    [
        (plain, "forward", 3, Choice.GEMM),
        (sigmoid, "forward", 3, Choice.GEMM),
        *(
            (loss, "forward", 3, Choice.LIBRARY)
            for loss in (plain, smoothed_with_z_loss, shifted, gathered, indexed)
        ),
        *((loss, "forward", 3, Choice.LIBRARY) for loss in (perplexity, with_its_parts)),
        *((loss, "forward", 4, Choice.LIBRARY) for loss in (distilled, symmetric)),
        (mirrored, "forward", 6, Choice.LIBRARY),
        *((loss, "backward", 3, Choice.LIBRARY) for loss in (per_token, clipped)),
    ],
)
def test_one_pass_runs_in_chunks_and_stores_no_matrix(loss, role, count, route, monkeypatch):
    prefer(monkeypatch, Choice.FUSE, route)
    compiled = check(loss, *inputs(), **budget())
    assert loops(compiled) == [role]
    assert products(compiled.compilations[role == "backward" :]) == count
    assert largest_temporary(compiled) <= LENGTH * CLASSES
    chunks = [x for x in temporaries(compiled) if x.estimated_numel >= 32 * BATCH * LENGTH]
    assert len(chunks) == 1 + (loss in (mirrored, smoothed_with_z_loss))  # a CPU stores the tanh


def test_gradients_that_were_formed_early_take_any_tangent():
    compiled, args = compile_strict(plain, **budget()), inputs()
    args[0].data[..., 0] = 0  # a gradient that is zero, although the tangent reaches it
    losses = compiled(*args), plain(*args)
    for tangent in (1, -2.5, 0, 1e300, math.inf, -math.inf, math.nan):
        seed = torch.tensor(tangent, dtype=torch.float64)
        ours, eagers = (torch.autograd.grad(x, args[:3], seed, retain_graph=True) for x in losses)
        # As in any other order, a sum of infinities may be NaN. Ignored rows stay zero.
        assert_same(ours, [x.masked_fill(x.isinf(), math.nan) for x in eagers])
    assert loops(compiled) == ["forward"]


def test_second_derivatives_and_calls_without_gradients():
    compiled, args = compile_strict(plain, **budget()), inputs()

    def curvature(fn):
        slopes = torch.autograd.grad(fn(*args), args[:3], create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in slopes), args[:3])

    assert_same(curvature(compiled), curvature(plain), strides=False)
    compiled.compilations.clear()
    with torch.no_grad():
        assert_same(compiled(*args), plain(*args))
    assert not loops(compiled) and products(compiled.compilations) == 1


@pytest.mark.parametrize(
    ("dtype", "batch", "role"),
    [
        (torch.bfloat16, 3, "forward"),
        (torch.bfloat16, 9, "forward"),
        (torch.float16, 3, "backward"),
    ],
)
def test_half_types_are_as_accurate_as_eager_under_a_loss_scale(dtype, batch, role):
    compiled, args = compile_strict(plain, **budget(dtype)), inputs(dtype, batch)
    exact = [x.detach().double().requires_grad_() for x in args[:3]] + [args[3]]
    runs = (compiled, args), (plain, args), (plain, exact)
    found = (torch.autograd.grad(fn(*given) * 3e4, given[:3]) for fn, given in runs)
    for ours, eagers, truth in zip(*found, strict=True):
        assert ours.dtype is dtype and (ours - truth).norm() <= 2 * (eagers - truth).norm()
    assert loops(compiled) == [role]


def test_float16_overflows_where_eager_does():
    """Which of the logits' gradients overflow depends on the scale, so none is formed early."""
    compiled, args = compile_strict(plain, **budget(torch.float16)), inputs(torch.float16)
    scale = 65520 * (args[3] != 3).sum() / 0.995
    ours, eagers = (torch.autograd.grad(fn(*args) * scale, args[0])[0] for fn in (compiled, plain))
    assert eagers.isposinf().any() and eagers.isneginf().any() and eagers[1:].isfinite().any()
    assert_same(*(torch.where(x.isfinite(), 0, x) for x in (ours, eagers)))


def test_the_two_sweeps_of_a_symmetric_loss_see_the_same_logits():
    """Each column has one winner, whose loss and gradient vanish only if its bits agree."""

    def fn(x, y):
        logits, same = F.normalize(x) @ F.normalize(y).T * 1e4, torch.arange(len(x))
        return F.cross_entropy(logits, same) + F.cross_entropy(logits.T, same)

    x = randn(150, 16, requires_grad=True)
    compiled = compile_strict(fn, **budget(torch.float32))
    loss = compiled(x, x + randn(150, 16) / 100)
    assert loss == 0 and not torch.autograd.grad(loss, x)[0].any()
    assert loops(compiled) == ["forward"]


def test_an_input_that_eager_saves_for_the_product_is_not_copied():
    fn = lambda hidden, *others: plain(hidden, *others) + (hidden + 1).square().sum()
    compiled, args, saved = compile_strict(fn, **budget()), inputs(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compiled(*args)
    alike = [x for x in saved if x.numel() == args[0].numel()]
    assert len({x.data_ptr() for x in alike} - {args[0].data_ptr()}) == 1  # its gradient


def test_one_plan_serves_other_numbers_of_chunks():
    compiled = compile_strict(plain, dynamic=True, **budget())
    for length in (50, 64, 43):
        compare(compiled, plain, *inputs(length=length))
    assert loops(compiled) == ["forward"]


@pytest.mark.parametrize(
    ("loss", "error"), [(plain, IndexError), (gathered, RuntimeError), (indexed, IndexError)]
)
def test_a_bad_target_raises(loss, error):
    *floats, target = inputs()
    target[-1, -1] = CLASSES + 5
    with pytest.raises(error, match="out of"):
        compile_strict(loss, **budget())(*floats, target)


def test_batched_attention_runs_in_chunks_in_both_passes():
    fn = lambda q, k, v: (q @ k.mT).softmax(-1) @ v
    args = [randn(2, n, 9, dtype=torch.float64, requires_grad=True) for n in (150, 110, 110)]
    assert loops(check(fn, *args, **budget())) == ["forward", "backward"]


def test_a_matrix_that_needs_the_sums_of_other_rows_keeps_its_values():
    def fn(x, y):
        scores = x @ y.T
        totals = scores.logsumexp(1)
        return (scores - totals[:, None] / 2 - totals / 2).exp() @ y

    check(fn, *(randn(150, 9, dtype=torch.float64) for _ in "xy"), **budget())


def test_a_reduction_that_cannot_join_the_loop_computes_the_matrix_again():
    def fn(x, y):
        scores = (x @ y.T).log_softmax(1)
        return scores @ y, scores.argmax(0), scores.sum(1)

    args = (randn(150, 9, dtype=torch.float64, requires_grad=True) for _ in "xy")
    assert "forward" in loops(check(fn, *args, **budget()))
