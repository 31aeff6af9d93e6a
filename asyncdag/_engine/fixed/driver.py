"""`FixedDriver`, which takes one execution of a fixed plan from its admission, through its attempts, to its result.

This module is not compiled. Its coroutines may be given to anyio, which inspects their frames, and a compiled coroutine
has no frame. The methods that do not wait are compiled, in `FixedDriverBase`.
"""

from __future__ import annotations

from asyncio import Future
from collections.abc import AsyncGenerator
from typing import Any, cast

from ..._errors import Error
from ..._runtime.context import wait_without_slot
from ..deployments.attempt import Attempt
from ..deployments.deployment import InputSource
from ..recovery import RetryVerdict
from .driver_base import FixedDriverBase


class FixedDriver(FixedDriverBase):
    """Drives one direct call, or one execution of a fixed graph. Use one of `run`, `stream` and `prepare`, once."""

    __slots__ = ()

    async def run(self, sheds: bool = True) -> Any:
        """Make attempts until one succeeds, and return its result, or raise the failure that is not retried.

        With `sheds`, raise `OverloadedError` instead of waiting behind `max_waiting` other executions.
        """
        try:
            if not self.begin():
                await self.execution.wait_for_admission(sheds=sheds)
            self.read_keys()
            while True:
                attempt = self.start(self)  # The driver is its own `InputSource`.
                await attempt.waiter  # type: ignore[misc]
                if attempt.failure is None:
                    return self.succeed(attempt)
                if not await self._recover(attempt):
                    raise attempt.failure.error()
        except BaseException as error:
            self.end(error)
            raise

    async def stream(self, holder: object) -> AsyncGenerator[Any, None]:
        """Run a plan whose result is a stream: yield `None` once an attempt has been sent, and then the items.

        `holder`, such as the graph, is an argument only so that this generator keeps it alive.
        """
        executor, delivered = self.execution.executor, False
        try:
            if not self.begin():
                await self.execution.wait_for_admission(sheds=True)
            self.read_keys()
            attempt = await self.send(self)
            if attempt.failure is not None and not attempt.may_have_run:
                raise attempt.failure.error()
            yield None
            while True:
                if not attempt.waiter.done():
                    await wait_without_slot(cast(Future[None], attempt.waiter), "a stream to begin")
                inbox, program = attempt.inbox, executor.program
                while inbox is not None and (inbox.items or not attempt.concluded) and not program.closed:
                    if inbox.items:
                        delivered = True
                        yield inbox.take()
                    else:
                        await inbox.wait()
                executor.check_open()
                if attempt.failure is None:
                    break
                if not await self._recover(attempt, delivered):
                    raise attempt.failure.error()
                attempt = await self.send(self)
            # The value of a `Return` becomes the last item, and is yielded after the execution has ended.
            last = [self.runner.result(attempt)] if attempt.returned else []
            self.end()
        except BaseException as error:
            self.end(error)
            raise
        for value in last:
            yield value

    async def prepare(self) -> None:
        """Wait until the plan is installed for the running loop, without running any node."""
        try:
            if failure := (await self.send(None)).failure:
                raise failure.error()
        finally:
            self.runner.abandon()
            self.runner.close()

    async def send(self, source: InputSource | None) -> Attempt:
        """Start attempts until one has been sent, or has failed for good without being sent, and return that one.

        With no `source` nothing is sent, and this only waits for an open route.
        """
        while True:
            attempt = self.start(source)
            if attempt.dequeued is not None:
                try:
                    await attempt.dequeued.wait()
                # The deadlock watch has failed the wait. Drop the traceback: the frame of `Event.wait` refers to the
                # error, which would make a reference cycle.
                except Error as deadlock:
                    raise deadlock.with_traceback(None) from None
            if attempt.waiter.done():
                cast(Future[None], attempt.waiter).result()  # Raise any error from encoding the inputs.
            if attempt.may_have_run or attempt.failure is None or not await self._recover(attempt):
                return attempt

    async def _recover(self, attempt: Attempt, delivered: bool = False) -> bool:
        """After a failed attempt: return `False` to give up, or else wait until the next attempt may start.

        `delivered` says whether the caller has had an item of the stream.
        """
        execution, runner = self.execution, self.runner
        failure_report = runner.failure_report(attempt, delivered=delivered)
        verdict = execution.judge_failure(failure_report, can_start_over=True)
        if verdict is RetryVerdict.GIVE_UP:
            attempt.failure = failure_report.failure
            return False
        if verdict is RetryVerdict.RECOMPUTE and runner.history is not None:
            # The outputs that the loops have cached were made in the old scope, so they must not be used.
            runner.history.generation += 1
        runner.reconsider_replicas(attempt, retrying=verdict is not RetryVerdict.RESEND)
        await runner.drain(attempt)
        if verdict is not RetryVerdict.RESEND:
            await execution.pause()
        return True
