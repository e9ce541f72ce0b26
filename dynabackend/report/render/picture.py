"""Draws a graph: a row for each folded step, and an arc for each tensor that passes between two."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element, SubElement

from dynabackend.report.findings import GraphReport, Input, Layer, Step, place_of
from dynabackend.report.ranking import Cost, merged_path, pattern, ranked
from dynabackend.report.render import text

_ROW, _BOX_HEIGHT, _HEADING, _GAP = 28, 22, 30, 10
_MARGIN, _BOX_WIDTH, _BAR = 64, 724, 64
# Where each column starts, and how many characters it has room for.
_MODULE, _OPS, _SHAPE, _COUNT = (8, 27), (212, 30), (436, 22), (602, 6)
_WHOLE, _SHARE = (8, 88), (_BOX_WIDTH - 6, 6)
_MOST_INPUTS = 8

Row = Cost | Input


def draw(graph: GraphReport, panels: Mapping[Cost, str], overview: str) -> Element:
    """`panels` names what a click shows for each folded step of `graph`, in running order."""
    picture = Element("svg")
    frames, edges, boxes = (SubElement(picture, "g") for _ in range(3))
    largest = max((cost.share for cost in panels), default=0) or 1
    tops: dict[Row, int] = {}
    y = 2
    for item in [item for item in graph.inputs if not item.is_state][:_MOST_INPUTS]:
        tops[item], y = y, y + _ROW
        box = _box(boxes, "input", overview, tops[item], f"{item.name}: {item.type}")
        _write(box, f"{item.name}: {item.type}", _WHOLE)
    for common, costs in _sections(graph, list(panels)):
        depth = common.path.count(".") + 1 if common else 0
        if common:
            layers = {step.label.layer for cost in costs for step in cost.steps}
            _frame(frames, y, costs, [layer for layer in layers if layer])
            y += _HEADING
        for cost in costs:
            tops[cost], y = y, y + _ROW
            _step(boxes, cost, panels[cost], tops[cost], depth, cost.share / largest)
        y += _GAP if common else 0
    row_of: dict[Step | Input, Row] = {step: cost for cost in panels for step in cost.steps}
    pairs = ((row_of.get(x, x), row_of[step]) for step in graph.steps for x in step.reads)
    for start, end in dict.fromkeys(pairs):
        if isinstance(start, Cost | Input) and start in tops and start is not end:
            edge = SubElement(edges, "path", d=_edge(*sorted((tops[start], tops[end]))))
            edge.set("data-rows", f"{tops[start]} {tops[end]}")
    width = _MARGIN + _BOX_WIDTH + 10
    picture.attrib.update(viewBox=f"0 0 {width} {y}", width=str(width))
    return picture


def _sections(graph: GraphReport, costs: Sequence[Cost]) -> list[tuple[Layer | None, list[Cost]]]:
    """Gather the rows of layers that repeat, each with what those layers have in common.

    A plan may run a layer's small steps long before the rest, so the heaviest sets its place.
    """
    layers = {step.label.layer for step in graph.steps if step.label.layer}
    common = {layer: Layer(pattern(layer.path), layer.kind) for layer in layers}
    counts = Counter(common.values())
    sections: dict[Layer | Cost, list[Cost]] = {}
    for cost in costs:
        layer = cost.steps[0].label.layer
        key = common[layer] if layer and counts[common[layer]] > 1 else cost
        sections.setdefault(key, []).append(cost)
    order = {cost: place for place, cost in enumerate(costs)}
    placed = sorted(sections.items(), key=lambda section: order[ranked(section[1])[0]])
    return [(key if isinstance(key, Layer) else None, rows) for key, rows in placed]


def _frame(parent: Element, top: int, costs: Sequence[Cost], layers: Sequence[Layer]) -> None:
    frame = SubElement(parent, "g", {"class": "layer"}, transform=f"translate({_MARGIN} {top})")
    height = _HEADING + _ROW * len(costs)
    SubElement(frame, "rect", x="-6", width=str(_BOX_WIDTH + 12), height=str(height), rx="7")
    path, share = merged_path(layer.path for layer in layers), sum(cost.share for cost in costs)
    _write(frame, f"{path}: {len(layers)} x {layers[0].kind}", _WHOLE, _HEADING // 2)
    _write(frame, text.format_share(share), _SHARE, _HEADING // 2).set("text-anchor", "end")


def _step(parent: Element, cost: Cost, panel: str, top: int, depth: int, bar: float) -> None:
    """`depth` is the number of parts of the module's path that a frame has shown already."""
    box = _box(parent, cost.steps[0].kind.split()[0], panel, top, text.cost_title(cost))
    size = {"width": f"{bar * _BAR:.1f}", "height": str(_BOX_HEIGHT - 6)}
    SubElement(box, "rect", {"class": "bar", **size}, x=f"{_BOX_WIDTH - 3 - bar * _BAR:.1f}", y="3")
    where = ".".join(cost.module.split(".")[depth:]) or (place_of(cost.line) if cost.line else "")
    room = _MODULE[1]
    _write(box, where if len(where) <= room else "…" + where[1 - room :], _MODULE)
    _write(box, cost.ops, _OPS)
    _write(box, cost.shape, _SHAPE)
    _write(box, f"x{len(cost.steps)}" * (len(cost.steps) > 1), _COUNT)
    _write(box, text.format_share(cost.share), _SHARE).set("text-anchor", "end")


def _box(parent: Element, kind: str, panel: str, top: int, tooltip: str) -> Element:
    marks = {"class": kind, "data-panel": panel, "data-row": str(top)}
    box = SubElement(parent, "g", marks, tabindex="0", role="button")
    box.set("transform", f"translate({_MARGIN} {top})")
    SubElement(box, "title").text = tooltip
    SubElement(box, "rect", width=str(_BOX_WIDTH), height=str(_BOX_HEIGHT), rx="4")
    return box


def _write(
    parent: Element, content: str, column: tuple[int, int], y: int = _BOX_HEIGHT // 2
) -> Element:
    x, room = column
    label = SubElement(parent, "text", x=str(x), y=str(y))
    label.text = content if len(content) <= room else content[: room - 1] + "…"
    return label


def _edge(upper: int, lower: int) -> str:
    top, bottom = upper + _BOX_HEIGHT // 2, lower + _BOX_HEIGHT // 2
    if lower == upper + _ROW:
        return f"M{_MARGIN + _BOX_WIDTH // 2} {top} V{bottom}"
    side = round(_MARGIN - 1.3 * _MARGIN * (lower - upper) / (lower - upper + 4 * _ROW))
    return f"M{_MARGIN} {top} C{side} {top} {side} {bottom} {_MARGIN} {bottom}"
