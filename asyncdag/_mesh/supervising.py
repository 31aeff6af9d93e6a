"""On rank 0: noticing that a rank has died, raised or fallen behind, and ending them all.

Rank 0's loop may be blocked in a collective, so all of this runs on the service loop.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import logging
from collections.abc import Sequence

import anyio

from .._actor.processes import FAREWELL_SECONDS, ActorProcess
from .._caller.deployments.endpoints import Endpoint
from .._codec.failures import Failure
from .._interfaces import LATEST, ActorRef, Gone
from .._protocol.addresses import MESH_PORT
from .._protocol.messages import Collapsing
from .._transport import service
from .._transport.dialling import dial_once
from . import groups
from .turns import Turn, Turns

_ROLL_CALL_SECONDS = 0.3
"""A rank that takes longer to answer is taken to be alive, and holding the GIL."""
_NODE_LOSS_SECONDS = 60.0
"""How long Ray may take to give up a node."""

logger = logging.getLogger("asyncdag")


class Supervisor:
    def __init__(self, process: ActorProcess, grace: float) -> None:
        self.process = process
        self.grace = grace
        self.others: list[ActorRef] = []
        self.endpoints: Sequence[Endpoint] = ()
        """Those of all the ranks, once all have started."""
        self.spans_machines = False
        self.leaving = self.ending = False
        """Whether the ranks have been asked to stop, and whether they are being killed."""
        self.turns = Turns(self)
        process.stopped.add_done_callback(lambda _: service.start(self.kill_others()))

    async def kill_others(self) -> None:
        self.ending = True
        for ref in self.others:
            await service.blocking(ref.kill, False)

    async def watch(self, rank: int) -> Failure | None:
        """Wait for a rank to end. If it was asked to, return what leaving its lifespan raised."""
        try:
            failure = await self.others[rank - 1].ask(_until_stopped)
        except Gone as gone:
            await self.collapse(died(rank, gone))
            return None
        failure = failure and on_rank(failure, rank)
        if self.leaving:
            if failure is not None:
                service.start(self._collapse_later(f"leaving its lifespan, rank {rank} raised {_summary(failure)}"))
        elif failure is not None:
            await self.give_up(failure)
        else:
            await self.collapse(f"Ray has ended rank {rank}")
        return failure

    def hear_exit(self, rank: int) -> None:
        service.start(self.collapse(f"rank {rank} has exited", for_good=True))

    def hear_failure(self, rank: int, deployment: int, attempt_id: int | None, failure: Failure | None) -> None:
        turn = self.turns.current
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
        if not self.ending and self.turns.current is turn:
            turn.tell_caller(failure)
            with anyio.move_on_after(self.grace):
                await service.wait(turn.ended())
            if self.turns.current is turn:
                await self.collapse(self._overdue(f"rank {rank} raised {_summary(failure)}"))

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
                    await self.collapse("a rank raised, and the ranks' collectives were then out of step")

        return service.start(check())

    async def _collapse_later(self, event: str) -> None:
        with anyio.move_on_after(self.grace):
            await service.wait(self.process.stopped)
        await self.collapse(self._overdue(event))

    def _overdue(self, event: str) -> str:
        return f"{event}, and {self.grace:g} s later other ranks had still not finished"

    def lose_track(self) -> None:
        async def find_out() -> None:
            await self._call_the_roll()
            await self.collapse("a link between its ranks was lost in the middle of a call")

        service.start(find_out())

    async def _call_the_roll(self, seconds: float = _ROLL_CALL_SECONDS) -> None:
        """A rank's end makes the others' collectives raise, and they would get the blame."""

        async def ask(rank: int, ref: ActorRef) -> None:
            try:
                with anyio.move_on_after(seconds) as silence:
                    await ref.ask(ActorProcess.constructed)
                if silence.cancelled_caught and self.endpoints:
                    await _knock(self.endpoints[rank])
            except Gone as gone:
                await self.collapse(died(rank, gone))

        async with anyio.create_task_group() as tasks:
            for rank, ref in enumerate(self.others, 1):
                tasks.start_soon(ask, rank, ref)

    async def give_up(self, failure: Failure) -> None:
        """Die for good, as any actor does whose `__init__` or lifespan has raised, once a caller has asked why."""
        await self._call_the_roll(_NODE_LOSS_SECONDS if self.spans_machines else _ROLL_CALL_SECONDS)
        if self.ending:
            return
        self.ending = True
        self.process.fail(failure, "lifespan")
        await self._leave_note(f"{failure.message} raised {_summary(failure)}")
        await self.kill_others()
        await service.wait(self.process.exiting)
        await anyio.sleep(FAREWELL_SECONDS)
        await service.blocking(self.process.ref.kill, False)

    async def collapse(self, reason: str, for_good: bool = False) -> None:
        """Kill every rank. The backend then restarts this one, if it may."""
        process = self.process
        if self.ending or process.stopped.done():
            return
        self.ending = True
        try:
            logger.warning("All ranks of %s are being killed, as %s.", process.spec.name, reason.rstrip("."))
            await self._leave_note(reason)
            process.listener.close()
            begun = self.turns.begun.copy()
            for link in list(process.loops[None].resources.hub.accepted.values()):
                own = {port: some.snapshot() for port, some in begun.items() if some.link is link}
                link.send_now(Collapsing(MESH_PORT, own))
        finally:
            process.abort()
            await self.kill_others()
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


def on_rank(failure: Failure, rank: int) -> Failure:
    assert failure.exception is not None
    notes = [*failure.exception.notes[:-1], f"Raised on rank {rank}, in its __init__ or its lifespan."]
    return Failure(
        failure.cause, f"the __init__ or the lifespan of rank {rank}", failure.exception._replace(notes=notes)
    )


def died(rank: int, gone: Gone) -> str:
    return f"rank {rank} is gone: {gone.reason or 'its process has ended'}"


def _summary(failure: Failure) -> str:
    return failure.exception.summary if failure.exception else failure.message


async def _until_stopped(process: ActorProcess) -> Failure | None:
    await service.wait(process.stopped)
    return process.failure


async def _meet(process: ActorProcess) -> None:
    """On the rank's own thread, whose current GPU is the right one."""

    async def meet() -> None:
        groups.barrier()

    await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(meet(), process.loops[None].resources.loop))
