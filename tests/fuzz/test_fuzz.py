import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.fuzz.harness import check_random_program


@pytest.mark.parametrize(("target", "programs"), [("cpu", 100), ("reference", 30)])
def test_random_programs_give_eagers_results(target, programs):
    kernels = []

    @settings(max_examples=programs, suppress_health_check=list(HealthCheck))
    @given(st.integers(0, 1 << 32))
    def run(seed):
        kernels.append(check_random_program(random.Random(seed), target))

    run()
    assert sum(kernels) > programs
