"""A pytest plugin that has every test built on `tests.support` generate Triton, not LLVM.

TRITON_INTERPRET=1 python -m pytest -p tests.gpu.retarget tests/ops
"""

import pytest


@pytest.fixture(autouse=True)
def triton_target(monkeypatch, request):
    from tests import support

    if request.node.get_closest_marker("cpu_only"):
        pytest.skip("it is about the CPU target")

    def backend(module, examples, *, options, cpu_backend=support.backend, **others):
        return cpu_backend(module, examples, options={"target": "cuda:90", **options}, **others)

    monkeypatch.setattr(support, "backend", backend)
