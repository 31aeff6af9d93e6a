"""`Follower`, which keeps one process's view of a pool in step with the directory."""

from __future__ import annotations

import contextlib
import itertools
import secrets
import weakref
from typing import Protocol

import anyio

from .._interfaces import ActorRef, Gone
from .._transport import service
from .directory import FollowerReport, Membership, confirm, exchange, leave

_PATIENCE_SECONDS = 10.0
"""How long a new copy waits for the directory, before it uses the membership that it was pickled with."""


class FollowedPool(Protocol):
    """What a follower needs of its `Pool`, which documents the methods."""

    def report(self, number: int) -> FollowerReport: ...

    def adopt(self, membership: Membership) -> None: ...

    def caught_up(self) -> None: ...


class Follower:
    """Long-polls the directory for one pool, until the pool has been collected or the directory is gone.

    It runs on the service loop, so it goes on while users' loops are blocked. It refers to the pool only weakly.
    """

    def __init__(self, pool: FollowedPool, pool_id: str, directory: ActorRef) -> None:
        self.directory = directory
        self._pool = weakref.ref(pool)
        self._id = pool_id
        self._name = secrets.token_hex(8)
        self._poll: anyio.CancelScope | None = None
        weakref.finalize(pool, self.report_again).atexit = False
        service.call_later(_PATIENCE_SECONDS, _catch_up, self._pool)
        service.start(self._follow())

    def report_again(self) -> None:
        """Cancel the open poll, so that a new one brings a fresh report. Any thread or finaliser may call this."""
        service.post(service.loop(), self._end_poll)

    def _end_poll(self) -> None:
        if self._poll is not None:
            self._poll.cancel()

    async def _follow(self) -> None:
        try:
            with contextlib.suppress(Gone):  # The pool's maker has gone, so the members stay as they are.
                await self._exchange()
                await self.directory.ask(leave, self._id, self._name)
        finally:
            _catch_up(self._pool)

    async def _exchange(self) -> None:
        """Poll until the pool has been collected. Raise `Gone` if the directory is dead for good.

        The first poll is answered at once, and so is the first after the directory has died. The others are long polls.
        """
        waits = False
        for number in itertools.count():
            if (report := self._report(number)) is None:
                return
            with anyio.CancelScope() as self._poll:
                try:
                    # Only a short poll is `patient` and waits through restarts, because a patient control call keeps
                    # asking Ray for the actor's state.
                    self._adopt(
                        await self.directory.ask(exchange, self._id, self._name, report, waits, patient=not waits)
                    )
                except Gone:
                    if not waits:
                        raise
                    waits = False
                else:
                    waits = True

    # These are separate methods so that no local variable keeps the pool alive across an `await`.

    def _report(self, number: int) -> FollowerReport | None:
        return pool.report(number) if (pool := self._pool()) else None

    def _adopt(self, membership: Membership) -> None:
        if pool := self._pool():
            pool.adopt(membership)
            pool.caught_up()

    async def confirm(self, membership: Membership, removed: str | None) -> None:
        with contextlib.suppress(Gone):
            await self.directory.ask(confirm, self._id, membership, removed, patient=True)


def _catch_up(reference: weakref.ref[FollowedPool]) -> None:
    if pool := reference():
        pool.caught_up()
