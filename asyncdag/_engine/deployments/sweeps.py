"""The caller's side of sweeps, which tell when a failed attempt's surviving nodes have ended.

An attempt that has lost a partition never drains, because the lost partition sends no skips. Usually the attempt is
just cancelled. If it has a `LateListener`, which only the dynamic engine sets, its other nodes run on. The caller then
sends a `Sweep` to each surviving partition, and each answers `Swept` when its nodes are over. `_worker/sweeps.py`
explains how the partitions find that out.
"""

from __future__ import annotations

from ..._plan.plan import Carries, Plan
from ..._wire.messages import Sweep, Swept
from .attempt import Attempt


class Sweeps:
    """The sweeps of one deployment."""

    def __init__(self) -> None:
        self._running: dict[int, tuple[set[int], set[int]]] = {}
        """By attempt id: the partitions that are lost, and those that have yet to answer."""

    def start(self, plan: Plan, attempt: Attempt, partition: int) -> bool:
        """Sweep an attempt that has lost a partition, superseding any earlier sweep. Return whether answers are due."""
        lost, waiting = self._running.get(attempt.id, (set(), set()))
        if partition not in lost:
            lost, route = {*lost, partition}, attempt.route
            waiting, cut = set(range(len(plan.partitions))) - lost, _stuck_streams(plan, lost)
            self._running[attempt.id] = lost, waiting
            for placement in route.placements:
                if placement.partition in waiting and placement.link is not None:
                    placement.link.send_now(Sweep(placement.port, attempt.id, route.replicas, sorted(lost), cut, None))
        return bool(waiting)

    def hear(self, message: Swept) -> bool:
        """Record an answer, and return whether it was the last one for its attempt."""
        lost, waiting = self._running.get(message.attempt_id, (None, set()))
        if lost != set(message.lost):  # The answer belongs to an earlier sweep.
            return False
        waiting.discard(message.partition)
        return not waiting


def _stuck_streams(plan: Plan, lost: set[int]) -> list[int]:
    """Return the nodes to cancel: those that produce or read a stream and cannot end without the lost partitions."""
    doomed = plan.downstream([node.id for node in plan.nodes if node.partition in lost])
    cut: set[int] = set()
    for node in reversed(plan.nodes):
        streams = [edge.source for edge in node.inlets if edge.carries is Carries.STREAM]
        if (node.id in doomed or node.id in cut) and (streams or node.streams):
            cut.update([node.id, *streams])
    return sorted(cut)
