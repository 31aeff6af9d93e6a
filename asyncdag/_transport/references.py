"""Carrying a message's references (`ObjectRef`s and actor handles) by a call of the backend's.

Ray counts a reference only if it travels in one of Ray's own calls; pickled by hand, it is pinned for good. The end
that dialled makes that call either way, since only the other end is sure to be an actor.
"""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable

from .._interfaces import ActorRef, Backend
from .._parts import ProcessPart, parts
from .._protocol.addresses import Address
from .._weak import WeakTable
from . import service


class RefChannel:
    def __init__(
        self, connection: str, address: Address | None, on_arrival: Callable[[], object], cut: Callable[[], None]
    ) -> None:
        """`address` is `None` at the end that listened. Any thread may call `on_arrival`."""
        self._connection = connection
        self._address = address
        self._on_arrival = on_arrival
        self._cut = cut
        self._tickets = itertools.count()
        self._arrived: dict[int, list[object]] = {}
        self._actor: ActorRef | None = None
        self.parked: dict[int, list[object]] = {}
        """Those that the other end has yet to fetch."""
        if address is None:
            parts[_Listening][connection] = self

    def send(self, refs: list[object]) -> int:
        """Set references on their way, and return the ticket by which the message names them."""
        ticket = next(self._tickets)
        if self._address is None:
            self.parked[ticket] = refs
        else:
            service.start(self._ask(self._address, _deposit, ticket, refs))
        return ticket

    def fetch(self, ticket: int) -> None:
        if self._address is not None:
            service.start(self._ask(self._address, _collect, ticket))

    async def _ask(
        self, address: Address, question: Callable[..., Awaitable[list[object] | None]], ticket: int, *args: object
    ) -> None:
        try:
            self._actor = self._actor or await parts[Backend].revive(address.actor)
            refs = await self._actor.ask(question, self._connection, ticket, *args)
        except Exception:
            self._cut()  # those that wait on the link will find out why
        else:
            if refs is not None:
                self.arrive(ticket, refs)

    def arrive(self, ticket: int, refs: list[object]) -> None:
        self._arrived[ticket] = refs
        self._on_arrival()

    def has(self, ticket: int) -> bool:
        return ticket in self._arrived

    def take(self, ticket: int) -> list[object]:
        return self._arrived.pop(ticket)

    def close(self) -> None:
        if self._address is None:
            parts[_Listening].pop(self._connection, None)
        self.parked.clear()
        self._arrived.clear()


class _Listening(WeakTable[str, RefChannel], ProcessPart):
    """The channels of the links that this process has accepted, by connection."""


async def _deposit(process: object, connection: str, ticket: int, refs: list[object]) -> None:
    await service.turn()  # the dialler may have finished its handshake a moment before the listener made its link
    if channel := parts[_Listening].get(connection):
        channel.arrive(ticket, refs)


async def _collect(process: object, connection: str, ticket: int) -> list[object] | None:
    channel = parts[_Listening].get(connection)
    return channel.parked.pop(ticket, None) if channel else None
