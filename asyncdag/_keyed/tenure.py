"""`Tenure`, a host's right to serve keys: its lease, and its agreement with the other hosts on the layout."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time

from .._errors import Error
from .._runtime.resources import ActorIdentity
from .._store.committer import Committer
from .._store.leases import Lease, LeaseLost
from . import tables
from .protocol import NO_LAYOUT, Layout
from .residents import Residents

_POLL_SECONDS = {True: 1.0, False: 0.04}
"""How often the store is read, by whether the hosts have settled on a layout."""
GRACE_SECONDS = 2.0
"""For how long a call may go on once its key has moved. After that it is cancelled, and its caller sends it again."""

logger = logging.getLogger("asyncdag")


class Tenure:
    """Follows the stored layout, and says which keys this host may serve."""

    committer: Committer
    """It is set by `follow`, before any key is served."""

    def __init__(self, name: str, number: int, cluster: str, residents: Residents) -> None:
        self.lease = Lease()
        self.layout = NO_LAYOUT
        self.dead_actor = ""
        """An earlier actor that had this host's number, and that the backend has confirmed to be dead."""
        self.has_ended = False
        self._name, self._number, self._cluster, self._residents = name, number, cluster, residents
        self._adopted = NO_LAYOUT
        """The layout that this host's row in the store names."""
        self._trusted: list[Layout] = []
        """The latest layout that all hosts had adopted under this lease, and the layouts since. No other host can be
        serving a key that is this host's in all of them."""
        self._changed, self._prompted = asyncio.Event(), asyncio.Event()

    def serves(self, form: bytes) -> bool:
        for layout in self._trusted:
            if layout.host_of(form) != self._number:
                return False
        return bool(self._trusted) and self.lease.is_certain

    async def wait_to_serve(self, form: bytes) -> bool:
        """Wait until this host may serve a key. Return `False` if the key is another host's."""
        while not self.serves(form):
            if self.has_ended or (self.layout is not NO_LAYOUT and not self._owns(form)):
                self.prompt()  # The caller may know of a later layout.
                return False
            changed = self._changed
            if not (self._trusted and not self.lease.is_certain and await self.confirm()):
                await changed.wait()
        return True

    async def confirm(self) -> bool:
        """Ask the store whether the lease is still held, for a host that has been held up."""
        lease = self.lease
        try:
            while not lease.is_certain:
                await self.committer.confirm(lease)
        except Error:
            self.prompt()
            return False
        return True

    def prompt(self) -> None:
        """Have the store read now, and not at the next poll."""
        self._prompted.set()

    def _owns(self, form: bytes) -> bool:
        return self.layout.host_of(form) == self._number

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def follow(self, committer: Committer, actor: ActorIdentity, spare_at: int) -> None:
        """Keep this host in step with the stored layout. Return once the layout has no place for it.

        A host that was started ahead of a resize first waits for a later generation than `spare_at`.
        """
        self.committer = committer
        if spare_at:
            await self._stand_by(spare_at)
        settled_at = time.monotonic()
        while self.layout is NO_LAYOUT or self._number < self.layout.hosts:
            self._prompted.clear()
            try:
                await self._catch_up(actor)
            except LeaseLost:
                continue
            except Error:  # The committer has logged the reason.
                await asyncio.sleep(_POLL_SECONDS[True])
            if is_settled := self._trusted == [self.layout]:
                settled_at = time.monotonic()
            elif time.monotonic() > settled_at + 3 * committer.lease_seconds + GRACE_SECONDS:
                settled_at = time.monotonic()
                logger.warning(
                    "Host %d of %s waits for a host that still has a lease in the store %s. Only one cluster at a "
                    "time can serve keyed actors of one name.",
                    *(self._number, self._name, committer.label),
                )
            if self._number < self.layout.hosts:
                await self._pause(is_settled)

    async def _stand_by(self, generation: int) -> None:
        """Wait until the stored layout is later than a generation."""
        while True:
            self._prompted.clear()
            with contextlib.suppress(Error):  # The committer has logged the reason.
                if (await self.committer.read(tables.standing, self._name))[0].generation > generation:
                    return
            await self._pause(True)

    async def _pause(self, is_settled: bool) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS[is_settled]):
                await self._prompted.wait()

    async def _catch_up(self, actor: ActorIdentity) -> None:
        if self.lease.is_over:
            logger.warning(
                "Host %d of %s has lost its lease, so its running calls start again. It was paused, or a method held "
                "the GIL, for longer than open_store's lease.",
                *(self._number, self._name),
            )
            self._trusted, self._adopted = [], NO_LAYOUT
            await self._residents.give_up(lambda _: False, 0)
            self.lease = Lease()
        layout, adopted = await self.committer.read(tables.standing, self._name)
        if layout != self.layout:
            self.layout, self._trusted = layout, self._trusted and [*self._trusted, layout]
            self._announce()
            await self._residents.give_up(self._owns, GRACE_SECONDS)
        if self._adopted != layout:
            # This write follows those of the calls that were aborted, so the keys' next hosts see what they stored.
            holder = actor.id, actor.restarts, self.lease.id, self._cluster
            seat = tables.Seat(self._name, self._number, layout.generation, *holder)
            if await self.committer.write(tables.take_seat, (seat, self.dead_actor), self.lease):
                self._adopted = layout
                self.prompt()
        elif self._trusted != [layout] and set(adopted) == {layout.generation}:
            self._trusted = [layout]
            self._announce()

    def end(self) -> None:
        """Serve no further call. The calls that are running may still finish."""
        self.has_ended, self._trusted = True, []
        self._announce()
