"""Tells another process's state actor when this process's executions end, so that the actor can drop their ledgers.

This is needed when a retrier in this process uses a scope that another process owns. The state actor cannot dial this
process, which may not be listening. So the actor sends an `AskOwner`, and this process dials the actor. `retriers` is
the state actor's end of the link.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from .._engine.deployments.endpoint import Endpoint
from .._engine.scopes import Scopes, ScopeStatus
from .._parts import parts
from .._transport import service
from .._transport.hub import current_hub
from .._transport.link import Link, Receiver
from .._wire.addresses import STATE_PORT, new_port
from .._wire.failures import Failure
from .._wire.messages import Inquire, Introduce, Status

_PAUSE_SECONDS = 0.2


class Reporter(Receiver):
    """Answers one state actor's inquiries about this process's executions. It runs on the service loop."""

    def __init__(self, watcher: str) -> None:
        """`watcher` is the process that owns the state actor."""
        self.tried = asyncio.Event()
        """Is set after each try to connect, whether or not that succeeds, and is cleared when the link is lost."""
        self._watcher = watcher
        self._scopes = parts[Scopes]
        self._link: Link | None = None

    async def run(self, find: Callable[[], Awaitable[Endpoint | None]]) -> None:
        """Stay connected to the state actor through its restarts, until `find` says that the actor's owner has gone."""
        hub, port = current_hub(), new_port()
        hub.ports[port] = self
        try:
            while (endpoint := await find()) is not None and not hub.closed:
                reached: asyncio.Queue[Link | Failure] = asyncio.Queue()
                endpoint.reach(hub, None, reached.put_nowait)
                link = await reached.get()
                self.tried.set()
                if isinstance(link, Failure) or not link.open:
                    await asyncio.sleep(_PAUSE_SECONDS)
                    continue
                self._link, link.on_lost[self] = link, reached.put_nowait
                link.send_now(Introduce(STATE_PORT, port, service.PROCESS))
                await reached.get()
                self._link = None
                self.tried.clear()
        finally:
            hub.ports.pop(port, None)
            self.tried.set()

    def report(self, number: int, status: ScopeStatus) -> None:
        if self._link is not None:
            broken, ending = status
            self._link.send_now(Status(STATE_PORT, (service.PROCESS, number), broken, ending[:]))

    def _on_inquire(self, link: Link, message: Inquire) -> None:
        self._scopes.watch(message.number, self._watcher)
        self.report(message.number, self._scopes.status(message.number))

    handlers = {Inquire: _on_inquire}
