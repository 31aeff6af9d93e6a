"""After a lost link: what happened to the actor, and which attempts had already had all that they needed from it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import TypeAlias

import anyio

from ..._actor.processes import Runtime
from ..._interfaces import Address, Gone
from .endpoints import Endpoint
from .problems import Problem

Findings: TypeAlias = tuple[Problem, set[tuple[int, int]]]
"""The problem, and the runs and edges that the actor's readers have received."""

_WITNESS_SECONDS = 0.25


async def examine(endpoint: Endpoint, address: Address, witnesses: Mapping[int, Endpoint | None]) -> Findings:
    """`witnesses` are the actors that read from it, by their shares' ports. A silent one vouches for nothing."""
    receipts: set[tuple[int, int]] = set()

    async def hear(witness: Endpoint, port: int) -> None:
        with anyio.move_on_after(_WITNESS_SECONDS), contextlib.suppress(Gone):
            receipts.update(await witness.ref.ask(_receipts, port))

    async with anyio.create_task_group() as tasks:
        for port, witness in witnesses.items():
            if witness is not None and witness is not endpoint and witness.address is not None:
                tasks.start_soon(hear, witness, port)
        problem = await endpoint.diagnose(address)
    return problem, receipts


async def _receipts(runtime: Runtime, port: int) -> list[tuple[int, int]]:
    for host in list(runtime.hosts.values()):
        if share := host.shares.get(port):
            return list(share.receipts or ())
    return []
