import gc
import os
import tempfile
from contextlib import suppress

import pytest

# Tests neither read nor fill the user's cache.
_cache = tempfile.TemporaryDirectory(prefix="dynabackend-tests-")
os.environ["DYNABACKEND_CACHE_DIR"] = _cache.name
# Parallel test processes would otherwise spin on each other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# A full collection visits all that the tests have imported, and takes as long as a test does.
gc.set_threshold(10_000)

with suppress(ModuleNotFoundError):  # the GPU tests need only pytest itself
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_addoption(parser, pluginmanager):
    if not pluginmanager.has_plugin("xdist"):
        parser.addoption("--dist", help="ignored without pytest-xdist")


@pytest.fixture(autouse=True)
def seed():
    import torch  # only after the variables above are set

    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def own_graph_cache(request):
    """A test that patches the compiler must not be served another test's programs."""
    import torch

    with torch.compiler.config.patch(cache_key_tag=request.node.nodeid):
        yield


@pytest.fixture
def fixed_machine(monkeypatch):
    """Plans with the costs of a processor with AVX2, whichever one runs the kernels."""
    from dynabackend.targets import cpu
    from dynabackend_codegen.cost.machine import Survey
    from dynabackend_codegen.cpu.host import named_host

    machine = cpu.machine_of(named_host("avx2"), Survey(is_tuned=False))
    monkeypatch.setattr(cpu, "machine_of", lambda *_: machine)
