"""The outputs of finished nodes, kept so that a later attempt need not run them again. No I/O."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from .._codec.payloads import ByReference, Payload, own


class Cancellable(Protocol):
    task: asyncio.Task[None] | None

    def cancel(self) -> None: ...


@dataclass(slots=True)
class CacheEntry:
    """One node of one execution."""

    attempt: int = 0
    """The latest that has asked for it."""
    running: Cancellable | None = None
    _scope: int = 0
    _outputs: list[Payload] | None = None

    def keep(self, scope: int, outputs: list[Payload]) -> None:
        # A reader may change what it is given by reference, so that node has to run again.
        if not any(type(payload) is ByReference for payload in outputs):
            self._scope, self._outputs = scope, [own(payload) for payload in outputs]

    def outputs(self, scope: int) -> list[Payload] | None:
        """Return what was kept, unless the execution has since moved to another scope."""
        return self._outputs if scope == self._scope else None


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

    def forget(self, caller: str, execution: int) -> None:
        if account := self._accounts.get(caller):
            account.executions.pop(execution, None)

    def entry(self, caller: str, execution: int, node: int, attempt: int) -> CacheEntry:
        entries = self._accounts[caller].executions.setdefault(execution, {})
        entry = entries.get(node) or entries.setdefault(node, CacheEntry())
        entry.attempt = max(entry.attempt, attempt)
        return entry
