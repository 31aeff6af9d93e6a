"""`HeldValue`, the caller's record of a result that an actor's loop keeps for later readers.

It says where the value is (`Holder`), which subgraphs read it (`Recall`), and what recovery needs to know if it is lost
(`RetryInfo`). The value itself is on the holding loop, in `_worker/held_values.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from ..._plan.shapes import FrozenPath, MethodUse
from ..._transport import service
from ..._transport.hub import current_hub
from ..._transport.link import Link
from ..._transport.sockets.write_scheduler import WriteScheduler
from ..._wire.addresses import CALLER_LOOP_PORT, LOOP_PORT
from ..._wire.messages import Readers, Release
from ..._wire.payloads import Payload, digest_of, own, size_of
from ..deployments.attempt import Attempt
from ..deployments.caller_loop import CallerLoop
from ..deployments.endpoint import Endpoint
from ..replicas import Replica
from .scheduler import Scheduler

P = TypeVar("P")
"""`Subgraph`, which cannot be imported here without a cycle."""


class Recall:
    """What one subgraph reads from one held value. It corresponds to a recall node in the reader's plan."""

    __slots__ = ("early", "held", "index", "last", "paths", "reader", "writes")

    def __init__(self, held: HeldValue[Any], reader: int, index: int, early: bool) -> None:
        self.held = held
        self.reader = reader
        """The number of the reading subgraph."""
        self.index = index
        """The position of the recall node in the reader's plan."""
        self.paths: list[FrozenPath] = []
        """The parts of the value that the reader selects. It is empty for a stream, and for a mere `after=`."""
        self.early = early
        """Whether the reader was bound before the value's own subgraph was first sent.

        Only such a reader may select from a result that does not pickle.
        """
        self.last = False
        """Whether the reader was sent as the value's last, so that the loop drops the value once it has been read."""
        self.writes = False
        """Whether a node of the reader may get a `copy=False` object itself, and mutate it."""

    @property
    def brings_data(self) -> bool:
        """Whether the reader takes any data, as opposed to only being ordered after the source."""
        return bool(self.paths) or self.held.use.streams

    @property
    def consumes(self) -> bool:
        """Whether reading uses the value up, so that another attempt at the reader needs the value to be made again."""
        return self.writes or self.held.use.streams


class Holder:
    """The loop that holds a value, or that will hold it once its node has finished."""

    __slots__ = ("endpoint", "is_final", "key", "link", "moved", "replica", "writer")

    def __init__(
        self, link: Link, writer: WriteScheduler, key: int, endpoint: Endpoint | None, replica: Replica | None
    ) -> None:
        self.link = link
        self.writer = writer
        self.key = key
        """What the loop knows the value by: normally the id of the attempt that makes it."""
        self.endpoint = endpoint
        self.replica = replica
        """The replica, if the loop is in a pool. The holder has a lease on it."""
        self.is_final = False
        """Whether the value will not move to another loop: its node has finished, or is sure not to be sent again."""
        self.moved = False
        """Whether this is the caller's own loop, which holds a backup in place of a value that was lost."""

    @property
    def port(self) -> int:
        """The port that messages about the held value are addressed to."""
        return LOOP_PORT if self.link.address else CALLER_LOOP_PORT


class RetryInfo:
    """What recovery needs to know of a held value, so that an execution never mixes two results of its node.

    A value's *lineage* is the chain of finished subgraphs that would have to run again to remake it. Keeping those
    takes memory, so a lineage ends at a value that has a backup, and is cut if it grows too long.
    """

    __slots__ = ("backup", "depth", "digest", "exposed", "lineage_cut", "mutated", "size", "verifying")

    def __init__(self) -> None:
        self.backup: tuple[Payload] | None = None
        """The caller's copy, which replaces the value if that is lost.

        It is in a tuple, as `None` is a valid payload.
        """
        self.digest: Payload = None
        """A digest of the result, if there is one, to compare with the result of a rerun."""
        self.verifying = False
        """Whether the node is running again, and readers must wait until its new result is checked against `digest`."""
        self.exposed = False
        """Whether the result is irrevocable, because the function or a subgraph that cannot run again has used it."""
        self.mutated = False
        """Whether a finished reader may have mutated the `copy=False` object."""
        self.lineage_cut = False
        """Whether the value cannot be made again, because its lineage was dropped although it can have no backup."""
        self.size = 0
        """The size of the value in bytes. If it can have no backup, the size of the inputs that would remake it."""
        self.depth = 0
        """The length of the lineage: how many nodes would have to run in sequence to remake the value from backups."""


class HeldValue(Generic[P]):
    """The result of a subgraph's last node, for as long as other subgraphs read it or may come to read it."""

    __slots__ = (
        "dependants",
        "far",
        "handled_errors",
        "holder",
        "origin",
        "readers",
        "retry_info",
        "streams_read",
        "usable",
        "use",
    )

    def __init__(self, use: MethodUse) -> None:
        self.use = use
        self.usable = False
        """Whether the function still refers to the node, and so can await it or bind more readers."""
        self.readers: dict[P, Recall] = {}
        """The subgraphs that read the value, and have not settled."""
        self.dependants: dict[P, Recall] = {}
        """With retries: the readers that have succeeded, and would need the value if they had to run again."""
        self.far: dict[P, Recall] = {}
        """With `copy=False`: the readers and dependants that may be on other loops, and so need copies."""
        self.holder: Holder | None = None
        """`None` until the value's subgraph has been sent, and again once the value has been released."""
        self.retry_info = RetryInfo()
        self.origin = 0, 0
        """The numbers of the subgraph and of the node that make the value, for traces."""
        self.streams_read: Sequence[HeldValue[P]] = ()
        """If the value is a stream: the held streams that its own subgraph reads."""
        if use.streams:
            self.handled_errors: set[str] = set()
            """The summaries of the handled failures of the stream's readers. One may be the stream's own exception."""

    def is_held(self) -> bool:
        """Return whether a reader can be sent now, as the value is, or will be, on a loop that can still be reached."""
        if (holder := self.holder) is None or not (link := holder.link).open or self.retry_info.verifying:
            return False
        return holder.endpoint is None or link.address is None or not holder.endpoint.has_outlived(link.address)

    def far_readers(self) -> list[tuple[int, list[FrozenPath]]]:
        """Return the number of each unsettled reader in `far`, with the parts of the value that it selects."""
        return [(recall.reader, recall.paths) for reader, recall in self.far.items() if reader in self.readers]

    def is_shared(self) -> bool:
        """Return whether this stream, or any stream that it is made from, has several readers."""
        streams = [self]
        while streams:
            if len((stream := streams.pop()).readers) > 1:
                return True
            streams += stream.streams_read
        return False

    def announce_readers(self) -> None:
        """If the value is a stream, tell the holding loop which subgraphs read it."""
        if self.use.streams and (holder := self.holder) is not None:
            holder.link.send_now(Readers(holder.port, holder.key, [one.reader for one in self.readers.values()]))

    def remove_reader(self, reader: P, *, succeeded: bool, may_run_again: bool) -> None:
        """Note that a reader has settled. If it `may_run_again`, it becomes a dependant."""
        recall = self.readers.pop(reader)
        self.announce_readers()
        if may_run_again:
            self.dependants[reader] = recall
        elif self.far:
            self.far.pop(reader, None)
        if recall.writes:
            self.retry_info.mutated, self.retry_info.digest = True, None
        if succeeded and recall.last:
            self.forget_holder()

    def expose(self, payload: Payload, retries: bool) -> None:
        """Make a result that has reached the caller in full its node's final result, and back it up if possible."""
        retry_info = self.retry_info
        retry_info.exposed = True
        if not self.use.copy:
            # The readers share one object, which a copy could not stand in for.
            retry_info.digest = digest_of(payload) if retries and not retry_info.mutated else None
        else:
            self.back_up(payload)

    def back_up(self, payload: Payload) -> None:
        """Keep a copy in the caller, if anything can still need it.

        A retry may replace it until the value is exposed.
        """
        retry_info = self.retry_info
        if self.use.copy and retry_info.backup is None and (self.usable or self.readers or self.dependants):
            retry_info.backup, retry_info.depth, retry_info.size = (own(payload),), 0, size_of(payload)

    def move_to_caller(self, scheduler: Scheduler) -> None:
        """Hold the backup on the caller's own loop, where readers then recall it."""
        assert self.retry_info.backup is not None
        self.release(scheduler)
        key, (payload,) = scheduler.executor.scopes.new_number(), self.retry_info.backup
        hub = current_hub()
        self.holder = Holder(hub.resident(CallerLoop).hold(key, payload), hub.writer, key, None, None)
        self.holder.moved = self.holder.is_final = True

    def forget_holder(self) -> Holder | None:
        """Forget where the value is, and release any lease on its replica. Return the former holder."""
        holder, self.holder = self.holder, None
        if holder is not None and holder.replica is not None:
            holder.replica.release_lease()
        return holder

    def release(self, scheduler: Scheduler, attempts: Sequence[Attempt | None] = ()) -> None:
        """Tell the holding loop to drop the value, once the `attempts` that may store or read it have drained."""
        if (holder := self.forget_holder()) is None or not holder.link.open:
            return
        message = Release(holder.port, [holder.key])
        if in_flight := [attempt for attempt in attempts if attempt is not None and attempt.in_flight]:
            # Send in the loop's next iteration. If an attempt drains because its deployment is closing, the message
            # that cancels the attempt has to go first.
            _after_all(in_flight, functools.partial(service.post, scheduler.loop, holder.link.send_now, message))
        else:
            holder.link.send(message)
            scheduler.writer = holder.writer


def _after_all(attempts: list[Attempt], callback: Callable[[], object]) -> None:
    """Call `callback` once all the attempts have drained."""
    while attempts:
        if (attempt := attempts.pop()).in_flight:
            attempt.when_drained(functools.partial(_after_all, attempts, callback))
            return
    callback()
