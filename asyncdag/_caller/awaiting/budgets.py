"""An awaiting execution's retries, which its pieces share. No I/O."""

from __future__ import annotations

from collections.abc import Sequence, Set

from ..._codec.failures import Failure
from ..._graph.retries import Policy, Verdict
from ..._transport.links import Link
from ..deployments.endpoints import Endpoint


class Budget:
    def __init__(self, policy: Policy) -> None:
        self.spent = 0
        self._policy = policy
        self._lives: Set[str] = frozenset()
        """Those whose ends have been paid for."""
        self._spent_at_last_fault = 0

    def allows(self, failure: Failure, spent_when_sent: int, lives: Set[str]) -> bool:
        """Return whether a piece may run again, and pay for that. One fault costs one retry, whatever it hits.

        A death is known by the `lives` that have ended. Any other fault counts as one that was paid for after the piece
        had been sent.
        """
        paid = failure.is_fault and (lives <= self._lives if lives else spent_when_sent < self._spent_at_last_fault)
        # The function never runs twice, so there is no starting again in a new scope.
        if self._policy.decide(failure, 0 if paid else self.spent, own_scope=False, delivered=False) is Verdict.GIVE_UP:
            return False
        if not paid:
            self.spent += 1
            if failure.is_fault:
                self._lives, self._spent_at_last_fault = self._lives | lives, self.spent
        return True


def ended_lives(ends: Sequence[tuple[Link | None, Endpoint | None]]) -> set[str]:
    addresses = [(link.address, endpoint) for link, endpoint in ends if link]
    return {address.life for address, endpoint in addresses if address and endpoint and endpoint.has_outlived(address)}
