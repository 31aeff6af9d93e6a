"""`StepLauncher`, which runs one run's steps on the host loop, and gives their outcomes to the history writer.

Each step is a task. A node runs as an execution of its own, which a `NodeDriver` drives.
"""

from __future__ import annotations

import asyncio
import functools
import logging
from collections.abc import Callable
from typing import Any, cast

from .._engine.admission import Admission
from .._engine.dynamic.executor import DynamicExecutor
from .._engine.recorder import RECORDER
from .._engine.stream import Stream
from .._errors import CompileError, Error, GraphClosedError
from .._plan import keys
from .._plan.placeholders import select
from .._plan.planner import check_stream_reader
from .._plan.shapes import BINDER, MethodUse
from .._runtime.context import OPEN_SCOPE
from .._store import values
from .._transport import service
from .._wire.contexts import ScopeName
from .._wire.values import decode, decode_with_gaps
from .feeds import Feed
from .history import BEGUN, ERROR, RESULT, RETURN, YIELD
from .history_writer import HistoryWriter
from .kept_replicas import KeptReplicas
from .node_driver import NodeDriver
from .step_parent import StepParent
from .steps import Ref, RunStep, StepTable, Work, cancellation_of, describe, has_reached_function
from .stream_writer import StreamWriter

logger = logging.getLogger("asyncdag")


class StepLauncher:
    """The steps of one run that are in flight."""

    def __init__(
        self,
        executor: DynamicExecutor,
        admission: Admission,
        history_writer: HistoryWriter,
        replicas: KeptReplicas,
        block: Callable[[str], None],
        on_lost: Callable[[RunStep, bool], None],
        on_wait: Callable[[], None],
    ) -> None:
        """`on_lost` is told of a step whose task has ended without an outcome, and whether the task was cancelled.

        `on_wait` is called when a step begins to wait for something that a drain does not wait for.
        """
        self._executor = executor
        self._admission = admission
        self._history_writer = history_writer
        self._block: Callable[[str], None] | None = block
        self._on_lost: Callable[[RunStep, bool], None] | None = on_lost
        self._on_wait: Callable[[], None] | None = on_wait
        self._launched: dict[RunStep, tuple[asyncio.Task[None], StepParent]] = {}
        self._paused: dict[RunStep, tuple[asyncio.Future[None], StreamWriter]] = {}
        """The streams that are waiting for their readers to catch up."""
        self._feeds: dict[RunStep, dict[RunStep, Feed]] = {}
        """For each launched node that reads streams: its feeds, by stream."""
        self._replicas = replicas

    @property
    def is_busy(self) -> bool:
        return any(not (parent.idlers or self._waits_for_run(step)) for step, (_, parent) in self._launched.items())

    def _waits_for_run(self, step: RunStep) -> bool:
        """Return whether a step waits for the readers of its stream, or for an item of a stream that it reads."""
        if step in self._paused and not self._paused[step][0].done():
            return True
        return any(feed.is_starved for feed in self._feeds.get(step, {}).values())

    def update(self, steps: StepTable, draining: bool) -> None:
        """Launch the steps that have become ready, unless the graph is `draining`, and stop the cancelled ones."""
        changed, steps.changed = steps.changed, []
        for step in dict.fromkeys(changed):
            if (work := step.work) is None:
                if step in self._launched:
                    task, parent = self._launched.pop(step)
                    self._feeds.pop(step, None)
                    task.cancel()
                    parent.settle()
                elif step.is_call and step.error is not None:
                    self._history_writer.forget_nested(step)
            elif work.callee is None:
                self._history_writer.append(YIELD, step, item=cast(bytes, work.arguments))
            elif step.parts and (step.is_call or has_reached_function(step)):
                cut = Error(f"The stream of {describe(step)} was cut, as the process that read it ended.")
                self._history_writer.append(ERROR, step, values.dump((cut, ""), step.name))
                self._history_writer.forget_nested(step)
            elif step.missing or draining:
                continue
            elif step.has_begun:
                self._launch(step, work)
            else:  # If the step had an effect first, a crash could leave nothing against which to check changed code.
                self._history_writer.append(BEGUN, step)
        for feeds in self._feeds.values():
            for feed in feeds.values():
                feed.update()
        if self._paused or self._feeds:
            self.pace_streams()

    def _on_request(self) -> None:
        self.pace_streams()
        if self._on_wait is not None:
            self._on_wait()

    def pace_streams(self) -> None:
        """Wake the streams that may give more items, and end those whose readers have all stopped reading."""
        for step, (resumed, writer) in self._paused.items():
            if not writer.is_full(self._taken(step), self._admission.draining):
                service.wake(resumed)
        if self._executor.policy.retries:  # A reader that is retried reads the stream again.
            return
        for step in {source for feeds in self._feeds.values() for source, feed in feeds.items() if feed.has_left}:
            readers = [self._feeds.get(reader, {}).get(step) for reader in step.readers]
            is_needed = step.iterators or any(step.readers.values()) or not all(one and one.has_left for one in readers)
            if step in self._launched and not is_needed:
                self._launched.pop(step)[0].cancel()
                self._history_writer.append(ERROR, step, cancellation_of(step))

    def _taken(self, stream: RunStep) -> int:
        """Return how many of a stream's items no longer count against its read-ahead."""
        if any(stream.readers.values()):  # A node waits for the stream's end.
            return len(stream.parts or ())
        feeds = [self._feeds.get(reader, {}).get(stream) for reader in stream.readers]
        return max([stream.read, *[feed.taken for feed in feeds if feed is not None]])

    def close(self, abandoned: bool) -> None:
        """Cancel the steps in flight. If they are `abandoned`, the run goes on elsewhere, or later."""
        while self._launched:
            task, parent = self._launched.popitem()[1]
            parent.is_abandoned = abandoned
            task.cancel()
            if not abandoned:
                parent.settle()
        self._feeds.clear()
        self._replicas.release()
        self._block = self._on_lost = self._on_wait = None  # Break the reference cycles.

    def _launch(self, step: RunStep, work: Work) -> None:
        if self._on_wait is None:  # An eager task has just blocked the run.
            return
        parent = StepParent(
            self._history_writer.key, step, self._history_writer.committer, self._admission, self._on_wait
        )
        parent.run = self._history_writer.holding
        if streams := [source for source, _ in work.gaps if source.parts is not None]:
            self._feeds[step] = {source: Feed(source, self._on_request) for source in streams}
        work.context.run(_enter, parent)
        task = asyncio.get_running_loop().create_task(
            self._run(step, work, parent), name=step.name, context=work.context
        )
        if not task.done():  # An eager task may have ended already.
            self._launched[step] = task, parent
        task.add_done_callback(functools.partial(self._on_done, step, parent))

    def _on_done(self, step: RunStep, parent: StepParent, task: asyncio.Task[None]) -> None:
        """Report a step that the run still needs, and that has no outcome. The task may never have begun `_run`."""
        parent.end()
        self._feeds.pop(step, None)
        if self._launched.pop(step, None) is not None and self._on_lost is not None:
            parent.is_abandoned = True
            self._on_lost(step, task.cancelled())

    async def _run(self, step: RunStep, work: Work, parent: StepParent) -> None:
        """Run a step, and store its outcome."""
        parent.task = asyncio.current_task()
        try:
            if not (self._history_writer.lease.is_certain or await self._history_writer.confirm_lease()):
                return
            feeds = self._feeds.get(step)
            args, kwargs = _arguments_of(work, feeds)
            kind, value = await (self._feed_and_perform if feeds else self._perform)(step, work, args, kwargs)
        except values.Unreadable as error:
            if self._block is not None:
                self._block(str(error))
            return
        except (KeyboardInterrupt, SystemExit, GeneratorExit):
            raise
        except BaseException as error:
            if (task := asyncio.current_task()) and task.cancelling() and isinstance(error, asyncio.CancelledError):
                parent.is_abandoned |= step in self._launched  # The run has not asked for this.
                raise
            if isinstance(error, GraphClosedError) and not isinstance(work.callee, MethodUse):
                await self._wait_for_closing(step, parent, error)
            kind, value = ERROR, values.dump_exception(error, step.name)
        finally:
            parent.end()
        self._launched.pop(step, None)
        self._feeds.pop(step, None)
        if self._executor.closed:  # The outcome may only be that the graph was closed.
            return
        self._history_writer.append(kind, step, value, then=parent.settle if step.is_call else None)

    async def _wait_for_closing(self, step: RunStep, parent: StepParent, error: GraphClosedError) -> None:
        """Hold an error back, as the process may be closing its graphs one by one, which must not fail a run."""
        seconds = self._history_writer.committer.lease_seconds
        logger.warning(
            "A durable run's %s fails in %g s, unless its own graph is closed. %s", describe(step), seconds, error
        )
        with parent.idling():
            await asyncio.sleep(seconds)
            while self._admission.draining:
                await asyncio.sleep(seconds)

    async def _feed_and_perform(self, step: RunStep, work: Work, args: Any, kwargs: Any) -> tuple[str, bytes | None]:
        """Run a node that reads streams, and meanwhile serve its feeds."""
        if not isinstance(use := work.callee, MethodUse):
            raise CompileError(
                f"{step.name} cannot read a stream, as only a node of an actor or a pool can. Give it a list."
            )
        for source in self._feeds[step]:
            check_stream_reader(source.name, step.name, use.callee, again=source in work.repeated)
        try:
            async with asyncio.TaskGroup() as tasks:
                serving = [tasks.create_task(feed.serve(use.target)) for feed in self._feeds[step].values()]
                outcome = await self._perform(step, work, args, kwargs)
                for task in serving:
                    task.cancel()
        except BaseExceptionGroup as errors:
            error = errors.exceptions[0]
        else:
            return outcome
        raise error

    async def _perform(self, step: RunStep, work: Work, args: Any, kwargs: Any) -> tuple[str, bytes | None]:
        """Return the kind and the value of the event that ends a step."""
        if not isinstance(use := work.callee, MethodUse):
            outcome = cast("Callable[..., Any]", use)(*args, **kwargs)
            if step.parts is not None:
                return await self._store_items(step, outcome, None, None)
            return RESULT, values.dump(await outcome, f"The result of {describe(step)}")
        key, pins = _key_of(work), None
        if use.target is not None and use.target.pooled:
            pins = await self._replicas.pins_for(use, key)
        driver = NodeDriver(self._executor, use, args, kwargs, key, pins)
        note = None if pins is None else functools.partial(self._replicas.note, step, use, key)
        try:
            if step.parts is not None:
                return await self._store_items(step, Stream(driver.stream(None), step.name), driver, note)
            result = await driver.run()
        finally:
            if note is not None:
                note()
        return RETURN if driver.has_returned else RESULT, values.dump(result, f"The result of {describe(step)}")

    async def _store_items(
        self, step: RunStep, stream: Stream[Any], driver: NodeDriver | None, note_replica: Callable[[], None] | None
    ) -> tuple[str, bytes | None]:
        """Store a stream's items, and return what `_perform` does. A node passes its `driver`."""
        writer = StreamWriter(step, self._history_writer)
        if driver is not None:
            driver.restart_stream = writer.restart
        async with stream as items:
            async for item in items:
                if driver is not None and driver.has_returned:
                    return RETURN, values.dump(item, f"An item of {describe(step)}")
                if note_replica is not None:
                    note_replica()
                writer.add(item, self._taken(step))
                while writer.is_full(self._taken(step), self._admission.draining):
                    await self._pause(step, writer)
        writer.finish()
        return RESULT, None

    async def _pause(self, stream: RunStep, writer: StreamWriter) -> None:
        resumed = asyncio.get_running_loop().create_future()
        self._paused[stream] = resumed, writer
        if self._on_wait is not None:
            self._on_wait()
        try:
            await resumed
        finally:
            del self._paused[stream]


def _enter(parent: StepParent) -> None:
    """Turn a copy of the function's context into the context of a step."""
    RECORDER.set(None)
    BINDER.set(parent)
    # An execution looks for a parent only inside a scope. This one is not open, so each execution has its own.
    OPEN_SCOPE.set(ScopeName(service.PROCESS, 0))


def _arguments_of(work: Work, feeds: dict[RunStep, Feed] | None) -> Any:
    """Return a new copy of a step's `(args, kwargs)`, with the values and the streams that it reads."""
    if not work.gaps:
        return decode(work.arguments)
    inputs = [feeds[ref[0]].stream() if feeds and ref[0] in feeds else _value_of(ref) for ref in work.gaps]
    return decode_with_gaps(work.arguments, inputs)


def _key_of(work: Work) -> int | None:
    if isinstance(work.key, keys.OpenKey):
        return keys.digest(work.key.filled([_value_of(ref) for ref in work.key.sources]))
    return work.key


def _value_of(ref: Ref) -> Any:
    """Return a new copy of what a step reads from another."""
    source, path = ref
    if source.parts is not None:
        raise TypeError(f"{source.name} is a stream, so it cannot be a routing key.")
    return select(path, values.load(cast(bytes, source.value), f"The result of {describe(source)}"))
