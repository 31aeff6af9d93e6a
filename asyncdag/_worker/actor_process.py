"""`ActorProcess`, which takes an actor from `__init__` to the end of its lifespans, on either backend.

The functions `locate` and `drain` are control calls, which other processes make through the backend.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import ctypes
import dataclasses
import functools
import logging
import os
import secrets
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from .._interfaces import ActorConfig, ActorRef
from .._parts import ProcessPart, parts
from .._plan.batch_member import batch_members, wrap_batch_methods
from .._plan.callables import layers
from .._plan.specs import GROUP_MARK, ActorSpec, mark_of
from .._runtime.context import OUTSIDE_CALLS, is_destruction
from .._runtime.ranks import Rank
from .._runtime.resources import ActorIdentity, LoopResources
from .._runtime.threads import follow_threads
from .._transport import service
from .._transport.hub import current_hub
from .._transport.listener import Listener
from .._transport.sockets.connection import Connection
from .._transport.sockets.socket_link import SocketLink
from .._weak import WeakTable
from .._wire.addresses import LOOP_PORT, Address, LoopAddress
from .._wire.failures import Failure
from .._wire.values import restore
from .actor_loop import ActorLoop
from .blocked_loops import BlockedLoopMonitor
from .full_loops import FullLoopMonitor

FAREWELL_SECONDS = 1.0
"""How long a stopped actor delays its exit, so that its answers to `locate` and `drain` can reach their callers."""

_call_finalizer = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_CallFinalizer", ctypes.pythonapi))

logger = logging.getLogger("asyncdag")


class Inspector(Protocol):
    """Tells other processes what this process's actors are doing. The session registers the one in `_snapshot`."""

    async def __call__(self, process: ActorProcess, connection: Connection) -> None: ...


class ActorProcess:
    """One incarnation of an actor: the user's object, its loops, and the listener that accepts links to them.

    The backend calls `construct`, and then calls `adopt` on each loop, which starts that loop's lifespan. A supervisor
    on the service loop accepts links once every lifespan has yielded, and later coordinates the stop. The loops run on
    different threads, so they signal each other with `concurrent.futures.Future`.
    """

    def __init__(self, config: ActorConfig, ref: ActorRef, exit: Callable[[], None], restarts: int) -> None:
        self.spec: ActorSpec = config.spec
        self.ref = ref
        self.incarnation = secrets.token_hex(12)
        self.pid = os.getpid()
        handle = functools.cache(lambda: config.handle(ref))
        self._identity = ActorIdentity(self.spec.name, {}, handle=handle, id=ref.id, restarts=restarts)
        self.listener = Listener(self._inspect)
        self.constructing_thread: int | None = None
        """The thread that is running the user's `__init__`, until that has ended."""
        self.loops: dict[str | None, ActorLoop] = {}
        self.itself: object = None
        """Keeps alive the endpoint through which the actor calls itself, to serve `.remote()` calls."""
        self.failure: Failure | None = None
        """Why the actor could not start, or could not continue."""
        self.exiting: concurrent.futures.Future[None] = concurrent.futures.Future()
        """Done if the actor is ending for good, as opposed to being moved elsewhere by the backend."""
        self.rank: Rank | None = None
        self.stopped: concurrent.futures.Future[None] = concurrent.futures.Future()
        """Done when every loop has ended, or the actor has been aborted."""
        self._config = config
        self._exit = exit
        self._instance: Any = None
        self._context = contextvars.Context()
        self._address: concurrent.futures.Future[Address | None] = concurrent.futures.Future()
        """Resolves to the address once the actor accepts links, or to `None` if it never will."""
        self._adopted = {group: concurrent.futures.Future[ActorLoop]() for group in self.spec.limits}
        self._lifespan_tasks: dict[str | None, asyncio.Task[None]] = {}
        self._ended = {group: concurrent.futures.Future[None]() for group in self.spec.limits}
        self._stopping: concurrent.futures.Future[Sequence[str]] = concurrent.futures.Future()
        self._supervisor: concurrent.futures.Future[None] | None = None

    def construct(self) -> None:
        """Run the user's `__init__`. Call this on the default loop's thread, and then call `adopt` on each loop."""
        follow_threads()
        try:
            # Listen first, so that an `__init__` or a lifespan that hangs can be inspected.
            self._listening_at = self.listener.start(self.incarnation)
            self.ref.advertise(self._listening_at)
            self.constructing_thread = threading.get_ident()
            self._instance = self._context.run(self._instantiate)
            if self.spec.ranks:
                self.rank = self._instance
                self._instance.attach(self)
            parts[_Processes][id(self._instance)] = self
        except BaseException as error:
            self._fail(error, "__init__")
        self.constructing_thread = None
        self._supervisor = service.start(self._supervise())

    async def _inspect(self, connection: Connection) -> None:
        if inspector := parts.get(Inspector):
            await inspector(self, connection)

    def _instantiate(self) -> object:
        OUTSIDE_CALLS.set((self._identity, None, "__init__"))
        cls, args, kwargs = restore(self._config.recipe)
        wrap_batch_methods(cls)  # A class decorator may have replaced the wrappers.
        return cls(*args, **kwargs)

    def adopt(self, group: str | None) -> None:
        """Make the running event loop the loop of this concurrency group, and start its lifespan."""
        hub = current_hub()
        actor = dataclasses.replace(self._identity, instance=self._instance, exit=self.begin_exit, rank=self.rank)
        loop = hub.ports[LOOP_PORT] = self.loops[group] = ActorLoop(
            LoopResources(hub, actor, group, self.spec.limits[group])
        )
        self._lifespan_tasks[group] = hub.loop.create_task(
            self._live(loop, group), name="lifespan", context=self._context.copy()
        )
        self._lifespan_tasks[group].add_done_callback(functools.partial(self._end_if_never_lived, loop, group))
        self._adopted[group].set_result(loop)

    async def loop_of(self, group: str | None) -> ActorLoop:
        return await service.wait(self._adopted[group])

    async def constructed(self) -> None:
        await service.wait(self._adopted[None])

    async def _live(self, loop: ActorLoop, group: str | None) -> None:
        """Run one loop from the start of its lifespan to the end."""
        task = asyncio.current_task()
        OUTSIDE_CALLS.set((loop.resources.actor, group, "lifespan"))
        try:
            if self._instance is not None:
                await loop.live(self._instance.lifespan(group), self._all_drained if self._batches_on(group) else None)
        except BaseException as error:
            if is_destruction(error, task):
                raise
            self._fail(error, "lifespan")
        finally:
            loop.release_waiters()
        try:
            await loop.finish_writing()
            if group is None:
                await self._finalize()
        finally:
            self._ended[group].set_result(None)

    def _end_if_never_lived(self, loop: ActorLoop, group: str | None, task: asyncio.Task[None]) -> None:
        """Fail the actor if a lifespan's task was cancelled before its first step, so that `_live` never ran."""
        if task.cancelled() and not self._ended[group].done():
            self._fail(asyncio.CancelledError(), "lifespan")
            loop.release_waiters()
            self._ended[group].set_result(None)

    def _batches_on(self, group: str | None) -> bool:
        """Return whether any batch method runs on this group's loop."""
        return any(mark_of(layers(member), GROUP_MARK) == group for member in batch_members(type(self._instance)))

    async def _all_drained(self) -> None:
        """Wait for all loops to drain, as a call or a lifespan on any of them may call a batch method on `self`."""
        for group in self._adopted:
            await service.wait((await self.loop_of(group)).drained)

    async def _finalize(self) -> None:
        """Once the other loops have ended, run the object's `__del__` and release it, on the thread that created it."""
        for group, ended in self._ended.items():
            if group is not None:
                await service.wait(ended)
        if self.failure is None and not self.stopped.done():
            # A task or a reference cycle may still hold the object, so finalize it explicitly. The garbage collector
            # uses this same function, which ensures that `__del__` runs only once.
            self._context.run(_call_finalizer, self._instance)
            for loop in self.loops.values():
                loop.resources.actor.instance = None
            self._instance = None

    def _fail(self, error: BaseException, where: str) -> None:
        self.fail(Failure.raised(error, f"{self.spec.name}.{where}"), where)

    def fail(self, failure: Failure, where: str) -> None:
        """Record the actor's first failure, and begin to stop. `where` names the method that failed, for the log."""
        if self.failure is None and not self.stopped.done():
            self.failure = failure
            if self._address.done():  # If the actor has not started, its first call reports the failure instead.
                logger.error("%s.%s failed.\n%s", self.spec.name, where, failure.traceback)
        self.begin_stop()
        for loop in list(self.loops.values()):  # Stop waiting for the other loops to enter their lifespans.
            service.resolve(loop.entered, None)

    async def _supervise(self) -> None:
        """On the service loop: accept links once all the lifespans have yielded, and stop the loops when asked to."""
        loops = [await service.wait(adopted) for adopted in self._adopted.values()]
        monitors: list[Callable[[], None]] = [*map(FullLoopMonitor, loops)]
        if self.rank is None:  # A rank of a mesh is expected to block, in its collectives.
            monitors.append(BlockedLoopMonitor(self.loops[None].resources))
        try:
            for loop in loops:
                await service.wait(loop.entered)
            self._accept_links()
            service.resolve(self._address, None)
            service.tickers().update(monitors)
            fenced = await service.wait(self._stopping)
            for loop in loops:
                service.post(loop.resources.loop, loop.begin_stopping, fenced)
            if self.failure is not None:
                self.sever()
            for ended in self._ended.values():
                await service.wait(ended)
        finally:
            service.tickers().difference_update(monitors)
            self.listener.close()
            service.resolve(self._address, None)
            service.resolve(self.stopped, None)

    def _accept_links(self) -> None:
        if self.failure is not None:
            return
        try:
            address = self._listening_at._replace(actor=self.ref.token())
        except Exception as error:
            self._fail(error, "__init__")
            return
        for group, loop in self.loops.items():
            loop.resources.address = LoopAddress.pack(self._listening_at, group)
            self.listener.hubs[group] = loop.resources.hub
        self._address.set_result(address)

    def _links(self) -> list[SocketLink]:
        return [link for loop in list(self.loops.values()) for link in loop.resources.hub.links()]

    def prove_alive(self) -> str | None:
        """Answer a liveness check: send a heartbeat on every link, and return the incarnation if the actor listens."""
        # If the GIL has only just been released, the next regular heartbeat could come too late for the process that is
        # checking.
        for link in self._links():
            link.beat()
        return self.incarnation if self.listener.open else None

    @property
    def is_stopping(self) -> bool:
        return self._stopping.done() or self.stopped.done()

    def begin_stop(self, fenced: Sequence[str] = ()) -> None:
        """Ask every loop to finish its calls and leave its lifespan.

        `fenced` names the connections on which a `Fence` follows calls that must still be served.
        """
        service.resolve(self._stopping, fenced)

    def begin_exit(self, delay: float = 0.0, fenced: Sequence[str] = ()) -> None:
        """Stop the actor for good, and have it exit `delay` seconds after it has stopped."""
        service.resolve(self.exiting, None)
        self.begin_stop(fenced)
        self.stopped.add_done_callback(lambda _: service.call_later(delay, self._exit))

    def sever(self) -> None:
        """Cut every link, as the death of the process would."""
        self.listener.close()
        # Cut the links from callers first. Otherwise a loop that is still running could tell a caller that the link to
        # a healthy peer was lost.
        for link in sorted(self._links(), key=lambda link: link.address is not None):
            link.pipe.cut()

    def abort(self) -> None:
        """Imitate being killed, where that cannot be left to the operating system, as on the local backend."""
        service.resolve(self.stopped, None)
        self.sever()
        if self._supervisor is not None:
            self._supervisor.cancel()


class _Processes(WeakTable[int, ActorProcess], ProcessPart):
    """The actors that run in this process, keyed by the `id` of the user's object."""


def process_of(instance: object) -> ActorProcess | None:
    """Return the running actor that `instance` belongs to. A plain object, a mesh's rank or a forked copy has none."""
    process = parts[_Processes].get(id(instance))
    if process is None or process._instance is not instance:
        return None
    return process if process.pid == os.getpid() and not process.stopped.done() else None


async def locate(process: ActorProcess) -> tuple[Address | None, bool, Failure | None]:
    """Wait until the actor has started, or has failed to.

    Return its address (or `None` if it is not serving), whether it is ending for good, and its failure, if any.
    """
    address = await service.wait(process._address)
    if process.failure is not None:
        process.begin_exit(FAREWELL_SECONDS)
    return None if process.is_stopping else address, process.exiting.done(), process.failure


async def drain(process: ActorProcess, fenced: Sequence[str]) -> Failure | None:
    """Stop the actor for good, once its calls and lifespans finish. Return the failure if leaving a lifespan failed."""
    started = await service.wait(process._address)
    process.begin_exit(FAREWELL_SECONDS, fenced)
    await service.wait(process.stopped)
    return process.failure if started else None
