"""Sweeps, which tell the caller when an attempt's surviving nodes have finished, after some partitions were lost.

Normally the caller knows that an attempt is over when a value or a skip has arrived on each of the caller's edges. A
lost partition sends neither, so the caller sends a marker, `Sweep`, through the plan instead. Links keep messages in
order. So once a node has received the marker on every edge from a surviving partition, the node has all the inputs that
it will ever get. The node forwards the marker at once if it has no call for the attempt, and otherwise when the call
has ended.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import Context

from .._plan.plan import CALLER, Carries
from .._wire.messages import Sweep, Swept
from .bound_node import PartitionContext
from .node_runner import NodeRunner


class PartitionSweeps:
    """Tracks the sweeps that are passing through one partition."""

    def __init__(self, partition: PartitionContext, runners: Mapping[int, NodeRunner]) -> None:
        self._partition = partition
        self._runners = runners
        self._readers = {edge.id: node for node, runner in runners.items() for edge in runner.node.plan.inlets}
        self._missing: dict[tuple[int, int], dict[int, int]] = {}
        """For each sweep in progress: how many more markers each unfinished node needs.

        The key is the attempt's id and the number of lost partitions, because each further loss starts a new sweep.
        """

    def receive(self, sweep: Sweep) -> None:
        key = sweep.attempt_id, len(sweep.lost)
        if key not in self._missing:
            self._missing[key] = {node: self._markers(runner, sweep) for node, runner in self._runners.items()}
        if sweep.edge is None:
            self._lift_windows_to_lost(sweep)
        missing = self._missing[key]
        for node in list(missing) if sweep.edge is None else [self._readers[sweep.edge]]:
            missing[node] -= 1
            if not missing[node]:
                self._pass_when_over(node, sweep)

    @staticmethod
    def _markers(runner: NodeRunner, sweep: Sweep) -> int:
        """Return how many markers a node needs: one from the caller, and one for each edge from a surviving node."""
        return 1 + sum(
            edge.source != CALLER and edge.source_partition not in sweep.lost for edge in runner.node.plan.inlets
        )

    def _lift_windows_to_lost(self, sweep: Sweep) -> None:
        """Give unlimited credit to the edges into lost partitions, so that no call waits for their acknowledgements."""
        edges = self._partition.edges
        ports = {edges.ports.of(partition, sweep.replicas) for partition in sweep.lost}
        for outlet in edges.outlets.values():
            if outlet.port in ports:
                outlet.lift()

    def _pass_when_over(self, node: int, sweep: Sweep) -> None:
        """Forward the marker from a node once the node's call, if it has one, has ended."""
        call = self._runners[node].calls.get(sweep.attempt_id)
        if call is not None and node in sweep.cut:
            call.cancel()
        if call is not None and call.task is not None:
            call.task.add_done_callback(lambda _: self._pass(node, sweep), context=Context())
        else:  # Defer to the next iteration, or a long chain of nodes on one loop would overflow the stack.
            self._partition.resources.loop.call_soon(self._pass, node, sweep, context=Context())

    def _pass(self, node: int, sweep: Sweep) -> None:
        """Forward the marker along a node's edges. After the partition's last node, send `Swept` to the caller."""
        partition, key = self._partition, (sweep.attempt_id, len(sweep.lost))
        if partition.dropped:
            return
        for outlet in self._runners[node].node.outlets[sweep.replicas]:
            edge = outlet.edge
            if edge.target != CALLER and edge.carries is not Carries.HOLD and edge.target_partition not in sweep.lost:
                outlet.link.send_now(sweep._replace(port=outlet.port, edge=edge.id))
        del self._missing[key][node]
        if not self._missing[key]:
            del self._missing[key]
            partition.link.send_now(Swept(partition.caller_port, sweep.attempt_id, partition.number, sweep.lost))
