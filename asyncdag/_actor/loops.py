"""One of an actor's loops: its lifespan, the plans that callers install on it, and its orderly end."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager

from .._codec.failures import Failure
from .._codec.values import decode
from .._protocol.messages import Fence, Forget, Install, Readers, Release, SiteFailed
from .._transport import service
from .._transport.links import Link, Receiver
from .batches import Batchers
from .caching import ResultCache
from .context import OPEN_SCOPE
from .holding import Holdings
from .nodes import SiteContext
from .records import Records
from .resources import LoopResources
from .sites import SiteRunner

_LAST_WORDS_SECONDS = 5.0
_GRACE_SECONDS = 60.0
"""How long kept outputs wait for a caller whose link was lost."""


class ActorLoop(Receiver):
    def __init__(self, resources: LoopResources) -> None:
        self.resources = resources
        self.sites: dict[int, SiteRunner] = {}
        self.records = Records()
        self.cache = ResultCache()
        self.holdings: dict[Link, Holdings] = {}
        self.entered: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._hub = resources.hub
        self._batchers = Batchers(resources)
        self._asked_to_stop = asyncio.Event()
        self._fences: Counter[str] = Counter()
        """For each connection: the fences that orders to stop have named, less those that have arrived."""
        self._fence_passed = asyncio.Event()

    async def live(self, lifespan: AbstractAsyncContextManager[object]) -> None:
        """Enter the lifespan, and leave it when the actor is stopping and its calls have finished."""
        resources = self.resources
        async with lifespan:
            resources.context = contextvars.copy_context()
            resources.context.run(OPEN_SCOPE.set, None)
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
            await asyncio.gather(*resources.tasks)

    def begin_stopping(self, fenced: Iterable[str]) -> None:
        """Stop, after the calls that come before a `Fence` on each of these connections."""
        for connection in fenced:
            if link := self._hub.accepted.get(connection):
                self._fences[connection] += 1
                link.on_lost[self._fence_passed] = lambda _: self._fence_passed.set()
        self._asked_to_stop.set()

    async def _take_earlier_calls(self) -> None:
        while any(count > 0 and name in self._hub.accepted for name, count in self._fences.items()):
            self._fence_passed.clear()
            await self._fence_passed.wait()
        for link in self._hub.links():  # other processes' calls, as far as they have come
            link.catch_up()

    async def finish_writing(self) -> None:
        loop = self.resources.loop
        deadline = loop.time() + _LAST_WORDS_SECONDS
        self._hub.writer.flush()
        while not all(link.is_idle() for link in self._hub.links()) and loop.time() < deadline:
            await asyncio.sleep(0.002)  # once in an actor's life: not worth an event on the hot path

    def _on_fence(self, link: Link, message: Fence) -> None:
        self._fences[message.connection] -= 1
        self._fence_passed.set()

    def _on_install(self, link: Link, install: Install) -> None:
        self._hub.supersede(link)
        if install.retrying is not None:
            self.cache.attach(link.peer, link, install.retrying)
            link.on_lost[self.cache] = self._lose_caller
        port, key = install.site_port, (install.program, install.site_port - install.base)
        record = self.records.use(install.graph, key)

        def dropped(for_good: bool) -> None:
            self.sites.pop(port, None)
            self.records.release(install.graph, key, for_good)

        try:
            plan = record.plans[key] = record.plans.get(key) or decode(install.plan)
            site = SiteContext(self.resources, link, install, plan, record, self.cache, self._holdings_of(link))
            runner = self.sites[site.port] = SiteRunner(site, install.graph, plan, self._batchers, dropped)
        except BaseException as error:
            dropped(for_good=True)
            failure = Failure.raised(error, f"actor {self.resources.actor.name}, while compiling")
            link.send_now(SiteFailed(install.base, install.site_port, failure.pack()))
        else:
            runner.start()

    def _lose_caller(self, link: Link) -> None:
        if self.cache.holds_any(link.peer) and not self._hub.closed:
            self.resources.loop.call_later(_GRACE_SECONDS, self.cache.detach, link.peer, link)
        else:
            self.cache.detach(link.peer, link)

    def _on_forget(self, link: Link, message: Forget) -> None:
        self.cache.forget(link.peer, message.executions)

    def _holdings_of(self, link: Link) -> Holdings:
        if link not in self.holdings:
            self.holdings[link] = Holdings()
            link.on_lost[Holdings] = lambda _: self.holdings.pop(link).clear()
        return self.holdings[link]

    def _on_release(self, link: Link, message: Release) -> None:
        self._holdings_of(link).release(message.attempts)

    def _on_readers(self, link: Link, message: Readers) -> None:
        self._holdings_of(link).tee_of(message.attempt_id).set_readers(message.pieces)

    handlers = {Install: _on_install, Forget: _on_forget, Release: _on_release, Readers: _on_readers, Fence: _on_fence}
