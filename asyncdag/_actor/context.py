"""The running call, as its code sees it, and the layers of its context."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from contextvars import Context, ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import anyio

from .._codec import values as codec
from .._interfaces import Payload

if TYPE_CHECKING:
    from .loops import Host

T = TypeVar("T")

Request: TypeAlias = tuple[tuple[Payload, Any], ...]
"""The request layer: each variable, encoded, with its value."""


class ScopeName(NamedTuple):
    owner: str
    """The process that opened the scope."""
    number: int
    via: bytes = b""
    """A loop that has a link from the owner, through which the owner can be asked to start its state actor."""


class Details(NamedTuple):
    """What an attempt's messages carry besides values. Most attempts need none."""

    execution: int
    attempt: int
    scope: tuple[str, int, bytes]
    ledger: int
    """Under which number calls to remote objects are remembered for later attempts. 0 if they are not."""
    request: Request = ()
    trace: int = 0
    """The trace that wants this attempt's timings."""
    around: Any = None
    """Called with each call's `CallInfo`, to give a context manager that the method runs in."""


@dataclass(frozen=True)
class CallInfo:
    """What `current()` tells a call about itself."""

    actor: Any
    """A handle to the actor, which does not keep it alive."""
    group: str | None
    node: str
    execution: str | None
    """The same for all the nodes and attempts of one execution. A batch has none."""
    attempt: int
    batch: tuple[Context, ...] = ()
    """In a batch method, the context of each item."""


class Activity:
    """A call or a batch: something that holds one of its loop's slots while it runs."""

    __slots__ = ("cancelled", "entitled", "held", "host", "waiting", "waits")

    host: Host
    cancelled: bool
    entitled: bool
    """Whether it has had its slot and is not over, so that it gets one back after a wait."""
    held: bool
    waits: int
    waiting: str
    """What it is waiting for, if that is the library's doing."""

    def info(self) -> CallInfo:
        raise NotImplementedError

    def scope(self) -> ScopeName | None:
        return None

    def request(self) -> Request:
        return ()

    async def aside(self, waited: Awaitable[T], reason: str) -> T:
        """Wait without holding a slot. Where several of a call's tasks wait, the last to wake takes it back."""
        self.waits += 1
        self.waiting = reason
        if self.held:
            self.held = False
            self.host.limiter.release()
        try:
            return await waited
        finally:
            self.waits -= 1
            if self._wants_slot() and not self.cancelled:
                await self._retake_slot()
            if not self.waits:
                self.waiting = ""

    async def _retake_slot(self) -> None:
        """The call's own timeout has to wait for the slot too, since the call may catch it and go on."""
        limiter, interruption = self.host.limiter, None
        if limiter.free > 0:
            limiter.free -= 1
            self.held = True
            return
        self.waiting = "a slot"
        while self._wants_slot() and not self.cancelled:
            try:
                with anyio.CancelScope(shield=True):
                    await limiter.acquire()
            except asyncio.CancelledError as error:
                interruption = error
                continue
            if self._wants_slot():
                self.held = True
            else:
                limiter.release()
        if interruption is not None:
            raise interruption

    def _wants_slot(self) -> bool:
        return self.entitled and not self.held and not self.waits

    def give_up_slot(self) -> None:
        self.entitled = False
        if self.held:
            self.held = False
            self.host.limiter.release()


def is_destruction(error: BaseException, task: asyncio.Task[Any] | None) -> bool:
    """Whether a task's coroutine is being collected, as opposed to its method raising `GeneratorExit`."""
    return isinstance(error, GeneratorExit) and (task is None or asyncio.current_task(task.get_loop()) is not task)


CURRENT: ContextVar[Activity | None] = ContextVar("asyncdag.current", default=None)
OPEN_SCOPE: ContextVar[Any] = ContextVar("asyncdag.scope", default=None)

propagated: list[ContextVar[Any]] = []


def current() -> CallInfo:
    """Tell the running call its actor, group, node, execution and attempt."""
    return _running("current").info()


def persist(variable: ContextVar[T], value: T) -> None:
    """Set a variable for the rest of this call, and for the calls that start later on this loop."""
    _running("persist").host.persist(variable, value)
    variable.set(value)


def propagate(variable: ContextVar[T]) -> ContextVar[T]:
    """From now on, send this variable's value along with every call and execution that this process starts."""
    if not isinstance(variable, ContextVar):
        raise TypeError(f"propagate takes a ContextVar, not {type(variable).__name__}.")
    if variable not in propagated:
        propagated.append(variable)
    return variable


def _running(asker: str) -> Activity:
    activity = CURRENT.get()
    if activity is None:
        raise RuntimeError(f"asyncdag.{asker}() works only inside a method that an actor is running.")
    return activity


async def aside(waited: Awaitable[T], reason: str) -> T:
    """Wait, and if this is a call's code on the call's own loop, hold no slot meanwhile."""
    activity = CURRENT.get()
    if activity is None or activity.host.loop is not asyncio.get_running_loop():
        return await waited
    return await activity.aside(waited, reason)


_UNSET = object()
_variables: dict[Payload, ContextVar[Any]] = {}


def _variable(key: Payload) -> ContextVar[Any]:
    if key not in _variables:
        _variables[key] = codec.restore(key)
    return _variables[key]


def gather_request(activity: Activity | None) -> Request:
    """Read the variables that this process propagates, and those that reached the running call."""
    variables = dict.fromkeys(propagated)
    if activity is not None:
        variables.update({_variable(key): None for key, _ in activity.request()})
    values = [(variable, variable.get(_UNSET)) for variable in variables]
    return tuple([(codec.variable_key(variable), value) for variable, value in values if value is not _UNSET])


def apply_request(request: Request) -> None:
    for key, value in request:
        _variable(key).set(value)


def request_names(request: Request) -> str:
    return ", ".join(repr(_variable(key).name) for key, _ in request)
