"""`KeyWatcher`, which holds a subgraph back until the routing keys of its nodes are known.

The caller chooses a keyed node's replica. So if the key contains other nodes, their values have to be fetched first.
"""

from __future__ import annotations

from ..._wire.failures import Failure
from .give_up import give_up
from .subgraph import Subgraph


class KeyWatcher:
    """Watches the fetches that bring one subgraph's keys. It implements both `Watcher` and `PendingKeys`."""

    __slots__ = ("_by_call", "_owner")

    def __init__(self, owner: Subgraph, by_call: dict[int, Subgraph]) -> None:
        """`by_call` gives the fetch for each keyed step of `owner`, by the step's index."""
        self._owner = owner
        self._by_call = by_call
        for subgraph in self.subgraphs():
            subgraph.watchers.append(self)

    def subgraphs(self) -> list[Subgraph]:
        return list(self._by_call.values())

    def notify(self, subgraph: Subgraph) -> bool:
        self._owner.scheduler.enqueue(self._owner)
        return False

    def withdraw(self, subgraph: Subgraph) -> None:
        pass

    def take(self) -> bool:
        """Give the owner's sender the keys if all have arrived, and return whether they have.

        If a key cannot be fetched or read, the owner fails.
        """
        owner, subgraphs = self._owner, self.subgraphs()
        if failed := [subgraph.error for subgraph in subgraphs if subgraph.error is not None]:
            owner.fail(failed[0])
        if failed or not all(subgraph.delivery and subgraph.delivery.fetched for subgraph in subgraphs):
            return False
        try:
            digests = {call: _digest(subgraph) for call, subgraph in self._by_call.items()}
        except Exception as error:
            failure = Failure.raised(error, "asyncdag, while it read a key")
            give_up(owner, failure, failure.error)
            return False
        owner.sender.keys = {**owner.sender.keys, **digests}
        self.leave()
        owner.keys = None
        return True

    def leave(self) -> None:
        """Stop watching. A fetch is cancelled if the owner was, or if it runs no calls of its own."""
        for subgraph in self.subgraphs():
            subgraph.watchers.remove(self)
            if self._owner.cancelled or not subgraph.has_calls:
                subgraph.cancel()
            subgraph.scheduler.enqueue(subgraph)
        del self._owner  # Break the reference cycle.


def _digest(subgraph: Subgraph) -> int | None:
    assert subgraph.delivery is not None and subgraph.sender.runner is not None
    return subgraph.delivery.as_key(subgraph.sender.runner)
