"""`Rank`, the interface through which the layers below `_mesh` deal with an actor that is one rank of a mesh."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

from .._interfaces import ActorRef
from .._wire.failures import Failure


class Rank(abc.ABC):
    """Takes the place of the user's object in a mesh's actor, and constructs that object when its lifespan is entered.

    Callers know only rank 0. It runs each of their nodes as a plan that has a partition on every rank.
    """

    number: int
    others: Sequence[ActorRef] = ()
    """On rank 0, the other ranks in order. On any other rank it is empty."""
    nodes: Sequence[str] = ()
    """On rank 0, once the ranks have been placed: the id of each one's Ray node."""

    @abc.abstractmethod
    def attach(self, process: Any) -> None:
        """Give the rank the `ActorProcess` that it runs in."""

    @abc.abstractmethod
    def adapt(self, node: Any) -> None:
        """Adjust a new `BoundNode` of one of the user's methods, so that it runs as part of a mesh call."""

    @abc.abstractmethod
    def report(self, deployment: int, attempt_id: int | None, failure: Failure | None) -> None:
        """Tell rank 0 that a call has failed on this rank. The news gets through even if rank 0's loop is blocked.

        If `attempt_id` and `failure` are `None`, the news is that this rank's partition of the deployment is lost.
        """
