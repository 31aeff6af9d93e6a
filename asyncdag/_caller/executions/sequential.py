"""Executions that keep their order.

Their attempts are made on the background loop: that gives one order for all of this process's loops, which outlasts
each of them. Inputs and results are pickled and unpickled on the caller's own loop, so as to hold up no other graph.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
from time import perf_counter
from typing import Any

from ..._actor.limits import Limiter
from ..._codec.failures import Failure
from ..._codec.payloads import size_of
from ..._observe.observers import Meter, Observer
from ..._protocol.credit import EDGE_WINDOW, MESSAGE_COST, SendWindow
from ..._transport import service
from ..deployments.attempts import Attempt
from ..deployments.endpoints import Targets
from .executions import Execution
from .executors import Executor, check_alive


class Sequencer:
    """Keeps one graph's executions in order."""

    def __init__(self) -> None:
        self.entering = Limiter(1)
        """Keeps a newcomer behind an execution that has been admitted, but has yet to wake."""
        self.sending = Limiter(1)
        """Keeps executions in order while they wait for a deployment."""
        self.unsent = SendWindow(EDGE_WINDOW)
        """Counts the inputs that have been captured and not sent."""
        self.lock = threading.Lock()
        self.room: concurrent.futures.Future[None] = concurrent.futures.Future()


class SequentialExecution(Execution):
    def __init__(self, sequencer: Sequencer, executor: Executor, targets: Targets, args: tuple[Any, ...]) -> None:
        super().__init__(executor, targets, args)
        self._sequencer = sequencer
        self._watcher: Observer | None = None
        self._meter: Meter | None = None
        """Its observer and its meter, which stay with the caller's loop."""

    async def prepare(self) -> None:
        if failure := await service.wait(service.spawn(self._prepare(), on=service.Background)):
            raise failure.error()

    async def _prepare(self) -> Failure | None:
        return (await self.send(None)).failure

    async def run(self) -> Any:
        try:
            self.begin(admit=False)
            running = await self._enter()
        except BaseException as error:
            self.fail(error)
            raise
        # From here the background loop ends the execution, and this one only reads the outcome.
        try:
            attempt = (await running).result()
            if attempt.failure is not None:
                raise attempt.failure.error()
            result = self.result(attempt)
        except BaseException as error:
            self._report_here(error)
            raise
        self._report_here(None)
        return result

    def _report_here(self, error: BaseException | None) -> None:
        if self._meter is not None:
            self._meter.end(perf_counter() - self.began, error, True)
        if self._watcher is not None:
            self._watcher.end(error)

    async def _enter(self) -> asyncio.Future[asyncio.Task[Attempt]]:
        sequencer, unadmitted = self._sequencer, self.executor.unadmitted
        self.executor.check_room()
        self.executor.entering += 1
        try:
            await sequencer.entering.acquire()
        finally:
            self.executor.entering -= 1
        try:
            await self.take_place()
            unadmitted[self.number] = "its actors to start, or to take earlier inputs"
            while sequencer.unsent.full:
                await service.wait(sequencer.room)
            self.executor.check_open()
            check_alive([target.replicas[0] for target in self.targets])
            self.capture()
            cost = MESSAGE_COST + sum(map(size_of, self.feeds or ()))
            self._watcher, self.observer = self.observer, None
            self._meter, self.meter = self.meter, None
            with sequencer.lock:
                sequencer.unsent.charge(cost)
                if sequencer.unsent.full:
                    sequencer.room = concurrent.futures.Future()
            return service.delegate(self._run_in_order(cost), on=service.Background)
        except BaseException:
            unadmitted.pop(self.number, None)
            raise
        finally:
            sequencer.entering.release()

    async def _run_in_order(self, cost: int) -> Attempt:
        try:
            attempt = await self._send_in_order(cost)
            await attempt.waiter
        except BaseException as error:
            self.fail(error)
            raise
        if attempt.failure is not None:
            self.break_barriers()
        if attempt.in_flight:  # its other nodes run on, and need its scope
            attempt.on_drained = self.end
        else:
            self.end()
        return attempt

    async def _send_in_order(self, cost: int) -> Attempt:
        sequencer = self._sequencer
        await sequencer.sending.acquire()
        try:
            return await self.send(self)
        finally:
            self.feeds = ()
            sequencer.sending.release()
            del self.executor.unadmitted[self.number]
            with sequencer.lock:
                if sequencer.unsent.ack(cost):
                    service.resolve(sequencer.room, None)
