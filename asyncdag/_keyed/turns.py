"""`Turn`, one call's hold on a key, or its wait for that key."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Callable
from typing import Any

from .._wire.contexts import KeyHolder
from .._worker.call import Call
from .outcomes import Outcome


class Turn:
    """Stands for a call of a keyed actor, or for the end of its lifespan. The actor's code finds it in
    `KEYED_ACTOR`."""

    __slots__ = (
        "_handle_of",
        "_id",
        "call",
        "callers",
        "children",
        "form",
        "granted",
        "has_run",
        "host",
        "is_aborted",
        "is_open",
        "key",
        "outcome",
        "task",
    )

    def __init__(
        self,
        host: str,
        handle_of: Callable[[object], object],
        key: object,
        form: bytes,
        call: Call | None = None,
        callers: tuple[KeyHolder, ...] = (),
    ) -> None:
        self.host, self._handle_of, self.key, self.form = host, handle_of, key, form
        self.call = call
        self.callers = callers
        """The calls of keyed actors that made this one, and so may be waiting for it."""
        self.task: asyncio.Task[Any] | None = call.task if call else None
        """The task that runs the user's code. It is `None` while a stream waits for its reader, and after the turn."""
        self.children: dict[str, asyncio.Task[Any]] = {}
        """By id, the unfinished calls that the user's code has made to keyed actors, with the task that awaits each."""
        self.granted: asyncio.Future[None] | None = None
        """If the turn has had to wait, this is resolved when it holds the key."""
        self.outcome: Outcome | None = None
        """Set while the call has yet to store an answer that it must store even if it changes nothing."""
        self.has_run = self.is_aborted = False
        self.is_open = True
        self._id = ""

    @property
    def id(self) -> str:
        self._id = self._id or (self.call.ancestry().identity if self.call else secrets.token_hex(16))
        return self._id

    def handle(self) -> object:
        return self._handle_of(self.key)

    def as_holder(self) -> KeyHolder:
        return self.host, self.form, self.id

    def successor(self) -> Turn:
        """Return a turn at the same key, in which to leave the lifespan."""
        return Turn(self.host, self._handle_of, self.key, self.form)

    def abort(self) -> None:
        """Forbid the call to store or answer anything, as its key has gone to another host, and cancel its method."""
        if not self.is_aborted and self.call is not None:
            self.is_aborted = True
            if self.task is not None and self.call.task is not None:
                self.call.task.cancel()

    def end(self) -> None:
        """Drop what a task that outlives the turn would otherwise keep alive."""
        self.call = self.task = self.granted = self.outcome = None
        self.is_open = False
