"""`RefChannel`, which carries a message's references (`ObjectRef`s and actor handles) beside a link.

Ray counts a reference only if it travels in one of Ray's own calls. A reference that is pickled by hand is pinned for
good. So the references go in a control call, and the message carries only a *ticket*, a number that identifies them.

Only the listening end of a link is sure to be an actor, so the dialling end makes the control call in both directions.
It pushes the references that it sends (`_deposit`), and pulls the references that it receives (`_collect`).
"""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable

from .._interfaces import ActorRef, Backend
from .._parts import ProcessPart, parts
from .._weak import WeakTable
from .._wire.addresses import Address
from . import service


class RefChannel:
    """One end's side channel for the references in one link's messages."""

    def __init__(
        self, connection: str, address: Address | None, on_arrival: Callable[[], object], cut: Callable[[], None]
    ) -> None:
        """Create the channel for the link whose id is `connection`.

        `address` is `None` at the listening end. `on_arrival` is called, on any thread, when references have arrived.
        `cut` breaks the link, and is called if a control call fails.
        """
        self._connection = connection
        self._address = address
        self._on_arrival = on_arrival
        self._cut = cut
        self._tickets = itertools.count()
        self._arrived: dict[int, list[object]] = {}
        self._actor: ActorRef | None = None
        self.parked: dict[int, list[object]] = {}
        """At the listening end, the references that the dialling end has yet to fetch, by ticket."""
        if address is None:
            parts[_Listening][connection] = self

    def send(self, refs: list[object]) -> int:
        """Start to send references, and return the ticket that the message must carry."""
        ticket = next(self._tickets)
        if self._address is None:
            self.parked[ticket] = refs
        else:
            service.start(self._ask(self._address, _deposit, ticket, refs))
        return ticket

    def fetch(self, ticket: int) -> None:
        """Request the references of a received message. The listening end need not, because they are pushed to it."""
        if self._address is not None:
            service.start(self._ask(self._address, _collect, ticket))

    async def _ask(
        self, address: Address, function: Callable[..., Awaitable[list[object] | None]], ticket: int, *args: object
    ) -> None:
        """Run `_deposit` or `_collect` in the actor, and store any references that the control call returns."""
        try:
            self._actor = self._actor or await parts[Backend].revive(address.actor)
            refs = await self._actor.ask(function, self._connection, ticket, *args)
        except Exception:
            self._cut()  # Whoever depends on the link sees it close, and diagnoses the cause.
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
    """The channels of the links that this process has accepted, by connection id."""


async def _deposit(process: object, connection: str, ticket: int, refs: list[object]) -> None:
    """In the actor, take delivery of the references that the dialling end has sent."""
    # The dialler may finish its handshake a moment before the listener, on the service loop, creates the link.
    await service.checkpoint()
    if channel := parts[_Listening].get(connection):
        channel.arrive(ticket, refs)


async def _collect(process: object, connection: str, ticket: int) -> list[object] | None:
    """In the actor, return the references that are parked for the dialling end, or `None` if they are gone."""
    channel = parts[_Listening].get(connection)
    return channel.parked.pop(ticket, None) if channel else None
