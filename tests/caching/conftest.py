"""Counts the compiler's work, across what stands for restarts of the process."""

from dataclasses import dataclass, field

import pytest
import torch

from dynabackend.backend import backend
from dynabackend.caching import programs
from dynabackend.pipeline import Pipeline


@dataclass
class Work:
    traces: int = 0
    builds: int = 0
    loaded: list = field(default_factory=list)

    def restart(self):
        torch._dynamo.reset()
        self.traces, self.builds, self.loaded = 0, 0, []

    def compile(self, fn, dynamic=False, **options):
        self.restart()
        options = {"strict": True, **options}
        return torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=True, options=options)

    @property
    def only_loaded(self):
        """Whether kernels came from storage, and nothing was traced or planned."""
        has_kernels = any("run_batch" in program.text for program in self.loaded)
        return has_kernels and not (self.traces or self.builds)


@pytest.fixture
def work(monkeypatch):
    done = Work()

    def counted(name, counter):
        def count(*args, real=getattr(Pipeline, name)):  # noqa: B008
            setattr(done, counter, getattr(done, counter) + 1)
            return real(*args)

        monkeypatch.setattr(Pipeline, name, count)

    def unpickled(*args, real=programs.unpickled):
        done.loaded.append(real(*args))
        return done.loaded[-1]

    counted("trace", "traces")
    counted("build", "builds")
    monkeypatch.setattr(programs, "unpickled", unpickled)
    return done


@pytest.fixture
def empty_caches(monkeypatch, tmp_path_factory):
    """Gives a function that moves to a machine with empty caches, and returns our folder there."""

    def move():
        for name in ("TORCHINDUCTOR_CACHE_DIR", "DYNABACKEND_CACHE_DIR"):
            monkeypatch.setenv(name, str(folder := tmp_path_factory.mktemp("cache")))
        return folder

    return move
