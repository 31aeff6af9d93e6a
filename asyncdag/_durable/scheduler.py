"""`RunScheduler`, which keeps one graph's runs going in this process."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import logging
import random
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from .._engine.admission import Admission, Limits
from .._engine.dynamic.executor import DynamicExecutor
from .._errors import Error
from .._store.leases import Lease, LeaseLost
from .._store.store import Store, committer_of
from .._transport import service
from .._wire.failures import Failure
from . import tables
from .resident import ResidentRun
from .tables import PAGE, Claimed, ClaimRuns, Name, Poll, StartRun
from .watches import Watches

T = TypeVar("T")

_POLL_SECONDS = 0.1
_IDLE_SECONDS = 30.0
_MAX_WAITING = 500
"""A run that only waits leaves memory after `_IDLE_SECONDS`, or when this many others have begun to wait since."""
_MAX_UNREPLAYED_BYTES = 64 << 20
"""No run is claimed while the histories that have been read, and are yet to be replayed, take this much memory."""

logger = logging.getLogger("asyncdag")


class RunScheduler:
    """The runs of one name and version that this process holds. It lives on the loop that awaited `compile`."""

    loop: asyncio.AbstractEventLoop

    def __init__(
        self,
        store: Store,
        name: str,
        version: str,
        function: Callable[..., Any],
        executor: DynamicExecutor,
        limits: Limits,
    ) -> None:
        self.committer = committer_of(store)
        self._store = store  # A store that is dropped closes itself.
        self.name, self.version = name, version
        self.function = function
        self.executor = executor
        self.admission = Admission(name, limits)
        self.watches = Watches()
        self.cancelled_calls: set[tuple[str, int]] = set()
        """The calls whose tasks other code has cancelled once, each by its run's key and its step's number."""
        self.closed = False
        self._lease = Lease()
        self._random = random.Random()  # It is seeded by the system, and makes no system call afterwards.
        self._residents: dict[str, ResidentRun] = {}
        """By id."""
        self._waiting: dict[ResidentRun, float] = {}
        """The residents that only wait, and since when, longest first."""
        self._unreplayed: dict[ResidentRun, int] = {}
        """The claimed residents that have yet to catch up with their histories, and the sizes of those."""
        self._busy: set[ResidentRun] = set()
        """While the graph drains: the residents that have steps in flight."""
        self._poller: asyncio.Task[None] | None = None
        self._poked = asyncio.Event()
        self._has_backlog = False
        """Whether runs may be waiting in the store for a place here."""

    async def open(self) -> None:
        """Put the blocked runs back to be tried, and begin to poll."""
        self.loop = asyncio.get_running_loop()
        await self.committer.write(tables.unblock, (self.name, self.version), self._lease)
        self._poller = self.loop.create_task(self._poll(), name=f"runs of {self.name}", context=contextvars.Context())
        # A task that is cancelled before its first step runs no `finally` block.
        self._poller.add_done_callback(lambda _: self.close(), context=contextvars.Context())

    def at_home(self, coroutine: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """Return an awaitable, for any loop, that runs a coroutine on the scheduler's loop. Await it at once."""
        return coroutine if asyncio.get_running_loop() is self.loop else self._from_afar(coroutine)

    async def _from_afar(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Await a coroutine from another loop. If the scheduler's loop ends first, raise `GraphClosedError`."""
        try:
            future = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        except RuntimeError:
            coroutine.close()
            raise Failure.closed(self.name).error() from None
        try:
            return await service.wait(future)
        except concurrent.futures.CancelledError:
            raise Failure.closed(self.name).error() from None
        finally:
            future.cancel()
            del future  # Break a reference cycle: the future holds the exception, whose traceback holds this frame.

    def check_open(self) -> None:
        if self.closed or self.executor.closed:
            raise Failure.closed(self.name).error()

    def holds(self, id: str) -> bool:
        return id in self._residents

    def poke(self) -> None:
        """Poll at once. Any thread may call this."""
        service.post(self.loop, self._poked.set)

    # Starting runs

    async def start(
        self,
        id: str,
        digest: str,
        arguments: bytes,
        keep: float | None,
        *,
        has_place: bool,
        key: str | None = None,
        again: bool = False,
        parent: tuple[str, int] | None = None,
    ) -> None:
        """Store a run, unless it exists, and begin it here if there is a place. Cancelling this stops neither.

        With `has_place`, the caller has taken the place, and hands it over. With `again`, a run of this id that has
        failed or been cancelled is replaced.
        """
        found: Claimed | str | None = None
        while found is None:
            self.check_open()
            has_place, lease = has_place or self.admission.try_acquire(), self._current_lease()
            # Keys grow with time, so that new rows lie together in each index.
            row_key = key or f"{time.time_ns() // 1000:014x}{self._random.getrandbits(72):018x}"
            start = StartRun(
                row_key,
                Name(self.name, id),
                self.version,
                digest,
                arguments,
                keep,
                lease.id if has_place else None,
                again,
                parent,
            )
            write = self.committer.write(tables.start, start, lease)
            write.add_done_callback(functools.partial(self._on_started, lease, has_place))
            has_place = False
            with contextlib.suppress(LeaseLost):
                found = await asyncio.shield(write)
        if isinstance(found, str) and found != digest:
            raise ValueError(f"The run {id!r} of {self.name} exists, with other arguments. Choose another id.")

    def _on_started(self, lease: Lease, has_place: bool, write: asyncio.Future[Any]) -> None:
        if not has_place:
            self._has_backlog = True
        elif write.exception() is None and isinstance(run := write.result(), Claimed):
            self._settle(lease, run, True)
        else:
            self.admission.release()

    def _settle(self, lease: Lease, run: Claimed, has_place: bool) -> None:
        """Bring a run into memory, unless its lease has ended meanwhile."""
        if not self.closed and lease is self._current_lease():
            self._residents[run.id] = resident = ResidentRun(self, lease, run, has_place)
            if run.size:
                self._unreplayed[resident] = run.size
        elif has_place:
            self.admission.release()

    def _current_lease(self) -> Lease:
        """Return the lease. If it has been lost, first drop the runs that it covered, and take a new one."""
        if self._lease.is_over and not (self.closed or self.committer.closed):
            logger.warning(
                "This process was held up for longer than its lease on the store %s, so it gives up the %d runs of %s "
                "that it held. They go on from their stored histories.",
                self.committer.label,
                len(self._residents),
                self.name,
            )
            self._lease = Lease()
            for resident in list(self._residents.values()):
                resident.leave()
        return self._lease

    def forget(self, id: str) -> None:
        """Delete a run, or cancel it and have it deleted when it has ended. Any loop may call this."""
        self.committer.write(tables.forget, Name(self.name, id))
        if self.holds(id):
            self.poke()

    # Polling

    async def _poll(self) -> None:
        try:
            while not self.committer.closed:
                self._poked.clear()
                try:
                    await self._poll_once()
                except LeaseLost:
                    continue
                except Error:  # The store has been closed, or is damaged. The committer has logged that.
                    await asyncio.sleep(0 if self.committer.closed else self.committer.lease_seconds)
                    continue
                # Watched runs make a poll slower, so with very many of them it is made less often.
                pause = _POLL_SECONDS * min(max(1, len(self.watches.by_id) / 1000), 10)
                timer = self.loop.call_later(pause, self._poked.set)
                await self._poked.wait()
                timer.cancel()
        finally:
            self.close()

    async def _poll_once(self) -> None:
        lease, admission = self._current_lease(), self.admission
        self._evict(time.monotonic() - _IDLE_SECONDS)
        max_bytes = _MAX_UNREPLAYED_BYTES - sum(self._unreplayed.values())
        room = 0 if admission.draining or max_bytes <= 0 else max(0, min(admission.free, PAGE))
        watched = [id for id in self.watches.by_id if id not in self._residents]
        news = await self.committer.read(tables.poll, Poll(self.name, self.version, lease.id, room, watched))
        self.watches.compare(news.progress)
        for id, (key, messages) in news.messages.items():
            if (resident := self._residents.get(id)) is not None and resident.history_writer.key == key:
                resident.history_writer.receive(messages)
        self._has_backlog = len(news.due) == room
        if news.due:
            claimed = await self.committer.write(tables.claim, ClaimRuns(lease.id, news.due, max_bytes), lease)
            self._has_backlog |= len(claimed) < len(news.due)
            while claimed:  # The list is emptied, as it would keep the histories in memory after their replays.
                self._settle(lease, claimed.pop(0), admission.try_acquire())
        if news.any_expired:
            await self.committer.write(tables.expire, None)
        if news.any_expired or news.more_messages or len(news.due) == PAGE:
            self._poked.set()

    def _evict(self, before: float) -> None:
        """Release the runs that have waited since `before`, and any beyond the limit."""
        while self._waiting:
            resident, since = next(iter(self._waiting.items()))
            if since > before and len(self._waiting) <= _MAX_WAITING:
                return
            del self._waiting[resident]
            if resident.is_quiet:
                resident.leave(release=True)

    # What residents report

    def note_waiting(self, resident: ResidentRun, is_waiting: bool) -> None:
        self._waiting.pop(resident, None)
        if is_waiting:
            self._waiting[resident] = time.monotonic()
            self._evict(0)
            self._use_free_place()

    def note_caught_up(self, resident: ResidentRun) -> None:
        if self._unreplayed.pop(resident, 0):
            self._use_free_place()

    def note_quiet(self, resident: ResidentRun) -> None:
        self._busy.discard(resident)
        if self.admission.draining and not self._busy:
            service.resolve(self.admission.drained, None)

    def note_gone(self, resident: ResidentRun) -> None:
        self._residents.pop(resident.id, None)
        self._waiting.pop(resident, None)
        self._unreplayed.pop(resident, None)
        self.note_quiet(resident)
        self._use_free_place()

    def _use_free_place(self) -> None:
        if self._has_backlog and self.admission.free > 0:
            self._poked.set()

    # Closing

    async def drain(self) -> None:
        """Launch no more steps, and wait until those in flight have been stored."""
        if not self.admission.draining:
            self.admission.draining = True
            for resident in list(self._residents.values()):
                resident.begin_drain()
            self._busy = {resident for resident in self._residents.values() if not resident.is_quiet}
        if self._busy:
            await service.wait(self.admission.drained)

    def close(self) -> None:
        """Hand every run back."""
        if self.closed:
            return
        self.closed = True
        for resident in list(self._residents.values()):
            resident.leave()
        self.committer.end(self._lease)
        self.admission.close()
        for id in self.watches.by_id:
            self.watches.wake(id)
        if self._poller is not None:
            self._poller.cancel()
        self.function = self.check_open  # Drop the user's function, and the handles in its closure.

    def close_soon(self) -> None:
        """Do what `close` does, from any thread or finaliser."""
        if not (hasattr(self, "loop") and service.post(self.loop, self.close)):
            self.committer.end(self._lease)

    async def aclose(self) -> None:
        """Close, and wait until other processes can take the runs. If the store is away, the lease expires instead."""
        self.close()
        with contextlib.suppress(Error, TimeoutError):
            async with asyncio.timeout(self.committer.lease_seconds):
                await self.committer.flush()
        if self._poller is not None:
            await asyncio.wait([self._poller])
