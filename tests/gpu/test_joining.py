"""Independent kernels share launches, as far as that costs no memory."""

import torch

from tests.support import compile_strict


def launch_counts(fn, *args):
    compiled = compile_strict(fn, target="cuda:90")
    compiled(*args)
    return [each.kernel.launch_count for c in compiled.compilations for each in c.kernels.values()]


def tensors(count, length):
    return [torch.empty(length + n, device="meta") for n in range(count)]


def test_a_foreach_op_takes_one_launch_at_any_size():
    assert launch_counts(torch._foreach_sin, tensors(5, 1 << 24)) == [1]


def test_a_launch_has_room_for_only_so_many_tensors():
    assert launch_counts(torch._foreach_sin, tensors(130, 9)) == [1, 1]


def test_large_results_are_not_made_before_their_turn():
    fn = lambda xs: [x.sin() for x in xs]
    assert launch_counts(fn, tensors(3, 1 << 10)) == [1]
    assert launch_counts(fn, tensors(3, 1 << 24)) == [1, 1, 1]
