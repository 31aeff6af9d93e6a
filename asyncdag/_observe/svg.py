"""Renders a `Diagram` as the SVG that notebooks show, with no need for Graphviz.

The layout is simple. Each box has a row to itself, and its column is its depth in the graph. An arrow runs along its
source's row until just before its target's column, so it crosses no box.
"""

from __future__ import annotations

import itertools
import unicodedata
from html import escape

from .._plan.plan import Carries
from .diagrams import RESULT, Diagram
from .pictures import ACTOR_FILL, END_FILL, INK, LOOP_FILL

MAX_BOXES = 200
"""A notebook shows no picture of a graph with more boxes than this."""

_LETTER, _ROW, _BOX, _GAP, _PAD = 7.3, 32, 24, 44, 8
"""In pixels: the width of a character, the heights of a row and of a box, the gap between columns, and the padding."""
_STROKES = {Carries.VALUE: "", Carries.STREAM: ' stroke-width="2.5"', Carries.SIGNAL: ' stroke-dasharray="4 3"'}


def to_svg(diagram: Diagram) -> str:
    widths = {key: _width(label) for key, label in diagram.labels.items()}
    margin = max((_width(loop) for loops in diagram.actors.values() for loop in loops), default=0) + 2 * _PAD
    lefts, right = _columns(diagram, widths, margin)
    right = max(right, _width(diagram.title), *map(_width, diagram.actors))
    middles, bands = _rows(diagram, right)
    shapes = [_text(_PAD, _ROW // 2, diagram.title), *bands]
    for source, target, carries in diagram.arrows:
        x, y, end_x, end_y = lefts[source] + widths[source], middles[source], lefts[target], middles[target]
        bend = end_x - _GAP // 2
        line = f"M{x} {y} H{end_x - _GAP} C{bend} {y} {bend - _PAD} {end_y} {end_x - 7} {end_y}"
        if end_x < x:  # A backward arrow returns through the gap under its source's row.
            line = f"M{x} {y} h{_PAD} v{_ROW // 2} H{bend} V{end_y} H{end_x - 7}"
        shapes.append(f'<path d="{line}" fill="none" stroke="{INK}"{_STROKES[carries]}/>')
        shapes.append(f'<path d="M{end_x} {end_y} l-8 -4 v8 z"/>')
    for key, label in diagram.labels.items():
        fill = END_FILL if key == RESULT or key in diagram.inputs else "white"
        shapes.append(_rectangle(lefts[key], middles[key] - _BOX // 2, widths[key], _BOX, fill, INK))
        shapes.append(_text(lefts[key] + _PAD, middles[key], label))
    width, height = right + 3 * _PAD, middles[RESULT] + _ROW
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="monospace" font-size="12" fill="{INK}">'
        f"{_rectangle(0, 0, width, height, 'white')}{''.join(shapes)}</svg>"
    )


def _columns(diagram: Diagram, widths: dict[str, int], margin: int) -> tuple[dict[str, int], int]:
    """Return the x coordinate of each box's left edge, and that of the last column's right edge."""
    depths = {key: int(key not in diagram.inputs) for key in diagram.labels}
    order = {key: index for index, key in enumerate(diagram.labels)}
    for source, target, _ in diagram.arrows:
        if order[source] < order[target]:  # Ignore the backward arrows that a loop in an awaiting function makes.
            depths[target] = max(depths[target], depths[source] + 1)
    columns = [0] * (max(depths.values()) + 1)
    for key, depth in depths.items():
        columns[depth] = max(columns[depth], widths[key] + _GAP)
    lefts = list(itertools.accumulate(columns, initial=margin))
    return {key: lefts[depth] for key, depth in depths.items()}, lefts[-1] - _GAP


def _rows(diagram: Diagram, right: int) -> tuple[dict[str, int], list[str]]:
    """Return the y coordinate of each box's middle, and the shapes of the bands behind each actor and loop."""
    middles: dict[str, int] = {}
    bands = []

    def stack(keys: list[str], top: int) -> int:
        middles.update({key: top + index * _ROW + _ROW // 2 for index, key in enumerate(keys)})
        return top + len(keys) * _ROW

    y = stack(diagram.inputs, _ROW)
    for actor, loops in diagram.actors.items():
        height = _BOX + sum(len(nodes) * _ROW + _PAD for nodes in loops.values())
        bands += [_rectangle(_PAD, y, right + _PAD, height, ACTOR_FILL), _text(2 * _PAD, y + _BOX // 2, actor)]
        y += _BOX
        for loop, nodes in loops.items():
            bands.append(_rectangle(2 * _PAD, y, right - _PAD, len(nodes) * _ROW, LOOP_FILL))
            bands.append(_text(3 * _PAD, y + _ROW // 2, loop))
            y = stack(nodes, y) + _PAD
        y += _PAD
    stack([RESULT], y)
    return middles, bands


def _width(label: str) -> int:
    """Return the width of a label's box in pixels. A wide East Asian character counts as two."""
    letters = sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in label)
    return round(letters * _LETTER) + 2 * _PAD


def _rectangle(x: int, y: int, width: int, height: int, fill: str, stroke: str = "none") -> str:
    return f'<rect x="{x}" y="{y}" width="{width}" height="{height}" rx="6" fill="{fill}" stroke="{stroke}"/>'


def _text(x: int, middle: int, label: str) -> str:
    return f'<text x="{x}" y="{middle + 4}">{escape(label)}</text>'
