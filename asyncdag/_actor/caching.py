"""The outputs of finished nodes, kept so that a later attempt need not run them again."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .._codec.payloads import Handed, own
from .._interfaces import Payload
from .._transport.links import Link

if TYPE_CHECKING:
    from .calls import Call

_GRACE_SECONDS = 60.0
"""How long outputs wait for a caller whose link was lost."""


@dataclass(slots=True)
class _Entry:
    """One node of one execution."""

    attempt: int = 0
    running: Call | None = None
    scope: int = 0
    outputs: list[Payload] | None = None


@dataclass
class _Account:
    """One caller's loop."""

    link: Link
    executions: dict[int, dict[int, _Entry]] = field(default_factory=dict)
    expiry: asyncio.TimerHandle | None = None


class Keeper:
    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}
        self._claims: dict[Call, _Entry] = {}

    def attach(self, link: Link, live: list[int]) -> None:
        """Meet a caller, perhaps again, and forget the executions that ended while it was away."""
        account = self._accounts.setdefault(link.peer, _Account(link))
        if account.link is not link:
            account.link = link
            account.executions = {number: account.executions[number] for number in live if number in account.executions}
        if account.expiry is not None:
            account.expiry.cancel()
        link.on_lost[self] = self._lost

    def _lost(self, link: Link) -> None:
        account = self._accounts[link.peer]
        if account.link is not link:
            return
        if account.executions and not link.hub.closed:
            account.expiry = link.hub.loop.call_later(_GRACE_SECONDS, self._accounts.pop, link.peer)
        else:
            del self._accounts[link.peer]

    def forget(self, link: Link, execution: int) -> None:
        if account := self._accounts.get(link.peer):
            account.executions.pop(execution, None)

    async def claim(self, call: Call) -> list[Payload] | None:
        """Wait for the node's older attempt to end, and give its outputs if it finished."""
        details = call.details
        execution, attempt = (details.execution, details.attempt) if details else (call.run, 0)
        entries = self._accounts[call.stage.share.link.peer].executions.setdefault(execution, {})
        entry = entries.get(call.stage.step.id) or entries.setdefault(call.stage.step.id, _Entry())
        entry.attempt = max(entry.attempt, attempt)
        while attempt == entry.attempt and (older := entry.running) is not None:
            assert older.task is not None
            older.cancel()
            await call.aside(asyncio.wait([older.task]), "its earlier attempt to end")
        if attempt < entry.attempt:  # a straggler, from a link whose loss this loop has yet to see
            call.cancelled = True
            raise asyncio.CancelledError
        if entry.outputs is not None and entry.scope == _scope(call):
            return entry.outputs
        entry.running = call
        self._claims[call] = entry
        return None

    def keep(self, call: Call, outputs: list[Payload]) -> None:
        if any(type(payload) is Handed for payload in outputs):
            return  # its reader may change it, so the node has to run again
        entry = self._claims[call]
        entry.scope, entry.outputs = _scope(call), [own(payload) for payload in outputs]

    def release(self, call: Call) -> None:
        if entry := self._claims.pop(call, None):
            entry.running = None


def _scope(call: Call) -> int:
    return call.details.scope[1] if call.details else call.run
