"""How executions are watched, without the caller knowing by what."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from .._actor.context import Around
from .._parts import ProcessPart


class Observer(Protocol):
    """Watches one execution."""

    @property
    def around(self) -> Around:
        """Travels to each of its nodes."""

    def activate(self) -> None:
        """Have what is started in the running context, from now on, count as part of the execution."""

    def end(self, error: BaseException | None) -> None: ...


class Meter(Protocol):
    """Counts the executions of one graph or method."""

    started: int
    retries: int

    def end(self, seconds: float, error: BaseException | None, admitted: bool) -> None: ...


class Observers(ProcessPart):
    def __init__(self) -> None:
        self.start: Callable[[str, str], Observer] | None = None
        """Is given the name of the graph or method, and the execution's id."""
        self.meter_for: Callable[[Any, Any], Meter] | None = None
        """Is given an executor and its targets."""
        self.relay: Callable[[], Callable[[], AbstractContextManager[object]]] | None = None
        """Returns what the actor is to start a `.remote()` call's execution in."""
