"""`Inventory`, the list of the actors and graphs that this process has to clean up, and the steps that stop an actor.

A graceful stop must not overtake the calls that were made before it, although those travel on links and the stop is a
control call through the backend. So the caller first sends its queued calls, and then a `Fence` on each link. The
control call names those links, and the actor stops only after it has read a fence from each.
"""

from __future__ import annotations

import asyncio
import logging
import weakref
from collections.abc import Callable, Container, Iterable

import anyio

from .._engine.deployments.caller_loop import CallerLoop
from .._engine.deployments.endpoint import Endpoint, Endpoints
from .._engine.deployments.installer import Route
from .._engine.executor import Executor
from .._interfaces import ActorRef, Backend, Gone, SessionStarter
from .._parts import parts
from .._transport import service
from .._transport.hub import Hubs, current_hub
from .._wire.addresses import LOOP_PORT
from .._wire.failures import Failure
from .._wire.messages import Fence
from .._worker.actor_process import drain

_STOP_SECONDS = 5.0
"""How long `stop_or_kill` gives an actor to stop before killing it."""
_HEAD_START_SECONDS = 1.0
"""For how long, in total, `stop_or_kill` stops actors one by one before it stops all the rest at once."""
_LINGER_SECONDS = 0.5
"""How long an actor is kept alive after this process has dropped its last handle."""
_LONGEST_PAUSE_SECONDS = 30.0
"""The longest interval between two checks of whether such an actor has ended."""

logger = logging.getLogger("asyncdag")


class Inventory:
    """The actors and graphs that this process has made in one session."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.actors: dict[str, ActorRef] = {}
        """Weak references to the actors, by id and oldest first. Detached actors are left out."""
        self.graphs: dict[Executor, None] = {}
        """The executors of the open graphs, as an ordered set."""

    def adopt(self, endpoint: Endpoint) -> None:
        """Record a new actor, so that `shutdown` stops it."""
        self.actors[endpoint.ref.id] = endpoint.ref.weak()
        # A program's handles are dropped when its main function returns, just before `shutdown`. Keep the strong
        # reference a little longer, so that `shutdown` can stop the actor and wait for its lifespan. Nothing can wait
        # for an actor that the backend is already ending.
        weakref.finalize(endpoint, service.call_later, _LINGER_SECONDS, self._release, endpoint.ref).atexit = False

    def _release(self, ref: ActorRef) -> None:
        """Give up the last strong reference to an actor, some time after this process has dropped its handles."""
        if ref.id in self.actors:
            # Stop a mesh that no other process can be using. If Ray ended rank 0, the others would be killed at once.
            if not ref.is_shared and ref.spec().ranks:
                service.start(stop_or_kill([ref]))
            service.start(self._forget_when_ended(ref.id))

    async def _forget_when_ended(self, actor: str) -> None:
        """Poll until an actor has ended, and then drop it from the inventory.

        Other processes may still hold handles to the actor, and nothing announces that the last of them has gone.
        """
        pause = _LINGER_SECONDS
        while actor in self.actors:
            await anyio.sleep(pause)
            if (ref := self.actors.get(actor)) and self.backend.connected() and await ref.has_ended():
                self.actors.pop(actor, None)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def stop(self, graphs: Iterable[Executor], actors: Iterable[ActorRef]) -> None:
        """Close graphs and stop actors, killing those that take too long. This blocks."""
        for executor in graphs:
            self.close_graph(executor)
        service.spawn(stop_or_kill(list(actors))).result()

    def close_graph(self, executor: Executor, here: asyncio.AbstractEventLoop | None = None) -> None:
        """Close a graph, from any thread or finaliser. If `here` is the running loop, its deployments close at once."""
        self.graphs.pop(executor, None)
        if not executor.closed:
            executor.close(here)


def current_inventory() -> Inventory:
    """Return the session's inventory, starting a session if need be."""
    parts[SessionStarter].ensure()
    return parts[Inventory]


def mark_dead(actor: str, reason: str) -> None:
    """Tell this process's endpoints for an actor that it is dead for good, and drop the actor from the inventory."""
    if inventory := parts.get(Inventory):
        for endpoint in parts[Endpoints].known(actor):
            endpoint.mark_dead(Failure.died(endpoint.spec.name, reason))
        inventory.actors.pop(actor, None)


async def send_earlier_calls(actors: Container[str]) -> None:
    """Wait until the running loop has sent its queued calls to these actors.

    A call is queued while it waits for a link, or for credit. An attempt that is also held up by another actor is not
    waited for.
    """
    for attempt in current_hub().resident(CallerLoop).queue.attempts():
        if attempt.dequeued and _waits_only_for(attempt.route, actors):
            await attempt.dequeued.wait()


def _waits_only_for(route: Route, actors: Container[str]) -> bool:
    """Return whether a route uses some of these actors, and no other actor can be what keeps its attempts queued."""
    others = [one for one in route.placements if not (one.endpoint and one.endpoint.ref.id in actors)]
    if not others or len(others) == len(route.placements):
        return not others
    full = {outlet.port for outlet in route.feeds if outlet.full}
    return route.ready and not route.abandoned.full and not any(placement.port in full for placement in others)


def _send_fences(actor: str) -> list[str]:
    """Send a `Fence` behind all earlier messages on each of this process's links to an actor. Return the link ids."""
    incarnations = {address.incarnation for endpoint in parts[Endpoints].known(actor) if (address := endpoint.address)}
    links = [
        link
        for hub in parts[Hubs].all()
        for link in hub.links()
        if link.address and link.address.incarnation in incarnations
    ]
    for link in links:
        link.send_now(Fence(LOOP_PORT, link.id))
    return [link.id for link in links]


async def stop_actor(ref: ActorRef, drained: Callable[[], None] = lambda: None) -> Failure | None:
    """Stop an actor gracefully, and wait for it to end. This runs on the service loop.

    `drained` is called once the actor's calls and lifespans are over, or the wait for them has been given up. The
    result is the failure, if leaving a lifespan failed.
    """
    try:
        if parts[service.Guest].loop is not None:  # Sequential graphs queue their attempts on the guest loop.
            await service.wait(service.spawn(send_earlier_calls([ref.id]), on=service.Guest))
        await ref.finish_submitted()  # Otherwise the control call below could overtake earlier `.remote()` calls.
        failure = await ref.ask(drain, _send_fences(ref.id), patient=True)
    except Gone as gone:
        mark_dead(ref.id, gone.reason)
        return None
    finally:
        drained()
    mark_dead(ref.id, "it was stopped")
    await ref.terminate()
    return failure


async def stop_or_kill(actors: list[ActorRef]) -> None:
    """Stop actors gracefully, and kill any that takes over `_STOP_SECONDS`. Failures are logged, and not raised."""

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

    # Stop the newest first, since an actor's lifespan is likeliest to need the actors that were started before it.
    deadline = anyio.current_time() + _HEAD_START_SECONDS
    async with anyio.create_task_group() as tasks:
        for ref in reversed(actors):
            drained = anyio.Event()
            tasks.start_soon(stop, ref, drained)
            with anyio.CancelScope(deadline=deadline):
                await drained.wait()
