"""A recurrence for a GPU is one launch, whose state stays in registers."""

import pytest
import torch

from benchmarks.gpu_counts import gpu_kernels
from tests.recurrence import programs
from tests.recurrence.programs import recurrences_in, scanned
from tests.support import compile_strict


def planned(fn, args):
    compiled = compile_strict(fn, target="cuda:90", dry_run=True)
    compiled(*args)
    return compiled


@pytest.mark.parametrize(
    "program", [programs.delta_rule, programs.selective_state, programs.gated_cell]
)
def test_state_stays_in_registers(program):
    compiled = planned(*program(scanned, 7))
    kernels = gpu_kernels(compiled.compilations)
    assert sum(kernel.launch_count for kernel in kernels.values()) <= 3
    (launch,) = recurrences_in(compiled)
    assert not kernels[launch].schedule.scratch
    assert [each.spilled_bytes for each in kernels[launch].compile_ahead_of_time()] == [0]


def test_a_step_that_fills_the_device_is_a_loop_of_launches():
    def fn(xs):
        step = lambda h, x: ((h + x).softmax(0).softmax(1), h.sum())
        return scanned(step, torch.zeros_like(xs[0]), xs)

    compiled = planned(fn, [torch.randn(3, 600, 600)])
    assert not recurrences_in(compiled)
    assert "too large for one program" in compiled.fallbacks[0]
