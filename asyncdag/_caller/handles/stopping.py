"""Stopping actors, and the list of what this process has made and so has to stop."""

from __future__ import annotations

import asyncio
import logging
import weakref
from collections.abc import Callable, Container, Iterable

import anyio

from ..._actor.processes import drain
from ..._codec.failures import Failure
from ..._interfaces import ActorRef, Backend, Gone, SessionStarter
from ..._parts import parts
from ..._protocol.addresses import LOOP_PORT
from ..._protocol.messages import Fence
from ..._transport import service
from ..._transport.hubs import Hubs, current_hub
from ..deployments.endpoints import Endpoint, Endpoints
from ..deployments.installing import Route
from ..deployments.loops import CallerLoop
from ..executions.executors import Executor

_STOP_SECONDS = 5.0
_HEAD_START_SECONDS = 1.0
_LINGER_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30.0

logger = logging.getLogger("asyncdag")


class Inventory:
    """The actors and graphs that this process has made in one session."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.actors: dict[str, ActorRef] = {}
        """Weak references, detached actors aside, oldest first."""
        self.graphs: dict[Executor, None] = {}

    def adopt(self, endpoint: Endpoint) -> None:
        self.actors[endpoint.ref.id] = endpoint.ref.weak()
        # A program's handles go when its main function returns. Hold on until `shutdown` has had its chance to wait
        # for their lifespans, as nothing can wait for an actor that the backend is already ending.
        weakref.finalize(endpoint, service.call_later, _LINGER_SECONDS, self._let_go, endpoint.ref).atexit = False

    def _let_go(self, ref: ActorRef) -> None:
        if ref.id in self.actors:
            if not ref.is_shared and ref.spec().ranks:  # left to Ray, the other ranks would be killed at once
                service.start(stop_or_kill([ref]))
            service.start(self._forget_when_ended(ref.id))

    async def _forget_when_ended(self, actor: str) -> None:
        """Others may hold handles to it, and nothing announces that the last has gone."""
        pause = _LINGER_SECONDS
        while actor in self.actors:
            await anyio.sleep(pause)
            if (ref := self.actors.get(actor)) and self.backend.connected() and await ref.has_ended():
                self.actors.pop(actor, None)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def stop(self, graphs: Iterable[Executor], actors: Iterable[ActorRef]) -> None:
        """Close graphs and stop actors, killing those that take too long. It blocks."""
        for executor in graphs:
            self.close_graph(executor)
        service.spawn(stop_or_kill(list(actors))).result()

    def close_graph(self, executor: Executor, here: asyncio.AbstractEventLoop | None = None) -> None:
        self.graphs.pop(executor, None)
        if not executor.closed:
            executor.close(here)


def current_inventory() -> Inventory:
    """Return the session's inventory, starting a session if need be."""
    parts[SessionStarter].ensure()
    return parts[Inventory]


def mark_dead(actor: str, reason: str) -> None:
    if inventory := parts.get(Inventory):
        for endpoint in parts[Endpoints].known(actor):
            endpoint.mark_dead(Failure.died(endpoint.spec.name, reason))
        inventory.actors.pop(actor, None)


async def send_earlier_calls(actors: Container[str]) -> None:
    """Wait until the running loop has sent the calls to these actors that were waiting for a link or for room."""
    for attempt in current_hub().resident(CallerLoop).queue.attempts():
        if attempt.dequeued and _waits_only_for(attempt.route, actors):
            await attempt.dequeued.wait()


def _waits_only_for(route: Route, actors: Container[str]) -> bool:
    """Return whether a route uses some of these actors, and no other actor keeps it shut."""
    others = [one for one in route.placements if not (one.endpoint and one.endpoint.ref.id in actors)]
    if not others or len(others) == len(route.placements):
        return not others
    full = {outlet.port for outlet in route.feeds if outlet.full}
    return route.ready and not route.abandoned.full and not any(placement.port in full for placement in others)


def _fence(actor: str) -> list[str]:
    """Send a fence after all that this process has sent to an actor. Return the connections that carry one."""
    lives = {address.life for endpoint in parts[Endpoints].known(actor) if (address := endpoint.address)}
    links = [link for hub in parts[Hubs].all() for link in hub.links() if link.address and link.address.life in lives]
    for link in links:
        link.send_now(Fence(LOOP_PORT, link.id))
    return [link.id for link in links]


async def stop_actor(ref: ActorRef, drained: Callable[[], None] = lambda: None) -> Failure | None:
    """Return the failure, if leaving a lifespan failed. It runs on the service loop."""
    try:
        if parts[service.Background].loop is not None:  # those of sequential graphs
            await service.wait(service.spawn(send_earlier_calls([ref.id]), on=service.Background))
        await ref.finish_submitted()  # or this question would overtake them
        failure = await ref.ask(drain, _fence(ref.id), patient=True)
    except Gone as gone:
        mark_dead(ref.id, gone.reason)
        return None
    finally:
        drained()
    mark_dead(ref.id, "it was stopped")
    await ref.terminate()
    return failure


async def stop_or_kill(actors: list[ActorRef]) -> None:
    async def stop(ref: ActorRef, drained: anyio.Event) -> None:
        try:
            with anyio.move_on_after(_STOP_SECONDS):
                if (failure := await stop_actor(ref, drained.set)) is not None:
                    logger.error("Leaving a lifespan failed.\n%s", failure.traceback)
                return
        except Exception:
            logger.exception("An actor could not be stopped, and is killed.")
        mark_dead(ref.id, f"it was killed, after {_STOP_SECONDS:g} s of waiting for it to stop")
        await service.blocking(ref.kill, False)

    # Newest first, since a lifespan is likeliest to need the actors that were there before it.
    deadline = anyio.current_time() + _HEAD_START_SECONDS
    async with anyio.create_task_group() as tasks:
        for ref in reversed(actors):
            drained = anyio.Event()
            tasks.start_soon(stop, ref, drained)
            with anyio.CancelScope(deadline=deadline):
                await drained.wait()
