"""Finding the state actor of a scope's owner, and asking the owner to start one if it has none."""

from __future__ import annotations

import asyncio
import marshal
from collections.abc import Callable, Iterable

import anyio

from .. import _session as sessions
from .._caller.deployments.endpoints import Endpoint, endpoint_for
from .._caller.executions import scopes
from .._interfaces import Address, current_backend
from .._protocol import messages
from .._transport import service
from .._transport.hubs import Hub, common_ports, current_hub, new_port
from .._transport.links import Link, Message
from .owners import NAMESPACE, own_state_actor, state_actor_name

_PATIENCE_SECONDS = 3.0
"""How long a live owner may take to replace a state actor that was killed for good."""


async def find_state_actor(owner: str, via: bytes) -> Endpoint | None:
    """Give `None` if the owner has gone. It runs on the service loop."""
    endpoint = await _look_up(owner)
    if endpoint is None and via:
        await _ask_through(via, owner, 0)
        endpoint = await _look_up(owner)
    deadline = anyio.current_time() + _PATIENCE_SECONDS
    while endpoint is None and anyio.current_time() < deadline:
        await anyio.sleep(0.05)  # there is no link to the owner here, on which it could announce one
        endpoint = await _look_up(owner)
    return endpoint


async def _look_up(owner: str) -> Endpoint | None:
    backend = current_backend()
    try:
        if owner == service.PROCESS:
            endpoint = own_state_actor()
        else:
            endpoint = endpoint_for(await asyncio.to_thread(backend.find, state_actor_name(owner), NAMESPACE))
    except ValueError:
        return None
    return endpoint if endpoint.death is None else None


async def _ask_through(via: bytes, owner: str, broken: int) -> None:
    hub, done = current_hub(), asyncio.Event()
    address, group = marshal.loads(via)
    hub.reach(
        Address(*address),
        group,
        lambda link: _Question(hub, [link] if isinstance(link, Link) else [], (owner, broken), done.set).ask(),
    )
    await done.wait()


class _Question:
    """Asks over each of some links, until one answers or all are lost."""

    def __init__(self, hub: Hub, links: Iterable[Link], wish: tuple[str, int], done: Callable[[], None]) -> None:
        self._hub = hub
        self._links = set(links)
        self._wish = wish
        self._done = done
        self._port = new_port()

    def ask(self) -> None:
        self._hub.ports[self._port] = self
        for link in self._links:
            link.on_lost[self] = self._lost
            link.send((messages.WANT, messages.OWNER_PORT, self._port, *self._wish))
        self._lost(None)

    def _lost(self, link: Link | None) -> None:
        self._links.discard(link)
        if not self._links:
            self._on_answer()

    def _on_answer(self, link: Link | None = None, message: Message = ()) -> None:
        self._hub.ports.pop(self._port, None)
        for other in self._links:
            other.on_lost.pop(self, None)
        self._done()

    handlers = {messages.ANSWER: _on_answer}


class _OwnerPort:
    def _on_want(self, link: Link, message: Message) -> None:
        _, _, port, owner, broken = message

        def answer() -> None:
            link.send((messages.ANSWER, port))

        if owner != service.PROCESS:
            callers = [other for other in link.hub.accepted.values() if other.peer.startswith(owner)]
            _Question(link.hub, callers, (owner, broken), answer).ask()
            return
        if broken:
            scopes.break_barriers(broken)
        elif sessions.active_session() is not None:
            own_state_actor()
        answer()

    handlers = {messages.WANT: _on_want}


common_ports[messages.OWNER_PORT] = _OwnerPort()
scopes.Hooks.tell_broken = lambda scope: service.spawn(_ask_through(scope.via, scope.owner, scope.number))
