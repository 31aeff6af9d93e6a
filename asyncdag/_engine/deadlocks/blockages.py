"""`Blockage`, the nodes of an attempt that cannot finish, and the *starved* futures that wait for such attempts."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ..._plan.plan import Carries, Edge, Plan
from ..deployments.attempt import PENDING, Attempt
from ..dynamic.scheduler import Scheduler
from ..dynamic.states import RUNNING, WAITING
from ..dynamic.subgraph import Subgraph
from ..dynamic.waits import Wait
from .tasks import AnyFuture, waiters_of


class Blockage(NamedTuple):
    """What a deadlock check knows about the progress of one attempt."""

    plan: Plan
    nodes: Collection[int]
    """The nodes that cannot finish."""
    arrived: Collection[Edge] = ()
    """The edges between nodes that are known to have delivered their message."""

    def is_total(self, attempt: Attempt) -> bool:
        """Return whether the whole attempt is stuck: every node has finished, is blocked, or waits for a blocked node.

        Any other node might still end the attempt, by failing or by raising `Return`.
        """
        if not self.nodes:
            return False
        outputs = [edge for edge, value in zip(self.plan.outputs, attempt.values, strict=True) if value is not PENDING]
        finished = _finished_sources([*self.arrived, *outputs])
        for node in reversed(self.plan.nodes):  # Each node comes after its sources.
            if node.id in finished:
                finished |= _finished_sources(node.inlets)
        quiet = finished | self.plan.downstream(self.nodes)
        return all(node.id in quiet or node.is_internal for node in self.plan.nodes)


def _finished_sources(arrived: Collection[Edge]) -> set[int]:
    """Return the nodes that these deliveries prove to have finished. The start of a stream proves nothing."""
    return {edge.source for edge in arrived if edge.carries is not Carries.STREAM}


def starved_futures(blockages: Mapping[Attempt, Blockage]) -> set[AnyFuture]:
    """Return the futures on which callers and awaiting functions would wait for as long as the blockages last."""
    futures: set[AnyFuture] = set()
    schedulers: set[Scheduler] = set()
    for attempt, blockage in blockages.items():
        if not blockage.is_total(attempt):
            continue
        if isinstance(attempt.waiter, asyncio.Future):
            futures.update([attempt.waiter], waiters_of(attempt.dequeued))
        elif isinstance(subgraph := getattr(getattr(attempt.waiter, "callback", None), "__self__", None), Subgraph):
            schedulers.add(subgraph.scheduler)
    for scheduler in schedulers:
        subgraphs = _subgraphs_if_all_stuck(scheduler, blockages)
        waited = [wait.future for subgraph in subgraphs for wait in subgraph.watchers if isinstance(wait, Wait)]
        futures.update(filter(None, waited))
    return futures


def _subgraphs_if_all_stuck(scheduler: Scheduler, blockages: Mapping[Attempt, Blockage]) -> set[Subgraph]:
    """Return an execution's unsettled subgraphs if all of them are stuck, or else an empty set.

    Any subgraph that can still run could end the whole execution with `Return`.
    """
    unsettled = {
        subgraph for subgraph in scheduler.subgraphs if isinstance(subgraph, Subgraph) and not subgraph.settled
    }
    # Subgraphs form no cycle, so if each one is blocked or waits for another of them, all are stuck.
    return unsettled if all(_is_stuck(subgraph, unsettled, blockages) for subgraph in unsettled) else set()


def _is_stuck(subgraph: Subgraph, stuck: set[Subgraph], blockages: Mapping[Attempt, Blockage]) -> bool:
    """Return whether a subgraph cannot finish, on the assumption that the subgraphs in `stuck` cannot."""
    runner, attempt = subgraph.sender.runner, subgraph.attempt
    if subgraph.state is not RUNNING or runner is None or attempt is None:
        return subgraph.state is WAITING and not stuck.isdisjoint(
            [subgraph.blocker, *(subgraph.keys.subgraphs() if subgraph.keys else ())]
        )
    known = blockages.get(attempt) or Blockage(runner.plan, ())
    recalls = [
        recall.index for source, recall in subgraph.sources.items() if source in stuck and _has_given_none(source)
    ]
    return known._replace(nodes=[*known.nodes, *recalls]).is_total(attempt)


def _has_given_none(source: Subgraph) -> bool:
    """Return whether a running subgraph has certainly given its readers nothing yet.

    A stream's readers start before the stream ends, and a subgraph that is running again may have given its first
    value.
    """
    if source.state is not RUNNING or source.attempt is None or source.held is None:
        return False
    return source.attempt.id == source.sender.number and not source.held.use.streams
