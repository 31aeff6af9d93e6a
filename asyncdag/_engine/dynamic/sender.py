"""`Sender`, which starts a subgraph's attempts: it finds the plan for the subgraph's shape, and supplies its inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, cast

from ..._observe import timelines
from ..._plan.plan import Carries
from ..._plan.planner import MAX_AFFINITIES
from ..._plan.shapes import FlatCalls, MethodUse, RecallShape
from ..._runtime.edges import Envelope
from ..._runtime.records import MAX_SPANS
from ..._wire.contexts import ScopeName, StepRuns
from ..._wire.payloads import BufferPayload, Payload
from ..._wire.values import encode
from ..._worker.loans import Borrowers
from ..callback_waiter import CallbackWaiter
from ..deployments.attempt import Attempt, LateListener
from ..replica_choice import ReplicaChoice
from ..runner import Runner
from .early_readers import early_readers, send_again
from .executor import CachedPlan
from .held_value import HeldValue, Holder, Recall
from .scheduler import Scheduler

_NO_KEYS: Mapping[int, int | None] = MappingProxyType({})


class InputLost(Exception):
    """A subgraph cannot be sent, because a held value that it reads was lost while it waited for its route."""


class BindContext(NamedTuple):
    """What a node captures from the context of its `.bind`. All the nodes of a subgraph have the same."""

    variables: Payload = None
    """The propagated context variables, encoded."""
    scope: ScopeName | None = None
    """The scope of an enclosing `open_state` block in the function, or `None` for the execution's scope."""


class SubgraphSpec(NamedTuple):
    """Everything that is needed to send a subgraph, for the first time or again."""

    words: FlatCalls
    """The subgraph's calls and their wiring, flattened. It is the main part of the `Shape`."""
    uses: Sequence[MethodUse]
    """The method of each recalled value, and then that of each call in the order of binding."""
    constants: Sequence[Payload]
    """The encoded constant arguments of each call, in the order of binding."""
    recalls: Sequence[Recall]
    steps: StepRuns
    """Maps the nodes of the plan to the execution's step numbers."""
    bind_context: BindContext


class AttemptListener(LateListener, Protocol):
    """What a sender needs of its `Subgraph`, which cannot be imported here without a cycle."""

    def on_attempt_update(self, error: BaseException | None) -> None:
        """Called when the attempt has concluded or begun its stream, or with an `error` if it could not be sent."""

    def unblock_readers(self) -> None:
        """Enqueue the readers that were waiting to learn where the subgraph's value is held."""


class Sender:
    """Makes one subgraph's attempts, through a `Runner`, and is the source of their inputs."""

    __slots__ = (
        "_cached_plan",
        "_held",
        "_listener",
        "_scheduler",
        "_waiter",
        "for_later",
        "keys",
        "number",
        "raised",
        "runner",
        "sent_once",
        "spec",
    )

    def __init__(self, scheduler: Scheduler, number: int) -> None:
        self._scheduler = scheduler
        self.number = number
        """The subgraph's number, which is also the id of its first attempt."""
        self.spec: SubgraphSpec | None = None
        """Set when the subgraph is built, and dropped once it can no longer run again."""
        self.for_later: tuple[Carries, ...] = ()
        """The extra edges of the last node: none, or a `HOLD` and perhaps a `BACKUP` or `DIGEST`.

        Part of the `Shape`.
        """
        self.keys = _NO_KEYS
        """The digests of the routing keys that are known so far, by the index of each keyed step."""
        self.runner: Runner | None = None
        self.sent_once = False
        """Whether the current attempt is sure to be the last, so that its inputs need not be kept for another."""
        self.raised: BaseException | None = None
        """The exception that kept the latest attempt from being sent, if any."""
        self._held: HeldValue[Any] | None = None
        self._listener: AttemptListener | None = None
        self._cached_plan: CachedPlan | None = None
        self._waiter: CallbackWaiter | None = None

    @property
    def last_use(self) -> MethodUse:
        """The method of the subgraph's last node, or of a value that it recalls if it has no calls."""
        assert self.spec is not None
        return self.spec.uses[-1]

    def send(self, listener: AttemptListener, held: HeldValue[Any] | None) -> None:
        """Start an attempt. Every value that the subgraph reads must be held. `held` is the subgraph's own value.

        The runner calls `inputs` when the attempt's route is ready, which may be at once or later.
        """
        scheduler, spec = self._scheduler, self.spec
        assert spec is not None
        graph, uses, recalls = scheduler.executor, spec.uses, spec.recalls
        shape = spec.words, self.for_later, self._recall_shapes(recalls) if recalls else ()
        if (cached := graph.shapes.get(shape)) is None:
            cached = graph.add_shape(shape, uses)
        else:
            cached.used = True
        executor, targets = cached.executor, []
        for node in cached.target_nodes:
            targets.append(uses[node].target)
        pins = scheduler.pins if executor.pool_targets or graph.is_fixed_graph else None
        if (runner := self.runner) is None:
            runner = self.runner = Runner(executor, targets, self.number, pins)
        else:
            runner.switch(executor, targets, pins)
        if runner.choice is not None:
            self._guide_choice(runner.choice, cached, recalls)
        self._cached_plan, self._held, self._listener = cached, held, listener
        self._waiter = waiter = CallbackWaiter()
        waiter.callback = listener.on_attempt_update
        runner.start(self, scheduler.execution.number, waiter, scheduler.loop)

    def _guide_choice(self, choice: ReplicaChoice, cached: CachedPlan, recalls: Sequence[Recall]) -> None:
        """Tell the choice of replicas which replicas hold the recalled values, and what the routing keys are."""
        holders = [recall.held.holder for recall in recalls]
        choice.given = {position: cast(Holder, holders[index]).replica for position, index in cached.recalled}
        choice.keys = {position: self.keys[call] for position, call in cached.keyed}

    def _recall_shapes(self, recalls: Sequence[Recall]) -> tuple[RecallShape, ...]:
        """Return the part of the subgraph's shape that depends on where and how its sources are held."""
        shapes: list[RecallShape] = []
        apart = 0
        for recall in recalls:
            held, affinity = recall.held, None
            use, holder = held.use, held.holder
            assert holder is not None
            replica = holder.replica
            if replica is not None and (use.spread or use.keyed or replica is not self._scheduler.pins.of(use.target)):
                # The value may be off the execution's usual replica. Give each such recall its own affinity, while
                # there are enough, so that the shape does not depend on which replicas were picked.
                apart += 1
                affinity = apart if apart <= MAX_AFFINITIES else MAX_AFFINITIES + 1 + replica.wire_id
            shapes.append((use.key, affinity, use.streams and held.is_shared(), holder.moved))
        return tuple(shapes)

    def inputs(self, attempt: Attempt) -> tuple[Envelope, Sequence[Payload]]:
        """Return the attempt's envelope, and a payload for each of the caller's edges. Called at the moment of sending.

        Raises `InputLost` if a value that the subgraph reads is no longer held.
        """
        scheduler, cached, spec, runner = self._scheduler, self._cached_plan, self.spec, self.runner
        assert cached is not None and spec is not None and runner is not None
        execution, feeds = scheduler.execution, spec.constants
        self.sent_once = cached.sent_once
        if spec.recalls:
            feeds = [*self._recall_args(spec.recalls), *feeds]
        payloads = [*map(feeds.__getitem__, cached.feed_targets)]
        earlier = generation = ledger = 0
        if self.sent_once:
            for payload in payloads:
                if type(payload) is BufferPayload:
                    payload.sends_left = 1
        elif cached.executor.caches_outputs:
            history = runner.note_sent(attempt, execution.budget)
            earlier, generation = history.sent - 1, history.generation
            if scheduler.executor.is_fixed_graph:
                # A fixed graph's nodes count the attempts of the whole execution, and not those of one subgraph.
                earlier = max(earlier, history.round)
            elif self.number != execution.number:
                # Give the subgraph its own ledger, so that the state actor can drop its answers once it is retired.
                ledger = self.number
                cached.executor.scopes.broken.setdefault(ledger, False)
        if self._held is not None:
            self._note_holder(self._held, attempt, cached, runner)
        if scheduler.executor.trace and len(scheduler.executor.traced) < MAX_SPANS:
            recalled = [recall.held.origin for recall in spec.recalls]
            scheduler.executor.traced[self.number] = timelines.Subgraph(runner.plan, recalled)
        variables, scope = spec.bind_context
        context = execution.context(attempt.id, earlier, self.number, generation, spec.steps, scope, ledger)
        if len(spec.constants) > 1 and not scheduler.returned:
            # The function may catch one node's failure and go on, so the attempt's other nodes must not be cancelled.
            attempt.late_listener = self._listener
        return (attempt.id, attempt.route.replicas, context, variables), payloads

    def _recall_args(self, recalls: Sequence[Recall]) -> list[Payload]:
        """Return the encoded argument of each recall node, which says what to read from the holding loop."""
        for recall in recalls:
            if (holder := recall.held.holder) is None or not recall.held.is_held():
                raise InputLost
            self.sent_once &= holder.is_final
        # No recall counts as a value's last while the bind buffer has anything in it: a node that has just been dropped
        # may still have a reader there.
        may_be_last = self.sent_once and not (self._scheduler.bind_buffer.steps or self._scheduler.bind_buffer.fetches)
        recall_args = []
        for recall in recalls:
            held = recall.held
            assert held.holder is not None
            key = held.holder.key
            if held.use.streams:
                recall_args.append(encode((key, self.number)))
                continue
            recall.last = may_be_last and not held.usable and len(held.readers) == 1
            others = None if held.use.copy else Borrowers(self.number, held.far_readers())
            recall_args.append(encode((key, recall.paths, recall.last, recall.early, others)))
        return recall_args

    def _note_holder(self, held: HeldValue[Any], attempt: Attempt, cached: CachedPlan, runner: Runner) -> None:
        """Record which loop will hold the attempt's result, lease its replica, and let the waiting readers be sent."""
        placement, replica = attempt.route.placements[cached.last_partition], None
        if runner.choice is not None and (position := runner.plan.partitions[cached.last_partition].pool) is not None:
            replica = runner.choice.members[position]
            replica.leases += 1
        assert placement.link is not None and self._listener is not None
        held.holder = Holder(placement.link, runner.deployment.hub.writer, attempt.id, placement.endpoint, replica)
        held.holder.is_final = self.sent_once
        if held.readers:
            held.announce_readers()
            self._listener.unblock_readers()

    def companions(self, position: int) -> Sequence[ReplicaChoice] | None:
        """Return the choices of the readers that would be sent again if the attempt left a position's replica.

        Return `None` if the attempt must stay, because other readers expect its value there.
        """
        held, cached = self._held, self._cached_plan
        if held is None or cached is None or not held.readers:
            return ()
        if (readers := early_readers(held)) is None:
            return None if cached.plan.pools.get(cached.last_partition) == position else ()
        return [runner.choice for runner in readers.values() if runner.choice is not None]

    def before_move(self) -> None:
        """Take back the readers that `companions` has counted."""
        if self._held is not None:
            send_again(early_readers(self._held) or {})

    def after_move(self, attempt: Attempt, position: int) -> None:
        """Record where the result of an attempt that has moved will be held."""
        held, cached, runner = self._held, self._cached_plan, self.runner
        if held is None or held.holder is None or cached is None or runner is None:
            return
        if cached.plan.pools.get(cached.last_partition) == position:
            held.release(self._scheduler)
            self._note_holder(held, attempt, cached, runner)

    def stop_listening(self) -> None:
        """Ignore any further news of the current attempt."""
        if self._waiter is not None:
            self._waiter.callback = self._listener = None

    def close(self) -> None:
        """Have the loops and the state actor drop what they keep for the subgraph's retries. This is idempotent."""
        if (runner := self.runner) is not None and runner.history is not None:
            runner.close()
            if self.number != self._scheduler.execution.number:
                runner.executor.scopes.close(self.number)

    def finish(self, may_run_again: bool) -> None:
        """Release the replicas of a subgraph that has settled. Unless it `may_run_again`, drop its spec too."""
        self._cached_plan, self.raised, runner = None, None, self.runner
        if not may_run_again:
            self.spec = None
        if runner is not None and runner.pins is not None:
            if may_run_again and runner.attempt is not None and runner.attempt.blamed is not None:
                # Keep the choice: a reader's retry may yet move the failed stream to another replica.
                runner.remove_from_load()
            else:
                runner.release()
