"""A plan is a checked graph, as data.

Every edge carries exactly one message for each attempt: a value, or a skip if its source did not run or failed.
Every node has a path to the caller. So once the caller has heard from all of its own edges, nothing of that attempt
is still running or on its way.
"""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .placeholders import Path
from .specs import Batching, MethodSpec
from .templates import Slot, Template

CALLER = -1
"""Stands for the caller, in place of the number of a step or of a site."""


class Carries(enum.IntEnum):
    VALUE = 0
    STREAM = 1
    SIGNAL = 2
    """That the source has succeeded."""
    ORDER = 3
    """That the source is over, however it ended."""
    TURN = 4
    """The same, but to the next execution."""


class Edge(NamedTuple):
    id: int
    source: int
    target: int
    source_site: int
    target_site: int
    carries: Carries
    parts: tuple[Path, ...]
    """What is selected from the source's value. Several parts travel as one tuple."""
    source_name: str = ""
    late: bool = False
    """A stream whose reader may not start until the stream has ended, and so cannot pace it before then."""


class Site(NamedTuple):
    """A loop that runs some of a plan's steps."""

    target: int | None
    """Which of the graph's actors and pools. `None` is the caller's own loop, which calls plain Ray actors."""
    actor: str
    group: str | None


class Step(NamedTuple):
    """A node, with its place in the plan."""

    id: int
    name: str
    actor: str
    site: int
    method: str | Callable[..., Any]
    args: tuple[Template, ...] | None
    """`None` if the one inlet brings `(args, kwargs)`."""
    kwargs: dict[str, Template]
    inlets: tuple[Edge, ...]
    """Those that bring data come first."""
    outlets: tuple[Edge, ...]
    streams: bool = False
    batching: Batching | None = None
    copy: bool = True


class Portion(NamedTuple):
    """One site's share of a plan."""

    site: int
    steps: tuple[Step, ...]
    keeps: bool
    """Whether outputs are kept for a later attempt."""


@dataclass(frozen=True)
class Plan:
    name: str
    signature: inspect.Signature | None
    """`None` for a DAG of Ray's, whose one input stands for all the arguments."""
    sites: tuple[Site, ...]
    steps: tuple[Step, ...]
    feeds: tuple[Edge, ...]
    outputs: tuple[Edge, ...]
    result: Template
    sequential: bool = False

    @property
    def streams(self) -> bool:
        return any(edge.carries is Carries.STREAM for edge in self.outputs)

    def sole_input(self) -> int | None:
        """The input that the caller sends, whole, if that is all that it sends and it sends it once to each site."""
        if any(len(edge.parts) != 1 or len(edge.parts[0]) != 1 or edge.target == CALLER for edge in self.feeds):
            return None
        indexes: set[int] = {edge.parts[0][0][1] for edge in self.feeds}
        sites = {edge.target_site for edge in self.feeds}
        return indexes.pop() if len(indexes) == 1 and len(sites) == len(self.feeds) else None

    def portions(self, keeps: bool) -> list[Portion]:
        steps: list[list[Step]] = [[] for _ in self.sites]
        for step in self.steps:
            steps[step.site].append(step)
        return [Portion(site, tuple(some), keeps) for site, some in enumerate(steps)]

    def exits(self, site: int) -> list[Edge]:
        """The edges that leave a site. An attempt that has had them all has no more need of it."""
        return [edge for step in self.steps if step.site == site for edge in step.outlets if edge.target_site != site]


def call_plan(actor: str, method: MethodSpec, group: str | None, *, spread: bool) -> Plan:
    """The plan of a direct call. Its one input is the only argument, or `(args, kwargs)` if `spread`."""
    name = f"{actor}.{method.name}"
    feed = Edge(0, CALLER, 0, CALLER, 0, Carries.VALUE, (((False, 0),),))
    outputs: tuple[Edge, ...] = (
        Edge(1, 0, CALLER, 0, CALLER, Carries.STREAM if method.streams else Carries.VALUE, ((),), name),
    )
    if method.streams:
        outputs += (Edge(2, 0, CALLER, 0, CALLER, Carries.SIGNAL, ()),)
    args = None if spread else (Slot(0, 0),)
    step = Step(0, name, actor, 0, method.name, args, {}, (feed,), outputs, method.streams, method.batching)
    return Plan(name, None, (Site(0, actor, group),), (step,), (feed,), outputs, Slot(0, 0))
