"""Scopes and remote objects, as their users see them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from .. import _session as sessions
from .._actor.calls import Call
from .._actor.context import CURRENT, OPEN_SCOPE, ScopeName
from .._caller.executions import scopes
from .._codec.failures import unpack_failure, unreadable, unsendable
from .._codec.payloads import own
from .._codec.values import decode, encode
from .._transport import service
from .clients import client_for
from .serving import scope_closed


async def _request(scope: ScopeName, number: int, name: str, method: str, /, *args: Any, **kwargs: Any) -> Any:
    if scope.owner == service.PROCESS and scope.number not in scopes.live:
        raise scope_closed()
    if sessions.active_session() is None:
        sessions.init()
    try:
        arguments = own(encode((args, kwargs), True))
    except Exception as error:
        raise unsendable(f"An argument of {name}.{method}", error) from error
    node, ledger, key, attempt = CURRENT.get(), 0, None, 0
    if isinstance(node, Call) and node.stage.keeps and node.task is not None:
        ledger, key, attempt = _identify(node, scope, (scope.number, bool(number), name, method))
    succeeded, payload = await client_for(scope.owner).request(
        scope, ledger, key, (number, name, method, attempt, arguments), node
    )
    if not succeeded:
        raise unpack_failure(payload)
    try:
        return decode(payload)
    except Exception as error:
        raise unreadable(f"The result of {name}.{method}", error) from error


def _identify(node: Call, scope: ScopeName, target: tuple[Any, ...]) -> tuple[int, Any, int]:
    """Give the ledger and the key by which a later attempt's repeat of this call will be known, and the attempt."""
    details, caller = node.full_details(), node.stage.share.owner
    if not details.ledger:
        return 0, None, 0
    ordinals = node.ordinals = node.ordinals or {}
    ordinals[target] = ordinals.get(target, 0) + 1
    # Only a scope's owner can tell its state actor that an execution is over. Others' answers stay until it closes.
    ledger = details.ledger if scope.owner == caller else 0
    return ledger, (caller, details.execution, node.stage.step.id, *target, ordinals[target]), details.attempt


@dataclass(frozen=True, repr=False)
class Proxy:
    """Stands for a remote object. Its public attributes are the object's methods, whose calls are awaited.

    A call that is cancelled takes effect at most once, and not at all if it was waiting for its guard.
    """

    _scope: ScopeName
    _number: int
    _name: str

    def __getattr__(self, method: str) -> Callable[..., Coroutine[Any, Any, Any]]:
        if method.startswith("_"):
            raise AttributeError(f"{method!r} is private, so a proxy cannot reach it.")
        return functools.partial(_request, self._scope, self._number, self._name, method)

    def __repr__(self) -> str:
        return f"<remote object {self._name!r}>"


@dataclass(frozen=True, repr=False)
class State:
    """The remote objects of one scope. A call that is cancelled takes effect at most once."""

    _scope: ScopeName

    def __repr__(self) -> str:
        return f"<scope {self._scope.owner}-{self._scope.number}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._scope.owner == service.PROCESS and self._scope.number in scopes.live:
            scopes.Hooks.start_state_actor()  # its receiver may have no link by which to ask for it
        return State, (self._scope,)

    async def create(
        self, name: str, cls: Callable[..., object], /, *args: Any, exist_ok: bool = False, **kwargs: Any
    ) -> Any:
        """Make `cls(*args, **kwargs)` in the state actor. A taken name raises `ValueError`, unless `exist_ok`."""
        return await self._proxy("create", name, cls, exist_ok, *args, **kwargs)

    async def get(self, name: str) -> Any:
        """Give a proxy for the object of this name, or raise `KeyError`."""
        return await self._proxy("get", name)

    async def destroy(self, name: str) -> None:
        """End an object. Its waiting calls, and later ones through its proxies, raise `KeyError`."""
        await _request(self._scope, 0, _checked(name), "destroy")

    async def _proxy(self, method: str, name: str, /, *args: Any, **kwargs: Any) -> Proxy:
        number = await _request(self._scope, 0, _checked(name), method, *args, **kwargs)
        return Proxy(self._scope._replace(via=b""), number, name)


def _checked(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"A remote object's name must be a str, not {type(name).__name__}.")
    return "".join(name)  # a plain str, even from a StrEnum


def current_state() -> State:
    """Give the scope of the enclosing `open_state`, or else of the running node's execution."""
    scope = scopes.ambient()
    if scope is None:
        raise RuntimeError(
            "asyncdag.current_state() was called outside any scope. Call it in a node (a batch method has no scope), "
            "or inside `async with asyncdag.open_state()`."
        )
    return State(scope)


@contextlib.asynccontextmanager
async def open_state() -> AsyncIterator[State]:
    """Open a scope for this block and the executions begun in it. Leaving the block closes it, without waiting."""
    scope = ScopeName(service.PROCESS, scopes.new_number())
    scopes.live[scope.number] = False
    outer = OPEN_SCOPE.get()
    OPEN_SCOPE.set(scope)
    try:
        yield State(scope)
    finally:
        scopes.close(scope.number)
        OPEN_SCOPE.set(outer)  # not `reset`: a fixture's two halves run in different contexts
