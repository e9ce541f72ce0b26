"""Renders a report as one HTML page. It is built as a tree, so that all text is escaped."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Mapping
from xml.etree.ElementTree import Element, SubElement, tostring

from dynabackend.report.findings import Findings, GraphReport, Kernel, grouped
from dynabackend.report.ranking import Cost, folded
from dynabackend.report.render import picture, text

_LANGUAGES = {"triton": "Triton", "llvm": "LLVM IR"}

_STYLE = """
body { margin: 0; font: 14px/1.45 system-ui, sans-serif; color: #1c2330; background: #fff;
  display: grid; grid-template: auto minmax(0, 1fr) / minmax(0, min(58%, 832px))
    minmax(0, 1fr); height: 100vh }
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
header button { margin-left: 16px }
table { border-collapse: collapse; width: 100% }
td { padding: 3px 10px 3px 0; border-top: 1px solid #e6e9ee; vertical-align: top }
td:not(:last-child) { text-align: right; white-space: nowrap }
td:last-child { width: 100%; max-width: 0; overflow-wrap: anywhere }
tr[data-panel]:hover { background: #f3f5f8 }
code { display: block; font: 12px ui-monospace, monospace; color: #5a6475; overflow: hidden;
  white-space: pre; text-overflow: ellipsis }
b { font-weight: 600 }
#overview pre { white-space: pre-wrap }
svg { max-width: 100% }
svg text { font: 12px ui-monospace, monospace; dominant-baseline: central; fill: #1c2330 }
rect { stroke: #7d8796 }
.input rect { fill: #fff; stroke: #c3c9d3 }
.kernel rect { fill: #d9e9fb }
.library rect { fill: #e3e6eb }
.fallback rect { fill: #fff; stroke: #c4281c; stroke-width: 2; stroke-dasharray: 5 3 }
.layer rect { fill: #f6f1e4; stroke: #cdbf98 }
.layer text { font-weight: 600 }
.chosen rect { stroke: #1c2330; stroke-width: 3 }
g rect.bar { fill: #f5ac5f; stroke: none }
path { fill: none; stroke: #a3acba }
path.chosen { stroke: #1c2330; stroke-width: 2 }
"""

_SCRIPT = """
function choose(item) {
  const {panel} = item.dataset;
  for (const section of document.querySelectorAll("main section"))
    section.hidden = !panel.split(" ").includes(section.id);
  document.querySelector("main").scrollTop = 0;
  for (const marked of document.querySelectorAll(".chosen")) marked.classList.remove("chosen");
  const drawn = document.querySelector(`g:not(.input)[data-panel="${panel}"]`);
  const box = item.dataset.row ? item : drawn;
  if (!box) return;
  box.classList.add("chosen");
  box.scrollIntoView({block: "nearest"});
  for (const edge of box.closest("svg").querySelectorAll("path"))
    edge.classList.toggle("chosen", edge.dataset.rows.split(" ").includes(box.dataset.row));
}
for (const item of document.querySelectorAll("[data-panel]")) {
  item.addEventListener("click", () => choose(item));
  item.addEventListener("keydown", event => event.key === "Enter" && choose(item));
}
"""


def format_page(findings: Findings) -> str:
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
    _add(header, "span", text.summary(findings))
    _add(header, "button", "Overview").set("data-panel", "overview")
    pictures, panels = SubElement(body, "nav"), SubElement(body, "main")

    # A click on a step shows its own panel, and one with the code that equal kernels share.
    shown: dict[Cost, str] = {}
    code: dict[str, tuple[str, Kernel]] = {}
    for number, cost in enumerate(folded(findings)):
        kernels = {step.name: step for step in cost.steps if isinstance(step, Kernel)}
        shared = (code.setdefault(n, (f"code{len(code)}", k))[0] for n, k in kernels.items())
        shown[cost] = " ".join([f"step{number}", *shared])
    _add_overview(SubElement(panels, "section", id="overview"), findings, shown)
    for number, graph in enumerate(findings.graphs, 1):
        own = {cost: panel for cost, panel in shown.items() if cost.graph is graph}
        _add_graph(pictures, panels, number, graph, own)
    for identifier, kernel in code.values():
        _add_code(_panel(panels, identifier, f"kernel {kernel.name}"), kernel)
    _add(body, "script", _SCRIPT)
    return "<!DOCTYPE html>\n" + tostring(root, "us-ascii", "html").decode()


def _add_overview(panel: Element, findings: Findings, shown: Mapping[Cost, str]) -> None:
    _add(panel, "h2", text.time_heading(findings))
    table = SubElement(panel, "table")
    for share, time, what in text.time_rows(findings, shown):
        row = SubElement(table, "tr")
        for content in (share, time, "" if isinstance(what, Cost) else what):
            _add(row, "td", content)
        if isinstance(what, Cost):
            row.attrib.update({"data-panel": shown[what], "tabindex": "0"})
            _add(row[-1], "b", what.module)
            _add(row[-1], "div", text.cost_title(what, has_module=False))
            _add(row[-1], "code", str(what.line or ""))
    matrices = grouped(findings.matrices, lambda matrix: matrix.reason)
    for note in (*map(text.matrix_note, matrices), *map(text.break_note, findings.graph_breaks)):
        _add(panel, "h2", note.title)
        if note.lines:
            _add(panel, "pre", "\n".join(note.lines))
        _add_table(panel, note.rows)


def _add_graph(
    pictures: Element, panels: Element, number: int, graph: GraphReport, shown: Mapping[Cost, str]
) -> None:
    identifier, (heading, facts, _) = f"graph{number}", text.graph_note(number, graph)
    _add(SubElement(pictures, "h2"), "button", heading).set("data-panel", identifier)
    pictures.append(picture.draw(graph, shown, identifier))
    panel = _panel(panels, identifier, heading)
    _add_table(panel, facts)
    _add_folded(panel, "All inputs", "\n".join(f"{i.name}: {i.type}" for i in graph.inputs))
    for name, lines in text.listings(graph).items():
        _add_folded(panel, name.capitalize(), "\n".join(lines))
    for cost, identifiers in shown.items():
        _add_step(_panel(panels, identifiers.split()[0], text.cost_title(cost)), cost)


def _add_step(panel: Element, cost: Cost) -> None:
    first, seconds = cost.steps[0], text.format_seconds
    times = {
        "measured": None if first.measured is None else seconds(cost.seconds),
        "predicted": seconds(sum(step.predicted for step in cost.steps)),
        "share": text.format_share(cost.share),
    }
    _add_table(panel, {**times, **({} if isinstance(first, Kernel) else text.details(first))})
    if lines := text.lines_of(cost.steps):
        _add(panel, "h3", "Source lines")
        _add(panel, "pre", "\n".join(lines))
    if len(cost.steps) > 1:
        each = (f"{seconds(step.seconds):>9}  {step.label.module}" for step in cost.steps)
        _add_folded(panel, f"Each of the {len(cost.steps)}", "\n".join(each))


def _add_code(panel: Element, kernel: Kernel) -> None:
    _add_table(panel, text.details(kernel))
    _add(panel, "pre", kernel.formula)
    for language, label in _LANGUAGES.items():
        try:
            code = kernel.generate(language)
        except Exception as error:  # the region was planned for the other target
            code = f"This region has no {label} code: {type(error).__name__}: {error}"
        _add_folded(panel, label, code)


def _panel(parent: Element, identifier: str, heading: str) -> Element:
    panel = SubElement(parent, "section", id=identifier, hidden="")
    _add(panel, "h2", heading)
    return panel


def _add_table(parent: Element, rows: Mapping[str, str | None]) -> None:
    table = SubElement(parent, "dl")
    for label, value in rows.items():
        if value:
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
