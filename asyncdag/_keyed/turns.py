"""`Turn`, one call's hold on a key, or its wait for that key."""

from __future__ import annotations

import asyncio
import secrets
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from .._wire.contexts import Ancestry, KeyHolder
from .._worker.call import Call
from .outcomes import Outcome
from .protocol import Terms

MARK = "#"
"""In a `KeyHolder`, this separates the call's id from the mark of one of its tasks."""
READ = "reader"
"""The mark that stands for a stream's reader. The number of an execution that the reader has started may follow."""


class Home(NamedTuple):
    """What all the turns of one host share."""

    name: str
    handle_of: Callable[[object], object]
    children: dict[str, asyncio.Task[Any]]
    """By id, the unfinished calls that the user's code has made to keyed actors, with the task that awaits each. A task
    may outlive its turn, and a later turn may wait for that task."""


class Turn:
    """Stands for a call of a keyed actor, or for the end of its lifespan. The actor's code finds it in
    `KEYED_ACTOR`."""

    __slots__ = (
        "_id",
        "_starters",
        "call",
        "callers",
        "commit",
        "ending",
        "form",
        "granted",
        "has_run",
        "home",
        "is_aborted",
        "is_answered",
        "is_open",
        "key",
        "loans",
        "outcome",
        "reader_waits_for",
        "task",
        "terms",
    )

    def __init__(
        self,
        home: Home,
        key: object,
        form: bytes,
        call: Call | None = None,
        callers: tuple[KeyHolder, ...] = (),
    ) -> None:
        self.home, self.key, self.form = home, key, form
        self.call = call
        self.callers = callers
        """The calls of keyed actors that made this one, and so may be waiting for it."""
        self.task: asyncio.Task[Any] | None = call.task if call else None
        """The task that runs the user's code. It is `None` while a stream waits for its reader, and after the turn."""
        self.granted: asyncio.Future[None] | None = None
        """If the turn has had to wait, this is resolved when it holds the key."""
        self.terms: Terms | None = None
        self.outcome: Outcome | None = None
        """Set while the call has yet to store an answer that it must store even if it changes nothing."""
        self.ending: asyncio.Event | None = None
        """If a stream has had to wait for its reader to take its end, this is set when the reader has."""
        self.reader_waits_for: tuple[str, ...] = ()
        """The ids of the keyed calls, and the marks of the executions, that a stream's reader has waited for."""
        self.loans: dict[str, tuple[asyncio.Event, asyncio.Task[object]]] | None = None
        """For each nested call for which this one has given up its slot: the event that ends that, and the task that
        then takes the slot back."""
        self._starters: weakref.WeakKeyDictionary[asyncio.Task[Any], str] | None = None
        """The mark of each task of the user's code that has started an execution."""
        self.commit: asyncio.Future[Any] | None = None
        """The write that the call is waiting for, if there is one."""
        self.is_answered = False
        """Whether the call has stored an answer that every repeat will get, so that its method cannot run again."""
        self.has_run = self.is_aborted = False
        self.is_open = True
        self._id = ""

    @property
    def id(self) -> str:
        self._id = self._id or (self.call.ancestry().identity if self.call else secrets.token_hex(16))
        return self._id

    def handle(self) -> object:
        return self.home.handle_of(self.key)

    def as_holder(self) -> KeyHolder:
        return self.home.name, self.form, self.id

    def mark(self, ancestry: Ancestry) -> Ancestry:
        """Add, to the holder's id in the ancestry of an execution, a mark of the task that is starting it."""
        if ancestry.key_holders != (self.as_holder(),) or not asyncio._get_running_loop():
            return ancestry
        if (task := asyncio.current_task()) is None:
            return ancestry
        if self._starters is None:
            self._starters = weakref.WeakKeyDictionary()
        if (mark := self._starters.get(task)) is None:
            mark = self._starters[task] = secrets.token_hex(4)
        return ancestry._replace(key_holders=((self.home.name, self.form, f"{self.id}{MARK}{mark}"),))

    def starter(self, mark: str) -> asyncio.Task[Any] | None:
        return next((task for task, one in (self._starters or {}).items() if one == mark), None)

    @property
    def waits_for_reader(self) -> bool:
        """Whether this is a stream that can go no further until its reader has taken more."""
        if self.ending is not None:
            return not self.ending.is_set()
        return self.task is None and self.call is not None and self.call.waits > 0

    async def wait_for_commit(self) -> None:
        """Wait for the write that the call is waiting for, unless the running code is on another loop."""
        if (commit := self.commit) is not None and commit.get_loop() is asyncio.get_running_loop():
            await asyncio.wait([commit])

    def lend_slot(self, child: str) -> None:
        """Give up the call's slot until `retake_slot`, as it is waiting for the nested call `child`."""
        self.loans = self.loans or {}
        if self.call is not None and child not in self.loans:
            ended = asyncio.Event()
            self.loans[child] = ended, asyncio.create_task(self.call.wait_without_slot(ended.wait(), "a keyed actor"))

    async def retake_slot(self, child: str) -> None:
        if self.loans and (loan := self.loans.pop(child, None)):
            loan[0].set()
            await asyncio.wait([loan[1]])

    def successor(self) -> Turn:
        """Return a turn at the same key, in which to leave the lifespan."""
        return Turn(self.home, self.key, self.form)

    def abort(self) -> None:
        """Forbid the call to store or answer anything, as its key has gone to another host, and cancel its method."""
        if not self.is_aborted and self.call is not None:
            self.is_aborted = True
            if self.task is not None and self.call.task is not None:
                self.call.task.cancel()

    def end(self) -> None:
        """Drop what a task that outlives the turn would otherwise keep alive."""
        self.call = self.task = self.granted = self.outcome = self.commit = None
        self.is_open = False
        while self.loans:
            self.loans.popitem()[1][0].set()
