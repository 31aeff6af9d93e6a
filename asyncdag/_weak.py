"""`WeakTable`, a dictionary of weak values that one thread can list while another thread changes it."""

from __future__ import annotations

import weakref
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class WeakTable(weakref.WeakValueDictionary[K, V]):
    """A `WeakValueDictionary` with a thread-safe way to list its values."""

    def snapshot(self) -> list[V]:
        """Return the values. Unlike `values()`, this is safe while another thread changes the table."""
        return [value for reference in self.valuerefs() if (value := reference()) is not None]
