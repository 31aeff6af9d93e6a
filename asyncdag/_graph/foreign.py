"""What tracing needs to know of the backend's own kind of graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from .placeholders import Placeholder


class ForeignGraphs(Protocol):
    def is_foreign(self, value: object) -> bool:
        """Return whether this is a node of such a graph."""

    def adopt(
        self, node: object, inputs: Placeholder[Any] | None, resolve: Callable[[object], Placeholder[Any]]
    ) -> object:
        """Translate a foreign node into a placeholder, or into a list of values if it only gathers."""
