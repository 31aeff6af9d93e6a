"""Contiguous numbers for the rows of chunks that are read in parallel."""

from __future__ import annotations

import operator

from .guards import Guard, guarded


class IncrementalIndex:
    """A remote object that tells each chunk how many rows come before it."""

    def __init__(self) -> None:
        self._offsets = [0]
        """Of each position up to the first whose length is unknown."""
        self._ahead: dict[int, int] = {}
        """The lengths that are known beyond that."""

    def _record(self, position: int, length: int) -> None:
        position, length = operator.index(position), operator.index(length)
        if position < 0 or length < 0:
            raise ValueError(f"A position and a length cannot be negative, but they are {position} and {length}.")
        offsets = self._offsets
        if position + 1 < len(offsets):
            known = offsets[position + 1] - offsets[position]
        else:
            known = self._ahead.setdefault(position, length)
        if known != length:
            raise ValueError(f"The chunk at position {position} has length {known}, so it cannot have {length}.")
        while len(offsets) - 1 in self._ahead:
            offsets.append(offsets[-1] + self._ahead.pop(len(offsets) - 1))

    def _knows(self, position: int, length: int) -> bool:
        return position < len(self._offsets)

    @guarded(Guard(_knows, barrier=True, prepare="_record", rank=lambda position, length: position))
    def offset(self, position: int, length: int) -> int:
        """JournalRecord this chunk's length, and return the sum of the lengths before it as soon as those are known."""
        self._record(position, length)
        if not self._knows(position, length):
            raise LookupError(f"The chunk at position {len(self._offsets) - 1} has not told its length yet.")
        return self._offsets[position]
