"""A site's nodes, bound to their actor's methods and to the site's links: all that a call needs of its plan."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Any

from .._codec.failures import Failure, unreadable
from .._codec.values import decode, decode_around
from .._graph.plans import Carries, Node, SitePlan
from .._graph.templates import Slot, fill
from .._protocol.addresses import LoopAddress, SitePorts
from .._protocol.messages import Failed, Install, SiteFailed
from .._transport.links import Link
from .._transport.writing import QUICK_SECONDS
from .batches import Batchers
from .caching import ResultCache
from .edges import Edges, RoutedOutlets
from .holding import Holdings, unless_packed
from .limits import UNLIMITED, Limiter
from .packing import packer
from .records import Record, Tally
from .resources import ActorIdentity, LoopResources

logger = logging.getLogger("asyncdag")


class SiteContext:
    """What the nodes of one site share."""

    def __init__(
        self,
        resources: LoopResources,
        link: Link,
        install: Install,
        plan: SitePlan,
        record: Record,
        cache: ResultCache,
        holdings: Holdings,
    ) -> None:
        self.resources = resources
        self.link = link
        """To the caller."""
        self.port = install.site_port
        self.caller_port = install.base
        self.owner = install.owner
        self.has_only_node = plan.is_whole
        self.graph = install.graph
        self.rank = plan.rank
        self.record = record
        self.cache = cache if plan.keeps else None
        self.may_be_retried = plan.rank.caller.keeps if plan.rank else plan.keeps
        self.via = LoopAddress(plan.rank.caller.address) if plan.rank else resources.address
        self.holdings = holdings
        self.edges = Edges(SitePorts(install.base, plan.pools), [node.inlets for node in plan.nodes], holdings.hold)
        self.edges.links.update({self.caller_port: link, self.port: resources.hub.itself})
        self.dropped = self.graph_closed = False

    def fail(self, attempt_id: int, failure: Failure) -> None:
        self.link.send(Failed(self.caller_port, attempt_id, failure.pack()))
        self.tell_mesh(attempt_id, failure)

    def tell_mesh(self, attempt_id: int | None = None, failure: Failure | None = None) -> None:
        if self.rank is not None and self.resources.actor.rank is not None:
            self.resources.actor.rank.report(self.caller_port, attempt_id, failure)

    def abort(self, error: BaseException) -> None:
        """Tell the caller that this site has lost track of its attempts. The caller fails them, and installs anew."""
        try:
            self.tell_mesh()
            failure = Failure.raised(error, f"asyncdag, on actor {self.resources.actor.name}")
            self.link.send_now(SiteFailed(self.caller_port, self.port, failure.pack()))
        except BaseException:
            logger.exception("A caller could not be told of a failure, so its link is closed.")
            self.link.close()


class BoundNode:
    def __init__(self, site: SiteContext, plan: Node, batchers: Batchers) -> None:
        resources = site.resources
        self.site = site
        self.resources, self.poller, self.writer = resources, resources.hub.poller, resources.hub.writer
        self.plan = plan
        self.name = plan.name
        self.streams = plan.streams
        self.reads_streams = any(edge.carries is Carries.STREAM for edge in plan.inlets)
        self.is_internal = plan.is_internal
        self.cache = site.cache
        self.batcher = batchers.of(plan) if plan.batching else None
        self.limiter = self.batcher.places if self.batcher else resources.limiter
        self.outlets = RoutedOutlets(site.edges, plan.outlets)
        by_reference_in = None if plan.copy else plan.site
        self.decode: Callable[[Any], Any] = decode
        self.pack = packer(plan.outlets, f"The result of {plan.name}", by_reference_in)
        streams = [edge for edge in plan.outlets if edge.carries is Carries.STREAM]
        self.pack_item = packer(streams, f"An item of {plan.name}", by_reference_in)
        self.quick = False
        """Whether its last call was so short that other calls' results can wait for the next one."""
        self.quick_seconds = QUICK_SECONDS
        self.interruptible = True
        self.tally = Tally() if self.is_internal else site.record.tallies[plan.name]
        if self.is_internal:
            self.cache, self.limiter, self.pack = None, Limiter(UNLIMITED), unless_packed(self.pack)
            self.actor, self.method = ActorIdentity(plan.actor, {}, site.holdings.method_for(plan)), "__call__"
        elif isinstance(plan.method, str):
            self.actor, self.method = resources.actor, plan.method
        else:  # a function that calls a plain Ray actor
            self.actor, self.method = ActorIdentity(plan.actor, {}, plan.method), "__call__"
        in_order = tuple(Slot(position, 0) for position, edge in enumerate(plan.inlets) if edge.parts)
        self.has_templates = bool(plan.kwargs or plan.gaps) or plan.args != in_order
        """Whether its arguments are other than the values that its inlets bring."""
        if resources.actor.rank is not None and not self.is_internal:
            resources.actor.rank.adapt(self)

    def awaits(self, result: object) -> bool:
        """Return whether a `def` method gave a future of its result. With `copy=False`, a future is a value."""
        return isinstance(result, asyncio.Future) and self.plan.copy


def arguments(plan: Node, values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """Return a method's arguments, given the values that its inlets brought."""
    if plan.args is None:
        args, kwargs = values[0]
        return args, kwargs
    inlets = [(value,) if len(edge.parts) == 1 else value for edge, value in zip(plan.inlets, values, strict=False)]
    try:
        if plan.gaps:
            at = next(position for position, edge in enumerate(plan.inlets) if edge.has_gaps)
            constants = decode_around(values[at], [fill(gap, inlets) for gap in plan.gaps])
            inlets[at] = (constants,) if len(plan.inlets[at].parts) == 1 else constants
        args = [fill(template, inlets) for template in plan.args]
        return args, {name: fill(template, inlets) for name, template in plan.kwargs.items()}
    except Exception as error:
        raise unreadable(f"A constant of {plan.name}", error) from error
