"""`Request`: a call to a remote object, as the state actor holds it from its arrival until its reply."""

from __future__ import annotations

import asyncio
from collections.abc import Hashable
from typing import Any, Protocol, TypeAlias

from .._errors import ScopeClosedError
from .._transport.link import Link
from .._wire.contexts import Effect, Ending
from .._wire.payloads import Payload
from .answers import Answer, CallOrigin
from .guards import Guard
from .journal import Ledger

Invocation: TypeAlias = tuple[int, str, str, Payload]
"""The last four fields of a `StateCall`: the object's number, its name, the method, and the encoded arguments."""

REGISTER_BATCH = "register_batch"
"""The internal method of a scope that records a batch's nonce for one `BatchItem` (see `effects`)."""


def scope_closed() -> ScopeClosedError:
    return ScopeClosedError(
        "This scope has been closed, and its remote objects with it. An execution's own scope ends with the "
        "execution; to keep objects for longer, run it inside `async with asyncdag.open_state()`."
    )


class Request:
    """One call to a remote object, or to a scope itself, such as `create`."""

    __slots__ = (
        "arguments",
        "effect",
        "endings",
        "guard",
        "key",
        "ledger",
        "link",
        "method",
        "name",
        "object",
        "origin",
        "over",
        "resent",
        "scope",
        "sender",
        "task",
        "values",
        "waiting_since",
    )

    values: tuple[tuple[Any, ...], dict[str, Any]]
    """The decoded arguments. They are set only for a call that has a guard."""

    def __init__(
        self, link: Link, port: int, id: int, scope: int, effect: Effect | None, resent: bool, call: Invocation
    ) -> None:
        self.link = link
        self.sender = port, id
        """The client's port and its id for the call, which together address the reply."""
        self.scope = scope
        self.effect = effect
        self.resent = resent
        self.key: Hashable = self.sender
        """The idempotency key: the effect's key if a retry may repeat the call, and otherwise `sender`."""
        self.ledger: Ledger = 0
        self.origin: CallOrigin | None = None
        self.object: int
        """The remote object's number, or 0 for a call on the scope itself."""
        self.object, self.name, self.method, self.arguments = call
        if effect is not None:
            attempts = tuple([retrier.attempt for retrier in effect.retriers])
            self.key, self.origin = effect.key, CallOrigin(effect.step, attempts)
            self.endings: dict[Ledger, Ending] = {}
            """The call's retriers that are known to have ended."""
        self.over = False
        """Whether the request has been answered or withdrawn."""
        self.guard: Guard | None = None
        self.task: asyncio.Task[None] | None = None
        """The task that runs the method, if that is an `async def` and has been started."""
        self.waiting_since: float | None = None
        """The `perf_counter` time at which the caller was told that the answer is not coming soon."""

    @property
    def waiter_group(self) -> Hashable:
        """A key that is equal for calls with the same method and arguments, which can share one test of their guard."""
        return self.method, self.arguments

    @property
    def what(self) -> str:
        """The call's name, for error messages."""
        if self.object:
            return f"{self.name}.{self.method}"
        return "a batch's call to a remote object" if self.method == REGISTER_BATCH else f"{self.method}({self.name!r})"


class Replies(Protocol):
    """How a `Scope` replies to callers. The `StateServer` implements it."""

    def answer(self, request: Request, answer: Answer) -> None:
        """Send an answer, as soon as the journal has stored all of the scope's changes so far."""

    def tell_waiting(self, request: Request) -> None:
        """Tell the caller that the call has been read, and that its answer is not coming soon."""
