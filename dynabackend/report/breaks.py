"""Collects graph breaks as Dynamo meets them, since its own records omit many and lack lines."""

from __future__ import annotations

import linecache
import re
import types
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

from dynabackend.graph.source_lines import SourceLine
from dynabackend.report.advice import FOR_BREAKS, look_up
from dynabackend.report.dynamo import last_line, name_of
from dynabackend.report.findings import GraphBreak
from dynabackend.torch_api.dynamo import InstructionTranslatorBase, convert_frame


@contextmanager
def collecting_breaks(breaks: list[GraphBreak]) -> Iterator[None]:
    # Dynamo meets a break in a nested call once for each caller.
    found: dict[tuple[str, SourceLine], GraphBreak] = {}
    log_break, describe = InstructionTranslatorBase.log_graph_break, convert_frame.format_error_msg

    def add(error: Exception, code: types.CodeType, skipped: str | None) -> None:
        message = str(getattr(error, "msg", error)).strip() or type(error).__name__
        title, line = message.partition("\n")[0], _line_of(error, code)
        hint = re.search(r"Hint: (.+)", message)
        new = GraphBreak(title, look_up(FOR_BREAKS, title), line, hint=hint[1] if hint else "")
        item = found.setdefault((title, line), new)
        if skipped and skipped not in item.uncompiled:
            found[title, line] = replace(item, uncompiled=(*item.uncompiled, skipped))

    def on_break(translator: Any, code_options: Any, reason: str, exc: Any) -> None:
        add(exc, translator.f_code, None)
        log_break(translator, code_options, reason, exc)

    def on_skipped_frame(error: Exception, code: types.CodeType, record: Any, frame: Any) -> str:
        add(error, code, name_of(frame))
        return describe(error, code, record, frame)

    try:
        with (
            mock.patch.object(InstructionTranslatorBase, "log_graph_break", on_break),
            mock.patch.object(convert_frame, "format_error_msg", on_skipped_frame),
        ):
            yield
    finally:
        breaks += found.values()


def _line_of(error: Exception, code: types.CodeType) -> SourceLine:
    """Return the line at which tracing stopped, or the function's first if it never started."""
    file, first = code.co_filename, code.co_firstlineno
    line = last_line(getattr(error, "real_stack", None) or ())
    return line or SourceLine(file, first, linecache.getline(file, first).strip())
