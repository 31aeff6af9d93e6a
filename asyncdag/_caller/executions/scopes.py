"""Which of this process's scopes and ledgers are open. The journal asks; nothing is sent for those it never used."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Protocol

from ..._actor.context import CURRENT, OPEN_SCOPE, ScopeName
from ..._transport import service

new_number = itertools.count(1).__next__
"""Numbers executions, attempts and scopes alike. The ledger of a retrying execution has its number, negated."""

live: dict[int, bool] = {}
"""Whether each is broken."""


class Watcher(Protocol):
    used: set[int]
    """It adds a number here before it reads `live`, so that one of the two threads is sure to see the other."""

    def notify(self, number: int) -> None: ...


class Hooks:
    """Filled in by the state layer."""

    watcher: Watcher | None = None
    start_state_actor: Callable[[], object]
    tell_broken: Callable[[ScopeName], object]


def close(number: int) -> None:
    del live[number]
    watcher = Hooks.watcher
    if watcher is not None and number in watcher.used:
        watcher.notify(number)


def break_barriers(number: int) -> None:
    if live.get(number) is False:
        live[number] = True
        watcher = Hooks.watcher
        if watcher is not None and number in watcher.used:
            watcher.notify(number)


def break_scope(scope: ScopeName) -> None:
    """Break the barriers of a scope that may be another process's."""
    if scope.owner == service.PROCESS:
        break_barriers(scope.number)
    elif scope.via:
        Hooks.tell_broken(scope)


def ambient() -> ScopeName | None:
    """The scope of the enclosing `open_state`, or else of the running node."""
    scope: ScopeName | None = OPEN_SCOPE.get()
    if scope is None and (activity := CURRENT.get()) is not None:
        return activity.scope()
    return scope
