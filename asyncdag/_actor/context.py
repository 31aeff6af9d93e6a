"""The running call, as its code sees it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from contextvars import Context, ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import anyio

from .._protocol.addresses import LoopAddress
from .._protocol.messages import PackedContext
from .limits import Limiter
from .propagation import Propagated
from .resources import LoopResources

T = TypeVar("T")


class ScopeName(NamedTuple):
    owner: str
    """The process that opened the scope."""
    number: int
    via: LoopAddress = LoopAddress()
    """A loop that has a link from the owner, through which the owner can be asked to start its state actor."""
    outer: ScopeName | None = None
    """For work begun by a task that has outlived its call: that call's scope, to be used for as long as it is open."""


class ExecutionContext(NamedTuple):
    """What a call knows of its execution."""

    number: int
    attempt: int
    scope: ScopeName
    ledger: int
    """Under which number calls to remote objects are remembered for later attempts. 0 if they are not."""
    piece: int
    """Within which its node's id is unique. For a fixed graph, that is the execution's number."""
    trace: int
    """The trace that wants this attempt's timings, or 0."""

    @classmethod
    def unpack(cls, packed: PackedContext) -> ExecutionContext:
        number, attempt, owner, scope, via, outer, ledger, piece, trace = packed
        around = outer and ScopeName(outer[0], outer[1], LoopAddress(outer[2]))
        return cls(number, attempt, ScopeName(owner, scope, LoopAddress(via), around), ledger, piece, trace)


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


Around: TypeAlias = Callable[[CallInfo], AbstractContextManager[object]]
"""Returns what an observer wants a call's method to run in."""


class Activity:
    """A call or a batch: something that holds one of its loop's slots while it runs."""

    resources: LoopResources
    limiter: Limiter
    task: asyncio.Task[None] | None = None
    """`None` once it is over."""
    propagated: Propagated = ()
    cancelled: bool
    entitled = False
    """Whether it has had its slot and is not over, so that it gets one back after a wait."""
    held = False
    waits = 0
    waiting = ""
    """What it is waiting for, if that is the library's doing."""

    def info(self) -> CallInfo:
        raise NotImplementedError

    def scope(self) -> ScopeName | None:
        return None

    def lasting_scope(self) -> ScopeName | None:
        """Return its scope, if that can stay open after it has ended."""
        return None

    async def aside(self, waited: Awaitable[T], reason: str) -> T:
        """Wait without holding a slot. Where several of a call's tasks wait, the last to wake takes it back."""
        self.waits += 1
        self.waiting = reason
        if self.held:
            self.held = False
            self.limiter.release()
        try:
            return await waited
        finally:
            self.waits -= 1
            if self._wants_slot() and not self.cancelled:
                await self._retake_slot()
            if not self.waits:
                self.waiting = ""

    async def _retake_slot(self) -> None:
        """Wait for a slot, even through the call's own timeout, since the call may catch that and go on."""
        limiter, interruption = self.limiter, None
        if limiter.try_acquire():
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
            self.limiter.release()
            self.held = False


def is_destruction(error: BaseException, task: asyncio.Task[None] | None) -> bool:
    """Return whether a task's coroutine is being collected, as opposed to its method raising `GeneratorExit`."""
    return type(error) is GeneratorExit and (task is None or asyncio.current_task(task.get_loop()) is not task)


CURRENT: ContextVar[Activity | None] = ContextVar("asyncdag.current", default=None)
OPEN_SCOPE: ContextVar[ScopeName | None] = ContextVar("asyncdag.scope", default=None)


def current() -> CallInfo:
    """Return the running call's actor, group, node, execution and attempt."""
    return _running("current").info()


def persist(variable: ContextVar[T], value: T) -> None:
    """Set a variable for the rest of this call, and for the calls that start later on this loop."""
    _running("persist").resources.persist(variable, value)
    variable.set(value)


def _running(asker: str) -> Activity:
    activity = CURRENT.get()
    if activity is None:
        raise RuntimeError(f"asyncdag.{asker}() works only inside a method that an actor is running.")
    return activity


async def aside(waited: Awaitable[T], reason: str) -> T:
    """Wait, and if this is a call's code on the call's own loop, hold no slot meanwhile."""
    activity = CURRENT.get()
    if activity is None or activity.resources.loop is not asyncio.get_running_loop():
        return await waited
    return await activity.aside(waited, reason)
