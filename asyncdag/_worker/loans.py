"""`Loan`, which gives a held value that has `copy=False` to its readers.

Readers on the value's own loop borrow the object itself, and may change it. Readers on other loops must get the value
as the node returned it. So before the loop first lends the object to a reader that may change it, the loop makes a copy
for each remote reader that the caller knows of.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._errors import Error
from .._plan.placeholders import select, selector
from .._plan.plan import Edge, Node
from .._plan.shapes import FrozenPath, thaw
from .._wire.failures import unsendable
from .._wire.payloads import ByReference, Payload
from .._wire.values import capture, restore


class Borrowers(NamedTuple):
    """What the caller says about the readers of a `copy=False` value, with each recall of the value."""

    subgraph: int
    """The subgraph that this recall node belongs to."""
    remote: Sequence[tuple[int, Sequence[FrozenPath]]]
    """The unfinished subgraphs that may read the value from another loop, each with the parts that it wants."""


class Loan:
    """A held `copy=False` value, with the copies that were made for its remote readers."""

    def __init__(self, value: object) -> None:
        self._value = value
        self._copies: dict[int, Payload] | None = None
        """The copy for each remote subgraph. This is `None` until a local reader may have changed the value."""

    def give(self, recall: Node, paths: Sequence[FrozenPath], borrowers: Borrowers) -> list[Payload]:
        """Return a payload for each edge of a recall node: a reference for a local reader, and otherwise a copy."""
        local = [edge for edge in recall.outlets if edge.parts and edge.target_partition == recall.partition]
        goes_remote = len(local) < sum(bool(edge.parts) for edge in recall.outlets)
        parts: object
        if self._copies is None or not goes_remote:
            parts = as_returned = self._select(paths)
        elif borrowers.subgraph in self._copies:
            parts, as_returned = _Parts(self._value, paths), restore(self._copies[borrowers.subgraph])
        else:
            raise _too_late(recall.name)
        payloads = [
            ByReference(_take(edge, parts))
            if edge.parts and edge.target_partition == recall.partition
            else _copy(recall.name, _take(edge, as_returned))
            for edge in recall.outlets
        ]
        if self._copies is None and not all(edge.readonly for edge in local):
            self._copies = {}
            for subgraph, wanted in borrowers.remote:
                with contextlib.suppress(Exception):  # That reader will fail when it asks for its copy.
                    self._copies[subgraph] = capture(self._select(wanted))
        return payloads

    def _select(self, paths: Sequence[FrozenPath]) -> list[Any]:
        return [select(thaw(path), self._value) for path in paths]


class _Parts:
    """Selects the parts of a value lazily, because an earlier reader may have removed the parts that are not needed."""

    def __init__(self, value: object, paths: Sequence[FrozenPath]) -> None:
        self._value = value
        self._paths = paths

    def __getitem__(self, index: int) -> Any:
        return select(thaw(self._paths[index]), self._value)


def _take(edge: Edge, parts: object) -> Any:
    take = selector(edge.parts)
    return parts if take is None else take(parts)


def _copy(name: str, part: object) -> Payload:
    try:
        return capture(part)
    except Exception as error:
        raise unsendable(f"The result of {name}", error) from error


def _too_late(name: str) -> Error:
    return Error(
        f"The result of {name} has copy=False, and a reader on its own loop has had it and may have changed it. So it "
        "can no longer go to another loop, or be awaited. Do that first, or mark that reader readonly=True."
    )
