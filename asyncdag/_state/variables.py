"""Watches the variables outside a remote object that its code names: globals, class attributes, closures and defaults.

A pickle of the object leaves these variables out, and a new incarnation of the state actor starts with their initial
values. So an object cannot be rebuilt once one of its variables has changed. A change is detected by comparing
*fingerprints*. A fingerprint is normally the encoded value.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from .._parts import ProcessPart, parts
from .._wire.payloads import Payload, size_of
from .._wire.values import encode
from .contents import ATOMS, Contents, UserCode, contents_of, is_sealed, package_of
from .equality import same

_TABLE_BYTES = 16 * 1024
"""A value that encodes to more than this is assumed to be a table of constants, and its fingerprint is its length.

Every commit takes the fingerprints again, so they have to be cheap.
"""
_MAX_TABLES = 16
_FROZEN = (tuple, frozenset, object)
_NOTHING = Contents(frozenset(), (), (), ())


class _Tables(ProcessPart):
    """A cache of the contents of recent large values, so that each new remote object need not inspect them again."""

    def __init__(self) -> None:
        self.by_id: dict[int, tuple[object, Contents]] = {}


class OuterVariable(NamedTuple):
    """A variable outside a remote object, and how to read its current value."""

    key: Hashable
    """Identifies the variable in this process."""
    label: str
    """Names the variable in the same way in every process, for the journal and for error messages."""
    read: Callable[[], Any]


class WatchedVariable:
    """A variable, with its value and its fingerprint from when it was first seen."""

    def __init__(self, variable: OuterVariable, user_code: UserCode) -> None:
        self.variable = variable
        self.changed = False
        self.value = value = variable.read()
        tables = parts[_Tables].by_id
        table = tables.get(id(value))
        self._is_table = table is not None
        self.contents = table[1] if table else _NOTHING if type(value) in ATOMS else contents_of([value], user_code)
        self.is_data = all(user_code.knows(kind) or package_of(kind) == "random" for kind in self.contents.types)
        """Whether the value can be compared. Changes to other values, such as a lock or a connection, are ignored."""
        self._is_frozen = all(kind in _FROZEN or is_sealed(kind) for kind in self.contents.types)
        self.fingerprint = self._fingerprint_of(value) if self.is_data else None
        if size_of(self.fingerprint) > _TABLE_BYTES:
            self._is_table = True
            self.fingerprint = self._fingerprint_of(value)
            if len(tables) >= _MAX_TABLES:
                tables.clear()
            tables[id(value)] = value, self.contents

    def _fingerprint_of(self, value: Any) -> Payload:
        """Return a value's fingerprint, or `None` if the value cannot be encoded."""
        try:
            if self._is_table:
                return len(value)
            return repr(value) if type(value) is itertools.count else encode(value, True)
        except Exception:
            return None

    def notice_change(self) -> bool:
        """Check the variable. Return `True` only the first time that it is found to have changed."""
        value = self.variable.read()
        if self.changed or not self.is_data or (value is self.value and self._is_frozen):
            return False
        self.changed = not same(self.fingerprint, self._fingerprint_of(value)) or (
            self.fingerprint is None and value is not self.value
        )
        return self.changed
