"""The state actor's end of its link to the journal: group commit of the changes to its scopes.

A reply is held back until the journal has stored the changes that led to it. This also fences off an old incarnation of
the state actor: the journal listens to one incarnation at a time, so an older one never gets a confirmation.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from .._transport.hub import Hub
from .._transport.link import Link
from .._wire.messages import Append, Inquire
from .._wire.payloads import Payload
from .._wire.values import encode
from .answers import Answer
from .request import Request
from .scope import Scope

# Faster than a named tuple's own `__new__`, which is written in Python.
_new_tuple = tuple.__new__


class PendingReply(NamedTuple):
    """A reply that is not sent until the journal has confirmed a batch of records."""

    link: Link
    sender: tuple[int, int]
    scope: int
    answer: Answer


class Commits:
    """Gathers the changes of one loop iteration into a numbered batch, and keeps the batch until it is confirmed."""

    def __init__(self, hub: Hub, scopes: Mapping[int, Scope]) -> None:
        self.unstored: dict[int, tuple[Payload, list[PendingReply]]] = {}
        """By number: each batch that the journal has not confirmed yet, with the replies that are waiting for it."""
        self._hub = hub
        self._scopes = scopes
        self._journal: tuple[Link, int] | None = None
        """The latest link to the journal, and the journal's port."""
        self._touched: set[int] = set()
        """The scopes whose changes go in the next batch."""
        self._replies: list[PendingReply] = []
        self._committing = False
        self._batches = 0

    @property
    def is_attached(self) -> bool:
        return self._journal is not None

    def attach(self, link: Link, port: int) -> None:
        self._journal = link, port

    def resend(self) -> None:
        """Send every unconfirmed batch again, after a reconnection. The journal ignores duplicates."""
        for number, (payload, _) in self.unstored.items():
            self._append(number, payload)

    def inquire(self, number: int) -> None:
        """Ask the owner for the status of one of its scopes or ledgers."""
        if self._journal is not None:
            link, port = self._journal
            link.send(Inquire(port, number))

    def defer(self, scope: int) -> None:
        """Include a scope's changes in the next commit without scheduling one, as no reply is waiting for them."""
        self._touched.add(scope)

    def touch(self, scope: int) -> None:
        """Commit a scope's changes in the loop's next iteration."""
        if not self._committing:
            self._committing = True
            self._hub.loop.call_soon(self._commit)
        self._touched.add(scope)

    def hold(self, request: Request, answer: Answer) -> None:
        """Schedule a commit of the request's scope, and hold back the reply until that commit is confirmed."""
        self._replies.append(_new_tuple(PendingReply, (request.link, request.sender, request.scope, answer)))
        self.touch(request.scope)

    def release(self, number: int) -> list[PendingReply]:
        """Forget a batch that the journal has confirmed, and return the replies that were waiting for it."""
        _, replies = self.unstored.pop(number, (None, []))
        return replies

    def _commit(self) -> None:
        touched, self._touched, self._committing = self._touched, set(), False
        replies, self._replies = self._replies, []
        batch = {number: self._scopes[number].data.take_records() for number in touched if number in self._scopes}
        payload = encode(batch, True)
        self._batches += 1
        self.unstored[self._batches] = payload, replies
        self._append(self._batches, payload)
        self._hub.writer.settle(alone=True)

    def _append(self, number: int, batch: Payload) -> None:
        if self._journal is not None:
            link, port = self._journal
            link.send(Append(port, number, batch))
