"""`KeyedObject`, one instance of the user's class, with its stored state and its lifespan."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import logging
from typing import Any, NamedTuple

from .._api.actor import Actor
from .._errors import Error
from .._runtime.context import KEYED_ACTOR, OUTSIDE_CALLS
from .._store import values
from .._transport import service
from .._wire.failures import text_of
from . import states
from .turns import Turn

_NO_STATE = values.dump(None, "None")
_LOST_CHANGE = (
    "The state of %s changed as it left its lifespan, and that is not stored. Change the state only in calls."
)

logger = logging.getLogger("asyncdag")


class KeyedClass(NamedTuple):
    """The user's class, as one host has it."""

    cls: type[Actor]
    script_names: frozenset[str]
    """What the host had of a script when it started, and so what the next host will have."""
    warned: set[str]
    """The warnings that the host has logged, each of which it gives once."""


class KeyedObject:
    """An object in a host's memory. Only the turn that holds its key uses it."""

    __slots__ = ("_class", "_kept", "_stored", "_unproven", "instance", "lifespan", "name", "state", "version")

    def __init__(self, keyed: KeyedClass, name: str, turn: Turn, version: int, stored: bytes | None) -> None:
        """Run `__init__`, and lay any `stored` state over the result. `name` is for messages."""
        self._class, self.name, self.version = keyed, name, version
        self._kept: tuple[str, ...] = ()
        """While the object is unproven: the attributes that were loaded, and so are not defaults."""
        self.instance = self._make(turn, stored)
        self.state = self._dump(self.instance)
        """The state as of the latest load or write. A call that ends with the same bytes has changed nothing."""
        self._unproven = self.state != stored
        """Whether a part of the state may have come from `__init__`, and has not been shown to be the same each
        time."""
        self._stored = stored
        if not self._unproven:
            self._note_proven()
        self.lifespan = None if keyed.cls.lifespan is Actor.lifespan else Lifespan(self.instance, name, keyed.warned)

    def _make(self, turn: Turn, stored: bytes | None) -> Actor:
        context = _outside_calls(turn, "__init__")
        instance = context.run(self._class.cls)
        if stored is not None:
            context.run(self._restore, instance, stored)
        return instance

    def _restore(self, instance: Any, stored: bytes) -> None:
        values.STATE_OWNER.set(instance)
        try:
            state = values.load(stored, f"The state of {self.name}")
        except values.Unreadable as error:
            raise Error(f"{error} Restore the code that it needs, or delete the key.") from None
        if hasattr(instance, "__setstate__"):
            # Pickle never passes `None` to `__setstate__`, but here it may have to replace what `__init__` has set.
            if state is not None or instance.__getstate__() is not None:
                instance.__setstate__(state)
            return
        try:
            attributes, slots = state if type(state) is tuple else (state, {})
            if attributes:
                vars(instance).update(attributes)
            for name, value in slots.items():
                object.__setattr__(instance, name, value)
            self._kept = (*(attributes or ()), *slots)
        except Exception as error:
            raise Error(f"The state of {self.name} does not fit its class ({text_of(error)}).") from None

    def _dump(self, instance: Actor, definitions: list[Any] | None = None) -> bytes:
        state = instance.__getstate__()
        if type(state) is not dict and not hasattr(instance, "__setstate__") and states.attributes_of(state) is None:
            raise Error(
                f"The state of {self.name} cannot be stored: __getstate__ gave a {type(state).__name__}, which could "
                "not be loaded. Return a dict of attributes, or define __setstate__."
            )
        try:
            return values.dump(state, f"The state of {self.name}", instance, definitions)
        except Error as error:
            for name, value in (states.attributes_of(state) or {}).items():
                if _stored_form(value, instance) is None:
                    raise Error(f"{error} If self.{name} need not be stored, leave it out in __getstate__.") from None
            raise

    def changed_state(self, turn: Turn) -> bytes | None:
        """Return the state if it has to be stored, or `None` if loading the object again would give the same.

        Raise if the state has to be stored, but could not be loaded again.
        """
        definitions: list[Any] = []
        state = self._dump(self.instance, definitions)
        if state == self.state and not (self._unproven and self._has_varying_defaults(turn)):
            return None
        if definitions or state == _NO_STATE:
            self._check_that_it_loads(turn, state, definitions)
        return state

    def _has_varying_defaults(self, turn: Turn) -> bool:
        """Return whether the next load could give another default than the one that a call may have shown."""
        if (shown := self._defaults_of(self.instance)) is not None:
            make = functools.partial(self._make, turn, self._stored)
            if states.uses_chance(self._class.cls, make) or self._defaults_of(make()) != shown:
                return True
        self._note_proven()
        return False

    def _defaults_of(self, instance: Actor) -> bytes | None:
        """Return the part of the state that may have come from `__init__`, or `None` if there is no such part."""
        if not self._kept:
            return self.state if instance is self.instance else self._dump(instance)
        attributes = states.attributes_of(instance.__getstate__()) or {}
        defaults = {name: value for name, value in attributes.items() if name not in self._kept}
        return _stored_form(defaults, instance) if defaults else None

    def _check_that_it_loads(self, turn: Turn, state: bytes, definitions: list[Any]) -> None:
        what = f"The state of {self.name}"
        states.check_script_names(definitions, self._class.script_names, what, self._class.cls)
        try:
            if state == _NO_STATE or values.state_owner in definitions:
                self._make(turn, state)
            elif any(map(states.may_not_load, definitions)):
                _outside_calls(turn, "__init__").run(values.load, state, what)
        except Exception as error:
            reason: BaseException = error
            while isinstance(reason, Error) and reason.__suppress_context__ and reason.__context__:
                reason = reason.__context__
            raise Error(
                f"{what} cannot be stored, as it could not be loaded again ({values.summary_of(reason)}). Make sure "
                "that pickle.loads can restore it, and that any __setstate__ accepts what __getstate__ gives."
            ) from reason

    def _note_proven(self) -> None:
        self._unproven, self._stored, self._kept = False, None, ()

    def note_stored(self, version: int, state: bytes) -> None:
        self.version, self.state = version, state
        self._unproven, self._stored, self._kept = False, None, ()


def _stored_form(value: object, owner: Actor) -> bytes | None:
    """Return the stored form of a part of a state, or `None` if it has none."""
    try:
        return values.dump(value, "", owner)
    except Error:
        return None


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

    def __init__(self, instance: Actor, name: str, warned: set[str]) -> None:
        self.variables: dict[contextvars.ContextVar[Any], object] = {}
        """The context variables that the lifespan has set, which each call starts with."""
        self._instance, self._name, self._warned = instance, name, warned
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
        before, state = contextvars.copy_context(), None
        try:
            async with self._instance.lifespan(None):
                after = contextvars.copy_context().items()
                self.variables = {name: value for name, value in after if before.get(name, self) is not value}
                service.wake(self._entered)
                await self._asked_to_leave.wait()
                KEYED_ACTOR.set(self.turn)
                state = self._state()
            if state is not None and state != self._state() and _LOST_CHANGE not in self._warned:
                self._warned.add(_LOST_CHANGE)
                logger.warning(_LOST_CHANGE, self._name)
        except Exception as error:
            if self._entered.done():
                logger.exception("The lifespan of %s failed.", self._name)
            else:
                self._entered.set_exception(error)

    def _state(self) -> bytes | None:
        try:
            return _stored_form(self._instance.__getstate__(), self._instance)
        except Exception:  # `__getstate__` may need something that the lifespan has closed.
            return None

    def leave(self) -> None:
        self.turn.task = self.task
        self._asked_to_leave.set()
