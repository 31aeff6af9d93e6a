"""`DeadlockWatch`, which finds an actor's loop whose code awaits a call that the same code keeps from starting."""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterator
from typing import TypeAlias

from ..._errors import Error
from ..._plan.plan import Edge, Plan
from ..._runtime.context import Activity
from ..._transport import service
from ..._transport.hub import Hub, Hubs
from ..._wire.addresses import LOOP_PORT
from ..._worker.actor_loop import ActorLoop
from ..._worker.call import Call
from ..deployments.attempt import Attempt
from ..deployments.deployment import Deployment
from ..deployments.installer import Placement
from .blockages import Blockage, starved_futures
from .tasks import AnyFuture, Tasks, awaited_by, waiters_of

EndlessWaits: TypeAlias = dict[AnyFuture, str]
"""The futures that would never be resolved, each with the message of the error to raise there."""

_CONFIRM_SECONDS = 0.02
"""The delay before a second check, which must agree with the first. A message that ends a wait takes several iterations
of the loop to reach the waiting task."""


class DeadlockWatch:
    """Called at each tick of the service loop, to schedule a check on each actor loop that could be deadlocked.

    That is a loop that is still starting, has calls queued for a slot, or is running a call as a rank of a mesh.
    """

    def __init__(self, hubs: Hubs) -> None:
        self._hubs = hubs
        self._asked: weakref.WeakSet[Hub] = weakref.WeakSet()
        """The hubs whose check has yet to run, so that checks do not pile up on a loop that is blocked."""

    def __call__(self) -> None:
        for hub in self._hubs.all():
            if isinstance(loop := hub.ports.get(LOOP_PORT), ActorLoop) and hub not in self._asked:
                resources = loop.resources
                if loop.starting or resources.limiter.queued or (resources.actor.rank and resources.active):
                    self._asked.add(hub)
                    service.post(hub.loop, self._look, loop)

    def _look(self, loop: ActorLoop) -> None:
        self._asked.discard(loop.resources.hub)
        if suspects := endless_waits(loop):
            loop.resources.loop.call_later(_CONFIRM_SECONDS, _confirm, loop, suspects)


def _confirm(loop: ActorLoop, suspects: EndlessWaits) -> None:
    """Check again, and raise in the waits that both checks have found endless."""
    for future, text in endless_waits(loop).items():
        if future in suspects:
            future.set_exception(Error(text))
    loop.resources.loop.call_soon(_read_cancellations, loop.resources.hub)


def _read_cancellations(hub: Hub) -> None:
    """Deliver the cancellations that the woken tasks have sent, before a cancelled call can take a freed slot."""
    hub.writer.flush()
    for link in hub.links():
        link.catch_up()


def endless_waits(loop: ActorLoop) -> EndlessWaits:
    """Return the waits on an actor's loop that can never end. This must run on that loop."""
    if loop.starting:
        return _in_lifespan(loop) or _for_opening(loop)
    return _in_rank(loop) if loop.resources.actor.rank else _for_slots(loop)


def _own_attempts(loop: ActorLoop, *, sent: bool) -> Iterator[tuple[Attempt, Plan]]:
    """Yield the loop's open attempts that use its own actor or mesh: those in flight if `sent`, else those queued."""
    for deployment in list(loop.resources.hub.ports.values()):
        if not isinstance(deployment, Deployment):
            continue
        own = {placement for placement in deployment.installer.placements.values() if _is_own(loop, placement)}
        if own:
            for attempt in deployment.attempts.by_id.values() if sent else deployment.caller.queue.attempts():
                if not attempt.concluded and not own.isdisjoint(attempt.route.placements):
                    yield attempt, deployment.plan


def _is_own(loop: ActorLoop, placement: Placement) -> bool:
    return (endpoint := placement.endpoint) is not None and endpoint.ref.id == loop.resources.actor.id


def _in_lifespan(loop: ActorLoop) -> EndlessWaits:
    """Find a lifespan that awaits its own actor. No node of an attempt starts until all of its actors have started."""
    blockages = {attempt: Blockage(plan, range(len(plan.nodes))) for attempt, plan in _own_attempts(loop, sent=False)}
    if not (starved := starved_futures(blockages)):
        return {}
    actor = loop.resources.actor
    kind = "mesh" if actor.rank else "actor"
    text = (
        f"{actor.name}.lifespan awaits its own {kind} before it yields, but the {kind} takes no calls until then. "
        "Call the method on self, or use the handle in a task that the lifespan does not wait for."
    )
    return dict.fromkeys(Tasks().stuck_on([loop.starting], starved), text)


def _for_opening(loop: ActorLoop) -> EndlessWaits:
    """Find a lifespan that awaits a task which has called a batch method on `self`, and so waits for the lifespan."""
    if not (starved := waiters_of(loop.opened)):
        return {}
    text = (
        f"{loop.resources.actor.name}.lifespan awaits a task that has called a batch method on self, but that call "
        "waits for the lifespan to yield. Make the call in the lifespan, or in a task that the lifespan starts."
    )
    return dict.fromkeys(Tasks().stuck_on([loop.starting], starved), text)


def _in_rank(loop: ActorLoop) -> EndlessWaits:
    """Find a rank that awaits its own mesh. A mesh starts no call until every rank has finished the previous one."""
    blockages = {}
    for attempt, plan in _own_attempts(loop, sent=True):
        if not plan.streams:  # A stream may have been opened in an earlier mesh call.
            partitions = {placement.partition for placement in attempt.route.placements if _is_own(loop, placement)}
            nodes = [node.id for node in plan.nodes if node.partition in partitions and not node.is_internal]
            blockages[attempt] = Blockage(plan, nodes)
    if not (starved := starved_futures(blockages)):
        return {}
    tasks = Tasks()
    for call, started in tasks.started_by.items():
        if isinstance(call, Call) and call.node.partition.rank and (futures := tasks.stuck_on([call.task], starved)):
            # Only count this call's own tasks. The mesh may already have served a task that an earlier call started.
            is_its_own = futures <= set(map(awaited_by, started))
            text = (
                f"{call.node.name} awaits a call to its own mesh, but a mesh runs one call at a time, so that call "
                "cannot start. Call the method on self, or use the handle in a task that the rank does not wait for."
            )
            return dict.fromkeys(futures, text) if is_its_own else {}
    return {}


def _for_slots(loop: ActorLoop) -> EndlessWaits:
    """Find a loop whose every slot is held by code that awaits a call which needs one of those slots."""
    resources, attempts = loop.resources, list(_own_attempts(loop, sent=True))
    if not attempts:
        return {}
    tasks = Tasks()
    holders = {
        activity for activity in tasks.started_by if activity.holds_slot and activity.limiter is resources.limiter
    }
    if len(holders) < resources.limit:
        return {}
    starved = starved_futures({attempt: _blockage(loop, attempt, plan, holders) for attempt, plan in attempts})
    # If calls wait for each other in a chain, only the last one gets the error, since the others may handle it.
    last = starved_futures({attempt: _blockage(loop, attempt, plan, ()) for attempt, plan in attempts})
    where = "its default loop" if resources.group is None else f"concurrency group {resources.group!r}"
    endless: EndlessWaits = {}
    for holder in holders:
        # All of the holder's tasks must be stuck. Any of them could free the slot, by waiting for a stream or a remote
        # object.
        if not (futures := tasks.stuck_on([holder.task, *tasks.started_by[holder]], starved)):
            return {}
        text = (
            f"{holder.info().node} awaits a call on its own loop, but {resources.actor.name} runs at most "
            f"{resources.limit:,} at a time on {where}, and every call that runs there waits in this way. "
            "Call the method on self, put it in another concurrency group, or raise the limit."
        )
        endless |= dict.fromkeys(futures & last, text)
    return endless


def _blockage(loop: ActorLoop, attempt: Attempt, plan: Plan, stuck: Container[Activity]) -> Blockage:
    """Describe an attempt, assuming that no slot becomes free and that the `stuck` calls and batches never end."""
    nodes: list[int] = []
    arrived: list[Edge] = []
    for partition in [
        loop.partitions[placement.port] for placement in attempt.route.placements if placement.port in loop.partitions
    ]:
        for number, runner in partition.runners.items():
            if (call := runner.calls.get(attempt.id)) and _is_blocked(call, stuck):
                nodes.append(number)
                arrived += runner.node.plan.inlets
            elif join := runner.joins.get(attempt.id):
                arrived += [entry[0].edge for entry in join.inputs if entry]
    return Blockage(plan, nodes, arrived)


def _is_blocked(call: Call, stuck: Container[Activity]) -> bool:
    """Return whether a call cannot finish, under the same assumptions as `_blockage`."""
    if call.cancelled or call.producer is not None:  # A stream's readers have started, and may leave it.
        return False
    if (batcher := call.node.batcher) is None:
        return call in stuck or (call.waiting == "a slot" and not call.entitled)
    batch = next((batch for answer, batch in batcher.running.items() if batch.items[answer].call is call), None)
    return call.waiting == "its batch" if batch is None else batch in stuck
