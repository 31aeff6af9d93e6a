"""`StickyLog`, the maker's record of a pool's sticky broadcasts, and `StickyKeeper`, which repeats them on a replica.

A keeper holds a link to its replica, and so learns of a restart as soon as any caller does. It repeats the broadcasts
on the new incarnation, and then opens that incarnation's gate (see `gate.py`). The log's entries are changed and read
only on the background loop, where the keepers run, so a keeper cannot miss a broadcast that is made meanwhile.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import logging
import weakref
from collections.abc import Collection
from typing import Protocol

from .._engine.deployments.endpoint import Endpoint
from .._interfaces import Gone
from .._runtime.limiter import Limiter
from .._transport import service
from .._transport.hub import current_hub
from .._transport.link import Link
from .._wire.failures import Cause, Failure
from .gate import open_gate

_MAX_DEATHS = 5
"""How many times in a row a replica may die while a broadcast is repeated, before that broadcast gets the blame."""
_REDIAL_SECONDS = 0.1

logger = logging.getLogger("asyncdag")


class StickyCall(Protocol):
    """One sticky broadcast, with its arguments captured."""

    name: str

    async def repeat(self, replica: Endpoint) -> Failure | None:
        """Call the method on one replica, and return the failure if the call fails."""


class StickyLog:
    """The latest sticky broadcast of each method of one pool, and a keeper for each of the pool's replicas."""

    def __init__(self, pool: str) -> None:
        self.pool = pool
        self.calls: dict[str, StickyCall] = {}
        """By the method's name, in the order in which the broadcasts were made."""
        self.keepers: dict[str, StickyKeeper] = {}
        """By actor id. The pool's lock guards changes."""
        self.is_known_everywhere = False
        """Whether every copy of the pool has heard that it has sticky broadcasts, and so has put up its gates."""
        self.broadcasting = Limiter(1)
        """Held throughout a broadcast, so that all the replicas get the broadcasts in the same order."""

    def keep(self, replica: Endpoint, *, on_trial: bool) -> StickyKeeper:
        """Return a replica's keeper, starting one if need be. `on_trial` says that the replica is only being added."""
        if (keeper := self.keepers.get(replica.ref.id)) is None or keeper.ended.done():
            keeper = self.keepers[replica.ref.id] = StickyKeeper(self, replica, on_trial)
        return keeper

    def release(self, actor: str) -> None:
        if keeper := self.keepers.pop(actor, None):
            keeper.close()

    def close(self) -> None:
        for actor in list(self.keepers):
            self.release(actor)

    async def add(self, call: StickyCall, incarnations: Collection[str]) -> None:
        """Record a broadcast that has succeeded on these incarnations.

        Return once every replica whose gate is open has had the broadcast.
        """
        await service.wait(service.spawn(self._add(call, incarnations), on=service.Background))

    async def _add(self, call: StickyCall, incarnations: Collection[str]) -> None:
        self.calls.pop(call.name, None)
        self.calls[call.name] = call
        for keeper in list(self.keepers.values()):
            keeper.note_broadcast(call, incarnations)
        await self._wait_for_keepers()

    async def settled(self) -> None:
        """Wait until no replica that takes work lacks a broadcast. That can happen after a cancelled `add`."""
        await service.wait(service.spawn(self._wait_for_keepers(), on=service.Background))

    async def _wait_for_keepers(self) -> None:
        for keeper in list(self.keepers.values()):
            await keeper.up_to_date.wait()


class StickyKeeper:
    """Makes sure that each incarnation of one replica gets the log's broadcasts before it gets any other work."""

    def __init__(self, log: StickyLog, replica: Endpoint, on_trial: bool) -> None:
        self.on_trial = on_trial
        """Whether the replica is being added, and has yet to get the broadcasts. If one fails, it is not killed."""
        self.admitted: concurrent.futures.Future[Failure | None] = concurrent.futures.Future()
        """Gives `None` once the replica has had the broadcasts for the first time, or else the reason why it cannot."""
        self.up_to_date = asyncio.Event()
        """Clear only while an incarnation whose gate may be open lacks a broadcast."""
        self.up_to_date.set()
        self._log = log
        self._replica = weakref.ref(replica)
        self._ungated = Endpoint(replica.ref.weak())
        """A private endpoint for the same actor, which no gate holds back."""
        self._incarnation = ""
        self._has_had: dict[str, tuple[StickyCall, Collection[str]]] = {}
        """By the method's name: the latest broadcast that the replica may have had, and the incarnations that had
        it."""
        self._is_open = False
        self._deaths = 0
        self._woken = asyncio.Event()
        self.ended = service.spawn(self._run(), on=service.Background)

    def close(self) -> None:
        """End the keeper, once no `.remote()` call of this process can be waiting at the replica's gate."""
        service.start(self._ungated.ref.finish_submitted()).add_done_callback(lambda _: self.ended.cancel())

    def note_broadcast(self, call: StickyCall, incarnations: Collection[str]) -> None:
        self._has_had[call.name] = call, incarnations
        if self._is_open and self._lacks(call):
            self.up_to_date.clear()
            self._woken.set()

    def _lacks(self, call: StickyCall) -> bool:
        latest, incarnations = self._has_had.get(call.name, (None, ()))
        return latest is not call or self._incarnation not in incarnations

    async def _run(self) -> None:
        hub, failure = current_hub(), None
        try:
            while failure is None and self._ungated.death is None and not hub.closed:
                reached = concurrent.futures.Future[Link | Failure]()
                self._ungated.reach(hub, None, reached.set_result)
                if isinstance(link := await service.wait(reached), Failure):
                    await asyncio.sleep(_REDIAL_SECONDS)
                else:
                    failure = await self._serve(link)
            if failure is not None:
                await self._give_up(failure)
        finally:
            self._is_open = False
            self.up_to_date.set()
            service.resolve(self.admitted, failure or self._ungated.death)

    async def _serve(self, link: Link) -> Failure | None:
        """Keep an incarnation up to date until the link to it is lost. Return a failure if the replica is unusable."""
        assert link.address is not None
        self._incarnation = link.address.incarnation
        link.on_lost[self] = lambda _: self._woken.set()
        try:
            if (failure := await self._repeat_while_open(link)) is not None:
                return failure
        finally:
            link.on_lost.pop(self, None)
        if not current_hub().closed:
            await service.wait(service.spawn(self._ungated.diagnose(link.address)))
        if self._ungated.has_outlived(link.address):
            self._is_open = False
            self.up_to_date.set()
        return None

    async def _repeat_while_open(self, link: Link) -> Failure | None:
        must_open = True
        while link.open:
            self._woken.clear()
            if call := next(filter(self._lacks, self._log.calls.values()), None):
                if (failure := await call.repeat(self._ungated)) is not None:
                    self._deaths += 1
                    is_final = failure.cause is Cause.RAISED or self._deaths >= _MAX_DEATHS
                    return self._explain(call, failure) if is_final else None
                if self._log.calls[call.name] is call:
                    self._has_had[call.name] = call, {self._incarnation}
            elif must_open:
                self._is_open, self._deaths, self.on_trial, must_open = True, 0, False, False
                self.up_to_date.set()
                service.resolve(self.admitted, None)
                try:
                    await self._ungated.ref.ask(open_gate, self._log.pool, self._incarnation)
                except Gone:
                    break
            else:
                self.up_to_date.set()
                await self._woken.wait()
        return None

    def _explain(self, call: StickyCall, failure: Failure) -> Failure:
        actor = self._ungated.spec.name
        if failure.exception is None:
            return Failure.died(actor, f"it cannot get the sticky broadcast of {call.name} ({failure.message})")
        return Failure.died_of(actor, failure._replace(message=f"the sticky broadcast of {call.name}"))

    async def _give_up(self, failure: Failure) -> None:
        """Kill a replica that cannot get the broadcasts, so that every process takes it for dead."""
        if not self.on_trial:
            logger.error("A replica is killed. %s\n%s", failure.message, failure.traceback)
            if replica := self._replica():
                replica.mark_dead(failure)
            await service.blocking(self._ungated.ref.kill, False)
