"""`StreamWriter`, which stores the items of one step's stream, and checks them if the stream runs again.

A stored item cannot be taken back, since a reader may have used it. So a stream that runs again, after a retry or in
another process, must first repeat its stored items. Its readers then notice nothing. If an item differs, the stream
fails, and so no reader ever gets a mixture of two results.
"""

from __future__ import annotations

from .._errors import Error
from .._store import values
from .history import MAX_EVENTS, PART
from .history_writer import HistoryWriter
from .steps import RunStep, describe, has_reached_function

READ_AHEAD = 256
"""How many items a stream may give beyond those that its fastest reader has taken."""
DRAIN_ITEMS, DRAIN_BYTES = 10_000, 64 << 20
"""How much a stream may give beyond its read-ahead while the graph drains. The stream may be endless."""


class StreamWriter:
    """The items of a stream that is in flight."""

    def __init__(self, step: RunStep, history_writer: HistoryWriter) -> None:
        self._step = step
        self._history_writer = history_writer
        self._items = list(step.parts or ())
        """The items that are stored, or on their way to the disk."""
        self._position = 0
        """How many items the stream has given since it last began."""
        self._extra_items = self._extra_bytes = 0
        """How much has been stored beyond the read-ahead."""

    def add(self, item: object, taken: int) -> None:
        """Store the stream's next item, or check it against the stored one. `taken` is as for `is_full`."""
        if self._step.is_sink:
            return
        data = values.dump(item, f"An item of {describe(self._step)}")
        if self._position == len(self._items):
            if self._position >= taken + READ_AHEAD:
                self._extra_items += 1
                self._extra_bytes += len(data)
            self._items.append(data)
            self._history_writer.append(PART, self._step, data)
        elif data != self._items[self._position]:
            raise self._difference()
        self._position += 1

    def is_full(self, taken: int, draining: bool) -> bool:
        """Return whether the stream must pause, now that its fastest reader has `taken` so many items.

        A drain launches no more readers, so it lets the stream run further ahead, in the hope of storing its end.
        """
        if self._position < max(len(self._items), taken + READ_AHEAD):
            return False
        history_has_room = self._history_writer.length + DRAIN_ITEMS < MAX_EVENTS
        return not (
            draining and history_has_room and self._extra_items < DRAIN_ITEMS and self._extra_bytes < DRAIN_BYTES
        )

    def restart(self) -> bool:
        """Expect the stream's first item again, and return `True`, if only nodes depend on the stream."""
        step = self._step
        if not (step.readers or step.is_sink) or has_reached_function(step):
            return False
        self._position = 0
        return True

    def finish(self) -> None:
        """Raise if the stream has ended before it has repeated all its stored items."""
        if self._position < len(self._items) and not self._step.is_sink:
            raise self._difference()

    def _difference(self) -> Error:
        return Error(
            f"The stream of {describe(self._step)} was cut, and differed at item {self._position} when it ran again. "
            "Make the method give the same items each time, or return them in a list."
        )
