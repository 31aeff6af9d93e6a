"""The owner's side of shared state: starting this process's state actor, and keeping that actor's journal."""

from __future__ import annotations

import os
import time

from .._api.handles import target_of
from .._api.inventory import Inventory
from .._engine.deployments.endpoint import Endpoint
from .._engine.scopes import Scopes, ScopeStatus
from .._interfaces import Backend
from .._parts import parts
from .._transport import service
from .._transport.hub import current_hub
from .._transport.link import Link, Receiver
from .._wire.addresses import STATE_PORT, new_port
from .._wire.failures import Failure
from .._wire.messages import Append, Attach, Inquire, Status, Stored
from .._wire.values import decode, encode
from .journal import Journal, JournalBatch
from .server import TaskState

NAMESPACE = "asyncdag"
_PAUSE_SECONDS = 0.05
"""The pause before dialling the state actor again, unless the actor is known to be restarting."""


def state_actor_name(owner: str) -> str:
    return f"asyncdag-state-{owner}"


class Owner(Receiver):
    """Starts the state actor, stays connected to it through its restarts, and stores the records that it sends.

    The owner also tells the state actor when a scope or a ledger closes or breaks. All messages are handled on the
    service loop, so the user's own loop may block.
    """

    def __init__(self, backend: Backend) -> None:
        """Start the state actor. This may block."""
        self.journal = Journal()
        self._backend = backend
        self._scopes = parts[Scopes]
        self._port = new_port()
        self._link: Link | None = None
        self._incarnation = ""
        self._rebuilt = self._closed = False
        """Whether the state actor's current incarnation is known to have loaded the journal."""
        self.last_inquiry_at = time.monotonic()
        """When the state actor last asked about a scope or a ledger, as it does on the first use of each."""
        self.endpoint = self._spawn()
        service.post(service.loop(), self._connect)

    def _spawn(self) -> Endpoint:
        name = state_actor_name(service.PROCESS)
        # Give every incarnation the same hash seed, so that what an object has computed with `hash` stays valid.
        seed = os.environ.get("PYTHONHASHSEED") or str(hash(name) % 2**32)
        options = {"runtime_env": {"env_vars": {"PYTHONHASHSEED": seed}}, **self._backend.nearby()}
        handle = TaskState.options(name=name, namespace=NAMESPACE, **options).remote(service.PROCESS)
        (endpoint,) = target_of(handle, "the state actor").replicas
        # Keep `shutdown` from stopping this actor with the user's actors, which may need it until they have stopped.
        del parts[Inventory].actors[endpoint.ref.id]
        return endpoint

    def resign(self) -> None:
        """Stop storing records. From then on the state actor gets no confirmations, and so cannot answer calls."""
        if not self._closed:
            self._closed = True
            self._scopes.watched.clear()

    def retire(self) -> None:
        """Resign and free the journal's port, in a session that continues. Call this on the service loop."""
        self.resign()
        current_hub().ports.pop(self._port, None)

    def close(self) -> None:
        """Resign, and kill the state actor. This may block."""
        self.resign()
        self.endpoint.ref.kill(restart=False)

    def _replace(self) -> None:
        """Start a new state actor in place of one that is dead for good. This may block."""
        if not self._closed and self._backend.connected():
            self.endpoint = self._spawn()
            # Another thread may have called `close` meanwhile, and killed only the old actor.
            if self._closed:
                self.close()
            service.post(service.loop(), self._connect)

    def _connect(self, lost: Link | None = None) -> None:
        self._link = None
        if self._closed or not self._backend.connected():
            return
        # The actor was killed for good, presumably by mistake, so Ray will not restart it.
        if self.endpoint.death is not None:
            service.start(service.blocking(self._replace))
            return
        hub = current_hub()
        hub.ports[self._port] = self
        self.endpoint.reach(hub, None, self._reached)

    def _reached(self, link: Link | Failure) -> None:
        """Attach the journal to the state actor, sending all the records unless this incarnation has loaded them."""
        if isinstance(link, Failure):
            restarting = link.is_fault and self.endpoint.death is None
            service.loop().call_later(0 if restarting else _PAUSE_SECONDS, self._connect)
            return
        assert link.address is not None
        if link.address.incarnation != self._incarnation:
            self._incarnation, self._rebuilt, self.journal.last = link.address.incarnation, False, 0
        self._link = link
        link.on_lost[self] = self._connect
        link.send_now(Attach(STATE_PORT, self._port, None if self._rebuilt else encode(self.journal.scopes, True)))

    def report(self, number: int, status: ScopeStatus) -> None:
        """Tell the state actor the status of a scope or a ledger. If a scope has closed, also drop its records."""
        if status.broken is None:
            self.journal.drop(number)
        if self._link is not None and not self._closed:
            self._link.send(Status(STATE_PORT, number, status.broken, status.ending[:]))
            current_hub().writer.settle()

    def _on_inquire(self, link: Link, message: Inquire) -> None:
        self._rebuilt, self.last_inquiry_at = True, time.monotonic()
        self._scopes.watch(message.number, service.PROCESS)
        self.report(message.number, self._scopes.status(message.number))

    def _on_append(self, link: Link, message: Append) -> None:
        if self._closed:
            return
        batch: JournalBatch = decode(message.batch)
        self.journal.append(message.number, batch)
        # A scope may have closed while the batch was on its way. Drop its records, and say so before confirming.
        for scope in batch:
            if scope not in self._scopes.broken:
                self.report(scope, self._scopes.status(scope))
        link.send_now(Stored(STATE_PORT, message.number))

    handlers = {Inquire: _on_inquire, Append: _on_append}
