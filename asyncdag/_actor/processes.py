"""One life of an actor, from `__init__` to the end of its lifespans. Both backends run this."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import ctypes
import functools
import logging
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from .._codec.failures import Failure
from .._codec.values import restore
from .._graph.specs import ActorSpec
from .._interfaces import ActorConfig, ActorRef
from .._protocol.addresses import LOOP_PORT, Address, LoopAddress
from .._transport import service
from .._transport.hubs import current_hub
from .._transport.listeners import Listener
from .._transport.sockets import SocketLink
from .blocking import BlockingWatch
from .context import is_destruction
from .loops import ActorLoop
from .ranks import Rank
from .resources import ActorIdentity, LoopResources

FAREWELL_SECONDS = 1.0
"""How long an actor lives on after it has been asked how it ended, so that the answers get out."""

_call_finalizer = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_CallFinalizer", ctypes.pythonapi))

logger = logging.getLogger("asyncdag")


class ActorProcess:
    def __init__(self, config: ActorConfig, ref: ActorRef, exit: Callable[[], None]) -> None:
        self.spec: ActorSpec = config.spec
        self.ref = ref
        self.life = secrets.token_hex(12)
        self.listener = Listener()
        self._sites: dict[Callable[[], bool], int] = {}
        self.loops: dict[str | None, ActorLoop] = {}
        self.itself: object = None
        """Holds on to what the actor needs to call itself."""
        self.failure: Failure | None = None
        """Why it could not start, or could not go on."""
        self.exiting: concurrent.futures.Future[None] = concurrent.futures.Future()
        """Is done if it is ending for good, as opposed to being moved by the backend."""
        self.rank: Rank | None = None
        self.stopped: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._config = config
        self._exit = exit
        self._instance: Any = None
        self._context = contextvars.Context()
        self._address: concurrent.futures.Future[Address | None] = concurrent.futures.Future()
        self._adopted = {group: concurrent.futures.Future[ActorLoop]() for group in self.spec.limits}
        self._lives: dict[str | None, asyncio.Task[None]] = {}
        self._ended = {group: concurrent.futures.Future[None]() for group in self.spec.limits}
        self._stopping: concurrent.futures.Future[Sequence[str]] = concurrent.futures.Future()
        self._supervisor: concurrent.futures.Future[None] | None = None

    def construct(self) -> None:
        """Run `__init__`, on the default loop's thread. The backend then calls `adopt` on each loop."""
        try:
            self._instance = self._context.run(self._instantiate)
            if self.spec.ranks:
                self.rank = self._instance
                self._instance.attach(self)
        except BaseException as error:
            self._fail(error, "__init__")
        self._supervisor = service.start(self._supervise())

    def _instantiate(self) -> object:
        cls, args, kwargs = restore(self._config.recipe)
        return cls(*args, **kwargs)

    def adopt(self, group: str | None) -> None:
        """Make the running loop this group's."""
        hub, handle = current_hub(), functools.cache(lambda: self._config.handle(self.ref))
        actor = ActorIdentity(self.spec.name, self._sites, self._instance, handle, self.begin_exit, self.rank)
        loop = hub.ports[LOOP_PORT] = self.loops[group] = ActorLoop(
            LoopResources(hub, actor, group, self.spec.limits[group])
        )
        self._lives[group] = hub.loop.create_task(
            self._live(loop, group), name="lifespan", context=self._context.copy()
        )
        self._adopted[group].set_result(loop)

    async def constructed(self) -> None:
        await service.wait(self._adopted[None])

    async def _live(self, loop: ActorLoop, group: str | None) -> None:
        task = asyncio.current_task()
        try:
            if self._instance is not None:
                await loop.live(self._instance.lifespan(group))
        except BaseException as error:
            if is_destruction(error, task):
                raise
            self._fail(error, "lifespan")
        finally:
            service.resolve(loop.entered, None)
        try:
            await loop.finish_writing()
            if group is None:
                await self._finalize()
        finally:
            self._ended[group].set_result(None)

    async def _finalize(self) -> None:
        """Run `__del__` and let go of the object, on the thread that made it, once no loop has a use for it."""
        for group, ended in self._ended.items():
            if group is not None:
                await service.wait(ended)
        if self.failure is None and not self.stopped.done():
            # A task or a cycle may still hold it. This is the collector's own way, so `__del__` runs only once.
            self._context.run(_call_finalizer, self._instance)
            for loop in self.loops.values():
                loop.resources.actor.instance = None
            self._instance = None

    def _fail(self, error: BaseException, where: str) -> None:
        self.fail(Failure.raised(error, f"{self.spec.name}.{where}"), where)

    def fail(self, failure: Failure, where: str) -> None:
        if self.failure is None and not self.stopped.done():
            self.failure = failure
            if self._address.done():  # otherwise the first call will tell
                logger.error("%s.%s failed.\n%s", self.spec.name, where, failure.traceback)
        self.begin_stop()
        for loop in list(self.loops.values()):  # there is no use in waiting for the other loops
            service.resolve(loop.entered, None)

    async def _supervise(self) -> None:
        loops = [await service.wait(adopted) for adopted in self._adopted.values()]
        watch = BlockingWatch(self.loops[None].resources)
        try:
            for loop in loops:
                await service.wait(loop.entered)
            self._listen()
            service.resolve(self._address, None)
            if self.rank is None:  # which is meant to block, in its collectives
                service.tickers().add(watch)
            fenced = await service.wait(self._stopping)
            for loop in loops:
                service.post(loop.resources.loop, loop.begin_stopping, fenced)
            if self.failure is not None:
                self.sever()
            for ended in self._ended.values():
                await service.wait(ended)
        finally:
            service.tickers().discard(watch)
            self.listener.close()
            service.resolve(self._address, None)
            service.resolve(self.stopped, None)

    def _listen(self) -> None:
        if self.failure is not None:
            return
        try:
            hubs = {group: loop.resources.hub for group, loop in self.loops.items()}
            address = self.listener.start(self.life, self.ref.token(), hubs)
        except Exception as error:
            self._fail(error, "__init__")
            return
        for group, loop in self.loops.items():
            loop.resources.address = LoopAddress.pack(address._replace(actor=b""), group)
        self._address.set_result(address)

    def _links(self) -> list[SocketLink]:
        return [link for loop in list(self.loops.values()) for link in loop.resources.hub.links()]

    def show_life(self) -> str | None:
        # If the GIL has only just been let go, the next heartbeat could come too late for whoever is asking.
        for link in self._links():
            link.beat()
        return self.life if self.listener.open else None

    @property
    def is_stopping(self) -> bool:
        return self._stopping.done() or self.stopped.done()

    def begin_stop(self, fenced: Sequence[str] = ()) -> None:
        """`fenced` names the connections on which a `Fence` follows calls that must still be served."""
        service.resolve(self._stopping, fenced)

    def begin_exit(self, delay: float = 0.0, fenced: Sequence[str] = ()) -> None:
        service.resolve(self.exiting, None)
        self.begin_stop(fenced)
        self.stopped.add_done_callback(lambda _: service.call_later(delay, self._exit))

    def sever(self) -> None:
        """Cut every link, as the death of the process would."""
        self.listener.close()
        # Callers' links first, or a loop that still runs could tell a caller that it has lost a healthy peer.
        for link in sorted(self._links(), key=lambda link: link.address is not None):
            link.pipe.cut()

    def abort(self) -> None:
        """Be killed, where that cannot be left to the operating system."""
        service.resolve(self.stopped, None)
        self.sever()
        if self._supervisor is not None:
            self._supervisor.cancel()


async def locate(process: ActorProcess) -> tuple[Address | None, bool, Failure | None]:
    """Wait for the actor to start. Return its address if it serves, whether it is ending for good, and any failure."""
    address = await service.wait(process._address)
    if process.failure is not None:
        process.begin_exit(FAREWELL_SECONDS)
    return None if process.is_stopping else address, process.exiting.done(), process.failure


async def drain(process: ActorProcess, fenced: Sequence[str]) -> Failure | None:
    """Let calls and lifespans finish. Return the failure, if leaving a lifespan failed."""
    started = await service.wait(process._address)
    process.begin_exit(FAREWELL_SECONDS, fenced)
    await service.wait(process.stopped)
    return process.failure if started else None
