"""One loop's calls to one owner's state actor. Those in flight when the link is lost are sent again."""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

from .._actor.context import Activity, ScopeName, aside
from .._caller.deployments.endpoints import Endpoint, Unavailable
from .._errors import RecoveryFailed
from .._interfaces import Payload
from .._protocol import messages
from .._transport import service
from .._transport.hubs import Hub, current_hub, new_port
from .._transport.links import Link, Message, SocketLink
from .finding import find_state_actor
from .serving import Invocation, scope_closed

_MAX_DEATHS = 8
"""A call that has seen this many lives of the state actor end, with no word from any, is taken to be what ends them."""
_IDLE_SECONDS = 60.0
"""How long a client with no link and no calls is kept. Its owner may be gone for good."""


class _Pending:
    __slots__ = ("answer", "error", "fields", "lives", "waiter")

    def __init__(self, fields: tuple[Any, ...], waiter: asyncio.Future[None]) -> None:
        self.fields = fields
        self.waiter = waiter
        self.answer: tuple[bool, Payload] | None = None
        self.error: Callable[[], Exception] | None = None
        self.lives: frozenset[str] = frozenset()


def client_for(owner: str) -> Client:
    hub = current_hub()
    clients: dict[str, Client] = hub.residents.setdefault(Client, {})
    if owner not in clients:
        clients[owner] = Client(hub, owner, clients)
    return clients[owner]


class Client:
    def __init__(self, hub: Hub, owner: str, clients: dict[str, Client]) -> None:
        self._hub = hub
        self._owner = owner
        self._clients = clients
        self._port = new_port()
        self._ids = itertools.count()
        self._pending: dict[int, _Pending] = {}
        self._received: list[tuple[int, int]] = []
        """The answers that the state actor need keep no longer. They go with the next request."""
        self._link: Link | None = None
        self._connecting = False
        self._via = b""
        hub.ports[self._port] = self
        hub.itself.on_lost[self] = lambda _: self._give_up(scope_closed)

    async def request(
        self, scope: ScopeName, ledger: int, key: Hashable, call: Invocation, node: Activity | None
    ) -> tuple[bool, Payload]:
        id, loop = next(self._ids), self._hub.loop
        pending = self._pending[id] = _Pending((scope.number, ledger, key, call), loop.create_future())
        if self._link is not None:
            self._send(self._link, id, pending)
            self._hub.settle(len(self._pending) == 1)
        elif not self._connecting:
            self._via = scope.via
            self._connect()
        try:
            await pending.waiter
            while pending.answer is None and pending.error is None:
                pending.waiter = loop.create_future()
                await aside(pending.waiter, f"{call[1]}.{call[2]}, a remote object's method")
        finally:
            unanswered = self._pending.pop(id, None) is not None
            if unanswered and self._link is not None:
                may_return = key is not None and node is not None and node.cancelled
                self._link.send((messages.WITHDRAW, messages.STATE_PORT, self._port, id, scope.number, may_return))
            elif key is None:
                self._received.append((scope.number, id))
        if pending.error is not None:
            raise pending.error()
        assert pending.answer is not None
        return pending.answer

    def _send(self, link: Link, id: int, pending: _Pending) -> None:
        scope, ledger, key, call = pending.fields
        received, self._received = self._received, []
        link.post((messages.REQUEST, messages.STATE_PORT, self._port, id, scope, ledger, key, received, *call))

    def _on_waiting(self, link: Link, message: Message) -> None:
        if pending := self._pending.get(message[2]):
            pending.lives = frozenset()
            service.wake(pending.waiter)

    def _on_answer(self, link: Link, message: Message) -> None:
        if pending := self._pending.pop(message[2], None):
            pending.answer = message[3:]
            service.wake(pending.waiter)

    handlers = {messages.WAITING: _on_waiting, messages.ANSWER: _on_answer}

    def _connect(self) -> None:
        self._connecting = True
        found = functools.partial(service.post, self._hub.loop, self._found)
        service.spawn(find_state_actor(self._owner, self._via)).add_done_callback(found)

    def _found(self, future: concurrent.futures.Future[Endpoint | None]) -> None:
        endpoint = None if future.cancelled() or future.exception() else future.result()
        if endpoint is None:
            self._give_up(scope_closed)
        elif not self._hub.closed:
            endpoint.reach(self._hub, None, functools.partial(self._reached, endpoint))

    def _reached(self, endpoint: Endpoint, link: Link | BaseException) -> None:
        if isinstance(link, SocketLink):
            self._link, self._connecting = link, False
            link.on_lost[self] = self._lost
            for id, pending in self._pending.items():
                self._send(link, id, pending)
            self._hub.settle(alone=True)
        elif not isinstance(link, Unavailable):
            self._give_up(scope_closed)
        elif endpoint.death is not None:  # its owner starts another, which may fail to start as well
            self._note_death(endpoint.ref.id)
            self._reconnect()
        elif link.passing:
            self._reconnect()
        else:
            self._give_up(link.problem.error)

    def _lost(self, link: Link) -> None:
        assert isinstance(link, SocketLink) and link.address is not None
        self._link = None
        self._note_death(link.address.life)
        self._reconnect()

    def _note_death(self, life: str) -> None:
        for id, pending in list(self._pending.items()):
            pending.lives |= {life}
            if len(pending.lives) >= _MAX_DEATHS:
                self._fail(id, functools.partial(_deadly, *pending.fields[3][1:3]))

    def _reconnect(self) -> None:
        self._connecting = False
        if self._hub.closed:
            return
        if self._pending:
            self._connect()
        else:
            self._hub.loop.call_later(_IDLE_SECONDS, self._expire)

    def _expire(self) -> None:
        if self._link is None and not self._connecting:
            self._give_up(scope_closed)

    def _fail(self, id: int, error: Callable[[], Exception]) -> None:
        pending = self._pending.pop(id)
        pending.error = error
        service.wake(pending.waiter)

    def _give_up(self, error: Callable[[], Exception]) -> None:
        if self._clients.get(self._owner) is self:
            del self._clients[self._owner]
        self._hub.ports.pop(self._port, None)
        self._hub.itself.on_lost.pop(self, None)
        for id in list(self._pending):
            self._fail(id, error)


def _deadly(name: str, method: str) -> RecoveryFailed:
    return RecoveryFailed(
        f"The state actor died {_MAX_DEATHS} times while {name}.{method} was in flight. "
        "That call or another beside it ends its process, or it cannot start. Ray's logs tell which."
    )
