"""Keeping one process's pool in step with the directory. It runs on the service loop, so users' loops may block."""

from __future__ import annotations

import contextlib
import itertools
import secrets
import weakref
from typing import Protocol

import anyio

from ..._interfaces import ActorRef, Gone
from ..._transport import service
from .directory import Report, Roster, confirm, exchange, leave

_PATIENCE_SECONDS = 10.0
"""How long a new copy waits for the directory, before it uses the members that it came with."""


class Followed(Protocol):
    def report(self, number: int) -> Report: ...

    def adopt(self, roster: Roster) -> None: ...

    def caught_up(self) -> None: ...


class Following:
    def __init__(self, pool: Followed, pool_id: str, directory: ActorRef) -> None:
        self.directory = directory
        self._pool = weakref.ref(pool)
        self._id = pool_id
        self._name = secrets.token_hex(8)
        self._question: anyio.CancelScope | None = None
        weakref.finalize(pool, self.report_again).atexit = False
        service.call_later(_PATIENCE_SECONDS, _catch_up, self._pool)
        service.start(self._follow())

    def report_again(self) -> None:
        """From any thread or finaliser."""
        service.post(service.loop(), self._end_question)

    def _end_question(self) -> None:
        if self._question is not None:
            self._question.cancel()

    async def _follow(self) -> None:
        try:
            with contextlib.suppress(Gone):  # its maker has gone, so the members stay as they are
                await self._exchange()
                await self.directory.ask(leave, self._id, self._name)
        finally:
            _catch_up(self._pool)

    async def _exchange(self) -> None:
        waits = False
        for number in itertools.count():
            if (report := self._report(number)) is None:
                return
            with anyio.CancelScope() as self._question:
                try:
                    # Only a short question is patient, as that kind keeps asking Ray how the actor is.
                    self._adopt(
                        await self.directory.ask(exchange, self._id, self._name, report, waits, patient=not waits)
                    )
                except Gone:
                    if not waits:
                        raise
                    waits = False
                else:
                    waits = True

    # None of these keeps the pool alive across a wait.

    def _report(self, number: int) -> Report | None:
        return pool.report(number) if (pool := self._pool()) else None

    def _adopt(self, roster: Roster) -> None:
        if pool := self._pool():
            pool.adopt(roster)
            pool.caught_up()

    async def confirm(self, roster: Roster, removed: str | None) -> None:
        with contextlib.suppress(Gone):
            await self.directory.ask(confirm, self._id, roster, removed, patient=True)


def _catch_up(reference: weakref.ref[Followed]) -> None:
    if pool := reference():
        pool.caught_up()
