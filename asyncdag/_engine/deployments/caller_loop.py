"""`CallerLoop`, the state that the engine keeps for each event loop that starts executions."""

from __future__ import annotations

import contextvars

from ..._runtime.limiter import UNLIMITED
from ..._runtime.resources import ActorIdentity, LoopResources
from ..._transport.hub import Hub
from ..._transport.link import Link
from ..._wire.addresses import CALLER_LOOP_PORT, LOOP_PORT
from ..._wire.messages import Forget
from ..._wire.payloads import Payload
from ..._worker.actor_loop import ActorLoop
from .installer import Route
from .launch_queue import LaunchQueue


class CallerLoop:
    """What all the deployments of one loop share.

    It includes an `ActorLoop` of the caller's own, for the partitions that run in the caller: those that make plain Ray
    calls, and those that recall a value which the caller holds.
    """

    def __init__(self, hub: Hub) -> None:
        self.queue = LaunchQueue(hub.loop)
        self.retrying: set[int] = set()
        """The `Runner.number` of each execution or subgraph whose outputs the actors are keeping for a retry."""
        self._hub = hub
        self._ended: dict[Route, list[int]] = {}
        """For each route: the numbers to put in its next `Forget` message."""
        self._own = ActorLoop(LoopResources(hub, ActorIdentity("the caller", {}), None, UNLIMITED))
        hub.ports[CALLER_LOOP_PORT] = self._own

    def hold(self, key: int, payload: Payload) -> Link:
        """Hold a value on this loop, as an actor's loop would. Return the link by which to recall and release it."""
        self._own.held_values_of(self._hub.itself).hold(key, payload)
        return self._hub.itself

    def forget(self, route: Route, execution: int) -> None:
        """Tell a route's loops to drop an execution's cached outputs.

        The executions that end in one iteration of this loop share one message.
        """
        self.retrying.discard(execution)
        if route in self._ended:
            self._ended[route].append(execution)
        elif not self._hub.loop.is_closed():
            self._hub.loop.call_soon(self._send_forget, route, context=contextvars.Context())
            self._ended[route] = [execution]

    def _send_forget(self, route: Route) -> None:
        hub, executions = self._hub, self._ended.pop(route, [])
        for placement in route.placements:
            if (address := placement.address) is None:
                hub.itself.send(Forget(CALLER_LOOP_PORT, executions))
            # The placement's own link may have been lost and replaced, so use the current link to that loop.
            elif link := hub.dialled.get((address.incarnation, placement.group)):
                link.send(Forget(LOOP_PORT, executions))
        hub.writer.settle()
