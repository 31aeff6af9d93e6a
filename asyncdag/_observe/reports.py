"""The records that `Graph.statistics` and `Graph.pending` return, and how they are built from the probes' data."""

from __future__ import annotations

import dataclasses
import functools
import textwrap
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType

from .._plan.plan import Partition, Plan
from .._plan.ranks import rank_name
from .._runtime.histograms import NodeCounters, percentile
from .diagrams import loop_name, one_line, table
from .probes import CallSnapshot

_MAX_SHOWN = 50
"""The most executions that a printed `Pending` lists."""


@dataclass(frozen=True)
class NodeStatistics:
    """The counts and times of one node's calls. It is a frozen record, found in `Statistics.nodes`.

    A stream is one call. Each item of a batch is one call, and its wait for the batch counts as running. On a pool, the
    numbers are the totals over the present replicas.
    """

    actor: str
    """The name of the actor or pool that runs the node."""
    group: str | None
    """The concurrency group that runs the node, or `None` for the default loop."""
    calls: int
    """The number of calls that started and have ended, in any way."""
    errors: int
    """The number of calls that raised. A cancelled call or a `Return` is not an error."""
    queued: float
    """The total seconds that the calls waited between having their inputs and getting a slot on their loop."""
    running: float
    """The total seconds from the calls' starts to their ends, including their awaits."""
    p50: float
    """The median of a call's running time, in seconds, to within a third. It is 0 if there were no calls."""
    p90: float
    """The 90th percentile of a call's running time, in seconds, to within a third."""
    p99: float
    """The 99th percentile of a call's running time, in seconds, to within a third."""
    replicas: Mapping[str, NodeStatistics] = field(hash=False)
    """On a pool, the same record for each replica, by names such as `Model[0]`. Otherwise empty."""
    ranks: tuple[NodeStatistics, ...] = ()
    """On a mesh, the same record for each rank, in rank order. Otherwise empty."""


@dataclass(frozen=True, repr=False)
class Statistics:
    """What `Graph.statistics` returns: the counts and times of each node. Printing it shows a table.

    The numbers cover only that `Graph` object, and not direct calls, other graphs or copies in other processes. The
    actors hold the numbers, so a restart sets that actor's to zero. The printed text is for people, and may change.

    Example:
        ```python
        import asyncdag


        class Worker(asyncdag.Actor):
            async def double(self, x):
                return 2 * x


        worker = Worker.remote()
        async with asyncdag.compile(lambda x: worker.double.bind(x)) as graph:
            await graph.execute(1)
            await graph.execute(2)
            node = (await graph.statistics()).nodes["Worker.double"]
            print(node.actor, node.calls, node.errors)
        ```

        ```text
        Worker 2 0
        ```
    """

    nodes: Mapping[str, NodeStatistics]
    """Each node's record, by its name, such as `Model.embed`. A second node of that method is `Model.embed#2`."""
    unanswered: tuple[str, ...]
    """A sentence for each actor that is left out, such as one that has died or did not answer, saying why."""

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = [("node", "calls", "errors", "mean queued", "mean running", "p99 running")]
        for name, node in self.nodes.items():
            rows.append(_row(one_line(name), node))
            rows += [_row(f"  rank {number}", rank) for number, rank in enumerate(node.ranks)]
        return "\n".join([table(rows), *self.unanswered])


def _row(name: str, node: NodeStatistics) -> tuple[str, ...]:
    times = (node.queued / node.calls, node.running / node.calls, node.p99) if node.calls else (None,) * 3
    return name, str(node.calls), str(node.errors), *["" if time is None else f"{1000 * time:.3f} ms" for time in times]


def make_statistics(
    plan: Plan,
    counters_by_node: Mapping[str, Iterable[tuple[str, NodeCounters]]],
    ranks: Mapping[str, Sequence[Iterable[tuple[str, NodeCounters]]]],
    pools: Container[str],
    unanswered: tuple[str, ...],
) -> Statistics:
    """Add up the counters that the actors have reported.

    `counters_by_node` has each actor's counters, by the actor's name. `ranks` has the counters of each rank, by the
    mesh's name. `pools` has the names of the pools.
    """
    by_node: dict[str, dict[tuple[str, int | None], NodeCounters]] = defaultdict(lambda: defaultdict(NodeCounters))
    for actor, own in counters_by_node.items():
        for rank, some in [(None, own), *enumerate(ranks.get(actor, ()))]:
            for name, counters in some:
                by_node[name][actor, rank].add(counters)
    nodes = {}
    for node in plan.nodes:
        partition, found = plan.partitions[node.partition], by_node[node.name]
        actors = dict.fromkeys([actor for actor, _ in found])
        replicas = (
            {actor: _node_statistics(actor, partition, found, [actor]) for actor in actors}
            if node.actor in pools
            else {}
        )
        nodes[node.name] = dataclasses.replace(
            _node_statistics(node.actor, partition, found, actors), replicas=replicas
        )
    return Statistics(MappingProxyType(nodes), unanswered)


def _node_statistics(
    name: str,
    partition: Partition,
    found: Mapping[tuple[str, int | None], NodeCounters],
    actors: Collection[str],
    rank: int | None = None,
) -> NodeStatistics:
    """Add up one node's counters over some actors, for the node as a whole or for one `rank`."""
    counters = functools.reduce(NodeCounters.add, [found[actor, rank] for actor in actors], NodeCounters())
    p50, p90, p99 = (percentile(counters.buckets, share) for share in (0.5, 0.9, 0.99))
    totals = counters.calls, counters.errors, counters.queued, counters.running
    numbers = range(partition.ranks if rank is None else 0)
    ranks = tuple([_node_statistics(rank_name(name, number), partition, found, actors, number) for number in numbers])
    return NodeStatistics(name, partition.group, *totals, p50, p90, p99, {}, ranks)


@dataclass(frozen=True)
class PendingNode:
    """A node that has not finished, in `PendingExecution.nodes`. It is a frozen record.

    A node that has received none of its inputs yet is not listed.
    """

    name: str
    """The node's name, such as `Model.embed`."""
    actor: str
    """The name of the actor or pool. Each rank of a mesh is shown as an actor, such as `Trainer, rank 2`."""
    loop: str
    """The loop that runs the node, such as `default loop` or `group compute`."""
    state: str
    """What the node is doing. The text is for people, and may change.

    - `running`: the method is awaiting something in your own code.
    - `holding its loop`: the method is running code at this moment, so the loop's other calls wait.
    - `waiting for a slot`: the loop has reached its limit of concurrent calls.
    - `waiting for Model.embed`: the node has some of its inputs, but not this one.
    - `waiting for an item from ...` or `waiting for its slowest reader`: a stream holds the node up.
    - `waiting for its batch`, `waiting for a batch of ...` or `running in a batch`: a batch holds the node up.
    """
    file: str | None = None
    """The file of the innermost frame that is your code and not a library's, or `None` if there is no such frame."""
    line: int | None = None
    """The line that this frame has reached."""
    function: str | None = None
    """The name of this frame's function."""
    waits_for: tuple[PendingNode, ...] = ()
    """The calls that this one waits for, on any actor: those that it has made, or the one that it is queued behind.

    Where several nodes wait for the same call, that call has its own `waits_for` only at its first appearance.
    """
    deadlocked: bool = False
    """Whether the call is on a cycle of waits through full loops."""

    def __str__(self) -> str:
        place = f', at File "{self.file}", line {self.line}, in {self.function}' if self.file else ""
        mark = "DEADLOCK, " if self.deadlocked else ""
        lines = [one_line(f"{self.name} ({self.actor}, {self.loop}): {mark}{self.state}{place}")]
        for text, count in Counter(map(str, self.waits_for)).items():
            lines.append(textwrap.indent(text if count == 1 else f"{count:,} calls of {text}", "  "))
        return "\n".join(lines)


def pending_node(plan: Plan, call_snapshot: CallSnapshot) -> PendingNode:
    """Turn a snapshot into the record that users see, with the names from the plan."""
    node = plan.nodes[call_snapshot.node]
    file, line, function = call_snapshot.place or (None, None, None)
    actor = node.actor if call_snapshot.rank is None else rank_name(node.actor, call_snapshot.rank)
    return PendingNode(
        node.name, actor, loop_name(plan.partitions[node.partition]), call_snapshot.state, file, line, function
    )


@dataclass(frozen=True)
class PendingExecution:
    """An execution that is in flight, as an item of `Pending`. It is a frozen record.

    A cancelled or failed execution is listed for as long as one of its nodes is still running.
    """

    execution: str
    """The execution's id, which its nodes see as `current().execution`."""
    state: str
    """What the execution is doing, such as `in flight`. If its function awaits and no node is in flight, this gives the
    line at which the function waits. The text is for people, and may change."""
    nodes: tuple[PendingNode, ...] = ()
    """The execution's unfinished nodes."""

    def __str__(self) -> str:
        nodes = [textwrap.indent(str(node), "  ") for node in self.nodes]
        return "\n".join([f"Execution {self.execution}: {self.state}", *nodes])


@dataclass(frozen=True, repr=False)
class Pending:
    """What `Graph.pending` returns: a sequence of the executions in flight, oldest first.

    It supports `len`, iteration and indexing. Printing it shows the first 50 executions, each with its unfinished
    nodes.

    Example:
        ```python
        import asyncio

        import asyncdag


        class Worker(asyncdag.Actor):
            def __init__(self):
                self.began = asyncio.Event()

            async def forever(self):
                self.began.set()
                await asyncio.Event().wait()

            async def until_begun(self):
                await self.began.wait()


        worker = Worker.remote()
        async with asyncdag.compile(lambda: worker.forever.bind()) as graph:
            task = asyncio.create_task(graph.execute())
            await worker.until_begun()
            for execution in await graph.pending():
                print(execution.state, [(node.name, node.state) for node in execution.nodes])
            task.cancel()
        ```

        ```text
        in flight [('Worker.forever', 'running')]
        ```
    """

    executions: tuple[PendingExecution, ...]
    """The executions, as a tuple."""
    unanswered: tuple[str, ...]
    """A sentence for each actor whose nodes are left out, such as one that has died or did not answer, saying why."""

    def __len__(self) -> int:
        return len(self.executions)

    def __iter__(self) -> Iterator[PendingExecution]:
        return iter(self.executions)

    def __getitem__(self, index: int) -> PendingExecution:
        return self.executions[index]

    def __repr__(self) -> str:
        lines = [str(execution) for execution in self.executions[:_MAX_SHOWN]] or ["No execution is in flight."]
        if len(self) > _MAX_SHOWN:
            lines.append(f"And {len(self) - _MAX_SHOWN:,} more.")
        return "\n".join([*lines, *self.unanswered])
