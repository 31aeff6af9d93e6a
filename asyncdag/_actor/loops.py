"""A host is one of an actor's loops: its limit, its context layer, its lifespan and its shares."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from .._graph.plans import Step
from .._protocol import messages
from .._transport import service
from .._transport.hubs import Hub
from .._transport.links import Link, Message
from .batches import Batcher
from .caching import Keeper
from .context import OPEN_SCOPE
from .limits import UNLIMITED, Limiter
from .records import Records
from .sites import Share

_LAST_WORDS_SECONDS = 5.0


class Host:
    """Made with a hub alone, it is a caller's own host, which calls plain Ray actors."""

    def __init__(self, hub: Hub, name: str = "", group: str | None = None, limit: int = UNLIMITED) -> None:
        self.hub = hub
        self.loop = hub.loop
        self.thread = threading.get_ident()
        self.name = name
        self.group = group
        self.instance: Any = None
        self.handle: Callable[[], Any] = lambda: None
        self.exit: Callable[[], object] | None = None
        self.via = b""
        self.limiter = Limiter(limit)
        self.context = contextvars.Context()
        self.layer: dict[contextvars.ContextVar[Any], Any] = {}
        """What calls have persisted. It is replaced at each change, so a call can tell that it has missed one."""
        self.shares: dict[int, Share] = {}
        self.records = Records()
        self.keeper = Keeper()
        self.active = 0
        self.stopping = self.leaving = False
        self.idle = asyncio.Event()
        self.entered: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._asked_to_stop = asyncio.Event()
        self._batchers: dict[str, Batcher] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def persist(self, variable: contextvars.ContextVar[Any], value: Any) -> None:
        context = self.context.copy()
        context.run(variable.set, value)
        self.context, self.layer = context, {**self.layer, variable: value}

    def batcher(self, step: Step) -> Batcher:
        assert isinstance(step.method, str) and step.batching is not None
        if step.method not in self._batchers:
            method = getattr(self.instance, step.method)
            self._batchers[step.method] = Batcher(self, f"{self.name}.{step.method}", method, step.batching)
        return self._batchers[step.method]

    def start_task(self, coroutine: Coroutine[Any, Any, None], name: str) -> None:
        """Start a task in the loop's own context. The lifespan is not left before it ends."""
        task = self.loop.create_task(coroutine, name=name, context=self.context.copy())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def live(self) -> None:
        """Enter the lifespan, and leave it when the actor is stopping and its calls have finished."""
        async with self.instance.lifespan(self.group):
            self.context = contextvars.copy_context()
            self.context.run(OPEN_SCOPE.set, None)
            service.resolve(self.entered, None)
            try:
                await self._asked_to_stop.wait()
                for _ in range(3):  # turns enough to read the calls that were sent before the order to stop
                    await asyncio.sleep(0)
                self.stopping = True
                while self.active:
                    self.idle.clear()
                    await self.idle.wait()
            finally:
                self.stopping = self.leaving = True
            await asyncio.gather(*self._tasks)

    def begin_stopping(self) -> None:
        self._asked_to_stop.set()

    async def finish_writing(self) -> None:
        deadline = self.loop.time() + _LAST_WORDS_SECONDS
        self.hub.flush()
        while not all(link.is_idle() for link in self.hub.links()) and self.loop.time() < deadline:
            await asyncio.sleep(0.002)  # once in an actor's life: not worth an event on the hot path

    def _on_install(self, link: Link, message: Message) -> None:
        self.hub.supersede(link)
        if (live := message[7]) is not None:
            self.keeper.attach(link, live)
        Share(self, link, message).install()

    def _on_forget(self, link: Link, message: Message) -> None:
        self.keeper.forget(link, message[2])

    handlers = {messages.INSTALL: _on_install, messages.FORGET: _on_forget}
