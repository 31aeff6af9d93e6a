"""`Replay`, one run's function with its loop and its steps, to which the run's events are applied in order."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import json
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

from .._engine.recorder import RECORDER, not_replayable
from .._errors import Return
from .._parts import parts
from .._plan.captures import Captures
from .._plan.digests import digest
from .._plan.foreign import is_node
from .._plan.shapes import BINDER
from .._runtime.context import CURRENT
from .._runtime.propagation import Propagation
from .._store import values
from .binder import RunBinder
from .history import BEGUN, CANCEL, MESSAGE, REPLICA, START, WAIT, Event
from .loop import RunLoop
from .mailbox import Mailbox
from .nodes import RunStreamNode
from .steps import StepTable, Work
from .tables import CANCELLED, FAILED, SUCCEEDED

FOREIGN_WAIT = "Something other than a node, a timer or a message was awaited"


class RunEnding(NamedTuple):
    """How a run has ended, or why it is blocked, as the store has it."""

    status: str
    outcome: bytes | None = None
    """The result or the exception. A run that has succeeded as a stream has neither."""
    reason: str | None = None
    """A line of text, for a run that has failed or is blocked."""

    @classmethod
    def failed(cls, error: BaseException) -> RunEnding:
        return cls(FAILED, values.dump_exception(error, "The run"), values.summary_of(error)[:1000])


def dump_start(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    """Return the value of a `START` event: the arguments, and the caller's propagated variables by name."""
    propagation, activity = parts[Propagation], CURRENT.get()
    found = propagation.gather(activity.propagated if activity else ())
    named = {variable.name: value for variable, (_, value) in zip(propagation.variables_of(found), found, strict=True)}
    return values.dump((args, kwargs, named), f"An argument of {name}{', or a propagated variable,' if named else ''}")


class Replay:
    """After each event, exactly one of these holds: `flaw` is set, `ending` is set, or the function is waiting."""

    def __init__(self, function: Callable[..., Any], on_intrusion: Callable[[], object]) -> None:
        self.loop = RunLoop(on_intrusion)  # type: ignore[abstract]
        self.steps = StepTable()
        self.mailbox = Mailbox(self.steps)
        self.flaw: str | None = None
        """Why the function cannot follow its history, which blocks the run."""
        self.ending: RunEnding | None = None
        self.replicas: dict[tuple[Any, int | None], str] = {}
        """By pool and routing key: the id of the actor that the history last names."""
        self._function = function
        self._binder = RunBinder(self.steps, self.mailbox, Captures(function))
        self._streams = False
        self._cancelled = False

    def apply(self, event: Event) -> None:
        """Give the function one event, and run it until it waits again. Call this from a callback of the host."""
        if event.kind not in (BEGUN, REPLICA, WAIT) and self.ending is None:
            with self.loop:
                self._deliver(event)
        self.flaw = self.flaw or self.steps.unreadable or self._difference(event)
        if event.kind == BEGUN and event.step is not None:
            self.steps.note_begun(event.step)
        elif event.kind == REPLICA and event.step in self.steps.pools and event.value is not None:
            actor, key = json.loads(event.value)
            self.replicas[self.steps.pools[event.step], key] = actor

    def _deliver(self, event: Event) -> None:
        loop = self.loop
        if event.kind == START:
            assert event.value is not None
            self.steps.main = loop.create_task(self._run(event.value), context=contextvars.Context())
            self.steps.main.add_done_callback(self._end)
            return
        assert self.steps.main is not None
        loop.clock = event.time
        loop.fire(event.time if event.sent is None else event.sent)
        if event.kind == MESSAGE:
            assert event.name is not None and event.value is not None
            self.mailbox.put(event.name, event.value)
        elif event.kind == CANCEL:
            self._cancelled = True
            self.steps.main.cancel()
        elif event.step is not None and self._difference(event) is None:
            self.steps.apply(event)
        loop.run()

    def _difference(self, event: Event) -> str | None:
        """Say how the function differs from the one that made an event, if it does."""
        signatures = self.steps.signatures
        if event.kind == WAIT:
            if self.ending or self.steps.open or self.awaited() != event.name:
                what = f"the messages {event.name}" if event.name != "[]" else "a timer"
                return f"After {len(signatures)} steps it waited for {what}, but now {self._doing()}."
        elif event.step is not None:
            if event.step >= len(signatures):
                return f"Its step {event.step} was {event.name}, but now {self._doing()} before that step."
            name, arguments = signatures[event.step]
            if name != event.name:
                return f"Its step {event.step} was {event.name}, but now it is {name}."
            if arguments != event.digest:
                return f"Its step {event.step}, {name}, now has other arguments."
        return None

    def _doing(self) -> str:
        if self.ending is not None:
            return f"the function {f'raises {self.ending.reason}' if self.ending.reason else 'ends'}"
        names = [step.name for step in self.steps.open.values()] or self.mailbox.awaited()
        return f"the function waits for {names[0] if names else 'a timer'}"

    def awaited(self) -> str:
        """Return the `name` of a `WAIT` event for the function as it is now."""
        return json.dumps(self.mailbox.awaited())

    # Inside the run's loop

    async def _run(self, start: bytes) -> bytes | None:
        """Run the function and wait for all its steps. Return its stored result, or `None` if it is a stream."""
        args, kwargs, variables = await self.steps.load(values.load, start, "An argument of the run")
        for variable in parts[Propagation].variables:
            if variable.name in variables:
                variable.set(variables[variable.name])
        BINDER.set(self._binder)
        RECORDER.set(self._binder)
        try:
            result = self._function(*args, **kwargs)
            if not is_node(result) and inspect.isawaitable(result):
                result = await result
            elif is_node(result) or not isinstance(result, AsyncIterator):  # Without a store, this is a fixed graph.
                self.steps.mark_sinks(result._step if type(result) is RunStreamNode else None)
            self._streams = type(result) is RunStreamNode or (not is_node(result) and isinstance(result, AsyncIterator))
            result = await (self._yield_all(aiter(result)) if self._streams else self._binder.resolve(result))
            if self.steps.returned is None:
                await self._finish_steps()
            else:  # The function may have ended without another wait, at which the `Return` would have cancelled it.
                await asyncio.sleep(0)
        except Return as returned:
            result = returned.value
        except asyncio.CancelledError:
            if self.steps.returned is None:
                raise
        else:
            if self.steps.returned is None:
                return None if self._streams else values.dump(result, "The result of the run")
        if self.steps.returned is not None:
            self.steps.withdraw_return()
            result = await self.steps.load(values.load, self.steps.returned, "The value of a Return")
        if not self._streams:
            return values.dump(result, "The result of the run")
        await self._yield(result)  # The value of a `Return` is a stream's last item.
        return None

    async def _yield_all(self, items: Any) -> None:
        """Store each item before the next is asked for. What goes wrong meanwhile is raised at the `yield`."""
        following = anext(items)
        with contextlib.suppress(StopAsyncIteration):
            while True:
                item = await following
                try:
                    await self._yield(await self._binder.resolve(item))
                except (Exception, asyncio.CancelledError) as error:
                    if not inspect.isasyncgen(items):
                        raise
                    following = items.athrow(error)
                else:
                    following = anext(items)

    async def _yield(self, item: object) -> None:
        stored = values.dump(item, "An item that the run has yielded")
        step = self.steps.add("yield", digest(item), Work(None, stored, [], contextvars.Context()), False)
        await self.steps.wait([step])

    async def _finish_steps(self) -> None:
        """Wait for the steps that are still needed, and raise a failure that the function has not seen."""
        steps = self.steps
        steps.cancel_unneeded()
        while True:
            await steps.check([step for step in steps.failed if not step.is_handled])
            if not steps.open:
                return
            waited = [step for step in steps.open.values() if step.parts is None or step.is_sink]
            await steps.wait(waited or list(steps.open.values()))
            steps.cancel_unneeded()

    def _end(self, main: asyncio.Task[bytes | None]) -> None:
        if main.cancelled():
            self.ending = RunEnding(CANCELLED) if self._cancelled else RunEnding.failed(asyncio.CancelledError())
        elif (error := main.exception()) is None:
            self.ending = RunEnding(SUCCEEDED, main.result())
        elif type(error) is RuntimeError and any(f"a different {end}" in str(error) for end in ("loop", "event loop")):
            # This is how asyncio refuses a future, a lock or a queue of the host.
            refusal = not_replayable(FOREIGN_WAIT)
            refusal.__cause__ = error
            self.ending = RunEnding.failed(refusal)
        else:
            self.ending = RunEnding.failed(error)

    def close(self) -> None:
        """End the function's tasks. Whatever their clean-up starts is never launched. Call this as `apply`."""
        if self.steps.main is not None:
            self.steps.main.remove_done_callback(self._end)
        self.loop.abandon()
        self.steps.main = None
