"""One loop's calls to one owner's state actor. Those in flight when the link is lost are sent again."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable

from .._actor.context import Activity, ScopeName, aside
from .._caller.deployments.endpoints import Endpoint
from .._codec.failures import Cause, Failure
from .._codec.payloads import size_of
from .._errors import RecoveryFailed
from .._parts import parts
from .._protocol.addresses import STATE_PORT, LoopAddress, new_port
from .._protocol.credit import EDGE_WINDOW, MESSAGE_COST, SendWindow
from .._protocol.messages import Received, Reply, StateCall, Waiting, Withdraw
from .._transport import service
from .._transport.hubs import Hub
from .._transport.links import Link, Receiver
from .finding import StateService
from .serving import Invocation, scope_closed

_new_message = tuple.__new__  # a named tuple's own is written in Python

_MAX_DEATHS = 8
"""A call that has seen this many lives of the state actor end, with no word from any, is taken to be what ends them."""
_IDLE_SECONDS = 60.0
"""How long a client with no link and no calls is kept. Its owner may be gone for good."""


class _Pending:
    __slots__ = ("error", "lives", "message", "reply", "waiter")

    def __init__(self, message: StateCall, waiter: asyncio.Future[None]) -> None:
        self.message = message
        self.waiter = waiter
        self.reply: Reply | None = None
        self.error: Callable[[], Exception] | None = None
        self.lives: frozenset[str] = frozenset()


class Clients(dict[str, "Client"]):
    """One loop's clients, by owner."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub

    def __missing__(self, owner: str) -> Client:
        client = self[owner] = Client(self._hub, owner, self)
        return client


class Client(Receiver):
    def __init__(self, hub: Hub, owner: str, clients: Clients) -> None:
        self._hub = hub
        self._owner = owner
        self._clients = clients
        self._port = new_port()
        self._ids = itertools.count()
        self._pending: dict[int, _Pending] = {}
        self._unsent: OrderedDict[int, StateCall] = OrderedDict()
        self._window = SendWindow(EDGE_WINDOW)
        self._charged: dict[int, int] = {}
        """The cost of each call that has been sent, and that the state actor has yet to show that it has read."""
        self._received: list[tuple[int, int]] = []
        """The answers that the state actor need keep no longer. They go with the next call, if that comes at once."""
        self._link: Link | None = None
        self._connecting = self._has_connected = self._acknowledging = False
        self._via = LoopAddress()
        hub.ports[self._port] = self
        hub.itself.on_lost[self] = lambda _: self._give_up(scope_closed)

    async def request(
        self, scope: ScopeName, ledger: int, key: Hashable, call: Invocation, node: Activity | None
    ) -> Reply:
        id, loop = next(self._ids), self._hub.loop
        received, self._received = self._received, []
        message = _new_message(StateCall, (STATE_PORT, self._port, id, scope.number, ledger, key, received, *call))
        pending = self._pending[id] = _Pending(message, loop.create_future())
        try:
            if self._link is not None and not self._unsent and self._window.room > 0:
                self._send(self._link, id, message)
            else:
                self._unsent[id] = message
                if self._link is not None:
                    self._send_unsent(self._link)
                elif not self._connecting:
                    self._via = scope.via
                    self._connect()
            await pending.waiter
            while pending.reply is None and pending.error is None:
                pending.waiter = loop.create_future()
                await aside(pending.waiter, f"{message.name}.{message.method}, a remote object's method")
        finally:
            unanswered = self._pending.pop(id, None) is not None
            if pending.reply is None:  # it may never have been sent
                self._received += received
                if self._unsent.pop(id, None) and not pending.lives:
                    unanswered = False
            if unanswered and self._link is not None:
                may_return = key is not None and node is not None and node.cancelled
                self._link.send_now(Withdraw(STATE_PORT, self._port, id, scope.number, may_return))
            elif key is None:
                if not self._acknowledging and not loop.is_closed():
                    self._acknowledging = True
                    loop.call_soon(self._acknowledge, context=contextvars.Context())
                self._received.append((scope.number, id))
        if pending.error is not None:
            raise pending.error()
        assert pending.reply is not None
        return pending.reply

    def _send(self, link: Link, id: int, message: StateCall) -> None:
        cost = MESSAGE_COST + size_of(message.arguments)
        link.send(message)
        self._charged[id] = cost
        self._window.room -= cost
        self._hub.writer.settle(len(self._pending) == 1)

    def _credit(self, link: Link, id: int) -> None:
        self._window.room += self._charged.pop(id, 0)
        if self._unsent:
            self._send_unsent(link)

    def _send_unsent(self, link: Link) -> None:
        while self._unsent and self._window.room > 0:
            self._send(link, *self._unsent.popitem(last=False))

    def _acknowledge(self) -> None:
        """This loop may never call again, or even turn."""
        self._acknowledging = False
        if self._received and self._link is not None:
            received, self._received = self._received, []
            self._link.send_now(Received(STATE_PORT, self._port, received))

    def _on_waiting(self, link: Link, message: Waiting) -> None:
        if pending := self._pending.get(message.id):
            pending.lives = frozenset()
            service.wake(pending.waiter)
        self._credit(link, message.id)

    def _on_reply(self, link: Link, reply: Reply) -> None:
        if pending := self._pending.get(reply.id):
            pending.reply = reply
            service.wake(pending.waiter)
            del self._pending[reply.id]
        self._credit(link, reply.id)

    handlers = {Waiting: _on_waiting, Reply: _on_reply}

    def _connect(self) -> None:
        found = functools.partial(service.post, self._hub.loop, self._found)
        service.spawn(parts[StateService].find(self._owner, self._via)).add_done_callback(found)
        self._connecting = True

    def _found(self, future: concurrent.futures.Future[Endpoint | None]) -> None:
        endpoint = None if future.cancelled() or future.exception() else future.result()
        if endpoint is None:
            self._give_up(scope_closed)
        elif not self._hub.closed:
            endpoint.reach(self._hub, None, functools.partial(self._reached, endpoint))

    def _reached(self, endpoint: Endpoint, link: Link | Failure) -> None:
        if isinstance(link, Link):
            self._link, self._connecting, self._has_connected = link, False, True
            link.on_lost[self] = self._lost
            self._unsent = OrderedDict((id, pending.message) for id, pending in self._pending.items())
            self._window, self._charged = SendWindow(EDGE_WINDOW), {}
            self._send_unsent(link)
            self._acknowledge()
            self._hub.writer.settle(alone=True)
        elif endpoint.death is not None:  # its owner starts another, which may fail to start as well
            self._note_death(endpoint.ref.id)
            self._reconnect()
        elif link.is_fault or (self._has_connected and link.cause is Cause.UNREACHABLE):
            self._reconnect()  # one that is only paused may yet run what it was sent, so that must not fail
        else:
            self._give_up(link.error)

    def _lost(self, link: Link) -> None:
        assert link.address is not None
        self._link = None
        self._note_death(link.address.life)
        self._reconnect()

    def _note_death(self, life: str) -> None:
        for id, pending in list(self._pending.items()):
            pending.lives |= {life}
            if len(pending.lives) >= _MAX_DEATHS:
                self._fail(id, functools.partial(_deadly, pending.message.name, pending.message.method))

    def _reconnect(self) -> None:
        self._connecting = False
        if self._hub.closed:
            return
        if StateService not in parts:
            self._give_up(scope_closed)
        elif self._pending:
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
        self._acknowledge()
        for id in list(self._pending):
            self._fail(id, error)


def _deadly(name: str, method: str) -> RecoveryFailed:
    return RecoveryFailed(
        f"The state actor died {_MAX_DEATHS} times while {name}.{method} was in flight. "
        "That call or another beside it ends its process, or it cannot start. Ray's logs tell which."
    )
