"""`Residents`, the keys that are in a host's memory, with the queue of calls at each."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections import OrderedDict
from collections.abc import Callable

from .._transport import service
from .objects import KeyedObject
from .turns import MARK, Turn

MAX_OBJECTS = 20_000
MAX_BYTES = 256 << 20
"""A host evicts the least recently used objects beyond this number, or beyond this total size of stored state."""


class Resident:
    """A key that has an object in memory, or a call, or both."""

    __slots__ = ("form", "holder", "is_stale", "object", "size", "used", "waiters")

    def __init__(self, form: bytes) -> None:
        self.form = form
        self.holder: Turn | None = None
        self.waiters: OrderedDict[Turn, None] | None = None
        """The turns that follow the holder's, in order. It is made when the first of them has to wait."""
        self.object: KeyedObject | None = None
        self.is_stale = False
        """Whether the object must be dropped before the key's next call."""
        self.size = 0
        self.used = 0.0

    def held_by(self, holder: str) -> Turn | None:
        """Return the turn that holds the key, if it is the one that a `KeyHolder` names."""
        return self.holder if self.holder is not None and self.holder.id == holder.partition(MARK)[0] else None


class Residents:
    """Gives each key to one turn at a time, and drops objects between turns."""

    def __init__(self, idle: float) -> None:
        self.by_form: dict[bytes, Resident] = {}
        self._unheld: OrderedDict[Resident, None] = OrderedDict()
        """The keys that no turn holds. The least recently used comes first."""
        self._leaving = 0
        """How many objects are leaving their lifespans."""
        self._idle = idle
        self._bytes = 0
        self._freed = asyncio.Event()

    @property
    def is_quiet(self) -> bool:
        return len(self._unheld) == len(self.by_form)

    def join(self, turn: Turn) -> Resident:
        """Give a turn its key, or else put it in the key's queue and set `Turn.granted`. `leave` must follow."""
        if (resident := self.by_form.get(turn.form)) is None:
            resident = self.by_form[turn.form] = Resident(turn.form)
        if resident.holder is None:
            resident.holder = turn
            self._unheld.pop(resident, None)
        else:
            resident.waiters = resident.waiters or OrderedDict()
            resident.waiters[turn] = None
            turn.granted = asyncio.get_running_loop().create_future()
        return resident

    def leave(self, resident: Resident, turn: Turn) -> None:
        turn.end()
        if resident.holder is turn:
            self._pass_on(resident)
            if len(self.by_form) > MAX_OBJECTS or self._bytes > MAX_BYTES:
                self.evict()
        elif resident.waiters:
            del resident.waiters[turn]

    def _pass_on(self, resident: Resident) -> None:
        """Give a key that has come free to the lifespan of a stale object, or else to the next call."""
        resident.holder = lifespan = None
        if resident.is_stale:
            lifespan = resident.object.lifespan if resident.object else None
            resident.object, resident.is_stale = None, False
        size = len(resident.object.state) if resident.object else 0
        self._bytes += size - resident.size
        resident.size = size
        if lifespan is not None:
            resident.holder = turn = lifespan.turn
            self._leaving += 1
            lifespan.leave()
            lifespan.task.add_done_callback(functools.partial(self._end_lifespan, resident, turn))
        elif resident.waiters:
            resident.holder = resident.waiters.popitem(last=False)[0]
            assert resident.holder.granted is not None
            service.wake(resident.holder.granted)
        elif resident.object is None:
            del self.by_form[resident.form]
            self._freed.set()
        else:
            resident.used = time.monotonic()
            self._unheld[resident] = None

    def _end_lifespan(self, resident: Resident, turn: Turn, _: object) -> None:
        self._leaving -= 1
        self.leave(resident, turn)

    def drop(self, resident: Resident) -> None:
        """Drop a key's object, at once or when the call that is using it ends."""
        resident.is_stale = True
        if resident.holder is None:
            self._unheld.pop(resident, None)
            self._pass_on(resident)

    def evict(self) -> None:
        """Drop the objects that have been idle for too long, and those for which there is no room."""
        cutoff = time.monotonic() - self._idle
        while self._unheld:
            oldest = next(iter(self._unheld))
            if oldest.used > cutoff and len(self.by_form) - self._leaving <= MAX_OBJECTS and self._bytes <= MAX_BYTES:
                break
            self.drop(oldest)

    async def give_up(self, keeps: Callable[[bytes], bool], grace: float) -> None:
        """Drop all the keys but those that the host `keeps`. Calls that run for `grace` more seconds are aborted."""
        lost = [resident for resident in self.by_form.values() if not keeps(resident.form)]
        for resident in lost:
            self.drop(resident)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace):
                for resident in lost:
                    while resident.holder is not None:
                        self._freed.clear()
                        await self._freed.wait()
        for resident in lost:
            if resident.holder is not None:
                resident.is_stale = True
                resident.holder.abort()
