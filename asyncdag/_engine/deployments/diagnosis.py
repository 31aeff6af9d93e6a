"""After a lost link: finding out what happened to the actor, and which attempts had no more need of it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import anyio

from ..._interfaces import Gone
from ..._plan.plan import Edge
from ..._transport.link import Link, Receiver
from ..._wire.addresses import Address
from ..._wire.failures import Failure
from ..._wire.messages import Collapsing
from ..._worker.actor_process import ActorProcess
from .attempt import PENDING, Attempt
from .endpoint import Endpoint

Receipts: TypeAlias = set[tuple[int, int]]
"""The values that are known to have reached other actors, as pairs of an attempt's id and an edge's id."""

_WITNESS_SECONDS = 0.25
"""How long to wait for a reader's receipts."""


class MeshPort(Receiver):
    """Stores a mesh's `Collapsing` message on the link, where `Losses` finds it once the link has been cut."""

    def _on_collapsing(self, link: Link, message: Collapsing) -> None:
        link.collapsing = message

    handlers = {Collapsing: _on_collapsing}


async def examine(
    endpoint: Endpoint, address: Address, witnesses: Mapping[int, Endpoint | None]
) -> tuple[Failure, Receipts]:
    """Return why the link to an actor was lost, and which of the actor's outputs its readers had received.

    `witnesses` are the actors that read from the lost one, by the ports of their placements. A witness that does not
    answer in time counts as having received nothing.
    """
    receipts: Receipts = set()

    async def hear(witness: Endpoint, port: int) -> None:
        with anyio.move_on_after(_WITNESS_SECONDS), contextlib.suppress(Gone):
            receipts.update(await witness.ref.ask(_receipts, port))

    async with anyio.create_task_group() as tasks:
        for port, witness in witnesses.items():
            if witness is not None and witness is not endpoint and witness.address is not None:
                tasks.start_soon(hear, witness, port)
        failure = await endpoint.diagnose(address)
    return failure, receipts


async def _receipts(process: ActorProcess, port: int) -> list[tuple[int, int]]:
    """In a witness's process, as a control call: return what the partition with this port has lately received."""
    for loop in list(process.loops.values()):
        if runner := loop.partitions.get(port):
            return list(runner.receipts)
    return []


def still_needs(attempt: Attempt, exits: Iterable[Edge], outputs: Sequence[Edge], receipts: Receipts) -> bool:
    """Return whether an attempt still needs a lost partition, because one of the `exits` has not delivered.

    `exits` are the edges that leave the partition, and `outputs` are the plan's edges to the caller.
    """
    if attempt.skipped:  # The message that gives the cause of the skip may have been lost with the link.
        return True
    arrived = {edge.id for edge, value in zip(outputs, attempt.values, strict=True) if value is not PENDING}
    return any(edge.id not in arrived and (attempt.id, edge.id) not in receipts for edge in exits)
