"""`Directory`, in which a process finds the hosts of some keyed actors, and the control calls to those hosts."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from .._api.inventory import current_inventory
from .._engine.deployments.endpoint import Endpoint, Endpoints
from .._interfaces import ActorRef, Backend, Gone
from .._parts import ProcessPart, parts
from .._transport import service
from .._weak import WeakTable
from .._wire.failures import Failure
from .._worker.actor_process import ActorProcess
from .protocol import NAMESPACE, Identity, Layout

_ASK_SECONDS = 2.0
_ABSENCE_SECONDS = 5.0
"""For how long a process that cannot start a missing host waits for another process to start it."""
_SEEK_SECONDS = 0.05


class Directory:
    """What this process knows of the hosts. All its loops share the directory, and a pickled handle names one."""

    def __init__(self, identity: Identity, layout: Layout) -> None:
        self.identity = identity
        self.layout = layout
        self.backend = current_inventory().backend
        self.hosts: dict[int, Endpoint] = {}
        self.keepers: set[object] = set()
        """This process's keepers. While there is one, a missing host is about to be started."""
        self.failures: dict[int, Failure] = {}
        """For each host that a keeper could not start, the reason."""
        self.is_closed = False
        """Whether this process has had a keeper, and has closed it."""
        self._pickled = pickle.dumps(identity)
        self._lock = threading.Lock()
        self._shared: dict[int | None, concurrent.futures.Future[Any]] = {}
        """The latest search for each host, and under `None` the latest `refresh`."""

    def __reduce__(self) -> tuple[object, ...]:
        return _revive, (self._pickled, *self.layout)

    def learn(self, layout: Layout) -> None:
        with self._lock:
            self.layout = max(self.layout, layout)

    async def find(self, form: bytes) -> tuple[int, Endpoint]:
        """Return the number and the endpoint of a key's host, or raise `ActorDiedError` if no process keeps it."""
        while True:
            number = self.layout.host_of(form)
            if (endpoint := self.hosts.get(number)) is not None and endpoint.death is None:
                return number, endpoint
            if parts.get(Backend) is not self.backend:
                raise Failure.died(self.identity.spec.name, "asyncdag was shut down").error()
            if failure := await self._share(number, self._seek, number):
                raise failure.error()

    async def refresh(self) -> None:
        """Ask all the hosts for the layout, since the one that would have told of a change cannot be reached."""
        await self._share(None, self._refresh)

    async def _share(self, key: int | None, work: Callable[..., Coroutine[Any, Any, Any]], *args: object) -> Any:
        """Run some work on the service loop, unless another call has it running already, and return its result."""
        with self._lock:
            if (future := self._shared.get(key)) is None or future.done():
                future = self._shared[key] = service.spawn(work(*args))
        try:
            return await service.wait(future)
        except (asyncio.CancelledError, concurrent.futures.CancelledError):
            if not future.cancelled():
                raise
            raise Failure.died(self.identity.spec.name, "asyncdag was shut down").error() from None

    async def _seek(self, number: int) -> Failure | None:
        """Look for a host until it is found, the layout has no place for it, or it is not going to be started."""
        deadline = time.monotonic() + _ABSENCE_SECONDS
        while number < self.layout.hosts:
            if failure := self.failures.get(number):
                return failure
            ref = await find_host(self.identity.host_name(number))
            if ref is not None and (endpoint := parts[Endpoints].of(ref)).death is None:
                self.hosts[number] = endpoint
                break
            if not self.keepers:
                await self._refresh()
                if number < self.layout.hosts and (self.is_closed or time.monotonic() > deadline):
                    reason = f"no process has the keyed actors {self.identity.name} open. Call asyncdag.keyed"
                    return Failure.died(self.identity.spec.name, reason)
            await asyncio.sleep(_SEEK_SECONDS)
        return None

    async def _refresh(self) -> None:
        names = map(self.identity.host_name, range(self.layout.hosts))
        for layout in await asyncio.gather(*(ask_by_name(name, "layout") for name in names)):
            self.learn(layout or self.layout)


class _Directories(ProcessPart):
    """This process's directories."""

    def __init__(self) -> None:
        self.by_name: WeakTable[tuple[str, str], Directory] = WeakTable()
        self.by_pickle: WeakTable[bytes, Directory] = WeakTable()
        """Spares a handle that is passed with each call the cost of unpickling its class's spec."""
        self.recent: deque[Directory] = deque(maxlen=32)
        """Keeps the latest directories alive, or each call that is passed a handle would look for the hosts anew."""


def _revive(pickled: bytes, generation: int, hosts: int) -> Directory:
    known, layout = parts[_Directories], Layout(generation, hosts)
    directory = known.by_pickle.get(pickled)
    if directory is None or directory.backend is not parts.get(Backend):
        directory = known.by_pickle[pickled] = directory_of(pickle.loads(pickled), layout)
        known.recent.append(directory)
    directory.learn(layout)
    return directory


def directory_of(identity: Identity, layout: Layout) -> Directory:
    """Return this session's directory of some keyed actors, making it if need be."""
    backend, table, key = current_inventory().backend, parts[_Directories].by_name, (identity.name, identity.store)
    directory = table.get(key)
    if directory is None or directory.backend is not backend or directory.identity != identity:
        directory = table[key] = Directory(identity, layout)
    directory.learn(layout)
    return directory


async def find_host(name: str) -> ActorRef | None:
    backend = parts[Backend]
    with contextlib.suppress(ValueError):
        return await service.blocking(lambda: backend.find(name, NAMESPACE) if backend.connected() else None)
    return None


async def ask_by_name(host: str, method: str, *args: object) -> Any:
    """Make a control call to the host that has this name. Return `None` unless it answers soon."""
    with contextlib.suppress(Gone, TimeoutError):
        async with asyncio.timeout(_ASK_SECONDS):
            if (ref := await find_host(host)) is not None:
                return await ref.ask(control, method, *args)
    return None


async def control(process: ActorProcess, method: str, *args: object) -> Any:
    """In a host: await a method of its `Host` on the host's own loop. Return `None` if the host is not serving."""
    loop = await process.loop_of(None)
    await service.wait(loop.entered)
    actor: Any = loop.resources.actor.instance
    if actor is None or process.is_stopping:
        return None
    ended = concurrent.futures.Future[asyncio.Task[Any]]()

    def start() -> None:  # The coroutine is made on the loop, so that none is left unawaited if the loop has ended.
        asyncio.ensure_future(getattr(actor._host, method)(*args)).add_done_callback(ended.set_result)

    service.post(loop.resources.loop, start)
    task = await service.wait(ended)
    return None if task.cancelled() else task.result()
