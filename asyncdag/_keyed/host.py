"""`HostActor`, the actor that runs keyed actors, and `Host`, which has its background work and its control calls."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple

from .._api.actor import Actor
from .._errors import Error
from .._runtime.context import OUTSIDE_CALLS
from .._runtime.resources import ActorIdentity
from .._snapshot.receivers import HostsKeys, KeyUse
from .._store.committer import Committer
from .._store.store import Store, committer_of, database_at
from . import cycles
from .directory import Directory
from .protocol import DELETE, END_OF_STREAM, Layout, show
from .server import Server
from .turns import Turn

HEARTBEAT_SECONDS = 1.0
MISSED_HEARTBEATS = 15
"""A host forgets a keeper that has missed this many heartbeats, and exits if it has no other."""
CLOSING_SECONDS = 5.0
"""How long a host that is about to exit gives its calls and its objects' lifespans."""
_REVIEW_SECONDS = 0.25
_MAX_WAITS = 1000
"""How many of the waits of its reader a stream remembers. A wait that lasts is reported again."""

logger = logging.getLogger("asyncdag")


class Recipe(NamedTuple):
    """What a host is started with."""

    cls: type[Actor]
    directory: Directory
    location: str
    lease: float
    idle: float
    spare_at: int = 0
    """For a host that a resize is about to add: the generation of the layout that has no place for it yet."""


class HostActor(HostsKeys):
    """The object that the engine calls. Its public attributes are the user's methods, so its own are private."""

    def __init__(self, recipe: Recipe, number: int) -> None:
        self._host = Host(recipe, number)
        server = self._host.server
        methods = {name: method.streams for name, method in recipe.directory.identity.spec.methods.items()}
        for name, streams in {**methods, DELETE: False, END_OF_STREAM: False}.items():
            setattr(self, name, functools.partial(server.stream if streams else server.call, name))

    def lifespan(self, group: str | None) -> contextlib.AbstractAsyncContextManager[None]:
        return self._host.running()

    def _count_keys(self) -> int:
        return len(self._host.server.residents.by_form)

    def _key_uses(self) -> dict[object, KeyUse]:
        uses: dict[object, KeyUse] = {}
        for resident in list(self._host.server.residents.by_form.values()):
            if (holder := resident.holder) is not None:
                for turn in (holder, *(resident.waiters or ())):
                    uses[turn.call] = KeyUse(show(turn.key), id(resident), turn is holder)
        return uses


class Host:
    """One incarnation of a host. Its public coroutines are its control calls, which `directory.control` makes."""

    def __init__(self, recipe: Recipe, number: int) -> None:
        self.server = Server(recipe.cls, recipe.directory, number, recipe.idle)
        self._recipe = recipe
        self._keepers = {"": 0}
        """How many heartbeats each keeper has missed. The nameless one stands in until the first has been heard."""
        self._committer: Committer | None = None
        self._unwanted, self._closed = asyncio.Event(), asyncio.Event()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        main = asyncio.create_task(self._main(OUTSIDE_CALLS.get()[0]), name="host")
        try:
            yield
        finally:
            self._unwanted.set()
            await main

    async def _main(self, actor: ActorIdentity) -> None:
        """Do the background work until the host is no longer wanted. Then hand its keys back, and exit."""
        server, store = self.server, None
        try:
            async with asyncio.TaskGroup() as tasks:
                counting = tasks.create_task(self._count_heartbeats())
                opening = tasks.create_task(self._open_store())
                counting.add_done_callback(lambda _: opening.cancel())
                await asyncio.wait([opening])
                if not opening.cancelled():
                    self._committer = committer = committer_of(store := opening.result())
                    following = tasks.create_task(server.tenure.follow(committer, actor, self._recipe.spare_at))
                    following.add_done_callback(lambda _: self._unwanted.set())
                    reviews = (server.answers.review_new, _REVIEW_SECONDS), (server.answers.review_stored, 1.0)
                    chores = [following, *(tasks.create_task(_repeat(committer, *review)) for review in reviews)]
                    await self._unwanted.wait()
                    for chore in chores:
                        chore.cancel()
            server.tenure.end()
            await server.residents.give_up(lambda _: False, CLOSING_SECONDS)
            await self._review_answers()
            for lifespan in server.lifespans:
                lifespan.cancel()
        finally:
            server.tenure.end()
            if store is not None:
                await store.aclose()
            self._closed.set()
            if actor.exit is not None and not _is_cancelling():
                actor.exit()

    async def _open_store(self) -> Store:
        """Open the store, waiting for as long as it is away, as it may be when a host restarts."""
        location, lease, is_logged = self._recipe.location, self._recipe.lease, False
        while True:
            try:
                return await Store(database_at(location, lease), lease, create=False)
            except (Error, OSError, ImportError) as error:
                if not is_logged:
                    logger.warning("A host of %s waits for its store. %s", self._recipe.directory.identity.name, error)
                is_logged = True
            await asyncio.sleep(_REVIEW_SECONDS)

    async def _count_heartbeats(self) -> None:
        """Evict idle objects, and forget silent keepers. Beats are counted, so a pause of this host is not their
        fault."""
        while not self._unwanted.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await self._unwanted.wait()
            self.server.residents.evict()
            self._keepers = {one: missed + 1 for one, missed in self._keepers.items() if missed < MISSED_HEARTBEATS}
            if not self._keepers:
                self._unwanted.set()

    async def _review_answers(self) -> None:
        if self._committer is not None:
            with contextlib.suppress(Error, TimeoutError):
                async with asyncio.timeout(CLOSING_SECONDS):
                    await self.server.answers.review_new(self._committer)

    # Control calls

    async def heartbeat(self, keeper: str, layout: Layout, dead_actor: str) -> Layout | None:
        """Record that a keeper wants this host. Return the layout, or `None` once the host is ready to exit."""
        tenure = self.server.tenure
        if self._unwanted.is_set():
            await self._closed.wait()
            return None
        self._keepers[keeper] = 0
        tenure.dead_actor = dead_actor or tenure.dead_actor
        if layout > tenure.layout:
            tenure.prompt()
        return tenure.layout

    async def leave(self, keeper: str) -> bool:
        """Forget a keeper. If it was the last, wait until the host is ready to exit, and return `True`."""
        self._keepers.pop(keeper, None)
        if any(self._keepers) and not self._unwanted.is_set():
            await self._review_answers()  # The keeper's process may be about to end, and can then be asked nothing.
            return False
        self._unwanted.set()
        await self._closed.wait()
        return True

    async def layout(self) -> Layout:
        return self.server.tenure.layout

    async def admit(self, call: str, alone: bool, seconds: float) -> bool:
        return await self.server.suspects.admit(call, alone, seconds)

    async def waiters_of(self, form: bytes, holder: str, child: str, fellows: list[str]) -> cycles.Waiters | None:
        resident = self.server.residents.by_form.get(form)
        if resident is None or resident.holder is None:
            return None
        actor = self._recipe.directory.identity.describe(resident.holder.key)
        return cycles.waiters_of(resident, actor, holder, child, fellows)

    async def take_end(self, form: bytes, holder: str) -> None:
        """Let a stream store its state, as its reader has taken every item and has asked for more."""
        if (turn := self._turn(form, holder)) is not None and turn.ending is not None:
            turn.ending.set()

    async def holds_up(self, form: bytes, holder: str) -> bool:
        """Return whether a stream is waiting for its reader, while other calls wait for its key."""
        turn = self._turn(form, holder)
        return turn is not None and turn.waits_for_reader and bool(self.server.residents.by_form[form].waiters)

    async def note_reader_waits(self, form: bytes, holder: str, work: list[str]) -> None:
        if (turn := self._turn(form, holder)) is not None:
            turn.reader_waits_for = (*turn.reader_waits_for, *work)[-_MAX_WAITS:]

    async def lend_slot(self, form: bytes, holder: str, child: str) -> bool:
        """Have a call give up its slot while the nested call `child` lasts. Return whether it has."""
        turn = self._turn(form, holder)
        if turn is None or "max_concurrency" not in self._recipe.cls.__asyncdag_options__:
            return False
        turn.lend_slot(child)
        return True

    async def retake_slot(self, form: bytes, holder: str, child: str) -> None:
        if (turn := self._turn(form, holder)) is not None:
            await turn.retake_slot(child)

    def _turn(self, form: bytes, holder: str) -> Turn | None:
        resident = self.server.residents.by_form.get(form)
        return resident.held_by(holder) if resident else None


async def _repeat(committer: Committer, chore: Callable[[Committer], Awaitable[Any]], seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        with contextlib.suppress(Error):  # The committer has logged the reason.
            await chore(committer)


def _is_cancelling() -> bool:
    """Return whether the running task is being cancelled, as it is when the local backend kills the host."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
