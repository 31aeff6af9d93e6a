"""Rank 0, which is the actor that a mesh's handle stands for. It starts the other ranks, and they end with it.

So a restart of the mesh is a restart of this one actor, and no rank of an earlier life is left to mix with the new.
Its loop may be blocked in a collective, so all that concerns a fault runs on the service loop.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import logging
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import NoReturn, cast

import anyio

from .._actor.context import is_destruction
from .._actor.nodes import BoundNode
from .._actor.processes import FAREWELL_SECONDS, ActorProcess
from .._caller.deployments.endpoints import Endpoint
from .._caller.handles.handles import handle_for
from .._codec.failures import Failure
from .._codec.values import capture
from .._interfaces import LATEST, ActorConfig, ActorRef, Backend, Gone
from .._parts import parts
from .._protocol.addresses import MESH_PORT
from .._protocol.messages import Collapsing
from .._transport import service, settings
from .._transport.dialling import dial_once
from .._transport.hubs import Hub, Reached
from . import groups
from .environments import Environment, Host, environments
from .ranks import Follower, MeshConfig, RankLife
from .turns import Turn, Turns

_ROLL_CALL_SECONDS = 0.3
"""A rank that takes longer to answer is taken to be alive, and holding the GIL."""
_NODE_LOSS_SECONDS = 60.0
"""How long Ray may take to give up a node."""
_PLACING_TRIES = 3

logger = logging.getLogger("asyncdag")


class _OwnEndpoint(Endpoint):
    def reach(self, hub: Hub, group: str | None, reached: Reached) -> None:
        reached(hub.itself)


class Leader(RankLife):
    def __init__(self, config: MeshConfig, options: Sequence[Mapping[str, object]], grace: float) -> None:
        """`options` has the backend's options for each of the other ranks."""
        super().__init__(config, 0)
        self.others: list[ActorRef] = []
        self.endpoints: Sequence[Endpoint] = ()
        self.spans_machines = self.ending = False
        self._options = options
        self._grace = grace
        self._turns = Turns(self)
        self._watches: list[concurrent.futures.Future[Failure | None]] = []
        self._leaving = False

    def attach(self, process: ActorProcess) -> None:
        super().attach(process)
        self.leader, self.leader_events = process.ref, self
        process.stopped.add_done_callback(lambda _: service.start(self._kill_others()))

    def adapt(self, node: BoundNode) -> None:
        if node.site.rank is None:
            self._turns.adapt(node)
        else:
            super().adapt(node)

    # Starting and stopping

    @contextlib.asynccontextmanager
    async def lifespan(self, group: str | None) -> AsyncIterator[None]:
        task = asyncio.current_task()
        with groups.reserve_port(parts[Backend].ip) as reserved:
            try:
                async with self.serving(await self._start_others(reserved), reserved):
                    await self._wait_for_others()
                    yield
                    self._leaving = True
                    for ref in self.others:  # now, as their lifespans may end in a collective
                        service.start(_ask_to_leave(ref))
            except BaseException as error:
                if is_destruction(error, task) or self.process.stopped.done():
                    raise
                failure = _on_rank(Failure.raised(error, f"{self!r}, outside any call"), 0)
                if not self._leaving:
                    service.start(self._give_up(failure))
                    await _wait_to_be_killed()
                with anyio.move_on_after(self._grace):
                    await self._hear_others_leave()
                self.process.fail(failure, "lifespan")
            else:
                if failures := await self._hear_others_leave():
                    self.process.fail(failures[0], "lifespan")
        await self._kill_others()

    async def _start_others(self, reserved: socket.socket) -> Environment:
        """Return rank 0's own environment, once each of the others has been given its own."""
        process, backend = self.process, parts[Backend]
        process.ref.leave_note(LATEST, "")
        self.others = [self._spawn(rank) for rank in range(1, process.spec.ranks)]
        hosts = [self.host(), *await asyncio.gather(*map(self._place, range(1, process.spec.ranks)))]
        self.spans_machines = len({host.node for host in hosts}) > 1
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
                if not tries_left or self.ending:
                    service.start(self._collapse(_died(rank, gone)))
                    break
                self.others[rank - 1] = self._spawn(rank)
            else:
                self._watches.append(service.start(self._watch(rank)))
                return host
        await _wait_to_be_killed()

    async def _wait_for_others(self) -> None:
        endpoints = [*map(Endpoint, self.others)]
        for endpoint in endpoints:
            await service.wait(endpoint.locating())
            if endpoint.death is not None:
                await _wait_to_be_killed()
        self.endpoints = [_OwnEndpoint(self.process.ref), *endpoints]

    async def _hear_others_leave(self) -> list[Failure]:
        return [failure for watch in self._watches if (failure := await service.wait(watch)) is not None]

    async def _kill_others(self) -> None:
        self.ending = True
        for ref in self.others:
            await service.blocking(ref.kill, False)

    # Faults

    async def _watch(self, rank: int) -> Failure | None:
        """Wait for a rank to end. If it was asked to, return what leaving its lifespan raised."""
        try:
            failure = await self.others[rank - 1].ask(_until_stopped)
        except Gone as gone:
            await self._collapse(_died(rank, gone))
            return None
        failure = failure and _on_rank(failure, rank)
        if self._leaving:
            if failure is not None:
                service.start(self._collapse_later(f"leaving its lifespan, rank {rank} raised {_summary(failure)}"))
        elif failure is not None:
            await self._give_up(failure)
        else:
            await self._collapse(f"Ray has ended rank {rank}")
        return failure

    def hear_exit(self, rank: int) -> None:
        service.start(self._collapse(f"rank {rank} has exited", for_good=True))

    def hear_failure(self, rank: int, deployment: int, attempt_id: int | None, failure: Failure | None) -> None:
        turn = self._turns.current
        if turn is None or not turn.is_on(deployment, attempt_id):
            return
        if failure is None:
            self.lose_track()
        elif not turn.failed:
            turn.failed = True
            service.start(self._see_out(turn, rank, failure))

    async def _see_out(self, turn: Turn, rank: int, failure: Failure) -> None:
        """Tell the caller of a rank's exception, and give the other ranks their time to leave the call."""
        await self._call_the_roll()
        if not self.ending and self._turns.current is turn:
            turn.tell_caller(failure)
            with anyio.move_on_after(self._grace):
                await service.wait(turn.ended())
            if self._turns.current is turn:
                await self._collapse(self._overdue(f"rank {rank} raised {_summary(failure)}"))

    def check_in_step(self, turn: Turn, failure: Failure) -> concurrent.futures.Future[None]:
        """A rank can leave a call with a collective still queued, as NCCL's are. It must not pair with the next call's.

        If there is one, a barrier does not open, and the grace runs out.
        """

        async def check() -> None:
            if groups.is_joined(self.process.spec.ranks):
                met = [_meet(self.process), *[ref.ask(_meet) for ref in self.others]]
                if any(await asyncio.gather(*met, return_exceptions=True)):
                    await self._call_the_roll()
                    if not self.ending:
                        turn.tell_caller(failure)
                    await self._collapse("a rank raised, and the ranks' collectives were then out of step")

        return service.start(check())

    async def _collapse_later(self, event: str) -> None:
        with anyio.move_on_after(self._grace):
            await service.wait(self.process.stopped)
        await self._collapse(self._overdue(event))

    def _overdue(self, event: str) -> str:
        return f"{event}, and {self._grace:g} s later other ranks had still not finished"

    def lose_track(self) -> None:
        async def collapse() -> None:
            await self._call_the_roll()
            await self._collapse("a link between its ranks was lost in the middle of a call")

        service.start(collapse())

    async def _call_the_roll(self, seconds: float = _ROLL_CALL_SECONDS) -> None:
        """A rank's end makes the others' collectives raise, and they would get the blame."""

        async def ask(rank: int, ref: ActorRef) -> None:
            try:
                with anyio.move_on_after(seconds) as silence:
                    await ref.ask(ActorProcess.constructed)
                if silence.cancelled_caught and self.endpoints:
                    await _knock(self.endpoints[rank])
            except Gone as gone:
                await self._collapse(_died(rank, gone))

        async with anyio.create_task_group() as tasks:
            for rank, ref in enumerate(self.others, 1):
                tasks.start_soon(ask, rank, ref)

    async def _give_up(self, failure: Failure) -> None:
        """Die for good, as any actor does whose `__init__` or lifespan has raised, once a caller has asked why."""
        await self._call_the_roll(_NODE_LOSS_SECONDS if self.spans_machines else _ROLL_CALL_SECONDS)
        if self.ending:
            return
        self.ending = True
        self.process.fail(failure, "lifespan")
        await self._leave_note(f"{failure.message} raised {_summary(failure)}")
        await self._kill_others()
        await service.wait(self.process.exiting)
        await anyio.sleep(FAREWELL_SECONDS)
        await service.blocking(self.process.ref.kill, False)

    async def _collapse(self, reason: str, for_good: bool = False) -> None:
        """Kill every rank. The backend then restarts this one, if it may."""
        process = self.process
        if self.ending or process.stopped.done():
            return
        self.ending = True
        try:
            logger.warning("All ranks of %s are being killed, as %s.", process.spec.name, reason.rstrip("."))
            await self._leave_note(reason)
            process.listener.close()
            begun = self._turns.begun.copy()
            for link in list(process.loops[None].resources.hub.accepted.values()):
                own = {port: some.snapshot() for port, some in begun.items() if some.link is link}
                link.send_now(Collapsing(MESH_PORT, own))
        finally:
            process.abort()
            await self._kill_others()
            await service.blocking(process.ref.kill, not (for_good or process.exiting.done()))

    async def _leave_note(self, reason: str) -> None:
        for life in (self.process.life, LATEST):
            await service.blocking(self.process.ref.leave_note, life, reason)


async def _knock(endpoint: Endpoint) -> None:
    """Raise `Gone` if a rank no longer listens. Ray takes many seconds to tell of the loss of its node."""
    with contextlib.suppress(OSError):
        if (address := endpoint.address) is not None:
            with anyio.move_on_after(_ROLL_CALL_SECONDS):
                (await dial_once(address, None, "")).close()
            return
    raise Gone("it no longer listens, and its node does not answer")


async def _wait_to_be_killed() -> NoReturn:
    """The service loop is dealing with a fault."""
    while True:
        await anyio.sleep_forever()


def _on_rank(failure: Failure, rank: int) -> Failure:
    assert failure.exception is not None
    notes = [*failure.exception.notes[:-1], f"Raised on rank {rank}, in its __init__ or its lifespan."]
    return Failure(
        failure.cause, f"the __init__ or the lifespan of rank {rank}", failure.exception._replace(notes=notes)
    )


def _died(rank: int, gone: Gone) -> str:
    return f"rank {rank} is gone: {gone.reason or 'its process has ended'}"


def _summary(failure: Failure) -> str:
    return failure.exception.summary if failure.exception else failure.message


# What rank 0 asks of the others


async def _host(process: ActorProcess) -> Host:
    await process.constructed()
    return cast(Follower, process.rank).host()


async def _begin(process: ActorProcess, environment: Environment) -> None:
    service.resolve(cast(Follower, process.rank).environment, environment)


async def _until_stopped(process: ActorProcess) -> Failure | None:
    await service.wait(process.stopped)
    return process.failure


async def _meet(process: ActorProcess) -> None:
    """On the rank's own thread, whose current GPU is the right one."""

    async def meet() -> None:
        groups.barrier()

    await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(meet(), process.loops[None].resources.loop))


async def _leave(process: ActorProcess) -> None:
    process.begin_stop()


async def _ask_to_leave(ref: ActorRef) -> None:
    with contextlib.suppress(Gone):
        await ref.ask(_leave)
