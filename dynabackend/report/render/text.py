"""Renders a report as text."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from dynabackend.report.findings import (
    ATEN,
    Call,
    DecisionReport,
    Findings,
    GraphBreak,
    GraphReport,
    Kernel,
    Step,
    StoredMatrix,
    grouped,
    kind_of,
)
from dynabackend.report.ranking import Cost, folded, ranked
from dynabackend.tuning.trials import Trial

_MOST_RANKED = 10
_MOST_MATRICES = 4
_MOST_OPS = 4
_WIDTH = 100
_MOST_FORMULA_LINES = 12
_MOST_SOURCE_LINES = 6
_MOST_NAMED_STATE = 6


class Note(NamedTuple):
    """A part of a report that the text and the page both show. Empty rows are left out."""

    title: str
    rows: Mapping[str, str | None]
    lines: Sequence[str] = ()  # they stand between the title and the rows


def format_report(findings: Findings) -> str:
    blocks = [[summary(findings)]]
    costs = folded(findings)
    if len(costs) > 1 or findings.timing:
        blocks.append([time_heading(findings), *_indented(_ranking(findings, costs))])
    matrices = grouped(findings.matrices, lambda matrix: matrix.reason)
    count = min(sum(group[0].is_avoidable for group in matrices) or 1, _MOST_MATRICES)
    blocks += (_block(matrix_note(group)) for group in matrices[:count])
    if rest := sum(map(len, matrices[count:])):
        blocks.append([f"... and {rest} more, in the report's `matrices` and on its page"])
    for number, graph in enumerate(findings.graphs, 1):
        blocks.append(_block(graph_note(number, graph)))
        blocks += (_indented(_step(group)) for group in grouped(graph.steps, kind_of))
        blocks += (_indented([name, *_indented(lines)]) for name, lines in listings(graph).items())
    blocks += (_block(break_note(item)) for item in findings.graph_breaks)
    return "\n\n".join("\n".join(block) for block in blocks)


def time_heading(findings: Findings) -> str:
    timing, total = findings.timing, format_seconds(findings.seconds)
    if timing is None:
        return f"Where the time goes: {total}, as predicted for one run of each graph"
    if timing.calls is None:
        return f"Where the time goes: {total} in compiled steps, as measured over the whole script"
    return f"Where the time goes: {total} a call, as measured over {timing.calls} calls"


def cost_title(cost: Cost, has_module: bool = True) -> str:
    step, count = cost.steps[0], len(cost.steps)
    ops = cost.ops.split(", ")
    ops[_MOST_OPS:] = ["..."] * (len(ops) > _MOST_OPS)
    parts = {
        f"{step.kind} {', '.join(ops)}": True,
        f" -> {cost.shape}": cost.shape,
        f" in {cost.module}": has_module and cost.module,
        " (backward)": cost.graph.role == "backward",
        f", {count} times": count > 1,
    }
    return "".join(part for part, is_shown in parts.items() if is_shown)


def time_rows(findings: Findings, costs: Iterable[Cost]) -> list[tuple[str, str, Cost | str]]:
    """Return the share and the time of each of the slowest steps, and then of what is left."""
    costs = ranked(costs)
    rows: list[tuple[float, Cost | str]] = [(cost.seconds, cost) for cost in costs[:_MOST_RANKED]]
    if rest := costs[_MOST_RANKED:]:
        count = sum(len(cost.steps) for cost in rest)
        rows.append((sum(cost.seconds for cost in rest), counted(count, "other step")))
    if findings.timing and findings.timing.calls:
        parts = "guards, allocation" + ", code at graph breaks" * bool(findings.graph_breaks)
        rows.append((findings.timing.outside_seconds, f"outside the steps: {parts}, Python"))
    total = findings.seconds or 1
    return [(format_share(time / total), format_seconds(time), what) for time, what in rows]


def _ranking(findings: Findings, costs: Iterable[Cost]) -> Iterator[str]:
    for share, time, what in time_rows(findings, costs):
        yield f"{share:>6} {time:>9}  {cost_title(what) if isinstance(what, Cost) else what}"
        if isinstance(what, Cost) and what.line:
            yield _clipped(f"{'':20}{what.line}")


def matrix_note(group: Sequence[StoredMatrix]) -> Note:
    """Describe matrices that are stored for one reason."""
    total = format_bytes(sum(matrix.bytes for matrix in group))
    title = f"matrices: {len(group)}, of {total} together" if group[1:] else f"matrix: {total}"
    counts = Counter((matrix.type, matrix.bytes, matrix.line) for matrix in group)
    origins = [
        f"{f'{n} x ' * (n > 1)}{kind}, {format_bytes(size)}" + f", from {line}" * bool(line)
        for (kind, size, line), n in counts.items()
    ]
    rows = {"because": group[0].reason, "to change": group[0].advice}
    return Note(f"Stored {title}", rows, origins)


def break_note(item: GraphBreak) -> Note:
    names = ", ".join(item.uncompiled)
    rows = {
        "at": str(item.line),
        "runs uncompiled": names and f"{names}; Dynamo looks no further there",
        "to change": item.advice,
        "Dynamo's hint": item.hint,
    }
    return Note(f"Graph break: {item.reason}", rows)


def summary(findings: Findings) -> str:
    counts = {
        "graph": len(findings.graphs),
        "kernel": len(findings.kernels),
        "library call": sum(call.route == ATEN for call in findings.library_calls),
        "fallback": len(findings.fallbacks),
        "graph break": len(findings.graph_breaks),
    }
    return ", ".join(counted(count, noun) for noun, count in counts.items())


def graph_note(number: int, graph: GraphReport) -> Note:
    state = [item for item in graph.inputs if item.is_state]
    is_long = len(state) > _MOST_NAMED_STATE
    inputs = [f"{i.name}: {i.type}" for i in graph.inputs if not (is_long and i.is_state)]
    if is_long:
        kind = "saved tensors" if graph.role == "backward" else "parameters and buffers"
        inputs.append(f"{len(state)} {kind}")
    ours, eager, predicted = graph.bytes_moved, graph.eager_bytes_moved, graph.predicted_seconds
    found = {
        "inputs": ", ".join(inputs),
        "sizes in this call": ", ".join(f"{name} = {n}" for name, n in graph.symbols.items()),
        "None arguments": ", ".join(graph.none_arguments),
        "None in ops": _tally(graph.none_operands),
        "tiled products": _tally(call.op for call in graph.tiled_products),
        "bytes moved": f"{format_bytes(ours)}; eager moves {format_bytes(eager)}" if eager else "",
        "temporaries": format_bytes(graph.temporary_bytes) if graph.seconds else "",
        "predicted time": format_seconds(predicted) if predicted else "",
        "CUDA graph": graph.cuda_graph,
        "compile time": ", ".join(f"{stage} {s:.2f} s" for stage, s in graph.seconds.items()),
    }
    return Note(f"Graph {number}: {graph.function} ({graph.role})", found)


def details(step: Any) -> Mapping[str, str | None]:
    if isinstance(step, Call):
        return {"takes": step.operands, "because": step.reason, "to change": step.advice}
    found = {
        "ops": ", ".join(step.ops),
        "reads": ", ".join(f"{b.name}: {b.type}" for b in step.buffers if not b.reason),
    }
    for stored in grouped((b for b in step.buffers if b.reason), lambda buffer: buffer.reason):
        label = "stores " + ", ".join(buffer.name for buffer in stored)
        found[label] = f"{', '.join(buffer.type for buffer in stored)}, because {stored[0].reason}"
    found["to change"] = "; ".join(dict.fromkeys(b.advice for b in step.buffers if b.advice))
    found["sizes"] = ", ".join(f"{ours} = {theirs}" for ours, theirs in step.sizes.items())
    found["moves"] = format_bytes(step.bytes_moved)
    found["scratch"] = format_bytes(step.scratch_bytes) if step.scratch_bytes else ""
    return found


def lines_of(group: Sequence[Step]) -> list[str]:
    return list(dict.fromkeys(str(line) for step in group for line in step.lines))


def listings(graph: GraphReport) -> dict[str, list[str]]:
    """Return the lines of a graph's distinct decisions and of its trials, if it has any."""
    counts = Counter((each.subject, _verdict(each)) for each in graph.decisions)
    rows = [{subject + f", {n} times" * (n > 1): text} for (subject, text), n in counts.items()]
    found = {"decisions": map(_table, rows), "trials": map(_trial_lines, graph.trials)}
    return {name: lines for name, parts in found.items() if (lines := [*chain(*parts)])}


def _verdict(decision: DecisionReport) -> str:
    others = (
        f"not {choice}, " + (f"as {why}" if isinstance(why, str) else f"at {format_seconds(why)}")
        for choice, why in decision.rejected.items()
    )
    time = f" at {format_seconds(decision.seconds)}" if decision.seconds else ""
    return "; ".join([decision.choice + time, *others])


def _trial_lines(trial: Trial) -> list[str]:
    """Return a trial's winner, and then its candidates from the quickest on."""
    timed = sorted(trial.seconds, key=trial.seconds.__getitem__)
    rows = {name: format_seconds(trial.seconds[name]) for name in timed}
    for name, reason in trial.rejected.items():
        rows[name] = (f"{rows[name]}, but " if name in rows else "") + f"rejected, as {reason}"
    return [*_table({trial.region: f"{trial.winner} wins"}), *_indented(_table(rows))]


def format_seconds(seconds: float) -> str:
    value = float(f"{seconds:.3g}")  # so that 999.9 us becomes 1 ms
    unit, scale = ("s", 1) if value >= 1 else ("ms", 1e3) if value >= 1e-3 else ("us", 1e6)
    return f"{value * scale:.3g} {unit}"


def format_share(share: float) -> str:
    return f"{share:.1%}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_bytes(count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >> shift:
            return f"{count / (1 << shift):.1f} {unit}"
    return f"{count} B"


def _block(note: Note) -> list[str]:
    lines = map(_clipped, _shortened(note.lines, _MOST_SOURCE_LINES))
    return [note.title, *_indented([*lines, *_table(note.rows)])]


def _step(group: Sequence[Any]) -> list[str]:
    step, repeats = group[0], f", {len(group)} times" if len(group) > 1 else ""
    body = _shortened(lines_of(group), _MOST_SOURCE_LINES)
    if isinstance(step, Kernel):
        body += [f"| {line}" for line in _shortened(step.formula.splitlines(), _MOST_FORMULA_LINES)]
    title = f"{step.kind} {step.name if isinstance(step, Kernel) else step.op}{repeats}"
    return [title, *_indented([*body, *_table(details(step))])]


def _clipped(line: str) -> str:
    return line if len(line) <= _WIDTH else line[: _WIDTH - 3] + "..."


def _shortened(lines: Sequence[str], limit: int) -> list[str]:
    if len(lines) <= limit + 1:
        return [*lines]
    return [*lines[: limit // 2], f"... {len(lines) - limit} more lines", *lines[-(limit // 2) :]]


def _tally(items: Iterable[str]) -> str:
    return ", ".join(item if n == 1 else f"{item} {n} times" for item, n in Counter(items).items())


def _table(rows: Mapping[str, str | None]) -> list[str]:
    wrapper = textwrap.TextWrapper(_WIDTH - 4, subsequent_indent="    ", break_on_hyphens=False)
    return [x for label, text in rows.items() if text for x in wrapper.wrap(f"{label}: {text}")]


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]
