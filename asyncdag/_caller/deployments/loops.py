"""The caller's side of one loop."""

from __future__ import annotations

import contextvars

from ..._actor.limits import UNLIMITED
from ..._actor.loops import ActorLoop
from ..._actor.resources import ActorIdentity, LoopResources
from ..._protocol.addresses import CALLER_LOOP_PORT, LOOP_PORT
from ..._protocol.messages import Forget
from ..._transport.hubs import Hub
from .installing import Route
from .queues import LaunchQueue


class CallerLoop:
    """What all the deployments of one loop share."""

    def __init__(self, hub: Hub) -> None:
        self.queue = LaunchQueue(hub.loop)
        self.retrying: set[int] = set()
        """The executions whose outputs the actors are keeping."""
        self._hub = hub
        self._ended: dict[Route, list[int]] = {}
        hub.ports[CALLER_LOOP_PORT] = ActorLoop(LoopResources(hub, ActorIdentity("the caller", {}), None, UNLIMITED))

    def forget(self, route: Route, execution: int) -> None:
        """Have a route's loops drop an execution's outputs. They are told once for all that end in this turn."""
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
            elif link := hub.dialled.get((address.life, placement.group)):  # perhaps not the link that it had
                link.send(Forget(LOOP_PORT, executions))
        hub.writer.settle()
