"""Puts the layers together. A session owns their mutable state, from `init` to `shutdown`."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
from collections.abc import Coroutine, Mapping
from typing import Any, TypeVar

from ._caller.deployments.diagnosis import MeshPort
from ._caller.deployments.endpoints import Endpoints
from ._caller.executions.scopes import SharedState
from ._caller.handles.stopping import Inventory
from ._caller.pools.directory import Directories
from ._caller.pools.pools import Pools
from ._codec.failures import Failure
from ._codec.values import Picklers
from ._graph.foreign import ForeignGraphs
from ._interfaces import Backend, SessionStarter
from ._parts import ProcessPart, parts
from ._protocol.addresses import MESH_PORT, OWNER_PORT
from ._state.finding import OwnerPort, StateService
from ._transport import service, settings
from ._transport.hubs import Hubs
from ._transport.listeners import Listeners
from ._transport.pools import Budget, ProcessPool
from ._transport.segments import Segments

T = TypeVar("T")

_NAMESPACE = "asyncdag"
_FORKED = "This process was forked after asyncdag.init, so it cannot use asyncdag. Fork first."


class Session:
    def __init__(self, backend: Backend, options: Mapping[str, object]) -> None:
        self.backend = backend
        self.options = options
        self.inventory = Inventory(backend)
        self._endpoints = Endpoints()
        self._state = StateService(backend)
        self._directories = Directories(backend)
        self._hubs = Hubs(backend.polls, {OWNER_PORT: OwnerPort(self._state), MESH_PORT: MeshPort()})
        self._parts: dict[type, object] = {
            Backend: backend,
            ForeignGraphs: backend,
            Picklers: Picklers(backend.pickler),
            Hubs: self._hubs,
            Endpoints: self._endpoints,
            Pools: Pools(),
            Directories: self._directories,
            Inventory: self.inventory,
            SharedState: self._state,
            StateService: self._state,
        }
        parts.update(self._parts)

    def close(self) -> None:
        inventory = self.inventory
        try:
            inventory.stop(list(inventory.graphs), list(inventory.actors.values()) if self.backend.connected() else ())
        finally:
            inventory.actors.clear()
            self._state.close()
            self._directories.close()
            for endpoint in self._endpoints.all():
                endpoint.mark_dead(Failure.died(endpoint.spec.name, "asyncdag was shut down"))
            self._hubs.close()
            service.cancel_all()
            self.backend.close()
            self._withdraw()

    def disown(self) -> None:
        """In a forked child: leave the actors, the links and the backend to the parent."""
        self._hubs.disown()
        for listener in parts[Listeners].snapshot():
            listener.disown()
        self.backend.disown()
        self._withdraw()

    def _withdraw(self) -> None:
        for kind in self._parts:
            del parts[kind]


class Sessions(ProcessPart):
    """Starts and ends this process's sessions, one at a time."""

    def __init__(self) -> None:
        self.active: Session | None = None
        self.implicit_options: dict[str, Any] = {}
        """What `init` is given when nothing has called it. The pytest plugin sets them."""
        self.lock = threading.RLock()
        self.parents: list[object] = []
        """In a forked child, what was the parent's. Freeing it could run finalisers that disturb the parent."""

    def is_connected(self) -> bool:
        return (session := self.active) is not None and session.backend.connected()

    def ensure(self) -> None:
        if self.is_connected():
            return
        if service.is_here():  # starting and ending both wait for these threads
            raise RuntimeError("asyncdag has been shut down, or Ray has.")
        init(**self.implicit_options)

    def before_fork(self) -> None:
        parts[Segments].forks += 1

    def in_forked_child(self) -> None:
        """Threads do not survive a fork, so the child must wait for none, and hold no lock of theirs."""
        self.lock = threading.RLock()
        service.PROCESS = service.new_process_name()
        self.parents += [parts.pop(kind, None) for kind in (*service.THREADS, Budget, ProcessPool)]
        if (session := self.active) is not None:
            self.active = None
            self.parents.append(session)
            session.disown()
            parts.absence = _FORKED


def init(*, local: bool | None = None, **ray_init_options: Any) -> None:
    """Use the Ray that is initialised; else join `address` or `RAY_ADDRESS`; else start one that listens on loopback.

    With `local=True`, actors run on threads of this process instead. Repeating `init` does nothing, unless its options
    conflict with the first, which raises `RuntimeError`. It blocks, for some seconds if it starts Ray.
    """
    options = {name: value for name, value in {"local": local, **ray_init_options}.items() if value is not None}
    sessions = parts[Sessions]
    with sessions.lock:
        if not sessions.is_connected():
            shutdown()
        if sessions.active is not None:
            _check_repeat(sessions.active.options, options)
            return
        if any(isinstance(parent, Session) for parent in sessions.parents):
            raise RuntimeError(_FORKED)
        settings.exported()
        service.loop()
        service.loop(service.Blocking)  # now, as `shutdown` may need it at exit, when no thread can start
        namespace = ray_init_options.get("namespace") or _NAMESPACE
        if local:
            from ._backends.local import LocalBackend

            backend: Backend = LocalBackend(namespace)
        else:
            from ._backends.ray.backend import RayBackend

            backend = RayBackend(ray_init_options, namespace, init)
        sessions.active = Session(backend, {"local": False, "namespace": namespace, **options})
        atexit.register(shutdown)  # after Ray's own, so that it runs first


def _check_repeat(first: Mapping[str, object], again: Mapping[str, object]) -> None:
    for name, value in again.items():
        if first.get(name) != value:
            before = f"{name}={first[name]!r}" if name in first else f"no {name}"
            raise RuntimeError(
                f"asyncdag.init was given {name}={value!r}, but it has already run, with {before}. "
                "Call it before the first actor is made, or call asyncdag.shutdown() first."
            )


def shutdown() -> None:
    """Close this process's graphs and stop its actors, detached ones aside. End Ray if `init` started it.

    It blocks. An actor that takes over 5 s to finish its calls and its lifespan is killed.
    """
    sessions = parts[Sessions]
    with sessions.lock:
        if sessions.active is not None:
            atexit.unregister(shutdown)
            try:
                sessions.active.close()
            finally:
                sessions.active = None


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on uvloop, between `init` and `shutdown` unless `init` has been called already."""
    import uvloop

    if parts[Sessions].is_connected():
        return uvloop.run(coroutine)
    try:
        init()
        return uvloop.run(coroutine)
    finally:
        with contextlib.suppress(AttributeError, RuntimeError):
            coroutine.close()  # if `init` failed, it never started
        shutdown()


parts[SessionStarter] = parts[Sessions]
os.register_at_fork(before=parts[Sessions].before_fork, after_in_child=parts[Sessions].in_forked_child)
