"""`KeyedObject`, one instance of the user's class, with its stored state and its lifespan."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from .._api.actor import Actor
from .._errors import Error
from .._store import values
from .._wire.failures import text_of
from . import states
from .lifespans import Lifespan, Variables, changes, outside_calls
from .turns import Turn

_NO_STATE = values.dump(None, "None")


class KeyedClass(NamedTuple):
    """The user's class, as one host has it."""

    cls: type[Actor]
    script_names: frozenset[str]
    """What the host had of a script when it started, and so what the next host will have."""
    warned: set[str]
    """The warnings that the host has logged, each of which it gives once."""


class KeyedObject:
    """An object in a host's memory. Only the turn that holds its key uses it."""

    __slots__ = (
        "_class",
        "_has_untried_hook",
        "_kept",
        "_stored",
        "_unproven",
        "instance",
        "lifespan",
        "name",
        "state",
        "variables",
        "version",
    )

    def __init__(self, keyed: KeyedClass, name: str, turn: Turn, version: int, stored: bytes | None) -> None:
        """Run `__init__`, and lay any `stored` state over the result. `name` is for messages."""
        self._class, self.name, self.version = keyed, name, version
        self._kept: tuple[str, ...] = ()
        """While the object is unproven: the attributes that were loaded, and so are not defaults."""
        self.variables: Variables = {}
        """The context variables that `__init__` and `lifespan` have set, which each call starts with."""
        self.instance = self._make(turn, stored, self.variables)
        try:
            self.state = self._dump(self.instance)
            """The state as of the latest load or write. A call that ends with the same bytes has changed nothing."""
        except (KeyError, AttributeError) as error:
            error.add_note("A keyed actor's state is first read after __init__, before lifespan has set anything.")
            raise
        self._unproven = self.state != stored
        """Whether a part of the state may have come from `__init__`, and has not been shown to be the same each
        time."""
        self._stored = stored
        self._has_untried_hook = hasattr(keyed.cls, "__setstate__")
        """Whether the class has a `__setstate__` that has yet to be given a state which this object has written."""
        if not self._unproven:
            self._note_proven()
        has_lifespan = keyed.cls.lifespan is not Actor.lifespan
        self.lifespan = Lifespan(self.instance, name, keyed.warned, self.variables) if has_lifespan else None

    def _make(self, turn: Turn, stored: bytes | None, variables: Variables | None = None) -> Actor:
        """Make an instance, and add to `variables` those that its `__init__` sets."""
        context = (before := outside_calls(turn, "__init__")).copy()
        instance = context.run(self._class.cls)
        if variables is not None:
            variables.update(changes(before, context))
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
                if states.stored_form(value, instance) is None:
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
        if definitions or state == _NO_STATE or self._has_untried_hook:
            self._check_that_it_loads(turn, state, definitions)
            self._has_untried_hook = False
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
        return states.stored_form(defaults, instance) if defaults else None

    def _check_that_it_loads(self, turn: Turn, state: bytes, definitions: list[Any]) -> None:
        what = f"The state of {self.name}"
        states.check_script_names(definitions, self._class.script_names, what, self._class.cls)
        try:
            if state == _NO_STATE or self._has_untried_hook or values.state_owner in definitions:
                self._make(turn, state)
            elif any(map(states.may_not_load, definitions)):
                outside_calls(turn, "__init__").run(values.load, state, what)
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
