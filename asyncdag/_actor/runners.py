"""Gathering a node's inputs, attempt by attempt, and starting a call for each full set."""

from __future__ import annotations

import asyncio
from time import perf_counter

from .._codec.payloads import Payload
from .._protocol.messages import SKIP, Put, Stopping
from .calls import Call, Input
from .edges import Inlet
from .nodes import BoundNode
from .streams import Inbox

_PATIENCE_SECONDS, _MAX_PATIENCE_SECONDS = 1.0, 10.0


class Join:
    """The inputs that have arrived for a call that needs more."""

    __slots__ = ("inputs", "missing", "put", "skipped")

    def __init__(self, count: int, put: Put) -> None:
        self.inputs: list[Input | None] = [None] * count
        self.missing = count
        self.put = put
        self.skipped = False

    def take_up(self, drop: bool) -> None:
        """Acknowledge what it holds. If the call will not run, `drop` lets go of the values too."""
        for position, entry in enumerate(self.inputs):
            if entry is not None:
                inlet, cost, payload = entry
                self.inputs[position] = inlet, 0, SKIP if drop and type(payload) is not Inbox else payload
                inlet.take(cost)
        if drop:
            self.put = self.put._replace(payload=None)


class NodeRunner:
    def __init__(self, node: BoundNode, ordered: bool) -> None:
        self.node = node
        self.calls: dict[int, Call] = {}
        self.joins: dict[int, Join] = {}
        """Both by attempt."""
        self._resources = node.site.resources
        self._arity = len(node.plan.inlets)
        # In a sequential graph it is usual to wait for a turn, and seldom a sign of being stuck.
        self._patience = self._least_patience = _MAX_PATIENCE_SECONDS if ordered else _PATIENCE_SECONDS
        self._timer: asyncio.TimerHandle | None = None
        self._moved_at = 0.0

    def receive(self, put: Put, inlet: Inlet, payload: Payload | Inbox, cancelled: bool) -> None:
        inputs: list[Input] = [(inlet, put.cost, payload)]
        cancelled = cancelled or payload is SKIP
        if self._arity > 1:
            join = self._join(put, inputs[0], cancelled)
            if join.missing:
                return
            put, inputs, cancelled = join.put, join.inputs, join.skipped  # type: ignore[assignment]
        resources = self._resources
        if resources.stopping and not cancelled and (resources.leaving or inlet.link is not resources.hub.itself):
            site, cancelled = self.node.site, True
            site.link.send(Stopping(site.caller_port, site.port, put.attempt_id, False, "it was stopped"))
        Call(self.node, self.calls, put, inputs, cancelled)

    def _join(self, put: Put, entry: Input, cancelled: bool) -> Join:
        join = self.joins.get(put.attempt_id)
        if join is None:
            join = self.joins[put.attempt_id] = Join(self._arity, put)
        elif put.context is not None:  # a turn brings none
            join.put = put
        join.inputs[entry[0].position] = entry
        join.missing -= 1
        if not join.missing:
            del self.joins[put.attempt_id]
            join.skipped |= cancelled
            now = perf_counter()
            if 2 * (now - self._moved_at) > self._patience:  # slow is not stuck
                self._patience = min(2 * (now - self._moved_at), _MAX_PATIENCE_SECONDS)
            self._moved_at = now
            return join
        if cancelled or join.skipped:
            join.skipped = True
            join.take_up(drop=True)
        if self._timer is None:
            self._moved_at, self._patience = perf_counter(), self._least_patience
            self._timer = self._resources.loop.call_later(self._patience, self._check_joins)
        return join

    def _check_joins(self) -> None:
        """Take up the inputs of joins that have stopped moving, as they may be holding back what those wait for."""
        self._timer = self._resources.loop.call_later(self._patience, self._check_joins) if self.joins else None
        if perf_counter() - self._moved_at >= self._patience - 0.01:
            self._moved_at = perf_counter()
            for join in list(self.joins.values()):
                join.take_up(drop=False)

    def cancel(self, attempt_id: int) -> None:
        if call := self.calls.get(attempt_id):
            call.cancel()
        elif join := self.joins.get(attempt_id):
            join.skipped = True
            join.take_up(drop=True)

    def close(self) -> None:
        self.joins.clear()
        if self._timer is not None:
            self._timer.cancel()
        for call in list(self.calls.values()):
            call.cancel()
