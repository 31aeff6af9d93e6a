"""`Delivery`, the part of a subgraph that brings something to the function: values, a key's parts, or stream items."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._plan.keys import OpenKey, digest
from ..deployments.attempt import Attempt
from ..runner import Runner
from .held_value import HeldValue


class Delivery:
    """Tracks a subgraph's result from its arrival in the caller until the function takes it.

    The result stays encoded until then, and a retry may still replace it.
    """

    __slots__ = ("cells", "exposed", "fetched", "open_key", "returns", "whole")

    open_key: OpenKey
    """Set only if the values are the parts of a routing key: the key that they complete."""

    def __init__(self) -> None:
        self.cells: Sequence[list[Any]] = ()
        """The cells of the `Ref`s that are waiting for the values. It is empty once they have been filled."""
        self.whole: HeldValue[Any] | None = None
        """The held value that this delivery brings in full, if any. It is cleared by `back_up`."""
        self.fetched: Attempt | None = None
        """The attempt that has brought the values, once one has."""
        self.exposed = False
        """Whether the result has been used: the function has had the values or an item, or the key has been read."""
        self.returns = False
        """Whether the stream ended with a `Return`, which waits until the function has taken the earlier items."""

    def back_up(self, retries: bool) -> None:
        """If the whole of a held value has arrived, make it its node's final result, and keep a copy in the caller."""
        if self.whole is not None and self.fetched is not None:
            whole, self.whole = self.whole, None
            whole.expose(self.fetched.values[0], retries)

    def back_up_unexposed(self) -> None:
        """Keep a copy of a value that has arrived, to stand in for an original that was lost.

        The function has not had the value, so a retry may still replace it.
        """
        if self.whole is not None and self.fetched is not None:
            self.whole.back_up(self.fetched.values[0])

    def fill_cells(self, runner: Runner) -> None:
        """Decode the values into their cells, unless that has been done.

        Only the first value in a cell is ever read.
        """
        if cells := self.cells:
            assert self.fetched is not None
            if self.whole is not None:  # Copy first: decoding takes over the payload's memory.
                self.back_up(runner.executor.caches_outputs)
            self.exposed = True
            result = runner.result(self.fetched)
            if len(cells) == 1:
                cells[0].append(result)
            else:
                for cell, value in zip(cells, result, strict=True):
                    cell.append(value)
            self.cells = ()

    def as_key(self, runner: Runner) -> int | None:
        """Complete the routing key with the values that have arrived, and return its digest."""
        assert self.fetched is not None
        self.back_up(runner.executor.caches_outputs)
        self.exposed, result = True, runner.result(self.fetched)
        return digest(self.open_key.filled([result] if len(self.cells) == 1 else result))
