"""A plan as boxes and arrows, which every kind of picture is drawn from, and as text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._graph.plans import CALLER, Carries, Edge, Plan, Site

RESULT = "result"


class Arrow(NamedTuple):
    source: str
    target: str
    carries: Carries


@dataclass(frozen=True)
class Diagram:
    """Its keys are identifiers that any format accepts. Its labels are one line each, and are not escaped."""

    title: str
    labels: dict[str, str]
    """Of the inputs, the nodes and the result, each after those that it depends on."""
    inputs: list[str]
    actors: dict[str, dict[str, list[str]]]
    """The nodes on each loop of each actor."""
    arrows: list[Arrow]


def one_line(name: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in name)


def loop_name(site: Site) -> str:
    if site.target is None:
        return "Ray's task queue"
    return "default loop" if site.group is None else f"group {one_line(site.group)}"


def is_drawn(edge: Edge) -> bool:
    """Return whether the user made this edge, as opposed to the planner."""
    if edge.carries is Carries.SIGNAL:
        return CALLER not in (edge.source, edge.target)
    return edge.carries in (Carries.VALUE, Carries.STREAM)


def make_diagram(plan: Plan, pools: Mapping[str, int]) -> Diagram:
    """`pools` has the number of replicas of each pool, by its name."""
    names = ["input"] if plan.signature is None else plan.signature.parameters
    labels = {f"i{index}": name for index, name in enumerate([plan.name] if plan.awaits else names)}
    inputs = list(labels)
    actors: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for node in plan.nodes:
        site = plan.sites[node.site]
        replicas = pools.get(site.actor)
        kinds = [f"pool of {replicas}"] * bool(replicas) + [f"mesh of {site.ranks} ranks"] * bool(site.ranks)
        actor = f"{site.actor} ({', each a '.join(kinds)})" if kinds else site.actor
        traits = " (stream)" if node.streams else " (batch)" if node.batching else ""
        labels[f"n{node.id}"] = one_line(node.name) + traits
        actors[one_line(actor)][loop_name(site)].append(f"n{node.id}")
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
    if edge.source != CALLER:
        return [f"n{edge.source}"]
    return list(dict.fromkeys(f"i{path[0][1]}" if path else "i0" for path in edge.parts))


def to_text(diagram: Diagram) -> str:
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
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows)
