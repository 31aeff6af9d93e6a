"""The actor's side of keeping `.remote()` calls in order. `submissions.py` is the caller's side.

Ray delivers an asyncio actor's calls in any order. So each call carries a `CallPosition`, and the actor keeps a
`Sequencer` (see `_worker/sequencer.py`) for each calling process and loop. This module owns those sequencers, and
unblocks any that waits for a call which will never arrive.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
from collections.abc import Coroutine
from typing import NamedTuple

import ray
from ray.exceptions import RayError

from ..._interfaces import ActorRef
from ..._parts import ProcessPart
from ..._transport import service
from ..._worker.actor_process import ActorProcess
from ..._worker.sequencer import Progress, Sequencer, Ticket
from . import private
from .connections import RayConnection, connection

_FIRST_CHECK_SECONDS, _LONGEST_CHECK_SECONDS = 0.25, 8.0
_MANY_CALLERS = 256
"""Once an actor has more sequencers than this, it starts to prune those of dead callers."""


class Caller(NamedTuple):
    """Identifies one ordered sequence of calls: the calling process, and the concurrency group that it calls."""

    connection: RayConnection
    group: str | None


class CallPosition(NamedTuple):
    """A call's place in its caller's sequence."""

    caller: Caller
    number: int
    previous: int
    """The number of the latest earlier call that the caller had not seen end, or 0."""


class Callers(ProcessPart):
    """The sequencers of the actor in this process, one for each `Caller`. Only the control group's loop uses them."""

    def __init__(self) -> None:
        self._sequencers: dict[Caller, Sequencer] = {}
        self._watched: set[Caller] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    def sequencer(self, caller: Caller) -> Sequencer:
        if caller not in self._sequencers:
            self._sequencers[caller] = Sequencer()
            if len(self._sequencers) > _MANY_CALLERS:
                self._start(self._forget_dead())
        return self._sequencers[caller]

    def arrive(self, process: ActorProcess, position: CallPosition) -> Ticket:
        """Register a call that has arrived, and return the ticket on which it waits for the caller's earlier calls."""
        caller, number, previous = position
        sequencer = self.sequencer(caller)
        if previous and caller not in self._watched:
            self._watched.add(caller)
            watching = self._start(self._watch(process, caller, sequencer))
            # A task that is cancelled before its first step does not run its own `finally` block.
            watching.add_done_callback(lambda task: self._watched.discard(caller) if task.cancelled() else None)
        return sequencer.arrive(number, previous)

    def _start(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _watch(self, process: ActorProcess, caller: Caller, sequencer: Sequencer) -> None:
        """Unblock a stalled sequencer in the two cases where no new progress report will arrive.

        The caller may have sent its report to an earlier incarnation, in which case the saved copy is read. Or the
        caller may have died, in which case its waiting calls fail.
        """
        pause = _FIRST_CHECK_SECONDS
        try:
            while not sequencer.is_idle:
                await asyncio.sleep(pause)
                if sequencer.is_stalled:
                    pause = min(2 * pause, _LONGEST_CHECK_SECONDS)
                    with contextlib.suppress(RayError):  # The GCS is unreachable.
                        if process.spec.restarts:
                            sequencer.hear(await service.blocking(_saved_progress, process.ref, caller))
                        if await service.blocking(_has_died, caller) and sequencer.is_stalled:
                            sequencer.abandon()
        finally:
            self._watched.discard(caller)

    async def _forget_dead(self) -> None:
        """Drop the two oldest sequencers if their callers have died.

        This runs once for each new caller. Checking two for each one that is added keeps dead callers from piling up.
        """
        oldest = list(itertools.islice(self._sequencers, 2))
        for caller in oldest:
            self._sequencers[caller] = self._sequencers.pop(caller)  # Move it to the end of the dict.
        for caller in oldest:
            with contextlib.suppress(RayError):
                if await service.blocking(_has_died, caller) and caller not in self._watched:
                    self._sequencers.pop(caller, None)


def save_progress(actor: ActorRef, caller: Caller, progress: Progress) -> None:
    """Store a caller's progress report where the actor's later incarnations can read it. This function blocks.

    Ray may deliver a call to a new incarnation long after the call was made. Without the report, that call would wait
    for an earlier one that has already ended.
    """
    if connection() == caller.connection:
        actor.leave_note(repr(caller), json.dumps(progress))


def _saved_progress(actor: ActorRef, caller: Caller) -> Progress:
    note = actor.read_note(repr(caller))
    return Progress(*json.loads(note)) if note else Progress(0, ())


def _has_died(caller: Caller) -> bool:
    """Ask the GCS whether the caller's process has died. This function blocks."""
    node, worker = caller.connection
    if not private.is_worker_alive(bytes.fromhex(worker)):
        return True
    # The GCS still records the workers of a lost Ray node as alive, so check the node too.
    is_here = node == ray.get_runtime_context().get_node_id()
    return not is_here and not any(one["Alive"] for one in ray.nodes() if one["NodeID"] == node)
