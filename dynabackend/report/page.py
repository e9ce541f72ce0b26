"""Renders a report as one HTML page. It is built as a tree, so that all text is escaped."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from dynabackend.report import text
from dynabackend.report.findings import (
    Fallback,
    GraphBreak,
    GraphReport,
    Input,
    Kernel,
    Step,
    grouped,
)

_ROW, _BOX_HEIGHT, _BOX_WIDTH, _MARGIN = 34, 26, 330, 110
_LONGEST_LABEL = 44
_GOLDEN_ANGLE = 137.5  # hues this far apart stay distinct however many there are
_LANGUAGES = {"triton": "Triton", "llvm": "LLVM IR"}

_STYLE = """
body { margin: 0; font: 14px/1.45 system-ui, sans-serif; color: #1c2330; background: #fff;
  display: grid; grid-template: auto minmax(0, 1fr) / 480px minmax(0, 1fr); height: 100vh }
header { grid-column: 1 / -1; padding: 10px 16px; border-bottom: 1px solid #d5d9e0 }
nav, main { overflow: auto; padding: 0 16px 16px }
nav { border-right: 1px solid #d5d9e0; background: #fafbfc }
h1 { font-size: 17px; display: inline; margin-right: 16px }
h2 { font-size: 15px; margin: 16px 0 8px; overflow-wrap: anywhere }
h3, summary { font-size: 13px; font-weight: 600; margin: 14px 0 4px }
pre { font: 12px/1.45 ui-monospace, monospace; background: #f3f5f8; padding: 10px; margin: 0;
  overflow: auto; border-radius: 4px }
dl { display: grid; grid-template-columns: fit-content(30%) minmax(0, 1fr); gap: 4px 14px }
dt { color: #5a6475 }
dd { margin: 0; overflow-wrap: anywhere }
button { font: inherit; color: #1a56c4; background: none; border: 0; padding: 0; text-align: left }
summary, [data-panel] { cursor: pointer }
svg text { font: 12px ui-monospace, monospace; dominant-baseline: central; fill: #1c2330 }
rect { stroke: #7d8796 }
.input rect { fill: #fff; stroke: #c3c9d3 }
.library rect { fill: #e3e6eb }
.fallback rect { fill: #fff; stroke: #c4281c; stroke-width: 2; stroke-dasharray: 5 3 }
.chosen rect { stroke: #1c2330; stroke-width: 3 }
path { fill: none; stroke: #a3acba }
path.chosen { stroke: #1c2330; stroke-width: 2 }
"""

_SCRIPT = """
function choose(item) {
  const {panel, row} = item.dataset;
  for (const section of document.querySelectorAll("main section"))
    section.hidden = section.id !== panel;
  for (const box of document.querySelectorAll("g"))
    box.classList.toggle("chosen", box.dataset.panel === panel);
  for (const edge of document.querySelectorAll("path"))
    edge.classList.toggle("chosen", edge.dataset.rows.split(" ").includes(row));
}
for (const item of document.querySelectorAll("[data-panel]")) {
  item.addEventListener("click", () => choose(item));
  item.addEventListener("keydown", event => event.key === "Enter" && choose(item));
}
"""


def format_page(graphs: Sequence[GraphReport], breaks: Sequence[GraphBreak]) -> str:
    root = Element("html", lang="en")
    head, body = SubElement(root, "head"), SubElement(root, "body")
    digest = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", {"http-equiv": "Content-Security-Policy", "content": policy})
    _add(head, "title", "dynabackend report")
    _add(head, "style", _STYLE)
    header = SubElement(body, "header")
    _add(header, "h1", "dynabackend report")
    _add(header, "span", text.summary(graphs, breaks))
    pictures, panels = SubElement(body, "nav"), SubElement(body, "main")

    if breaks:
        label = text.counted(len(breaks), "graph break")
        _add(SubElement(pictures, "h2"), "button", label).set("data-panel", "breaks")
    for number, graph in enumerate(graphs, 1):
        _add_graph(pictures, panels, number, graph)
    if breaks:
        panel = _panel(panels, "breaks", "Graph breaks")
        _add(panel, "pre", "\n\n".join("\n".join(text.break_lines(item)) for item in breaks))
    if len(panels):
        del panels[0].attrib["hidden"]
    _add(body, "script", _SCRIPT)
    return "<!DOCTYPE html>\n" + tostring(root, "us-ascii", "html").decode()


def _add_graph(pictures: Element, panels: Element, number: int, graph: GraphReport) -> None:
    overview, heading = f"graph{number}", text.heading(number, graph)
    _add(SubElement(pictures, "h2"), "button", heading).set("data-panel", overview)
    panel = _panel(panels, overview, heading)
    _add_table(panel, text.facts(graph))
    _add(panel, "p", "Click a step for its source lines, formula and code.")
    _add_folded(panel, "All inputs", "\n".join(f"{i.name}: {i.type}" for i in graph.inputs))
    group_of: dict[Step, int] = {}
    for position, group in enumerate(grouped(graph.steps)):
        group_of |= dict.fromkeys(group, position)
        _add_step(_panel(panels, f"{overview}-{position}", text.title(group)), group)
    _draw(pictures, graph, overview, group_of)


def _add_step(panel: Element, group: Sequence[Step]) -> None:
    step = group[0]
    _add_table(panel, text.details(step))
    if lines := text.lines_of(group):
        _add(panel, "h3", "Source lines")
        _add(panel, "pre", "\n".join(lines))
    if isinstance(step, Kernel):
        _add(panel, "h3", "Formula")
        _add(panel, "pre", step.formula)
        for language, label in _LANGUAGES.items():
            try:
                code = step.generate(language)
            except Exception as error:  # the region was planned for the other target
                code = f"This region has no {label} code: {type(error).__name__}: {error}"
            _add_folded(panel, label, code)


def _draw(parent: Element, graph: GraphReport, overview: str, group_of: dict[Step, int]) -> None:
    """Draw a graph with one row for each step and an arc for each tensor passed between steps."""
    rows: dict[Step | Input, int] = {}
    for step in graph.steps:
        for source in graph.reads.get(step, ()):
            if isinstance(source, Input) and not source.is_state:
                rows.setdefault(source, len(rows))
        rows[step] = len(rows)
    size = {"width": str(_MARGIN + _BOX_WIDTH + 4), "height": str(len(rows) * _ROW)}
    picture = SubElement(parent, "svg", size)
    for step, sources in graph.reads.items():
        for start in (rows[source] for source in sources if source in rows):
            edge = SubElement(picture, "path", d=_edge(start, rows[step]))
            edge.set("data-rows", f"{overview}-{start} {overview}-{rows[step]}")
    for item, row in rows.items():
        box = SubElement(picture, "g", tabindex="0", role="button")
        box.set("transform", f"translate({_MARGIN} {row * _ROW + 2})")
        box.set("data-row", f"{overview}-{row}")
        box.set(
            "data-panel", overview if isinstance(item, Input) else f"{overview}-{group_of[item]}"
        )
        shape = SubElement(box, "rect", width=str(_BOX_WIDTH), height=str(_BOX_HEIGHT), rx="5")
        if isinstance(item, Input):
            kind, label = "input", f"{item.name}: {item.type}"
        elif isinstance(item, Kernel):
            kind, label = "kernel", ", ".join(item.ops) or item.name
            shape.set("fill", f"hsl({(200 + group_of[item] * _GOLDEN_ANGLE) % 360:.0f} 75% 84%)")
        else:
            kind, label = "fallback" if isinstance(item, Fallback) else "library", item.op
        box.set("class", kind)
        _add(box, "title", f"{kind}: {label}")
        short = label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 1] + "…"
        _add(box, "text", short).attrib.update(x="8", y=str(_BOX_HEIGHT // 2))


def _edge(start: int, end: int) -> str:
    top, bottom = (row * _ROW + 2 + _BOX_HEIGHT // 2 for row in (start, end))
    if end == start + 1:
        return f"M{_MARGIN + _BOX_WIDTH // 2} {top} V{bottom}"
    side = round(_MARGIN - 1.3 * _MARGIN * (end - start) / (end - start + 5))
    return f"M{_MARGIN} {top} C{side} {top} {side} {bottom} {_MARGIN} {bottom}"


def _panel(parent: Element, identifier: str, heading: str) -> Element:
    panel = SubElement(parent, "section", id=identifier, hidden="")
    _add(panel, "h2", heading)
    return panel


def _add_table(parent: Element, rows: dict[str, str]) -> None:
    table = SubElement(parent, "dl")
    for label, value in rows.items():
        _add(table, "dt", label)
        _add(table, "dd", value)


def _add_folded(parent: Element, label: str, content: str) -> None:
    folded = SubElement(parent, "details")
    _add(folded, "summary", label)
    _add(folded, "pre", content)


def _add(parent: Element, tag: str, content: str) -> Element:
    child = SubElement(parent, tag)
    child.text = content
    return child
