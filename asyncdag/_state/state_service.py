"""The entry point of shared state in each process: starting this process's state actor, and finding those of others.

A session makes one `StateService`, and installs an `OwnerPort` on every loop.
"""

from __future__ import annotations

import threading
import time

import anyio

from .._engine.deployments.endpoint import Endpoint, Endpoints
from .._engine.scopes import Scopes
from .._interfaces import Backend
from .._parts import parts
from .._transport import service
from .._transport.hub import Hubs
from .._transport.link import Link, Receiver
from .._wire.addresses import LoopAddress
from .._wire.contexts import ScopeName
from .._wire.messages import AskOwner, Reply
from .owner import NAMESPACE, Owner, state_actor_name
from .owner_request import OwnerRequest, ask_owner_via
from .reporter import Reporter

_REPLACEMENT_SECONDS = 3.0
"""How long `find` waits for an owner to replace a state actor that was killed for good."""
_IDLE_SECONDS = 2.0
"""How long a process that only runs Ray tasks keeps its state actor after the last use."""


class StateService:
    """Holds this process's `Owner` and `Reporter`s. It implements the engine's `SharedState` protocol."""

    def __init__(self, backend: Backend) -> None:
        self.owner: Owner | None = None
        self._backend = backend
        self._lock = threading.Lock()
        self._reporters: dict[str, Reporter] = {}
        """By the process that owns the state actor to which each reporter is connected."""
        self._former: Owner | None = None
        """An owner that was retired for being idle, and whose state actor may not have been killed yet."""
        self._closed = False
        if backend.transient:
            service.tickers().add(self._retire_if_idle)

    def start_state_actor(self) -> Endpoint:
        """Return this process's state actor, starting it if necessary. This may block."""
        with self._lock:
            if self._closed:
                raise RuntimeError(parts.absence)
            if self.owner is None:
                if self._former is not None:
                    # The retired actor may still hold the name that the new actor needs.
                    self._former.close()
                self.owner, self._former = Owner(self._backend), None
            return self.owner.endpoint

    async def own_state_actor(self) -> Endpoint:
        """Like `start_state_actor`, but without blocking the running loop."""
        return owner.endpoint if (owner := self.owner) else await service.blocking(self.start_state_actor)

    def _retire_if_idle(self) -> None:
        """Kill the state actor if no scope is open, and the actor has been idle for `_IDLE_SECONDS`.

        This runs periodically in the worker process of a Ray task, where nothing ever calls `shutdown`.
        """
        if not self._lock.acquire(blocking=False):
            return
        try:
            owner = self.owner
            if owner and not parts[Scopes].broken and time.monotonic() - owner.last_inquiry_at > _IDLE_SECONDS:
                owner.retire()
                self.owner, self._former = None, owner
                service.start(service.blocking(owner.close))
        finally:
            self._lock.release()

    def report(self, number: int) -> None:
        """From any thread: send the status of a scope or a ledger to the state actors that have asked about it."""
        service.post(service.loop(), self._report, number)

    def _report(self, number: int) -> None:
        scopes = parts[Scopes]
        status = scopes.status(number)
        for watcher in scopes.watched.get(number, ()):
            if reporter := self.owner if watcher == service.PROCESS else self._reporters.get(watcher):
                reporter.report(number, status)
        if status.broken is None:
            scopes.watched.pop(number, None)

    async def report_to(self, watcher: str) -> None:
        """Start reporting on this process's executions to the state actor of the process `watcher`.

        Call this on the service loop. It returns once a connection has been tried.
        """
        if watcher not in self._reporters:
            self._reporters[watcher] = Reporter(watcher)
            service.start(self._keep_reporting(watcher))
        await self._reporters[watcher].tried.wait()

    async def _keep_reporting(self, watcher: str) -> None:
        try:
            await self._reporters[watcher].run(lambda: self.find(watcher, LoopAddress()))
        finally:
            del self._reporters[watcher]

    def break_remote(self, scope: ScopeName) -> None:
        """Ask the owner of another process's scope to break that scope's barriers."""
        service.start(ask_owner_via(scope.via, scope.owner, broken=scope.number))

    def close(self) -> None:
        service.tickers().discard(self._retire_if_idle)
        with self._lock:
            self._closed = True
            if owner := self.owner or self._former:
                owner.close()

    async def find(self, owner: str, via: LoopAddress) -> Endpoint | None:
        """Return the state actor of the process `owner`, or `None` if that process has gone.

        If the owner has no state actor yet, it is asked to start one, by way of the loop `via`. Call this on the
        service loop.
        """
        endpoint = await self._look_up(owner)
        if endpoint is None and via:
            await ask_owner_via(via, owner)
            endpoint = await self._look_up(owner)
        deadline = anyio.current_time() + _REPLACEMENT_SECONDS
        while endpoint is None and anyio.current_time() < deadline and self._backend.connected():
            # Poll, since there is no link on which the owner could announce a new state actor.
            await anyio.sleep(0.05)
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


class OwnerPort(Receiver):
    """Handles `AskOwner` on every loop. It serves requests for this process, and forwards the rest to their owners."""

    def __init__(self, state: StateService) -> None:
        self._state = state

    def _on_ask(self, link: Link, message: AskOwner) -> None:
        def reply() -> None:
            link.send_now(Reply(message.reply_port, 0, True, None))

        # If the session that installed this port has ended, there is nothing to do but reply.
        if parts.get(StateService) is not self._state:
            reply()
        elif message.owner != service.PROCESS:
            hub = parts[Hubs].holding(link)
            callers = [other for other in list(hub.accepted.values()) if other.peer.startswith(message.owner)]
            OwnerRequest(hub, callers, reply).ask(message.owner, message.broken, message.watcher)
        elif message.broken:
            parts[Scopes].break_barriers(message.broken)
            reply()
        else:
            loop = parts[Hubs].holding(link).loop
            work = self._state.report_to(message.watcher) if message.watcher else self._state.own_state_actor()
            service.start(work).add_done_callback(lambda _: service.post(loop, reply))

    handlers = {AskOwner: _on_ask}
