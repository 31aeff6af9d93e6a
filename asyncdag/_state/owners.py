"""The process that opens scopes owns their state actor, and keeps its journal on the service thread."""

from __future__ import annotations

import functools
import threading
from typing import Any

from .. import _session as sessions
from .._caller.deployments.endpoints import Endpoint, Unavailable
from .._caller.executions import scopes
from .._caller.handles.handles import target_of
from .._codec.values import decode, encode
from .._protocol import messages
from .._transport import service
from .._transport.hubs import current_hub, new_port
from .._transport.links import Link, Message, SocketLink
from .journal import Journal
from .servers import TaskState

NAMESPACE = "asyncdag"
_PAUSE_SECONDS = 0.05

_lock = threading.Lock()


def state_actor_name(owner: str) -> str:
    return f"asyncdag-state-{owner}"


def own_state_actor() -> Endpoint:
    """Give this process's state actor, starting it if need be."""
    session = sessions.current_session()
    with _lock:
        if scopes.Hooks.watcher is None:
            scopes.Hooks.watcher = Owner(session)
        assert isinstance(scopes.Hooks.watcher, Owner)
        return scopes.Hooks.watcher.endpoint


scopes.Hooks.start_state_actor = own_state_actor


class Owner:
    def __init__(self, session: sessions.Session) -> None:
        self.used: set[int] = set()
        self.journal = Journal()
        self._session = session
        self._port = new_port()
        self._link: Link | None = None
        self._life = ""
        self._rebuilt = self._closed = False
        self.endpoint = self._spawn()
        session.closers.append(self._close)
        service.post(service.loop(), self._connect)

    def _spawn(self) -> Endpoint:
        name = state_actor_name(service.PROCESS)
        handle = TaskState.options(name=name, namespace=NAMESPACE, **self._session.backend.nearby()).remote()
        (endpoint,) = target_of(handle, "the state actor").replicas
        del self._session.actors[endpoint.ref.id]  # it serves until the others have stopped
        return endpoint

    def _close(self) -> None:
        self._closed = True
        scopes.Hooks.watcher = None
        self.endpoint.ref.kill(restart=False)

    def _connect(self, lost: Link | None = None) -> None:
        self._link = None
        if self._closed or not self._session.backend.connected():
            return
        if self.endpoint.death is not None:  # killed for good, by someone who did not know what it was
            self.endpoint = self._spawn()
        hub = current_hub()
        hub.ports[self._port] = self
        self.endpoint.reach(hub, None, self._reached)

    def _reached(self, link: Link | BaseException) -> None:
        if not isinstance(link, SocketLink):
            passing = isinstance(link, Unavailable) and link.passing
            service.loop().call_later(0 if passing else _PAUSE_SECONDS, self._connect)
            return
        assert link.address is not None
        if link.address.life != self._life:
            self._life, self._rebuilt, self.journal.last = link.address.life, False, 0
        self._link = link
        link.on_lost[self] = self._connect
        journal = None if self._rebuilt else encode(self.journal.scopes, True)
        link.send((messages.ATTACH, messages.STATE_PORT, self._port, journal))

    def notify(self, number: int) -> None:
        service.post(service.loop(), functools.partial(self._report, number, settle=True))

    def _report(self, number: int, settle: bool = False) -> None:
        status = scopes.live.get(number)
        if status is None:
            self.used.discard(number)
            self.journal.drop(number)
        if self._link is not None:
            self._link.post((messages.STATUS, messages.STATE_PORT, number, status))
            if settle:
                self._link.hub.settle()

    def _on_inquire(self, link: Link, message: Message) -> None:
        self._rebuilt = True
        self.used.add(message[2])
        self._report(message[2], settle=True)

    def _on_append(self, link: Link, message: Message) -> None:
        _, _, number, payload = message
        batch: dict[int, Any] = decode(payload)
        self.journal.append(number, batch)
        for scope in batch:
            if scope not in scopes.live:
                self._report(scope)
        link.send((messages.STORED, messages.STATE_PORT, number))

    handlers = {messages.INQUIRE: _on_inquire, messages.APPEND: _on_append}
