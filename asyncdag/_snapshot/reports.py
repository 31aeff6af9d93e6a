"""What an actor answers to an inspection. No answer holds a call's arguments or its result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from .._interfaces import ReferenceId
from .._runtime.histograms import NodeCounters
from .receivers import CallKey
from .records import Frame

WITH_RANKS = "waiting for its ranks"
"""The state of a mesh call on rank 0, which relays the call to all the ranks."""


def call_id(key: CallKey, node: int = 0, rank: int | None = None) -> str:
    """Return a call's `CallRecord.id`. The ranks' calls differ from the mesh call that they run only by `rank`."""
    return f"{key[0]:x}.{key[1]}.{node}" + ("" if rank is None else f".{rank}")


class Unanswered(NamedTuple):
    """Stands for the answer of an actor that gave none."""

    reason: str


class Waits(NamedTuple):
    """What the code of one call is waiting for."""

    started: Sequence[CallKey] = ()
    """The attempts that the call's task, or any task that the call has started, is waiting for."""
    needed: Sequence[CallKey] = ()
    """Those attempts without which the call cannot end."""
    started_references: Sequence[ReferenceId] = ()
    needed_references: Sequence[ReferenceId] = ()
    """Like `started` and `needed`, but for `.remote()` calls, by the backend's ids for them."""


class Slots(NamedTuple):
    """The slots of one loop, or the one slot by which a mesh runs its calls in turn."""

    limiter: int
    """The `id` of their limiter."""
    limit: int


class CallReport(NamedTuple):
    """A call in flight, or other code of the user's that can hold calls up, such as a lifespan."""

    key: CallKey
    method: str
    group: str | None
    state: str
    age: float | None = None
    peer: str = ""
    """The name of the hub that the call came from."""
    stack: tuple[Frame, ...] = ()
    place: Frame | None = None
    waits: Waits = Waits()
    node: int = 0
    rank: int | None = None
    step: str = ""
    """The step id of the call, or of its batch, by which a `.remote()` call names its caller."""
    holds: Slots | None = None
    """The slots of which the call, or its batch, holds one."""
    needs: Slots | None = None
    """The slots of which the call is waiting for one, while none is free."""
    actor_key: str | None = None
    """As `CallRecord.key`. A key counts as one slot, in `holds` and `needs`."""


class RemoteCaller(NamedTuple):
    """Who made a `.remote()` call. It travels with the call, as no link leads back to the caller."""

    process: str
    step: str | None
    """The step id of the call that made it, if any did."""


class Relay(NamedTuple):
    """A `.remote()` call, as the actor that is serving it knows it."""

    caller: RemoteCaller
    reference: ReferenceId | None
    """The id by which `Waits` names the call."""


class AwaitedNode(NamedTuple):
    """A node of an attempt, and the loop that is to run it."""

    method: str
    actor: str
    group: str | None


class AwaitedAttempt(NamedTuple):
    """An attempt, as its caller knows it. It is shown only if no actor reports a call of that attempt."""

    is_sent: bool
    targets: Sequence[AwaitedNode]


class ActorReport(NamedTuple):
    """Everything that one actor tells about itself."""

    state: str
    memory: int
    limits: Mapping[str | None, int]
    hubs: Sequence[str]
    """The names of the hubs of the actor's loops."""
    rank: int | None
    followers: Sequence[str]
    """On rank 0 of a mesh, the actor ids of the other ranks."""
    calls: Sequence[CallReport]
    blocked: Container[str | None]
    """The groups whose loops are blocked, as opposed to running a task that is about to await."""
    attempts: Mapping[CallKey, AwaitedAttempt]
    """The attempts that the actor's calls are waiting for, or that relay `.remote()` calls."""
    relays: Mapping[CallKey, Relay]
    keys: int | None = None
    """As `ActorRecord.keys`."""


class CounterReading(NamedTuple):
    """One actor's counters, for `Traffic`."""

    counters: dict[tuple[str, str], tuple[str, NodeCounters]]
    """Each node's method and counters, by the token of its graph's record and the node's name."""
    in_flight: Counter[str]
