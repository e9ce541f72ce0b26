"""Recovers the user's names for functions and inputs from Dynamo's state."""

from __future__ import annotations

import inspect
import re
import traceback
from collections.abc import Iterable
from types import CodeType
from typing import Any

import torch
from torch import fx

from dynabackend.graph.source_lines import SourceLine, users_line
from dynabackend.options import Options
from dynabackend.report.advice import Advice
from dynabackend.report.describing import Origin
from dynabackend.report.findings import Cause, place_of
from dynabackend.report.labels import as_written
from dynabackend.torch_api import core
from dynabackend.torch_api.dynamo import WRAPPERS_FILE, convert_frame, current_frame, eval_frame

# Dynamo makes up a function for what follows each graph break.
_RESUMED = r"torch_dynamo_resume_in_(\S+)_at_(\d+)"


def origin_of(module: fx.GraphModule, options: Options) -> Origin:
    """Return the function and input names of the graph that Dynamo is handing to its backend."""
    frame = current_frame()
    function, arguments = name_of(frame), dict(frame.f_locals)
    positional: list[str] = []
    if (called := _wrapped_by(frame)) is not None:
        try:
            signature = inspect.signature(getattr(called, "forward", called))
            bound = signature.bind(*arguments["args"], **arguments["kwargs"])
        except (TypeError, ValueError):  # a built-in without a signature
            pass
        else:
            bound.apply_defaults()
            arguments, positional = bound.arguments, list(bound.arguments)

    names, state = {}, set()
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        source = _source_text(node)
        name = _argument_name(source, positional)
        names[f"arg{position}_1"] = names[f"primals_{position + 1}"] = name
        if f".{core.PARAMETERS}[" in source or f".{core.BUFFERS}[" in source:
            state.add(name)
    absent = [
        name + core.keystr(path)
        for name, value in arguments.items()
        for path, leaf in core.tree_flatten_with_path(value)[0]
        if leaf is None and not name.startswith("__")
    ]
    return Origin(function, options, absent, names, state, _crossing(module, frame))


def _crossing(module: fx.GraphModule, frame: Any) -> Cause | None:
    """Return why a graph's results must be in memory, unless it is the end of the program."""
    end = getattr(module, "compile_subgraph_reason", None)
    if end and end.graph_break and (line := last_line(end.user_stack)):
        return Cause(
            f"it is still needed after the graph break at {place_of(line)}", Advice.ONE_SIDE
        )
    # Dynamo would have traced this function as part of its caller, but for a break.
    stack = [*traceback.walk_stack(inspect.currentframe())]
    files = [caller.f_code.co_filename for caller, _ in stack]
    if convert_frame.__file__ not in files:
        return None
    for caller, number in stack[len(files) - files[::-1].index(convert_frame.__file__) :]:
        code = caller.f_code
        if code.co_filename == eval_frame.__file__:
            break
        is_torchs = caller.f_globals.get("__name__", "").startswith("torch.")
        if not is_torchs and _identity(code) != _identity(frame.f_code):
            function = name_of(frame).partition(" ")[0]
            place = place_of(SourceLine(code.co_filename, number, ""))
            reason = (
                f"{function} returns it to {place}, which a graph break keeps out of this graph"
            )
            return Cause(reason, Advice.REDUCE_IN_CALLEE)
    return None


def last_line(frames: Iterable[traceback.FrameSummary]) -> SourceLine | None:
    return users_line(SourceLine(f.filename, f.lineno or 0, f.line or "") for f in frames)


def _identity(code: CodeType) -> tuple[str, str]:
    """Return a value that a function shares with those that resume it after graph breaks."""
    return code.co_filename, re.sub(_RESUMED, r"\1", code.co_qualname)


def name_of(frame: Any) -> str:
    """Return a readable name for the function that one of Dynamo's frames runs."""
    if (called := _wrapped_by(frame)) is not None:
        return getattr(called, "__name__", type(called).__name__)
    name = re.sub(_RESUMED, r"\1 from line \2", frame.f_code.co_name)
    given = frame.f_locals.get("args")  # a decorator's wrapper has no `self`
    owner = frame.f_locals.get("self", given[0] if type(given) is tuple and given else None)
    return f"{type(owner).__name__}.{name}" if isinstance(owner, torch.nn.Module) else name


def _wrapped_by(frame: Any) -> Any:
    """Return the module or function that a frame of Dynamo's wrapper calls, or else None."""
    return frame.f_locals.get("fn") if frame.f_code.co_filename == WRAPPERS_FILE else None


def _source_text(node: fx.Node) -> str:
    source = getattr(node.meta.get("grapharg"), "source", None)
    name = getattr(source, "name", node.name)
    return name() if callable(name) else name


def _argument_name(source: str, positional: list[str]) -> str:
    text = as_written(source)
    if positional:
        text = re.sub(r"^fn\.", "self.", re.sub(r"^kwargs\['(\w+)'\]", r"\1", text))
        for position, name in enumerate(positional):
            text = re.sub(rf"^args\[{position}\]", name, text)
    return text
