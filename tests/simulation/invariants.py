"""What must hold whatever the schedule and the faults."""

import asyncio
import collections

from asyncdag._engine.deployments.caller_loop import CallerLoop
from asyncdag._engine.scopes import Scopes
from asyncdag._parts import parts
from asyncdag._plan.plan import Carries
from asyncdag._pool.registry import Pools
from asyncdag._wire.messages import Ack, Item, Put

from .plans import BATCH_SIZE
from .world import EDGE_WINDOW, STREAM_WINDOW


class CreditAudit:
    """Counts on the links, apart from the library's own windows, that no caller and no stream overdraws."""

    def __init__(self, world):
        self.overdrafts = []
        self._caller = world.caller
        self._unacked = collections.Counter()
        world.watchers.append(self._count)

    def _count(self, link, message):
        deployment = message.port >> 32
        if type(message) is Ack:
            self._unacked[link.far, deployment, message.edge, message.attempt_id] -= message.cost
        elif type(message) is Item:
            self._charge((link, deployment, message.edge, message.attempt_id), message, STREAM_WINDOW)
        elif type(message) is Put and link.hub is self._caller:
            self._charge((link, deployment, message.edge, None), message, EDGE_WINDOW)

    def _charge(self, key, message, window):
        if self._unacked[key] >= window:
            self.overdrafts.append(message[:4])
        self._unacked[key] += message.cost


def check_nothing_is_left(world, graphs):
    """Every execution has ended, but most graphs are still open."""
    for loop in world.live_loops():
        resources = loop.resources
        assert not resources.active and not resources.tasks
        assert resources.limiter.free == resources.hub.incarnation.actor.spec().limits[resources.group]
        assert len(loop.cache) == 0, "outputs are still kept"
        for partition in loop.partitions.values():
            check_partition(partition)
    for executor in (graph._executor for graph in graphs):
        assert executor.closed or executor.admission.free == executor.admission.limits.max_in_flight
        assert not executor.admission.reasons
        for deployment in executor.deployments():
            assert deployment.closed or not deployment.retired
            assert not deployment.attempts.by_id
            assert deployment.closed or not any(
                r.abandoned.credit < EDGE_WINDOW for r in deployment.installer.routes.values()
            )
    caller = world.caller.resident(CallerLoop)
    assert not caller.queue.attempts() and not caller.retrying
    assert not any(actor.endpoint.busy for actor in world.actors)
    assert not any(member.leases for pool in parts[Pools].snapshot() for member in pool.members)
    assert not parts[Scopes].broken, "a scope is still open"


def check_partition(partition):
    assert not partition._inboxes and not partition._cancelled
    assert not any(outlet.credit <= EDGE_WINDOW // 2 for outlet in partition.partition.edges.outlets.values()), (
        "credit is lost"
    )
    for runner in partition.runners.values():
        assert not runner.calls
        if batcher := runner.node.batcher:
            assert batcher.places.limiter.free == BATCH_SIZE and not batcher.running
        held = [entry[0].edge.carries for join in runner.joins.values() for entry in join.inputs if entry]
        assert held in ([], [Carries.TURN]), "only the next execution's turn may be waiting"


def check_all_is_freed(world):
    """The graphs have been closed."""
    assert not any(loop.partitions for loop in world.live_loops())
    assert all(port < 1 << 32 for hub in world.hubs.values() for port in hub.ports)
    assert len(asyncio.all_tasks()) == 2, "a task is left, besides this one and the one that waits for it"
