"""Base classes for the receivers in a hub's ports that make or serve calls of a kind that the engine does not know."""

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
    def served_calls(self) -> Iterable[ServedCall]:
        """Return the calls that have not been answered. This is called from another thread."""
        raise NotImplementedError


class MakesCalls:
    def awaited_calls(self) -> Iterable[tuple[asyncio.Future[None], CallKey]]:
        """Return each unanswered call's key, after the future that awaits it. This is called from another thread."""
        raise NotImplementedError
