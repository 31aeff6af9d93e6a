"""Credit-based flow control, which bounds the bytes that are on their way to a reader.

A sender charges the cost of each message to a window, and starts no more work while the window is full. The reader
acknowledges the cost of each message that it consumes or drops. A window that is not full lets any message through, so
a value that is larger than the whole window can still be sent. Every message has a minimum cost, so one limit bounds
both the bytes in flight and the number of messages.
"""

from __future__ import annotations

from collections.abc import Callable

from .payloads import SIZED, Payload, size_of

EDGE_WINDOW = 128 * 1024**2
MESSAGE_COST = 2 * 1024
"""The fixed part of a message's cost: roughly the memory that a waiting call needs, apart from its arguments."""

STREAM_WINDOW = 16 * 1024**2
ITEM_COST = STREAM_WINDOW // 1024
"""The minimum cost of a stream's item."""

_ACKS_PER_WINDOW = 8


def message_cost(payload: Payload, variables: Payload = None) -> int:
    cost = MESSAGE_COST + size_of(payload) if type(payload) in SIZED else MESSAGE_COST
    return cost if variables is None else cost + size_of(variables)


def item_cost(payload: Payload) -> int:
    return max(size_of(payload), ITEM_COST) if type(payload) in SIZED else ITEM_COST


class SendWindow:
    """The sender's count of the credit that it has left. The credit goes negative if a message costs more than that."""

    __slots__ = ("credit", "full", "limit")

    def __init__(self, limit: int) -> None:
        self.limit = self.credit = limit
        self.full = False

    @property
    def overdrawn(self) -> bool:
        """Whether the unacknowledged messages add up to twice the limit or more."""
        return self.credit <= -self.limit

    def charge(self, cost: int) -> None:
        self.credit = credit = self.credit - cost
        self.full = credit <= 0

    def ack(self, cost: int) -> bool:
        """Take back acknowledged credit. Return `True` if the window was full and has stopped being full."""
        self.credit = credit = self.credit + cost
        self.full = credit <= 0
        return 0 < credit <= cost

    def lift(self) -> None:
        """Grant unlimited credit, so that the sender never waits. This suits a reader that has gone, for example."""
        self.ack((1 << 60) - self.credit)


class ReceiveWindow:
    """The reader's count of what it has consumed. It acknowledges in instalments, to save messages.

    An instalment is a small part of the window, so the credit that is still owed can never keep the sender's window
    full.
    """

    __slots__ = ("_due_in", "_instalment", "_send_ack")

    def __init__(self, limit: int, send_ack: Callable[[int], None]) -> None:
        self._instalment = self._due_in = limit // _ACKS_PER_WINDOW
        self._send_ack = send_ack

    def take(self, cost: int) -> None:
        """Count a message as consumed, and send an acknowledgement if an instalment is due."""
        self._due_in = due_in = self._due_in - cost
        if due_in <= 0:
            self._due_in = self._instalment
            self._send_ack(self._instalment - due_in)
