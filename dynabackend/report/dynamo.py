"""Recovers the user's names for functions and inputs from Dynamo's state."""

from __future__ import annotations

import inspect
import re
from typing import Any

import torch
from torch import fx

from dynabackend.options import Options
from dynabackend.report.describing import Origin
from dynabackend.torch_api import core
from dynabackend.torch_api.aot import traced_metadata
from dynabackend.torch_api.dynamo import WRAPPERS_FILE, current_frame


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
        name = _as_written(source, positional)
        names[f"arg{position}_1"] = names[f"primals_{position + 1}"] = name
        if f".{core.PARAMETERS}[" in source or f".{core.BUFFERS}[" in source:
            state.add(name)
    absent = [
        name + core.keystr(path)
        for name, value in arguments.items()
        for path, leaf in core.tree_flatten_with_path(value)[0]
        if leaf is None and not name.startswith("__")
    ]
    return Origin(function, options, absent, names, state)


def name_of(frame: Any) -> str:
    """Return a readable name for the function that one of Dynamo's frames runs."""
    if (called := _wrapped_by(frame)) is not None:
        return getattr(called, "__name__", type(called).__name__)
    # Dynamo makes up a function for what follows each graph break.
    name = re.sub(
        r"torch_dynamo_resume_in_(\S+)_at_(\d+)", r"\1 from line \2", frame.f_code.co_name
    )
    owner = frame.f_locals.get("self")
    return f"{type(owner).__name__}.{name}" if isinstance(owner, torch.nn.Module) else name


def _wrapped_by(frame: Any) -> Any:
    """Return the module or function that a frame of Dynamo's wrapper calls, or else None."""
    return frame.f_locals.get("fn") if frame.f_code.co_filename == WRAPPERS_FILE else None


def _source_text(node: fx.Node) -> str:
    source = getattr(node.meta.get("grapharg"), "source", None)
    name = getattr(source, "name", node.name)
    return name() if callable(name) else name


def _as_written(source: str, positional: list[str]) -> str:
    text = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", source)
    text = re.sub(
        rf"\.(?:{core.SUBMODULES}|{core.PARAMETERS}|{core.BUFFERS})\['([^']*)'\]", r".\1", text
    )
    if positional:
        text = re.sub(r"^fn\.", "self.", re.sub(r"^kwargs\['(\w+)'\]", r"\1", text))
        for position, name in enumerate(positional):
            text = re.sub(rf"^args\[{position}\]", name, text)
    return text


def forward_result_count() -> int | None:
    """Return how many outputs of the current forward graph are results, not saved tensors."""
    metadata = traced_metadata()
    return metadata.num_forward if metadata else None
