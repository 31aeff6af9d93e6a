"""`LoopResources`, which all the calls on one loop share, and `ActorIdentity`, which all of an actor's loops share."""

from __future__ import annotations

import asyncio
import contextvars
import os
import threading
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from .._transport.hub import Hub
from .._wire.addresses import LoopAddress
from .limiter import Limiter
from .ranks import Rank


@dataclass(slots=True, eq=False, repr=False)
class ActorIdentity:
    """The actor that a loop belongs to. A caller's loop, which runs no actor's methods, has a stand-in."""

    name: str
    partitions: dict[Callable[[], bool], int]
    """For each partition on the actor's loops: a function that tells if it is busy, and its deployment's port."""
    instance: object = None
    """The object whose methods are run.

    Each call looks its method up anew, as that may have been patched or rebound.
    """
    handle: Callable[[], object] = lambda: None
    """Returns a handle to the actor, for `CallInfo.actor`."""
    exit: Callable[[], object] | None = None
    rank: Rank | None = None
    id: str = ""
    """The id of the actor that `handle` refers to. For a rank, that is the id of its mesh."""
    restarts: int = 0
    """How often that actor or mesh had been restarted when this incarnation began."""


class LoopResources:
    """The state that the calls on one loop share: its links, its slots, its base context and its background tasks."""

    def __init__(self, hub: Hub, actor: ActorIdentity, group: str | None, limit: int) -> None:
        self.hub = hub
        self.loop = hub.loop
        self.pid, self.thread = os.getpid(), threading.get_ident()
        self.actor = actor
        self.group = group
        self.address = LoopAddress()
        self.limit = limit
        self.limiter = Limiter(limit)
        self.context = contextvars.Context()
        """The loop's base context. Each call starts with a copy of it."""
        self.persisted: dict[ContextVar[Any], Any] = {}
        """The values set by `persist`.

        Each change makes a new dict, so a call can tell by identity that it missed one.
        """
        self.active = 0
        """How many calls there are on the loop, including those that are waiting."""
        self.stopping = self.leaving = False
        """When `stopping`, the loop refuses new calls from elsewhere. When `leaving`, it refuses its own nodes' too."""
        self.idle = asyncio.Event()
        """Set when the last call ends on a loop that is stopping."""
        self.tasks: set[asyncio.Task[object]] = set()

    def persist(self, variable: ContextVar[Any], value: Any) -> None:
        context = self.context.copy()
        context.run(variable.set, value)
        self.context, self.persisted = context, {**self.persisted, variable: value}

    def start_task(self, coroutine: Coroutine[None, None, object], name: str) -> asyncio.Task[object]:
        """Start a background task in a copy of the loop's base context.

        The lifespan is not left until the task ends.
        """
        try:
            task = self.loop.create_task(coroutine, name=name, context=self.context.copy())
        except Exception:  # The user's task factory has raised.
            coroutine.close()
            raise
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task
