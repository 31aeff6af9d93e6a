"""Finding a cycle of waits between keys, by edge chasing.

Each call names the calls of keyed actors that made it. A call that waits for a key behind a holder which makes no
progress follows those names backwards, from host to host, asking each time: is that call waiting for this one, and who
is waiting for that call or its key? If the search comes back to where it began, there is a cycle.

Every waiter on a cycle searches, but only through the waiters whose ids are lower than its own. So exactly one fails.

A call waits for another if its task does, in a way that `Tasks` can follow. A call that was made by way of a
graph or an ordinary actor names the holder's task that started that work, and the task must be awaiting such work.

A call also names the streams that were open where it was made. A stream that is waiting for its reader waits for the
calls that the reader does, which the reader's process reports (see `waits`).
"""

from __future__ import annotations

import asyncio
import logging
from typing import NamedTuple

from .._engine.deadlocks.tasks import Tasks, awaited_by
from .._errors import Error
from .._snapshot.waits import WaitFinder
from .._wire.contexts import KeyHolder
from .directory import ask_by_name
from .residents import Resident
from .turns import MARK, READ, Turn

_FIRST_SECONDS, _LONGEST_SECONDS = 0.1, 3.2
"""The first and the longest interval between a waiter's searches."""
_PATIENCE_SECONDS = 1.0
"""A call that may be its stream's reader's is logged once the interval has grown to this."""
_READER = " -> the reader of its stream"

logger = logging.getLogger("asyncdag")


class Waiters(NamedTuple):
    """The calls that cannot end before a key's holder does: the holder itself, and those in the key's queue."""

    actor: str
    holder: str
    """The id of the holder."""
    callers: tuple[KeyHolder, ...]
    """The callers of the holder."""
    queued: dict[str, tuple[KeyHolder, ...]]
    """The callers of each call in the queue, by that call's id."""


async def wait_for_key(turn: Turn, resident: Resident, name: str) -> None:
    """Wait until a turn holds its key, or raise if it never will. `name` is the call's, for the message."""
    granted, pause, is_logged = turn.granted, _FIRST_SECONDS, False
    assert granted is not None
    while turn.callers and not granted.done():
        holder = resident.holder
        await asyncio.wait([granted], timeout=pause)
        if resident.holder is holder and (cycle := await _search(turn, resident)) and resident.holder is holder:
            advice = "Call the method on self, or put work over several keys in a durable run."
            if any(one.endswith(_READER) for one in cycle):
                advice = "A stream holds its key, so read the stream to its end, or close it, before this call."
            raise Error(
                f"{name} would wait for ever, as a key runs one call at a time and these wait for each other: "
                f"{' -> '.join([*cycle, cycle[0].removesuffix(_READER)])}. {advice}"
            )
        if not is_logged and pause >= _PATIENCE_SECONDS and _is_behind_its_stream(turn, resident):
            is_logged = True
            logger.warning(
                "%s waits for its key, which is held by a stream that its caller has open. If the stream's reader is "
                "waiting for this call, read the stream to its end, or close it, first.",
                name,
            )
        pause = min(2 * pause, _LONGEST_SECONDS) if resident.holder is holder else _FIRST_SECONDS
    await granted


def _is_behind_its_stream(turn: Turn, resident: Resident) -> bool:
    """A slow stream may yet end without its reader, so this is not known to be a cycle until its buffer is full."""
    return any(MARK + READ in holder and resident.held_by(holder) for _, _, holder in turn.callers)


async def _search(turn: Turn, resident: Resident) -> list[str]:
    """Return the keyed actors of a cycle on which this turn is the waiter with the highest id, if there is one."""
    queue = [one.id for one in resident.waiters or () if one.callers]
    edges = [(caller, turn.id, queue, list[str]()) for caller in turn.callers]
    seen = set()
    for (host, form, holder), child, fellows, path in edges:
        if (holder, child) in seen:
            continue
        seen.add((holder, child))
        waiters: Waiters | None = await ask_by_name(host, "waiters_of", form, holder, child, fellows)
        if waiters is None:
            continue
        longer, queue = [waiters.actor, *path], list(waiters.queued)
        if turn.id in waiters.queued:
            return longer
        edges += [(caller, waiters.holder, [], longer) for caller in waiters.callers]
        for queued, callers in waiters.queued.items():
            edges += [(caller, queued, queue, longer) for caller in callers if queued < turn.id]
    return []


def waiters_of(resident: Resident, actor: str, holder: str, child: str, fellows: list[str]) -> Waiters | None:
    """Return who waits at a key, if whatever holds that key is waiting for the call `child`, which `holder` has made.

    `fellows` are the calls that are in the same queue as `child`.
    """
    if (turn := resident.holder) is None:
        return None
    if resident.held_by(holder) is None:  # A later call, or the lifespan, may wait for a task that `holder` has left.
        if child not in turn.home.children or not _awaits(turn, "", child, fellows):
            return None
    elif turn.waits_for_reader and (child in turn.reader_waits_for or holder in turn.reader_waits_for):
        actor += _READER
    elif MARK + READ in holder or not _awaits(turn, holder.partition(MARK)[2], child, fellows):
        return None
    queued = {one.id: one.callers for one in resident.waiters or () if one.callers}
    return Waiters(actor, turn.id, turn.callers, queued)


def _awaits(turn: Turn, mark: str, child: str, fellows: list[str]) -> bool:
    if turn.task is None:
        return False
    children = turn.home.children
    if (task := children.get(child)) is turn.task:
        return True
    tasks = Tasks(through_shields=True)
    awaited = tasks.beneath(turn.task, {children[one] for one in fellows if one in children})
    if task is not None:
        return task in awaited
    if mark:
        if (starter := turn.starter(mark)) is None:
            return False
        awaited &= tasks.beneath(starter)
    calls = WaitFinder()
    return any(future in calls for future in awaited.difference(map(awaited_by, children.values())))
