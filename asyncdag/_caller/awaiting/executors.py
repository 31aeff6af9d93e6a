"""An awaiting graph's executor: it admits executions, and keeps an ordinary executor for each shape lately used."""

from __future__ import annotations

import asyncio
import threading
import weakref
from collections.abc import Sequence
from typing import Protocol

from ..._graph.plans import Plan
from ..._graph.retries import Policy
from ..._graph.shapes import PiecePlan, Shape, Use, plan_piece
from ..._observe import timelines
from ..._observe.outlines import Outline
from ..deployments.endpoints import Callee, Targets
from ..executions.executors import Executor

MAX_SHAPES = 256
MAX_CACHED_NODES = 25_000


class Running(Protocol):
    """An execution whose function has started."""

    def graph_closed(self) -> None:
        """Any thread may call this."""

    def state(self) -> str: ...


class Shaped:
    """A shape's executor. It is closed when neither the cache nor a piece has it."""

    def __init__(self, planned: PiecePlan, graph: Executor) -> None:
        self.plan, self.target_nodes, self.pinned, self.recalled, self.keyed = planned
        self.executor = executor = Executor(self.plan, graph.policy, within=graph.program)
        self.fed = [edge.target for edge in self.plan.feeds]
        self.last_site = self.plan.nodes[-1].site
        self.sent_once = not (executor.keeps or executor.pool_targets or any(site.ranks for site in self.plan.sites))
        """Whether an attempt that has been sent is neither retried, nor sent to another replica or life of a mesh."""
        self.used = False
        """Whether it has been, since the cache last considered it."""
        weakref.finalize(self, executor.close).atexit = False


class AwaitingExecutor(Executor):
    def __init__(self, plan: Plan, group: str | None, policy: Policy, max_in_flight: int) -> None:
        """Of the plan, only the name and the signature count."""
        super().__init__(plan, policy, max_in_flight=max_in_flight)
        self.group = group
        self.shapes: dict[Shape, Shaped] = {}
        self.running: dict[int, Running] = {}
        self.traced: dict[int, timelines.Piece] = {}
        self._outline = Outline(plan, group)
        self._members: weakref.WeakSet[Executor] = weakref.WeakSet()
        self._cached_nodes = 0
        self._lock = threading.RLock()

    def add_shape(self, shape: Shape, uses: Sequence[Use]) -> Shaped:
        with self._lock:
            self.check_open()
            if shape in self.shapes:
                return self.shapes[shape]
            shaped = Shaped(plan_piece(self.plan.name, shape, uses, self._name, self.group), self)
            if self.plan.awaits:
                self._outline.add_edges(shaped.plan)
            self._members.add(shaped.executor)
            self._cached_nodes += len(shaped.plan.nodes)
            self._make_room()
            self.shapes[shape] = shaped
        return shaped

    def _name(self, use: Use) -> str:
        return self._outline.name(use)

    def _make_room(self) -> None:
        """Drop the oldest shapes. One that has been used again gets a second chance."""
        shapes = self.shapes
        while shapes and (len(shapes) >= MAX_SHAPES or self._cached_nodes > MAX_CACHED_NODES):
            shaped = shapes.pop(shape := next(iter(shapes)))
            if shaped.used:
                shaped.used, shapes[shape] = False, shaped
            else:
                self._cached_nodes -= len(shaped.plan.nodes)

    def close(self, here: asyncio.AbstractEventLoop | None = None) -> None:
        super().close(here)
        for execution in list(self.running.values()):
            execution.graph_closed()
        for member in self.members():
            member.close(here)
        self.shapes.clear()

    def outline(self) -> Plan:
        with self._lock:
            return self._outline.plan()

    def named(self, targets: Targets) -> list[tuple[str, Callee]]:
        with self._lock:
            return self._outline.targets()

    def pool_sizes(self) -> dict[str, int]:
        return self._outline.pools.copy()

    def members(self) -> list[Executor]:
        with self._lock:
            return list(self._members)

    def begun(self) -> dict[int, str]:
        return {number: execution.state() for number, execution in self.running.copy().items()}

    def take_pieces(self) -> timelines.Pieces:
        traced, self.traced = self.traced, {}
        return traced.__getitem__
