"""What tuning has found out, as plain data that is cached and that `explain` shows."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from dynabackend.targets.caching import disk_cache
from dynabackend.torch_api.settings import kernel_settings

DEFAULT, LIBRARY, OWN_KERNEL = "default", "library", "own kernel"


class Rejected(Exception):
    """A candidate may not be used, for the reason that the message gives."""


def reason_of(error: Exception) -> str:
    if isinstance(error, Rejected):
        return str(error)
    return f"it failed with {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


@dataclass
class Trial:
    """The candidates for one region, by their names."""

    region: str
    device: str
    winner: str = DEFAULT
    config: dict[str, str] = field(default_factory=dict)  # how the best kernel left the default
    seconds: dict[str, float] = field(default_factory=dict)
    rejected: dict[str, str] = field(default_factory=dict)  # each with the reason

    @contextmanager
    def trying(self, candidate: str) -> Iterator[None]:
        """Take any error in the block as the reason why a candidate is rejected."""
        try:
            yield
        except Exception as error:
            self.rejected[candidate] = reason_of(error)


class Trials:
    """Holds each trial once: for one device, region and size class, and one `software`."""

    def __init__(self, software: str) -> None:
        self._software = software
        self.held: dict[str, Trial] = {}

    def hold(
        self, region: str, device: torch.device, facts: Any, run: Callable[[Trial], None]
    ) -> Trial:
        """Return the trial that `facts` describe. If there has been none, `run` fills one in."""
        if device.type == "cuda":
            name, versions = torch.cuda.get_device_name(device), torch.backends.cudnn.version()
        else:
            name, versions = f"CPU with {torch.get_num_threads()} threads", None
        key = f"trial {self._software} {name} {versions} {kernel_settings()} {facts}"
        if key not in self.held:
            if (data := disk_cache().get(key)) is None:
                run(trial := Trial(region, name))
                disk_cache().put(key, data := json.dumps(asdict(trial)).encode())
            self.held[key] = Trial(**json.loads(data))
        return self.held[key]
