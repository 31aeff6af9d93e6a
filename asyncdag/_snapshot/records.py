"""The frozen records that make up a `Snapshot`. `asyncdag --json` prints the same fields."""

from __future__ import annotations

from dataclasses import dataclass

from .._plan.ranks import rank_name


@dataclass(frozen=True)
class Frame:
    """One frame of a call's stack. It is a frozen record."""

    file: str
    line: int
    function: str
    source: str
    """The text of the line, or `""` if the actor's machine does not have the file."""


@dataclass(frozen=True)
class LoopRecord:
    """The load on one of an actor's loops, in `ActorRecord.loops`. It is a frozen record."""

    group: str | None
    """The concurrency group, or `None` for the default loop."""
    limit: int
    """How many calls may run on the loop at once."""
    running: int
    """How many calls are running their own code, or awaiting something in it."""
    waiting: int
    """How many calls asyncdag is holding back, as for a slot, an input or a stream's reader."""


@dataclass(frozen=True)
class ActorRecord:
    """An actor, a pool's replica or a mesh's rank, in `Snapshot.actors`. It is a frozen record."""

    id: str
    """The actor's id, which on Ray is the one that Ray's own tools show."""
    class_name: str
    name: str | None
    """The name that the option `name` gave it."""
    rank: int | None
    """Its rank, if it belongs to a mesh and has answered."""
    state: str
    """One of `"unplaced"`, `"starting"`, `"running"`, `"stopping"` and `"not answering"`."""
    reason: str | None
    """Why the actor is unplaced or not answering. The text is for people, and may change."""
    node: str | None
    """The id of its Ray node. This and the next two fields are `None` until the actor has a process."""
    host: str | None
    """The IP address of that node."""
    pid: int | None
    restarts: int
    memory: int | None
    """The resident size of its process, in bytes, if it has answered."""
    loops: tuple[LoopRecord, ...]
    """Its loops, if it has answered."""
    pools: tuple[str, ...]
    """The id of each pool in which it, or its mesh, is a serving replica. A change shows within about a second."""
    keys: int | None = None
    """If it is a host of keyed actors and has answered, how many keys it has in memory."""

    def __str__(self) -> str:
        kind = self.class_name if self.rank is None else rank_name(self.class_name, self.rank)
        return kind + (f" {self.name!r}" if self.name else "") + (f" (pid {self.pid})" if self.pid else "")


@dataclass(frozen=True)
class CallRecord:
    """A call in flight, in `Snapshot.calls`. It is a frozen record.

    Other code that can hold calls up has such a record too: an `__init__` or a `lifespan` that the actor is starting
    in, and a background task that is holding its loop.
    """

    id: str
    """A name that stays the same from one snapshot to the next."""
    method: str
    """The class and the method, such as `Model.embed`."""
    actor: str
    """The `id` of the actor that runs the call."""
    group: str | None
    """The concurrency group, or `None` for the default loop."""
    state: str
    """What the call is doing, as in `PendingNode.state`. The text is for people, and may change."""
    age: float | None
    """The seconds since the call had all its inputs, or `None` if it does not have them yet."""
    caller: str | None
    """The actor or the process that made the call. The text is for people, and may change."""
    file: str | None
    """The file of the innermost frame that is your code and not a library's, or `None` if there is no such frame."""
    line: int | None
    """The line that this frame has reached."""
    function: str | None
    """The name of this frame's function."""
    source: str | None
    """The text of that line."""
    stack: tuple[Frame, ...]
    """All the frames from the method inwards."""
    waits_for: tuple[str, ...]
    """The `id` of each call that this one has made, and is waiting for."""
    behind: str | None
    """The `id` of the call that blocks this call's loop, or of the oldest that has a slot or a key which it needs."""
    deadlocked: bool
    """Whether the call is on a cycle of waits through full loops, so that only a cancellation can end it."""
    key: str | None = None
    """For a call of a keyed actor, the `repr` of its key, which may be cut short."""
