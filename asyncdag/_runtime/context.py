# cython: binding=True
"""The running call: `Activity`, which is the library's view of it, and the public `current` and `persist`."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from contextvars import Context, ContextVar
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

import anyio

from .._wire.contexts import Ancestry, KeyHolder, ScopeName
from .limiter import Limiter
from .propagation import Propagated
from .resources import ActorIdentity, LoopResources
from .steps import Parent

T = TypeVar("T")


@dataclass(frozen=True)
class CallInfo:
    """A description of the running call, as `asyncdag.current()` returns it.

    In an actor's `__init__` or `lifespan`, `node` names that method, and `execution` and `step` are `None`.

    Attributes:
        actor: A handle to the actor, or the keyed actor, that is running the call. It does not keep the actor alive.
        group: The name of the call's concurrency group, or `None` on the actor's default loop.
        node: The node's name, such as `"Model.embed"`, with `#2`, `#3` and so on where a graph repeats a name.
        execution: A string that all the nodes and attempts of one execution share. It is `None` in a batch method.
        attempt: 0 at the first attempt, and one more for each retry.
        step: An idempotency key: a string that is unique to this node of this execution, and is the same at every
            attempt. It is `None` in a batch method.
        batch: In a batch method, the `contextvars.Context` of each item. Elsewhere it is empty.
        restarts: How many times the actor, the rank's mesh or the keyed actor's host has been restarted.
        key: In a keyed actor, its key. Elsewhere it is `None`.
    """

    actor: Any
    group: str | None
    node: str
    execution: str | None
    attempt: int
    step: str | None
    batch: tuple[Context, ...] = ()
    restarts: int = 0
    key: Any = None


class KeyedActor(Protocol):
    """A keyed actor, as `current` describes it. `_keyed/turns.py` implements this."""

    key: object

    def handle(self) -> object: ...

    def mark(self, ancestry: Ancestry) -> Ancestry: ...


class KeyedStream(Protocol):
    """A keyed actor's stream, as its reader has it. `_keyed/waits.py` implements this."""

    has_ended: bool

    def mark(self, execution: int) -> KeyHolder | None: ...


Around: TypeAlias = Callable[[CallInfo], AbstractContextManager[object]]
"""An observer's hook. It returns a context manager, such as a tracing span, for a call's method to run in."""


class Activity:
    """Base class of calls and batches: work that holds one of its loop's slots while it runs.

    Subclasses set all the attributes.
    """

    __slots__ = (
        "cancelled",
        "entitled",
        "holds_slot",
        "limiter",
        "propagated",
        "resources",
        "task",
        "waiting",
        "waits",
    )

    resources: LoopResources
    limiter: Limiter
    task: asyncio.Task[None] | None
    """The task that runs the activity, or `None` once the activity is over."""
    propagated: Propagated
    """The propagated variables that came with the call."""
    cancelled: bool
    entitled: bool
    """Whether the activity has been given a slot and is not over, so that it takes a slot again after a wait."""
    holds_slot: bool
    waits: int
    """How many of the activity's tasks are in `wait_without_slot`."""
    waiting: str
    """What the library is making the activity wait for, or `""`. `Graph.pending` and the deadlock detector read it."""

    def info(self) -> CallInfo:
        raise NotImplementedError

    def scope(self) -> ScopeName | None:
        """Return the scope of remote objects that the activity's code uses, if it has one."""
        return None

    def as_parent(self) -> Parent | None:
        """Return the source of ids for the work that the activity starts, if it has one."""
        return None

    def may_be_repeated(self) -> bool:
        """Return whether a retry may do the same work again. Unlike `as_parent`, this is cheap."""
        return False

    def is_repeat(self) -> bool:
        """Return whether an earlier attempt may have done the same work."""
        return False

    def lasting_scope(self) -> ScopeName | None:
        """Return the activity's scope, if that can stay open after the activity has ended."""
        return None

    async def wait_without_slot(self, waited: Awaitable[T], reason: str) -> T:
        """Await `waited`, and let another call have the slot meanwhile. `reason` says what is being waited for.

        If several of the activity's tasks wait at once, the last to wake takes the slot back.
        """
        self.waits += 1
        self.waiting = reason
        if self.holds_slot:
            self.holds_slot = False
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
        """Wait for a slot again.

        A cancellation from the method's own code, such as a timeout, is put off until the slot is back, since the
        method may catch it and go on. Cancelling the call itself ends the wait.
        """
        limiter, interruption = self.limiter, None
        if limiter.try_acquire():
            self.holds_slot = True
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
                self.holds_slot = True
            else:
                limiter.release()
        if interruption is not None:
            try:
                raise interruption
            finally:
                del interruption  # Break the reference cycle through this frame.

    def _wants_slot(self) -> bool:
        return self.entitled and not self.holds_slot and not self.waits

    def give_up_slot(self) -> None:
        """Release the slot for good."""
        self.entitled = False
        if self.holds_slot:
            self.limiter.release()
            self.holds_slot = False


def is_destruction(error: BaseException, task: asyncio.Task[None] | None) -> bool:
    """Return whether `error` means that a task's coroutine is being garbage-collected.

    The other source of a `GeneratorExit` is a method that raises it, which happens while its task is the current one.
    """
    return type(error) is GeneratorExit and (task is None or asyncio.current_task(task.get_loop()) is not task)


CURRENT: ContextVar[Activity | None] = ContextVar("asyncdag.current", default=None)
"""The call or batch that the running code belongs to. Tasks that it starts inherit this, and may outlive it."""
OUTSIDE_CALLS: ContextVar[tuple[ActorIdentity, str | None, str]] = ContextVar("asyncdag.outside_calls")
"""In an actor's `__init__` or `lifespan`: the actor, the concurrency group, and the name of that method."""
OPEN_SCOPE: ContextVar[ScopeName | None] = ContextVar("asyncdag.scope", default=None)
"""The scope of the innermost `open_state` block or awaiting function around the running code."""
KEYED_ACTOR: ContextVar[KeyedActor | None] = ContextVar("asyncdag.keyed_actor", default=None)
"""The keyed actor whose `__init__`, `lifespan` or method the running code belongs to."""
KEYED_STREAMS: ContextVar[tuple[KeyedStream, ...]] = ContextVar("asyncdag.keyed_streams", default=())
"""The streams of keyed actors whose readers may be waiting for the running code."""


def current() -> CallInfo:
    """Return a description of the call that this code is running in.

    It works in an actor's `__init__` and `lifespan` too, where `restarts` tells whether to load a checkpoint.

    Returns:
        A `CallInfo`, with the call's `actor`, `group`, `node`, `execution`, `attempt`, `step`, `batch`, `restarts`
        and `key`.

    Raises:
        RuntimeError: The code is not running in an actor.

    Example:
        ```python
        import asyncdag


        class Worker(asyncdag.Actor, max_restarts=1):
            def __init__(self):
                self.origin = "a checkpoint" if asyncdag.current().restarts else "scratch"

            async def describe(self):
                return f"{asyncdag.current().node}, from {self.origin}"


        worker = Worker.remote()
        print(await worker.describe())
        asyncdag.kill(worker, restart=True)
        print(await worker.describe())
        ```

        ```text
        Worker.describe, from scratch
        Worker.describe, from a checkpoint
        ```
    """
    if CURRENT.get() is None and (place := OUTSIDE_CALLS.get(None)) is not None:
        actor, group, method = place
        return describe_call(actor, group, f"{actor.name}.{method}")
    return _running_activity("current").info()


def describe_call(
    actor: ActorIdentity,
    group: str | None,
    node: str,
    execution: str | None = None,
    attempt: int = 0,
    step: str | None = None,
    batch: tuple[Context, ...] = (),
) -> CallInfo:
    if (keyed := KEYED_ACTOR.get()) is not None:
        return CallInfo(keyed.handle(), group, node, execution, attempt, step, batch, actor.restarts, keyed.key)
    return CallInfo(actor.handle(), group, node, execution, attempt, step, batch, actor.restarts)


def persist(variable: ContextVar[T], value: T) -> None:
    """Set a context variable for the rest of this call, and for the calls that start later on this loop.

    Each call runs in its own copy of the context, so a plain `variable.set(value)` does not reach other calls. A
    persisted value does not reach the actor's other loops, and is lost if the actor restarts. A value that a caller
    propagates takes precedence over it.

    Args:
        variable: The context variable to set.
        value: Its new value.

    Raises:
        RuntimeError: The code is not in a call, or is a keyed actor's. In `__init__` and `lifespan`, use `variable.set`
            instead.

    Example:
        ```python
        import contextvars

        import asyncdag

        SEED = contextvars.ContextVar("SEED", default=0)


        class Sampler(asyncdag.Actor):
            async def reseed(self, seed):
                asyncdag.persist(SEED, seed)

            async def seed(self):
                return SEED.get()


        sampler = Sampler.remote()
        await sampler.reseed(42)
        print(await sampler.seed())
        ```

        ```text
        42
        ```
    """
    if KEYED_ACTOR.get() is not None:
        raise RuntimeError(
            "asyncdag.persist() does not work in a keyed actor, as every key on its host would see the value. "
            "Keep the value in an attribute, or set the variable in lifespan."
        )
    _running_activity("persist").resources.persist(variable, value)
    variable.set(value)


def _running_activity(asker: str) -> Activity:
    activity = CURRENT.get()
    if activity is None:
        raise RuntimeError(f"asyncdag.{asker}() works only inside a method that an actor is running.")
    return activity


async def wait_without_slot(waited: Awaitable[T], reason: str) -> T:
    """Await `waited`. If this is a call's code on the call's own loop, give up the call's slot meanwhile."""
    activity = CURRENT.get()
    if activity is None or activity.resources.loop is not asyncio.get_running_loop():
        return await waited
    return await activity.wait_without_slot(waited, reason)
