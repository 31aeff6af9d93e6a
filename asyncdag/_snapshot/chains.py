"""`Chains`, which puts the calls that a graph's nodes wait for beneath those nodes, for `Graph.pending`."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Sequence

from .._errors import Error
from .._interfaces import Backend, Cluster
from .._observe.diagrams import group_name
from .._observe.probes import HOLDING, CallSnapshot
from .._observe.reports import PendingNode, pending_node
from .._parts import parts
from .._plan.plan import Plan
from .assembly import assemble
from .outline import beneath
from .records import CallRecord
from .report_builder import report
from .reports import ActorReport, Unanswered, call_id
from .snapshot import Snapshot
from .survey import ANSWER_SECONDS, ask_each

_MAX_DEPTH = 100
"""The depth at which a chain is cut, because printing or comparing the nested records is recursive."""


def _id_of(node: CallSnapshot) -> str:
    return call_id((node.deployment, node.attempt_id), node.node, node.rank)


async def _snapshot_from(cluster: Cluster, actors: Collection[str]) -> Snapshot:
    """Ask these actors, then those that they wait for, and so on. An unrelated actor then cannot cause a delay."""
    listed = await cluster.list_actors()
    unasked = {actor.id: actor for actor in listed}
    answers: dict[str, ActorReport | Unanswered] = {}
    while asked := [unasked.pop(id) for id in set(actors) if id in unasked]:
        answers |= (new := await ask_each(cluster, asked, report, ANSWER_SECONDS))
        actors = [id for one in new.values() if isinstance(one, ActorReport) for id in _awaited_actors(one, unasked)]
    return assemble(listed, answers)


def _awaited_actors(report: ActorReport, everyone: Collection[str]) -> Collection[str]:
    """Return the ids of the actors that an actor's calls may be waiting for."""
    found, own = set(report.followers), {call.key for call in report.calls}
    for call in report.calls:
        # Neither a `ray.get` nor a call to a remote object tells which actor it is waiting for.
        if call.state == HOLDING or any(key not in report.attempts and key not in own for key in call.waits.started):
            return everyone
        found.update(actor for actor, _ in call.waits.started_references)
    return found | {target.actor for attempt in report.attempts.values() for target in attempt.targets}


class Chains:
    """A snapshot of a graph's actors and of those that they wait for, taken just after its nodes were found."""

    def __init__(self, taken: Snapshot, nodes: Sequence[CallSnapshot]) -> None:
        self._calls = {call.id: call for call in taken.calls}
        self._actors = {actor.id: str(actor) for actor in taken.actors}
        self._nodes = set(map(_id_of, nodes))
        self._expanded: set[str] = set()
        """The calls whose chains have been given. Many calls can wait for one, so its chain is given only once."""

    @classmethod
    async def beneath(cls, nodes: Sequence[CallSnapshot], actors: Collection[str]) -> Chains:
        """Take the snapshot for these nodes. `actors` has the ids of the actors that run them."""
        with contextlib.suppress(Error):  # Ray's GCS is unreachable. The nodes themselves are still worth showing.
            if nodes and (backend := parts.get(Backend)) and backend.connected():
                return cls(await _snapshot_from(backend, actors), nodes)
        return cls(Snapshot((), ()), nodes)

    def pending_node(self, plan: Plan, node: CallSnapshot) -> PendingNode:
        """Return the record that users see of one of the nodes."""
        found = pending_node(plan, node)
        if (call := self._calls.get(_id_of(node))) is None:
            return found
        self._expanded.add(call.id)
        # The graph's other nodes, such as a mesh call's ranks, are listed in their own right.
        waits_for = self._chains([id for id in beneath(call) if id not in self._nodes], 1)
        return dataclasses.replace(found, waits_for=waits_for, deadlocked=call.deadlocked)

    def _chains(self, ids: Sequence[str], depth: int) -> tuple[PendingNode, ...]:
        """Return the calls with these ids, each with the chains beneath it unless the call has appeared before."""
        return tuple([self._chain(self._calls[id], depth) for id in ids])

    def _chain(self, call: CallRecord, depth: int) -> PendingNode:
        is_end = call.id in self._expanded or depth >= _MAX_DEPTH
        self._expanded.add(call.id)
        waits_for = () if is_end else self._chains(beneath(call), depth + 1)
        where = self._actors.get(call.actor, "an actor"), group_name(call.group)
        return PendingNode(
            call.method, *where, call.state, call.file, call.line, call.function, waits_for, call.deadlocked
        )
