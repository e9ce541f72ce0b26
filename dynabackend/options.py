"""The options that users pass through `torch.compile(..., options=...)` or `mode=`."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs", "lite")
# A stored matrix has about this many of its size alive beside it, which share the memory budget.
LIVE_MATRICES = 4
_GPU_TARGET = r"cuda:\d+|hip:gfx\w+"


@dataclass(frozen=True)
class Options:
    strict: bool = False  # raise when our compiler fails, instead of running through ATen
    verify: bool = False  # check each kernel against ATen on every call
    reassociate: bool = False  # allow low-rank algebra, which changes rounding
    freeze: bool = False  # parameters never change: fold and pack them once
    background: bool = False  # a general variant serves new sizes while a better one is built
    target: str | None = None  # generate code for this target whatever the tensors' device
    dry_run: bool = False  # generate kernels but run through ATen: for a GPU that is not here
    mode: str = "default"
    memory_budget: int = 256 << 20  # the bytes that a call may spend to avoid recomputing

    @property
    def autotune(self) -> bool:
        return self.mode.startswith("max-autotune")

    @property
    def changed(self) -> dict[str, Any]:
        """The options that do not have their defaults."""
        return {name: x for name, x in asdict(self).items() if x != getattr(Options, name)}

    @property
    def for_bodies(self) -> Options:
        """A loop's body runs inside a call, so it is not captured or put off by itself."""
        mode = "max-autotune-no-cudagraphs" if self.autotune else "default"
        return replace(self, mode=mode, background=False)


def parse_options(mode: str | None = None, options: Mapping[str, Any] | None = None) -> Options:
    given = dict(options or {})
    if mode is not None:
        given["mode"] = mode
    defaults = {field.name: field.default for field in fields(Options)}
    for name, value in given.items():
        if name not in defaults:
            close = difflib.get_close_matches(str(name), defaults, n=1)
            guess = f" Did you mean {close[0]!r}?" if close else ""
            raise ValueError(
                f"dynabackend has no option {name!r}.{guess} Valid options: {', '.join(defaults)}."
            )
        if isinstance(defaults[name], bool) and value not in (True, False):
            raise TypeError(f"dynabackend option {name!r} must be True or False, not {value!r}.")
    if given.get("mode", "default") not in MODES:
        raise ValueError(
            f"dynabackend has no mode {given['mode']!r}. Valid modes: {', '.join(MODES)}."
        )
    budget = given.get("memory_budget", 0)
    if type(budget) is not int or budget < 0:
        raise ValueError(
            f"dynabackend option 'memory_budget' must be a number of bytes, not {budget!r}."
        )
    target = given.get("target")
    if target not in (None, "cpu", "reference") and not re.fullmatch(_GPU_TARGET, str(target)):
        raise ValueError(
            f"dynabackend has no target {target!r}. Valid targets: 'cpu', 'reference', "
            "'cuda:80', 'cuda:90', 'cuda:100', 'hip:gfx942'."
        )
    return Options(**given)
