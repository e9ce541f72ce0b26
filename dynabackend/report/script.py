"""Explains an unmodified script: whatever it hands to `torch.compile` comes to us."""

from __future__ import annotations

import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from dynabackend.report.breaks import collecting_breaks
from dynabackend.report.explain import Recorder, Report, options_for
from dynabackend.report.findings import Timing
from dynabackend.torch_api.dynamo import INTERNAL_CALLERS


def explain_script(
    path: Path, arguments: Sequence[str], target: str | None, timed: bool
) -> tuple[Report, int]:
    """Run a script, and return its report and the status with which it would have exited."""
    report = Report()
    recorder, original = Recorder(report, timed), torch.compile

    def redirected(model: Callable[..., Any] | None = None, **settings: Any) -> Any:
        if model is None:
            return lambda function: redirected(function, **settings)
        # torch's own code compiles too, to trace higher-order ops.
        if sys._getframe(1).f_globals.get("__name__", "").startswith(INTERNAL_CALLERS):
            return original(model, **settings)
        is_ours = settings.pop("backend", None) == "dynabackend"
        mode, options = settings.pop("mode", None), settings.pop("options", None)
        options = options_for(target, mode, options if is_ours else None, timed)
        return original(model, backend=recorder, options=options, **settings)

    with (
        mock.patch.object(torch, "compile", redirected),
        mock.patch.object(sys, "argv", [str(path), *arguments]),
        mock.patch.object(sys, "path", [str(path.resolve().parent), *sys.path]),
        collecting_breaks(report.graph_breaks),
    ):
        status = _run(path)
    if recorder.stopwatch:
        recorder.stopwatch.finish(Timing(calls=None))
    return report, status


def _run(path: Path) -> int:
    try:
        runpy.run_path(str(path), run_name="__main__")
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except Exception:
        traceback.print_exc()
        return 1
    return 0
