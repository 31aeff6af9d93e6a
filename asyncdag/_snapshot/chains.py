"""`Chains`, which puts the calls that a graph's nodes wait for beneath those nodes, for `Graph.pending`."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence

from .._errors import Error
from .._interfaces import Backend
from .._observe.diagrams import group_name
from .._observe.probes import CallSnapshot
from .._observe.reports import PendingNode, pending_node
from .._parts import parts
from .._plan.plan import Plan
from .outline import Snapshot, beneath
from .records import CallRecord
from .reports import call_id
from .survey import snapshot

_MAX_DEPTH = 100
"""Where a chain is cut, as printing and comparing the nested records recurses."""


def _id_of(node: CallSnapshot) -> str:
    return call_id((node.deployment, node.attempt_id), node.node, node.rank)


class Chains:
    """A snapshot of the cluster, taken just after a graph's unfinished nodes were found."""

    def __init__(self, taken: Snapshot, nodes: Sequence[CallSnapshot]) -> None:
        self._calls = {call.id: call for call in taken.calls}
        self._actors = {actor.id: str(actor) for actor in taken.actors}
        self._nodes = set(map(_id_of, nodes))
        self._expanded: set[str] = set()
        """The calls whose chains have been given. Many calls can wait for one, so its chain is given only once."""

    @classmethod
    async def beneath(cls, nodes: Sequence[CallSnapshot]) -> Chains:
        with contextlib.suppress(Error):  # Ray's GCS is unreachable. The nodes themselves are still worth showing.
            if nodes and (backend := parts.get(Backend)) and backend.connected():
                return cls(await snapshot(), nodes)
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
