"""Why an attempt failed, kept as data so that each execution raises an exception of its own."""

from __future__ import annotations

from typing import NamedTuple

from ..._codec.exceptions import set_attributes
from ..._codec.failures import unpack_failure
from ..._errors import ActorDiedError, GraphClosedError, LinkLostError
from ..._interfaces import Payload


class Problem(NamedTuple):
    kind: type[Exception] | None
    """`None` for what a node raised."""
    message: str = ""
    failure: Payload = None
    """What a node raised, or else the cause."""

    @property
    def is_fault(self) -> bool:
        return self.kind in (ActorDiedError, LinkLostError)

    def error(self) -> Exception:
        if self.kind is None:
            return unpack_failure(self.failure)
        if self.failure is None:
            return self.kind(self.message)
        cause = unpack_failure(self.failure)
        error = self.kind(f"{self.message} {type(cause).__name__}: {cause}")
        set_attributes(error, {"__cause__": cause})
        return error


SHUT_DOWN = Problem(ActorDiedError, "asyncdag was shut down while this was in flight.")


def died(actor: str, reason: str) -> Problem:
    return Problem(ActorDiedError, f"Actor {actor} has died: {reason or 'its process has ended'}".rstrip(".") + ".")


def failed(actor: str, failure: Payload) -> Problem:
    return Problem(ActorDiedError, f"Actor {actor} has died, as its __init__ or its lifespan raised", failure)


def lost(actor: str) -> Problem:
    return Problem(LinkLostError, f"A link to actor {actor} was lost. What it carried may or may not have run.")


def unreachable(actor: str, reason: str) -> Problem:
    return Problem(LinkLostError, f"Actor {actor} has not died, but no link to it can be made ({reason}).")


def closed(graph: str) -> Problem:
    return Problem(GraphClosedError, f"The graph {graph} has been closed. Compile it again to use it.")
