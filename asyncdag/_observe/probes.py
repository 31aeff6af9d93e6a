"""What is read from the loops of one process about one graph.

A probe runs off those loops while they go on, so it copies each table before it walks it.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple, TypeAlias, TypeVar

import anyio

from .._actor.calls import Call
from .._actor.context import Activity
from .._actor.loops import ActorLoop
from .._actor.nodes import BoundNode
from .._actor.processes import ActorProcess
from .._actor.records import Record, Span, Tally
from .._actor.runners import Join
from .._graph.plans import Carries
from .._graph.ranks import ranks_graph
from .._interfaces import Gone
from .._transport import service
from .stacks import place_in, running_frames, suspended_frames

T = TypeVar("T")

_TURN_SECONDS = 0.1

Probe: TypeAlias = Callable[[ActorLoop, int], Iterable[T]]


class Sighting(NamedTuple):
    """A node of an attempt that has not finished."""

    deployment: int
    attempt_id: int
    node: int
    state: str
    place: tuple[str, int, str] | None = None
    rank: int | None = None


async def probe_actor(process: ActorProcess, probe: Probe[T], graph: int) -> list[T]:
    loops = list(process.loops.values())
    # A call sends its result before it does its books, so let each loop finish its turn, unless that is blocked.
    turns = [concurrent.futures.Future[None]() for _ in loops]
    for loop, turn in zip(loops, turns, strict=True):
        service.post(loop.resources.loop, service.resolve, turn, None)
    with anyio.move_on_after(_TURN_SECONDS):
        for turn in turns:
            await service.wait(turn)
    return [found for loop in loops for found in probe(loop, graph)]


async def probe_ranks(process: ActorProcess, probe: Probe[T], graph: int, seconds: float) -> list[list[T]]:
    """On a mesh's rank 0: return what each rank's own calls show. One that has died or is silent shows nothing."""
    others = process.rank.others if process.rank else ()
    found: list[list[T]] = [await probe_actor(process, probe, ranks_graph(graph)), *[[] for _ in others]]

    async def ask(rank: int) -> None:
        with contextlib.suppress(Gone), anyio.move_on_after(seconds):
            found[rank] = await others[rank - 1].ask(probe_actor, probe, ranks_graph(graph))

    async with anyio.create_task_group() as tasks:
        for rank in range(1, len(found)):
            tasks.start_soon(ask, rank)
    return found


def _records(loop: ActorLoop, graph: int) -> list[Record]:
    return [record] if (record := loop.records.by_graph.get(graph)) else []


def read_tallies(loop: ActorLoop, graph: int) -> Iterator[tuple[str, Tally]]:
    for record in _records(loop, graph):
        for node, tally in record.tallies.copy().items():
            yield node, Tally().add(tally)


class Reading(NamedTuple):
    """One node's figures on one loop."""

    graph: int
    node: str
    record: str
    tally: Tally
    in_flight: int


async def read_graphs(process: ActorProcess, graphs: Collection[int]) -> list[Reading]:
    readings = []
    for loop in list(process.loops.values()):
        in_flight: Counter[tuple[int, str]] = Counter()
        for site in list(loop.sites.values()):
            for runner in site.runners.values() if site.graph in graphs else ():
                in_flight[site.graph, runner.node.name] += 0 if runner.node.is_internal else len(runner.calls)
        for graph in graphs:
            for record in _records(loop, graph):
                for node, tally in record.tallies.copy().items():
                    readings.append(Reading(graph, node, record.token, Tally().add(tally), in_flight[graph, node]))
    return readings


def take_spans(trace: int, loop: ActorLoop, graph: int) -> Iterator[Span]:
    """Take a trace's spans, and drop those of earlier traces, which came too late."""
    for record in _records(loop, graph):
        taken = {number: record.spans.pop(number, []) for number in list(record.spans) if number <= trace}
        yield from taken.get(trace, ())


def sight_calls(loop: ActorLoop, graph: int) -> Iterator[Sighting]:
    for site in list(loop.sites.values()):
        for node, runner in site.runners.items() if site.graph == graph else ():
            if runner.node.is_internal:
                continue
            batches, rank = _batch_tasks(runner.node), site.site.rank
            port, number = (rank.caller.deployment, rank.number) if rank else (site.site.caller_port, None)
            for attempt_id, call in runner.calls.copy().items():
                if (task := batches.get(call) or call.task) is not None:
                    yield Sighting(port, attempt_id, node, *_look_at(call, task), number)
            for attempt_id, join in runner.joins.copy().items():
                yield Sighting(port, attempt_id, node, f"waiting for {_missing(runner.node, join)}", None, number)


def _batch_tasks(node: BoundNode) -> dict[Activity, asyncio.Task[None] | None]:
    """Return the task of the running batch that each call is in."""
    batches = set(node.batcher.running.copy().values()) if node.batcher else ()
    return {item.call: batch.task for batch in batches for item in batch.items.values()}


def _look_at(call: Call, task: asyncio.Task[None]) -> tuple[str, tuple[str, int, str] | None]:
    if not call.started:
        return "waiting for its loop", None
    if frames := running_frames(task, call.resources.thread):
        return "holding its loop", place_in(frames)
    producer, waiting = call.producer, call.waiting
    place = place_in(list(suspended_frames(producer.generator if producer else task.get_coro())))
    if task is not call.task:
        return "running in a batch", place
    return f"waiting for {waiting}" if waiting else "running", place


def _missing(node: BoundNode, join: Join) -> str:
    edges = [edge for edge, entry in zip(node.plan.inlets, join.inputs, strict=True) if entry is None]
    names = ["the execution before" if edge.carries is Carries.TURN else edge.source_name for edge in edges]
    return ", ".join(names) or "its loop"
