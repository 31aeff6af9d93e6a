"""Calls that an actor's own code makes to its batch methods, as in `await self.method(item)`.

In an actor, the item joins the batch that the method's loop is gathering from all callers. The item goes straight to
that loop's `Batcher`, and not over a link, so the call also works in a lifespan, on a private method and while the
actor stops. The caller gives up its concurrency slot while it waits, since the batch needs a slot to run.

On a plain object or a mesh's rank, the item runs at once as a batch of one. Its result is copied in the same way, so
that a plain object behaves as its actor does.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable
from time import perf_counter
from typing import Any, TypeVar, cast

from .._engine.execution import current_parent
from .._engine.stream import Stream
from .._plan.batch_member import BatchMember
from .._plan.specs import batch_signature
from .._runtime.context import CURRENT, wait_without_slot
from .._transport import service
from .._wire.payloads import ByReference, Payload
from .._worker.actor_loop import STARTING
from .._worker.actor_process import ActorProcess, process_of
from .._worker.batch_sizes import measure, size_function
from .._worker.batches import Arguments, Batch, Batcher, check_results, is_ending, with_defaults
from .._worker.generators import items_of
from .._worker.self_calls import SelfCall
from .contents import copy_data

T = TypeVar("T")


def call_on_self(instance: object, member: BatchMember, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a batch method with one item. Return a coroutine for the result, or a stream for a generator method."""
    kind = type(instance)
    name, batch = f"{kind.__name__}.{member.name}", CURRENT.get()
    if type(batch) is Batch and batch.name == name and member.name in vars(instance):
        # The instance has replaced the method with a wrapper, and the running batch is calling through that wrapper.
        # So the arguments are already lists.
        return member.on_lists(instance)(*args, **kwargs)
    spec = member.spec(kind)
    spec.check(kind.__name__, args, kwargs)
    item = _Item(instance, member, name, (args, kwargs))
    return Stream(item.stream(), name) if spec.streams else item.result()


class _Item:
    """One call of a batch method on `self`.

    Whether the instance is an actor is checked only when the call is awaited, because `__init__` may have created the
    call before the instance became one.
    """

    __slots__ = ("_arguments", "_instance", "_member", "_name")

    def __init__(self, instance: object, member: BatchMember, name: str, arguments: Arguments) -> None:
        self._instance = instance
        self._member = member
        self._name = name
        self._arguments = arguments

    async def result(self) -> Any:
        if (process := process_of(self._instance)) is None:
            results = self._run_batch_of_one()
            results = check_results(self._name, await results if inspect.isawaitable(results) else results, 1)
            return copy_data(_unwrap(results))
        call, batcher, opened = await self._find_batcher(process)

        async def submit() -> list[Payload]:
            await opened.wait()
            return await batcher.submit(call, self._arguments, _copy_result, perf_counter())

        return _result_in(await self._on_loop(call, submit))

    async def stream(self) -> AsyncGenerator[Any, None]:
        """Yield `None` to signal the start, as `Stream` expects, and then the items."""
        yield None
        if (process := process_of(self._instance)) is None:
            async with contextlib.aclosing(items_of(self._run_batch_of_one(), self._name)) as steps:
                async for results in steps:
                    if is_ending((results := check_results(self._name, results, 1))[0]):
                        return
                    yield copy_data(_unwrap(results))
            return
        call, batcher, opened = await self._find_batcher(process)
        items = batcher.stream(call, self._arguments, _copy_result, perf_counter())

        async def take() -> Any:
            await opened.wait()
            return await anext(items, None)

        try:
            while (outputs := await self._on_loop(call, take)) is not None:
                yield _result_in(outputs)
        finally:
            if (loop := call.resources.loop) is asyncio.get_running_loop():
                await items.aclose()
            else:  # The batch's loop may be blocked, and leaving a stream must not wait for it.
                service.post(loop, lambda: call.resources.start_task(_close(items), f"{self._name} (leaving)"))

    def _run_batch_of_one(self) -> Any:
        args, kwargs = with_defaults(batch_signature(self._member.__wrapped__), self._arguments)
        if (size := size_function(self._member)) is not None:
            measure(self._name, size, args, kwargs)  # An actor would refuse an item that has no valid size.
        method = self._member.on_lists(self._instance)
        return method(*[[value] for value in args], **{name: [value] for name, value in kwargs.items()})

    async def _find_batcher(self, process: ActorProcess) -> tuple[SelfCall, Batcher, asyncio.Event]:
        """Return a record of this call, the method's batcher, and an event that is set once its loop runs batches."""
        spec, parent = self._member.spec(type(self._instance)), current_parent()
        process.spec.check_group(spec.name, spec.group)
        ancestry = parent.start_child(f"self {self._name}") if parent and parent.may_be_repeated else None
        if (starting := STARTING.get()) is not None:
            starting.open_early()  # The caller is a lifespan that has yet to yield, so batches cannot wait for it.
        loop = await process.loop_of(spec.group)
        return SelfCall(loop.resources, self._name, ancestry), loop.batchers.of_member(self._member), loop.opened

    async def _on_loop(self, call: SelfCall, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` on the batch's loop, and wait without holding a slot. Cancelling the wait cancels `work`."""
        loop, reason = call.resources.loop, f"a batch of {self._name}"
        if loop is asyncio.get_running_loop():
            return await wait_without_slot(work(), reason)

        async def run() -> list[Any]:
            try:
                # The slot is given up here too: the caller may be in a thread that a call on the batch's loop awaits.
                return [await wait_without_slot(work(), reason)]
            except BaseException as error:
                # Return the exception as a value. `SystemExit` raised in a task would stop the loop, and a future that
                # crosses threads replaces some other exceptions.
                return [error]

        result: T = _unwrap(
            await wait_without_slot(asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(), loop)), reason)
        )
        return result


def _unwrap(results: list[Any]) -> Any:
    """Return the one result in a list, or raise it if it is an exception."""
    if issubclass(type(results[0]), BaseException):
        raise results.pop()  # No frame may hold the exception, as that would be a reference cycle.
    return results[0]


def _copy_result(result: Any) -> list[Payload]:
    """Copy a result's data, because the next batch may refill the same buffers before the caller has used them."""
    return [ByReference(copy_data(result))]


def _result_in(outputs: list[Payload]) -> Any:
    return cast(ByReference, outputs[0]).value


async def _close(items: Any) -> None:
    while items.ag_running:  # A cancelled wait for an item has yet to wake, and `aclose` would raise until it has.
        await asyncio.sleep(0)
    await items.aclose()
