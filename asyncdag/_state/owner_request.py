"""Sends an `AskOwner` request to a process that cannot be dialled.

Only actors listen for connections, but the owner of a scope or of an execution may be any process, such as a script's.
So the request goes to an actor's loop that the owner has dialled, and `state_service.OwnerPort` on that loop forwards
the request over the owner's link.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable

from .._transport.hub import Hub, current_hub
from .._transport.link import Link, Receiver
from .._wire.addresses import OWNER_PORT, LoopAddress, new_port
from .._wire.failures import Failure
from .._wire.messages import AskOwner, Reply


async def ask_owner_via(via: LoopAddress, owner: str, *, broken: int = 0, watcher: str = "") -> None:
    """Send a request to the process `owner` by way of the loop `via`. Return when it is answered or undeliverable.

    By default the owner is asked to start its state actor. With `broken`, the owner breaks the barriers of the scope
    with that number instead. With `watcher`, the owner starts reporting to the state actor of that process.
    """
    hub, done = current_hub(), asyncio.Event()

    def reached(link: Link | Failure) -> None:
        OwnerRequest(hub, [link] if isinstance(link, Link) else [], done.set).ask(owner, broken, watcher)

    hub.reach(*via.unpack(), reached)
    await done.wait()


class OwnerRequest(Receiver):
    """Sends an `AskOwner` over several links, and calls `done` when the first reply comes or all the links are lost."""

    def __init__(self, hub: Hub, links: Iterable[Link], done: Callable[[], None]) -> None:
        self._hub = hub
        self._links = set(links)
        self._done = done
        self._port = new_port()

    def ask(self, owner: str, broken: int, watcher: str) -> None:
        self._hub.ports[self._port] = self
        for link in self._links:
            link.on_lost[self] = self._lost
            link.send_now(AskOwner(OWNER_PORT, self._port, owner, broken, watcher))
        # Finish at once if there are no links.
        self._lost(None)

    def _lost(self, link: Link | None) -> None:
        self._links.discard(link)
        if not self._links:
            self._on_reply()

    def _on_reply(self, link: Link | None = None, reply: Reply | None = None) -> None:
        self._hub.ports.pop(self._port, None)
        for other in self._links:
            other.on_lost.pop(self, None)
        self._done()

    handlers = {Reply: _on_reply}
