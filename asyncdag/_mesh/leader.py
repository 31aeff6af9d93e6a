"""`Leader`: rank 0, which is the actor that a mesh's handle refers to.

The leader starts the other ranks and owns them, so they end when it does. A restart of the mesh is therefore a restart
of this one actor, and no rank of an earlier incarnation survives to mix with the new ranks.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import NoReturn, cast

import anyio

from .._api.handles import handle_for
from .._engine.deployments.endpoint import Endpoint
from .._interfaces import LATEST, ActorConfig, ActorRef, Backend, Gone
from .._parts import parts
from .._runtime.context import is_destruction
from .._transport import service, settings
from .._transport.hub import Hub, Reached
from .._wire.failures import Failure
from .._wire.payloads import own as own_copy
from .._wire.values import capture
from .._worker.actor_process import ActorProcess
from .._worker.arguments import Parameter, with_values
from .._worker.bound_node import BoundNode
from .environment import Environment, RankLocation, check_own_gpus, environments, order_by_node
from .ranks import Follower, MeshConfig, RankIncarnation
from .store_port import StorePort
from .supervisor import Supervisor, died, on_rank

_PLACING_TRIES = 3
"""How many times a rank is spawned, if it keeps dying before it can say where it was placed."""


class _OwnEndpoint(Endpoint):
    """The endpoint by which rank 0 reaches itself: over its loop's link to itself, with no lookup or dialling."""

    def reach(self, hub: Hub, group: str | None, reached: Reached) -> None:
        reached(hub.itself)


class Leader(RankIncarnation):
    """Rank 0. Besides running its own part of each call, it starts and stops the followers."""

    def __init__(
        self,
        config: MeshConfig,
        options: Sequence[Mapping[str, object]],
        grace: float,
        parameters: Sequence[Parameter],
        *values: object,
    ) -> None:
        """`options` holds the backend's actor options for each follower.

        The user passed references, such as `ObjectRef`s, for the `parameters` of `__init__`. The backend has resolved
        those references to `values`.
        """
        if values:
            config = config._replace(recipe=own_copy(with_values(config.recipe, parameters, values)))
        super().__init__(config, 0)
        self._options = options
        self._grace = grace
        self._watches: list[concurrent.futures.Future[Failure | None]] = []
        """For each follower: the running `Supervisor.watch`, which ends when the follower does."""

    def attach(self, process: ActorProcess) -> None:
        super().attach(process)
        self._supervisor = supervisor = Supervisor(process, self._grace)
        self.leader, self.leader_events, self.others = process.ref, supervisor, supervisor.others

    def adapt(self, node: BoundNode) -> None:
        """Make a caller's node start mesh calls. A node of the ranks' own plan is treated as on any other rank."""
        if node.partition.rank is None:
            self._supervisor.calls.adapt(node)
        else:
            super().adapt(node)

    @contextlib.asynccontextmanager
    async def lifespan(self, group: str | None) -> AsyncIterator[None]:
        """Start the followers, serve inside the user's lifespan, and then stop the followers."""
        task = asyncio.current_task()
        with contextlib.closing(StorePort(parts[Backend].ip)) as port:
            try:
                async with self.serving(await self._start_others(port), port):
                    await self._wait_for_others_to_start()
                    yield
                    self._supervisor.stopping = True
                    # Stop the followers before leaving rank 0's own lifespan, as the user's lifespans may end with a
                    # collective.
                    for ref in self.others:
                        service.start(_ask_to_stop(ref))
            except BaseException as error:
                if is_destruction(error, task) or self.process.stopped.done():
                    raise
                failure = on_rank(Failure.raised(error, f"{self!r}, outside any call"), 0)
                if not self._supervisor.stopping:
                    service.start(self._supervisor.fail_for_good(failure))
                    await _wait_to_be_killed()
                with anyio.move_on_after(self._grace):
                    await self._wait_for_others_to_stop()
                self.process.fail(failure, "lifespan")
            else:
                if failures := await self._wait_for_others_to_stop():
                    self.process.fail(failures[0], "lifespan")
        await self._supervisor.kill_others()

    async def _start_others(self, port: StorePort) -> Environment:
        """Start the followers, and send each one its environment. Return rank 0's own environment."""
        process, backend = self.process, parts[Backend]
        # Clear the reason that the previous incarnation left for its death.
        process.ref.leave_note(LATEST, "")
        hosts = await self._place_others()
        self._watches = [service.start(self._supervisor.watch(rank)) for rank in range(1, len(hosts))]
        if self.config.process_group == "nccl":
            check_own_gpus(hosts)
        self.nodes = [host.node for host in hosts]
        self._supervisor.spans_machines = len(set(self.nodes)) > 1
        own, *theirs = environments(hosts, backend.ip, port.near_address, port.number, process.incarnation)
        try:
            for ref, environment in zip(self.others, theirs, strict=True):
                await ref.ask(_set_environment, environment)
        except Gone:
            await _wait_to_be_killed()
        return own

    async def _place_others(self) -> list[RankLocation]:
        """Spawn the followers so that the ranks on each Ray node are consecutive, and return every rank's host.

        Ray assigns a placement group's bundles to nodes in any order, and moves the bundles of a lost node. So only a
        running rank can say where its bundle is. A rank that is out of order is started again in another bundle, before
        any of the user's code has run.
        """
        others, ranks = self._supervisor.others, range(1, self.process.spec.ranks)
        others += map(self._spawn, ranks)
        while True:
            hosts = [self.host(), *await asyncio.gather(*map(self._wait_for_host, ranks))]
            order = order_by_node(hosts)
            if not (misplaced := [rank for rank in ranks if order[rank] != rank]):
                return hosts
            self._options = [self._options[order[rank] - 1] for rank in ranks]
            for rank in misplaced:
                await service.blocking(others[rank - 1].kill, False)
                others[rank - 1] = self._spawn(rank)

    def _spawn(self, rank: int) -> ActorRef:
        spec = dataclasses.replace(self.process.spec, restarts=False)
        recipe = capture((Follower, (self.config, rank, self.process.ref), {}))
        return parts[Backend].spawn(ActorConfig(spec, recipe, settings.exported(), handle_for), self._options[rank - 1])

    async def _wait_for_host(self, rank: int) -> RankLocation:
        """Wait for a follower's process to start, and return its host.

        A follower that dies first is spawned again. During a restart, Ray may place it on the very node whose loss
        caused the restart.
        """
        for tries_left in reversed(range(_PLACING_TRIES)):
            try:
                return await self.others[rank - 1].ask(_host)
            except Gone as gone:
                if not tries_left or self._supervisor.killing:
                    service.start(self._supervisor.collapse(died(rank, gone)))
                    break
                self._supervisor.others[rank - 1] = self._spawn(rank)
        await _wait_to_be_killed()

    async def _wait_for_others_to_start(self) -> None:
        """Wait until every follower has entered its lifespan, and give the supervisor all the ranks' endpoints."""
        endpoints = [*map(Endpoint, self.others)]
        for endpoint in endpoints:
            await service.wait(endpoint.locating())
            if endpoint.death is not None:
                await _wait_to_be_killed()
        self._supervisor.endpoints = [_OwnEndpoint(self.process.ref), *endpoints]

    async def _wait_for_others_to_stop(self) -> list[Failure]:
        """Wait until every follower has ended, and return the failures of their lifespans."""
        return [failure for watch in self._watches if (failure := await service.wait(watch)) is not None]


async def _wait_to_be_killed() -> NoReturn:
    """Wait for ever. The supervisor is handling a fault on the service loop, and will kill this rank."""
    while True:
        await anyio.sleep_forever()


# Control calls from rank 0 to the followers


async def _host(process: ActorProcess) -> RankLocation:
    await process.constructed()
    return cast(Follower, process.rank).host()


async def _set_environment(process: ActorProcess, environment: Environment) -> None:
    service.resolve(cast(Follower, process.rank).environment, environment)


async def _begin_stop(process: ActorProcess) -> None:
    process.begin_stop()


async def _ask_to_stop(ref: ActorRef) -> None:
    with contextlib.suppress(Gone):
        await ref.ask(_begin_stop)
