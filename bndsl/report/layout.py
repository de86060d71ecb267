"""Where nodes and arrows go, by Graphviz's `dot`. It is told only sizes, so no name or font can sway it."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import pygraphviz

from bndsl.report.diagram import Diagram

_MOST_NODES = 1500
_MOST_BENDS = 8000  # `dot` puts a point wherever an arrow passes a row, and its time grows steeply with these
PAGE_WIDTH = 860
_POINTS_IN_AN_INCH = 72

Size = tuple[float, float]


class Layout(NamedTuple):
    """In points, from the bottom left. Nodes and arrows are in the diagram's order, as Graphviz's JSON gives them."""

    width: float
    height: float
    nodes: Sequence[dict[str, Any]]
    arrows: Sequence[dict[str, Any]]


def can_lay_out(diagram: Diagram) -> bool:
    """Whether it takes a few seconds at most."""
    if len(diagram.nodes) > _MOST_NODES:
        return False
    parents = defaultdict(list)
    for arrow in diagram.arrows:
        if not arrow.label:
            parents[arrow.head].append(arrow.tail)
    rows: dict[int, int] = defaultdict(int)
    for node in TopologicalSorter(parents).static_order():
        rows[node] = max((rows[parent] + 1 for parent in parents[node]), default=0)
    bends = sum(abs(rows[arrow.head] - rows[arrow.tail]) or 1 for arrow in diagram.arrows)
    return bends * (2 if any(arrow.label for arrow in diagram.arrows) else 1) <= _MOST_BENDS


def lay_out(diagram: Diagram, sizes: Sequence[Size], label_widths: Sequence[float]) -> Layout:
    """From top to bottom; or from left to right, where that fits a page's width much better."""
    statements = [
        f"{i} [{node.shape.value}, width={width / _POINTS_IN_AN_INCH:.3f}, height={height / _POINTS_IN_AN_INCH:.3f}]"
        for i, (node, (width, height)) in enumerate(zip(diagram.nodes, sizes, strict=True))
    ]
    statements += [
        f"{arrow.tail} -> {arrow.head} [id={i}{_room_for_label(width) if arrow.label else ', weight=4'}]"
        for i, (arrow, width) in enumerate(zip(diagram.arrows, label_widths, strict=True))
    ]
    downwards = _run_dot("TB", statements)
    if downwards.width <= max(PAGE_WIDTH, downwards.height):
        return downwards
    sideways = _run_dot("LR", statements)
    return sideways if sideways.width < 0.8 * downwards.width else downwards


def _room_for_label(width: float) -> str:
    table = f'<table fixedsize="true" width="{width + 8:.0f}" height="16" border="0" cellpadding="0" cellspacing="0">'
    return f", label=<{table}<tr><td></td></tr></table>>"


def _run_dot(direction: str, statements: Sequence[str]) -> Layout:
    effort = "mclimit=4" if len(statements) < 300 else "mclimit=0.5; nslimit=2; nslimit1=4"
    header = f"rankdir={direction}; nodesep=0.22; ranksep=0.46; {effort}"
    defaults = 'node [fixedsize=true, label=""]; edge [arrowsize=0.7]'
    graph = pygraphviz.AGraph(string=f"digraph {{ {header}; {defaults}; {'; '.join(statements)} }}")
    drawn = json.loads(graph.draw(format="json", prog="dot"))
    _, _, width, height = map(float, drawn["bb"].split(","))
    arrows = sorted(drawn.get("edges", ()), key=lambda arrow: int(arrow["id"]))
    return Layout(width, height, drawn.get("objects", ()), arrows)
