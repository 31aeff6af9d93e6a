"""The facts about an execution that travel with its messages: its scope, its attempt, and what may retry it.

`marshal` cannot write a named tuple, so each of these classes travels as a plain tuple of the same fields.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias

from .addresses import LoopAddress

Packed: TypeAlias = tuple[Any, ...]
"""One of this module's named tuples, converted to plain tuples for `marshal`."""

StepRuns: TypeAlias = tuple[tuple[int, int], ...]
"""Maps the nodes of a plan to their step numbers in the execution.

A run is a range of nodes over which the node number and the step number both count up. Each pair holds a run's first
node and first step, and the last run comes first. For a node before all the runs, the step number is the node number.
That is so for every node of a fixed graph.
"""


class ScopeName(NamedTuple):
    """Identifies a scope, and says how to reach the process that owns it."""

    owner: str
    """The process that opened the scope."""
    number: int
    via: LoopAddress = LoopAddress()
    """A loop that the owner has a link to. The owner can be asked through this loop to start its state actor."""
    outer: ScopeName | None = None
    """For work begun by a task that has outlived its call: the call's scope, which is used for as long as it is open.
    """

    @property
    def identity(self) -> tuple[str, int]:
        """A key for the scope. Two names of one scope have the same key, even if their `via` or `outer` differs."""
        return self.owner, self.number

    def pack(self) -> Packed:
        return self.owner, self.number, self.via, self.outer and self.outer._replace(outer=None).pack()

    @classmethod
    def unpack(cls, packed: Packed) -> ScopeName:
        owner, number, via, outer = packed
        return cls(owner, number, LoopAddress(via), outer and cls.unpack(outer))


class Retrier(NamedTuple):
    """An enclosing execution that has retries, and so may repeat its nodes' work and any work that they start."""

    owner: str
    """The process that runs the execution."""
    execution: int
    attempt: int
    via: bytes = b""
    """The `LoopAddress` of a loop that the owner has a link to."""


def _pack_retriers(retriers: tuple[Retrier, ...]) -> Packed:
    return tuple(map(tuple, retriers))


def _unpack_retriers(packed: Packed) -> tuple[Retrier, ...]:
    return tuple(map(Retrier._make, packed))


class Ending(NamedTuple):
    """What the owner remembers about a retrier that has ended."""

    last_attempt: int | None
    """The number of the retrier's last attempt, or `None` if the owner has forgotten it."""
    had_effects: bool = False
    """For a retrier that was retried: whether a state actor had a call from the retrier before it ended."""


class BatchItem(NamedTuple):
    """Records that a batch is doing the work of an item that may be retried.

    A batch has no stable step id, because its items are grouped by chance. So before a batch calls a remote object, it
    has the state actor store the batch's nonce under each item's step id. A second batch for the same item is then
    refused.
    """

    nonce: str
    """The random id of the batch."""
    step: str
    """The step id of the item."""
    retriers: tuple[Retrier, ...]
    """The executions that may retry the item."""


KeyHolder: TypeAlias = tuple[str, bytes, str]
"""A call that holds a keyed actor's key: the name of its host, the key's canonical bytes, and the call's id. The id
may be followed by a mark of the call's task that has started the nested work."""

IN_A_BATCH = "batch"
"""In place of `Ancestry.run`, for the work of a batch that has items from durable runs."""


class Ancestry(NamedTuple):
    """What an execution inherits from the node, the batch or the awaiting function that started it."""

    identity: str
    """The prefix of the execution's step ids. It is the same each time that the code which starts the execution runs.
    """
    retriers: tuple[Retrier, ...] = ()
    """The enclosing executions that have retries, outermost first."""
    batch_items: tuple[BatchItem, ...] = ()
    """The retryable items of all the batches that the execution is nested in."""
    run: str = ""
    """The innermost durable run that the execution is nested in, which may repeat it after a crash: the run's key, a
    space, and the lease under which the run has started the work."""
    key_holders: tuple[KeyHolder, ...] = ()
    """The innermost call of a keyed actor that the execution is nested in. A batch has one for each such item. The
    streams of keyed actors whose readers have started the work are here too."""

    @property
    def is_repeat(self) -> bool:
        """Whether an earlier attempt may have done the same work."""
        chains = self.retriers, *[batch_item.retriers for batch_item in self.batch_items]
        return any(retrier.attempt for chain in chains for retrier in chain)

    @staticmethod
    def has_retriers(packed: Packed) -> bool:
        """Return whether a retry may repeat the work of a packed ancestry, without the cost of unpacking it."""
        _, retriers, batch_items, _, _ = packed
        return bool(retriers or batch_items)

    def pack(self) -> Packed:
        if not (self.retriers or self.batch_items):
            return self[:]
        batch_items = [(nonce, step, _pack_retriers(retriers)) for nonce, step, retriers in self.batch_items]
        return self.identity, _pack_retriers(self.retriers), tuple(batch_items), self.run, self.key_holders

    @classmethod
    def unpack(cls, packed: Packed) -> Ancestry:
        identity, retriers, packed_items, run, key_holders = packed
        if not (retriers or packed_items):
            return cls._make(packed)
        batch_items = [BatchItem(nonce, step, _unpack_retriers(chain)) for nonce, step, chain in packed_items]
        return cls(identity, _unpack_retriers(retriers), tuple(batch_items), run, key_holders)


class Effect(NamedTuple):
    """Accompanies a call to a remote object that a retry may repeat, so that the call takes effect only once."""

    key: Hashable
    """The idempotency key, by which the state actor recognises a repeat of the call."""
    step: str
    """The calling node's step id, by which the state actor fences off late calls from earlier attempts."""
    retriers: tuple[Retrier, ...]

    def pack(self) -> Packed:
        return self.key, self.step, _pack_retriers(self.retriers)

    @classmethod
    def unpack(cls, packed: Packed) -> Effect:
        key, step, retriers = packed
        return cls(key, step, _unpack_retriers(retriers))


class AttemptContext(NamedTuple):
    """What a node needs to know about the attempt that it runs in. It travels in `Put.context`."""

    execution: int
    attempt: int
    """The attempt number, which is 0 for the first attempt."""
    subgraph: int
    """The key under which attempts share cached outputs: the subgraph's number, or a fixed graph's execution number."""
    ledger: int
    """The number of the ledger in which a state actor records these attempts' calls: the execution's or subgraph's."""
    generation: int
    """Outputs that were cached in an earlier generation are out of date, so their nodes run again."""
    steps: StepRuns
    scope: Packed | None
    """A `ScopeName`, or `None` for the execution's own first scope, which has the same number as the execution."""
    ancestry: Packed | None
    """An `Ancestry`, or `None` if the execution inherits nothing."""
    trace: int
    """The id of the trace that collects this attempt's timings, or 0 if there is none."""

    @classmethod
    def implied(cls, attempt_id: int) -> AttemptContext:
        """Return the context of a `Put` that carries none: a first attempt, in a scope of its own."""
        return tuple.__new__(cls, (attempt_id, 0, attempt_id, attempt_id, 0, (), None, None, 0))

    def scope_name(self, owner: str) -> ScopeName:
        """Return the attempt's scope. `owner` is the process that runs the execution."""
        return ScopeName(owner, self.execution) if self.scope is None else ScopeName.unpack(self.scope)

    def step_of(self, node: int) -> int:
        """Return the step number, within the execution, of a node of the attempt's plan."""
        return next((step + node - first for first, step in self.steps if first <= node), node)


ATTEMPT, ANCESTRY, TRACE = map(AttemptContext._fields.index, ("attempt", "ancestry", "trace"))
"""The positions of the fields that a call reads without unpacking its context."""
