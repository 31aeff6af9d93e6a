"""Rank 0, which is the actor that a mesh's handle stands for. It starts the other ranks, and they end with it.

So a restart of the mesh is a restart of this one actor, and no rank of an earlier life is left to mix with the new.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import NoReturn, cast

import anyio

from .._actor.context import is_destruction
from .._actor.nodes import BoundNode
from .._actor.processes import ActorProcess
from .._caller.deployments.endpoints import Endpoint
from .._caller.handles.handles import handle_for
from .._codec.failures import Failure
from .._codec.values import capture
from .._interfaces import LATEST, ActorConfig, ActorRef, Backend, Gone
from .._parts import parts
from .._transport import service, settings
from .._transport.hubs import Hub, Reached
from . import groups
from .environments import Environment, Host, environments
from .ranks import Follower, MeshConfig, RankLife
from .supervising import Supervisor, died, on_rank

_PLACING_TRIES = 3


class _OwnEndpoint(Endpoint):
    def reach(self, hub: Hub, group: str | None, reached: Reached) -> None:
        reached(hub.itself)


class Leader(RankLife):
    def __init__(self, config: MeshConfig, options: Sequence[Mapping[str, object]], grace: float) -> None:
        """`options` has the backend's options for each of the other ranks."""
        super().__init__(config, 0)
        self._options = options
        self._grace = grace
        self._watches: list[concurrent.futures.Future[Failure | None]] = []

    def attach(self, process: ActorProcess) -> None:
        super().attach(process)
        self._supervisor = supervisor = Supervisor(process, self._grace)
        self.leader, self.leader_events, self.others = process.ref, supervisor, supervisor.others

    def adapt(self, node: BoundNode) -> None:
        if node.site.rank is None:
            self._supervisor.turns.adapt(node)
        else:
            super().adapt(node)

    @contextlib.asynccontextmanager
    async def lifespan(self, group: str | None) -> AsyncIterator[None]:
        task = asyncio.current_task()
        with groups.reserve_port(parts[Backend].ip) as reserved:
            try:
                async with self.serving(await self._start_others(reserved), reserved):
                    await self._wait_for_others()
                    yield
                    self._supervisor.leaving = True
                    for ref in self.others:  # now, as their lifespans may end in a collective
                        service.start(_ask_to_leave(ref))
            except BaseException as error:
                if is_destruction(error, task) or self.process.stopped.done():
                    raise
                failure = on_rank(Failure.raised(error, f"{self!r}, outside any call"), 0)
                if not self._supervisor.leaving:
                    service.start(self._supervisor.give_up(failure))
                    await _wait_to_be_killed()
                with anyio.move_on_after(self._grace):
                    await self._hear_others_leave()
                self.process.fail(failure, "lifespan")
            else:
                if failures := await self._hear_others_leave():
                    self.process.fail(failures[0], "lifespan")
        await self._supervisor.kill_others()

    async def _start_others(self, reserved: socket.socket) -> Environment:
        """Return rank 0's own environment, once each of the others has been given its own."""
        process, backend = self.process, parts[Backend]
        process.ref.leave_note(LATEST, "")
        self._supervisor.others += [self._spawn(rank) for rank in range(1, process.spec.ranks)]
        hosts = [self.host(), *await asyncio.gather(*map(self._place, range(1, process.spec.ranks)))]
        self._supervisor.spans_machines = len({host.node for host in hosts}) > 1
        own, *theirs = environments(hosts, backend.ip, reserved.getsockname()[1], process.life)
        try:
            for ref, environment in zip(self.others, theirs, strict=True):
                await ref.ask(_begin, environment)
        except Gone:
            await _wait_to_be_killed()
        return own

    def _spawn(self, rank: int) -> ActorRef:
        spec = dataclasses.replace(self.process.spec, restarts=False)
        recipe = capture((Follower, (self.config, rank, self.process.ref), {}))
        return parts[Backend].spawn(ActorConfig(spec, recipe, settings.exported(), handle_for), self._options[rank - 1])

    async def _place(self, rank: int) -> Host:
        """Wait for a rank to have a process. Ray may send it to the very node whose loss this restart is for."""
        for tries_left in reversed(range(_PLACING_TRIES)):
            try:
                host = await self.others[rank - 1].ask(_host)
            except Gone as gone:
                if not tries_left or self._supervisor.ending:
                    service.start(self._supervisor.collapse(died(rank, gone)))
                    break
                self._supervisor.others[rank - 1] = self._spawn(rank)
            else:
                self._watches.append(service.start(self._supervisor.watch(rank)))
                return host
        await _wait_to_be_killed()

    async def _wait_for_others(self) -> None:
        endpoints = [*map(Endpoint, self.others)]
        for endpoint in endpoints:
            await service.wait(endpoint.locating())
            if endpoint.death is not None:
                await _wait_to_be_killed()
        self._supervisor.endpoints = [_OwnEndpoint(self.process.ref), *endpoints]

    async def _hear_others_leave(self) -> list[Failure]:
        return [failure for watch in self._watches if (failure := await service.wait(watch)) is not None]


async def _wait_to_be_killed() -> NoReturn:
    """The service loop is dealing with a fault."""
    while True:
        await anyio.sleep_forever()


# What rank 0 asks of the others


async def _host(process: ActorProcess) -> Host:
    await process.constructed()
    return cast(Follower, process.rank).host()


async def _begin(process: ActorProcess, environment: Environment) -> None:
    service.resolve(cast(Follower, process.rank).environment, environment)


async def _leave(process: ActorProcess) -> None:
    process.begin_stop()


async def _ask_to_leave(ref: ActorRef) -> None:
    with contextlib.suppress(Gone):
        await ref.ask(_leave)
