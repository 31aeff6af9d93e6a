"""The one scheme that bounds the bytes on their way to a reader.

A sender charges each message's cost to a window, and starts no more work while that is full. The reader acknowledges
what it takes up or drops. A window that is not full lets any message through, so one oversized value passes alone.
Each message has a least cost, which makes one number bound both their bytes and their count.
"""

from __future__ import annotations

from collections.abc import Callable

EDGE_WINDOW = 128 * 1024**2
MESSAGE_COST = 2 * 1024
"""About what a waiting call takes besides its values."""

STREAM_WINDOW = 16 * 1024**2
ITEM_COST = STREAM_WINDOW // 1024

_ACKS_PER_WINDOW = 8


class SendWindow:
    """Is full when it has no `room`. The hottest senders subtract from that themselves."""

    __slots__ = ("limit", "room")

    def __init__(self, limit: int) -> None:
        self.limit = self.room = limit

    @property
    def full(self) -> bool:
        return self.room <= 0

    def charge(self, cost: int) -> None:
        self.room -= cost

    def ack(self, cost: int) -> bool:
        """Return whether this has made room in a full window."""
        self.room += cost
        return 0 < self.room <= cost


class ReceiveWindow:
    """Acknowledges in instalments. What it holds back is too little to keep the sender's window full."""

    __slots__ = ("_due_in", "_instalment", "_send_ack")

    def __init__(self, limit: int, send_ack: Callable[[int], None]) -> None:
        self._instalment = self._due_in = limit // _ACKS_PER_WINDOW
        self._send_ack = send_ack

    def take(self, cost: int) -> None:
        self._due_in = due_in = self._due_in - cost
        if due_in <= 0:
            self._due_in = self._instalment
            self._send_ack(self._instalment - due_in)
