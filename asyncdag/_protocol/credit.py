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
    __slots__ = ("full", "limit", "unacked")

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.unacked = 0
        self.full = False

    def charge(self, cost: int) -> None:
        self.unacked += cost
        self.full = self.unacked >= self.limit

    def ack(self, cost: int) -> bool:
        """Return whether this has made room in a full window."""
        was_full = self.full
        self.charge(-cost)
        return was_full and not self.full


class ReceiveWindow:
    """Acknowledges in instalments. What it holds back is too little to keep the sender's window full."""

    __slots__ = ("_instalment", "_send_ack", "_taken")

    def __init__(self, limit: int, send_ack: Callable[[int], None]) -> None:
        self._instalment = limit // _ACKS_PER_WINDOW
        self._send_ack = send_ack
        self._taken = 0

    def take(self, cost: int) -> None:
        self._taken += cost
        if self._taken >= self._instalment:
            taken, self._taken = self._taken, 0
            self._send_ack(taken)
