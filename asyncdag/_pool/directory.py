"""The directory: the actor through which a pool's maker and its copies keep the same membership.

A process starts one directory for all of its pools, when it first pickles a pool. Every process that has the pool
long-polls the directory with `exchange`. Each poll brings the process's own membership, so the maker's poll is what
publishes a change. The directory has no state that the polls do not bring again, so it can be restarted.

The polls of the copies also bring their demand, and the maker's poll is answered whenever the total changes.

`exchange`, `confirm`, `has_maker` and `leave` run in the directory's process, as control calls.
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

from .._interfaces import ActorConfig, ActorRef, Backend
from .._parts import ProcessPart, parts
from .._plan.specs import describe_class
from .._transport import settings
from .._wire.failures import Failure
from .._wire.values import capture
from .._worker.actor_process import ActorProcess

SILENCE_SECONDS = 5.0
"""A process that has had no poll open for this long is forgotten, so that `confirm` does not wait for it."""
_IDLE_SECONDS, _BUSY_SECONDS = 30.0, 1.0
"""How long a poll stays open. The shorter time is for a process that reports a draining member or some demand. The
maker acts on such a report, so the directory must soon notice if the process dies."""


class Membership(NamedTuple):
    """A pool's serving replicas. The version counts the changes that the maker has made."""

    version: int
    refs: Sequence[ActorRef]
    is_sticky: bool = False
    """Whether the pool has sticky broadcasts, so that a restarted replica must wait for them."""
    is_autoscaled: bool = False
    """Whether an autoscaler starts a replica when the pool has none."""
    start_failure: Failure | None = None
    """Why the autoscaler cannot start a replica, while it is backing off."""


class Copies(NamedTuple):
    """What a pool's maker knows of the other processes that have the pool."""

    exist: bool = False
    demand: float = 0.0


class SubscriberReport(NamedTuple):
    """What a process tells the directory in each poll."""

    number: int
    """Counts the subscriber's polls, so that a report which arrives late does not replace a newer one."""
    membership: Membership
    draining: frozenset[str]
    """The actor ids of the removed members on which the process still has work."""
    demand: float = 0.0
    """From a copy of an autoscaled pool: its `Demand`."""
    copies: Copies | None = None
    """From the maker: the `Copies` that the directory last gave it. From a copy: `None`."""


@dataclass
class _SubscriberEntry:
    """What the directory knows about one process that follows a pool."""

    report: SubscriberReport
    open_polls: int = 0
    seen_at: float = field(default_factory=time.monotonic)


class _PoolEntry:
    """What the directory knows about one pool: its newest membership, and its subscribers by name."""

    def __init__(self, membership: Membership) -> None:
        self.membership = membership
        self.subscribers: dict[str, _SubscriberEntry] = {}
        self.born = time.monotonic()
        self.has_maker: bool | None = None
        """Whether the maker still has the pool. It is `None` until the maker has polled or left."""
        self._changed = asyncio.Event()

    def copies(self) -> Copies:
        reports = [subscriber.report for subscriber in self.subscribers.values() if subscriber.report.copies is None]
        return Copies(bool(reports), sum(report.demand for report in reports))

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def wait(self, condition: Callable[[], bool], seconds: float) -> None:
        """Wait until `condition` holds, testing it at each `notify`, but for no longer than `seconds`."""
        with anyio.move_on_after(seconds):
            while not condition():
                await self._changed.wait()


class _PoolTable(ProcessPart):
    """All the state of the directory's process: an entry for each pool."""

    def __init__(self) -> None:
        self.born = time.monotonic()
        self._by_pool: dict[str, _PoolEntry] = {}

    def of(self, pool: str, membership: Membership) -> _PoolEntry:
        """Return a pool's entry, first making it or updating it from `membership` if need be."""
        self.prune()
        entry = self._by_pool.setdefault(pool, _PoolEntry(membership))
        if membership.version > entry.membership.version:
            entry.membership = membership
            entry.notify()
        return entry

    def has_maker(self, pool: str) -> bool:
        """Return whether a pool's maker has it. A maker that has not been heard from yet has some time to poll."""
        entry = self._by_pool.get(pool)
        if entry is not None and entry.has_maker is not None:
            return entry.has_maker
        return time.monotonic() < (entry or self).born + 2 * SILENCE_SECONDS

    def leave(self, pool: str, name: str) -> None:
        if entry := self._by_pool.get(pool):
            if (subscriber := entry.subscribers.pop(name, None)) and subscriber.report.copies is not None:
                entry.has_maker = False
            entry.notify()
        self.prune()

    def prune(self) -> None:
        """Forget the silent subscribers, and then each pool that has none, since its entry keeps its actors alive."""
        since = time.monotonic() - SILENCE_SECONDS
        for pool, entry in list(self._by_pool.items()):
            subscribers = entry.subscribers.items()
            entry.subscribers = {name: one for name, one in subscribers if one.open_polls or one.seen_at > since}
            if not entry.subscribers:
                del self._by_pool[pool]


async def exchange(
    process: object, pool: str, name: str, report: SubscriberReport, waits: bool
) -> tuple[Membership, Copies]:
    """Record the report of the subscriber `name`, and return the pool's newest membership and the state of its copies.

    With `waits` this is a long poll. It returns when there is news for the subscriber, when the same subscriber polls
    again or leaves, or after a timeout.
    """
    entry = parts[_PoolTable].of(pool, report.membership)
    subscriber = entry.subscribers.setdefault(name, _SubscriberEntry(report))
    if report.number >= subscriber.report.number:
        subscriber.report = report
        entry.notify()
    if report.copies is not None and entry.has_maker is None:
        entry.has_maker = True

    def has_news() -> bool:
        superseded = subscriber.report is not report or entry.subscribers.get(name) is not subscriber
        is_behind = entry.membership.version > report.membership.version
        return superseded or not waits or is_behind or (report.copies is not None and report.copies != entry.copies())

    subscriber.open_polls += 1
    try:
        is_busy = report.draining or report.demand or (report.copies and report.copies.demand)
        await entry.wait(has_news, _BUSY_SECONDS if is_busy else _IDLE_SECONDS)
    finally:
        subscriber.open_polls -= 1
        subscriber.seen_at = time.monotonic()
    return entry.membership, entry.copies()


async def confirm(process: ActorProcess, pool: str, membership: Membership, removed: str | None) -> None:
    """Return when every subscriber that is not silent has this membership, and no more work on the `removed` actor."""
    table = parts[_PoolTable]

    def is_confirmed() -> bool:
        reports = [subscriber.report for subscriber in entry.subscribers.values()]
        return all(
            report.membership.version >= membership.version and removed not in report.draining for report in reports
        )

    rejoined_at = table.born + SILENCE_SECONDS
    # The directory has just restarted, so give its subscribers time to find it again.
    if time.monotonic() < rejoined_at and await process.ref.restarts():
        await anyio.sleep(max(rejoined_at - time.monotonic(), 0))
    entry = table.of(pool, membership)
    while not is_confirmed():
        await entry.wait(is_confirmed, _BUSY_SECONDS)
        entry = table.of(pool, membership)


async def has_maker(process: object, pool: str) -> bool:
    """Return whether the maker still has the pool. Its process is alive, since the directory ends with it."""
    return parts[_PoolTable].has_maker(pool)


async def leave(process: object, pool: str, name: str) -> None:
    parts[_PoolTable].leave(pool, name)


class PoolDirectory:
    """The directory's actor class. It has no methods to call, because every request is a control call."""

    def lifespan(self, group: str | None) -> contextlib.AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()


class Directories:
    """Starts the session's directory when it is needed. The actor ends when no pool in any process refers to it."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._lock = threading.RLock()
        self._ref: Callable[[], ActorRef | None] = lambda: None

    def own(self) -> ActorRef:
        """Return the session's directory, starting one if there is none. This may block."""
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
