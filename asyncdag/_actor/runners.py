"""A stage: one step of a share, with the calls and the half-gathered inputs that it has now."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from .._codec.payloads import Parcel
from .._graph.plans import Carries, Step
from .._graph.templates import Slot
from .._interfaces import Payload
from .._transport.links import Link
from .edges import Inlet, Outlet

if TYPE_CHECKING:
    from .calls import Call
    from .sites import Share

_PATIENCE_SECONDS, _MAX_PATIENCE_SECONDS = 1.0, 10.0


class Join:
    """The inputs that have arrived for a call that needs more."""

    __slots__ = ("details", "inputs", "missing", "skipped")

    def __init__(self, count: int) -> None:
        self.inputs: list[Payload] = [NotImplemented] * count
        self.missing = count
        self.details: Payload = None
        self.skipped = False


class Stage:
    """A step, ready to run."""

    def __init__(self, share: Share, step: Step, links: dict[int, Link]) -> None:
        self.share = share
        self.host = host = share.host
        self.step = step
        self.name = step.name
        self.result_name = f"The result of {step.name}"
        self.keeps = share.keeps
        self.tally = share.record.tallies[step.id]
        self.method = getattr(host.instance, step.method) if isinstance(step.method, str) else step.method
        self.batcher = host.batcher(step) if step.batching else None
        self.edges = step.outlets
        self.inlets = [Inlet(edge, position, share.base) for position, edge in enumerate(step.inlets)]
        self.outlets: list[Outlet] = [Outlet(edge, links[edge.target_site], share.base) for edge in step.outlets]
        self.handed_within = None if step.copy else step.site
        self.arity = len(step.inlets)
        self.takes = sum(bool(edge.parts) for edge in step.inlets)
        self.calls: dict[int, Call] = {}
        self.joins: dict[int, Join] = {}

        # What lets most calls skip most of the work.
        in_order = step.args == tuple(Slot(position, 0) for position in range(self.takes))
        self.plain = in_order and not (step.kwargs or step.streams or step.batching)
        self.ordinary = all(edge.carries in (Carries.VALUE, Carries.SIGNAL) for edge in step.outlets)
        self.ordinary &= not step.streams
        self.lone = self.arity == 1 and step.inlets[0].carries is not Carries.STREAM
        only = self.outlets[0]
        whole = self.ordinary and len(self.outlets) == 1 and only.edge.parts == ((),) and step.copy
        self.sole_outlet = only if whole and not share.keeps else None
        self.fed_specially = False
        self.queues = self.batcher is not None
        self.quick = False

        self._stall: asyncio.TimerHandle | None = None
        self._patience = _PATIENCE_SECONDS
        self._moved_at = 0.0

    def watch_joins(self, moved: bool) -> None:
        """Pay for the large values in joins that have stopped moving, as they may hold back what they wait for."""
        now = self.host.loop.time()
        if self._stall is None:
            self._moved_at = now
            self._stall = self.host.loop.call_later(self._patience, self._check_joins)
        elif moved:
            # Slow is not stuck.
            self._patience = min(max(self._patience, 2 * (now - self._moved_at)), _MAX_PATIENCE_SECONDS)
            self._moved_at = now

    def _check_joins(self) -> None:
        loop = self.host.loop
        if loop.time() - self._moved_at >= self._patience - 0.01:
            self._moved_at = loop.time()
            for join in self.joins.values():
                for inlet, payload in zip(self.inlets, join.inputs, strict=True):
                    if type(payload) is Parcel:
                        inlet.pay(payload)
        self._stall = loop.call_later(self._patience, self._check_joins) if self.joins else None
        if not self.joins:
            self._patience = _PATIENCE_SECONDS

    def close(self) -> None:
        self.joins.clear()
        if self._stall is not None:
            self._stall.cancel()
            self._stall = None
        for call in list(self.calls.values()):
            call.cancel()
