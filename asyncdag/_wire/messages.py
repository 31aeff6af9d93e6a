"""Every type of message that a link carries.

The first field of a message is the port of its receiver within the receiving loop. A message for a port that has no
receiver is dropped. Every field must be a value that `marshal` can write, except that the last two fields may be any
payload.

"The caller" is the loop that started an execution. Several messages name a partition by its port, which also identifies
the deployment and the replica.
"""

from __future__ import annotations

import typing
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from .addresses import Replicas
from .contexts import Packed
from .payloads import Payload

SKIP = ...
"""The payload that an edge carries in place of a value when its source node failed or did not run."""


# Along a graph's edges


class Put(NamedTuple):
    """The one message that an edge carries for each attempt: a value, `SKIP`, or the start of a stream."""

    port: int
    edge: int
    cost: int
    """The credit that the sender charged for this message, which the reader is to acknowledge."""
    attempt_id: int
    replicas: Replicas
    context: Packed | None
    """A packed `AttemptContext`, or `None` for `AttemptContext.implied`."""
    variables: Payload
    """The propagated context variables and the observer, encoded together, or `None` if there are neither."""
    payload: Payload

    def __repr__(self) -> str:
        return f"Put({self.port}, {self.edge}, attempt_id={self.attempt_id})"  # The context may hold a secret.


class Item(NamedTuple):
    """One item of a stream that a `Put` has started."""

    port: int
    edge: int
    cost: int
    attempt_id: int
    payload: Payload


class End(NamedTuple):
    """The end of a stream."""

    port: int
    edge: int
    attempt_id: int
    ending: Payload
    """`None` if the stream ended normally, a packed `Failure` for the reader to raise, or `SKIP` if it was cut short.
    """


class Ack(NamedTuple):
    """Returns credit to a sender, for messages that the reader has consumed or dropped."""

    port: int
    edge: int
    attempt_id: int | None
    """The attempt whose stream gets the credit, or `None` if the credit is for the edge's own window."""
    cost: int


class Leave(NamedTuple):
    """Tells a stream's producer that this reader wants no more items."""

    port: int
    edge: int
    attempt_id: int


# From a caller to an actor's loop


class Install(NamedTuple):
    """Asks a loop to run one partition of a plan. The loop answers with `Ready` or `PartitionFailed`."""

    port: int
    base: int
    """The deployment's port on the caller's loop, from which the ports of its partitions are counted."""
    partition_port: int
    graph: int
    program: int
    """The id of the plan. A graph whose function awaits has one plan for each shape of subgraph."""
    owner: str
    """The caller's process."""
    retrying: list[int] | None
    """The executions whose cached outputs the caller still wants, or `None` if the graph has no retries."""
    plan: Payload
    """The encoded `PartitionPlan`."""


class Forget(NamedTuple):
    """Tells a loop that these executions are over, so it can drop their cached outputs."""

    port: int
    executions: list[int]


class Release(NamedTuple):
    """Tells a loop that the held values and streams of these attempts will have no more readers."""

    port: int
    attempts: list[int]


class Readers(NamedTuple):
    """Lists the subgraphs that read an attempt's held stream. After the first item, the list can only shrink."""

    port: int
    attempt_id: int
    subgraphs: list[int]


class Fence(NamedTuple):
    """Marks the end of the calls that were sent on this link before a request to stop the actor.

    The request itself goes through the backend and may overtake those calls, so the actor waits for the fence.
    """

    port: int
    connection: str


# From a caller to one of its partitions


class Connect(NamedTuple):
    """Asks a partition to make a link to another partition that it sends to. The answer is `Ready` or `PeerLost`."""

    port: int
    peer_port: int
    address: bytes
    """The other partition's `LoopAddress`, which is empty if that partition is on the caller's loop."""

    def __repr__(self) -> str:
        return f"Connect({self.port}, {self.peer_port})"  # The address holds a secret.


class Cancel(NamedTuple):
    """Cancels an attempt's calls in a partition, including the calls whose inputs have yet to arrive."""

    port: int
    attempt_id: int


class Drained(NamedTuple):
    """Says that no more messages of a cancelled attempt are on their way, so the partition can forget the attempt."""

    port: int
    attempt_id: int


class Moved(NamedTuple):
    """Ends a partition's offer to give up some attempts. Those that are not listed go on where they are."""

    port: int
    offer: int
    """The number that the caller gave to the offer."""
    attempt_ids: list[int]
    """The attempts that the caller has sent to another replica, and that the partition must forget."""


class Sweep(NamedTuple):
    """A marker that follows an attempt's messages through the surviving partitions, after others have been lost.

    The caller sends one marker to each surviving partition. When a node is finished with the attempt, it forwards the
    marker along its own edges.
    """

    port: int
    attempt_id: int
    replicas: Replicas
    lost: list[int]
    """The numbers of the lost partitions."""
    cut: list[int]
    """The nodes to cancel, because a stream that they read can never end, or one that they produce will never be read.
    """
    edge: int | None
    """The edge that the marker arrives along, or `None` if it comes from the caller."""


class Drop(NamedTuple):
    """Uninstalls a partition, and cancels its calls."""

    port: int
    for_good: bool
    """Whether the graph is closed, so that the loop can discard the graph's statistics too."""


# From a partition to its caller


class Ready(NamedTuple):
    """Confirms an `Install` if `peer_port` equals `partition_port`, and otherwise confirms a `Connect`."""

    port: int
    partition_port: int
    peer_port: int


class Swept(NamedTuple):
    """Says that a `Sweep` has passed all the nodes of a partition."""

    port: int
    attempt_id: int
    partition: int
    lost: list[int]


class PeerLost(NamedTuple):
    """Says that a partition has lost its link to another partition, or could not make that link."""

    port: int
    partition_port: int
    peer_port: int


class PartitionFailed(NamedTuple):
    """Says that a partition could not be installed, or cannot continue."""

    port: int
    partition_port: int
    failure: Payload


class Failed(NamedTuple):
    """Says that a node failed in this attempt."""

    port: int
    attempt_id: int
    failure: Payload


class Returned(NamedTuple):
    """Says that a node raised `Return`, and carries the returned value."""

    port: int
    attempt_id: int
    payload: Payload


class Stopping(NamedTuple):
    """Says that a partition will not finish an attempt, because its actor is stopping."""

    port: int
    partition_port: int
    attempt_id: int
    may_have_run: bool
    """Whether the node had started."""
    reason: str


class Collapsing(NamedTuple):
    """Sent by a mesh to each loop that has dialled it, just before the mesh kills its ranks and cuts the link."""

    port: int
    begun: dict[int, tuple[int, list[int]]]
    """The attempts that the mesh may have begun, by partition port: all those up to an id, and a list of later ones."""

    def has_begun(self, partition_port: int, attempt_id: int) -> bool:
        up_to, later = self.begun.get(partition_port, (-1, []))
        return attempt_id <= up_to or attempt_id in later


# Between a loop and a state actor


class StateCall(NamedTuple):
    """A call to a remote object or to its scope. The state actor answers with a `Reply`."""

    port: int
    reply_port: int
    id: int
    scope: int
    effect: Packed | None
    """A packed `Effect` if a retry may repeat the call, and otherwise `None`."""
    resent: bool
    """Whether the call may have been sent on an earlier link."""
    received: tuple[tuple[int, int], ...]
    """Acknowledges earlier answers, which saves sending a separate `Received`."""
    target: int
    """The object's number, or 0 for the scope itself."""
    name: str
    method: str
    arguments: Payload


class Received(NamedTuple):
    """Acknowledges answers, so that the state actor can stop keeping them."""

    port: int
    reply_port: int
    answers: list[tuple[int, int]]
    """The scope and the call id of each answer."""


class Withdraw(NamedTuple):
    """Says that the caller has stopped waiting for the answer to a `StateCall`."""

    port: int
    reply_port: int
    id: int
    scope: int
    may_return: bool
    """Whether a later attempt may repeat the call."""


class Waiting(NamedTuple):
    """Says that the state actor has read a `StateCall`, but will not answer soon. This returns the call's credit."""

    port: int
    id: int


class Reply(NamedTuple):
    """The answer to a `StateCall` or an `AskOwner`. The payload is a packed `Failure` if the call did not succeed."""

    port: int
    id: int
    succeeded: bool
    payload: Payload


class AskOwner(NamedTuple):
    """A request to the process that owns some scopes, which cannot be dialled directly.

    A loop that the owner has a link to forwards the request. The answer is a `Reply`.
    """

    port: int
    reply_port: int
    owner: str
    broken: int
    """The number of a scope whose barriers the owner is to break, or 0 to have the owner start its state actor."""
    watcher: str
    """If this names a process, the owner is only to send `Introduce` to that process's state actor."""


# Between a state actor and its journal


class Attach(NamedTuple):
    """Connects a journal to its state actor. The journal sends it first on each new link."""

    port: int
    reply_port: int
    journal: Payload
    """The records to rebuild the scopes from, or `None` if this incarnation of the state actor has had them."""


class Append(NamedTuple):
    """Asks the journal to store a numbered batch of records."""

    port: int
    number: int
    batch: Payload


class Stored(NamedTuple):
    """Confirms the `Append` with this number."""

    port: int
    number: int


class Inquire(NamedTuple):
    """Subscribes to the `Status` of a scope or a ledger, which is sent at once and then whenever it changes."""

    port: int
    number: int


class Status(NamedTuple):
    """Tells a state actor whether a scope or a ledger is open."""

    port: int
    name: int | tuple[str, int]
    """The number of the scope or ledger, paired with its process unless that process owns the state actor."""
    broken: bool | None
    """Whether the scope's barriers are broken, or `None` if the scope or ledger is closed."""
    ending: Packed
    """A packed `Ending`, for a ledger that is closed."""


class Introduce(NamedTuple):
    """A process's offer to answer `Inquire` about its executions, which use the scopes of another process."""

    port: int
    reply_port: int
    process: str


# Between a keyed actor's host and the processes that may repeat its calls


class RollCall(NamedTuple):
    """Asks the process `owner` about some of its executions. A loop that the owner has a link to forwards this."""

    port: int
    reply_port: int
    owner: str
    executions: list[int]


class Roll(NamedTuple):
    """Answers a `RollCall` with a `Fate` for each execution, or with none if the owner cannot be reached."""

    port: int
    fates: bytes


Message: TypeAlias = (
    (Put | Item | End | Ack | Leave)
    | (Install | Forget | Release | Readers | Fence | Connect | Cancel | Drained | Moved | Sweep | Drop)
    | (Ready | Swept | PeerLost | PartitionFailed | Failed | Returned | Stopping | Collapsing)
    | (StateCall | Received | Withdraw | Waiting | Reply | AskOwner)
    | (Attach | Append | Stored | Inquire | Status | Introduce)
    | (RollCall | Roll)
)

TYPES: tuple[type[Message], ...] = typing.get_args(Message)
KINDS: Mapping[type[Message], int] = {cls: kind for kind, cls in enumerate(TYPES)}
"""The number that stands for each type of message on the wire."""

PUT, ITEM = KINDS[Put], KINDS[Item]
"""The kinds of message that are sent by the million.

Creating a named tuple would be a tenth of the cost of such a message. So their handlers may be given a plain tuple of
the same fields, and must unpack it rather than use attributes.
"""

Fields: TypeAlias = tuple[Any, ...]
"""A message's fields, in order. `marshal` writes these together with the message's kind."""
