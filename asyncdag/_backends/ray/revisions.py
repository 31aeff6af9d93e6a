"""Applies a change to a by-value class in the processes that already have the class.

The process that defined a class records the time at which it noticed a change in each location (see `locations.py`),
and sends those timestamps with the class. A receiver applies a location only if its timestamp is newer than the last
one applied. So a value that was pickled early and arrives late cannot undo a newer change.

A location that the receiver has written itself is never overwritten. An importable class would behave in the same way.
"""

from __future__ import annotations

import time
import types
import weakref
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from .locations import Absent, GoesByValue, Key, Location, functions_in, locations_of
from .origins import ImportOrigin

Changes: TypeAlias = Mapping[Key, int]
"""The timestamp of the last change to each location. Locations that have never changed are left out."""
Amendments: TypeAlias = Mapping[str, tuple[int, object]]
"""The class attributes that have changed since a class was pickled, each with its timestamp and its new value."""

_RECEIPTS, _CELLS = "__asyncdag_receipts__", "__asyncdag_cells__"
"""The keys under which a received function's globals store the receipts for globals and for closure variables."""
_WRITTEN_HERE = object()
"""Replaces the fingerprint of a location that the receiver has written. No value's fingerprint equals it."""


class _Receipt(NamedTuple):
    """A receiver's record of the last value that it applied to a location.

    If the location's content does not match `fingerprint`, the receiver has written the location itself since then.
    """

    changed_at: int
    fingerprint: object


class Revisions:
    """This process's records of changes to by-value classes, as both a sender and a receiver.

    The records hold classes weakly and values only as fingerprints, so they keep neither alive.
    """

    def __init__(self, by_value: GoesByValue, fingerprint: Callable[[object], object]) -> None:
        self._by_value = by_value
        self._pickle_fingerprint = fingerprint
        self._clock = 0
        self._changes: weakref.WeakKeyDictionary[type, Changes] = weakref.WeakKeyDictionary()
        """The timestamps for every class that this process has sent or received."""
        self._sent: weakref.WeakKeyDictionary[type, dict[Key, object]] = weakref.WeakKeyDictionary()
        """For each class that this process defined, the fingerprints of its locations when it was last pickled."""
        self._receipts: weakref.WeakKeyDictionary[object, dict[str, _Receipt]] = weakref.WeakKeyDictionary()
        """For each received class or function, the receipts of its attributes, by name."""

    def knows(self, cls: type) -> bool:
        """Return whether this process has sent or received the class."""
        return cls in self._changes

    def is_own(self, cls: type) -> bool:
        """Return whether this process defined a class, as opposed to having received it."""
        return cls not in self._receipts

    def to_send(self, cls: type) -> Changes:
        """Return the timestamps to send with a class that is being pickled.

        If this process defined the class, first give a new timestamp to each location that has changed since the last
        pickle.
        """
        changes = self._changes.setdefault(cls, {})
        if not self.is_own(cls):
            return changes
        now = {location.key: self._fingerprint(location.read()) for location in locations_of(cls, self._by_value)}
        before = self._sent.get(cls, now)
        if changed := [key for key in now.keys() | before.keys() if now.get(key) != before.get(key)]:
            changes = self._changes[cls] = {**changes, **dict.fromkeys(changed, self._next_timestamp())}
        self._sent[cls] = now
        return changes

    def note(self, cls: type, name: str, value: object) -> int:
        """Record a change to an attribute of a class that this process defined, and return the change's timestamp."""
        self._sent[cls][name,] = self._fingerprint(value)
        self._changes[cls] = {**self._changes[cls], (name,): self._next_timestamp()}
        return self._clock

    def _next_timestamp(self) -> int:
        """Return a timestamp that follows the wall clock, but is always greater than the previous one."""
        self._clock = max(self._clock + 1, time.time_ns())
        return self._clock

    def record(self, cls: type, changes: Changes) -> None:
        """Create the receipts for a class that is new here. Call this only after its whole pickle has been loaded."""
        self._changes[cls], self._receipts[cls] = changes, {}
        for location in locations_of(cls, self._by_value, changes):
            receipt = _Receipt(changes.get(location.key, 0), self._fingerprint(location.read()))
            self._receipts_of(location).setdefault(location.name, receipt)

    def update(self, cls: type, attributes: Mapping[str, object], changes: Changes) -> None:
        """Apply the newer locations from another copy of a class that is already here. `attributes` are the copy's."""
        known = self._changes[cls]
        newer = {key: changed_at for key, changed_at in changes.items() if changed_at > known.get(key, 0)}
        if not newer or self.is_own(cls):
            return
        copies = locations_of(types.SimpleNamespace(**attributes), self._by_value, newer)
        values = {location.key: location.read() for location in copies}
        for location in locations_of(cls, self._by_value, newer):
            receipts, changed_at = self._receipts_of(location), changes.get(location.key, 0)
            # The location is a new attribute, or belongs to a function that was just applied.
            if location.name not in receipts:
                held = location.read()
                is_new = location.holder is cls or held is Absent
                receipts[location.name] = _Receipt(
                    0 if is_new else changed_at, self._fingerprint(Absent if is_new else held)
                )
            if location.key in newer and location.key in values and changed_at > receipts[location.name].changed_at:
                self._apply(location, values[location.key], changed_at)
        self._changes[cls] = {**known, **newer}

    def update_untimed(self, cls: type, attributes: Mapping[str, object]) -> None:
        """Apply the data that differs in a copy of a class that Ray pickled. Such a copy has no timestamps or origins.

        The class keeps its functions, its imported names, and the locations that this process has written.
        """
        if self.is_own(cls):
            return
        copies = locations_of(types.SimpleNamespace(**attributes), self._by_value)
        values = {location.key: location.read() for location in copies}
        for location in locations_of(cls, self._by_value):
            last, held = self._receipts_of(location).get(location.name), location.read()
            is_data = not (functions_in(held) or type(held) in (ImportOrigin, types.CodeType))
            can_apply = is_data and location.key in values
            if last and can_apply and self._fingerprint(values[location.key]) != last.fingerprint:
                self._apply(location, values[location.key], last.changed_at)

    def amend(self, cls: type, amendments: Amendments) -> None:
        """Apply the attribute changes that were sent beside a class's pickle, if they are newer than those applied."""
        if self.is_own(cls):
            return
        for name, (changed_at, value) in amendments.items():
            if changed_at > self._changes[cls].get((name,), 0):
                self._apply(Location((name,), cls, name), value, changed_at)
                self._changes[cls] = {**self._changes[cls], (name,): changed_at}

    def _apply(self, location: Location, value: object, changed_at: int) -> None:
        """Write the sender's value to a location, unless this process has written the location itself."""
        receipts = self._receipts_of(location)
        last = receipts.get(location.name)
        if last is not None and self._fingerprint(location.read()) == last.fingerprint:
            location.write(value)
            receipts[location.name] = _Receipt(changed_at, self._fingerprint(value))
        else:
            receipts[location.name] = _Receipt(changed_at, _WRITTEN_HERE)

    def _receipts_of(self, location: Location) -> dict[str, _Receipt]:
        """Return the table that holds a location's receipt under `location.name`, creating the table if necessary."""
        if location.cell is not None:
            # Functions that share a cell also share their globals, so the table is stored there. The entry holds the
            # cell, so that the cell's id cannot be reused.
            namespace = location.holder.__globals__
            cells: dict[int, tuple[types.CellType, dict[str, _Receipt]]] = namespace.setdefault(_CELLS, {})
            return cells.setdefault(id(location.cell), (location.cell, {}))[1]
        # Receipts are stored by holder and not by class, because classes can share functions and globals. A dict of
        # globals cannot be weakly referenced, so it stores its own receipts.
        table = location.holder if type(location.holder) is dict else self._receipts
        receipts: dict[str, _Receipt] = table.setdefault(_RECEIPTS if table is location.holder else location.holder, {})
        return receipts

    def _fingerprint(self, value: object) -> object:
        if functions := functions_in(value):  # A function's variables are locations of their own, so ignore them here.
            return type(value), [(id(function), function.__code__) for function in functions]
        return value if type(value) is types.CodeType else self._pickle_fingerprint(value)
