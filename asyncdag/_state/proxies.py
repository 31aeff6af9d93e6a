"""Scopes and remote objects, as their users see them."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable
from dataclasses import dataclass
from typing import Any

from .._actor.calls import Call
from .._actor.context import CURRENT, OPEN_SCOPE, ScopeName
from .._caller.executions.scopes import Scopes, current_scope
from .._codec.failures import Failure, unreadable, unsendable
from .._codec.payloads import own
from .._codec.values import decode, encode
from .._errors import ScopeClosedError
from .._interfaces import SessionStarter
from .._parts import parts
from .._transport import service
from .._transport.hubs import Hubs, current_hub
from .clients import Clients
from .finding import StateService
from .serving import scope_closed


async def _request(scope: ScopeName, number: int, name: str, method: str, /, *args: Any, **kwargs: Any) -> Any:
    if scope.owner == service.PROCESS and scope.number not in parts[Scopes].broken:
        raise scope_closed()
    if Hubs not in parts:
        parts[SessionStarter].ensure()
    try:
        arguments = own(encode((args, kwargs), True))
    except Exception as error:
        raise unsendable(f"An argument of {name}.{method}", error) from error
    node, ledger, attempt = CURRENT.get(), 0, 0
    key: Hashable = None
    if isinstance(node, Call) and node.node.site.may_be_retried and node.task is not None:
        ledger, key, attempt = _identify(node, scope, (scope.number, bool(number), name, method))
    client = current_hub().resident(Clients)[scope.owner]
    reply = await client.request(scope, ledger, key, (number, name, method, attempt, arguments), node)
    if not reply.succeeded:
        raise Failure.unpack(reply.payload).error()
    try:
        return decode(reply.payload)
    except Exception as error:
        raise unreadable(f"The result of {name}.{method}", error) from error


def _identify(node: Call, scope: ScopeName, target: tuple[Hashable, ...]) -> tuple[int, Hashable, int]:
    """Return the ledger and the key by which a later attempt's repeat of this call will be known, and the attempt."""
    execution, caller = node.execution(), node.node.site.owner
    if not execution.ledger:
        return 0, None, 0
    ordinals = node.ordinals = node.ordinals or Counter()
    ordinals[target] += 1
    # Only a scope's owner can tell its state actor that an execution is over. Others' answers stay until it closes.
    ledger = execution.ledger if scope.owner == caller else 0
    rank = node.node.site.rank
    origin = caller, execution.piece, node.node.plan.id, rank and rank.number
    return ledger, (*origin, *target, ordinals[target]), execution.attempt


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

    def __reduce__(self) -> tuple[object, ...]:
        if self._scope.owner == service.PROCESS and self._scope.number in parts[Scopes].broken:
            parts[SessionStarter].ensure()
            parts[StateService].start_state_actor()  # its receiver may have no link by which to ask for it
        return State, (self._scope,)

    async def create(
        self, name: str, cls: Callable[..., object], /, *args: Any, exist_ok: bool = False, **kwargs: Any
    ) -> Any:
        """Make `cls(*args, **kwargs)` in the state actor. A taken name raises `ValueError`, unless `exist_ok`."""
        return await self._proxy("create", name, cls, exist_ok, *args, **kwargs)

    async def get(self, name: str) -> Any:
        """Return a proxy for the object of this name, or raise `KeyError`."""
        return await self._proxy("get", name)

    async def destroy(self, name: str) -> None:
        """End an object. Its waiting calls, and later ones through its proxies, raise `KeyError`."""
        await self._manage("destroy", _checked(name))

    async def _proxy(self, method: str, name: str, /, *args: Any, **kwargs: Any) -> Proxy:
        scope, number = await self._manage(method, _checked(name), *args, **kwargs)
        return Proxy(ScopeName(scope.owner, scope.number), number, name)

    async def _manage(self, method: str, name: str, /, *args: Any, **kwargs: Any) -> tuple[ScopeName, int]:
        """Return the scope that answered, and the number of the object."""
        outer, closed = self._scope.outer, parts[Scopes].known_closed
        if outer is not None and outer[:2] not in closed:
            try:
                return outer, await _request(outer, 0, name, method, *args, **kwargs)
            except ScopeClosedError:
                closed.append(outer[:2])
        return self._scope, await _request(self._scope, 0, name, method, *args, **kwargs)


def _checked(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"A remote object's name must be a str, not {type(name).__name__}.")
    return "".join(name)  # a plain str, even from a StrEnum


def current_state() -> State:
    """Return the scope of the enclosing `open_state`, or else of the running node's execution."""
    scope = current_scope()
    if scope is None:
        raise RuntimeError(
            "asyncdag.current_state() was called outside any scope. Call it in a node (a batch method has no scope), "
            "or inside `async with asyncdag.open_state()`."
        )
    return State(scope)


@contextlib.asynccontextmanager
async def open_state() -> AsyncIterator[State]:
    """Open a scope for this block and the executions begun in it. Leaving the block closes it, without waiting."""
    scope = ScopeName(service.PROCESS, parts[Scopes].open())
    outer = OPEN_SCOPE.get()
    OPEN_SCOPE.set(scope)
    try:
        yield State(scope)
    finally:
        parts[Scopes].close(scope.number)
        OPEN_SCOPE.set(outer)  # not `reset`: a fixture's two halves run in different contexts
