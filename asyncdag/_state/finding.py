"""The state layer's part of a session: finding each scope's state actor, and having its owner start one."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Iterable

import anyio

from .._actor.context import ScopeName
from .._caller.deployments.endpoints import Endpoint, Endpoints
from .._caller.executions.scopes import Scopes
from .._codec.failures import Failure
from .._interfaces import Backend
from .._parts import parts
from .._protocol.addresses import OWNER_PORT, LoopAddress, new_port
from .._protocol.messages import AskOwner, Reply
from .._transport import service
from .._transport.hubs import Hub, current_hub
from .._transport.links import Link, Receiver
from .owners import NAMESPACE, Owner, state_actor_name

_PATIENCE_SECONDS = 3.0
"""How long a live owner may take to replace a state actor that was killed for good."""
_IDLE_SECONDS = 2.0
"""How long a process that only runs tasks keeps its state actor after the last use."""


class StateService:
    """It is what scopes know as `SharedState`."""

    def __init__(self, backend: Backend) -> None:
        self.owner: Owner | None = None
        self._backend = backend
        self._lock = threading.Lock()
        self._former: Owner | None = None
        self._closed = False
        if backend.transient:
            service.tickers().add(self._retire_if_idle)

    def start_state_actor(self) -> Endpoint:
        """It may block."""
        with self._lock:
            if self._closed:
                raise RuntimeError(parts.absence)
            if self.owner is None:
                if self._former is not None:
                    self._former.close()  # its actor may still have the name
                self.owner, self._former = Owner(self._backend), None
            return self.owner.endpoint

    async def own_state_actor(self) -> Endpoint:
        return owner.endpoint if (owner := self.owner) else await service.blocking(self.start_state_actor)

    def _retire_if_idle(self) -> None:
        if not self._lock.acquire(blocking=False):
            return
        try:
            owner = self.owner
            if owner and not parts[Scopes].broken and time.monotonic() - owner.asked_at > _IDLE_SECONDS:
                owner.retire()
                self.owner, self._former = None, owner
                service.start(service.blocking(owner.close))
        finally:
            self._lock.release()

    def report(self, number: int) -> None:
        if (owner := self.owner) is not None:
            service.post(service.loop(), owner.report, number)

    def break_remote(self, scope: ScopeName) -> None:
        service.start(_ask_through(scope.via, scope.owner, scope.number))

    def close(self) -> None:
        service.tickers().discard(self._retire_if_idle)
        with self._lock:
            self._closed = True
            if owner := self.owner or self._former:
                owner.close()

    async def find(self, owner: str, via: LoopAddress) -> Endpoint | None:
        """Return a process's state actor, or `None` if that process has gone. It runs on the service loop."""
        endpoint = await self._look_up(owner)
        if endpoint is None and via:
            await _ask_through(via, owner, 0)
            endpoint = await self._look_up(owner)
        deadline = anyio.current_time() + _PATIENCE_SECONDS
        while endpoint is None and anyio.current_time() < deadline and self._backend.connected():
            await anyio.sleep(0.05)  # there is no link to the owner here, on which it could announce one
            endpoint = await self._look_up(owner)
        return endpoint

    async def _look_up(self, owner: str) -> Endpoint | None:
        if not self._backend.connected():
            return None
        try:
            if owner == service.PROCESS:
                endpoint = await self.own_state_actor()
            else:
                ref = await service.blocking(self._backend.find, state_actor_name(owner), NAMESPACE)
                endpoint = parts[Endpoints].of(ref)
        except ValueError:
            return None
        return endpoint if endpoint.death is None else None


async def _ask_through(via: LoopAddress, owner: str, broken: int) -> None:
    hub, done = current_hub(), asyncio.Event()

    def reached(link: Link | Failure) -> None:
        _Question(hub, [link] if isinstance(link, Link) else [], done.set).ask(owner, broken)

    hub.reach(*via.unpack(), reached)
    await done.wait()


class _Question(Receiver):
    """Asks over each of some links, until one answers or all are lost."""

    def __init__(self, hub: Hub, links: Iterable[Link], done: Callable[[], None]) -> None:
        self._hub = hub
        self._links = set(links)
        self._done = done
        self._port = new_port()

    def ask(self, owner: str, broken: int) -> None:
        self._hub.ports[self._port] = self
        for link in self._links:
            link.on_lost[self] = self._lost
            link.send_now(AskOwner(OWNER_PORT, self._port, owner, broken))
        self._lost(None)

    def _lost(self, link: Link | None) -> None:
        self._links.discard(link)
        if not self._links:
            self._on_reply()

    def _on_reply(self, link: Link | None = None, reply: Reply | None = None) -> None:
        self._hub.ports.pop(self._port, None)
        for other in self._links:
            other.on_lost.pop(self, None)
        self._done()

    handlers = {Reply: _on_reply}


class OwnerPort(Receiver):
    """On every loop: answers for this process's scopes, and passes on the questions for a caller's."""

    def __init__(self, state: StateService) -> None:
        self._state = state

    def _on_ask(self, link: Link, question: AskOwner) -> None:
        def reply() -> None:
            link.send_now(Reply(question.reply_port, 0, True, None))

        if parts.get(StateService) is not self._state:  # its session is over
            reply()
        elif question.owner != service.PROCESS:
            hub = current_hub()
            callers = [other for other in list(hub.accepted.values()) if other.peer.startswith(question.owner)]
            _Question(hub, callers, reply).ask(question.owner, question.broken)
        elif question.broken:
            parts[Scopes].break_barriers(question.broken)
            reply()
        else:
            loop = asyncio.get_running_loop()
            service.start(self._state.own_state_actor()).add_done_callback(lambda _: service.post(loop, reply))

    handlers = {AskOwner: _on_ask}
