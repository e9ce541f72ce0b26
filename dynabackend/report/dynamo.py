"""What reports need from Dynamo's internals: names, graph breaks, and a state of their own."""

from __future__ import annotations

import inspect
import re
import types
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch._dynamo import convert_frame, eval_frame, external_utils, pgo
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import counters, graph_break_reasons
from torch.utils._pytree import keystr, tree_flatten_with_path

from dynabackend.graph.source_lines import SourceLine, users_line
from dynabackend.options import Options
from dynabackend.report.describing import Origin
from dynabackend.report.findings import GraphBreak

_NO_LIMIT = 1 << 30
_GENERAL_ADVICE = "move that line out of the compiled function, or write it with tensor ops"


def origin_of(module: fx.GraphModule, options: Options) -> Origin:
    """Of the graph that Dynamo is handing to its backend now."""
    frame = InstructionTranslator.current_tx()
    function, arguments = frame.f_code.co_name, dict(frame.f_locals)
    positional: list[str] = []
    if frame.f_code.co_filename == external_utils.__file__ and "fn" in arguments:
        # Dynamo enters torch's own modules and functions through a wrapper.
        called = arguments["fn"]
        function = getattr(called, "__name__", type(called).__name__)
        try:
            signature = inspect.signature(getattr(called, "forward", called))
            bound = signature.bind(*arguments["args"], **arguments["kwargs"])
        except (TypeError, ValueError):  # a built-in without a signature
            pass
        else:
            bound.apply_defaults()
            arguments, positional = bound.arguments, list(bound.arguments)
    elif isinstance(arguments.get("self"), torch.nn.Module):
        function = f"{type(arguments['self']).__name__}.{function}"

    names, state = {}, set()
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        source = _source_text(node)
        name = _as_written(source, positional)
        names[f"arg{position}_1"] = names[f"primals_{position + 1}"] = name
        if "._parameters[" in source or "._buffers[" in source:
            state.add(name)
    absent = [
        name + keystr(path)
        for name, value in arguments.items()
        for path, leaf in tree_flatten_with_path(value)[0]
        if leaf is None and not name.startswith("__")
    ]
    function = re.sub(r"torch_dynamo_resume_in_(\w+)_at_(\d+)", r"\1 from line \2", function)
    return Origin(function, options, absent, names, state)


def _source_text(node: fx.Node) -> str:
    source = getattr(node.meta.get("grapharg"), "source", None)
    name = getattr(source, "name", node.name)
    return name() if callable(name) else name


def _as_written(source: str, positional: list[str]) -> str:
    text = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", source)
    text = re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", text)
    if positional:
        text = re.sub(r"^fn\.", "self.", re.sub(r"^kwargs\['(\w+)'\]", r"\1", text))
        for position, name in enumerate(positional):
            text = re.sub(rf"^args\[{position}\]", name, text)
    return text


def forward_result_count() -> int | None:
    """How many outputs of the forward graph now being compiled are not saved for backward."""
    metadata = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    return metadata and metadata.num_forward


@contextmanager
def collecting_breaks(breaks: list[GraphBreak]) -> Iterator[None]:
    known, counted = len(graph_break_reasons), counters["unimplemented"].copy()
    try:
        yield
    finally:
        # A break that Dynamo cannot resume from leaves no record but this count.
        unplaced = {_title(text): text for text in counters["unimplemented"] - counted}
        found = []
        for item in graph_break_reasons[known:]:
            stack = (SourceLine(f.filename, f.lineno or 0, f.line or "") for f in item.user_stack)
            found.append((unplaced.get(_title(item.reason), item.reason), users_line(stack)))
        placed = {_title(message) for message, _ in found}
        found += [(message, None) for title, message in unplaced.items() if title not in placed]
        for message, line in dict.fromkeys(found):
            hint = re.search(r"Hint: (.+)", message)
            breaks.append(GraphBreak(_title(message), hint[1] if hint else _GENERAL_ADVICE, line))


def _title(message: str) -> str:
    is_branch = message.startswith("generic_jump")
    return "Data-dependent branching" if is_branch else message.strip().partition("\n")[0]


def compile_apart(function: Any, **settings: Any) -> Any:
    """`torch.compile`, with cache entries that count against no other call's recompile limit."""
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        settings = {"isolate_recompiles": True, **settings}
    while isinstance(function, eval_frame.OptimizedModule):
        function = function._orig_mod
    return torch.compile(function, **settings)


@contextmanager
def leaving_no_trace(backend: Any) -> Iterator[None]:
    """Dynamo compiles as if for the first time, and afterwards forgets what `backend` compiled."""
    sizes_seen, pgo._CODE_STATE = pgo._CODE_STATE, defaultdict(pgo.CodeState)
    compile_counts = convert_frame.FRAME_COMPILE_COUNTER.copy()
    try:
        with torch._dynamo.config.patch(
            recompile_limit=_NO_LIMIT, accumulated_recompile_limit=_NO_LIMIT
        ):
            yield
    finally:
        pgo._CODE_STATE = sizes_seen
        for frame, count in compile_counts.items():
            convert_frame.FRAME_COMPILE_COUNTER[frame] = count
        for reference in list(convert_frame.input_codes.seen):
            code = reference()
            if code and _is_compiled_only_by(backend, code):
                eval_frame.reset_code(code)


def _is_compiled_only_by(backend: Any, code: types.CodeType) -> bool:
    entries = eval_frame._debug_get_cache_entry_list(code)
    owners = [getattr(getattr(entry, "backend", None), "compiler_fn", None) for entry in entries]
    return bool(owners) and all(owner is backend for owner in owners)
