"""Which of this process's scopes and ledgers are open. Nothing is sent for those that no remote object has used."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from typing import Protocol

from ..._actor.context import CURRENT, OPEN_SCOPE, ScopeName
from ..._parts import ProcessPart, parts
from ..._transport import service


class SharedState(Protocol):
    """What the layer that has the remote objects does for scopes."""

    def report(self, number: int) -> None:
        """Tell the state actor that a watched scope or ledger has closed or broken."""

    def start_state_actor(self) -> object:
        """Start this process's state actor, unless it has one."""

    def break_remote(self, scope: ScopeName) -> None:
        """Break the barriers of another process's scope."""


class Scopes(ProcessPart):
    def __init__(self) -> None:
        self.new_number: Callable[[], int] = itertools.count(1).__next__
        """Numbers executions, attempts and scopes alike. A retrying execution's ledger has its number, negated."""
        self.broken: dict[int, bool] = {}
        """For each one that is open: whether its barriers are broken."""
        self.watched: set[int] = set()
        """The state layer adds a number before it reads `broken`, so one of two threads is sure to see the other."""
        self.known_closed: deque[tuple[str, int]] = deque(maxlen=256)
        """Outer scopes that have lately been found closed, by owner and number. Finding out can take seconds."""

    def open(self) -> int:
        number = self.new_number()
        self.broken[number] = False
        return number

    def close(self, number: int) -> None:
        self.broken.pop(number, None)
        if number in self.watched:
            self._report(number)

    def _report(self, number: int) -> None:
        if state := parts.get(SharedState):
            state.report(number)

    def break_barriers(self, number: int) -> None:
        if self.broken.get(number) is False:
            self.broken[number] = True
            if number in self.watched:
                self._report(number)

    def break_scope(self, scope: ScopeName) -> None:
        """Break the barriers of a scope that may be another process's."""
        if scope.owner == service.PROCESS:
            self.break_barriers(scope.number)
        elif scope.via:
            parts[SharedState].break_remote(scope)

    def inheritable(self) -> ScopeName | None:
        """Return the scope for a new execution to share. A task that outlives its block or its call has none."""
        scope = OPEN_SCOPE.get()
        if scope is not None and scope.number in self.broken:
            return scope
        activity = CURRENT.get()
        return None if activity is None or activity.task is None else activity.scope()

    def outer(self) -> ScopeName | None:
        """For a new scope: return that of the call which the running task has outlived, as it may still be open."""
        activity = CURRENT.get()
        return activity.lasting_scope() if activity is not None and activity.task is None else None


def current_scope() -> ScopeName | None:
    """Return the scope of the enclosing `open_state`, or else of the running node."""
    scope = OPEN_SCOPE.get()
    if scope is None and (activity := CURRENT.get()) is not None:
        return activity.scope()
    return scope
