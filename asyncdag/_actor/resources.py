"""What all the calls on one loop share."""

from __future__ import annotations

import asyncio
import contextvars
import os
import threading
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from .._protocol.addresses import LoopAddress
from .._transport.hubs import Hub
from .limits import Limiter
from .ranks import Rank


@dataclass(slots=True, eq=False, repr=False)
class ActorIdentity:
    """The actor that a loop belongs to. The loop of a caller, which runs only calls to plain Ray actors, has none."""

    name: str
    sites: dict[Callable[[], bool], int]
    """For each site on any of its loops: a function that tells whether that is busy, and its deployment's port."""
    instance: object = None
    """A method is looked up at each call, as it may have been patched or rebound since the last."""
    handle: Callable[[], object] = lambda: None
    exit: Callable[[], object] | None = None
    rank: Rank | None = None


class LoopResources:
    def __init__(self, hub: Hub, actor: ActorIdentity, group: str | None, limit: int) -> None:
        self.hub = hub
        self.loop = hub.loop
        self.pid, self.thread = os.getpid(), threading.get_ident()
        self.actor = actor
        self.group = group
        self.address = LoopAddress()
        self.limiter = Limiter(limit)
        self.context = contextvars.Context()
        """Each call starts with a copy of this."""
        self.persisted: dict[ContextVar[Any], Any] = {}
        """It is replaced at each change, so a call can tell that it has missed one."""
        self.active = 0
        """How many calls there are, waiting ones included."""
        self.stopping = self.leaving = False
        """Whether it refuses new calls, and whether it refuses even those that its own nodes lead to."""
        self.idle = asyncio.Event()
        """Is set when the last call ends on a loop that is stopping."""
        self.tasks: set[asyncio.Task[object]] = set()

    def persist(self, variable: ContextVar[Any], value: Any) -> None:
        context = self.context.copy()
        context.run(variable.set, value)
        self.context, self.persisted = context, {**self.persisted, variable: value}

    def start_task(self, coroutine: Coroutine[None, None, object], name: str) -> asyncio.Task[object]:
        """Start a task in the loop's own context. The lifespan is not left before it ends."""
        try:
            task = self.loop.create_task(coroutine, name=name, context=self.context.copy())
        except Exception:  # from the user's task factory
            coroutine.close()
            raise
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task
