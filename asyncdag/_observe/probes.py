"""What is read from the hosts of one process about one graph.

A probe runs off the hosts' loops while they go on, so it copies each table before it walks it.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

import anyio

from .._actor.calls import Call
from .._actor.context import CURRENT
from .._actor.loops import Host
from .._actor.processes import Runtime
from .._actor.records import Record, Span, Tally
from .._actor.runners import Join, Stage
from .._graph.plans import Carries
from .._transport import service
from .stacks import place_in, running_frames, suspended_frames

T = TypeVar("T")

_TURN_SECONDS = 0.1

Probe: TypeAlias = Callable[[Host, int], Iterable[T]]


class Sighting(NamedTuple):
    """A node of an attempt that has not finished."""

    wiring: int
    run: int
    step: int
    state: str
    place: tuple[str, int, str] | None = None


async def probe_actor(runtime: Runtime, probe: Probe[T], graph: int) -> list[T]:
    hosts = list(runtime.hosts.values())
    # A call sends its result before it does its books, so let each loop finish its turn, unless that is blocked.
    turns = [concurrent.futures.Future[None]() for _ in hosts]
    for host, turn in zip(hosts, turns, strict=True):
        service.post(host.loop, service.resolve, turn, None)
    with anyio.move_on_after(_TURN_SECONDS):
        for turn in turns:
            await service.wait(turn)
    return [found for host in hosts for found in probe(host, graph)]


def _records(host: Host, graph: int) -> list[Record]:
    return [record for (owner, _), record in host.records.by_site.copy().items() if owner == graph]


def read_tallies(host: Host, graph: int) -> Iterator[tuple[int, Tally]]:
    for record in _records(host, graph):
        for step, tally in record.tallies.copy().items():
            yield step, dataclasses.replace(tally)


def take_spans(trace: int, host: Host, graph: int) -> Iterator[Span]:
    """Take a trace's spans, and drop those of earlier traces, which came too late."""
    for record in _records(host, graph):
        taken = {number: record.spans.pop(number, []) for number in list(record.spans) if number <= trace}
        yield from taken.get(trace, ())


def sight_calls(host: Host, graph: int) -> Iterator[Sighting]:
    for share in list(host.shares.values()):
        for stage in share.stages if share.graph == graph else ():
            batches = _batch_tasks(stage)
            for run, call in stage.calls.copy().items():
                if (task := batches.get(call) or call.task) is not None:
                    yield Sighting(share.base, run, stage.step.id, *_look_at(call, task))
            for run, join in stage.joins.copy().items():
                yield Sighting(share.base, run, stage.step.id, f"waiting for {_missing(stage, join)}")


def _batch_tasks(stage: Stage) -> dict[object, asyncio.Task[None] | None]:
    """Give the task of the running batch that each call is in."""
    batches = set(stage.batcher._running.copy().values()) if stage.batcher else ()
    return {item.context[CURRENT]: batch.task for batch in batches for item in batch.items.values()}


def _look_at(call: Call, task: asyncio.Task[Any]) -> tuple[str, tuple[str, int, str] | None]:
    if not call.started:
        return "waiting for its loop", None
    if frames := running_frames(task, call.host.thread):
        return "holding its loop", place_in(frames)
    producer, waiting = call.producer, call.waiting
    place = place_in(list(suspended_frames(producer.generator if producer else task.get_coro())))
    if task is not call.task:
        return "running in a batch", place
    return f"waiting for {waiting}" if waiting else "running", place


def _missing(stage: Stage, join: Join) -> str:
    edges = [edge for edge, payload in zip(stage.step.inlets, join.inputs, strict=False) if payload is NotImplemented]
    names = ["the execution before" if edge.carries is Carries.TURN else edge.source_name for edge in edges]
    return ", ".join(names) or "its loop"
