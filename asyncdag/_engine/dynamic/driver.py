"""`DynamicDriver`, which takes one execution of an awaiting function from its admission to its result."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable
from typing import Any

from ..deployments.endpoint import Targets, check_alive
from ..execution import Execution
from ..retry_budget import RetryBudget
from ..work_ids import name_by_work
from .executor import DynamicExecutor
from .function_run import END, FunctionRun, start_over


class DynamicDriver:
    """Runs one execution, as a value (`run`) or as a stream (`stream`).

    A user's function runs exactly once, and retries happen below it, in its subgraphs. Only the library's own function,
    which binds the nodes of a fixed graph (see `NodeKeyDriver`), may start over in a new `FunctionRun`.
    """

    __slots__ = ("_args", "_execution", "_executor", "_function", "_kwargs", "_run", "_targets")

    def __init__(
        self,
        executor: DynamicExecutor,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        targets: Targets = (),
    ) -> None:
        """`targets` are the graph's actors and pools, if they are known before the function runs."""
        self._executor = executor
        self._execution = Execution(executor)
        self._function = function
        self._args = args
        self._kwargs = kwargs
        self._targets = targets
        self._run: FunctionRun | None = None

    async def prepare(self) -> None:
        """Raise if a target is known to be dead. Plans are installed later, when they are first used."""
        check_alive(self._targets)

    async def run(self, sheds: bool = True) -> Any:
        """Run the execution, and return its result. With `sheds`, a full admission queue raises `OverloadedError`."""
        execution = self._execution
        try:
            if not self._begin():
                await execution.wait_for_admission(sheds=sheds)
            while True:
                run = self._open_run()
                result = await run.drive(run.call(self._function, self._args, self._kwargs))
                if run.ending is not start_over:
                    break
                await self._pause(run)
            if run.ending is not None:
                result = run.ending()
            self._end(None)
        except BaseException as error:
            self._end(error)
            raise
        return result

    async def stream(self, holder: object) -> AsyncGenerator[Any, None]:
        """Yield `None` once the execution has started, and then the function's items.

        `holder` is only passed so that it stays alive for as long as this generator does.
        """
        execution = self._execution
        try:
            if not self._begin():
                await execution.wait_for_admission(sheds=True)
            started = False
            while True:
                run = self._open_run()
                generators = run.adopt_generators()
                items = await run.drive(run.open_stream(self._function, self._args, self._kwargs))
                try:
                    if not started:
                        started = True
                        yield None
                    while run.ending is None:
                        item = await run.drive(run.next_item(items))
                        if item is END or run.ending is not None:
                            break
                        run.has_yielded = True
                        yield item
                finally:
                    await run.drive(generators.close_stream(items))
                if run.ending is not start_over:
                    break
                await self._pause(run)
            last = [] if run.ending is None else [run.ending()]
            self._end(None)
        except BaseException as error:
            self._end(error)
            raise
        for value in last:
            yield value

    def _begin(self) -> bool:
        admitted = self._execution.begin(self._targets)
        if self._execution.inherited is not None:
            function = getattr(self._function, "__func__", self._function)  # A method's object may well change.
            name_by_work(self._execution, self._targets, lambda: (function, self._args, self._kwargs))
        return admitted

    def _open_run(self) -> FunctionRun:
        executor, execution, is_first = self._executor, self._execution, self._run is None
        if executor.is_fixed_graph and is_first:
            execution.budget = RetryBudget(executor.policy, in_rounds=True)
        self._run = run = FunctionRun(execution, executor, is_first)
        run.open()
        return run

    async def _pause(self, run: FunctionRun) -> None:
        """Close a run that is about to start over, and wait out any backoff or quarantine."""
        run.close(self._execution.number)
        await self._execution.pause()

    def _end(self, error: BaseException | None) -> None:
        """End the execution. This is idempotent, since a signal handler may raise in the middle of it."""
        try:
            if self._run is not None:
                self._run.close(self._execution.number)
        finally:
            self._execution.end(error)
