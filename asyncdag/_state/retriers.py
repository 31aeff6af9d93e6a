"""The state actor's links to the processes, other than its owner, whose retriers have ledgers in its scopes.

Each of those processes dials the state actor (see `reporter`). When a process has no link, its ledgers are kept under a
lease. If the lease expires, the process is presumed dead and its ledgers *lapse*: their answers are dropped, and later
calls from their retriers are refused.
"""

from __future__ import annotations

import asyncio
import functools
from typing import Protocol

from .._transport import service
from .._transport.hub import Hub
from .._transport.link import Link
from .._wire.addresses import LoopAddress
from .._wire.contexts import Retrier
from .._wire.messages import Inquire, Introduce
from .owner_request import ask_owner_via

_LEASE_SECONDS = 60.0
"""How long a process's ledgers are kept after its link is lost. A live process dials again at once."""
_MAX_TRIES, _PAUSE_SECONDS = 4, 0.5
"""How many times a process is asked to dial the state actor, and the pause after each try."""


class LedgerEvents(Protocol):
    """What `RetrierLinks` tells the `Registry` about a process."""

    def ask_again(self, process: str) -> None:
        """The process's link was made or lost, so updates about its executions may have been missed."""

    def give_up(self, process: str, via: LoopAddress) -> None:
        """The process cannot be reached by way of the loop `via`."""

    def lapse(self, process: str) -> None:
        """The process's lease has expired."""


class RetrierLinks:
    """The link to each process that runs retriers, or the lease of a process that has no link."""

    def __init__(self, hub: Hub, owner: str, ledgers: LedgerEvents) -> None:
        self._hub = hub
        self._owner = owner
        self._ledgers = ledgers
        self._links: dict[str, tuple[Link, int]] = {}
        self._leases: dict[str, asyncio.TimerHandle] = {}
        self._sought: set[tuple[str, LoopAddress]] = set()
        """The processes that are being asked to dial, each with the loop through which the request goes."""

    def inquire(self, process: str, execution: int) -> None:
        """Ask a process for an execution's status. If the process has no link, start its lease instead."""
        if process in self._links:
            link, port = self._links[process]
            link.send_now(Inquire(port, execution))
        elif process not in self._leases:
            self._leases[process] = self._hub.loop.call_later(_LEASE_SECONDS, self._expire, process)

    def seek(self, retrier: Retrier) -> None:
        """Ask a retrier's process to dial this actor, unless it has a link or is already being asked."""
        target = retrier.owner, LoopAddress(retrier.via)
        if retrier.owner not in self._links and target not in self._sought:
            self._sought.add(target)
            self._ask(*target, _MAX_TRIES)

    def _ask(self, process: str, via: LoopAddress, tries_left: int) -> None:
        if process in self._links or not tries_left:
            self._sought.discard((process, via))
            if process not in self._links:
                self._ledgers.give_up(process, via)
            return
        loop = self._hub.loop
        again = functools.partial(loop.call_later, _PAUSE_SECONDS, self._ask, process, via, tries_left - 1)
        service.spawn(ask_owner_via(via, process, watcher=self._owner)).add_done_callback(
            lambda _: service.post(loop, again)
        )

    def introduce(self, link: Link, message: Introduce) -> None:
        """Record a process's new link, and cancel its lease."""
        process = message.process
        self._hub.supersede(link)
        if lease := self._leases.pop(process, None):
            lease.cancel()
        self._links[process] = link, message.reply_port
        link.on_lost[self] = functools.partial(self._lost, process)
        self._ledgers.ask_again(process)

    def _lost(self, process: str, link: Link) -> None:
        latest, _ = self._links.get(process, (None, 0))
        if latest is link:
            del self._links[process]
            if not self._hub.closed:
                self._ledgers.ask_again(process)

    def _expire(self, process: str) -> None:
        del self._leases[process]
        self._ledgers.lapse(process)
