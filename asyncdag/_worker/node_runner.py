"""`NodeRunner`, which collects a node's inputs for each attempt, and starts a call when they have all arrived.

An input is normally acknowledged only when its call starts, which gives backpressure. For a node with several inputs,
that can deadlock: the inputs that have arrived use up their senders' credit, and the missing inputs may depend on those
senders making progress. So if a node's joins stop completing, the node acknowledges the inputs that it holds.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from time import perf_counter

from .._plan.plan import Carries
from .._runtime.edges import Envelope
from .._runtime.streams import Inbox
from .._wire.messages import SKIP
from .bound_node import BoundNode
from .call import Call
from .call_base import Input

_PATIENCE_SECONDS, _MAX_PATIENCE_SECONDS = 1.0, 10.0
"""How long a node may go without completing a join before it acknowledges inputs: at first, and at most."""
_GRACE_SECONDS, _GRACE_FACTOR = 5.0, 4
"""The first delay of `_suspects_deadlock`, and the factor by which that delay grows."""


class Join:
    """The inputs that have arrived for one attempt's call, while others are still missing."""

    __slots__ = ("envelope", "inputs", "missing", "skipped")

    def __init__(self, count: int, envelope: Envelope) -> None:
        self.inputs: list[Input | None] = [None] * count
        self.missing = count
        self.envelope = envelope
        self.skipped = False

    def take_up(self) -> None:
        """Acknowledge the inputs that have arrived. If the call will be skipped, also release their values."""
        for position, entry in enumerate(self.inputs):
            if entry is not None:
                inlet, cost, payload = entry
                self.inputs[position] = inlet, 0, SKIP if self.skipped and type(payload) is not Inbox else payload
                inlet.take(cost)
                if type(payload) is Inbox:
                    payload.take_up(reading=False)


class NodeRunner:
    """Tracks the calls and the incomplete joins of one node."""

    def __init__(self, node: BoundNode, is_held_up: Callable[[], bool]) -> None:
        """`is_held_up` returns whether the actor is not busy, and so may be waiting for later executions."""
        self.node = node
        self.calls: dict[int, Call] = {}
        self.joins: dict[int, Join] = {}
        """Like `calls`, this is keyed by the attempt's id."""
        self._is_held_up = is_held_up
        self._resources = node.partition.resources
        self.arity = len(node.plan.inlets)
        self._patience = _PATIENCE_SECONDS
        self._timer: asyncio.TimerHandle | None = None
        self._moved_at = self._stalled = 0.0
        self._grace = _GRACE_SECONDS

    def join(self, attempt_id: int, envelope: Envelope, entry: Input, cancelled: bool) -> None:
        """Accept one input of a node that has several, and start the call if no more are missing."""
        inlet, _, _ = entry
        join = self.joins.get(attempt_id)
        if join is None:
            join = self.joins[attempt_id] = Join(self.arity, envelope)
        elif inlet.edge.carries is not Carries.TURN:
            # Ignore a turn edge's envelope: the previous execution sent it, and it does not describe this one.
            join.envelope = envelope
        join.inputs[inlet.position] = entry
        join.missing -= 1
        join.skipped |= cancelled
        if not join.missing:
            del self.joins[attempt_id]
            now = perf_counter()
            if 2 * (now - self._moved_at) > self._patience:  # The joins are slow but not stuck, so be more patient.
                self._patience = min(2 * (now - self._moved_at), _MAX_PATIENCE_SECONDS)
            self._moved_at, self._stalled = now, 0.0
            # No input is `None` any more, which the type checker cannot tell.
            Call(self.node, self.calls, join.envelope, join.inputs, join.skipped)  # type: ignore[arg-type]
        elif join.skipped:
            join.take_up()
        elif self._timer is None:
            self._moved_at, self._stalled = perf_counter(), 0.0
            self._patience, self._grace = _PATIENCE_SECONDS, _GRACE_SECONDS
            self._timer = self._resources.loop.call_later(self._patience, self._check_joins)

    def _check_joins(self) -> None:
        """If no join has completed for a while, acknowledge the waiting inputs, so that their senders can continue."""
        holding = [join for join in self.joins.values() if any(entry and entry[1] for entry in join.inputs)]
        self._timer = self._resources.loop.call_later(self._patience, self._check_joins) if holding else None
        if perf_counter() - self._moved_at >= self._patience - 0.01:
            self._moved_at, held_up = perf_counter(), self._is_held_up() or self._suspects_deadlock()
            for join in holding:
                if held_up or not self._lacks_only_ordering_edges(join):
                    join.take_up()

    def _suspects_deadlock(self) -> bool:
        """Return whether to assume that the actor's running call is waiting for later executions, not merely slow.

        This is true after a stall of 5 s, and the threshold is four times as long each further time.
        """
        self._stalled += self._patience
        if self._stalled < self._grace:
            return False
        self._grace *= _GRACE_FACTOR
        return True

    def _lacks_only_ordering_edges(self, join: Join) -> bool:
        """Return whether a join waits only for earlier calls of a sequential graph to end.

        That is like waiting for a slot, so the join should keep applying backpressure.
        """
        missing = [edge for edge, entry in zip(self.node.plan.inlets, join.inputs, strict=True) if entry is None]
        return all(edge.carries in (Carries.ORDER, Carries.TURN) for edge in missing)

    def cancel(self, attempt_id: int) -> None:
        if call := self.calls.get(attempt_id):
            call.cancel()
        elif join := self.joins.get(attempt_id):
            join.skipped = True
            join.take_up()

    def forget(self, attempt_id: int) -> None:
        """Drop an attempt that has moved to another replica, without sending anything along the node's edges."""
        self.cancel(attempt_id)
        self.joins.pop(attempt_id, None)
        if call := self.calls.pop(attempt_id, None):
            call.detach()

    def close(self) -> None:
        self.joins.clear()
        if self._timer is not None:
            self._timer.cancel()
        for call in list(self.calls.values()):
            call.cancel()
