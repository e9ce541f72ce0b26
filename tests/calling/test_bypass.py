"""A graph without kernels runs as it is, under eager's own autograd."""

import torch

from tests.support import assert_same, run_with_gradients


def compiled(fn, dynamic=False):
    torch.compiler.reset()
    return torch.compile(fn, backend="dynabackend", dynamic=dynamic, options={"strict": True})


def is_compiled(result):
    return "Compiled" in result.grad_fn.name()


def test_library_calls_alone_are_left_to_eager_on_cold_and_warm_starts():
    fn = lambda x: torch.nn.functional.interpolate(x, size=9, mode="bicubic", antialias=True)
    x = torch.randn(2, 3, 12, 12, requires_grad=True)
    for _ in range(2):
        ours = compiled(fn)
        assert not is_compiled(ours(x))
        assert_same(run_with_gradients(ours, [x]), run_with_gradients(fn, [x]), exact=True)
    assert is_compiled(compiled(lambda x: fn(x).sin())(x))


def test_sizes_far_from_the_traced_ones_are_compiled():
    ours = compiled(lambda x: torch.nn.functional.adaptive_max_pool3d(x, 2), True)
    images = (torch.randn(3, 4, n, 5, 6, requires_grad=True) for n in (9, 7, 30, 3))
    assert [is_compiled(ours(x)) for x in images] == [False, False, True, True]


def test_views_alone_are_eagers_own():
    x = torch.randn(4, 6, requires_grad=True)
    assert compiled(lambda x: x.t()[1:], True)(x).grad_fn.name() == x.t()[1:].grad_fn.name()
