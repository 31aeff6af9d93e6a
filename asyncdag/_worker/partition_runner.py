"""`PartitionRunner`, which handles the messages for one installed partition, and links it to those it sends to."""

from __future__ import annotations

import functools
import sys
from collections import deque
from collections.abc import Callable
from contextvars import Context

from .._plan.plan import Carries, PartitionPlan
from .._runtime.streams import Inbox
from .._transport.link import Link, Receiver
from .._wire.addresses import LoopAddress
from .._wire.failures import Failure
from .._wire.messages import (
    SKIP,
    Ack,
    Cancel,
    Connect,
    Drained,
    Drop,
    End,
    Item,
    Leave,
    Message,
    Moved,
    PeerLost,
    Put,
    Ready,
    Stopping,
    Sweep,
)
from .._wire.payloads import Payload
from .batches import Batchers
from .bound_node import BoundNode, PartitionContext
from .call import Call
from .node_runner import NodeRunner
from .producer import Producer
from .sweeps import PartitionSweeps

_RECEIPTS = 4096
_CHECK_SECONDS = 0.25


class PartitionRunner(Receiver):
    """The receiver at a partition's port. It turns incoming `Put` messages into calls, and obeys the caller.

    The partition stays installed until the caller sends `Drop`, the caller's link is lost, or a handler raises.
    """

    def __init__(
        self,
        partition: PartitionContext,
        graph: int,
        plan: PartitionPlan,
        batchers: Batchers,
        on_drop: Callable[[bool], None],
    ) -> None:
        self.partition = partition
        self.graph = graph
        self.runners = {
            node.id: NodeRunner(BoundNode(partition, node, batchers), self._is_held_up) for node in plan.nodes
        }
        self.receipts: deque[tuple[int, int]] = deque(maxlen=_RECEIPTS)
        """The attempt and edge of each value that recently arrived from another partition.

        If that partition's actor dies, the caller reads these to learn which attempts can finish without it.
        """
        self._inlets = partition.edges.inlets
        self._sources = {edge.id: node.id for node in plan.nodes for edge in node.outlets}
        self._inboxes: dict[tuple[int, int], Inbox] = {}
        self._cancelled: set[int] = set()
        """The attempts that the caller has cancelled, and whose messages may still arrive."""
        self._dropped = on_drop
        self._check_scheduled = False
        self._sweeps: PartitionSweeps | None = None

    def start(self) -> None:
        """Begin to receive messages, and tell the caller that the partition is ready."""
        partition = self.partition
        partition.resources.hub.ports[partition.port] = self
        partition.resources.actor.partitions[self._is_busy] = partition.caller_port
        partition.link.on_lost[self] = self._lose_caller
        for runner in self.runners.values():
            for edge in runner.node.plan.inlets:
                if edge.carries is Carries.TURN:
                    # The first execution has no predecessor to send along the turn edge, so supply that message here.
                    self._on_put(partition.link, Put(partition.port, edge.id, 0, 0, (), None, None, None))
        partition.link.send_now(Ready(partition.caller_port, partition.port, partition.port))

    def _lose_caller(self, link: Link) -> None:
        self.partition.tell_mesh()
        self.drop(for_good=False)

    def drop(self, for_good: bool) -> None:
        """Uninstall the partition, and cancel its calls. `for_good` says that the graph is closed."""
        partition = self.partition
        if partition.dropped:
            return
        partition.dropped, partition.graph_closed = True, for_good
        partition.resources.hub.ports.pop(partition.port, None)
        partition.resources.actor.partitions.pop(self._is_busy, None)
        partition.link.on_lost.pop(self, None)
        for port, link in partition.edges.links.items():
            link.on_lost.pop((self, port), None)
        self._dropped(for_good)
        runners, self.runners = self.runners, {}
        self._inboxes.clear()
        for runner in runners.values():
            runner.close()
        if partition.backlog is not None:
            partition.backlog.answer(sys.maxsize, ())

    def _is_held_up(self) -> bool:
        """Return whether none of this deployment's partitions is busy, on any of the actor's loops."""
        partitions = self.partition.resources.actor.partitions.copy()
        return not any(
            is_busy() for is_busy, deployment in partitions.items() if deployment == self.partition.caller_port
        )

    def _is_busy(self) -> bool:
        """Return whether a call here is running, or is waiting only for a slot or credit. Any thread may call this."""
        calls = [call for runner in self.runners.values() for call in list(runner.calls.values())]
        clogged = any(outlet.full for outlet in list(self.partition.edges.outlets.values()))
        return any(clogged or not call.waits for call in calls)

    def on_error(self, link: Link, message: Message, error: BaseException) -> None:
        self.partition.abort(error)
        self.drop(for_good=False)

    # Links to other partitions

    def _on_connect(self, link: Link, message: Connect) -> None:
        reached = functools.partial(self._reached, message.peer_port)
        if message.address:
            self.partition.resources.hub.reach(*LoopAddress(message.address).unpack(), reached)
        else:
            reached(link)

    def _reached(self, port: int, link: Link | Failure) -> None:
        partition = self.partition
        if partition.dropped:
            return
        if isinstance(link, Failure):
            partition.link.send_now(PeerLost(partition.caller_port, partition.port, port))
            return
        partition.edges.links[port] = link
        if link is not partition.link:
            link.on_lost[self, port] = functools.partial(self._lost, port)
        partition.link.send_now(Ready(partition.caller_port, partition.port, port))

    def _lost(self, port: int, link: Link) -> None:
        """Tell the caller that the link to a peer is lost, and remove that peer from the readers of every stream.

        The peer's `Leave` may have been lost even though its result reached the caller, and the producer would then
        wait for it for ever.
        """
        partition = self.partition
        partition.link.send_now(PeerLost(partition.caller_port, partition.port, port))
        for outlet in [outlet for outlet in partition.edges.outlets.values() if outlet.link is link]:
            for call in list(self.runners[self._sources[outlet.edge.id]].calls.values()):
                if call.producer is not None and outlet in call.producer.opened:
                    call.producer.leave(outlet.edge.id)

    # Edges

    def _on_put(self, link: Link, put: Put) -> None:
        _, edge_id, cost, attempt_id, replicas, context, variables, payload = put
        try:
            inlet = self._inlets[link, edge_id]
        except KeyError:
            inlet = self.partition.edges.open_inlet(link, edge_id, replicas)
        partition = self.partition
        if partition.backlog is not None:
            partition.backlog.add(edge_id, attempt_id, put)
        value: Payload | Inbox = payload
        if payload is SKIP:
            # A skip gets no receipt, because the report of its cause may have been lost along with its sender.
            cancelled = True
        else:
            cancelled = attempt_id in self._cancelled
            if inlet.streams:
                value = self._inboxes[attempt_id, edge_id] = Inbox(inlet, attempt_id)
            elif link is not partition.link or not cost:  # The caller passes on a moved attempt's inputs at no cost.
                self.receipts.append((attempt_id, edge_id))
            if partition.resources.stopping and not cancelled:
                cancelled = self._refuse(link, attempt_id)
        if not self._check_scheduled:
            self._schedule_check(list(self.runners.values()))
        runner, envelope = self.runners[inlet.target], (attempt_id, replicas, context, variables)
        if runner.arity == 1:
            Call(runner.node, runner.calls, envelope, ((inlet, cost, value),), cancelled)
        else:
            runner.join(attempt_id, envelope, (inlet, cost, value), cancelled)

    def _refuse(self, link: Link, attempt_id: int) -> bool:
        """On an actor that is stopping, decide whether to refuse an input. If so, tell the caller and return `True`.

        An input from a node on this same loop, or for a rank's part of a mesh call, continues work that has begun. Such
        an input is accepted until the loop starts to leave its lifespan.
        """
        partition = self.partition
        is_own = link is partition.resources.hub.itself or partition.rank is not None
        if refused := partition.resources.leaving or not is_own:
            partition.link.send(Stopping(partition.caller_port, partition.port, attempt_id, False, "it was stopped"))
        return refused

    def _schedule_check(self, runners: list[NodeRunner]) -> None:
        self.partition.resources.loop.call_later(_CHECK_SECONDS, self._check_unstarted, runners, context=Context())
        self._check_scheduled = True

    def _check_unstarted(self, runners: list[NodeRunner]) -> None:
        """Finish the calls whose tasks were cancelled before they ran.

        This is polled, because a done callback on each task would slow down every call.
        """
        self._check_scheduled = False
        unstarted = [call for runner in runners for call in runner.calls.values() if not call.started]
        if unstarted:
            self._schedule_check(runners)
        for call in unstarted:
            call.finish_if_never_started()

    def _on_item(self, link: Link, item: Item) -> None:
        _, edge, cost, attempt_id, payload = item
        self._inboxes[attempt_id, edge].add(cost, payload)

    def _on_end(self, link: Link, end: End) -> None:
        self._inboxes.pop((end.attempt_id, end.edge)).end(end.ending)

    def _on_ack(self, link: Link, ack: Ack) -> None:
        if ack.attempt_id is None:
            self.partition.edges.outlets[link, ack.edge].ack(ack.cost)
        elif producer := self._producer(ack.edge, ack.attempt_id):
            producer.ack(ack.edge, ack.cost)

    def _on_leave(self, link: Link, leave: Leave) -> None:
        if producer := self._producer(leave.edge, leave.attempt_id):
            producer.leave(leave.edge)

    def _producer(self, edge: int, attempt_id: int) -> Producer | None:
        call = self.runners[self._sources[edge]].calls.get(attempt_id)
        return call.producer if call else None

    # Commands from the caller

    def _on_cancel(self, link: Link, message: Cancel) -> None:
        self._cancelled.add(message.attempt_id)
        for runner in self.runners.values():
            runner.cancel(message.attempt_id)

    def _on_drained(self, link: Link, message: Drained) -> None:
        self._cancelled.discard(message.attempt_id)

    def _on_moved(self, link: Link, message: Moved) -> None:
        for attempt_id in message.attempt_ids:
            for runner in self.runners.values():
                runner.forget(attempt_id)
        if self.partition.backlog is not None:
            self.partition.backlog.answer(message.offer, message.attempt_ids)

    def _on_sweep(self, link: Link, message: Sweep) -> None:
        self._sweeps = self._sweeps or PartitionSweeps(self.partition, self.runners)
        self._sweeps.receive(message)

    def _on_drop(self, link: Link, message: Drop) -> None:
        self.drop(message.for_good)

    handlers = {
        Connect: _on_connect,
        Put: _on_put,
        Item: _on_item,
        End: _on_end,
        Ack: _on_ack,
        Leave: _on_leave,
        Cancel: _on_cancel,
        Drained: _on_drained,
        Moved: _on_moved,
        Sweep: _on_sweep,
        Drop: _on_drop,
    }
