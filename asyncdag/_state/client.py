"""The caller's end of the link to a state actor.

Each loop has one `Client` for each owner whose scopes it uses. When the link is lost, the client reconnects and sends
the unanswered calls again. That is safe because the state actor deduplicates calls.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator

from .._engine.deployments.endpoint import Endpoint
from .._errors import RecoveryFailed
from .._parts import parts
from .._runtime.context import Activity, wait_without_slot
from .._snapshot.receivers import CallKey, MakesCalls
from .._transport import service
from .._transport.hub import Hub
from .._transport.link import Link, Receiver
from .._wire.addresses import STATE_PORT, LoopAddress, new_port
from .._wire.contexts import Packed, ScopeName
from .._wire.credit import EDGE_WINDOW, SendWindow, message_cost
from .._wire.failures import Cause, Failure
from .._wire.messages import Received, Reply, StateCall, Waiting, Withdraw
from .request import Invocation, scope_closed
from .state_service import StateService

# Faster than a named tuple's own `__new__`, which is written in Python.
_new_message = tuple.__new__

_MAX_DEATHS = 8
"""A call fails once this many incarnations of the state actor have died without acknowledging it.

The call may be the cause of the deaths, so it must not be sent again for ever.
"""
_IDLE_SECONDS = 60.0
"""How long a client with no link and no calls is kept. The limit is needed because the owner may have exited."""


class _Pending:
    """A call that has not been answered yet."""

    __slots__ = ("error", "incarnations", "message", "reply", "waiter")

    def __init__(self, message: StateCall, waiter: asyncio.Future[None]) -> None:
        self.message = message
        self.waiter = waiter
        """Is woken by the reply, by an error, or by a `Waiting` message."""
        self.reply: Reply | None = None
        self.error: Callable[[], Exception] | None = None
        """Makes the exception to raise, if the client has given up on the call."""
        self.incarnations: frozenset[str] = frozenset()
        """The incarnations of the state actor that were lost since the actor last acknowledged this call."""


class Clients(dict[str, "Client"]):
    """One loop's clients, by owner process. A client is made on first use."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub

    def __missing__(self, owner: str) -> Client:
        client = self[owner] = Client(self._hub, owner, self)
        return client


class Client(Receiver, MakesCalls):
    """Sends one loop's calls to the state actor of one owner, with flow control and reconnection."""

    def __init__(self, hub: Hub, owner: str, clients: Clients) -> None:
        self._hub = hub
        self._owner = owner
        self._clients = clients
        self._port = new_port()
        self._ids = itertools.count()
        self._pending: dict[int, _Pending] = {}
        self._unsent: OrderedDict[int, StateCall] = OrderedDict()
        """The calls that are waiting for a link or for credit, in order."""
        self._window = SendWindow(EDGE_WINDOW)
        self._charged: dict[int, int] = {}
        """By call id: the credit taken by each call that was sent, and that the state actor has not acknowledged."""
        self._received: list[tuple[int, int]] = []
        """The scope and the id of each answer that the state actor may forget.

        The next call carries this list if that call is made at once. Otherwise `_acknowledge` sends the list.
        """
        self._link: Link | None = None
        self._connecting = self._has_connected = self._acknowledging = False
        self._via = LoopAddress()
        hub.ports[self._port] = self
        hub.itself.on_lost[self] = lambda _: self._give_up(scope_closed)

    async def request(self, scope: ScopeName, effect: Packed | None, call: Invocation, node: Activity | None) -> Reply:
        """Send a call and return its reply. Cancelling withdraws the call.

        `effect` is a packed `Effect` if a retry may repeat the call. `node` is the running call that makes this one, if
        there is any.
        """
        id, loop = next(self._ids), self._hub.loop
        received = tuple(self._received)
        self._received.clear()
        message = _new_message(StateCall, (STATE_PORT, self._port, id, scope.number, effect, False, received, *call))
        pending = self._pending[id] = _Pending(message, loop.create_future())
        try:
            if self._link is not None and not self._unsent and not self._window.full:
                self._send(self._link, id, message)
            else:
                self._unsent[id] = message
                if self._link is not None:
                    self._send_unsent(self._link)
                elif not self._connecting:
                    self._via = scope.via
                    self._connect()
            await pending.waiter
            # A `Waiting` message says that the reply is not coming soon, so wait on without holding a slot.
            while pending.reply is None and pending.error is None:
                pending.waiter = loop.create_future()
                await wait_without_slot(pending.waiter, f"{message.name}.{message.method}, a remote object's method")
        finally:
            unanswered = self._pending.pop(id, None) is not None
            # The message may never have been sent, so the acknowledgements that it carried must go again.
            if pending.reply is None:
                self._received += received
                if self._unsent.pop(id, None) and not pending.incarnations:
                    unanswered = False
            if unanswered and self._link is not None:
                may_return = effect is not None and node is not None and node.cancelled
                self._link.send_now(Withdraw(STATE_PORT, self._port, id, scope.number, may_return))
            elif effect is None:
                if not self._acknowledging and not loop.is_closed():
                    self._acknowledging = True
                    loop.call_soon(self._acknowledge, context=contextvars.Context())
                self._received.append((scope.number, id))
        if pending.error is not None:
            raise pending.error()
        assert pending.reply is not None
        return pending.reply

    def awaited_calls(self) -> Iterator[tuple[asyncio.Future[None], CallKey]]:
        return ((pending.waiter, (self._port, id)) for id, pending in self._pending.copy().items())

    def _send(self, link: Link, id: int, message: StateCall) -> None:
        cost = message_cost(message.arguments)
        link.send(message)
        self._charged[id] = cost
        self._window.charge(cost)
        self._hub.writer.settle(len(self._pending) == 1)

    def _credit(self, link: Link, id: int) -> None:
        """Take back the credit of a call that the state actor has read, and send the calls that were waiting for it."""
        self._window.ack(self._charged.pop(id, 0))
        if self._unsent:
            self._send_unsent(link)

    def _send_unsent(self, link: Link) -> None:
        while self._unsent and not self._window.full:
            self._send(link, *self._unsent.popitem(last=False))

    def _acknowledge(self) -> None:
        """Tell the state actor which answers it may forget.

        The message is written at once, since this loop may never make another call, or even run another iteration.
        """
        self._acknowledging = False
        if self._received and self._link is not None:
            received, self._received = self._received, []
            self._link.send_now(Received(STATE_PORT, self._port, received))

    def _on_waiting(self, link: Link, message: Waiting) -> None:
        if pending := self._pending.get(message.id):
            pending.incarnations = frozenset()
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
        """Look for the state actor on the service loop. `_found` and then `_reached` continue on this loop."""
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
        """Send every pending call on a new link. If dialling has failed, try again or give up."""
        if isinstance(link, Link):
            self._link, self._connecting, self._has_connected = link, False, True
            link.on_lost[self] = self._lost
            self._unsent = OrderedDict((id, pending.message) for id, pending in self._pending.items())
            self._window, self._charged = SendWindow(EDGE_WINDOW), {}
            self._send_unsent(link)
            self._acknowledge()
            self._hub.writer.settle(alone=True)
        elif endpoint.death is not None:
            # The owner replaces an actor that is dead for good. Count the death, as the next may not start either.
            self._note_death(endpoint.ref.id)
            self._reconnect()
        elif link.is_fault or (self._has_connected and link.cause is Cause.UNREACHABLE):
            # An unreachable actor may be merely paused, and may yet run the calls that it was sent. Those calls must
            # not be reported as failed.
            self._reconnect()
        else:
            self._give_up(link.error)

    def _lost(self, link: Link) -> None:
        assert link.address is not None
        self._link = None
        for id, pending in self._pending.items():
            if pending.message.effect is not None and id not in self._unsent:
                pending.message = pending.message._replace(resent=True)
        self._note_death(link.address.incarnation)
        self._reconnect()

    def _note_death(self, incarnation: str) -> None:
        """Count a lost incarnation against every pending call, and fail the calls that have reached `_MAX_DEATHS`."""
        for id, pending in list(self._pending.items()):
            pending.incarnations |= {incarnation}
            if len(pending.incarnations) >= _MAX_DEATHS:
                self._fail(id, functools.partial(_too_many_deaths, pending.message.name, pending.message.method))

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
        """Unregister this client, and fail all of its pending calls."""
        if self._clients.get(self._owner) is self:
            del self._clients[self._owner]
        self._hub.ports.pop(self._port, None)
        self._hub.itself.on_lost.pop(self, None)
        self._acknowledge()
        for id in list(self._pending):
            self._fail(id, error)


def _too_many_deaths(name: str, method: str) -> RecoveryFailed:
    return RecoveryFailed(
        f"The state actor died {_MAX_DEATHS} times while {name}.{method} was in flight. "
        "That call or another beside it ends its process, or it cannot start. Ray's logs tell which."
    )
