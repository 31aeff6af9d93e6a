"""Gathering a node's inputs, attempt by attempt, and starting a call for each full set."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from time import perf_counter
from typing import cast

from .._graph.plans import Carries
from .._protocol.messages import SKIP
from .calls import Call, Input
from .edges import Heading
from .nodes import BoundNode
from .streams import Inbox

_PATIENCE_SECONDS, _MAX_PATIENCE_SECONDS = 1.0, 10.0
_GRACE_SECONDS, _GRACE_FACTOR = 5.0, 4


class Join:
    """The inputs that have arrived for a call that needs more."""

    __slots__ = ("heading", "inputs", "missing", "skipped")

    def __init__(self, count: int, heading: Heading) -> None:
        self.inputs: list[Input | None] = [None] * count
        self.missing = count
        self.heading = heading
        self.skipped = False

    def take_up(self) -> None:
        """Acknowledge what it holds. If the call will not run, let go of the values too."""
        for position, entry in enumerate(self.inputs):
            if entry is not None:
                inlet, cost, payload = entry
                self.inputs[position] = inlet, 0, SKIP if self.skipped and type(payload) is not Inbox else payload
                inlet.take(cost)
                if type(payload) is Inbox:
                    payload.take_up(reading=False)


class NodeRunner:
    def __init__(self, node: BoundNode, is_held_up: Callable[[], bool]) -> None:
        """`is_held_up` tells whether the node's actor may be waiting for later executions."""
        self.node = node
        self.calls: dict[int, Call] = {}
        self.joins: dict[int, Join] = {}
        """Both by attempt."""
        self._is_held_up = is_held_up
        self._resources = node.site.resources
        self.arity = len(node.plan.inlets)
        self._patience = _PATIENCE_SECONDS
        self._timer: asyncio.TimerHandle | None = None
        self._moved_at = self._stalled = 0.0
        self._grace = _GRACE_SECONDS

    def join(self, heading: Heading, entry: Input, cancelled: bool) -> None:
        """Take one of several inputs, and start the call if that was the last."""
        attempt_id, inlet = heading[0], entry[0]
        join = self.joins.get(attempt_id)
        if join is None:
            join = self.joins[attempt_id] = Join(self.arity, heading)
        elif inlet.edge.carries is not Carries.TURN:  # which says nothing of the execution that it lets in
            join.heading = heading
        join.inputs[inlet.position] = entry
        join.missing -= 1
        join.skipped |= cancelled
        if not join.missing:
            del self.joins[attempt_id]
            now = perf_counter()
            if 2 * (now - self._moved_at) > self._patience:  # slow is not stuck
                self._patience = min(2 * (now - self._moved_at), _MAX_PATIENCE_SECONDS)
            self._moved_at, self._stalled = now, 0.0
            Call(self.node, self.calls, join.heading, cast(list[Input], join.inputs), join.skipped)
        elif join.skipped:
            join.take_up()
        elif self._timer is None:
            self._moved_at, self._stalled = perf_counter(), 0.0
            self._patience, self._grace = _PATIENCE_SECONDS, _GRACE_SECONDS
            self._timer = self._resources.loop.call_later(self._patience, self._check_joins)

    def _check_joins(self) -> None:
        """Take up the inputs of joins that have stopped moving, as they may be holding back what those wait for."""
        holding = [join for join in self.joins.values() if any(entry and entry[1] for entry in join.inputs)]
        self._timer = self._resources.loop.call_later(self._patience, self._check_joins) if holding else None
        if perf_counter() - self._moved_at >= self._patience - 0.01:
            self._moved_at, held_up = perf_counter(), self._is_held_up() or self._has_run_out_of_grace()
            for join in holding:
                if held_up or not self._lacks_only_its_turn(join):
                    join.take_up()

    def _has_run_out_of_grace(self) -> bool:
        """A running call may be slow, or be waiting for later executions. Assume the second, ever more reluctantly."""
        self._stalled += self._patience
        if self._stalled < self._grace:
            return False
        self._grace *= _GRACE_FACTOR
        return True

    def _lacks_only_its_turn(self, join: Join) -> bool:
        """In a sequential graph, that is like waiting for a slot."""
        missing = [edge for edge, entry in zip(self.node.plan.inlets, join.inputs, strict=True) if entry is None]
        return all(edge.carries in (Carries.ORDER, Carries.TURN) for edge in missing)

    def cancel(self, attempt_id: int) -> None:
        if call := self.calls.get(attempt_id):
            call.cancel()
        elif join := self.joins.get(attempt_id):
            join.skipped = True
            join.take_up()

    def close(self) -> None:
        self.joins.clear()
        if self._timer is not None:
            self._timer.cancel()
        for call in list(self.calls.values()):
            call.cancel()
