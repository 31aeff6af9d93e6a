"""What the core knows of an actor that is one rank of a mesh."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

from .._codec.failures import Failure
from .._interfaces import ActorRef


class Rank(abc.ABC):
    """Is the instance of such an actor. It makes the user's own when its lifespan is entered.

    Callers know only rank 0, where each of their nodes is run as a plan with a site on every rank.
    """

    number: int
    others: Sequence[ActorRef] = ()
    """On rank 0: the other ranks, in order."""

    @abc.abstractmethod
    def attach(self, process: Any) -> None:
        """Meet its `ActorProcess`."""

    @abc.abstractmethod
    def adapt(self, node: Any) -> None:
        """Say how a new `BoundNode` of one of the user's methods is run."""

    @abc.abstractmethod
    def report(self, deployment: int, attempt_id: int | None, failure: Failure | None) -> None:
        """Tell rank 0, whose loop may be blocked, that a call has failed here. With `None`s, that a site is lost."""
