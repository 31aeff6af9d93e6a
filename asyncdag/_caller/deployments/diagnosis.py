"""After a lost link: what happened to the actor, and which attempts had already had all that they needed from it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import anyio

from ..._actor.processes import ActorProcess
from ..._codec.failures import Failure
from ..._graph.plans import Edge
from ..._interfaces import Gone
from ..._protocol.addresses import Address
from ..._protocol.messages import Collapsing
from ..._transport.links import Link, Receiver
from .attempts import PENDING, Attempt
from .endpoints import Endpoint

Receipts: TypeAlias = set[tuple[int, int]]
"""The attempts and edges whose values have reached other actors."""

_WITNESS_SECONDS = 0.25


class MeshPort(Receiver):
    def _on_collapsing(self, link: Link, message: Collapsing) -> None:
        link.collapsing = message

    handlers = {Collapsing: _on_collapsing}


async def examine(
    endpoint: Endpoint, address: Address, witnesses: Mapping[int, Endpoint | None]
) -> tuple[Failure, Receipts]:
    """`witnesses` are the actors that read from it, by their sites' ports. A silent one vouches for nothing."""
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
    for loop in list(process.loops.values()):
        if runner := loop.sites.get(port):
            return list(runner.receipts)
    return []


def still_needs(attempt: Attempt, exits: Iterable[Edge], outputs: Sequence[Edge], receipts: Receipts) -> bool:
    """Return whether an attempt has yet to get something from the site that these edges leave."""
    if attempt.skipped:  # the news of why may have been lost with the link
        return True
    arrived = {edge.id for edge, value in zip(outputs, attempt.values, strict=True) if value is not PENDING}
    return any(edge.id not in arrived and (attempt.id, edge.id) not in receipts for edge in exits)
