"""`Lease`, the right to write to some rows, and the statements that keep leases."""

from __future__ import annotations

import os
import secrets
import socket
import time
from collections.abc import Sequence

from .._errors import Error
from .database import Database


class LeaseLost(Error):
    """A write was refused, because its lease had ended. Users never see this error."""


class Lease:
    """One holder's claim on the rows that name it. Only the committer changes its attributes."""

    def __init__(self) -> None:
        self.id = secrets.token_hex(8)
        self.certain_until = 0.0
        """The time before which no other process can have ended the lease. It is 0 until the lease has been stored."""
        self.is_over = False

    @property
    def is_certain(self) -> bool:
        """Whether the lease is sure to be held. The wall clock decides, as it also counts while a machine sleeps."""
        return not self.is_over and time.time() < self.certain_until


def renew(database: Database, leases: Sequence[Lease], seconds: float) -> set[Lease]:
    """Store the new leases and extend the others, which also locks their rows. Return those that are still held."""
    new = [lease for lease in leases if not lease.certain_until]
    for lease in new:
        holder = f"{socket.gethostname()}:{os.getpid()}"
        database.execute("INSERT INTO asyncdag_leases VALUES (?, ?, 0)", lease.id, holder)
    held = database.execute_rows(
        "UPDATE asyncdag_leases SET expires = {now} + ? WHERE id IN ({rows}) RETURNING id",
        [(lease.id,) for lease in leases],
        seconds,
    )
    return {lease for lease in leases if (lease.id,) in held}


def check(database: Database, leases: Sequence[Lease]) -> set[Lease]:
    """Lock the rows of some leases, and return those that are still held. This is cheaper than `renew`."""
    statement = "SELECT id FROM asyncdag_leases WHERE id IN ({rows}) {keep_locked}"
    held = database.execute_rows(statement, [(lease.id,) for lease in leases])
    return {lease for lease in leases if (lease.id,) in held}


def end(database: Database, leases: Sequence[Lease]) -> list[None]:
    """Delete some leases, which frees what they own."""
    database.execute_rows("DELETE FROM asyncdag_leases WHERE id IN ({rows})", [(lease.id,) for lease in leases])
    return [None] * len(leases)


def end_expired(database: Database) -> None:
    database.execute(
        "DELETE FROM asyncdag_leases WHERE id IN (SELECT id FROM asyncdag_leases WHERE expires < {now} {skip_locked})"
    )
