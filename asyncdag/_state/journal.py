"""The journal: for each open scope, the records from which it can be rebuilt. No I/O.

A record is a tuple that starts with its kind. A snapshot is only a shorter list of records that has the same effect.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Final, Literal, TypeAlias

from .._codec.payloads import Payload

CREATED: Final = 0
DESTROYED: Final = 1
CALLED: Final = 2
ANSWERED: Final = 3
FORGOTTEN: Final = 4

JournalRecord: TypeAlias = (
    tuple[Literal[0], int, str, Payload, str]  # object, name, its pickle or None, why it cannot be rebuilt
    | tuple[Literal[1], int]  # object
    | tuple[Literal[2], int, str, Payload, bool, Payload]  # object, method, arguments, whether it succeeded, result
    | tuple[Literal[3], Hashable, int, Payload, bool, Payload]  # key, ledger, arguments, whether it succeeded, result
    | tuple[Literal[4], Hashable]  # key
)
JournalBatch: TypeAlias = dict[int, tuple[bool, list[JournalRecord]]]
"""For each scope: whether the records are a snapshot, which replaces those before it, and the records."""


class Journal:
    def __init__(self) -> None:
        self.scopes: dict[int, list[JournalRecord]] = {}
        self.last = 0
        """The number of the last batch from this life of the state actor."""

    def append(self, number: int, batch: JournalBatch) -> None:
        """Add a batch, unless it is a repeat."""
        if number <= self.last:
            return
        self.last = number
        for scope, (is_snapshot, records) in batch.items():
            if is_snapshot:
                self.scopes[scope] = records
            else:
                self.scopes.setdefault(scope, []).extend(records)

    def drop(self, scope: int) -> None:
        self.scopes.pop(scope, None)
