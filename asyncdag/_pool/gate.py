"""`StickyGate`, which keeps a pool's work from a replica until the replica has had the pool's sticky broadcasts.

When a replica has had the broadcasts, the maker calls `open_gate`, and the replica records that. A restart loses that
record along with the state that the broadcasts had set. Every process that uses the pool waits for the record before it
accepts a new incarnation's address, and a `.remote()` call waits for it inside the replica.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import weakref
from dataclasses import dataclass

import anyio

from .._engine.deployments.endpoint import Endpoint
from .._interfaces import ActorRef, Gone
from .._parts import ProcessPart, parts
from .._transport import service
from .._wire.failures import Failure
from .._worker.actor_process import ActorProcess
from .directory import has_maker

_WAIT_SECONDS = 1.0
"""How long a replica waits for the maker at a time, before it checks that the maker is still there."""
_NO_MAKER = "it has restarted, and cannot get its pool's sticky broadcasts, as the pool's maker has gone"


class _OpenGates(weakref.WeakKeyDictionary[ActorProcess, dict[str, concurrent.futures.Future[None]]], ProcessPart):
    """For each actor of this process and each pool's id: a future that is done once the maker has opened the gate."""

    def of(self, process: ActorProcess, pool: str) -> concurrent.futures.Future[None]:
        return self.setdefault(process, {}).setdefault(pool, concurrent.futures.Future())


@dataclass(eq=False)
class StickyGate:
    """One pool's gate on one replica. It implements the engine's `Gate` protocol, and can be pickled."""

    pool: str
    directory: ActorRef | None
    """The actor that knows whether the maker still has the pool. It is `None` in the maker's own gates."""

    async def passes(self, endpoint: Endpoint, incarnation: str) -> bool:
        try:
            answered_by, is_open, failure = await endpoint.ref.ask(_wait_briefly, self)
        except Gone:
            answered_by, is_open, failure = "", False, None
        if failure is not None:
            endpoint.mark_dead(failure)
        elif answered_by != incarnation:
            endpoint.went_down(incarnation)
        return is_open and answered_by == incarnation

    async def hold(self, process: ActorProcess) -> None:
        """In the replica: wait until the gate is open, or raise `ActorDiedError` if it never will be."""
        while not parts[_OpenGates].of(process, self.pool).done():
            if process.is_stopping:
                raise Failure.died(process.spec.name, "it was stopped").error()
            if (failure := (await _wait_briefly(process, self))[2]) is not None:
                raise failure.error()


async def _wait_briefly(process: ActorProcess, gate: StickyGate) -> tuple[str, bool, Failure | None]:
    """In the replica: return its incarnation, whether the gate is open, and a failure if it never will be."""
    opened, may_open = parts[_OpenGates].of(process, gate.pool), gate.directory is None
    with anyio.move_on_after(_WAIT_SECONDS):
        await service.wait(opened)
    if gate.directory is not None and not opened.done():
        with contextlib.suppress(Gone):
            may_open = await gate.directory.ask(has_maker, gate.pool, patient=True)
    failure = None if may_open or opened.done() else Failure.died(process.spec.name, _NO_MAKER)
    return process.incarnation, opened.done(), failure


async def open_gate(process: ActorProcess, pool: str, incarnation: str) -> None:
    """A control call from the maker: record that this incarnation has had the pool's sticky broadcasts."""
    if process.incarnation == incarnation:
        service.resolve(parts[_OpenGates].of(process, pool), None)
