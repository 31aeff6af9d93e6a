"""The actor through which a pool's maker and its copies find each other. It is started when a pool is first pickled.

Each of those processes keeps a question open there, which says what it knows and is answered when there is news. The
directory has no state that they do not bring again after a restart.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import anyio

from ..._codec.values import capture
from ..._graph.specs import describe_class
from ..._interfaces import ActorConfig, ActorRef, Backend
from ..._parts import ProcessPart, parts
from ..._transport import settings

SILENCE_SECONDS = 5.0
"""A process that has had no question open for this long is not waited for."""
_IDLE_SECONDS, _DRAINING_SECONDS = 30.0, 1.0
"""How long a question stays open. One from a process that is being waited for has to show soon that it still lives."""
_REJOIN_SECONDS = 1.0


class Roster(NamedTuple):
    version: int
    refs: Sequence[ActorRef]


class Report(NamedTuple):
    number: int
    roster: Roster
    draining: frozenset[str]
    """The former members on which the process still has work."""


@dataclass
class _Follower:
    report: Report
    questions: int = 0
    seen_at: float = field(default_factory=time.monotonic)


class _Board:
    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.followers: dict[str, _Follower] = {}
        self._changed = asyncio.Event()

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def wait(self, condition: Callable[[], bool], seconds: float) -> None:
        with anyio.move_on_after(seconds):
            while not condition():
                await self._changed.wait()


class _Boards(ProcessPart):
    def __init__(self) -> None:
        self.born = time.monotonic()
        self._by_pool: dict[str, _Board] = {}

    def of(self, pool: str, roster: Roster) -> _Board:
        self.sweep()
        board = self._by_pool.setdefault(pool, _Board(roster))
        if roster.version > board.roster.version:
            board.roster = roster
            board.notify()
        return board

    def leave(self, pool: str, name: str) -> None:
        if board := self._by_pool.get(pool):
            board.followers.pop(name, None)
            board.notify()
        self.sweep()

    def sweep(self) -> None:
        """Forget the silent, and the pools that nobody follows, as their boards keep actors alive."""
        since = time.monotonic() - SILENCE_SECONDS
        for pool, board in list(self._by_pool.items()):
            board.followers = {name: f for name, f in board.followers.items() if f.questions or f.seen_at > since}
            if not board.followers:
                del self._by_pool[pool]


async def exchange(process: object, pool: str, name: str, report: Report, waits: bool) -> Roster:
    """Take a process's report, and return the newest roster: if it `waits`, once that is newer than its own."""
    board = parts[_Boards].of(pool, report.roster)
    follower = board.followers.setdefault(name, _Follower(report))
    if report.number >= follower.report.number:
        follower.report = report
        board.notify()

    def has_news() -> bool:
        superseded = follower.report is not report or board.followers.get(name) is not follower
        return superseded or not waits or board.roster.version > report.roster.version

    follower.questions += 1
    try:
        await board.wait(has_news, _DRAINING_SECONDS if report.draining else _IDLE_SECONDS)
    finally:
        follower.questions -= 1
        follower.seen_at = time.monotonic()
    return board.roster


async def confirm(process: object, pool: str, roster: Roster, removed: str | None) -> None:
    """Return when every process that is not silent has this roster, and no more work on the `removed` actor."""
    boards = parts[_Boards]

    def is_confirmed() -> bool:
        reports = [follower.report for follower in board.followers.values()]
        return all(report.roster.version >= roster.version and removed not in report.draining for report in reports)

    await anyio.sleep(max(boards.born + _REJOIN_SECONDS - time.monotonic(), 0))  # this may be a restart
    board = boards.of(pool, roster)
    while not is_confirmed():
        await board.wait(is_confirmed, _DRAINING_SECONDS)
        board = boards.of(pool, roster)


async def leave(process: object, pool: str, name: str) -> None:
    parts[_Boards].leave(pool, name)


class PoolDirectory:
    """It has no methods: all questions come through the backend."""

    def lifespan(self, group: str | None) -> contextlib.AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()


class Directories:
    """A session's own. It ends when no pool refers to it, in any process."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._lock = threading.RLock()
        self._ref: Callable[[], ActorRef | None] = lambda: None

    def own(self) -> ActorRef:
        """It may block."""
        with self._lock:
            if (ref := self._ref()) is None:
                spec = describe_class(PoolDirectory, {None: 1}, restarts=True)
                config = ActorConfig(spec, capture((PoolDirectory, (), {})), settings.exported(), id)
                ref = self._backend.spawn(config, {"max_restarts": -1, **self._backend.nearby()})
                self._ref = weakref.ref(ref)
            return ref

    def close(self) -> None:
        if (ref := self._ref()) is not None:
            ref.kill(restart=False)
