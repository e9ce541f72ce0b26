import random

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dynabackend_codegen.cpu.host import native_host
from tests.fuzz.harness import check_random_program, guarded_empty
from tests.support import assert_same, check


@pytest.mark.parametrize(("target", "programs"), [("cpu", 100), ("reference", 30)])
def test_random_programs_give_eagers_results(target, programs):
    kernels = []

    @settings(max_examples=programs, suppress_health_check=list(HealthCheck))
    @given(st.integers(0, 1 << 32))
    def run(seed):
        kernels.append(check_random_program(random.Random(seed), target))

    run()
    assert sum(kernels) > programs


def test_a_product_of_sizes_is_first_needed_inside_a_branch():
    x = torch.arange(2 * 33 * 65 * 3).view(2, 33, 65, 3)[..., 0].permute(1, 2, 0)
    check(lambda x, i: x.clone().index_fill(0, i, 2), x, torch.tensor([3, 1, 3]), dynamic=True)


@pytest.mark.parametrize("level", ["avx2", "avx512"])
def test_masked_vectors_read_nothing_past_the_last_element(level, monkeypatch):
    if not native_host().has("avx512vl" if level == "avx512" else level):
        pytest.skip(f"this CPU lacks {level}")
    monkeypatch.setenv("DYNABACKEND_CPU", level)
    a, b = torch.randn(65, 32, 4), guarded_empty((4, 4), (12, 3), torch.float32).fill_(1)
    compiled = check(lambda a, b: (a @ b).cumsum(0), a, b, rtol=1e-4, atol=1e-4)
    assert_same(compiled(a, b), (a @ b).cumsum(0), rtol=1e-4, atol=1e-4)
    wide = guarded_empty((100,), (1,), torch.int64).fill_(1)
    assert_same(check(lambda x: x.clone(), wide)(wide), wide)
