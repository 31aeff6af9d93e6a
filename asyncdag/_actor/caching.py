"""The outputs of finished nodes, kept so that a later attempt need not run them again. No I/O."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from .._codec.payloads import ByReference, Payload, own_all


class Cancellable(Protocol):
    task: asyncio.Task[None] | None

    def cancel(self) -> None: ...


class CacheEntry:
    """One node of one execution."""

    __slots__ = ("_outputs", "_scope", "attempt", "running")

    def __init__(self, attempt: int) -> None:
        self.attempt = attempt
        """The latest that has asked for it."""
        self.running: Cancellable | None = None
        self._scope = 0
        self._outputs: list[Payload] | None = None

    def claim(self, call: Cancellable, scope: int) -> list[Payload] | None:
        """Return what was kept, unless the execution has moved to another scope. If nothing, the call is to run."""
        if self._outputs is None or scope != self._scope:
            self.running, self._scope, self._outputs = call, scope, None
        return self._outputs

    def keep(self, outputs: list[Payload]) -> None:
        if ByReference not in map(type, outputs):  # its reader may change it, so the node has to run again
            self._outputs = own_all(outputs)

    def release(self, call: Cancellable) -> None:
        if self.running is call:
            self.running = None


@dataclass
class _Account:
    """One caller's loop."""

    link: object
    executions: dict[int, dict[int, CacheEntry]] = field(default_factory=dict)


class ResultCache:
    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}

    def __len__(self) -> int:
        """Return the number of executions that it keeps something for."""
        return sum(len(account.executions) for account in list(self._accounts.values()))

    def attach(self, caller: str, link: object, wanted: Iterable[int]) -> None:
        """Meet a caller, perhaps on a new link, and forget the executions that ended while it was away."""
        account = self._accounts.setdefault(caller, _Account(link))
        if account.link is not link:
            kept = account.executions
            account.link, account.executions = link, {number: kept[number] for number in wanted if number in kept}

    def holds_any(self, caller: str) -> bool:
        return caller in self._accounts and bool(self._accounts[caller].executions)

    def detach(self, caller: str, link: object) -> None:
        """Forget a caller whose link was lost, unless it has come back on another."""
        if caller in self._accounts and self._accounts[caller].link is link:
            del self._accounts[caller]

    def forget(self, caller: str, executions: Iterable[int]) -> None:
        if account := self._accounts.get(caller):
            for execution in executions:
                account.executions.pop(execution, None)

    def entry(self, caller: str, execution: int, node: int, attempt: int) -> CacheEntry:
        entries = self._accounts[caller].executions.setdefault(execution, {})
        entry = entries.get(node)
        if entry is None:
            entry = entries[node] = CacheEntry(attempt)
        elif attempt > entry.attempt:
            entry.attempt = attempt
        return entry
