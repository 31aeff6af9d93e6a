"""The caller's record of its unfinished `.remote()` calls, and its side of keeping those calls in order.

Each ordered call gets a number, and names the caller's latest unfinished call to the same loop. The actor holds a call
back until the named one has gone ahead (see `callers.py`). But a call may never arrive, for example if it was cancelled
or one of its references failed. So while calls overlap, the caller sends *progress reports*, which tell the actor which
calls have ended. It sends at most one to each loop for each tick of the service loop.
"""

from __future__ import annotations

import asyncio
import itertools
import threading
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import ray
from ray.exceptions import RayError

from ..._interfaces import ActorRef, Gone
from ..._parts import ProcessPart, parts
from ..._transport import service
from ..._worker.actor_process import ActorProcess
from ..._worker.sequencer import Progress
from .callers import Caller, Callers, CallPosition, save_progress
from .connections import RayConnection, connection

_Destination: TypeAlias = tuple[str, str | None]
"""An actor's id, and the concurrency group of one of its loops."""


class _Backlog:
    """This process's unfinished, ordered calls to one actor loop."""

    __slots__ = ("actor", "caller", "is_reporting", "needs_report", "numbers", "overlapped", "restarts")

    def __init__(self, actor: ActorRef, caller: Caller, restarts: bool) -> None:
        self.actor = actor
        self.caller = caller
        self.restarts = restarts
        """Whether the actor can restart, in which case each progress report is also saved for later incarnations."""
        self.numbers: dict[int, None] = {}
        """The numbers of the unfinished calls, as an ordered set."""
        self.overlapped = False
        """Whether any call was made while an earlier one was unfinished. Until then, the actor needs no reports."""
        self.needs_report = self.is_reporting = False


class _Submission(NamedTuple):
    """One unfinished `.remote()` call. A call that need not keep its order has no backlog and no number."""

    actor: str
    made_in: RayConnection | None
    backlog: _Backlog | None = None
    number: int = 0


class Submissions(ProcessPart):
    """Tracks the `.remote()` calls that this process has made and has not yet seen end."""

    def __init__(self) -> None:
        self._calls: dict[ray.ObjectRef, _Submission] = {}
        self._orphans: list[ray.ObjectRef] = []
        """The `ObjectRef`s of calls that were still tracked when Ray was shut down.

        Freeing an `ObjectRef` during Ray's shutdown would end the process, so they are kept until Ray has started
        again.
        """
        self._backlogs: dict[_Destination, _Backlog] = {}
        self._numbers = itertools.count(1)
        self._lock = threading.RLock()
        service.tickers().add(self._tick)

    def add(self, ref: ray.ObjectRef, actor: str, made_in: RayConnection | None) -> ray.ObjectRef:
        """Track a call that need not keep its order, and return its `ObjectRef`."""
        self._calls[ref] = _Submission(actor, made_in)
        return ref

    def add_in_order(
        self, submit: Callable[[CallPosition], ray.ObjectRef], actor: ActorRef, caller: Caller
    ) -> ray.ObjectRef:
        """Give a call the next position among this process's calls to one loop, then submit it and track it."""
        destination, backlog, number = (actor.id, caller.group), None, 0
        try:
            with self._lock:
                if (backlog := self._backlogs.get(destination)) is None:
                    backlog = self._backlogs[destination] = _Backlog(actor.weak(), caller, actor.spec().restarts)
                number, previous = next(self._numbers), next(reversed(backlog.numbers), 0)
                backlog.numbers[number] = None
                backlog.overlapped |= bool(previous)
            ref = submit(CallPosition(caller, number, previous))
            self._calls[ref] = _Submission(actor.id, caller.connection, backlog, number)
        except BaseException:
            self._note_end(backlog, number)
            raise
        return ref

    def unfinished(self, actor: str) -> set[ray.ObjectRef]:
        """Return the tracked calls to the actor with this id. Some may have ended since the last `prune`."""
        return {ref for ref, call in self._calls.copy().items() if call.actor == actor}

    def prune(self) -> None:
        """Forget the calls that have ended, and those that were made in an earlier connection to Ray."""
        known = self._calls.copy()
        now = connection() if known else None
        self._orphans = [*self._orphans, *known] if now is None else []
        refs = [ref for ref, call in known.items() if call.made_in == now]
        unfinished = ray.wait(refs, num_returns=len(refs), timeout=0, fetch_local=False)[1] if refs else ()
        for ref in known.keys() - unfinished:
            self._calls.pop(ref, None)
            self._note_end(known[ref].backlog, known[ref].number)

    def stop_reporting(self) -> None:
        """Start no more progress reports for the calls made so far, because Ray is about to be shut down."""
        with self._lock:
            self._backlogs.clear()

    def _note_end(self, backlog: _Backlog | None, number: int) -> None:
        if backlog is not None:
            with self._lock:
                backlog.numbers.pop(number, None)
                backlog.needs_report = backlog.overlapped

    def _tick(self) -> None:
        """Prune the calls that have ended, and start a progress report for each backlog that needs one."""
        self.prune()
        with self._lock:
            for destination, backlog in list(self._backlogs.items()):
                if backlog.is_reporting:
                    continue
                if backlog.needs_report:
                    backlog.needs_report, backlog.is_reporting = False, True
                    service.start(_report(backlog, Progress(next(self._numbers), list(backlog.numbers))))
                elif not backlog.numbers:
                    del self._backlogs[destination]


async def _report(backlog: _Backlog, progress: Progress) -> None:
    """Tell an actor which calls have ended.

    Some of those calls may never have reached the actor, or may have reached an earlier incarnation.
    """
    try:
        # Save the report first, so that an incarnation which starts after the control call below can find it.
        if backlog.restarts:
            await service.blocking(save_progress, backlog.actor, backlog.caller, progress)
        if progress.unfinished:
            await backlog.actor.ask(_receive_progress, backlog.caller, progress)
    except (Gone, RayError):
        backlog.needs_report |= bool(backlog.numbers)
    except asyncio.CancelledError:
        # `shutdown` has cancelled this report, but Ray and the actor may keep running, so send it again later.
        backlog.needs_report = True
        raise
    finally:
        backlog.is_reporting = False


async def _receive_progress(process: ActorProcess, caller: Caller, progress: Progress) -> None:
    """In the actor, pass a progress report to the caller's sequencer. This runs as a control call."""
    parts[Callers].sequencer(caller).hear(progress)
