import os
import tempfile

import pytest
from hypothesis import settings

# Tests neither read nor fill the user's cache.
_cache = tempfile.TemporaryDirectory(prefix="dynabackend-tests-")
os.environ["DYNABACKEND_CACHE_DIR"] = _cache.name
# Parallel test processes would otherwise spin on each other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seed():
    import torch  # only after the variables above are set

    torch.manual_seed(0)
