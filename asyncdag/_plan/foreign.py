"""The interface through which tracing handles *foreign* nodes: the nodes of Ray's own DAG API."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from .._parts import parts
from .._wire.values import Symbolic
from .placeholders import Placeholder


class ForeignGraphs(Protocol):
    """The backend's translator of foreign nodes. It lets this package accept them without importing Ray."""

    def is_foreign(self, value: object) -> bool:
        """Return whether a value is a foreign node."""

    def adopt(
        self, node: object, inputs: Placeholder[Any] | None, resolve: Callable[[object], Placeholder[Any]]
    ) -> object:
        """Translate a foreign node into a placeholder, or into a list if the node only gathers other values.

        `inputs` is the placeholder for the graph's inputs. It is `None` inside a function, where Ray's `InputNode` is
        not allowed. `resolve` translates another foreign node, which this one selects from.
        """


def is_node(value: object) -> bool:
    """Return whether a value stands for a node's result or a graph's input, in asyncdag's form or in Ray's."""
    return isinstance(value, Symbolic) or (ForeignGraphs in parts and parts[ForeignGraphs].is_foreign(value))
