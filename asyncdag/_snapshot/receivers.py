"""Base classes by which a hub's `Receiver` shows its calls in a snapshot, if the engine does not make those calls.

The client and the server of remote objects use them. `HostsKeys` is for an actor that is a host of keyed actors.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

CallKey: TypeAlias = tuple[int, int]
"""Identifies an attempt, or a call of another kind, in the whole cluster: its caller's port, and its id there."""


class ServedCall(NamedTuple):
    """A call that a receiver has not answered yet."""

    key: CallKey
    method: str
    state: str
    peer: str
    """The `Link.peer` of the link that brought the call."""
    since: float | None
    """The `perf_counter` time at which the call began, if that is known."""
    code: object
    """What holds the call up: the task that runs it, or a function whose result it is waiting for, or `None`."""


class ServesCalls:
    """Base class of the receivers that answer calls."""

    def served_calls(self) -> Iterable[ServedCall]:
        """Return the calls that have not been answered. This is called from another thread."""
        raise NotImplementedError


class KeyUse(NamedTuple):
    """A call's hold on a keyed actor's key, or its wait for that key."""

    key: str
    """The key's `repr`, which may be cut short."""
    lock: int
    """A number that is the same for all the calls at one key."""
    is_holder: bool


class HostsKeys:
    """The methods are private, as a host's public attributes are the user's. They are called from another thread."""

    def _count_keys(self) -> int:
        """Return how many keys are in memory."""
        raise NotImplementedError

    def _key_uses(self) -> dict[object, KeyUse]:
        """Return each call's use of its key."""
        raise NotImplementedError


class MakesCalls:
    """Base class of the receivers that send calls and wait for the answers."""

    def awaited_calls(self) -> Iterable[tuple[asyncio.Future[None], CallKey]]:
        """Return the future and the key of each unanswered call. This is called from another thread."""
        raise NotImplementedError
