"""The journal, which holds the records from which each open scope can be rebuilt. This module does no I/O.

The journal lives in the owner's memory (see `owner`). `scope_data` writes the records and replays them.

A record is a tuple whose first item is its kind. A snapshot is just a shorter list of records with the same effect. A
`CREATED` record holds an object's whole state, so it supersedes all earlier records of that object.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Final, Literal, TypeAlias

from .._wire.payloads import Payload

CREATED: Final = 0
DESTROYED: Final = 1
CALLED: Final = 2
ANSWERED: Final = 3
FORGOTTEN: Final = 4
TESTED: Final = 5
PINNED: Final = 6
DROPPED: Final = 7

Ledger: TypeAlias = int | tuple[str, int]
"""A ledger's name: its retrier's number, or `(process, number)` if the retrier runs outside the scope's owner.

0 means no ledger.
"""

Fingerprints: TypeAlias = list[tuple[str, Payload]]
"""The label and the fingerprint of each variable outside an object that the object's code names (see `variables`)."""

# The comment beside each kind of record names its fields after the first.
JournalRecord: TypeAlias = (
    tuple[Literal[0], int, str, Payload, str, Fingerprints]  # object, name, pickle or None, flaw, fingerprints
    | tuple[Literal[1], int]  # object
    | tuple[Literal[2], int, str, Payload, bool, Payload]  # object, method, arguments, whether it succeeded, result
    | tuple[Literal[3], Hashable, Ledger, Payload, Any, Any]  # key, ledger, arguments, `Answer`, `CallOrigin`
    | tuple[Literal[4], Hashable]  # key
    | tuple[Literal[5], int, str, Payload]  # object, the method whose guard was tested, arguments
    | tuple[Literal[6], Ledger, Ledger]  # outer ledger, the nested ledger that pins it
    | tuple[Literal[7], Ledger, bool]  # ledger, whether it lapsed
)
JournalBatch: TypeAlias = dict[int, tuple[bool, list[JournalRecord]]]
"""One commit. For each scope: whether the records are a snapshot that replaces all earlier ones, and the records."""


class Journal:
    """The records of each open scope, by the scope's number."""

    def __init__(self) -> None:
        self.scopes: dict[int, list[JournalRecord]] = {}
        self.last = 0
        """The number of the latest batch from the state actor's current incarnation."""

    def append(self, number: int, batch: JournalBatch) -> None:
        """Add a batch, unless it has been added already. The state actor resends batches after a lost link."""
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
