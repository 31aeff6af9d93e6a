"""`DynamicExecutor`, the state that all the executions of one awaiting graph share, and its cache of plans."""

from __future__ import annotations

import asyncio
import threading
import weakref
from collections.abc import Sequence
from typing import ClassVar, Protocol

from ..._observe import timelines
from ..._observe.outlines import Outline
from ..._plan.plan import Plan
from ..._plan.shapes import MethodUse, Shape, SubgraphPlan, plan_subgraph
from ..admission import Limits
from ..deployments.endpoint import Callee, Targets
from ..executor import Executor
from ..recovery import RetryPolicy

MAX_SHAPES = 256
MAX_CACHED_NODES = 25_000
"""The cache of plans is bounded both by its number of shapes and by the total number of their nodes."""


class RunningExecution(Protocol):
    """What the executor needs of an execution whose function has started. `FunctionRun` implements it."""

    def graph_closed(self) -> None:
        """Fail the execution with `GraphClosedError`. Any thread may call this."""

    def state(self) -> str:
        """Describe where the execution is waiting, for `Graph.pending`."""


class CachedPlan:
    """The plan for one shape of subgraph, with the ordinary `Executor` that runs it.

    The executor is closed when neither the cache nor a subgraph refers to this object any more.
    """

    def __init__(self, planned: SubgraphPlan, graph: Executor) -> None:
        self.plan, self.target_nodes, self.recalled, self.keyed = planned
        """These are the fields of `SubgraphPlan`."""
        self.executor = executor = Executor(self.plan, graph.policy, within=graph.program)
        self.feed_targets = [edge.target for edge in self.plan.feeds]
        """The node that each of the caller's edges leads to."""
        self.last_partition = self.plan.nodes[-1].partition
        """The partition of the last node, whose loop holds the subgraph's value."""
        self.sent_once = not (
            executor.caches_outputs
            or executor.pool_targets
            or any(partition.ranks for partition in self.plan.partitions)
        )
        """Whether an attempt is sure to be the last: never retried, or resent to another replica or restarted mesh."""
        self.used = False
        """Whether the plan has been used since the cache last considered evicting it."""
        weakref.finalize(self, executor.close).atexit = False


class DynamicExecutor(Executor):
    """Admits a graph's executions, and caches a plan for each shape of subgraph that they have recently used.

    It makes no attempts itself. The executor of each `CachedPlan` does, and is one of its `members`.
    """

    is_fixed_graph: ClassVar[bool] = False
    """Whether the function is the library's own, which binds a fixed graph's nodes and so can safely run again."""

    def __init__(self, plan: Plan, group: str | None, policy: RetryPolicy, limits: Limits) -> None:
        """Only the name and the signature of `plan` are used.

        `group` is for the nodes that name no concurrency group.
        """
        super().__init__(plan, policy, limits)
        self.group = group
        self.keeps_all = self.is_fixed_graph and self.caches_outputs
        """Whether finished subgraphs are kept until the execution ends, as a fixed graph's retry may rerun any node."""
        self.shapes: dict[Shape, CachedPlan] = {}
        """The cache of plans, with the next candidate for eviction first."""
        self.running: dict[int, RunningExecution] = {}
        """The executions whose functions have started, by their numbers."""
        self.traced: dict[int, timelines.Subgraph] = {}
        """While a trace is being recorded: the subgraphs that have been sent, by their numbers."""
        self._outline = Outline(plan, group)
        self._members: weakref.WeakSet[Executor] = weakref.WeakSet()
        self._cached_nodes = 0
        self._lock = threading.RLock()

    def add_shape(self, shape: Shape, uses: Sequence[MethodUse]) -> CachedPlan:
        """Plan a subgraph of this shape, and add the plan to the cache. Any thread may call this."""
        with self._lock:
            self.check_open()
            if shape in self.shapes:
                return self.shapes[shape]
            cached = CachedPlan(plan_subgraph(self.plan.name, shape, uses, self._name, self.group), self)
            if self.plan.awaits:
                self._outline.add_edges(cached.plan)
            for use in uses:
                if use.target is not None:
                    use.target.note_graph(self.admission)
            self._members.add(cached.executor)
            self._cached_nodes += len(cached.plan.nodes)
            self._evict()
            self.shapes[shape] = cached
        return cached

    def _name(self, use: MethodUse) -> str:
        return self._outline.name(use)

    def _evict(self) -> None:
        """Make space for one more plan, by the second-chance algorithm.

        The oldest plan is dropped, unless it has been used since it was last considered. Then it goes to the back
        instead.
        """
        shapes = self.shapes
        while shapes and (len(shapes) >= MAX_SHAPES or self._cached_nodes > MAX_CACHED_NODES):
            cached = shapes.pop(shape := next(iter(shapes)))
            if cached.used:
                cached.used, shapes[shape] = False, cached
            else:
                self._cached_nodes -= len(cached.plan.nodes)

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

    def take_subgraphs(self) -> timelines.Subgraphs:
        traced, self.traced = self.traced, {}
        return traced.__getitem__
