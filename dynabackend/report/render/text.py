"""Renders a report as text."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence

from dynabackend.report.findings import (
    ATEN,
    DecisionReport,
    Fallback,
    Findings,
    GraphBreak,
    GraphReport,
    Kernel,
    Step,
    StoredMatrix,
    grouped,
)
from dynabackend.report.ranking import Cost, folded, ranked
from dynabackend.tuning.trials import Trial

MOST_RANKED = 10
_MOST_MATRICES = 4
_MOST_OPS = 4
_WIDTH = 100
_MOST_FORMULA_LINES = 12
_MOST_SOURCE_LINES = 6
_MOST_NAMED_STATE = 6


def format_report(findings: Findings) -> str:
    blocks = [[summary(findings)]]
    costs = ranked(folded(findings))
    if len(costs) > 1 or findings.timing:
        blocks.append([time_heading(findings), *_indented(_ranking(findings, costs))])
    matrices = matrix_groups(findings.matrices)
    count = min(sum(group[0].is_avoidable for group in matrices) or 1, _MOST_MATRICES)
    blocks += map(_matrix_lines, matrices[:count])
    if rest := sum(map(len, matrices[count:])):
        blocks.append([f"... and {rest} more, in the report's `matrices` and on its page"])
    for number, graph in enumerate(findings.graphs, 1):
        blocks.append([heading(number, graph), *_indented(_table(facts(graph)))])
        blocks += [_indented(_step(group)) for group in grouped(graph.steps)]
        if graph.decisions:
            blocks.append(_indented(["decisions", *_indented(decision_lines(graph.decisions))]))
        if graph.trials:
            blocks.append(_indented(["trials", *_indented(trial_lines(graph.trials))]))
    for item in findings.graph_breaks:
        blocks.append([break_title(item), *_indented(_table(break_details(item)))])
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
    kind = {Kernel: "kernel", Fallback: "fallback"}.get(type(step), "library call")
    ops = cost.ops.split(", ")
    ops[_MOST_OPS:] = ["..."] * (len(ops) > _MOST_OPS)
    parts = {
        f"{kind} {', '.join(ops)}": True,
        f" -> {cost.shape}": cost.shape,
        f" in {cost.module}": has_module and cost.module,
        " (backward)": cost.graph.role == "backward",
        f", {count} times": count > 1,
    }
    return "".join(part for part, is_shown in parts.items() if is_shown)


def remainders(findings: Findings, rest: Sequence[Cost]) -> dict[str, float]:
    """Return the seconds that a ranking leaves over, when it stops short of the steps `rest`."""
    found = {}
    if rest:
        count = sum(len(cost.steps) for cost in rest)
        found[counted(count, "other step")] = sum(cost.seconds for cost in rest)
    if findings.timing and findings.timing.calls:
        parts = "guards, allocation" + ", code at graph breaks" * bool(findings.graph_breaks)
        found[f"outside the steps: {parts}, Python"] = findings.timing.outside_seconds
    return found


def _ranking(findings: Findings, costs: Sequence[Cost]) -> list[str]:
    def row(seconds: float, what: str) -> str:
        share = format_share(seconds / (findings.seconds or 1))
        return f"{share:>6} {format_seconds(seconds):>9}  {what}"

    lines = []
    for cost in costs[:MOST_RANKED]:
        lines.append(row(cost.seconds, cost_title(cost)))
        lines += [_clipped(f"{'':20}{cost.line}")] if cost.line else []
    others = remainders(findings, costs[MOST_RANKED:])
    return lines + [row(seconds, what) for what, seconds in others.items()]


def matrix_groups(matrices: Iterable[StoredMatrix]) -> list[list[StoredMatrix]]:
    """Group the matrices that are stored for one reason."""
    groups: dict[str, list[StoredMatrix]] = {}
    for matrix in matrices:
        groups.setdefault(matrix.reason, []).append(matrix)
    return list(groups.values())


def matrix_title(group: Sequence[StoredMatrix]) -> str:
    total = format_bytes(sum(matrix.bytes for matrix in group))
    if len(group) == 1:
        return f"Stored matrix: {total}"
    return f"Stored matrices: {len(group)}, of {total} together"


def matrix_origins(group: Sequence[StoredMatrix]) -> list[str]:
    counts = Counter((matrix.type, matrix.bytes, matrix.line) for matrix in group)
    return [
        f"{f'{n} x ' * (n > 1)}{kind}, {format_bytes(size)}" + f", from {line}" * bool(line)
        for (kind, size, line), n in counts.items()
    ]


def matrix_details(group: Sequence[StoredMatrix]) -> dict[str, str]:
    return {"because": group[0].reason, "to change": group[0].advice}


def _matrix_lines(group: Sequence[StoredMatrix]) -> list[str]:
    origins = map(_clipped, _shortened(matrix_origins(group), _MOST_SOURCE_LINES))
    return [matrix_title(group), *_indented([*origins, *_table(matrix_details(group))])]


def summary(findings: Findings) -> str:
    graphs, breaks = findings.graphs, findings.graph_breaks
    counts = {
        "graph": len(graphs),
        "kernel": sum(len(graph.kernels) for graph in graphs),
        "library call": sum(c.route == ATEN for graph in graphs for c in graph.library_calls),
        "fallback": sum(len(graph.fallbacks) for graph in graphs),
        "graph break": len(breaks),
    }
    return ", ".join(counted(count, noun) for noun, count in counts.items())


def heading(number: int, graph: GraphReport) -> str:
    return f"Graph {number}: {graph.function} ({graph.role})"


def facts(graph: GraphReport) -> dict[str, str]:
    state = [item for item in graph.inputs if item.is_state]
    is_long = len(state) > _MOST_NAMED_STATE
    inputs = [f"{i.name}: {i.type}" for i in graph.inputs if not (is_long and i.is_state)]
    if is_long:
        kind = "saved tensors" if graph.role == "backward" else "parameters and buffers"
        inputs.append(f"{len(state)} {kind}")
    ours, eager = graph.bytes_moved, graph.eager_bytes_moved
    found = {
        "inputs": ", ".join(inputs),
        "sizes in this call": ", ".join(f"{name} = {n}" for name, n in graph.symbols.items()),
        "None arguments": ", ".join(graph.none_arguments),
        "None in ops": _tally(graph.none_operands),
        "tiled products": _tally(call.op for call in graph.library_calls if call.route != ATEN),
        "bytes moved": f"{format_bytes(ours)}; eager moves {format_bytes(eager)}" if eager else "",
        "temporaries": format_bytes(graph.temporary_bytes) if graph.seconds else "",
        "predicted time": format_seconds(graph.predicted_seconds)
        if graph.predicted_seconds
        else "",
        "CUDA graph": graph.cuda_graph,
        "compile time": ", ".join(f"{stage} {s:.2f} s" for stage, s in graph.seconds.items()),
    }
    return {label: text for label, text in found.items() if text}


def title(group: Sequence[Step]) -> str:
    step = group[0]
    repeats = f", {len(group)} times" if len(group) > 1 else ""
    if isinstance(step, Kernel):
        return f"kernel {step.name}{repeats}"
    return f"{'fallback' if isinstance(step, Fallback) else 'library call'} {step.op}{repeats}"


def details(step: Step) -> dict[str, str]:
    if not isinstance(step, Kernel):
        found = {"takes": step.operands}
        if isinstance(step, Fallback):
            found |= {"because": step.reason, "to change": step.advice}
        return {label: text for label, text in found.items() if text}
    found = {
        "ops": ", ".join(step.ops),
        "reads": ", ".join(f"{b.name}: {b.type}" for b in step.buffers if not b.reason),
    }
    for reason in dict.fromkeys(buffer.reason for buffer in step.buffers if buffer.reason):
        stored = [buffer for buffer in step.buffers if buffer.reason == reason]
        label = "stores " + ", ".join(buffer.name for buffer in stored)
        found[label] = f"{', '.join(buffer.type for buffer in stored)}, because {reason}"
    found["to change"] = "; ".join(dict.fromkeys(b.advice for b in step.buffers if b.advice))
    found["sizes"] = ", ".join(f"{ours} = {theirs}" for ours, theirs in step.sizes.items())
    found["moves"] = format_bytes(step.bytes_moved)
    found["scratch"] = format_bytes(step.scratch_bytes) if step.scratch_bytes else ""
    return {label: text for label, text in found.items() if text}


def lines_of(group: Sequence[Step]) -> list[str]:
    return list(dict.fromkeys(str(line) for step in group for line in step.lines))


def decision_lines(decisions: Iterable[DecisionReport]) -> list[str]:
    """Return a few lines for each distinct decision."""

    def described(decision: DecisionReport) -> tuple[str, str]:
        others = (
            f"not {choice}, "
            + (f"as {why}" if isinstance(why, str) else f"at {format_seconds(why)}")
            for choice, why in decision.rejected.items()
        )
        taken = decision.choice + (
            f" at {format_seconds(decision.seconds)}" * bool(decision.seconds)
        )
        return decision.subject, "; ".join([taken, *others])

    counts = Counter(map(described, decisions)).items()
    return [
        line
        for (subject, text), n in counts
        for line in _table({subject + f", {n} times" * (n > 1): text})
    ]


def trial_lines(trials: Iterable[Trial]) -> list[str]:
    """Return each trial's winner, and then its candidates from the quickest on."""
    lines = []
    for trial in trials:
        timed = sorted(trial.seconds, key=trial.seconds.__getitem__)
        rows = {name: format_seconds(trial.seconds[name]) for name in timed}
        for name, reason in trial.rejected.items():
            rows[name] = f"{rows[name]}, but " if name in rows else ""
            rows[name] += f"rejected, as {reason}"
        lines += [*_table({trial.region: f"{trial.winner} wins"}), *_indented(_table(rows))]
    return lines


def format_seconds(seconds: float | None) -> str:
    value = float(f"{seconds or 0:.3g}")  # so that 999.9 us becomes 1 ms
    unit, scale = ("s", 1) if value >= 1 else ("ms", 1e3) if value >= 1e-3 else ("us", 1e6)
    return f"{value * scale:.3g} {unit}"


def format_share(share: float) -> str:
    return f"{share:.1%}"


def break_title(item: GraphBreak) -> str:
    return f"Graph break: {item.reason}"


def break_details(item: GraphBreak) -> dict[str, str]:
    found = {"at": str(item.line)}
    if item.uncompiled:
        found["runs uncompiled"] = f"{', '.join(item.uncompiled)}; Dynamo looks no further there"
    found["to change"] = item.advice
    return found | ({"Dynamo's hint": item.hint} if item.hint else {})


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_bytes(count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >> shift:
            return f"{count / (1 << shift):.1f} {unit}"
    return f"{count} B"


def _step(group: Sequence[Step]) -> list[str]:
    step = group[0]
    body = _shortened(lines_of(group), _MOST_SOURCE_LINES)
    if isinstance(step, Kernel):
        body += [f"| {line}" for line in _shortened(step.formula.splitlines(), _MOST_FORMULA_LINES)]
    return [title(group), *_indented([*body, *_table(details(step))])]


def _clipped(line: str) -> str:
    return line if len(line) <= _WIDTH else line[: _WIDTH - 3] + "..."


def _shortened(lines: list[str], limit: int) -> list[str]:
    if len(lines) <= limit + 1:
        return lines
    return [*lines[: limit // 2], f"... {len(lines) - limit} more lines", *lines[-(limit // 2) :]]


def _tally(items: Iterable[str]) -> str:
    return ", ".join(item if n == 1 else f"{item} {n} times" for item, n in Counter(items).items())


def _table(rows: dict[str, str]) -> list[str]:
    return [
        line
        for label, text in rows.items()
        for line in textwrap.wrap(
            f"{label}: {text}", _WIDTH - 4, subsequent_indent="    ", break_on_hyphens=False
        )
    ]


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]
