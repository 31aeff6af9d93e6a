"""`Supervisor`, which runs on rank 0, detects that a rank has died, raised or got stuck, and kills all the ranks.

Rank 0's own loop may be blocked in a collective, so the supervisor runs on the service loop, and reaches the other
ranks by control calls.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import logging
from collections.abc import Sequence

import anyio

from .._engine.deployments.endpoint import Endpoint
from .._interfaces import LATEST, ActorRef, Gone
from .._transport import service
from .._transport.sockets.dialler import dial_once
from .._wire.addresses import MESH_PORT
from .._wire.failures import Failure
from .._wire.messages import Collapsing
from .._worker.actor_process import FAREWELL_SECONDS, ActorProcess
from . import torch_group
from .mesh_calls import MeshCall, MeshCalls

_LIVENESS_SECONDS = 0.3
"""How long a liveness check waits. A rank that is silent but still listens is assumed to be holding the GIL."""
_NODE_LOSS_SECONDS = 60.0
"""How long Ray may take to declare a node dead."""

logger = logging.getLogger("asyncdag")


class Supervisor:
    """Handles the faults of one incarnation of a mesh. It implements `LeaderEvents` and `Supervision`."""

    def __init__(self, process: ActorProcess, grace: float) -> None:
        self.process = process
        self.grace = grace
        self.others: list[ActorRef] = []
        """The followers, in order of rank."""
        self.endpoints: Sequence[Endpoint] = ()
        """The endpoints of all the ranks, including rank 0. It is empty until all have started."""
        self.spans_machines = False
        self.stopping = self.killing = False
        """Whether the ranks have been asked to stop in an orderly way, and whether they are being killed."""
        self.calls = MeshCalls(self)
        process.stopped.add_done_callback(lambda _: service.start(self.kill_others()))

    async def kill_others(self) -> None:
        self.killing = True
        for ref in self.others:
            await service.blocking(ref.kill, False)

    async def watch(self, rank: int) -> Failure | None:
        """Wait for a follower to end, and end the whole mesh if that was unexpected.

        Return the failure of the follower's `__init__` or lifespan, if there was one.
        """
        try:
            failure = await self.others[rank - 1].ask(_until_stopped)
        except Gone as gone:
            await self.collapse(died(rank, gone))
            return None
        failure = failure and on_rank(failure, rank)
        if self.stopping:
            if failure is not None:
                service.start(self._collapse_later(f"leaving its lifespan, rank {rank} raised {failure.summary}"))
        elif failure is not None:
            await self.fail_for_good(failure)
        else:
            await self.collapse(f"Ray has ended rank {rank}")
        return failure

    def on_exit(self, rank: int) -> None:
        service.start(self.collapse(f"rank {rank} has exited", for_good=True))

    def on_failure(self, rank: int, deployment: int, attempt_id: int | None, failure: Failure | None) -> None:
        mesh_call = self.calls.current
        if mesh_call is None or not mesh_call.matches(deployment, attempt_id):
            return
        if failure is None:
            self.on_call_interrupted()
        elif not mesh_call.failed:
            mesh_call.failed = True
            service.start(self._handle_exception(mesh_call, rank, failure))

    async def _handle_exception(self, mesh_call: MeshCall, rank: int, failure: Failure) -> None:
        """Tell the caller of a rank's exception. Collapse if the other ranks are still in the call after the grace."""
        await self._check_ranks_alive()
        if not self.killing and self.calls.current is mesh_call:
            mesh_call.tell_caller(failure)
            with anyio.move_on_after(self.grace):
                await service.wait(mesh_call.ended())
            if self.calls.current is mesh_call:
                await self.collapse(self._overdue(f"rank {rank} raised {failure.summary}"))

    def check_in_sync(self, mesh_call: MeshCall, failure: Failure) -> concurrent.futures.Future[None]:
        """After a failed call, check that no rank has a collective outstanding, by having all ranks pass a barrier.

        A rank can leave a call with a collective still queued, as NCCL's are. That collective must not be paired with
        one of the next call. If one is queued, the barrier either raises, which collapses the mesh here, or blocks
        until the grace period in `_handle_exception` runs out.
        """

        async def check() -> None:
            if torch_group.is_joined(self.process.spec.ranks):
                barriers = [_enter_barrier(self.process), *[ref.ask(_enter_barrier) for ref in self.others]]
                if any(await asyncio.gather(*barriers, return_exceptions=True)):
                    await self._check_ranks_alive()
                    if not self.killing:
                        mesh_call.tell_caller(failure)
                    await self.collapse("a rank raised, and the ranks' collectives were then out of step")

        return service.start(check())

    async def _collapse_later(self, event: str) -> None:
        """Collapse, unless the mesh stops by itself within the grace period."""
        with anyio.move_on_after(self.grace):
            await service.wait(self.process.stopped)
        await self.collapse(self._overdue(event))

    def _overdue(self, event: str) -> str:
        return f"{event}, and {self.grace:g} s later other ranks had still not finished"

    def on_call_interrupted(self) -> None:
        """Collapse, because some ranks may have begun a call that the others will never get."""

        async def find_out() -> None:
            await self._check_ranks_alive()
            await self.collapse("a link between its ranks was lost in the middle of a call")

        service.start(find_out())

    async def _check_ranks_alive(self, seconds: float = _LIVENESS_SECONDS) -> None:
        """Check that every follower is alive. If one has died, collapse with that death as the reason.

        Call this before reporting any other fault. One rank's death makes the other ranks' collectives raise, and those
        ranks would otherwise get the blame.
        """

        async def ask(rank: int, ref: ActorRef) -> None:
            try:
                with anyio.move_on_after(seconds) as silence:
                    await ref.ask(ActorProcess.constructed)
                if silence.cancelled_caught and self.endpoints:
                    await _probe(self.endpoints[rank])
            except Gone as gone:
                await self.collapse(died(rank, gone))

        async with anyio.create_task_group() as tasks:
            for rank, ref in enumerate(self.others, 1):
                tasks.start_soon(ask, rank, ref)

    async def fail_for_good(self, failure: Failure) -> None:
        """End the mesh with no restart, because a rank's `__init__` or lifespan has raised.

        As with any actor, rank 0 stays alive until a caller has asked for the failure.
        """
        await self._check_ranks_alive(_NODE_LOSS_SECONDS if self.spans_machines else _LIVENESS_SECONDS)
        if self.killing:
            return
        self.killing = True
        self.process.fail(failure, "lifespan")
        await self._leave_note(f"{failure.message} raised {failure.summary}")
        await self.kill_others()
        await service.wait(self.process.exiting)
        await anyio.sleep(FAREWELL_SECONDS)
        await service.blocking(self.process.ref.kill, False)

    async def collapse(self, reason: str, for_good: bool = False) -> None:
        """Kill every rank. The backend then restarts rank 0 if `max_restarts` allows, unless `for_good` is set.

        Each caller is first told which of its attempts have begun, so that the caller can send the others again.
        """
        process = self.process
        if self.killing or process.stopped.done():
            return
        self.killing = True
        try:
            logger.warning("All ranks of %s are being killed, as %s.", process.spec.name, reason.rstrip("."))
            await self._leave_note(reason)
            process.listener.close()
            begun = self.calls.begun.copy()
            for link in list(process.loops[None].resources.hub.accepted.values()):
                own = {port: some.snapshot() for port, some in begun.items() if some.link is link}
                link.send_now(Collapsing(MESH_PORT, own))
        finally:
            process.abort()
            await self.kill_others()
            await service.blocking(process.ref.kill, not (for_good or process.exiting.done()))

    async def _leave_note(self, reason: str) -> None:
        """Store the reason for this incarnation's death with the backend, where even a caller with no link finds it."""
        for incarnation in (self.process.incarnation, LATEST):
            await service.blocking(self.process.ref.leave_note, incarnation, reason)


async def _probe(endpoint: Endpoint) -> None:
    """Dial a rank, and raise `Gone` if it is not listening. Ray would take many seconds to report a lost node."""
    with contextlib.suppress(OSError):
        if (address := endpoint.address) is not None:
            with anyio.move_on_after(_LIVENESS_SECONDS):
                (await dial_once(address, None, "")).close()
            return
    raise Gone("it no longer listens, and its node does not answer")


def on_rank(failure: Failure, rank: int) -> Failure:
    """Return a failure of `__init__` or a lifespan, relabelled with the rank on which it was raised."""
    assert failure.exception is not None
    notes = [*failure.exception.notes[:-1], f"Raised on rank {rank}, in its __init__ or its lifespan."]
    return Failure(
        failure.cause, f"the __init__ or the lifespan of rank {rank}", failure.exception._replace(notes=notes)
    )


def died(rank: int, gone: Gone) -> str:
    return f"rank {rank} is gone: {gone.reason or 'its process has ended'}"


async def _until_stopped(process: ActorProcess) -> Failure | None:
    """A control call that returns when a follower has stopped, with its failure if it had one."""
    await service.wait(process.stopped)
    return process.failure


async def _enter_barrier(process: ActorProcess) -> None:
    """Pass a `torch.distributed` barrier. It runs on the thread of the rank's loop, whose current GPU is the rank's."""

    async def enter() -> None:
        torch_group.barrier()

    await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(enter(), process.loops[None].resources.loop))
