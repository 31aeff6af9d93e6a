"""One life of an actor, from `__init__` to the end of its lifespans. Both backends run this."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import functools
import logging
import marshal
import secrets
from collections.abc import Callable

from .._codec.failures import pack_failure
from .._codec.values import restore
from .._graph.specs import ActorSpec
from .._interfaces import ActorRef, Address, Birth, Payload
from .._protocol.messages import HOST_PORT
from .._transport import service
from .._transport.hubs import current_hub
from .._transport.listeners import Listener
from .blocking import BlockingWatch
from .loops import Host

_FAREWELL_SECONDS = 1.0
"""How long an actor lives on after it has been asked how it ended, so that the answers get out."""

logger = logging.getLogger("asyncdag")


class Runtime:
    def __init__(self, birth: Birth, ref: ActorRef, exit: Callable[[], None]) -> None:
        self.spec: ActorSpec = birth.spec
        self.ref = ref
        self.life = secrets.token_hex(12)
        self.listener = Listener()
        self.hosts: dict[str | None, Host] = {}
        self.itself: object = None
        """Holds on to what the actor needs to call itself."""
        self.failure: Payload = None
        """Why it could not start, or could not go on."""
        self.final = False
        """Whether it is ending for good, as opposed to being moved by the backend."""
        self.stopped: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._birth = birth
        self._exit = exit
        self._instance: object = None
        self._context = contextvars.Context()
        self._address: concurrent.futures.Future[Address | None] = concurrent.futures.Future()
        self._adopted = {group: concurrent.futures.Future[Host]() for group in self.spec.limits}
        self._lives: dict[str | None, asyncio.Task[None]] = {}
        self._ended = {group: concurrent.futures.Future[None]() for group in self.spec.limits}
        self._stopping: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._supervisor: concurrent.futures.Future[None] | None = None

    def construct(self) -> None:
        """Run `__init__`, on the default loop's thread. The backend then calls `adopt` on each loop."""
        try:
            self._instance = self._context.run(self._instantiate)
        except BaseException as error:
            self._fail(error, "__init__")
        self._supervisor = service.spawn(self._supervise())

    def _instantiate(self) -> object:
        cls, args, kwargs = restore(self._birth.recipe)
        return cls(*args, **kwargs)

    def adopt(self, group: str | None) -> None:
        """Make the running loop this group's."""
        hub = current_hub()
        host = hub.ports[HOST_PORT] = self.hosts[group] = Host(hub, self.spec.name, group, self.spec.limits[group])
        host.instance, host.exit = self._instance, self.begin_exit
        host.handle = functools.cache(lambda: self._birth.handle(self.ref))
        self._lives[group] = hub.loop.create_task(self._live(host), name="lifespan", context=self._context.copy())
        self._adopted[group].set_result(host)

    async def _live(self, host: Host) -> None:
        try:
            if self._instance is not None:
                await host.live()
        except GeneratorExit:
            raise
        except BaseException as error:
            self._fail(error, "lifespan")
        finally:
            service.resolve(host.entered, None)
        try:
            await host.finish_writing()
        finally:
            self._ended[host.group].set_result(None)

    def _fail(self, error: BaseException, where: str) -> None:
        if self.failure is None and not self.stopped.done():
            self.failure = pack_failure(error, f"{self.spec.name}.{where}")
            if self._address.done():  # otherwise the first call will tell
                logger.error("%s.%s failed.", self.spec.name, where, exc_info=error)
        self.begin_stop()
        for host in list(self.hosts.values()):  # there is no use in waiting for the other loops
            service.resolve(host.entered, None)

    async def _supervise(self) -> None:
        hosts = [await service.wait(adopted) for adopted in self._adopted.values()]
        watch = BlockingWatch(self.hosts[None])
        try:
            for host in hosts:
                await service.wait(host.entered)
            self._listen()
            service.resolve(self._address, None)
            service.tickers.add(watch)
            await service.wait(self._stopping)
            for host in hosts:
                service.post(host.loop, host.begin_stopping)
            if self.failure is not None:
                self.sever()
            for ended in self._ended.values():
                await service.wait(ended)
        finally:
            service.tickers.discard(watch)
            self.listener.close()
            service.resolve(self._address, None)
            service.resolve(self.stopped, None)

    def _listen(self) -> None:
        if self.failure is not None:
            return
        try:
            address = self.listener.start(self.life, self.ref.token(), {g: host.hub for g, host in self.hosts.items()})
        except OSError as error:
            self._fail(error, "__init__")
            return
        for group, host in self.hosts.items():
            host.via = marshal.dumps((tuple(address._replace(actor=b"")), group))
        self._address.set_result(address)

    @property
    def is_stopping(self) -> bool:
        return self._stopping.done()

    def begin_stop(self) -> None:
        service.resolve(self._stopping, None)

    def begin_exit(self, delay: float = 0.0) -> None:
        self.final = True
        self.begin_stop()
        loop = service.loop()
        self.stopped.add_done_callback(lambda _: service.post(loop, loop.call_later, delay, self._exit))

    def sever(self) -> None:
        """Cut every link, as the death of the process would."""
        self.listener.close()
        links = [link for host in list(self.hosts.values()) for link in host.hub.links()]
        # Callers' links first, or a loop that still runs could tell a caller that it has lost a healthy peer.
        for link in sorted(links, key=lambda link: link.address is not None):
            link.pipe.cut()

    def abort(self) -> None:
        """Be killed, where that cannot be left to the operating system."""
        service.resolve(self.stopped, None)
        self.sever()
        if self._supervisor is not None:
            self._supervisor.cancel()


async def locate(runtime: Runtime) -> tuple[Address | None, bool, Payload]:
    """Wait for the actor to start. Give its address if it serves, whether it is ending for good, and any failure."""
    address = await service.wait(runtime._address)
    if runtime.failure is not None:
        runtime.begin_exit(_FAREWELL_SECONDS)
    return None if runtime.is_stopping else address, runtime.final, runtime.failure


async def drain(runtime: Runtime) -> Payload:
    """Let calls and lifespans finish. Give the failure, if leaving a lifespan failed."""
    started = await service.wait(runtime._address)
    runtime.begin_exit(_FAREWELL_SECONDS)
    await service.wait(runtime.stopped)
    return runtime.failure if started else None
