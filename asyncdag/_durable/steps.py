"""`RunStep`, one thing that a run's function has started, and `StepTable`, the table of one run's steps."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from .._errors import Error
from .._plan.digests import digest
from .._plan.keys import OpenKey
from .._plan.placeholders import Path
from .._plan.shapes import MethodUse
from .._store import values
from .._wire.payloads import Payload
from .history import ERROR, PART, RETURN, Event

Ref: TypeAlias = "tuple[RunStep, Path]"
"""A step's value, or the part of it that a path selects."""

_RETURNED = values.dump((Error("A node has raised Return, which ends the run."), ""), "Return")
"""The `error` of a node that has raised `Return`, and so of its readers. The function's waits for them are
cancelled."""


class Work(NamedTuple):
    """What the launcher needs to run a step."""

    callee: MethodUse | Callable[..., Any] | None
    """A node's method, or a function to call. It is `None` for a `yield`, whose `arguments` are the stored item."""
    arguments: Payload
    """`(args, kwargs)`, with a gap for each of `gaps`."""
    gaps: list[Ref]
    context: contextvars.Context
    key: int | OpenKey | None = None
    """The routing key. The sources of an `OpenKey` are refs."""
    repeated: Collection[RunStep] = ()
    """The streams that the arguments hold more than once. Pickle leaves only one gap for each."""


@dataclass(slots=True, eq=False)
class RunStep:
    """A step is *open* until it has an outcome or has been cancelled."""

    number: int
    name: str
    digest: str
    work: Work | None
    """It is `None` once the step is no longer open."""
    parts: list[bytes] | None
    """The items that a stream has given, or `None` if the step is no stream."""
    is_call: bool
    """Whether the step calls a function in this process, which may start nested runs."""
    value: bytes | None = None
    error: bytes | None = None
    sources: list[RunStep] = field(default_factory=list)
    """The steps that this one reads, or has to come after."""
    readers: dict[RunStep, bool] = field(default_factory=dict)
    """The open steps that need this one, and whether each waits for its end and fails with it. A stream's reader
    does neither."""
    missing: int = 0
    """How many of the sources whose end it waits for are open."""
    waits: list[StepWait] = field(default_factory=list)
    read: int = 0
    """How many of a stream's parts the function has taken."""
    iterators: int = 0
    """How many of the function's `async for` loops are reading the stream."""
    has_begun: bool = False
    """Whether the history has the step's `BEGUN`, without which the step is not launched."""
    is_handled: bool = False
    """Whether a wait that depended on the step has raised or been cancelled, so that its failure is no news."""
    has_raised: bool = False
    """Whether `error` is the step's own exception, as opposed to one that a source has passed on."""
    is_cancelled: bool = False
    is_sink: bool = False
    """Whether the step is a stream that nothing can read, and that runs to its end even so. Its items are dropped."""


@dataclass(slots=True, eq=False)
class StepWait:
    """One task's wait, which ends when `missing` steps have succeeded or one has failed."""

    future: asyncio.Future[None]
    missing: int

    def count(self, failed: bool) -> None:
        self.missing -= 1
        if (failed or not self.missing) and not self.future.done():
            self.future.set_result(None)


class StepTable:
    """The steps of one run. Only the function and the run's events change this table, so it replays exactly."""

    def __init__(self) -> None:
        self.open: dict[int, RunStep] = {}
        self.signatures: list[tuple[str, str]] = []
        """The name and the digest of every step so far, by number."""
        self.pools: dict[int, Any] = {}
        """The pool of each node that is bound on one, by number."""
        self.changed: list[RunStep] = []
        """The steps that may have become ready, or have been cancelled. The launcher empties this list."""
        self.failed: list[RunStep] = []
        """The steps in which a failure began that fails the run, unless it is handled.

        A stream's exception is one more item to its readers, so a stream is here only if it is a sink, or if its
        failure has kept another step from running.
        """
        self.unreadable: str | None = None
        """If a stored value has failed to load: the error's text."""
        self.main: asyncio.Task[bytes | None] | None = None
        """The function's task."""
        self.returned: bytes | None = None
        """The value of the first `Return` that a node has raised."""
        self._returning: RunStep | None = None
        """That node, until its `Return` has cancelled the function."""

    def add(self, name: str, digest: str, work: Work, streams: bool) -> RunStep:
        is_call = not (work.callee is None or isinstance(work.callee, MethodUse))
        step = RunStep(len(self.signatures), name, digest, work, [] if streams else None, is_call)
        self.signatures.append((name, digest))
        self.open[step.number] = step
        if isinstance(use := work.callee, MethodUse) and use.target is not None and use.target.pooled:
            self.pools[step.number] = use.target
        self.changed.append(step)
        return step

    def sign(self, step: RunStep, detail: object) -> None:
        """Add to the digest of a step that has just been made something more that tells it from other steps."""
        step.digest = digest((step.digest, detail))
        self.signatures[step.number] = step.name, step.digest

    def depend(self, step: RunStep, sources: Iterable[RunStep], after: bool = False) -> None:
        """Make a step wait for some others, whose values it reads unless it only comes `after` them."""
        for source in sources:
            shares_failure = after or source.parts is None
            if step.work is None:
                return
            step.sources.append(source)
            if source.work is not None:
                step.missing += shares_failure and not source.readers.get(step)
                source.readers[step] = shares_failure or source.readers.get(step, False)
            elif source.error is not None and (shares_failure or source.error is _RETURNED):
                if source.is_cancelled:
                    self.failed.append(step)
                elif source.has_raised and source.parts is not None:
                    self.failed.append(source)
                self._close(step, source.error)

    def note_begun(self, number: int) -> None:
        if (step := self.open.get(number)) is not None:
            step.has_begun = True
            self.changed.append(step)

    def apply(self, event: Event) -> None:
        """Give a step its outcome, or a stream its next part. A step that has been cancelled takes neither."""
        if event.step is None or (step := self.open.get(event.step)) is None:
            return
        if event.kind == PART:
            assert step.parts is not None and event.value is not None
            step.parts.append(event.value)
            for wait in step.waits:
                wait.count(failed=False)
        elif event.kind == ERROR:
            step.has_raised = True
            if step.parts is None or step.is_sink or any(step.readers.values()):
                self.failed.append(step)
            self._close(step, event.value)
        elif event.kind == RETURN:
            if self.returned is None:
                self.returned, self._returning = event.value, step
            if not (step.iterators and step.read < len(step.parts or ())):  # The function first gets the unread items.
                self.deliver_return(step)
            self._close(step, _RETURNED)
        else:
            step.value = event.value
            self._close(step, None)
            step.sources = []

    def deliver_return(self, step: RunStep) -> bool:
        """Cancel the function if a step's `Return` has yet to do so, and return whether that was so."""
        if step is not self._returning or self.main is None:
            return False
        self._returning = None
        self.main.cancel()
        return True

    def withdraw_return(self) -> None:
        """Learn that the function has ended, so that a `Return` has nothing left to cancel."""
        self._returning = None

    def mark_sinks(self, result: RunStep | None) -> None:
        """Let the streams that have no reader run to their ends, as in a fixed graph. The run reads its `result`."""
        for step in self.open.values():
            step.is_sink = step.parts is not None and not (step.readers or step.is_call or step is result)

    def cancel(self, step: RunStep) -> None:
        if step.work is not None:
            step.is_cancelled = True
            self.changed.append(step)
            self._close(step, cancellation_of(step))

    def cancel_unneeded(self) -> None:
        """After the function's return: cancel the streams, and the sources of cancelled steps, that nothing reads."""
        for step in reversed(list(self.open.values())):
            if not (step.readers or step.waits or step.is_sink) and (step.parts is not None or step.is_handled):
                self.cancel(step)

    def _close(self, first: RunStep, first_error: bytes | None) -> None:
        """End a step, and with an error also those that depend on it. A chain may be too long for recursion."""
        closing = [(first, first_error)]
        for step, error in closing:
            if self.open.pop(step.number, None) is None:
                continue
            step.work, step.error = None, error
            for wait in step.waits:
                wait.count(failed=error is not None)
            for source in step.sources:
                if source.readers.pop(step, None) is False and not (source.readers or source.waits or source.iterators):
                    self.changed.append(source)  # The stream's last reader has left.
                    source.is_cancelled = True
                    closing.append((source, cancellation_of(source)))
            for reader, shares_failure in step.readers.items():
                reader.missing -= shares_failure
                if error is _RETURNED:  # This also cancels a stream's readers, which may be in flight.
                    self.changed.append(reader)
                    closing.append((reader, error))
                elif shares_failure and error is not None:
                    closing.append((reader, error))
                elif shares_failure and not reader.missing:
                    self.changed.append(reader)
            step.readers = {}

    async def wait(self, steps: list[RunStep]) -> None:
        """Wait until some distinct steps have succeeded, or one has failed. A stream's next part ends a wait too.

        Cancelling the wait cancels the steps that no other wait or reader needs.
        """
        pending = [step for step in steps if step.work is not None]
        if not pending or any(step.error is not None for step in steps):
            return
        wait = StepWait(asyncio.get_running_loop().create_future(), len(pending))
        for step in pending:
            step.waits.append(wait)
        try:
            await wait.future
        except asyncio.CancelledError:
            _mark_handled(steps)
            for step in reversed(pending):
                if step.waits == [wait] and not step.readers:
                    self.cancel(step)
            raise
        finally:
            for step in pending:
                step.waits.remove(wait)

    async def check(self, steps: list[RunStep]) -> None:
        """Raise the exception of the first of some steps that has failed, if one has."""
        for step in steps:
            if step.error is not None:
                _mark_handled(steps)
                if step.error is _RETURNED:
                    if self._returning is not None and self.deliver_return(self._returning):
                        await asyncio.sleep(0)  # If this is the function's own task, the cancellation is raised here.
                    raise asyncio.CancelledError
                raise await self.load(values.load_exception, step.error, f"The exception of {describe(step)}")

    async def load(self, load: Callable[[bytes, str], Any], data: bytes, what: str) -> Any:
        """Load a stored value. If that fails, block the run and never return, as the function must not catch that."""
        try:
            return load(data, what)
        except values.Unreadable as error:
            self.unreadable = self.unreadable or str(error)
        await asyncio.get_running_loop().create_future()


def describe(step: RunStep) -> str:
    return f"step {step.number} ({step.name})"


def has_reached_function(stream: RunStep) -> bool:
    """Return whether the function is reading a stream, or has had items that other streams have made from it."""
    if stream.iterators or stream.read:
        return True
    streams, visited = [stream], {stream}
    for step in streams:
        if step.parts and (step.iterators or step.read):
            return True
        streams += (readers := [one for one in step.readers if one.parts is not None and one not in visited])
        visited.update(readers)
    return False


def cancellation_of(step: RunStep) -> bytes:
    """Return the stored error of a step that has been cancelled."""
    error = Error(f"{step.name} has been cancelled, so it has no value. Bind it again, or shield the wait.")
    return values.dump((error, ""), step.name)


def _mark_handled(steps: list[RunStep]) -> None:
    steps = list(steps)
    for step in steps:
        if not step.is_handled:
            step.is_handled = True
            steps += step.sources
