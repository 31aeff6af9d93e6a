"""`PartitionContext` and `BoundNode`: a partition's plan, bound to the actor's methods and to the loop's links.

Both are built once, when the partition is installed, so that a call finds everything that it needs precomputed.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Any

from .._plan.plan import CALLER, Carries, Node, PartitionPlan
from .._plan.templates import InletPart, fill
from .._runtime.edges import Edges, RoutedOutlets
from .._runtime.histograms import NodeCounters
from .._runtime.limiter import UNLIMITED, Limiter
from .._runtime.packer import packer
from .._runtime.records import GraphRecord
from .._runtime.resources import ActorIdentity, LoopResources
from .._transport.link import Link
from .._transport.sockets.write_scheduler import QUICK_SECONDS
from .._wire.addresses import LoopAddress, PartitionPorts
from .._wire.failures import Failure, unreadable
from .._wire.messages import Failed, Install, PartitionFailed
from .._wire.values import decode, decode_with_gaps
from .backlog import Backlog
from .batches import Batchers
from .held_values import HeldValues, unless_packed
from .result_cache import ResultCache

logger = logging.getLogger("asyncdag")


class PartitionContext:
    """The state that all the nodes of one installed partition share."""

    def __init__(
        self,
        resources: LoopResources,
        link: Link,
        install: Install,
        plan: PartitionPlan,
        record: GraphRecord,
        cache: ResultCache,
        held_values: HeldValues,
    ) -> None:
        self.resources = resources
        self.link = link
        """The link to the caller."""
        self.port = install.partition_port
        self.caller_port = install.base
        self.owner = install.owner
        """The caller's process."""
        self.has_single_node = plan.is_single_node
        """Whether the whole execution is a single node, as a direct call is."""
        self.graph = install.graph
        self.rank = plan.rank
        self.record = record
        self.cache = cache if plan.caches_outputs else None
        self.number = plan.partition
        self.forked = plan.forked
        self.may_be_retried = plan.rank.caller.caches_outputs if plan.rank else plan.caches_outputs
        self.via = LoopAddress(plan.rank.caller.address) if plan.rank else resources.address
        """The address of a loop that the caller has a link to, through which the caller's process can be reached."""
        self.held_values = held_values
        self.edges = Edges(
            PartitionPorts(install.base, plan.pools), [node.inlets for node in plan.nodes], held_values.hold
        )
        self.edges.links.update({self.caller_port: link, self.port: resources.hub.itself})
        self.backlog = Backlog(plan.entrance) if plan.entrance else None
        self.dropped = self.graph_closed = False

    def fail(self, attempt_id: int, failure: Failure) -> None:
        """Tell the caller that an attempt has failed."""
        self.link.send(Failed(self.caller_port, attempt_id, failure.pack()))
        self.tell_mesh(attempt_id, failure)

    def tell_mesh(self, attempt_id: int | None = None, failure: Failure | None = None) -> None:
        """On a rank of a mesh, report a failed call to rank 0. With no arguments, report that the partition is lost."""
        if self.rank is not None and self.resources.actor.rank is not None:
            self.resources.actor.rank.report(self.caller_port, attempt_id, failure)

    def abort(self, error: BaseException) -> None:
        """Tell the caller that an internal error has made this partition lose track of its attempts.

        The caller fails those attempts, and installs the plan again.
        """
        try:
            self.tell_mesh()
            failure = Failure.raised(error, f"asyncdag, on actor {self.resources.actor.name}")
            self.link.send_now(PartitionFailed(self.caller_port, self.port, failure.pack()))
        except BaseException:
            logger.exception("A caller could not be told of a failure, so its link is closed.")
            self.link.close()


class BoundNode:
    """One node of an installed partition: the method to call, its limiter, and how to encode and send its result."""

    def __init__(self, partition: PartitionContext, plan: Node, batchers: Batchers) -> None:
        resources = partition.resources
        self.partition = partition
        self.resources, self.poller, self.writer = resources, resources.hub.poller, resources.hub.writer
        self.plan = plan
        self.name = plan.name
        self.streams = plan.streams
        self.reads_streams = any(edge.carries is Carries.STREAM for edge in plan.inlets)
        self.is_internal = plan.is_internal
        self.cache = partition.cache
        self.has_node_inputs = any(edge.source != CALLER for edge in plan.inlets)
        self.batcher = batchers.of(plan) if plan.batching else None
        self.limiter = self.batcher.places.limiter if self.batcher else resources.limiter
        self.outlets = RoutedOutlets(partition.edges, plan.outlets)
        by_reference_in = None if plan.copy else plan.partition
        self.decode: Callable[[Any], Any] = decode
        self.pack = packer(plan.outlets, f"The result of {plan.name}", by_reference_in)
        streams = [edge for edge in plan.outlets if edge.carries is Carries.STREAM]
        self.pack_item = packer(streams, f"An item of {plan.name}", by_reference_in)
        self.quick = False
        """Whether the node's last call was so short that unwritten messages may wait until its next call has run."""
        self.quick_seconds = QUICK_SECONDS
        self.interruptible = True
        """Whether cancelling a call can cut the method short. It cannot for a mesh call."""
        self.counters = NodeCounters() if self.is_internal else partition.record.counters_by_node[plan.name]
        if self.is_internal:
            self.cache, self.limiter, self.pack = None, Limiter(UNLIMITED), unless_packed(self.pack)
            self.actor, self.method = ActorIdentity(plan.actor, {}, partition.held_values.method_for(plan)), "__call__"
        elif isinstance(plan.method, str):
            self.actor, self.method = resources.actor, plan.method
        else:  # The node is a function that makes a plain Ray call.
            self.actor, self.method = ActorIdentity(plan.actor, {}, plan.method), "__call__"
        in_order = tuple(InletPart(position, 0) for position, edge in enumerate(plan.inlets) if edge.parts)
        self.has_templates = bool(plan.kwargs or plan.gaps) or plan.args != in_order
        """Whether the arguments must be built by `arguments`. Otherwise they are just the inlets' values, in order."""
        if resources.actor.rank is not None and not self.is_internal:
            resources.actor.rank.adapt(self)

    def awaits(self, result: object) -> bool:
        """Return whether a method's result is a future to be awaited. With `copy=False`, a future is a plain value."""
        return isinstance(result, asyncio.Future) and self.plan.copy


def arguments(plan: Node, values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """Return a method's `args` and `kwargs`, by filling the node's templates with the values from its inlets."""
    if plan.args is None:
        args, kwargs = values[0]
        return args, kwargs
    inlets = [(value,) if len(edge.parts) == 1 else value for edge, value in zip(plan.inlets, values, strict=False)]
    try:
        if plan.gaps:
            at = next(position for position, edge in enumerate(plan.inlets) if edge.has_gaps)
            constants = decode_with_gaps(values[at], [fill(gap, inlets) for gap in plan.gaps])
            inlets[at] = (constants,) if len(plan.inlets[at].parts) == 1 else constants
        args = [fill(template, inlets) for template in plan.args]
        return args, {name: fill(template, inlets) for name, template in plan.kwargs.items()}
    except Exception as error:
        raise unreadable(f"A constant of {plan.name}", error) from error
