"""`ResidentRun`, one run while it is in this process's memory."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from .._engine.admission import Admission
from .._engine.dynamic.executor import DynamicExecutor
from .._engine.recorder import not_replayable
from .._errors import Error
from .._store.committer import Committer
from .._store.leases import Lease
from .._store.values import Unreadable, dump_exception
from .._transport import service
from . import tables
from .history import ERROR, MAX_EVENTS, TICK, YIELD, Event, Message
from .history_writer import HistoryWriter
from .kept_replicas import KeptReplicas
from .replay import FOREIGN_WAIT, Replay, RunEnding
from .step_launcher import StepLauncher
from .steps import RunStep, describe
from .tables import BLOCKED, Claimed
from .watches import Watches

_EVENTS_AT_ONCE = 200
"""How many events are applied before the host loop gets a turn, so that a long replay does not block it."""

logger = logging.getLogger("asyncdag")


class Home(Protocol):
    """What a resident needs of its `RunScheduler`."""

    name: str
    function: Callable[..., Any]
    loop: asyncio.AbstractEventLoop
    committer: Committer
    executor: DynamicExecutor
    admission: Admission
    watches: Watches
    cancelled_calls: set[tuple[str, int]]

    def note_waiting(self, resident: ResidentRun, is_waiting: bool) -> None:
        """Learn that a resident has given up its place to wait, or has stopped waiting."""

    def note_caught_up(self, resident: ResidentRun) -> None:
        """Learn that a resident has applied the history and the messages with which it came into memory."""

    def note_quiet(self, resident: ResidentRun) -> None:
        """Learn that a resident has nothing in flight, while the graph is draining."""

    def note_gone(self, resident: ResidentRun) -> None: ...

    def close(self) -> None: ...


class ResidentRun:
    """Applies a run's stored events to its replay, and then does what the replay's state calls for.

    A resident holds a place among `max_in_flight` from when it has an event to apply until it only waits.
    """

    def __init__(self, home: Home, lease: Lease, run: Claimed, has_place: bool) -> None:
        self.id = run.id
        self.history_writer = HistoryWriter(
            home.committer, home.loop, lease, run.key, run.history, run.state, self._on_stored
        )
        self._home = home
        self._replay = Replay(home.function, self._on_intrusion_soon)
        replicas = KeptReplicas(self.history_writer, self._replay.replicas)
        self._launcher = StepLauncher(
            home.executor, home.admission, self.history_writer, replicas, self._block, self._on_lost, self._report_soon
        )
        self._stored = deque(run.history)
        """The events that are on disk, and that the function has yet to see."""
        self._has_place = has_place
        self._is_queued = False
        """Whether a call of `_advance` is on its way, either at once or when there is a place."""
        self._is_gone = False
        self._resumed: float | None = time.time()
        """When the run came into memory, until the function has caught up with that time."""
        self._timer: tuple[float, asyncio.TimerHandle] | None = None
        self.history_writer.receive(run.messages)
        if not run.messages and (len(run.history) == 1 or run.state.status == tables.WAITING):
            self.history_writer.append(TICK)  # The function has yet to begin, or its timer is due.
        self._advance_soon()

    @property
    def is_quiet(self) -> bool:
        """Whether nothing of the run is in flight or on its way to the disk."""
        return not (self._launcher.is_busy or self.history_writer.unstored or (self._stored and self._has_place))

    def begin_drain(self) -> None:
        """Learn that the graph has begun to drain, which lets paused streams go on."""
        self._launcher.pace_streams()

    def leave(self, ending: RunEnding | None = None, release: bool = False) -> None:
        """Take the run out of memory, with an `ending` or else unfinished.

        `release` is as for `HistoryWriter.close`.
        """
        if self._is_gone:
            return
        self._is_gone = True
        home = self._home
        self._launcher.close(abandoned=ending is None or ending.status == BLOCKED)
        self._set_timer(None)
        self._give_up_place()
        write = self.history_writer.close(ending, release)
        if ending is not None and write is not None:
            home.watches.announce_after(write, self.id, ending)
        home.note_gone(self)
        if self._replay.loop.has_tasks:  # Ending them enters the run's loop, which cannot be done inside a task.
            service.post(home.loop, self._replay.close)
        else:
            self._replay.close()

    def _on_stored(self, event: Event) -> None:
        self._stored.append(event)
        if event.kind == YIELD:
            self._home.watches.announce_item(self.id)
        if not self._is_queued:
            self._advance()

    def _advance_soon(self) -> None:
        self._is_queued = True
        self._home.loop.call_soon(self._advance, context=contextvars.Context())

    def _advance(self) -> None:
        """Apply the stored events, once there is a place."""
        self._is_queued = False
        if self._is_gone:
            return
        if not self._has_place:
            self._home.note_waiting(self, False)
            if not self._home.admission.try_acquire():
                self._is_queued = True
                self._home.admission.enqueue(self._on_place)
                self._report_if_quiet()
                return
            self._has_place = True
        replay = self._replay
        try:
            for _ in range(min(len(self._stored), _EVENTS_AT_ONCE)):
                replay.apply(self._stored.popleft())
                if replay.flaw is not None:
                    self._block(replay.flaw)
                    return
        except BaseException:  # A signal has struck in the middle of an event. Another process can resume the runs.
            self._home.close()
            raise
        if self._stored:
            self._advance_soon()
        else:
            self._act()

    def _on_place(self) -> bool:
        if self._is_gone:
            return False
        self._has_place = True
        self._advance_soon()
        return True

    def _act(self) -> None:
        """Do what the function is waiting for, now that it has seen every stored event."""
        replay, history_writer, home = self._replay, self.history_writer, self._home
        if replay.ending is not None:
            self.leave(replay.ending)
            return
        if history_writer.length > MAX_EVENTS:
            self._fail(Error(f"The run's history has passed {MAX_EVENTS:,} events. Split the work over several runs."))
            return
        if self._catch_up():
            return
        self._launcher.update(replay.steps, home.admission.draining)
        if history_writer.unstored:
            return
        deadline = replay.loop.deadline()
        self._set_timer(deadline)
        self._report_if_quiet()
        if replay.steps.open:
            return
        if deadline is None and not replay.mailbox.awaited():
            self._on_intrusion()  # No event could ever wake the function.
            return
        history_writer.note_waiting(replay.awaited(), None if deadline == math.inf else deadline)
        self._give_up_place()
        home.note_waiting(self, True)

    def _catch_up(self) -> bool:
        """Return whether the function has yet to see what happened while no process had the run.

        No step is launched until it has, since a cancellation or a timeout may have made the step unwanted.
        """
        if self._resumed is not None and not self.history_writer.unstored:
            deadline = self._replay.loop.deadline()
            if deadline is not None and deadline <= self._resumed:
                self.history_writer.append(TICK)
            else:
                self._resumed = None
                self._home.note_caught_up(self)
        return self._resumed is not None

    def _report_soon(self) -> None:
        if self._home.admission.draining:
            service.post(self._home.loop, self._report_if_quiet)

    def _report_if_quiet(self) -> None:
        if self._home.admission.draining and self.is_quiet:
            self._home.note_quiet(self)

    def _give_up_place(self) -> None:
        if self._has_place:
            self._has_place = False
            self._home.admission.release()

    def _set_timer(self, deadline: float | None) -> None:
        if self._timer is not None and self._timer[0] != deadline:
            self._timer[1].cancel()
            self._timer = None
        if self._timer is None and deadline is not None:
            # The host's clock stops while the machine sleeps, and may drift from the wall clock, so look again hourly.
            delay = min(deadline - time.time(), 3600)
            self._timer = deadline, self._home.loop.call_later(max(delay, 0.001), self._on_timer, deadline)

    def _on_timer(self, deadline: float) -> None:
        self._timer = None
        if time.time() < deadline:
            self._set_timer(deadline)
        elif self._replay.mailbox.awaited():
            # A message that was sent in time must come before the timeout, even if no poll has found it yet.
            self._home.committer.read(tables.messages_of, self.history_writer.key).add_done_callback(self._tick_after)
        else:
            self.history_writer.append(TICK)

    def _tick_after(self, read: asyncio.Future[list[Message]]) -> None:
        if read.exception() is not None:
            return
        self.history_writer.receive(read.result())
        if not self.history_writer.unstored:  # Otherwise `_act` sets the timer again, if it is still needed.
            self.history_writer.append(TICK)

    def _on_intrusion_soon(self) -> None:
        service.post(self._home.loop, self._on_intrusion)

    def _on_intrusion(self) -> None:
        self._fail(not_replayable(FOREIGN_WAIT))

    def _fail(self, error: Error) -> None:
        self.leave(RunEnding.failed(error))

    def _on_lost(self, step: RunStep, was_cancelled: bool) -> None:
        """Hand the run back, so that a step runs again. A function that cancels its own task must not do so forever."""
        if was_cancelled:
            what = f"The task of {describe(step)} was cancelled, and not by its run"
            if (origin := (self.history_writer.key, step.number)) in self._home.cancelled_calls:
                self._home.cancelled_calls.remove(origin)
                self.history_writer.append(
                    ERROR, step, dump_exception(Error(f"{what}, for the second time."), step.name)
                )
                return
            if step.is_call:
                self._home.cancelled_calls.add(origin)
            logger.warning("%s, %r of %s. The step runs again.", what, self.id, self._home.name)
        self.leave(release=True)

    def _block(self, flaw: str) -> None:
        if not self._is_gone:
            logger.error("%s", blocked(self._home.name, self.id, flaw))
            self.leave(RunEnding(BLOCKED, None, flaw))


def blocked(graph: str, id: str, flaw: str | None) -> Error:
    """Return the error of a blocked run. If a step of another run raises it, that run is blocked too."""
    return Unreadable(
        f"The run {id!r} of {graph} is blocked, as the code no longer fits its history. {flaw} Nothing has been lost: "
        "compile the old code again, and give changed code a new version=. Or cancel the run."
    )
