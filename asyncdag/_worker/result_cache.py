"""`ResultCache`, which keeps the outputs of finished nodes so that a later attempt need not run them again.

Only graphs with retries use the cache. A retry runs the whole plan again, and a node that has already finished sends
its cached outputs instead of running, if its inputs are unchanged. This module does no I/O.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from .._wire.payloads import BufferPayload, ByReference, Payload, digest_of, own_all

_ATOMS = frozenset([type(None), bool, int, float, str, bytes])


class Cancellable(Protocol):
    """The part of `Call` that the cache uses."""

    task: asyncio.Task[None] | None

    def cancel(self) -> None: ...


def fingerprint(value: object, forked: bool) -> object:
    """Return a value that compares equal for a later attempt's input if the node's cached outputs are still valid.

    Small payloads are always compared. A large payload is slow to hash, and a stream or an object passed by reference
    cannot be compared at all, so these are normally taken to be unchanged. The exception is a `forked` edge, whose
    value comes from a node with several readers: reusing outputs there could mix two different results of that node. On
    a forked edge a large payload is hashed, and a stream or an object always counts as changed.
    """
    if type(value) is tuple:
        return value
    if type(value) in _ATOMS:
        return type(value), repr(value) if type(value) is float else value
    if not forked:
        return None
    return digest_of(value) if type(value) is BufferPayload else object()


class CacheEntry:
    """The cached outputs of one node in one execution, or the call that is computing them."""

    __slots__ = ("_generation", "_inputs", "_outputs", "attempt", "running")

    def __init__(self, attempt: int) -> None:
        self.attempt = attempt
        """The number of the latest attempt that has reached this node."""
        self.running: Cancellable | None = None
        self._generation = 0
        self._inputs: Sequence[object] = ()
        self._outputs: list[Payload] | None = None

    def reuse_or_reserve(
        self, call: Cancellable, generation: int, inputs: Sequence[object] = ()
    ) -> list[Payload] | None:
        """Return the cached outputs, if they were made in this generation from inputs with these fingerprints.

        Otherwise discard any outputs, record `call` as the one that is computing new ones, and return `None`.
        """
        if self._outputs is None or generation != self._generation or inputs != self._inputs:
            self.running, self._generation, self._inputs, self._outputs = call, generation, inputs, None
        return self._outputs

    def keep(self, outputs: list[Payload]) -> None:
        """Cache a copy of the outputs."""
        if ByReference not in map(type, outputs):
            # A reader may change an object that it gets by reference, so a node with such an output has to run again.
            self._outputs = own_all(outputs)

    def release(self, call: Cancellable) -> None:
        """Note that a call has ended."""
        if self.running is call:
            self.running = None


@dataclass
class _CallerEntries:
    """The cache entries for one caller's loop, by execution and node, and the link that the caller last used."""

    link: object
    executions: dict[int, dict[int, CacheEntry]] = field(default_factory=dict)


class ResultCache:
    """One loop's cache entries, by caller, execution and node.

    For a function that awaits, each subgraph counts as an execution here: see `AttemptContext.subgraph`.
    """

    def __init__(self) -> None:
        self._callers: dict[str, _CallerEntries] = {}

    def __len__(self) -> int:
        """Return the number of executions that have entries."""
        return sum(len(cached.executions) for cached in list(self._callers.values()))

    def attach(self, caller: str, link: object, wanted: Iterable[int]) -> None:
        """Register a caller's link. If the caller has reconnected, keep only the executions that are still `wanted`."""
        cached = self._callers.setdefault(caller, _CallerEntries(link))
        if cached.link is not link:
            kept = cached.executions
            cached.link, cached.executions = link, {number: kept[number] for number in wanted if number in kept}

    def holds_any(self, caller: str) -> bool:
        return caller in self._callers and bool(self._callers[caller].executions)

    def detach(self, caller: str, link: object) -> None:
        """Drop the entries of a caller whose link was lost, unless the caller has reconnected on another link."""
        if caller in self._callers and self._callers[caller].link is link:
            del self._callers[caller]

    def forget(self, caller: str, executions: Iterable[int]) -> None:
        if cached := self._callers.get(caller):
            for execution in executions:
                cached.executions.pop(execution, None)

    def entry(self, caller: str, execution: int, node: int, attempt: int) -> CacheEntry:
        """Return a node's entry, which is created if necessary, and note that this attempt has reached the node."""
        entries = self._callers[caller].executions.setdefault(execution, {})
        entry = entries.get(node)
        if entry is None:
            entry = entries[node] = CacheEntry(attempt)
        elif attempt > entry.attempt:
            entry.attempt = attempt
        return entry
