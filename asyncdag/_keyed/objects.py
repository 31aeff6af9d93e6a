"""`KeyedObject`, one instance of the user's class, with its stored state and its lifespan."""

from __future__ import annotations

import asyncio
import contextvars
import logging
from typing import Any

from .._api.actor import Actor
from .._errors import Error
from .._runtime.context import KEYED_ACTOR, OUTSIDE_CALLS
from .._store import values
from .._transport import service
from .._wire.failures import text_of
from .turns import Turn

logger = logging.getLogger("asyncdag")


class KeyedObject:
    """An object in a host's memory. Only the turn that holds its key uses it."""

    __slots__ = ("_stored", "_unproven", "instance", "is_in_doubt", "lifespan", "name", "state", "version")

    def __init__(self, cls: type[Actor], name: str, turn: Turn, version: int, stored: bytes | None) -> None:
        """Run `__init__`, and lay any `stored` state over the result. `name` is for messages."""
        self.name, self.version, self._stored = name, version, stored
        self.instance = self._make(cls, turn)
        self.state = self.dump(self.instance)
        """The state as of the latest load or write. A call that ends with the same bytes has changed nothing."""
        self._unproven = self.state != stored
        """Whether a part of the state may have come from `__init__`, and has not been shown to be the same each
        time."""
        self._stored = stored if self._unproven else None
        self.is_in_doubt = False
        """Whether a write has been asked for, and is not known to have succeeded."""
        self.lifespan = None if cls.lifespan is Actor.lifespan else Lifespan(self.instance, name)

    def _make(self, cls: type[Actor], turn: Turn) -> Actor:
        context = _outside_calls(turn, "__init__")
        instance = context.run(cls)
        if self._stored is not None:
            context.run(self._restore, instance, self._stored)
        return instance

    def _restore(self, instance: Any, stored: bytes) -> None:
        values.STATE_OWNER.set(instance)
        try:
            state = values.load(stored, f"The state of {self.name}")
        except values.Unreadable as error:
            raise Error(f"{error} Restore the code that it needs, or delete the key.") from None
        if hasattr(instance, "__setstate__"):
            if state is not None:
                instance.__setstate__(state)
            return
        try:
            attributes, slots = state if type(state) is tuple else (state, {})
            if attributes:
                vars(instance).update(attributes)
            for name, value in slots.items():
                object.__setattr__(instance, name, value)
        except Exception as error:
            raise Error(f"The state of {self.name} does not fit its class ({text_of(error)}).") from None

    def dump(self, instance: Actor) -> bytes:
        state = instance.__getstate__()
        if type(state) is not dict and not (_is_attributes(state) or hasattr(instance, "__setstate__")):
            raise Error(
                f"The state of {self.name} cannot be stored: __getstate__ gave a {type(state).__name__}, which could "
                "not be loaded. Return a dict of attributes, or define __setstate__."
            )
        return values.dump(state, f"The state of {self.name}", instance)

    def changed_state(self, turn: Turn) -> bytes | None:
        """Return the state if it has to be stored, or `None` if loading the object again would give the same."""
        if (state := self.dump(self.instance)) != self.state:
            return state
        if self._unproven:
            # A default such as `uuid4()` would be another one at the next load, and the call may have shown this one.
            if self.dump(self._make(type(self.instance), turn)) != state:
                return state
            self._unproven, self._stored = False, None
        return None

    def is_intact(self) -> bool:
        """After a call has failed: return whether it has left the state as it was."""
        try:
            return not self.is_in_doubt and self.dump(self.instance) == self.state
        except Exception:
            return False

    def note_stored(self, version: int, state: bytes) -> None:
        self.version, self.state, self._unproven, self._stored = version, state, False, None
        self.is_in_doubt = False


def _is_attributes(state: object) -> bool:
    """Return whether a state has one of the forms that `object.__getstate__` gives."""
    halves = state if type(state) is tuple and len(state) == 2 and state[1] is not None else (state,)
    return all(half is None or isinstance(half, dict) for half in halves)


def _outside_calls(turn: Turn, method: str) -> contextvars.Context:
    """Return a context for `__init__` or `lifespan`. Their work must take no ids from a call, as they may not run."""
    assert turn.call is not None
    resources = turn.call.resources
    context = resources.context.copy()
    context.run(OUTSIDE_CALLS.set, (resources.actor, None, method))
    context.run(KEYED_ACTOR.set, turn)
    return context


class Lifespan:
    """Runs an object's `lifespan` in a task of its own, since it must be entered and left in the same task."""

    def __init__(self, instance: Actor, name: str) -> None:
        self.variables: dict[contextvars.ContextVar[Any], object] = {}
        """The context variables that the lifespan has set, which each call starts with."""
        self._instance, self._name = instance, name
        self._entered: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._asked_to_leave = asyncio.Event()

    def start(self, turn: Turn) -> asyncio.Task[None]:
        self.turn = turn.successor()
        """The turn that holds the key while the lifespan is being left."""
        context = _outside_calls(turn, "lifespan")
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
        before = contextvars.copy_context()
        try:
            async with self._instance.lifespan(None):
                after = contextvars.copy_context().items()
                self.variables = {name: value for name, value in after if before.get(name, self) is not value}
                service.wake(self._entered)
                await self._asked_to_leave.wait()
                KEYED_ACTOR.set(self.turn)
        except Exception as error:
            if self._entered.done():
                logger.exception("The lifespan of %s failed.", self._name)
            else:
                self._entered.set_exception(error)

    def leave(self) -> None:
        self.turn.task = self.task
        self._asked_to_leave.set()
