"""`init`, `shutdown` and `run`, and the session that they start and end.

A session lasts from `init` to `shutdown`. It creates each layer's mutable state and registers it in `parts`, where the
lower layers look it up. This is the top layer, and the only one that chooses a backend.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
from collections.abc import Coroutine, Mapping
from typing import Any, TypeVar

from ._api.inventory import Inventory
from ._api.pool_notices import PoolNotices
from ._engine.deadlocks.watch import DeadlockWatch
from ._engine.deployments.diagnosis import MeshPort
from ._engine.deployments.endpoint import Endpoints
from ._engine.roll_calls import RollCallPort
from ._engine.scopes import SharedState
from ._interfaces import Backend, SessionStarter
from ._parts import ProcessPart, parts
from ._plan.foreign import ForeignGraphs
from ._pool.directory import Directories
from ._pool.registry import Pools
from ._snapshot.exchange import answer
from ._state.state_service import OwnerPort, StateService
from ._transport import service, settings
from ._transport.hub import Hubs
from ._transport.listener import Listeners
from ._transport.shm import forks
from ._transport.shm.pools import ProcessSegmentPool, SegmentBudget
from ._wire.addresses import MESH_PORT, OWNER_PORT, ROLL_CALL_PORT
from ._wire.failures import Failure
from ._wire.values import Picklers
from ._worker.actor_process import Inspector

T = TypeVar("T")

_NAMESPACE = "asyncdag"
_FORKED = "This process was forked after asyncdag.init, so it cannot use asyncdag. Fork first."


class Session:
    """Owns the backend and the mutable state of every layer, from `init` to `shutdown`."""

    def __init__(self, backend: Backend, options: Mapping[str, object]) -> None:
        self.backend = backend
        self.options = options
        self.inventory = Inventory(backend)
        self._endpoints = Endpoints()
        self._state = StateService(backend)
        self._directories = Directories(backend)
        ports = {OWNER_PORT: OwnerPort(self._state), MESH_PORT: MeshPort(), ROLL_CALL_PORT: RollCallPort()}
        self._hubs = Hubs(backend.polls, ports)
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
            Inspector: answer,
        }
        parts.update(self._parts)
        self._tickers = DeadlockWatch(self._hubs), PoolNotices(backend, parts[Pools])
        service.tickers().update(self._tickers)

    def close(self) -> None:
        """Close the graphs and stop the actors, and then take down the layers that they needed. This blocks."""
        inventory = self.inventory
        try:
            inventory.stop(list(inventory.graphs), list(inventory.actors.values()) if self.backend.connected() else ())
        finally:
            inventory.actors.clear()
            self._state.close()
            self._directories.close()
            for endpoint in self._endpoints.all():
                endpoint.mark_dead(Failure.died(endpoint.spec.name, "asyncdag was shut down"))
            service.tickers().difference_update(self._tickers)
            self._hubs.close()
            service.cancel_all()
            self.backend.close()
            self._unregister_parts()

    def disown(self) -> None:
        """Abandon the session in a forked child, without disturbing the parent's actors, links or backend."""
        self._hubs.disown()
        for listener in parts[Listeners].snapshot():
            listener.disown()
        self.backend.disown()
        self._unregister_parts()

    def _unregister_parts(self) -> None:
        for kind in self._parts:
            del parts[kind]


class Sessions(ProcessPart):
    """Starts and ends this process's sessions, one at a time."""

    def __init__(self) -> None:
        self.active: Session | None = None
        self.implicit_options: dict[str, Any] = {}
        """The options for an implicit `init`, such as the first `.remote()` makes. The pytest plugin sets them."""
        self.lock = threading.RLock()
        self.inherited: list[object] = []
        """In a forked child, the parent's state. It is kept alive, because its finalisers could disturb the parent."""

    def is_connected(self) -> bool:
        return (session := self.active) is not None and session.backend.connected()

    def ensure(self) -> None:
        """Call `init` with the implicit options, unless there is a session whose backend is still connected."""
        if self.is_connected():
            return
        # Both `init` and `shutdown` wait for the library's own threads, so calling them from one would deadlock.
        if service.is_here():
            raise RuntimeError("asyncdag has been shut down, or Ray has.")
        init(**self.implicit_options)

    def in_forked_child(self) -> None:
        """Reset this process's state after a fork.

        Threads do not survive a fork, so the child must not wait for any of them, or use a lock that one of them may
        have held.
        """
        self.lock = threading.RLock()
        service.PROCESS = service.new_process_name()
        self.inherited += [parts.pop(kind, None) for kind in (*service.THREADS, SegmentBudget, ProcessSegmentPool)]
        if (session := self.active) is not None:
            self.active = None
            self.inherited.append(session)
            session.disown()
            parts.absence = _FORKED


def init(*, local: bool | None = None, **ray_init_options: Any) -> None:
    """Start asyncdag in this process.

    Calling `init` is optional, since `run` and the first `.remote()` call it if nothing has. It blocks, for some
    seconds if it starts Ray, so a server should call it before it serves. Calling it again does nothing, unless the
    options conflict.

    It takes the first of these that applies:

    - the Ray that is already initialised in this process;
    - the cluster at `address`, or else at the environment variable `RAY_ADDRESS`;
    - a new Ray of its own, which listens on loopback only and makes no outward request.

    A `SIGTERM` handler that the program has installed stays in place. `init` also reads the `ASYNCDAG_*` environment
    variables, which the manual's page on settings lists.

    Args:
        local: If true, use no Ray, and run actors on threads of this process. This suits tests and debuggers.
        **ray_init_options: Passed to `ray.init`, such as `address`, `num_cpus` or `runtime_env`. The `namespace` of
            named actors is `"asyncdag"` by default. A Ray that is already initialised keeps its own.

    Raises:
        RuntimeError: `init` has already run with other options, or this process was forked after `init`.
        ValueError: One of the `ASYNCDAG_*` environment variables is malformed.
        Error: The address is Ray Client's (`ray://`), which cannot give direct links to actors.

    Example:
        ```python
        import asyncdag

        asyncdag.init(local=True)  # On a cluster: asyncdag.init(address="auto")


        class Greeter(asyncdag.Actor):
            async def greet(self):
                return "hello"


        print(await Greeter.remote().greet())
        ```

        ```text
        hello
        ```
    """
    options = {name: value for name, value in {"local": local, **ray_init_options}.items() if value is not None}
    sessions = parts[Sessions]
    with sessions.lock:
        if not sessions.is_connected():
            shutdown()
        if sessions.active is not None:
            _check_repeat(sessions.active.options, options)
            return
        if any(isinstance(parent, Session) for parent in sessions.inherited):
            raise RuntimeError(_FORKED)
        settings.exported()  # Raises if an environment variable is malformed.
        service.loop()
        # Start this thread in advance: `shutdown` may need it at interpreter exit, when no new thread can start.
        service.loop(service.Blocking)
        namespace = ray_init_options.get("namespace") or _NAMESPACE
        if local:
            from ._backends.local import LocalBackend

            backend: Backend = LocalBackend(namespace)
        else:
            from ._backends.ray.backend import RayBackend

            backend = RayBackend(ray_init_options, namespace, init)
        sessions.active = Session(backend, {"local": False, "namespace": namespace, **options})
        atexit.register(shutdown)  # Registered after Ray's own exit handler, so that it runs before Ray's.


def _check_repeat(first: Mapping[str, object], again: Mapping[str, object]) -> None:
    """Raise if a repeated `init` was given an option that differs from the running session's."""
    for name, value in again.items():
        if first.get(name) != value:
            before = f"{name}={first[name]!r}" if name in first else f"no {name}"
            raise RuntimeError(
                f"asyncdag.init was given {name}={value!r}, but it has already run, with {before}. "
                "Call it before the first actor is made, or call asyncdag.shutdown() first."
            )


def shutdown() -> None:
    """Close this process's graphs, stop the actors that it made, and end Ray if `init` started it.

    Detached actors are left running. Each other actor has 5 seconds to finish its calls and leave its `lifespan`, and
    is then killed. On Ray, `shutdown` then waits until what the actors printed has been shown. That wait ends
    when no output has arrived for 5 seconds, or after about 30.

    This function blocks. It runs by itself when the process exits, and does nothing if asyncdag is not running. `init`
    may be called again afterwards.

    Example:
        ```python
        import contextlib

        import asyncdag


        class Database(asyncdag.Actor):
            @contextlib.asynccontextmanager
            async def lifespan(self, group):
                yield
                print("disconnected")

            async def ping(self):
                return "pong"


        database = Database.remote()
        print(await database.ping())
        asyncdag.shutdown()
        ```

        ```text
        pong
        disconnected
        ```
    """
    sessions = parts[Sessions]
    with service.unhosted(), sessions.lock:
        if sessions.active is not None:
            atexit.unregister(shutdown)
            try:
                sessions.active.close()
            finally:
                sessions.active = None


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Start asyncdag, run a coroutine on uvloop, and shut asyncdag down.

    If `init` has already been called, `run` calls neither `init` nor `shutdown`. Like `asyncio.run`, it cannot be
    called from a running loop, so in a notebook use top-level `await`. Using `run` is optional: asyncdag works on any
    asyncio loop, in any thread.

    Args:
        coroutine: The program's main coroutine.

    Returns:
        The coroutine's result.

    Example:
        ```python
        import asyncdag


        class Greeter(asyncdag.Actor):
            async def greet(self, name):
                return f"Hello, {name}"


        async def main():
            print(await Greeter.remote().greet("world"))


        asyncdag.run(main())
        ```

        ```text
        Hello, world
        ```
    """
    import uvloop

    if parts[Sessions].is_connected():
        return uvloop.run(coroutine)
    try:
        init()
        return uvloop.run(coroutine)
    finally:
        with contextlib.suppress(AttributeError, RuntimeError):
            coroutine.close()  # If `init` failed, this avoids a warning that the coroutine was never awaited.
        shutdown()


parts[SessionStarter] = parts[Sessions]
os.register_at_fork(before=forks.before, after_in_parent=forks.in_parent, after_in_child=forks.in_child)
os.register_at_fork(after_in_child=parts[Sessions].in_forked_child)
