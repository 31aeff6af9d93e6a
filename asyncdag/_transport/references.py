"""Carrying a message's references (`ObjectRef`s and actor handles) by a call of the backend's.

Ray counts a reference only if it travels in one of Ray's own calls; pickled by hand, it is pinned for good. The end
that dialled makes that call either way, since only the other end is sure to be an actor. A message waits for its
references, and those behind it wait too, so that a link keeps its order.
"""

from __future__ import annotations

import itertools
from collections import deque
from typing import TYPE_CHECKING, Any

from .._codec.payloads import Parcel
from .._interfaces import ActorRef, current_backend
from . import service

if TYPE_CHECKING:
    from .links import Message, SocketLink

_listening: dict[str, Handover] = {}


class Handover:
    def __init__(self, link: SocketLink, connection: str) -> None:
        self._link = link
        self._connection = connection
        self._tickets = itertools.count()
        self._arrived: dict[int, list[Any]] = {}
        self._actor: ActorRef | None = None
        self.parked: dict[int, list[Any]] = {}
        self.held: deque[tuple[Message, int | None, list[tuple[Parcel, int]]]] = deque()
        if link.address is None:
            _listening[connection] = self

    def send(self, refs: list[Any]) -> int:
        """Set references on their way, and give the ticket by which the message names them."""
        ticket = next(self._tickets)
        if self._link.address is None:
            self.parked[ticket] = refs
        else:
            service.spawn(self._ask(_deposit, ticket, refs))
        return ticket

    def receive(self, message: Message, ticket: int | None, wanted: list[tuple[Parcel, int]]) -> None:
        self.held.append((message, ticket, wanted))
        if ticket is not None and self._link.address is not None:
            service.spawn(self._ask(_take, ticket))
        self._release()

    async def _ask(self, question: Any, ticket: int, *args: Any) -> None:
        link = self._link
        assert link.address is not None
        try:
            self._actor = self._actor or current_backend().revive(link.address.actor)
            refs = await self._actor.ask(question, self._connection, ticket, *args)
        except Exception:
            link.pipe.cut()  # those that wait on the link will find out why
        else:
            if refs is not None:
                self.arrive(ticket, refs)

    def arrive(self, ticket: int, refs: list[Any]) -> None:
        self._arrived[ticket] = refs
        service.post(self._link.hub.loop, self._release)

    def _release(self) -> None:
        while self.held:
            message, ticket, wanted = self.held[0]
            if ticket is not None:
                if ticket not in self._arrived:
                    return
                refs = iter(self._arrived.pop(ticket))
                for parcel, count in wanted:
                    parcel.refs = list(itertools.islice(refs, count))
            self.held.popleft()
            self._link.deliver(message)
            self._link.hub.stir()

    def close(self) -> None:
        if self._link.address is None:
            del _listening[self._connection]
        self.held.clear()
        self.parked.clear()
        self._arrived.clear()


async def _deposit(runtime: Any, connection: str, ticket: int, refs: list[Any]) -> None:
    await runtime.listener.adopted(connection)
    if handover := _listening.get(connection):
        handover.arrive(ticket, refs)


async def _take(runtime: Any, connection: str, ticket: int) -> list[Any] | None:
    handover = _listening.get(connection)
    return handover.parked.pop(ticket, None) if handover else None
