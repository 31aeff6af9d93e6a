"""`Lifespan`, which runs the `lifespan` of one keyed actor."""

from __future__ import annotations

import asyncio
import contextvars
import logging
from typing import Any, TypeAlias

from .._api.actor import Actor
from .._errors import Error
from .._runtime.context import KEYED_ACTOR, OUTSIDE_CALLS
from .._transport import service
from . import states
from .turns import Turn

Variables: TypeAlias = dict[contextvars.ContextVar[Any], object]

LEAVING_SECONDS = 10.0
"""How long a lifespan may take to leave. It holds its key meanwhile."""
_LOST_CHANGE = (
    "The state of %s changed as it left its lifespan, and that is not stored. Change the state only in calls."
)

logger = logging.getLogger("asyncdag")


def outside_calls(turn: Turn, method: str) -> contextvars.Context:
    """Return a context for `__init__` or `lifespan`. Their work must take no ids from a call, as they may not run."""
    assert turn.call is not None
    resources = turn.call.resources
    context = resources.context.copy()
    context.run(OUTSIDE_CALLS.set, (resources.actor, None, method))
    context.run(KEYED_ACTOR.set, turn)
    return context


def changes(before: contextvars.Context, after: contextvars.Context) -> Variables:
    """Return the variables that were set between two copies of a context."""
    return {name: value for name, value in after.items() if name not in before or before[name] is not value}


class Lifespan:
    """Runs an object's `lifespan` in a task of its own, since it must be entered and left in the same task."""

    def __init__(self, instance: Actor, name: str, warned: set[str], variables: Variables) -> None:
        """The lifespan starts with `variables`, and adds to that dict the variables that it sets."""
        self._instance, self._name, self._warned, self._variables = instance, name, warned, variables
        self._entered: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._asked_to_leave = asyncio.Event()

    def start(self, turn: Turn) -> asyncio.Task[None]:
        self.turn = turn.successor()
        """The turn that holds the key while the lifespan is being left."""
        context = outside_calls(turn, "lifespan")
        for variable, value in self._variables.items():
            context.run(variable.set, value)
        self.task = asyncio.create_task(self._live(), name=f"{self._name}.lifespan", context=context)
        self.task.add_done_callback(lambda _: service.wake(self._entered))
        return self.task

    async def entered(self, turn: Turn) -> None:
        """Wait until the lifespan has yielded, or raise what it raised."""
        own, turn.task = turn.task, self.task
        try:
            await self._entered
        except asyncio.CancelledError:
            self.task.cancel()
            raise
        finally:
            turn.task = own
        if self.task.done():
            raise Error(f"The lifespan of {self._name} was cancelled as it began.")

    async def _live(self) -> None:
        before, state, limit = contextvars.copy_context(), None, asyncio.timeout(None)
        try:
            async with limit, self._instance.lifespan(None):
                self._variables.update(changes(before, contextvars.copy_context()))
                service.wake(self._entered)
                await self._asked_to_leave.wait()
                KEYED_ACTOR.set(self.turn)
                state = self._state()
                limit.reschedule(asyncio.get_running_loop().time() + LEAVING_SECONDS)
            if state is not None and state != self._state() and _LOST_CHANGE not in self._warned:
                self._warned.add(_LOST_CHANGE)
                logger.warning(_LOST_CHANGE, self._name)
        except Exception as error:
            if limit.expired():
                logger.error(
                    "The lifespan of %s was cancelled, as it took over %g s to leave.", self._name, LEAVING_SECONDS
                )
            elif self._entered.done():
                logger.exception("The lifespan of %s failed.", self._name)
            else:
                self._entered.set_exception(error)

    def _state(self) -> bytes | None:
        try:
            return states.stored_form(self._instance.__getstate__(), self._instance)
        except Exception:  # `__getstate__` may need something that the lifespan has closed.
            return None

    def leave(self) -> None:
        self.turn.task = self.task
        self._asked_to_leave.set()
