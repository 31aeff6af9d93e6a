"""The `Diagram`, which is a plan reduced to boxes and arrows, and its text form. Every picture is drawn from one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._plan.plan import CALLER, Carries, Edge, Partition, Plan

RESULT = "result"
"""The key and the label of the box for the graph's result."""


class Arrow(NamedTuple):
    """An edge to draw. `source` and `target` are keys of boxes."""

    source: str
    target: str
    carries: Carries


@dataclass(frozen=True)
class Diagram:
    """The boxes and arrows of one graph.

    Each box has a key, which is an identifier that is valid in every output format, and a label. A label is a single
    line, which each format still has to escape.
    """

    title: str
    labels: dict[str, str]
    """The label of each box, by key: the inputs, then the nodes in the plan's order, then the result."""
    inputs: list[str]
    """The keys of the boxes for the graph's inputs."""
    actors: dict[str, dict[str, list[str]]]
    """The keys of the nodes, by the label of their actor and then by the name of their loop."""
    arrows: list[Arrow]


def one_line(name: str) -> str:
    """Replace line breaks and other unprintable characters with their escape sequences."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in name)


def loop_name(partition: Partition) -> str:
    if partition.target is None:
        return "called from the caller's loop"
    return group_name(partition.group)


def group_name(group: str | None) -> str:
    return "default loop" if group is None else f"group {one_line(group)}"


def is_drawn(edge: Edge) -> bool:
    """Return whether an edge comes from the user's code. The edges that the planner adds are not drawn."""
    if edge.carries is Carries.SIGNAL:
        return CALLER not in (edge.source, edge.target)
    return edge.carries in (Carries.VALUE, Carries.STREAM)


def make_diagram(plan: Plan, pools: Mapping[str, int]) -> Diagram:
    """Return the diagram of a plan. `pools` has the number of replicas in each pool, by the pool's name."""
    names = ["input"] if plan.signature is None else plan.signature.parameters
    labels = {f"i{index}": name for index, name in enumerate([plan.name] if plan.awaits else names)}
    inputs = list(labels)
    actors: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for node in plan.nodes:
        partition = plan.partitions[node.partition]
        replicas = pools.get(partition.actor)
        kinds = [f"pool of {replicas}"] * bool(replicas) + [f"mesh of {partition.ranks} ranks"] * bool(partition.ranks)
        actor = f"{partition.actor} ({', each a '.join(kinds)})" if kinds else partition.actor
        traits = " (stream)" if node.streams else " (batch)" if node.batching else ""
        labels[f"n{node.id}"] = one_line(node.name) + traits
        actors[one_line(actor)][loop_name(partition)].append(f"n{node.id}")
    labels[RESULT] = RESULT
    edges = [*(edge for node in plan.nodes for edge in node.inlets), *plan.outputs]
    arrows = [
        Arrow(source, RESULT if edge.target == CALLER else f"n{edge.target}", edge.carries)
        for edge in filter(is_drawn, edges)
        for source in _sources(edge)
    ]
    title = f"{one_line(plan.name)}({', '.join(names)}){', sequential' if plan.sequential else ''}"
    return Diagram(title, labels, inputs, actors, arrows)


def _sources(edge: Edge) -> list[str]:
    """Return the keys of the boxes that an edge starts from. One edge from the caller may carry several inputs."""
    if edge.source != CALLER:
        return [f"n{edge.source}"]
    return list(dict.fromkeys(f"i{path[0][1]}" if path else "i0" for path in edge.parts))


def to_text(diagram: Diagram) -> str:
    """Return the table that `print(graph)` shows."""
    places = {
        node: (actor, loop)
        for actor, loops in diagram.actors.items()
        for loop, nodes in loops.items()
        for node in nodes
    }
    takes: dict[str, list[str]] = defaultdict(list)
    for source, target, carries in diagram.arrows:
        takes[target].append(f"{'after ' if carries is Carries.SIGNAL else ''}{diagram.labels[source]}")
    rows = [
        (label, *places.get(key, ("", "")), ", ".join(takes[key]))
        for key, label in diagram.labels.items()
        if key not in diagram.inputs
    ]
    return f"Graph {diagram.title}\n{table([('node', 'actor', 'loop', 'takes'), *rows])}"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Format rows as indented, left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows)
