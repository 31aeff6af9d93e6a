"""The hooks through which the engine reports executions, without depending on OpenTelemetry or Prometheus."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from .._parts import ProcessPart
from .._runtime.context import Around
from .meters import GraphMeter


class Observer(Protocol):
    """Follows one execution from its start to its end."""

    @property
    def around(self) -> Around:
        """A picklable function that is sent to each node, and returns the context manager that the call runs in."""

    def activate(self) -> None:
        """Make the work that is started from here on, in the current context, count as part of the execution."""

    def end(self, error: BaseException | None) -> None:
        """Report that the execution has ended, with its exception if it raised one."""


class Observers(ProcessPart):
    """The process's hooks. Each is `None` until `enable_opentelemetry` or `enable_prometheus` sets it."""

    def __init__(self) -> None:
        self.start: Callable[[str, str], Observer] | None = None
        """Returns an execution's observer, given the name of the graph or method and the execution's id."""
        self.meter_for: Callable[[Any, Any], GraphMeter] | None = None
        """Returns the meter for an execution, given its executor and the executor's actors and pools."""
        self.relay: Callable[[], Callable[[], AbstractContextManager[object]]] | None = None
        """Called where a `.remote()` call is made. It returns a picklable function, which gives the context manager in
        which the actor starts that call's execution."""
