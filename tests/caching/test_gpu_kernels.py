"""GPU kernels come back from a cache with their code, and can still serve other sizes."""

import pytest
import torch
from torch import randn

from dynabackend.caching.pickling import pickled, unpickled
from dynabackend_codegen.gpu import target
from tests.support import compile_strict

pytest.importorskip("triton")


def test_a_kernel_keeps_its_code_and_writes_the_same_for_other_sizes(monkeypatch):
    def fn(x, y, rows):
        scores = (x[rows][:, None] - y).square().sum(-1)
        return scores.softmax(-1) @ y, x.t().flatten().cumsum(0).max(), x.var(), y.sort(0)

    compiled = compile_strict(fn, dynamic=True, target="cuda:90", dry_run=True)
    compiled(randn(300, 3), randn(500, 3), torch.arange(90))
    (compilation,) = compiled.compilations
    assert all(each.identity for each in compilation.targets.values())
    for launch, kernel in compilation.kernels.items():
        with monkeypatch.context() as patch:
            patch.setattr(target, "choose", None)
            patch.setattr(target, "write_module", None)
            loaded = unpickled(pickled(kernel, {}), {})
            assert loaded.source == kernel.source
        larger = [70_000] * len(launch.sizes)
        assert loaded.kernel.code_for(larger) == kernel.kernel.code_for(larger)
