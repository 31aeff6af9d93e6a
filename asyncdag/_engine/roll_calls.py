"""`call_roll`, by which an actor learns whether another process's executions have ended, and the port that answers it.

Only actors listen, and the other process may be a script. So the question travels on a link that the process has
dialled, either to the asking loop or to another actor's loop, which forwards the question.
"""

from __future__ import annotations

import asyncio
import enum
from collections.abc import Callable

from .._parts import parts
from .._transport import service
from .._transport.hub import Hub, Hubs, current_hub
from .._transport.link import Link, Receiver
from .._wire.addresses import ROLL_CALL_PORT, LoopAddress, new_port
from .._wire.failures import Failure
from .._wire.messages import Roll, RollCall
from .scopes import Scopes

_PATIENCE_SECONDS = 2.0


class Fate(enum.IntEnum):
    """What has become of an execution."""

    OPEN = 0
    ENDED = 1
    """It has ended after a single attempt."""
    RETRIED = 2
    """It has ended, and may have had several attempts, some of whose work may still be under way."""


async def call_roll(owner: str, executions: list[int], via: LoopAddress) -> bytes:
    """Return the `Fate` of each of a process's executions, or no bytes if the process does not answer soon.

    `via` may be empty, or else is a loop to which the process has had a link.
    """
    hub, fates = current_hub(), asyncio.Queue[bytes]()

    def reached(link: Link | Failure) -> None:
        _Question(hub, [link] if isinstance(link, Link) else [], fates.put_nowait).ask(owner, executions)

    if owner == service.PROCESS:
        return _fates(executions)
    if (links := _links_from(hub, owner)) or not via:
        _Question(hub, links, fates.put_nowait).ask(owner, executions)
    else:
        hub.reach(*via.unpack(), reached)
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            return await fates.get()
    except TimeoutError:
        return b""


def _fates(executions: list[int]) -> bytes:
    scopes = parts[Scopes]
    return bytes(
        Fate.OPEN if number in scopes.broken else Fate.RETRIED if scopes.was_retried(number) else Fate.ENDED
        for number in executions
    )


def _links_from(hub: Hub, process: str) -> list[Link]:
    return [link for link in list(hub.accepted.values()) if link.peer.startswith(process)]


class _Question(Receiver):
    """Sends a `RollCall` over some links, and passes on the first answer, or no bytes if none comes in time."""

    def __init__(self, hub: Hub, links: list[Link], answered: Callable[[bytes], None]) -> None:
        self._hub, self._links, self._answered = hub, links, answered
        self._port = new_port()

    def ask(self, owner: str, executions: list[int]) -> None:
        self._hub.ports[self._port] = self
        self._timer = self._hub.loop.call_later(_PATIENCE_SECONDS if self._links else 0, self._end, b"")
        for link in self._links:
            link.send_now(RollCall(ROLL_CALL_PORT, self._port, owner, executions))

    def _end(self, fates: bytes) -> None:
        self._hub.ports.pop(self._port, None)
        self._timer.cancel()
        self._answered(fates)

    def _on_roll(self, link: Link, message: Roll) -> None:
        self._end(message.fates)

    handlers = {Roll: _on_roll}


class RollCallPort(Receiver):
    """Handles `RollCall` on every loop. It answers for this process, and forwards the rest to their owners."""

    def _on_roll_call(self, link: Link, message: RollCall) -> None:
        def reply(fates: bytes) -> None:
            link.send_now(Roll(message.reply_port, fates))

        if message.owner == service.PROCESS:
            reply(_fates(message.executions))
        elif hubs := parts.get(Hubs):
            hub = hubs.holding(link)
            _Question(hub, _links_from(hub, message.owner), reply).ask(message.owner, message.executions)

    handlers = {RollCall: _on_roll_call}
