"""`Committer`, the thread that runs a store's operations, many in one transaction."""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeAlias, TypeVar

from .._errors import Error
from .._transport import service
from .._transport.hub import stop_polling
from . import leases
from .database import Database
from .leases import Lease, LeaseLost

T = TypeVar("T")
U = TypeVar("U")

_RENEWALS = 4
"""How often an idle committer renews its leases, and looks for expired ones, in the time that a lease lasts."""
_UNSYNCED_SECONDS = 0.01
"""How long a commit that has not waited for the disk may go without one that does."""
_FIRST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 1.0
_REMINDER_SECONDS = 60.0

logger = logging.getLogger("asyncdag")

_Answer: TypeAlias = "asyncio.Future[Any] | Callable[[], object]"


class _Operation(NamedTuple):
    function: Callable[..., Any]
    argument: Any
    writes: bool
    lease: Lease | None
    answer: _Answer | None = None
    loop: asyncio.AbstractEventLoop | None = None
    """The loop on which to give the `answer`."""
    sync: bool = True


class Committer:
    """Owns a connection, and keeps some leases alive. Any loop may call its methods."""

    def __init__(self, database: Database, lease_seconds: float, create: bool) -> None:
        self.label, self.location = database.label, database.location
        self.lease_seconds = lease_seconds
        self.closed = False
        self.opened: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.finished: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._database = database
        self._queue: SimpleQueue[_Operation | None] = SimpleQueue()
        """The operations that are waiting. `None` is the last entry, and ends the thread."""
        self._lock = threading.RLock()
        self._leases: list[Lease] = []
        self._next_renewal = 0.0
        """When to renew the leases, and look for expired ones, by the monotonic clock."""
        self._sync_by = math.inf
        """If the latest commit has not waited for the disk: when to renew the leases early, in a commit that does."""
        self._grace_until = 0.0
        """After an outage every lease has expired, so the other processes get until this time to renew theirs."""
        threading.Thread(target=self._main, args=(create,), name="asyncdag store", daemon=True).start()

    def read(self, function: Callable[[Database, T], U], argument: T) -> asyncio.Future[U]:
        """Call a function that only reads. It sees every write that was asked for earlier."""
        return self._submit(function, argument, False, None)

    def write(
        self, function: Callable[[Database, list[T]], Sequence[U]], item: T, lease: Lease | None = None
    ) -> asyncio.Future[U]:
        """Write an item, and return a future for its result once that is on disk. Cancelling it undoes nothing.

        `function` gets all of a transaction's items for it, in order, and returns a result for each. It may be called
        again if the transaction fails. If `lease` has ended, the item is left out and the future raises `LeaseLost`.

        Items for different functions have no order within a transaction. If one must follow another, await the first.
        """
        return self._submit(function, item, True, lease)

    def write_then(
        self,
        function: Callable[[Database, list[T]], Sequence[object]],
        item: T,
        lease: Lease,
        loop: asyncio.AbstractEventLoop,
        callback: Callable[[], object],
        sync: bool = True,
    ) -> None:
        """Do what `write` does, more cheaply: call back on `loop`, in the order of the writes, in place of a future.

        If the write fails, the lease is over or the store is closed, and there is no call. Without `sync`, the call may
        come when the write is committed, which is a moment before it is on disk. The write then survives a crash of
        this process, but not yet one of the database's server or machine.
        """
        with self._lock:
            if not self.closed:
                self._queue.put(_Operation(function, item, True, lease, callback, loop, sync))
        stop_polling(loop)

    def confirm(self, lease: Lease) -> asyncio.Future[None]:
        """Renew a lease, or find out that it has been lost."""
        return self.write(_nothing, None, lease)

    def flush(self) -> asyncio.Future[None]:
        """Return a future that is done when everything that was asked for earlier has been written."""
        return self.read(lambda database, _: None, None)

    def end(self, lease: Lease) -> None:
        """End a lease, after the writes that were asked for earlier. Any thread or finaliser may call this."""
        self._queue.put(_Operation(leases.end, lease, True, None))

    def close(self) -> None:
        """Finish the operations that are waiting, end the leases, and close the connection."""
        with self._lock:
            self.closed = True
            self._queue.put(None)

    def _submit(
        self, function: Callable[..., Any], argument: object, writes: bool, lease: Lease | None
    ) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        with self._lock:
            if self.closed:
                _resolve([(future, Error(f"The store {self.label} has been closed. Open it again to use it."))])
            else:
                self._queue.put(_Operation(function, argument, writes, lease, future, loop))
        stop_polling(loop)
        return future

    # The thread

    def _main(self, create: bool) -> None:
        try:
            self._insist(functools.partial(self._database.open, create), opening=True)
        except Exception as error:
            self._database.close()
            self.opened.set_exception(error)
        else:
            self.opened.set_result(None)
            while self._serve():
                pass
            self._database.close()
        self.finished.set_result(None)

    def _serve(self) -> bool:
        """Wait for operations, and run all that have come. Return `False` once the store has been closed."""
        due = min(self._next_renewal, self._sync_by)
        try:
            taken = [self._queue.get(timeout=max(0, due - time.monotonic()) if self._leases else None)]
        except Empty:
            taken = []
        taken += [self._queue.get() for _ in range(self._queue.qsize())]
        operations = [operation for operation in taken if operation is not None]
        is_last = len(operations) < len(taken)
        writes = [operation for operation in operations if operation.writes]
        reads = [operation for operation in operations if not operation.writes]
        for lease in {operation.lease for operation in writes}:
            if lease is not None and not lease.is_over and lease not in self._leases:
                self._leases.append(lease)
        if is_last:
            writes += [_Operation(leases.end, lease, True, None) for lease in self._leases]
        if writes or (self._leases and time.monotonic() >= due):
            self._answer(writes, self._write)
        if reads:
            self._answer(reads, self._read)
        return not is_last

    def _answer(self, operations: list[_Operation], run: Callable[[list[_Operation]], list[Any]]) -> None:
        """Run some operations, and give their answers with one callback on each loop."""
        try:
            results = run(operations)
        except Exception as error:
            if not self.closed:
                logger.error("%s", error, exc_info=not isinstance(error, Error))
            results = [Error(*error.args) for _ in operations]
        by_loop: defaultdict[asyncio.AbstractEventLoop, list[tuple[_Answer, Any]]] = defaultdict(list)
        for operation, result in zip(operations, results, strict=True):
            if operation.answer is not None and operation.loop is not None:
                by_loop[operation.loop].append((operation.answer, result))
        for loop, answers in by_loop.items():
            service.post(loop, _resolve, answers)

    def _read(self, operations: list[_Operation]) -> list[Any]:
        database = self._database
        return self._transact(lambda: [each.function(database, each.argument) for each in operations], write=False)

    def _write(self, operations: list[_Operation]) -> list[Any]:
        held: set[Lease] = set()
        # A commit that writes nothing does not sync, so a renewal is what makes the earlier commits durable.
        if (now := time.monotonic()) >= self._sync_by:
            self._next_renewal = now
        sync = any(operation.sync for operation in operations) or self._must_renew()
        try:
            results, held, until = self._transact(functools.partial(self._apply, operations), write=True, sync=sync)
            self._sync_by = math.inf if sync else min(self._sync_by, now + _UNSYNCED_SECONDS)
            for lease in held if until else ():
                lease.certain_until = until
                self._next_renewal = time.monotonic() + self.lease_seconds / _RENEWALS
            return results
        finally:
            # If the writes have failed for good, no lease is kept, so that nothing is written behind a gap.
            for lease in self._leases:
                lease.is_over = lease not in held
            self._leases = list(held)

    def _must_renew(self) -> bool:
        return time.monotonic() >= self._next_renewal or not all(lease.is_certain for lease in self._leases)

    def _apply(self, operations: list[_Operation]) -> tuple[list[Any], set[Lease], float]:
        """Make one try at some writes. Return their results, the leases still held, and their new end if renewed."""
        database, until = self._database, 0.0
        if self._leases and self._must_renew():
            until = time.time() + self.lease_seconds
            held = leases.renew(database, self._leases, self.lease_seconds)
            if time.monotonic() >= self._grace_until:
                leases.end_expired(database)
        else:
            held = leases.check(database, self._leases)
        results: list[Any] = [None] * len(operations)
        groups: defaultdict[Callable[..., Any], list[int]] = defaultdict(list)
        for index, operation in enumerate(operations):
            if operation.lease is None or operation.lease in held:
                groups[operation.function].append(index)
            else:
                results[index] = LeaseLost()
        ended = [operations[index].argument for index in groups.pop(leases.end, ())]
        for function, indices in groups.items():
            items = [operations[index].argument for index in indices]
            for index, result in zip(indices, function(database, items), strict=True):
                results[index] = result
        leases.end(database, ended)
        return results, held.difference(ended), until

    def _transact(self, work: Callable[[], T], write: bool, sync: bool = True) -> T:
        """Run `work` in a transaction, which takes effect exactly once however often it has to be tried."""
        database = self._database
        in_doubt: list[T] = []

        def attempt() -> T:
            if write and in_doubt and database.has_committed():
                return in_doubt[0]
            in_doubt.clear()
            database.begin(write, sync)
            in_doubt.append(work())
            database.execute("COMMIT")
            return in_doubt[0]

        return self._insist(attempt)

    def _insist(self, attempt: Callable[[], T], opening: bool = False) -> T:
        """Repeat `attempt` for as long as the database is away, locked or full, unless the store is being closed."""
        database, pause, logged = self._database, _FIRST_PAUSE_SECONDS, None
        while True:
            try:
                result = attempt()
            except Exception as error:
                database.reset()
                if opening and isinstance(error, Error | OSError):
                    raise
                reason = database.describe(error)
                if not database.is_temporary(error, opening) or (self.closed and pause > _FIRST_PAUSE_SECONDS):
                    break
            else:
                if logged is not None:
                    logger.warning("The store %s works again.", self.label)
                return result
            # The first failure may be only a connection that the server has dropped, which the next try replaces.
            if pause > _FIRST_PAUSE_SECONDS and (logged is None or time.monotonic() > logged + _REMINDER_SECONDS):
                logged = time.monotonic()
                logger.warning("The store %s cannot be used (%s). Work waits until it can.", self.label, reason)
            time.sleep(pause)
            self._grace_until = time.monotonic() + _LONGEST_PAUSE_SECONDS + self.lease_seconds / _RENEWALS
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        # This is outside the handler, so that the driver's exception, which may hold a password, is not its context.
        raise Error(f"The store {self.label} cannot be {'opened' if opening else 'used'}: {reason}")


def _nothing(_: Database, items: list[None]) -> list[None]:
    return items


def _resolve(answers: Iterable[tuple[_Answer, Any]]) -> None:
    remaining = iter(answers)
    try:
        for answer, result in remaining:
            if callable(answer):
                if not isinstance(result, Error):
                    answer()
            elif answer.done():
                continue
            elif isinstance(result, Error):
                answer.set_exception(result)
                answer.exception()  # A write that nobody waits for needs no report of its own.
            else:
                answer.set_result(result)
    except BaseException:  # A callback or a signal handler has raised, and the other answers must not be lost.
        _resolve(remaining)
        raise
