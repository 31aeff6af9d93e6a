"""`Scopes`: which of this process's scopes and ledgers are open.

A scope is the remote objects that some executions share, and a ledger is a state actor's record of the calls that it
has answered for an execution. Both live in `_state`, and here each is only a number. Opening or closing one sends no
message, unless a state actor is *watching* it because a remote object has used it.
"""

from __future__ import annotations

import itertools
import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

from .._parts import ProcessPart, parts
from .._runtime.context import CURRENT, OPEN_SCOPE
from .._transport import service
from .._wire.contexts import Ending, ScopeName

_MAX_RETRIED = 16_384
"""How many retried executions are remembered after they have ended."""


class ScopeStatus(NamedTuple):
    """What a state actor is told about a scope or a ledger."""

    broken: bool | None
    """Whether the barriers are broken, or `None` if the scope or ledger is closed."""
    ending: Ending


class SharedState(Protocol):
    """What the engine needs from `_state`, the layer that implements remote objects."""

    def report(self, number: int) -> None:
        """Tell the watching state actors that a scope or a ledger has closed, or that its barriers have broken."""

    def start_state_actor(self) -> object:
        """Start this process's state actor, unless it has one."""

    def break_remote(self, scope: ScopeName) -> None:
        """Break the barriers of another process's scope."""


class Scopes(ProcessPart):
    """The table of the scopes and ledgers that this process owns."""

    def __init__(self) -> None:
        self.new_number: Callable[[], int] = itertools.count(1).__next__
        """One counter for executions, attempts and scopes. An execution's number also names its ledger."""
        self.broken: dict[int, bool] = {}
        """Has an entry for each open scope or ledger, which says whether its barriers are broken."""
        self.watched: dict[int, tuple[str, ...]] = {}
        """For each scope or ledger that state actors have asked about: the processes that own those actors."""
        self._retried: OrderedDict[int, Ending] = OrderedDict()
        """The latest executions that were retried. Nested work can outlive one, and a state actor then needs its
        `Ending` to tell whether a call is a repeat."""
        self._forgotten = 0
        """The highest number that has been pruned from `_retried`."""
        self._lock = threading.Lock()
        self.known_closed: deque[tuple[str, int]] = deque(maxlen=256)
        """A cache of outer scopes that were found closed, by owner and number. Finding that out can take seconds."""

    def open(self) -> int:
        number = self.new_number()
        self.broken[number] = False
        return number

    def close(self, number: int) -> None:
        self.broken.pop(number, None)
        if number in self.watched:
            self._report(number)

    def note_retry(self, execution: int, attempt: int) -> None:
        with self._lock:
            earlier = self._retried.pop(execution, None)
            self._retried[execution] = Ending(max(attempt, (earlier and earlier.last_attempt) or 0))
            if len(self._retried) > _MAX_RETRIED:
                self._forgotten = max(self._forgotten, self._retried.popitem(last=False)[0])

    def watch(self, number: int, watcher: str) -> None:
        """Have a scope's or ledger's changes reported to the state actor of the process `watcher`.

        This runs on the service loop.
        """
        watchers = self.watched.get(number, ())
        # Add the number before reading `broken`. `close` does the reverse, so one of the two threads sees the other.
        if watcher not in watchers:
            self.watched[number] = (*watchers, watcher)
        if not watchers and number not in self.broken:
            del self.watched[number]

    def status(self, number: int) -> ScopeStatus:
        """Return what to tell a state actor about a scope or a ledger. This runs on the service loop."""
        with self._lock:
            ending = self._retried.get(number)
            if ending is not None and number in self.watched:
                ending = self._retried[number] = ending._replace(had_effects=True)
            return ScopeStatus(self.broken.get(number), ending or Ending(0 if number > self._forgotten else None))

    def was_retried(self, number: int) -> bool:
        """Return whether an execution has had more than one attempt, or is too old for that to be known."""
        with self._lock:
            return number in self._retried or number <= self._forgotten

    def _report(self, number: int) -> None:
        if state := parts.get(SharedState):
            state.report(number)

    def break_barriers(self, number: int) -> None:
        """Break the barriers of one of this process's scopes, if the scope is open."""
        if self.broken.get(number) is False:
            self.broken[number] = True
            if number in self.watched:
                self._report(number)

    def break_scope(self, scope: ScopeName) -> None:
        """Break the barriers of a scope that may belong to another process."""
        if scope.owner == service.PROCESS:
            self.break_barriers(scope.number)
        elif scope.via:
            parts[SharedState].break_remote(scope)

    def inheritable(self) -> ScopeName | None:
        """Return the scope that a new execution shares: that of the enclosing block, or else of the running call.

        A task that has outlived its block or its call has no scope to share.
        """
        scope = OPEN_SCOPE.get()
        if scope is not None and scope.number in self.broken:
            return scope
        activity = CURRENT.get()
        return None if activity is None or activity.task is None else activity.scope()

    def outer(self) -> ScopeName | None:
        """Return `ScopeName.outer` for a new scope: the scope of a call that the running task has outlived.

        That scope may still be open.
        """
        activity = CURRENT.get()
        return activity.lasting_scope() if activity is not None and activity.task is None else None


def current_scope() -> ScopeName | None:
    """Return the scope of the enclosing `open_state` block, or else of the running node."""
    scope = OPEN_SCOPE.get()
    if scope is None and (activity := CURRENT.get()) is not None:
        return activity.scope()
    return scope
