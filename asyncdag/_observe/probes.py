"""Probes: functions that run in an actor's process, and read what its loops know about one graph.

A probe arrives by a control call, and runs on another thread while the loops keep working. So it copies each table
before it iterates over it.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from types import FrameType
from typing import NamedTuple, TypeAlias, TypeVar

import anyio

from .._interfaces import Gone
from .._plan.plan import Carries
from .._plan.ranks import ranks_graph_id
from .._runtime.context import Activity
from .._runtime.histograms import NodeCounters
from .._runtime.records import GraphRecord, Span
from .._transport import service
from .._worker.actor_loop import ActorLoop
from .._worker.actor_process import ActorProcess
from .._worker.bound_node import BoundNode
from .._worker.call import Call
from .._worker.node_runner import Join, NodeRunner
from .stacks import place_in, running_frames, suspended_frames

T = TypeVar("T")

_ITERATION_SECONDS = 0.1
"""How long a probe waits for the loops to finish their current iterations. A blocked loop never does."""

HOLDING = "holding its loop"
"""The state of a call whose code is running at this moment."""

Probe: TypeAlias = Callable[[ActorLoop, int], Iterable[T]]
"""Reads from one loop, given the id of a graph."""


class CallSnapshot(NamedTuple):
    """The state of one unfinished node of one attempt, for `Graph.pending`."""

    deployment: int
    """The port of the caller's deployment. With `attempt_id`, it identifies the attempt."""
    attempt_id: int
    node: int
    state: str
    place: tuple[str, int, str] | None
    """The file, line and function that the call has reached in the user's code."""
    rank: int | None


class Unfinished(NamedTuple):
    """A call that has not ended, or a node that has only some of its inputs, as its own process sees it."""

    snapshot: CallSnapshot
    call: Call | None = None
    activity: Activity | None = None
    """What runs the method: the call itself, or the batch that it is in."""
    frames: Sequence[FrameType] = ()


async def probe_actor(process: ActorProcess, probe: Probe[T], graph: int) -> list[T]:
    """Run a probe on each of an actor's loops, and return everything that it finds."""
    loops = list(process.loops.values())
    # A call sends its result before it updates its counters, so first let each loop finish its current iteration.
    iterations = [concurrent.futures.Future[None]() for _ in loops]
    for loop, iteration in zip(loops, iterations, strict=True):
        service.post(loop.resources.loop, service.resolve, iteration, None)
    with anyio.move_on_after(_ITERATION_SECONDS):
        for iteration in iterations:
            await service.wait(iteration)
    return [found for loop in loops for found in probe(loop, graph)]


async def probe_ranks(process: ActorProcess, probe: Probe[T], graph: int, seconds: float) -> list[list[T]]:
    """From a mesh's rank 0, run a probe on every rank. A rank that is dead, or takes over `seconds`, gives `[]`."""
    others = process.rank.others if process.rank else ()
    found: list[list[T]] = [await probe_actor(process, probe, ranks_graph_id(graph)), *[[] for _ in others]]

    async def ask(rank: int) -> None:
        with contextlib.suppress(Gone), anyio.move_on_after(seconds):
            found[rank] = await others[rank - 1].ask(probe_actor, probe, ranks_graph_id(graph))

    async with anyio.create_task_group() as tasks:
        for rank in range(1, len(found)):
            tasks.start_soon(ask, rank)
    return found


def _records(loop: ActorLoop, graph: int) -> list[GraphRecord]:
    """Return the loop's record of a graph, in a list that is empty if there is none."""
    return [record] if (record := loop.records.by_graph.get(graph)) else []


def read_counters_by_node(loop: ActorLoop, graph: int) -> Iterator[tuple[str, NodeCounters]]:
    """The probe for `Graph.statistics`. Yield each node's name and a copy of its counters."""
    for record in _records(loop, graph):
        for node, counters in record.counters_by_node.copy().items():
            yield node, NodeCounters().add(counters)


class NodeSample(NamedTuple):
    """One node's counters on one loop, and its number of unfinished calls, for Prometheus."""

    graph: int
    node: str
    record: str
    """The token of the loop's record of the graph. A new token means that the counters started again from zero."""
    counters: NodeCounters
    in_flight: int


async def read_graphs(process: ActorProcess, graphs: Collection[int]) -> list[NodeSample]:
    """Sample every node of these graphs, on each of an actor's loops."""
    readings = []
    for loop in list(process.loops.values()):
        in_flight: Counter[tuple[int, str]] = Counter()
        for partition in list(loop.partitions.values()):
            for runner in partition.runners.values() if partition.graph in graphs else ():
                in_flight[partition.graph, runner.node.name] += 0 if runner.node.is_internal else len(runner.calls)
        for graph in graphs:
            for record in _records(loop, graph):
                for node, counters in record.counters_by_node.copy().items():
                    readings.append(
                        NodeSample(graph, node, record.token, NodeCounters().add(counters), in_flight[graph, node])
                    )
    return readings


def take_spans(trace: int, loop: ActorLoop, graph: int) -> Iterator[Span]:
    """The probe for `Graph.trace`. Remove and yield a trace's spans.

    Spans of earlier traces are dropped: their calls ended after those traces had been collected.
    """
    for record in _records(loop, graph):
        taken = {number: record.spans.pop(number, []) for number in list(record.spans) if number <= trace}
        yield from taken.get(trace, ())


def snapshot_calls(loop: ActorLoop, graph: int) -> Iterator[CallSnapshot]:
    """The probe for `Graph.pending`. Yield each unfinished call, and each node that has only some of its inputs."""
    for partition in list(loop.partitions.values()):
        for runner in partition.runners.values() if partition.graph == graph else ():
            yield from (one.snapshot for one in unfinished(runner))


def unfinished(runner: NodeRunner) -> Iterator[Unfinished]:
    """Yield what a node has not finished, unless the node is one of the library's own."""
    node = runner.node
    if node.is_internal:
        return
    running = set(node.batcher.running.copy().values()) if node.batcher else ()
    batches, rank = {item.call: batch for batch in running for item in batch.items.values()}, node.partition.rank
    port, number = (rank.caller.deployment, rank.number) if rank else (node.partition.caller_port, None)
    for attempt_id, call in runner.calls.copy().items():
        activity = batch if (batch := batches.get(call)) and batch.task else call
        if (task := activity.task) is not None:
            state, frames = _state_and_frames(call, task)
            snapshot = CallSnapshot(port, attempt_id, node.plan.id, state, place_in(frames), number)
            yield Unfinished(snapshot, call, activity, frames)
    for attempt_id, join in runner.joins.copy().items():
        state = f"waiting for {_missing_inputs(node, join)}"
        yield Unfinished(CallSnapshot(port, attempt_id, node.plan.id, state, None, number))


def _state_and_frames(call: Call, task: asyncio.Task[None]) -> tuple[str, list[FrameType]]:
    """Return the state of a call, and the frames of its code. `task` is the call's own, or its batch's."""
    if not call.started:
        return "waiting for its loop", []
    if frames := running_frames(task, call.resources.thread):
        return HOLDING, frames
    producer, waiting = call.producer, call.waiting
    frames = suspended_frames(producer.generator if producer else task.get_coro())
    if task is not call.task:
        return "running in a batch", frames
    return f"waiting for {waiting}" if waiting else "running", frames


def _missing_inputs(node: BoundNode, join: Join) -> str:
    """Name the sources that a node is still waiting for."""
    edges = [edge for edge, entry in zip(node.plan.inlets, join.inputs, strict=True) if entry is None]
    names = ["the execution before" if edge.carries is Carries.TURN else edge.source_name for edge in edges]
    return ", ".join(names) or "its loop"
