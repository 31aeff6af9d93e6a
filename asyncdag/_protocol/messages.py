"""Every message that a link carries.

The first field of each is the port of its receiver within a loop. A message for a port that has gone is dropped.
Fields are what `marshal` can write, except that the last two may be any payload.
"""

from __future__ import annotations

import typing
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

from .._codec.payloads import Payload
from .addresses import Replicas

SKIP = ...
"""Travels along an edge in place of a value that will never come."""

PackedContext: TypeAlias = tuple[int, int, str, int, bytes, tuple[str, int, bytes] | None, int, int, int]
"""The fields of an `ExecutionContext`."""


# Along a graph's edges


class Put(NamedTuple):
    """An edge's one message for an attempt: a value, `SKIP`, or the start of a stream."""

    port: int
    edge: int
    cost: int
    attempt_id: int
    replicas: Replicas
    context: PackedContext | None
    """`None` for a first attempt in a scope of its own, whose id says all the rest."""
    variables: Payload
    """The propagated variables and the observer, or `None`."""
    payload: Payload

    def __repr__(self) -> str:
        return f"Put({self.port}, {self.edge}, attempt_id={self.attempt_id})"  # the context may hold a secret


class Item(NamedTuple):
    port: int
    edge: int
    cost: int
    attempt_id: int
    payload: Payload


class End(NamedTuple):
    """A stream is over."""

    port: int
    edge: int
    attempt_id: int
    ending: Payload
    """`None`, `SKIP` or a failure."""


class Ack(NamedTuple):
    """The reader has taken up, or dropped, this much of an edge's messages or of one attempt's stream."""

    port: int
    edge: int
    attempt_id: int | None
    cost: int


class Leave(NamedTuple):
    """The reader wants no more of a stream."""

    port: int
    edge: int
    attempt_id: int


# From a caller to an actor's loop


class Install(NamedTuple):
    port: int
    base: int
    site_port: int
    graph: int
    program: int
    """An awaiting graph has one for each shape."""
    owner: str
    retrying: list[int] | None
    """If the graph has retries: the executions whose outputs are still wanted."""
    plan: Payload


class Forget(NamedTuple):
    """These executions are over, so their outputs need not be kept."""

    port: int
    executions: list[int]


class Release(NamedTuple):
    """What these attempts have left with the loop will have no more readers."""

    port: int
    attempts: list[int]


class Readers(NamedTuple):
    """The pieces that want an attempt's held stream. Once that has given an item, they can only become fewer."""

    port: int
    attempt_id: int
    pieces: list[int]


class Fence(NamedTuple):
    """Follows the calls that were sent on this link before an order to stop."""

    port: int
    connection: str


# From a caller to one of its sites


class Connect(NamedTuple):
    """Make a link to a site that this one sends to."""

    port: int
    peer_port: int
    address: bytes
    """A `LoopAddress`. It is empty if that site is on the caller's loop."""

    def __repr__(self) -> str:
        return f"Connect({self.port}, {self.peer_port})"  # the address holds a secret


class Cancel(NamedTuple):
    port: int
    attempt_id: int


class Drained(NamedTuple):
    """Nothing more of a cancelled attempt is on its way."""

    port: int
    attempt_id: int


class Drop(NamedTuple):
    port: int
    for_good: bool
    """Whether the graph is closed, so that its statistics can go too."""


# From a site to its caller


class Ready(NamedTuple):
    """A site has its plan, or if `peer_port` is another's, its link to that site."""

    port: int
    site_port: int
    peer_port: int


class PeerLost(NamedTuple):
    port: int
    site_port: int
    peer_port: int


class SiteFailed(NamedTuple):
    """A site could not be installed, or cannot go on."""

    port: int
    site_port: int
    failure: Payload


class Failed(NamedTuple):
    port: int
    attempt_id: int
    failure: Payload


class Returned(NamedTuple):
    """A node raised `Return`."""

    port: int
    attempt_id: int
    payload: Payload


class Stopping(NamedTuple):
    """A site's actor is ending, and so will not finish an attempt."""

    port: int
    site_port: int
    attempt_id: int
    taken: bool
    """Whether the node had started."""
    reason: str


class Collapsing(NamedTuple):
    """From a mesh to each loop that has dialled it, just before it kills its ranks and cuts the link."""

    port: int
    begun: dict[int, tuple[int, list[int]]]
    """By the port of a site: the attempts that it may have begun, which are those up to an id, and some more."""

    def has_begun(self, site_port: int, attempt_id: int) -> bool:
        up_to, later = self.begun.get(site_port, (-1, []))
        return attempt_id <= up_to or attempt_id in later


# Between a loop and a state actor


class StateCall(NamedTuple):
    port: int
    reply_port: int
    id: int
    scope: int
    ledger: int
    key: Hashable
    """By which a later attempt's repeat is known. `None` if there can be none."""
    received: list[tuple[int, int]]
    """As in `Received`."""
    target: int
    """The object's number, or 0 for the scope itself."""
    name: str
    method: str
    attempt: int
    arguments: Payload


class Received(NamedTuple):
    """These answers have arrived, and need not be kept."""

    port: int
    reply_port: int
    answers: list[tuple[int, int]]
    """The scope and the id of each."""


class Withdraw(NamedTuple):
    port: int
    reply_port: int
    id: int
    scope: int
    may_return: bool
    """Whether a later attempt may ask again."""


class Waiting(NamedTuple):
    """A call has been read, and no answer is coming soon."""

    port: int
    id: int


class Reply(NamedTuple):
    port: int
    id: int
    succeeded: bool
    payload: Payload


class AskOwner(NamedTuple):
    """Is passed on until it reaches the process that owns some scopes, and is answered with a `Reply`."""

    port: int
    reply_port: int
    owner: str
    broken: int
    """A scope whose barriers to break, or 0 to have the state actor started."""


# Between a state actor and its journal


class Attach(NamedTuple):
    port: int
    reply_port: int
    journal: Payload
    """`None` if this life of the actor has had it."""


class Append(NamedTuple):
    port: int
    number: int
    batch: Payload


class Stored(NamedTuple):
    port: int
    number: int


class Inquire(NamedTuple):
    """Asks for the status of a scope or a ledger, now and whenever it changes."""

    port: int
    number: int


class Status(NamedTuple):
    port: int
    number: int
    broken: bool | None
    """`None` if it is closed."""


Message: TypeAlias = (
    (Put | Item | End | Ack | Leave)
    | (Install | Forget | Release | Readers | Fence | Connect | Cancel | Drained | Drop)
    | (Ready | PeerLost | SiteFailed | Failed | Returned | Stopping | Collapsing)
    | (StateCall | Received | Withdraw | Waiting | Reply | AskOwner)
    | (Attach | Append | Stored | Inquire | Status)
)

TYPES: tuple[type[Message], ...] = typing.get_args(Message)
KINDS: Mapping[type[Message], int] = {cls: kind for kind, cls in enumerate(TYPES)}

PUT, ITEM = KINDS[Put], KINDS[Item]
"""The kinds that come by the million. Making an instance of a named tuple would be a tenth of such a message's cost,
so their handlers may be given a plain tuple of the same fields, and must unpack it."""

Fields: TypeAlias = tuple[Any, ...]
"""A message's fields in order. With its kind, this is what `marshal` writes."""
