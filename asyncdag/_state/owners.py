"""The process that opens scopes owns their state actor, and keeps its journal on the service thread."""

from __future__ import annotations

import time

from .._caller.deployments.endpoints import Endpoint
from .._caller.executions.scopes import Scopes
from .._caller.handles.handles import target_of
from .._caller.handles.stopping import Inventory
from .._codec.failures import Failure
from .._codec.values import decode, encode
from .._interfaces import Backend
from .._parts import parts
from .._protocol.addresses import STATE_PORT, new_port
from .._protocol.messages import Append, Attach, Inquire, Status, Stored
from .._transport import service
from .._transport.hubs import current_hub
from .._transport.links import Link, Receiver
from .journal import Journal, JournalBatch
from .servers import TaskState

NAMESPACE = "asyncdag"
_PAUSE_SECONDS = 0.05


def state_actor_name(owner: str) -> str:
    return f"asyncdag-state-{owner}"


class Owner(Receiver):
    def __init__(self, backend: Backend) -> None:
        """It may block, as it starts the state actor."""
        self.journal = Journal()
        self._backend = backend
        self._scopes = parts[Scopes]
        self._port = new_port()
        self._link: Link | None = None
        self._life = ""
        self._rebuilt = self._closed = False
        self.asked_at = time.monotonic()
        """When its state actor last began on a scope."""
        self.endpoint = self._spawn()
        service.post(service.loop(), self._connect)

    def _spawn(self) -> Endpoint:
        name = state_actor_name(service.PROCESS)
        handle = TaskState.options(name=name, namespace=NAMESPACE, **self._backend.nearby()).remote()
        (endpoint,) = target_of(handle, "the state actor").replicas
        del parts[Inventory].actors[endpoint.ref.id]  # it serves until the others have stopped
        return endpoint

    def resign(self) -> None:
        """Stop keeping the journal, after which the state actor can answer nothing."""
        if not self._closed:
            self._closed = True
            self._scopes.watched.clear()

    def retire(self) -> None:
        """Resign in a session that goes on. It runs on the service loop."""
        self.resign()
        current_hub().ports.pop(self._port, None)

    def close(self) -> None:
        """It may block."""
        self.resign()
        self.endpoint.ref.kill(restart=False)

    def _replace(self) -> None:
        if not self._closed and self._backend.connected():
            self.endpoint = self._spawn()
            if self._closed:  # by a thread that saw only the old one
                self.close()
            service.post(service.loop(), self._connect)

    def _connect(self, lost: Link | None = None) -> None:
        self._link = None
        if self._closed or not self._backend.connected():
            return
        if self.endpoint.death is not None:  # killed for good, by someone who did not know what it was
            service.start(service.blocking(self._replace))
            return
        hub = current_hub()
        hub.ports[self._port] = self
        self.endpoint.reach(hub, None, self._reached)

    def _reached(self, link: Link | Failure) -> None:
        if isinstance(link, Failure):
            restarting = link.is_fault and self.endpoint.death is None
            service.loop().call_later(0 if restarting else _PAUSE_SECONDS, self._connect)
            return
        assert link.address is not None
        if link.address.life != self._life:
            self._life, self._rebuilt, self.journal.last = link.address.life, False, 0
        self._link = link
        link.on_lost[self] = self._connect
        link.send_now(Attach(STATE_PORT, self._port, None if self._rebuilt else encode(self.journal.scopes, True)))

    def report(self, number: int) -> None:
        """Tell the state actor a scope's or a ledger's status."""
        broken = self._scopes.broken.get(number)
        if broken is None:
            self._scopes.watched.discard(number)
            self.journal.drop(number)
        if self._link is not None and not self._closed:
            self._link.send(Status(STATE_PORT, number, broken))
            current_hub().writer.settle()

    def _on_inquire(self, link: Link, message: Inquire) -> None:
        self._rebuilt, self.asked_at = True, time.monotonic()
        self._scopes.watched.add(message.number)
        self.report(message.number)

    def _on_append(self, link: Link, message: Append) -> None:
        if self._closed:
            return
        batch: JournalBatch = decode(message.batch)
        self.journal.append(message.number, batch)
        for scope in batch:
            if scope not in self._scopes.broken:
                self.report(scope)
        link.send_now(Stored(STATE_PORT, message.number))

    handlers = {Inquire: _on_inquire, Append: _on_append}
