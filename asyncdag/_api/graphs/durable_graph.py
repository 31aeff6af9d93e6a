"""`DurableGraph`, the graph that `compile` makes of a function when it is given a store."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import math
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple, cast

from ..._durable import tables
from ..._durable.replay import RunEnding, dump_start
from ..._durable.run import Run
from ..._durable.scheduler import RunScheduler
from ..._durable.step_parent import StepParent
from ..._durable.tables import PAGE, STATUSES, SUCCEEDED, Status, check_text
from ..._engine.admission import NO_LIMITS, Limits
from ..._engine.dynamic.executor import DynamicExecutor
from ..._engine.recorder import RECORDER, refuse_in_a_run
from ..._engine.recovery import RetryPolicy
from ..._engine.stream import Stream, not_a_stream, not_a_value
from ..._errors import CompileError, Error, GraphClosedError
from ..._plan.callables import signature_of
from ..._plan.digests import digest
from ..._plan.plan import Plan
from ..._plan.shapes import BINDER
from ..._plan.templates import Constant
from ..._plan.unawaited import check_awaits
from ..._store.store import Store
from ..._store.values import Unreadable
from .graph import Graph, P, R_co, T
from .map_inputs import InputTracker

_UNCOLLECTED_SECONDS = 86400.0
"""How long the outcome of an `execute` is kept if its caller has died."""


class _Arguments(NamedTuple):
    digest: str
    stored: bytes


class _RunsExecutor(DynamicExecutor):
    """Runs the nodes of a graph's runs. The inventory closes a graph through its executor, which passes that on."""

    scheduler: RunScheduler

    def close(self, here: asyncio.AbstractEventLoop | None = None) -> None:
        super().close(here)
        self.scheduler.close_soon()


class DurableGraph(Graph[P, R_co]):
    """A graph whose executions are *runs*, which outlive their process. `compile` gives one when it has a `store`.

    `start` begins a run under an id of your choice. `execute`, `stream` and `map` work as on any graph, through runs
    with fresh ids that are forgotten once their outcome has been given.

    While the graph is open, this process takes part in all the runs of its name and version, on the loop that awaited
    `compile`. Closing the graph hands them back at once. With `aclose(drain=True)`, their nodes in flight are first
    finished and stored. The graph cannot be passed to another process, which compiles the function itself.

    Example:
        ```python
        import asyncdag


        class Billing(asyncdag.Actor):
            async def pay(self, amount):
                return f"paid {amount}"


        billing = Billing.remote()


        async def refund(amount):
            if amount > 100:
                await asyncdag.receive("approval")
            return await billing.pay.bind(amount)


        async with asyncdag.open_store("shop.db") as store:
            async with asyncdag.compile(refund, store=store) as graph:
                await graph.start("order-17", 250)

            async with asyncdag.compile(refund, store=store) as graph:  # This could be another process, days later.
                await graph.run("order-17").send("approval")
                print([(run.id, await run.result()) async for run in graph.runs()])
        ```

        ```text
        [('order-17', 'paid 250')]
        ```
    """

    _executor: _RunsExecutor

    def __init__(
        self,
        function: Callable[..., Any],
        group: str | None,
        limits: Limits,
        policy: RetryPolicy,
        store: Store,
        name: str | None,
        version: str | int,
        keep: float | None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"With a store, compile takes a function, not {type(function).__name__}.")
        if name is None and not str(name := getattr(function, "__name__", "")).isidentifier():
            raise CompileError("The function has no name by which other processes could find its runs. Give name=.")
        if keep is not None and not (isinstance(keep, int | float) and 0 <= keep < math.inf):
            raise ValueError(f"keep must be a number of seconds, 0 or more, not {keep!r}.")
        name = check_text("name", name)
        version = check_text("version", str(version) if type(version) is int else version)
        check_awaits(function)
        self._signature = signature_of(function, follow_wrapped=True)
        empty = Plan(name, self._signature, (), (), (), (), Constant(None), awaits=True)
        executor = _RunsExecutor(empty, group, policy, NO_LIMITS)
        self._scheduler = executor.scheduler = RunScheduler(store, name, version, function, executor, limits)
        super().__init__(executor)
        self._streams = inspect.isasyncgenfunction(function)
        self._keep = None if keep is None else float(keep)

    async def start(self, id: str, /, *args: P.args, **kwargs: P.kwargs) -> Run[R_co]:
        """Start a run, and return it as soon as it is stored.

        Starting is idempotent: the same id and arguments give the same run, whatever has become of it. If this process
        has `max_in_flight` runs in flight, the new one waits in the store for any process that has room.

        If this method is cancelled, the run may have been started, and then goes on. Call it again to be sure.

        Args:
            id: Names the run among those of the graph's name, whatever their version.
            *args: The arguments of the compiled function. They are copied at once.
            **kwargs: The function's keyword arguments.

        Returns:
            The `Run`.

        Raises:
            ValueError: A run has this id, and other arguments. Or the id is not valid, as for `run`.
            TypeError: The arguments do not fit the function, or the id is not a `str`.
            Error: An argument cannot be stored.
            GraphClosedError: The graph is closed or draining.

        Example:
            ```python
            import asyncdag


            async def greet(name):
                return f"Hello, {name}"


            async with asyncdag.open_store("shop.db") as store, asyncdag.compile(greet, store=store) as graph:
                run = await graph.start("greeting-1", "Ann")
                print(run == await graph.start("greeting-1", "Ann"), await run.result())
            ```

            ```text
            True Hello, Ann
            ```
        """
        refuse_in_a_run("DurableGraph.start() was called")
        run, scheduler = self.run(id), self._scheduler
        arguments = self._capture(args, kwargs)
        scheduler.admission.check_can_wait(sheds=False)
        await scheduler.at_home(scheduler.start(run.id, *arguments, self._keep, has_place=False))
        return run

    def run(self, id: str) -> Run[R_co]:
        """Return the run that has this id, without asking the store. Its methods raise `KeyError` if there is none.

        Args:
            id: The id that was given to `start`, in any process and under any version.

        Returns:
            The `Run`.

        Raises:
            TypeError: The id is not a `str`.
            ValueError: The id is not valid Unicode, contains NUL, or takes more than 1,000 bytes in UTF-8.

        Example:
            ```python
            import asyncdag


            async def greet(name):
                return f"Hello, {name}"


            async with asyncdag.open_store("shop.db") as store, asyncdag.compile(greet, store=store) as graph:
                await graph.start("greeting-1", "Ann")
                print(await graph.run("greeting-1").result())
            ```

            ```text
            Hello, Ann
            ```
        """
        return Run(self._scheduler, check_text("A run's id", id), self)

    async def runs(self, status: Status | None = None) -> AsyncIterator[Run[R_co]]:
        """Iterate over the runs of the graph's name, in the order of their ids.

        The runs of every version are included, and so are those that `execute`, `stream` and `map` have in flight. The
        store is read a page at a time, so a run that starts or changes meanwhile may be left out. Cancelling the
        iteration, or leaving it early, changes nothing.

        Args:
            status: If given, only the runs that have this status. `Run.status` lists the statuses.

        Yields:
            Each `Run`.

        Raises:
            ValueError: There is no such status.
            Error: The store has been closed.

        Example:
            ```python
            import asyncdag


            async def greet(name):
                return f"Hello, {name}"


            async with asyncdag.open_store("shop.db") as store, asyncdag.compile(greet, store=store) as graph:
                for name in ("Bob", "Ann"):
                    await (await graph.start(name.lower(), name)).result()
                print([run.id async for run in graph.runs("succeeded")])
            ```

            ```text
            ['ann', 'bob']
            ```
        """
        refuse_in_a_run("DurableGraph.runs() was called")
        if status is not None and status not in STATUSES:
            raise ValueError(f"{status!r} is not a status. They are: {', '.join(STATUSES)}.")
        last = None
        while True:
            ids = await self._scheduler.committer.read(tables.ids_of, (self._scheduler.name, status, last))
            for last in ids:
                yield self.run(last)
            if len(ids) < PAGE:
                return

    async def execute(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co:
        if self._streams:
            raise not_a_value(self._scheduler.name)
        if (recorder := RECORDER.get()) is not None:
            return cast(R_co, await recorder.call(self._scheduler.name, self.execute, args, kwargs, False))
        return await self._execute(self._capture(args, kwargs), sheds=True)

    def stream(self: DurableGraph[P, AsyncIterator[T]], /, *args: P.args, **kwargs: P.kwargs) -> Stream[T]:
        if (recorder := RECORDER.get()) is not None:
            return recorder.call(self._scheduler.name, self.stream, args, kwargs, True)  # type: ignore[no-any-return]
        return Stream(self._stream(self._capture(args, kwargs)), self._scheduler.name)

    def _prepare_for_map(self, value: Any, tracker: InputTracker | None) -> Callable[[], Awaitable[Any]]:
        return functools.partial(self._execute, self._capture((value,), {}), sheds=False)

    def _prepare_runs_for_map(self, run_id: Callable[[Any], str]) -> Callable[[Any], Callable[[], Awaitable[Any]]]:
        return lambda value: functools.partial(self._resume, self.run(run_id(value)), self._capture((value,), {}))

    def _capture(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
        name = self._scheduler.name
        try:
            named = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{name}({', '.join(self._signature.parameters)}): {error}") from None
        stored = dump_start(name, args, kwargs)
        return _Arguments(digest(named), stored)

    async def _resume(self, run: Run[Any], arguments: _Arguments) -> Any:
        """Give the result of one input of a `map` with `run_id`, running it unless it has succeeded."""
        scheduler = self._scheduler
        await scheduler.at_home(scheduler.start(run.id, *arguments, self._keep, has_place=False, again=True))
        return await run.result()

    async def _execute(self, arguments: _Arguments, sheds: bool) -> R_co:
        async with self._temporary_run(arguments, sheds) as run:
            ending = await self._scheduler.at_home(run._ending())
            if ending.status == SUCCEEDED and ending.outcome is None:
                raise not_a_value(self._scheduler.name)
            return run._value_of(ending)

    async def _stream(self, arguments: _Arguments) -> AsyncGenerator[Any, None]:
        endings: list[RunEnding] = []
        async with self._temporary_run(arguments, True) as run, contextlib.aclosing(run._items(0, endings)) as items:
            async for item in items:
                yield item
        if endings[0].outcome is not None:
            raise not_a_stream(self._scheduler.name)

    @contextlib.asynccontextmanager
    async def _temporary_run(self, arguments: _Arguments, sheds: bool) -> AsyncIterator[Run[R_co]]:
        """Start a run, and afterwards forget it, cancelling it if it has not ended."""
        scheduler, step = self._scheduler, BINDER.get()
        parent = step if isinstance(step, StepParent) and not step.has_ended else None
        # As a step of another run, this run has the same id each time, so that the step finds it again after a crash.
        key = None if parent is None else parent.name_run(scheduler.name, arguments.digest)
        run = self.run(key or uuid.uuid4().hex)
        forget = functools.partial(self._forget, run.id, parent)
        # A run of this graph lends its place to the run that it waits for. Otherwise recursion could deadlock.
        lends = parent is not None and parent.is_within(scheduler.admission)
        if lends:
            scheduler.admission.release()
        try:
            with contextlib.nullcontext() if parent is None else parent.idling():
                try:
                    await scheduler.at_home(self._start_in_turn(run.id, key, arguments, sheds and not lends, parent))
                except asyncio.CancelledError:  # The run may have been stored, by the scheduler's loop or earlier.
                    self._forget_cancelled(forget, parent)
                    raise
                try:
                    yield run
                except Unreadable:  # The run is blocked, and must stay until the code fits it again.
                    raise
                except (asyncio.CancelledError, GeneratorExit):
                    self._forget_cancelled(forget, parent)
                    raise
                except BaseException:
                    self._forget_once_given(forget, parent)
                    raise
                self._forget_once_given(forget, parent)
        finally:
            if lends:
                scheduler.admission.overdraw()

    async def _start_in_turn(
        self, id: str, key: str | None, arguments: _Arguments, sheds: bool, parent: StepParent | None
    ) -> None:
        scheduler, admission = self._scheduler, self._scheduler.admission
        if admission.draining or not admission.try_acquire():
            admission.check_can_wait(sheds=sheds)
            await admission.acquire()
        # A run whose parent is in the same store stays for as long as that parent needs it.
        origin = parent.origin if parent is not None and parent.committer.label == scheduler.committer.label else None
        keep = _UNCOLLECTED_SECONDS if origin is None else None
        try:
            await scheduler.start(id, *arguments, keep, has_place=True, key=key, parent=origin)
        except asyncio.CancelledError:  # The run is stored all the same.
            scheduler.committer.flush().add_done_callback(lambda _: self._forget(id, parent))
            raise

    def _forget_cancelled(self, forget: Callable[[], None], parent: StepParent | None) -> None:
        """Forget a run whose caller has been cancelled."""
        if parent is None:
            forget()
        else:  # Only when the step has ended is it known whether its own run has cancelled it.
            self._scheduler.committer.flush().add_done_callback(lambda _: forget())

    def _forget_once_given(self, forget: Callable[[], None], parent: StepParent | None) -> None:
        """Forget a run that has ended. If a crash could still make its parent's step run again, it must stay."""
        if parent is None:
            forget()
        else:
            parent.forget_later(forget)

    def _forget(self, id: str, parent: StepParent | None) -> None:
        """Forget a temporary run, unless it is to go on in another process."""
        if not (self._scheduler.closed or (parent is not None and parent.is_abandoned)):
            self._scheduler.forget(id)

    async def aclose(self, *, drain: bool = False) -> None:
        refuse_in_a_run("DurableGraph.aclose() was called")
        scheduler, step = self._scheduler, BINDER.get()
        if drain and step is not None and step.is_within(scheduler.admission):
            raise Error(f"aclose(drain=True) was awaited in a step of {scheduler.name}, and would wait for itself.")
        try:
            if drain and not scheduler.closed:
                with contextlib.suppress(GraphClosedError):  # The scheduler's loop has ended.
                    await scheduler.at_home(scheduler.drain())
        finally:
            await super().aclose()
        with contextlib.suppress(GraphClosedError):
            await scheduler.at_home(scheduler.aclose())

    async def _start(self) -> None:
        await self._scheduler.open()

    def _pool_sizes(self) -> dict[str, int]:
        return self._executor.pool_sizes() | super()._pool_sizes()

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("A durable graph belongs to its process. Open the store and compile the function in the other.")
