"""The driver of a sequential graph, whose executions keep the order in which they began.

The attempts belong to the *guest loop*, a loop of the library's. Using one loop gives a single order for all of this
process's loops, and lets an execution outlast the loop that began it. To save a switch of threads, a caller sends its
own attempt as a *host* of the guest loop (see `_transport/guest_loop.py`), provided that no execution is ahead of it
and the route is open. Otherwise the execution joins a line, which the guest loop works through.

Inputs are pickled and results are unpickled on the caller's own loop, so that they hold up no other graph.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
from collections import deque
from typing import Any

from ..._runtime.limiter import Limiter
from ..._transport import service
from ..._transport.host import Host
from ..._transport.hub import current_hub
from ..._wire.credit import EDGE_WINDOW, MESSAGE_COST, SendWindow
from ..._wire.failures import SHUT_DOWN, Failure
from ..._wire.payloads import size_of
from ..callback_waiter import SILENT, CallbackWaiter
from ..deployments.attempt import Attempt
from ..deployments.deployment import Deployment
from ..deployments.endpoint import Targets, check_alive
from ..execution import Execution
from ..executor import Executor
from ..work_ids import name_by_work
from .driver import FixedDriver


class GraphSequencer:
    """Keeps the executions of one sequential graph in order. All of the graph's drivers share it."""

    def __init__(self) -> None:
        self.entering = Limiter(1)
        """Held by one execution at a time, from before its admission until it is sent or in the line. Otherwise a new
        execution could overtake one that has been admitted but whose task has yet to wake."""
        self.line: deque[SequentialDriver] = deque()
        """The executions that have been admitted and could not be sent at once, oldest first."""
        self.unsent = SendWindow(EDGE_WINDOW)
        """Counts the inputs of the executions in the line. While the window is full, new executions wait."""
        self.lock = threading.Lock()
        """Guards `line`, `unsent` and `has_credit` between the callers' threads and the guest loop's."""
        self.has_credit: concurrent.futures.Future[None] = concurrent.futures.Future()
        """Replaced whenever `unsent` fills up, and done once that window has credit again."""
        self.deployment: Deployment | None = None
        """Where attempts are sent. It is replaced only after it has closed, so no execution overtakes an earlier
        one."""
        self._is_working = False

    async def work_through_line(self) -> None:
        """On the guest loop: send the executions that are in the line, unless another task is doing so."""
        if self._is_working:
            return
        self._is_working = True
        try:
            while self.line:
                await self.line[0].send_when_possible()
                self._take_first()
        except asyncio.CancelledError:
            while self.line:
                self._take_first().fail(SHUT_DOWN.error())
            raise
        finally:
            self._is_working = False

    def _take_first(self) -> SequentialDriver:
        with self.lock:
            first = self.line.popleft()
            if self.unsent.ack(first.cost):
                service.resolve(self.has_credit, None)
        return first


class SequentialDriver:
    """Drives one execution of a sequential graph, by way of a `FixedDriver`."""

    __slots__ = ("_answer", "_driver", "_is_entering", "_is_placed", "_outcome", "_reporting", "_sequencer", "cost")

    _answer: asyncio.Future[None]
    """A future of the caller's loop, which is done when `_outcome` has been set."""

    def __init__(self, sequencer: GraphSequencer, executor: Executor, targets: Targets, args: tuple[Any, ...]) -> None:
        self._sequencer = sequencer
        self._driver = FixedDriver(executor, targets, args)
        self._is_entering = False
        """Whether this execution holds `GraphSequencer.entering`."""
        self._is_placed = False
        """Whether the execution has been sent or is in the line. From then on the guest loop ends it, and the caller
        only reads the outcome."""
        self.cost = 0
        """What the execution was charged in `GraphSequencer.unsent`, if it joined the line."""
        self._outcome: Attempt | BaseException | None = None
        self._reporting: Execution | None = None
        """Holds the execution's observer and meter, which stay with the caller's loop."""

    def capture_early(self) -> None:
        self._driver.capture_early()

    async def prepare(self) -> None:
        """Wait until the plan is installed for the guest loop."""
        if failure := await service.wait(service.spawn(self._prepare(), on=service.Guest)):
            raise failure.error()

    async def _prepare(self) -> Failure | None:
        return (await self._driver.send(None)).failure

    # On the caller's loop

    async def run(self, sheds: bool = True) -> Any:
        """Send the execution in its order, and return its result. Cancelling this then only abandons the result."""
        driver, host = self._driver, None
        try:
            driver.execution.begin(driver.runner.targets, admit=False)
            name_by_work(driver.execution, driver.runner.targets, driver.work)
            await self._enter(sheds)
            host = current_hub().resident(Host)
            self._answer = host.create_future()
            if self._sequencer.line or not host.guest.host(self._send):
                self._join_line()
            self._let_next_enter()
            host.expect(self)
            await self._answer
            host.forget(self)
            result = self._result()
            if self._reporting is not None:
                self._reporting.report(None)
        except BaseException as error:
            if host is not None:
                host.forget(self)
            self._withdraw(error)
            raise
        return result

    async def _enter(self, sheds: bool) -> None:
        """Wait behind the earlier executions for admission and for credit, and then capture the inputs."""
        sequencer, driver, execution = self._sequencer, self._driver, self._driver.execution
        admission = execution.executor.admission
        admission.check_can_wait(sheds=sheds)
        admission.entering += 1
        try:
            await sequencer.entering.acquire()
            self._is_entering = True
        finally:
            admission.entering -= 1
        await admission.wait_for_place(execution.number)
        execution.admitted = True
        admission.reasons[execution.number] = "its actors to start, or to take earlier inputs"
        while sequencer.unsent.full:
            await service.wait(sequencer.has_credit)
        execution.executor.check_open()
        check_alive(driver.runner.targets)
        driver.capture()
        self._reporting = execution.detach_reporting()

    def _join_line(self) -> None:
        sequencer = self._sequencer
        cost = MESSAGE_COST + sum(map(size_of, self._driver.feeds or ()))
        with sequencer.lock:
            if sequencer.unsent.credit <= cost:
                sequencer.has_credit = concurrent.futures.Future()
            is_first, self.cost, self._is_placed = not sequencer.line, cost, True
            # No call separates this statement from the one above, so no signal handler can run between the two.
            sequencer.line += (self,)
            sequencer.unsent.charge(cost)
        if is_first:
            service.spawn(sequencer.work_through_line(), on=service.Guest)

    def _let_next_enter(self) -> None:
        entering = self._sequencer.entering
        if self._is_entering:  # Unlike `release`, this can be repeated wherever a signal handler raised.
            self._is_entering = False
            entering.free += 1
        if entering.queued:
            entering.grant()

    def _result(self) -> Any:
        if not isinstance(attempt := self._outcome, Attempt):
            del attempt  # Avoid a reference cycle: the error's traceback will hold this frame.
            raise self._outcome  # type: ignore[misc]  # There is an outcome, so this is an exception.
        if attempt.failure is not None:
            raise attempt.failure.error()
        return self._driver.runner.result(attempt)

    def _withdraw(self, error: BaseException) -> None:
        """Stop waiting, because of `error`. An execution that has been sent or is in the line runs on."""
        self._outcome = None
        self._let_next_enter()
        if not self._is_placed:
            self._end(error)
        # A signal handler may have raised in `_join_line`, before that spawned the task.
        elif self.cost and self._sequencer.line:
            service.spawn(self._sequencer.work_through_line(), on=service.Guest)
        if self._reporting is not None:
            self._reporting.report(error)

    # On the guest loop, or on a caller's loop that is hosting it

    async def send_when_possible(self) -> None:
        """Send the execution at the head of the line, once a route is open and any earlier deployment has closed."""
        sequencer, driver = self._sequencer, self._driver
        try:
            while not self._send():
                if (ready := await driver.send(None)).failure is not None:
                    self._conclude(ready)
                    return
                if sequencer.deployment is not None and sequencer.deployment is not driver.runner.deployment:
                    await sequencer.deployment.ended.wait()
                sequencer.deployment = driver.runner.deployment
        except Exception as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        self._end(error)
        self._answer_with(error)

    def _send(self) -> bool:
        """Send the attempt, if its route is open. Return whether it has been sent."""
        driver, deployment = self._driver, self._sequencer.deployment
        if deployment is None or (route := deployment.routes.get(())) is None or not route.known_open:
            return False
        waiter = CallbackWaiter()
        waiter.callback = self._on_conclusion
        attempt = driver.runner.make_attempt(deployment, route, driver.execution.number, waiter)
        try:
            self._is_placed = True
            deployment.send(attempt, driver)
            self._forget_inputs()
        except BaseException as error:
            waiter.callback = None
            self._end(error)
            raise
        return True

    def _on_conclusion(self, _: object) -> None:
        """Handle the attempt's outcome. If a signal handler raises in here, the deployment calls this again."""
        attempt = self._driver.runner.attempt
        assert attempt is not None
        self._conclude(attempt)
        attempt.waiter = SILENT

    def _conclude(self, attempt: Attempt) -> None:
        if attempt.failure is not None:
            self._driver.execution.break_barriers()
        if attempt.in_flight and attempt.missing:  # The attempt's other nodes run on, and still need its scope.
            attempt.when_drained(self._end)
        else:
            self._end()
        self._answer_with(attempt)

    def _answer_with(self, outcome: Attempt | BaseException) -> None:
        """Store the outcome and wake the caller, whose loop may be on another thread."""
        answer = self._answer
        if not answer.done():
            self._outcome = outcome
            if answer.get_loop() is asyncio._get_running_loop():
                service.wake(answer)
            else:
                for _ in range(2):  # Post twice, in case a signal handler raises during one of the posts.
                    service.post(answer.get_loop(), service.wake, answer)

    def _forget_inputs(self) -> None:
        execution = self._driver.execution
        self._driver.feeds = ()
        execution.executor.admission.reasons.pop(execution.number, None)

    def _end(self, error: BaseException | None = None) -> None:
        self._forget_inputs()
        self._driver.end(error)
