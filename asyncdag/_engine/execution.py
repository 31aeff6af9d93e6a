"""`Execution`, the state that every driver keeps for one execution, and what an execution inherits from its starter."""

from __future__ import annotations

from time import perf_counter
from typing import NamedTuple

from .._observe.meters import GraphMeter
from .._observe.observers import Observer
from .._plan.shapes import BINDER
from .._runtime.context import CURRENT, KEYED_STREAMS, OPEN_SCOPE
from .._runtime.propagation import Propagated
from .._runtime.steps import Parent
from .._runtime.threads import THREAD_PARENT
from .._transport import service
from .._wire.addresses import LoopAddress
from .._wire.contexts import Ancestry, Packed, ScopeName, StepRuns
from .._wire.failures import unsendable
from .._wire.payloads import Payload
from .._wire.values import encode
from .deployments.endpoint import Callee, Targets
from .executor import Executor
from .key_holders import add_open_streams, mark_starting_task
from .recovery import FailureReport, RetryVerdict
from .retry_budget import RetryBudget
from .scopes import Scopes

_activity, _open_scope = CURRENT.get, OPEN_SCOPE.get  # Bound once, to save making a bound method at each call.
_thread_parent, _keyed_streams = THREAD_PARENT.get, KEYED_STREAMS.get
_new_tuple = tuple.__new__  # Faster than a named tuple's own `__new__`, which is written in Python.
_HERE = LoopAddress()
"""The empty `ScopeName.via`, for a scope that this process owns."""


def current_parent() -> Parent | None:
    """Return the source of step ids for work that the running code starts: its awaiting function, node or batch.

    A task that has outlived its node or batch has no parent, unless a retry may start the task again. A plain thread
    has the parent of the node or batch that started it, on the same condition.
    """
    parent: Parent | None = binder.as_parent() if (binder := BINDER.get()) else None
    if parent is not None:
        return parent
    if (activity := CURRENT.get()) is None:
        return THREAD_PARENT.get()
    parent = activity.as_parent()
    if parent is None or activity.task is not None:
        return parent
    return parent if parent.may_be_repeated else None


def name_after_parent(made: Callee) -> None:
    """If a node is making this actor or pool, give it an alias that is the same at each of the node's attempts.

    Each attempt makes a different actor, but the calls to that actor must have the same step ids every time.
    """
    if (parent := current_parent()) is not None:
        made.alias = parent.name_child(f"new {made.spec.name}")


class Inheritance(NamedTuple):
    """What an execution takes from the node, awaiting function or `open_state` block that starts it."""

    scope: ScopeName | None
    """The scope that the execution shares, or `None` if it gets a scope of its own."""
    outer: ScopeName | None
    """If the execution gets a scope of its own: that scope's `ScopeName.outer`."""
    ancestry: Ancestry | None
    """The execution's identity in step ids, and the enclosing executions that may retry it."""
    breaks_barriers: bool = False
    """Whether a failure of the execution breaks the barriers of the shared scope."""

    @classmethod
    def here(cls, scopes: Scopes, target: str) -> Inheritance | None:
        """Return what an execution that the running code starts on `target` inherits, or `None` if that is nothing."""
        scope, binder, parent = scopes.inheritable(), BINDER.get(), current_parent()
        outer = scopes.outer() if scope is None else None
        if scope is None and outer is None and parent is None:
            return None
        # Only the barriers of a block's scope are broken. A node or an awaiting function may catch the failure of an
        # execution that it starts, so the barriers of its own scope are left alone.
        in_block = scope is not None and scope is OPEN_SCOPE.get() and not (binder and binder.owns(scope))
        ancestry = mark_starting_task(parent.start_child(target)) if parent else None
        return cls(scope, outer, ancestry, in_block)


class Execution:
    """The state of one execution that lasts through all of its attempts, whichever driver runs it.

    That is its place among `max_in_flight`, its scope, its identity in step ids, its retry budget and its observers. A
    driver calls `begin`, then `judge_failure` and `pause` after each failed attempt, and finally `end`.

    A *step id* names a node's work in the same way at every attempt. A *ledger* is where the state actor keeps its
    answers to an execution's calls, so that a retry has no second effect.
    """

    __slots__ = (
        "_packed",
        "admitted",
        "began",
        "budget",
        "executor",
        "inherited",
        "is_plain",
        "meter",
        "number",
        "observer",
        "propagated",
        "scope",
    )

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.number = self.scope = 0
        """The numbers of the execution and of its own scope. They are equal until a recompute opens a new scope."""
        self.admitted = False
        """Whether the execution holds a place in its graph's `Admission`."""
        self.began = 0.0
        self.is_plain = False
        """Whether `begin` found nothing to inherit, propagate or observe, which allows a fast path for the envelope."""
        self._packed: tuple[Packed, Packed | None] | None = None
        """The scope's name and the ancestry in their wire form, cached by the first attempt that needs them."""
        self.inherited: Inheritance | None = None
        self.propagated: Propagated = ()
        self.budget: RetryBudget | None = None
        """Made only when first needed, which is usually at the first failure."""
        self.observer: Observer | None = None
        self.meter: GraphMeter | None = None

    # Starting

    def begin(self, targets: Targets, admit: bool = True) -> bool:
        """Number the execution, open its scope, and capture the caller's context.

        With `admit`, also take a place if one is free, and return whether one was. Without a place, the execution must
        wait for admission before it makes an attempt.
        """
        executor = self.executor
        scopes = executor.scopes
        self.number = self.scope = number = scopes.new_number()
        scopes.broken[number] = False  # This opens the scope, as `Scopes.open` would, without the cost of a call.
        observers = executor.observers
        if observers.meter_for is not None:
            self.meter = executor.meter or observers.meter_for(executor, targets)
            self.meter.started += 1
            self.began = perf_counter()
        is_nested = _activity() or _open_scope() or _thread_parent() or _keyed_streams()
        self.is_plain = not (is_nested or executor.propagation.variables or observers.start)
        if not self.is_plain:
            self._inherit()
        self.admitted = admitted = admit and executor.admission.try_acquire()
        return admitted

    def _inherit(self) -> None:
        executor, activity = self.executor, _activity()
        if activity or _open_scope() or _thread_parent():
            self.inherited = Inheritance.here(executor.scopes, executor.target_name)
        if _keyed_streams() and (ancestry := add_open_streams(self.inherited and self.inherited.ancestry, self.number)):
            self.inherited = (self.inherited or Inheritance(None, None, None))._replace(ancestry=ancestry)
        self.propagated = executor.propagation.gather(activity.propagated if activity else ())
        if executor.observers.start is not None:
            self.observer = executor.observers.start(executor.plan.name, f"{service.PROCESS}-{self.number}")

    async def wait_for_admission(self, *, sheds: bool) -> None:
        """Wait for a place. With `sheds`, raise `OverloadedError` if `max_waiting` executions are waiting already."""
        admission, binder = self.executor.admission, BINDER.get()
        if binder is not None and binder.is_within(admission):
            # This execution is nested in another of the same graph, which holds a place and waits for this one. So the
            # graph must neither delay it nor refuse it.
            admission.overdraw()
        else:
            admission.check_can_wait(sheds=sheds)
            await admission.wait_for_place(self.number)
        self.admitted = True

    # What the attempts carry in their envelopes

    @property
    def has_own_scope(self) -> bool:
        return self.inherited is None or self.inherited.scope is None

    def scope_name(self) -> ScopeName:
        if (inherited := self.inherited) is None:
            return _new_tuple(ScopeName, (service.PROCESS, self.scope, _HERE, None))
        return inherited.scope or ScopeName(service.PROCESS, self.scope, outer=inherited.outer)

    def context(
        self,
        attempt_id: int,
        attempt_index: int,
        subgraph: int,
        generation: int,
        steps: StepRuns = (),
        scope: ScopeName | None = None,
        ledger: int = 0,
    ) -> Packed | None:
        """Return the packed `AttemptContext` of an attempt, or `None` if `AttemptContext.implied` gives the same.

        `attempt_id` only decides whether the context is implied. `attempt_index` is that class's `attempt`, and the
        later arguments are its fields of the same names. A subgraph may pass a `scope` and a `ledger` that differ from
        the execution's. If the attempt is a retry, this also records it with `Scopes.note_retry`.
        """
        inherited, trace = self.inherited, self.executor.trace
        if attempt_id == self.scope and inherited is None and not (trace or steps or scope or attempt_index):
            return None
        packed = ancestry = None
        if inherited is not None or self.scope != self.number:
            packed, ancestry = self._packed or self._pack()
        if scope is not None:
            packed = scope.pack()
        ledger = ledger or self.number
        if attempt_index:
            self.executor.scopes.note_retry(ledger, attempt_index)
        return self.number, attempt_index, subgraph, ledger, generation, steps, packed, ancestry, trace

    def _pack(self) -> tuple[Packed, Packed | None]:
        ancestry = self.inherited and self.inherited.ancestry
        self._packed = self.scope_name().pack(), ancestry.pack() if ancestry else None
        return self._packed

    def capture_variables(self, propagated: Propagated) -> Payload:
        """Encode the propagated variables and the observer's hook for an attempt's envelope."""
        try:
            return encode((propagated, self.observer and self.observer.around), True)
        except Exception as error:
            names = self.executor.propagation.names(propagated)
            raise unsendable(f"One of the propagated variables {names}", error) from error

    # After a failure

    def judge_failure(self, failure_report: FailureReport, *, can_start_over: bool) -> RetryVerdict:
        """Decide what follows a failure, and charge any retry to the budget.

        `can_start_over` says whether the driver is able to run the execution again from its inputs. If the verdict is
        `RECOMPUTE`, the execution has a new scope when this returns.
        """
        self.budget = self.budget or RetryBudget(self.executor.policy)
        verdict = self.budget.judge_failure(failure_report, own_scope=can_start_over and self.has_own_scope)
        if self.meter is not None and verdict in (RetryVerdict.REPLAY, RetryVerdict.RECOMPUTE):
            self.meter.retries += 1
        if verdict is RetryVerdict.RECOMPUTE:
            scopes = self.executor.scopes
            if self.scope != self.number:  # The first scope stays open, because its number also names the ledger.
                scopes.close(self.scope)
            self.scope, self._packed = scopes.open(), None
        return verdict

    @property
    def must_pause(self) -> bool:
        """Whether `pause` has anything to wait for: a backoff, or admission from a quarantine."""
        suspect = self.budget and self.budget.suspect
        return bool(self.executor.policy.backoff or (suspect and not suspect.admitted.done()))

    async def pause(self) -> None:
        """Before a retry: back off, and if the execution is a suspect, wait until the quarantine admits it."""
        budget, admission = self.budget, self.executor.admission
        assert budget is not None
        if delay := budget.delay():
            await admission.pause(self.number, delay, None)
        while (suspect := budget.suspect) and not suspect.admitted.done() and not self.executor.closed:
            await admission.pause(self.number, None, suspect.admitted)

    # Ending. Each of these methods is idempotent, because a signal handler can raise in the middle of one.

    def break_barriers(self) -> None:
        """After a failure: break the barriers of the shared scope, if `Inheritance.breaks_barriers` says so."""
        if (inherited := self.inherited) is not None and inherited.scope and inherited.breaks_barriers:
            self.executor.scopes.break_barriers(inherited.scope.number)

    def report(self, error: BaseException | None) -> None:
        """Tell the meter and the observer how the execution ended."""
        if self.meter is not None:
            meter, self.meter = self.meter, None
            meter.end(perf_counter() - self.began, error, self.admitted)
        if self.observer is not None:
            observer, self.observer = self.observer, None
            observer.end(error)

    def detach_reporting(self) -> Execution | None:
        """Move the meter and the observer to a new `Execution`, and return it. Return `None` if there is neither.

        Another thread may end a sequential execution, but the caller's loop reports the outcome, through this object.
        """
        if self.meter is None and self.observer is None:
            return None
        reporting = Execution(self.executor)
        reporting.meter, reporting.observer = self.meter, self.observer
        reporting.began, reporting.admitted = self.began, self.admitted
        self.meter = self.observer = None
        return reporting

    def end(self, error: BaseException | None = None) -> None:
        """Report the outcome, close the execution's scopes, and give back its place and any place in a quarantine."""
        executor = self.executor
        try:
            if error is not None:
                self.break_barriers()
            if self.meter is not None or self.observer is not None:
                self.report(error)
        finally:
            executor.scopes.close(self.number)
            if self.admitted:
                executor.admission.release()
                self.admitted = False
            if self.budget is not None:
                executor.scopes.close(self.scope)
                self.budget.close()
