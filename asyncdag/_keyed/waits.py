"""What a caller tells hosts about its waits, where a host cannot see them for itself.

A stream that waits for its reader still holds its key, so whatever the reader waits for can close a cycle. And a call
that waits for a keyed actor by way of a graph or an ordinary actor has to give up its slot, as a direct caller does.
Nothing is sent unless a call is slow.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable
from contextvars import Context, ContextVar
from typing import TypeVar, cast

from .._engine.deadlocks.tasks import Tasks
from .._engine.scopes import Scopes
from .._interfaces import Gone
from .._parts import parts
from .._runtime.context import KEYED_STREAMS
from .._snapshot.waits import WaitFinder
from .._wire.contexts import KeyHolder
from .directory import ask_by_name, control, find_host

T = TypeVar("T")

_FIRST_SECONDS, _LONGEST_SECONDS = 0.1, 3.2
"""The first and the longest interval between a slow call's reports."""
_MAX_READINGS = 32
"""How many of the latest open streams a call names."""

_READINGS = cast("ContextVar[tuple[Reading, ...]]", KEYED_STREAMS)


class Reading:
    """The reader's end of a stream that was called directly."""

    def __init__(self) -> None:
        self.holder: KeyHolder | None = None
        """The stream's call, from when it has been sent until it has ended."""
        self.has_ended = False
        self._maker = self._task = asyncio.current_task() if asyncio._get_running_loop() else None
        self._starters: dict[int, asyncio.Task[object]] = {}
        """By its number, the task that started each execution of the reader's, until it is seen to have ended."""
        self._watch: asyncio.Task[None] | None = None
        self._enter_context()

    def mark(self, execution: int) -> KeyHolder | None:
        """Return the stream's name in the ancestry of an execution that the running task is starting."""
        holder, reader, loop = self.holder, self.reader, asyncio._get_running_loop()
        if holder is None or reader is None or reader.get_loop() is not loop or not (task := asyncio.current_task()):
            return None
        self._starters[execution] = task
        self._watch = self._watch or asyncio.create_task(self._report_executions(), context=Context())
        return holder[0], holder[1], f"{holder[2]} {execution}"

    async def _report_executions(self) -> None:
        """Tell the stream's host of the executions that the reader is waiting for."""
        pause = _FIRST_SECONDS
        while self._starters:
            await asyncio.sleep(pause := min(2 * pause, _LONGEST_SECONDS))
            is_open = parts[Scopes].broken.__contains__
            self._starters = {number: task for number, task in self._starters.items() if is_open(number)}
            if self._starters and (stream := await self._holding_up()) and (waits := self._awaited_executions()):
                name, form, holder = stream
                await ask_by_name(name, "note_reader_waits", form, holder, [f"{holder} {one}" for one in waits])
        self._watch = None

    async def report_call(self, task: object, call: str) -> None:
        """Tell the stream's host of a keyed call, if the reader is waiting for the task that awaits that call."""
        if (stream := await self._holding_up()) is None or (reader := self.reader) is None:
            return
        if reader.get_loop() is asyncio.get_running_loop() and task in Tasks(through_shields=True).beneath(reader):
            await ask_by_name(stream[0], "note_reader_waits", *stream[1:], [call])

    async def _holding_up(self) -> KeyHolder | None:
        """Return the stream's call if it holds up others. Only then is it worth looking at all the loop's tasks."""
        stream = self.holder
        return stream if stream is not None and await ask_by_name(stream[0], "holds_up", *stream[1:]) else None

    def _awaited_executions(self) -> list[int]:
        if not self._starters or (reader := self.reader) is None:
            return []
        tasks, calls = Tasks(through_shields=True), WaitFinder()
        awaited = tasks.beneath(reader)
        starters = [(number, task) for number, task in self._starters.items() if task in awaited]
        return [number for number, task in starters if any(future in calls for future in tasks.beneath(task))]

    def note_reader(self) -> None:
        """Record that the running task is asking for an item."""
        if (task := asyncio.current_task()) is not self._task:
            self._task = task
            self._enter_context()

    def _enter_context(self) -> None:
        others = [one for one in _READINGS.get() if not one.has_ended and one is not self]
        _READINGS.set((*others, self)[-_MAX_READINGS:])

    def end(self) -> None:
        self.holder = self._maker = self._task = None
        self.has_ended, self._starters = True, {}
        if self._watch is not None:
            self._watch.cancel()

    @property
    def reader(self) -> asyncio.Task[object] | None:
        """The task that last asked for an item. If that has ended, as one of `wait_for` does, the stream's maker."""
        return self._task if self._task is not None and not self._task.done() else self._maker


def open_streams() -> tuple[KeyHolder, ...]:
    """Return the streams whose readers may be waiting for the running code."""
    readings = _READINGS.get()
    return tuple([one.holder for one in readings if one.holder]) if readings else ()


async def reporting(waited: Awaitable[T], call: str, lenders: tuple[KeyHolder, ...]) -> T:
    """Await a keyed call. If it is slow, have `lenders` give up their slots, and tell streams whose readers wait."""
    task, lent, reports = asyncio.current_task(), list[KeyHolder](), list[asyncio.Task[None]]()
    timer = asyncio.get_running_loop().call_later(
        _FIRST_SECONDS, lambda: reports.append(asyncio.create_task(_report(task, call, lenders, lent)))
    )
    try:
        return await waited
    finally:
        timer.cancel()
        if reports:
            reports[0].cancel()
            await asyncio.wait(reports)
        for name, form, holder in lent:
            with contextlib.suppress(Gone):
                if (host := await find_host(name)) is not None:
                    await host.ask(control, "retake_slot", form, holder, call, patient=True)


async def _report(task: object, call: str, lenders: tuple[KeyHolder, ...], lent: list[KeyHolder]) -> None:
    pause, lenders_left = _FIRST_SECONDS, list(lenders)
    while lenders_left or open_streams():
        for lender in lenders_left.copy():
            if lender not in lent:
                lent.append(lender)
            if (has_lent := await ask_by_name(lender[0], "lend_slot", *lender[1:], call)) is not None:
                lenders_left.remove(lender)
                if not has_lent:
                    lent.remove(lender)
        for reading in _READINGS.get():
            await reading.report_call(task, call)
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_SECONDS)
