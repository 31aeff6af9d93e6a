"""One execution, from its admission, through its attempts, to the end of its scope."""

from __future__ import annotations

import asyncio
import functools
import random
from collections.abc import AsyncGenerator, Sequence
from time import perf_counter
from typing import Any

from ..._actor.context import CURRENT, OPEN_SCOPE, ScopeName, aside
from ..._actor.edges import Heading
from ..._actor.propagation import Propagated
from ..._codec.failures import unsendable
from ..._codec.payloads import Payload, own_all
from ..._codec.values import encode
from ..._graph.placeholders import select
from ..._graph.retries import Verdict
from ..._graph.shapes import BINDER
from ..._observe.observers import Meter, Observer
from ..._protocol.messages import PackedContext
from ..._routing.keys import digest
from ..._transport import service
from ..deployments.attempts import Attempt
from ..deployments.deployments import InputSource
from ..deployments.endpoints import Targets
from .attempting import Attempter
from .executors import Executor

_activity, _open_scope = CURRENT.get, OPEN_SCOPE.get  # or each call would make a bound method
_JITTER = random.SystemRandom()  # the usual generator is the user's, who may have seeded it


class Execution(Attempter):
    # An execution pays for setting and testing these only if it is `detailed`.
    attempt_number = retries_spent = 0
    delivered = False
    inherited: ScopeName | None = None
    """Its scope, if that is not its own."""
    outer: ScopeName | None = None
    """As `ScopeName.outer`, if its scope is its own."""
    covered = True
    """Whether its failure breaks its scope's barriers, and its calls to remote objects are remembered."""
    propagated: Propagated = ()
    observer: Observer | None = None
    meter: Meter | None = None
    variables: Payload = None
    feeds: Sequence[Payload] | None = None
    """Its inputs, once they have been captured for attempts that start later."""

    def __init__(self, executor: Executor, targets: Targets, args: tuple[Any, ...]) -> None:
        self.executor = executor
        self.plan = executor.plan  # closing the graph replaces the executor's
        self.targets = targets
        self.args = args
        self.number = self.scope = 0
        self.admitted = False
        self.attempt = None
        self.detailed = executor.detailed

    # The three ways to use one

    async def run(self) -> Any:
        try:
            if not self.begin():
                await self.wait_for_admission()
            while True:
                attempt = self.start_attempt(self)
                await attempt.waiter
                if attempt.failure is None:
                    break
                if not await self.recover(attempt):
                    raise attempt.failure.error()
            result = self.result(attempt)
            self.end()
        except BaseException as error:
            self.fail(error)
            raise
        return result

    async def stream(self, holder: object) -> AsyncGenerator[Any, None]:
        """Yield once when started, and then the items. `holder` is kept alive meanwhile."""
        program = self.executor.program
        try:
            if not self.begin():
                await self.wait_for_admission()
            attempt = await self.send(self)
            if attempt.failure is not None and not attempt.taken:
                raise attempt.failure.error()
            yield None
            while True:
                if not attempt.waiter.done():
                    await aside(attempt.waiter, "a stream to begin")
                inbox = attempt.inbox
                while inbox is not None and (inbox.items or not attempt.concluded) and not program.closed:
                    if inbox.items:
                        self.delivered = True
                        yield inbox.take()
                    else:
                        await inbox.wait()
                self.executor.check_open()
                if attempt.failure is None:
                    break
                if not await self.recover(attempt):
                    raise attempt.failure.error()
                attempt = await self.send(self)
            last = [self.result(attempt)] if attempt.returned else []
            self.end()
        except BaseException as error:
            self.fail(error)
            raise
        for value in last:
            yield value

    async def prepare(self) -> None:
        """Run nothing, but wait until the plan is installed for the running loop."""
        try:
            if failure := (await self.send(None)).failure:
                raise failure.error()
        finally:
            self.abandon()
            self.end()

    # Starting

    def begin(self, admit: bool = True) -> bool:
        """Take in the caller's context. Return whether the execution has been admitted without a wait."""
        executor = self.executor
        scopes = executor.scopes
        self.number = self.scope = number = scopes.new_number()
        scopes.broken[number] = False
        observers = executor.observers
        if observers.meter_for is not None:
            self.meter = meter = executor.meter or observers.meter_for(executor, self.targets)
            meter.started += 1
            self.began = perf_counter()
        if _activity() or _open_scope() or executor.propagation.variables or observers.start:
            self._inherit()
        self.admitted = admitted = admit and executor.admission.try_acquire()
        return admitted

    def _inherit(self) -> None:
        executor, activity = self.executor, CURRENT.get()
        self.detailed = True
        self.inherited = scope = executor.scopes.inheritable()
        # What a node or an awaiting function starts is not covered, as that code may deal with its failure.
        binder = BINDER.get()
        self.covered = scope is None or (scope is OPEN_SCOPE.get() and not (binder and binder.owns(scope)))
        self.outer = executor.scopes.outer() if scope is None else None
        self.propagated = executor.propagation.gather(activity.propagated if activity else ())
        if executor.observers.start is not None:
            self.observer = executor.observers.start(self.plan.name, f"{service.PROCESS}-{self.number}")

    async def wait_for_admission(self) -> None:
        self.executor.check_room()
        await self.take_place()

    async def take_place(self) -> None:
        executor = self.executor
        executor.unadmitted[self.number] = "admission, as max_in_flight are in flight"
        try:
            await executor.admission.acquire()
            self.admitted = True
        finally:
            del executor.unadmitted[self.number]

    async def send(self, source: InputSource | None) -> Attempt:
        """Return an attempt once it has been sent, or once it has failed for good before that."""
        while True:
            attempt = self.start_attempt(source)
            if attempt.dequeued is not None:
                await attempt.dequeued.wait()
            if attempt.waiter.done():
                attempt.waiter.result()  # what capturing the inputs raised
            if attempt.taken or attempt.failure is None or not await self.recover(attempt):
                return attempt

    def inputs(self, attempt: Attempt) -> tuple[Heading, Sequence[Payload]]:
        """Capture what an attempt sends. It is called at the moment of sending."""
        executor = self.executor
        if not self.detailed:
            return (attempt.id, (), None, None), executor.pack(self.args)
        if executor.keeps:
            self.capture()
            self.keep_outputs(attempt)
            self.open_ledger()
        feeds = executor.pack(self.args) if self.feeds is None else self.feeds
        if (self.propagated or self.observer) and self.variables is None:
            self.capture_variables()
        context = self.context(attempt.id, self.attempt_number, self.number)
        return (attempt.id, self.replicas, context, self.variables), feeds

    def open_ledger(self) -> None:
        self.executor.scopes.broken[-self.number] = False

    def context(self, attempt_id: int, attempt: int, piece: int) -> PackedContext | None:
        if attempt_id == self.scope and not (self.inherited or self.outer or self.executor.trace):
            return None
        owner, scope, via, outer = self.inherited or (service.PROCESS, self.scope, b"", self.outer)
        ledger = -self.number if self.covered and self.executor.keeps else 0
        return self.number, attempt, owner, scope, via, outer and outer[:3], ledger, piece, self.executor.trace

    def capture(self) -> None:
        """Capture the inputs now, for attempts that start later."""
        if self.feeds is None:
            self.feeds = own_all(self.executor.pack(self.args))
            if self.propagated or self.observer:
                self.capture_variables()

    def capture_variables(self) -> None:
        around = self.observer and self.observer.around
        try:
            self.variables = encode((self.propagated, around), True)
        except Exception as error:
            names = self.executor.propagation.names(self.propagated)
            raise unsendable(f"One of the propagated variables {names}", error) from error

    # After an attempt

    async def recover(self, attempt: Attempt) -> bool:
        """Return whether a failed attempt is to be followed by another, and prepare for that."""
        failure, executor = attempt.failure, self.executor
        assert failure is not None
        self.unload()
        delay = 0.0
        if not attempt.taken and not self.delivered:
            if not self.may_go_elsewhere(attempt):
                return False
        else:
            own_scope = self.inherited is None
            verdict = executor.policy.decide(failure, self.retries_spent, own_scope=own_scope, delivered=self.delivered)
            if verdict is Verdict.GIVE_UP:
                return False
            self.retries_spent += 1
            delay = self.note_retry(self.retries_spent)
            if verdict is Verdict.RECOMPUTE:
                executor.scopes.close(self.scope)
                self.scope = executor.scopes.open()
        self.detailed = True
        self.attempt_number = len(self.cached_on)  # one for each attempt that a loop may have seen
        if self.must_drain(attempt):
            drained = self.deployment.loop.create_future()
            attempt.on_drained = functools.partial(service.wake, drained)
            await drained
        if delay:
            await self._back_off(delay)
        return True

    def note_retry(self, spent: int) -> float:
        """Return how long it is to wait."""
        if self.meter is not None:
            self.meter.retries += 1
        return self.executor.policy.delay(spent, _JITTER.random())

    async def _back_off(self, seconds: float) -> None:
        executor, closing = self.executor, asyncio.get_running_loop().create_future()
        executor.backing_off.add(closing)
        executor.unadmitted[self.number] = "its next attempt"
        try:
            executor.check_open()
            await asyncio.wait([closing], timeout=seconds)
        finally:
            executor.backing_off.discard(closing)
            del executor.unadmitted[self.number]

    # Ending. Each of these may be repeated, as an interrupt can come in the middle of one.

    def fail(self, error: BaseException) -> None:
        try:
            self.abandon()
            self.break_barriers()
            self.report(error)
        finally:
            self.end()

    def break_barriers(self) -> None:
        if self.inherited is not None and self.covered:
            self.executor.scopes.break_barriers(self.inherited.number)

    def report(self, error: BaseException | None) -> None:
        if self.meter is not None:
            meter, self.meter = self.meter, None
            meter.end(perf_counter() - self.began, error, self.admitted)
        observer, self.observer = self.observer, None
        if observer is not None:
            observer.end(error)

    def end(self) -> None:
        executor = self.executor
        executor.scopes.close(self.scope)
        if self.admitted:
            executor.admission.release()
            self.admitted = False
        if self.meter is not None:
            meter, self.meter = self.meter, None
            meter.end(perf_counter() - self.began, None, True)
        if not self.detailed:
            return
        if self.members:
            self.release_replicas()
        if self.cached_on:
            executor.scopes.close(-self.number)
            self.forget_outputs()
        if self.observer is not None:
            self.report(None)


class KeyedExecution(Execution):
    """One of a fixed graph, some of whose nodes go by keys that are constants or inputs."""

    def begin(self, admit: bool = True) -> bool:
        admitted = super().begin(admit)
        self.keys = {
            position: key
            if isinstance(key, int)
            else digest(key.filled([select(path, self.args) for _, path in key.sources]))
            for position, key in self.plan.keys.items()
        }
        return admitted
