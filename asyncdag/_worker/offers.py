"""The control calls by which a caller finds a replica that has room, and takes back work from one that has none."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Sequence
from typing import NamedTuple

import anyio

from .._transport import service
from .._wire.messages import Put, Stopping
from .actor_process import ActorProcess
from .partition_runner import PartitionRunner

_BLOCKED_SECONDS = 0.003
"""A loop that runs no callback for this long counts as blocked."""


class OfferRequest(NamedTuple):
    """What a caller asks a partition to give up. The fields after `port` are the arguments of `Backlog.offer`."""

    port: int
    number: int
    wanted: Sequence[int]
    kept: set[int]
    most: int


class Offer(NamedTuple):
    """A partition's answer to a `OfferRequest`."""

    inputs: dict[int, list[Put] | None]
    """The result of `Backlog.offer`."""
    started: list[int]
    """The wanted attempts that are known to have started, and so need not be asked for again."""


NO_OFFER = Offer({}, [])


def _partition(process: ActorProcess, port: int) -> PartitionRunner | None:
    return next((runner for loop in list(process.loops.values()) if (runner := loop.partitions.get(port))), None)


async def _is_held_up(partition: PartitionRunner) -> bool:
    """Return whether a new call would have to wait: there is no slot for it, or another call is blocking the loop."""
    resources = partition.partition.resources
    limiters = [resources.limiter, *[runner.node.limiter for runner in partition.runners.values()]]
    if any(limiter.free <= 0 for limiter in limiters):
        return True
    if resources.limiter.free == resources.limit:
        return False
    reached = concurrent.futures.Future[None]()
    service.post(resources.loop, service.resolve, reached, None)
    with anyio.move_on_after(_BLOCKED_SECONDS):
        await service.wait(reached)
    return not reached.done()


async def has_room(process: ActorProcess, port: int) -> bool:
    """Return whether the partition with this port would start an attempt at once."""
    partition = _partition(process, port)
    return partition is not None and not process.is_stopping and not await _is_held_up(partition)


async def refuse_backlog(process: ActorProcess, reason: str) -> None:
    """Before a replica is killed: tell its callers which attempts have not started, and now never will."""
    for loop in list(process.loops.values()):
        for runner in list(loop.partitions.values()):
            partition = runner.partition
            for attempt_id in partition.backlog.freeze() if partition.backlog is not None else ():
                partition.link.send_now(Stopping(partition.caller_port, partition.port, attempt_id, False, reason))


async def make_offer(process: ActorProcess, request: OfferRequest) -> Offer:
    """Offer some of the attempts that the caller wants, if other calls are keeping them from starting."""
    if (partition := _partition(process, request.port)) is None or (backlog := partition.partition.backlog) is None:
        return NO_OFFER
    inputs = backlog.offer(*request[1:]) if await _is_held_up(partition) else {}
    calls = [runner.calls for runner in partition.runners.values()]
    # If the caller sent all of an attempt's inputs, they arrive in order, so a missing attempt has started. Inputs from
    # other actors may still be on their way, so such an attempt counts as started only if it has a call here.
    gone = [one for one in request.wanted if one not in inputs and backlog.lacks(one)]
    return Offer(inputs, [one for one in gone if one in request.kept or any(one in some for some in calls)])
