"""`ActorLoop`, which manages one event loop of an actor: its lifespan, its partitions, and its orderly stop."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager

from .._runtime.context import OPEN_SCOPE
from .._runtime.records import GraphRecords
from .._runtime.resources import LoopResources
from .._transport import service
from .._transport.link import Link, Receiver
from .._wire.failures import Failure
from .._wire.messages import Fence, Forget, Install, PartitionFailed, Readers, Release
from .._wire.values import decode
from .batches import Batchers
from .bound_node import PartitionContext
from .held_values import HeldValues
from .partition_runner import PartitionRunner
from .result_cache import ResultCache

_FINAL_WRITE_SECONDS = 5.0
"""How long a loop that has stopped waits for its queued messages to be written."""
_GRACE_SECONDS = 60.0
"""How long a loop keeps cached outputs for a caller whose link was lost, in case the caller reconnects."""

STARTING: contextvars.ContextVar[ActorLoop | None] = contextvars.ContextVar("asyncdag.starting", default=None)
"""The loop whose lifespan is being entered. It is set in the lifespan's code before `yield`, and in tasks made there.
"""


class ActorLoop(Receiver):
    """The state of one loop, and the receiver of the messages that are addressed to the loop as a whole.

    A caller's loop has one too, for the nodes that the caller runs itself.
    """

    def __init__(self, resources: LoopResources) -> None:
        self.resources = resources
        self.partitions: dict[int, PartitionRunner] = {}
        """The installed partitions, by port."""
        self.records = GraphRecords()
        self.cache = ResultCache()
        self.held_values: dict[Link, HeldValues] = {}
        self.entered: concurrent.futures.Future[None] = concurrent.futures.Future()
        """Done when the lifespan has yielded, or when the actor has failed to start."""
        self.starting: asyncio.Task[object] | None = None
        """The task that runs the lifespan, until the lifespan has yielded."""
        self.opened = asyncio.Event()
        """Set once batches may run for calls on `self`: when the lifespan has yielded, or makes such a call itself."""
        self.drained: concurrent.futures.Future[None] = concurrent.futures.Future()
        """Done when this loop has left its lifespan or, if the loop runs batches, when its last call has finished."""
        self.batchers = Batchers(resources)
        self._hub = resources.hub
        self._asked_to_stop = asyncio.Event()
        self._fences: Counter[str] = Counter()
        """For each connection: how many `Fence` messages requests to stop have announced, less how many have arrived.
        """
        self._fence_passed = asyncio.Event()

    async def live(
        self, lifespan: AbstractAsyncContextManager[object], linger: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """Enter the lifespan, and stay in it until the actor is stopping and this loop's calls have finished.

        If `linger` is given, it is awaited after the last call and before leaving the lifespan.
        """
        resources = self.resources
        self.starting = asyncio.current_task()
        token = STARTING.set(self)
        async with lifespan:
            self.starting = None
            STARTING.reset(token)
            self._open(contextvars.copy_context())
            service.resolve(self.entered, None)
            try:
                await self._asked_to_stop.wait()
                await self._take_earlier_calls()
                resources.stopping = True
                while resources.active:
                    resources.idle.clear()
                    await resources.idle.wait()
            finally:
                resources.stopping = resources.leaving = True
            if linger is not None:
                service.resolve(self.drained, None)  # Otherwise two loops that linger would wait for each other.
                await linger()
            await self._finish_tasks()
        await self._finish_tasks()

    def release_waiters(self) -> None:
        """Wake whatever is waiting for a stage of the lifespan, which has ended or will never run."""
        service.resolve(self.entered, None)
        service.resolve(self.drained, None)
        self.opened.set()

    async def _finish_tasks(self) -> None:
        """Wait for the loop's internal tasks, except those that serve batch items for which someone still waits.

        At this point such items come from the user's background tasks, which may run until the end of the lifespan
        cancels them.
        """
        await asyncio.gather(*self.resources.tasks - self.batchers.serving())

    def _open(self, context: contextvars.Context) -> None:
        """Make `context`, which has the variables that the lifespan set, the starting context of every call."""
        context.run(OPEN_SCOPE.set, None)
        self.resources.context = context
        self.opened.set()

    def open_early(self) -> None:
        """Let batches run before the lifespan has yielded, in a copy of the current context. This is thread-safe."""
        if not self.opened.is_set():
            context = contextvars.copy_context()
            service.post(self.resources.loop, lambda: None if self.opened.is_set() else self._open(context))

    def begin_stopping(self, fenced: Iterable[str]) -> None:
        """Begin to stop, but first accept the calls that precede a `Fence` on each of these connections."""
        for connection in fenced:
            if link := self._hub.accepted.get(connection):
                self._fences[connection] += 1
                link.on_lost[self._fence_passed] = lambda _: self._fence_passed.set()
        self._asked_to_stop.set()

    async def _take_earlier_calls(self) -> None:
        """Wait for each announced `Fence` to arrive, or for its link to be lost."""
        while any(count > 0 and name in self._hub.accepted for name, count in self._fences.items()):
            self._fence_passed.clear()
            await self._fence_passed.wait()
        for link in self._hub.links():  # Also accept the calls from other processes that have already arrived.
            link.catch_up()

    async def finish_writing(self) -> None:
        """Wait, for a limited time, until the links have written all their queued messages."""
        loop = self.resources.loop
        deadline = loop.time() + _FINAL_WRITE_SECONDS
        self._hub.writer.flush()
        while not all(link.is_idle() for link in self._hub.links()) and loop.time() < deadline:
            await asyncio.sleep(0.002)  # Poll: this happens once per loop, which is not worth an event on the hot path.

    def _on_fence(self, link: Link, message: Fence) -> None:
        self._fences[message.connection] -= 1
        self._fence_passed.set()

    def _on_install(self, link: Link, install: Install) -> None:
        self._hub.supersede(link)
        if install.retrying is not None:
            self.cache.attach(link.peer, link, install.retrying)
            link.on_lost[self.cache] = self._lose_caller
        port, key = install.partition_port, (install.program, install.partition_port - install.base)
        record = self.records.use(install.graph, key)

        def dropped(for_good: bool) -> None:
            self.partitions.pop(port, None)
            self.records.release(install.graph, key, for_good)

        try:
            plan = record.plans[key] = record.plans.get(key) or decode(install.plan)
            partition = PartitionContext(
                self.resources, link, install, plan, record, self.cache, self.held_values_of(link)
            )
            runner = self.partitions[partition.port] = PartitionRunner(
                partition, install.graph, plan, self.batchers, dropped
            )
        except BaseException as error:
            dropped(for_good=True)
            failure = Failure.raised(error, f"actor {self.resources.actor.name}, while compiling")
            link.send_now(PartitionFailed(install.base, install.partition_port, failure.pack()))
        else:
            runner.start()

    def _lose_caller(self, link: Link) -> None:
        if self.cache.holds_any(link.peer) and not self._hub.closed:
            self.resources.loop.call_later(_GRACE_SECONDS, self.cache.detach, link.peer, link)
        else:
            self.cache.detach(link.peer, link)

    def _on_forget(self, link: Link, message: Forget) -> None:
        self.cache.forget(link.peer, message.executions)

    def held_values_of(self, link: Link) -> HeldValues:
        """Return the held values of the caller on this link. They are dropped when the link is lost."""
        if link not in self.held_values:
            self.held_values[link] = HeldValues()
            link.on_lost[HeldValues] = lambda _: self.held_values.pop(link).clear()
        return self.held_values[link]

    def _on_release(self, link: Link, message: Release) -> None:
        self.held_values_of(link).release(message.attempts)

    def _on_readers(self, link: Link, message: Readers) -> None:
        self.held_values_of(link).tee_of(message.attempt_id).set_readers(message.subgraphs)

    handlers = {Install: _on_install, Forget: _on_forget, Release: _on_release, Readers: _on_readers, Fence: _on_fence}
