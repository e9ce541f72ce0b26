"""What every step of scheduling is given."""

from __future__ import annotations

from dataclasses import dataclass, replace

from dynabackend_codegen.choices import Choices
from dynabackend_codegen.cost.machine import Machine
from dynabackend_codegen.cost.work import Estimator
from dynabackend_codegen.cpu.host import Host


@dataclass(frozen=True)
class Setting:
    sizes: Estimator
    host: Host
    machine: Machine
    choices: Choices

    def within(self, scope: str) -> Setting:
        """Return the setting in which the names of choices start with `scope`."""
        return replace(self, choices=self.choices.within(scope))
