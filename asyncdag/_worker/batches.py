"""Batch methods: collecting many calls into one run of the method, and giving each call its own result.

Each call submits its arguments, as an *item*, to the method's `Batcher`, and waits on a future called its *answer*.
When the items add up to `max_size`, or the oldest has waited for `max_wait`, the batcher takes one of the loop's slots
and starts a `Batch`. The batch calls the method with a list for each parameter, and resolves the answers.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import inspect
import logging
import threading
import types
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence, Set, Sized
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias, cast

from .._errors import Error
from .._plan.batch_member import BatchMember, on_lists
from .._plan.plan import Node
from .._plan.specs import Batching, batch_signature
from .._runtime.context import CURRENT, Activity, CallInfo, describe_call, is_destruction
from .._runtime.packer import Pack
from .._runtime.resources import LoopResources
from .._runtime.steps import Parent
from .._transport import service
from .._wire.failures import traceback_of
from .._wire.payloads import Payload, own_all
from .batch_sizes import Places, measure, size_function
from .generators import Items, items_of
from .self_calls import SelfCall

_SELF_WINDOW = 64
"""How many results a streaming batch may queue for a reader that called it on `self`, where no link buffers them."""

_parent_lock = threading.Lock()  # Stops two threads of one batch from each making a `Parent`.
logger = logging.getLogger("asyncdag")


_Keywords: TypeAlias = tuple[str, ...]
"""The names of an item's keyword arguments. Their values are the last of the item's `values`."""


class _Item(NamedTuple):
    """One call's contribution to a batch."""

    call: Activity
    values: Sequence[Any]
    keywords: _Keywords
    size: float
    pack: Pack
    context: contextvars.Context
    due: float
    """The `perf_counter` time at which the item will have waited for `max_wait`."""
    queue: asyncio.Queue[list[Payload] | None] | None
    """For a streaming method: the packed outputs that the call has yet to send, followed by `None` at the end."""
    is_repeat: bool
    """Whether an earlier attempt may have submitted this item.

    A repeat runs in a batch of its own, because its batch is refused if the item's earlier batch called a remote
    object.
    """


@dataclass(slots=True)
class _Raised:
    """An exception as the result of an answer, with the traceback that it had at that moment."""

    error: BaseException
    traceback: types.TracebackType | None


_Answer: TypeAlias = asyncio.Future[list[Payload] | _Raised]
"""Resolves to an item's outputs (a payload for each of its node's edges), or to its exception."""


Arguments: TypeAlias = tuple[Sequence[Any], Mapping[str, Any]]


def _outputs(result: list[Payload] | _Raised) -> list[Payload]:
    """Return the outputs in an answer's result, or raise its exception."""
    if isinstance(result, _Raised):
        # Reset the traceback: several items may share one exception, and each `raise` would add to it.
        raise BaseException.with_traceback(result.error, result.traceback)
    return result


def with_defaults(signature: inspect.Signature | None, arguments: Arguments) -> Arguments:
    """Return an item's arguments with defaults filled in, so that all items pass their parameters in the same way."""
    args, kwargs = arguments
    if signature is None or (not kwargs and len(args) == len(signature.parameters)):
        return arguments
    (filled := signature.bind(*args, **kwargs)).apply_defaults()
    return filled.args, filled.kwargs


def check_results(name: str, results: Any, count: int) -> list[Any]:
    """Return a batch method's results as a list. Raise `Error` unless there is one result for each of `count` items."""
    # A mapping or a data frame has a length too, but iterating over it gives its keys.
    if (
        isinstance(results, str | bytes | Mapping | Set)
        or not isinstance(results, Sized)
        or hasattr(results, "columns")
    ):
        raise Error(f"{name} must return a list with a result for each item, not {type(results).__name__}.")
    if len(results) != count:
        raise Error(f"{name} was given {count} items, but returned {len(results)} results.")
    return list(cast(Any, results))


def is_ending(result: object) -> bool:
    """Return whether a streaming batch method yielded `StopAsyncIteration` for an item, to end that item's stream."""
    return result is StopAsyncIteration or type(result) is StopAsyncIteration


class Batch(Activity):
    """One run of a batch method. It starts out holding one of the loop's slots, which its `Batcher` took for it."""

    _parent: Parent | None = None
    _parent_known = False
    runner: asyncio.Task[object] | None = None
    """The batch's task. Unlike `task`, this is set even before the task has started to run."""

    def __init__(self, resources: LoopResources, name: str, items: Mapping[_Answer, _Item]) -> None:
        self.resources = resources
        self.limiter = resources.limiter
        self.name = name
        self.items = items
        self.cancelled = self._closing = False
        self.entitled = self.holds_slot = True
        self.task, self.propagated, self.waits, self.waiting = None, (), 0, ""

    def info(self) -> CallInfo:
        contexts = tuple(item.context for item in self.items.values())
        return describe_call(self.resources.actor, self.resources.group, self.name, batch=contexts)

    def as_parent(self) -> Parent | None:
        if not self._parent_known:
            parent = Parent.of_batch(filter(None, [item.call.as_parent() for item in self.items.values()]))
            with _parent_lock:
                self._parent, self._parent_known = self._parent or parent, True
        return self._parent

    def may_be_repeated(self) -> bool:
        return any(item.call.may_be_repeated() for item in self.items.values())

    def has_abandoned(self, step: str | None) -> bool:
        """Return whether the batch has an item with this step id whose call has been cancelled."""
        return any(answer.cancelled() and item.call.info().step == step for answer, item in self.items.items())

    def abandon_one(self) -> None:
        """Note that an item's call was cancelled, and cancel the batch if no other item is waiting for it."""
        if all(answer.done() for answer in self.items):
            self.cancelled = True
            if self.task is not None and not self._closing:
                self.task.cancel()

    async def run(self, find: Callable[[object], Callable[..., Any]]) -> None:
        """Call the method and answer every item. `find` looks the method up on the actor's object."""
        CURRENT.set(self)
        try:
            if not self.cancelled:
                self.task = asyncio.current_task()
                self.resources.hub.writer.flush()
                first = next(iter(self.items.values()))
                lists = [list(column) for column in zip(*[item.values for item in self.items.values()], strict=True)]
                count = len(lists) - len(first.keywords)
                named = dict(zip(first.keywords, lists[count:], strict=True))
                results = find(self.resources.actor.instance)(*lists[:count], **named)
                if first.queue is not None:
                    await self._stream(items_of(results, self.name))
                else:
                    self.answer(self._checked(await results if inspect.isawaitable(results) else results))
        except BaseException as error:
            if is_destruction(error, self.task):
                raise
            self.answer([error] * len(self.items))
        finally:
            self.task = results = None  # An exception among the results may refer to this frame.
            self.give_up_slot()

    async def _stream(self, generator: Items) -> None:
        """Run a streaming batch method, which yields a list with one result for each item, at its readers' pace."""
        on_self = any(type(item.call) is SelfCall for item in self.items.values())
        try:
            async for results in generator:
                self.answer(self._checked(results))
                if all(answer.done() for answer in self.items):
                    break
                await asyncio.sleep(0)  # Let the calls send these results.
                self.resources.hub.writer.flush()
                if on_self and self.limiter.queued:
                    # A reader that called the method on `self` needs a slot to take its result.
                    await self.wait_without_slot(asyncio.sleep(0), "a slot")
                for answer, item in self.items.items():
                    window = _SELF_WINDOW if type(item.call) is SelfCall else 1
                    if item.queue is not None and item.queue.qsize() >= window and not answer.done():
                        await self.wait_without_slot(item.queue.join(), "its slowest reader")
        finally:
            self._closing = True
            await generator.aclose()
        self.answer([StopAsyncIteration] * len(self.items))

    def ended(self, task: asyncio.Task[object]) -> None:
        """The task's done callback. It answers the items if the task was cancelled before it started to run."""
        self.runner = None
        if task.cancelled():
            self.fail(asyncio.CancelledError())

    def fail(self, error: BaseException) -> None:
        """End a batch whose task never ran, giving every item this error."""
        self.answer([error] * len(self.items))
        self.give_up_slot()

    def _checked(self, results: Any) -> list[Any]:
        return check_results(self.name, results, len(self.items))

    def answer(self, results: list[Any]) -> None:
        """Give each waiting item its result. A result that is an exception is raised in the item's call."""
        for (answer, item), result in zip(self.items.items(), results, strict=True):
            if answer.done():
                continue
            try:
                # Copy the result at once, as the next batch may overwrite the same buffer before the item's task wakes.
                if item.queue is not None and is_ending(result):
                    answer.set_result([])
                elif issubclass(type(result), BaseException):
                    answer.set_result(_Raised(result, traceback_of(result)))
                elif item.queue is not None:
                    item.queue.put_nowait(own_all(item.pack(result)))
                else:
                    answer.set_result(own_all(item.pack(result)))
            except BaseException as error:
                answer.set_result(_Raised(error, traceback_of(error)))


class Batcher:
    """Collects the items of one batch method on one loop, from all graphs, direct calls and calls on `self`."""

    def __init__(self, resources: LoopResources, method: str, batching: Batching, hidden: BatchMember | None) -> None:
        """`hidden` is the method itself, if a subclass overrides it so that it cannot be looked up by name."""
        member = hidden or inspect.getattr_static(type(resources.actor.instance), method)
        self._size = size_function(member)
        self.places = Places(batching.max_size, is_sized=self._size is not None)
        self._resources = resources
        self._find = hidden.on_lists if hidden else functools.partial(on_lists, name=method)
        self._name = f"{resources.actor.name}.{method}"
        self._batching = batching
        self._signature = batch_signature(member)
        self._waiting: OrderedDict[_Answer, _Item] = OrderedDict()
        self.running: dict[_Answer, Batch] = {}
        """The batch that each item is running in."""
        self._gathering = False
        self.gatherer: asyncio.Task[object] | None = None
        self._filled: asyncio.Future[None] | None = None

    async def submit(self, call: Activity, arguments: Arguments, pack: Pack, arrived: float) -> list[Payload]:
        """Add a call's item to the next batch, and return the item's outputs. `arrived` is a `perf_counter` time."""
        if is_repeat := call.is_repeat():
            await self._outwait_earlier_batch(call)
        answer = self._enter(call, arguments, pack, arrived, None, is_repeat)
        try:
            return _outputs(await answer)
        finally:
            self._leave(answer)

    async def _outwait_earlier_batch(self, call: Activity) -> None:
        """Before repeating an item, wait for any batch that is still running the item's cancelled earlier attempt.

        If the repeat were the first to call a remote object, the state actor would refuse the earlier batch, and all of
        that batch's other items would fail.
        """
        step = call.info().step
        for batch in set(self.running.values()):
            if batch.has_abandoned(step) and (unanswered := [answer for answer in batch.items if not answer.done()]):
                await call.wait_without_slot(asyncio.wait(unanswered), "its earlier batch to end")

    async def stream(
        self, call: Activity, arguments: Arguments, pack: Pack, arrived: float
    ) -> AsyncGenerator[Any, None]:
        """Like `submit`, for a streaming method: yield the outputs of each of this call's results."""
        queue: asyncio.Queue[list[Payload] | None] = asyncio.Queue()
        answer = self._enter(call, arguments, pack, arrived, queue, call.is_repeat())
        answer.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while (outputs := await queue.get()) is not None:
                queue.task_done()
                yield outputs
            queue.task_done()
            _outputs(answer.result())
        finally:
            self._leave(answer)
            while not queue.empty():  # The batch may be waiting for the queue to empty.
                queue.get_nowait()
                queue.task_done()

    def _enter(
        self,
        call: Activity,
        arguments: Arguments,
        pack: Pack,
        arrived: float,
        queue: asyncio.Queue[Any] | None,
        is_repeat: bool,
    ) -> _Answer:
        """Add an item to those waiting for a batch, and return its answer. The caller must later call `_leave`."""
        args, kwargs = with_defaults(self._signature, arguments)
        size = 1.0 if self._size is None else measure(self._name, self._size, args, kwargs)
        answer: _Answer = self._resources.loop.create_future()
        if not self._gathering:
            self._start_gathering()
        due, values = arrived + self._batching.max_wait, (*args, *kwargs.values())
        context = contextvars.copy_context()
        self._waiting[answer] = _Item(call, values, tuple(kwargs), size, pack, context, due, queue, is_repeat)
        self.places.add(call, size)
        if self.places.are_full:
            self._wake()
        call.waiting = "its batch"
        return answer

    def _leave(self, answer: _Answer) -> None:
        """Forget an item whose call has finished or has been cancelled."""
        answer.cancel()
        if not answer.cancelled() and isinstance(raised := answer.result(), _Raised):
            del raised.error, raised.traceback  # Break the reference cycle: the traceback's frames hold the answer.
        waited, batch = self._waiting.pop(answer, None), self.running.pop(answer, None)
        if answer.cancelled() and batch is not None:
            batch.abandon_one()
        elif waited is not None:
            self.places.remove([waited.size])
            if not self._waiting:
                self._wake()

    def _start_gathering(self) -> None:
        self.gatherer = self._resources.start_task(self._gather(), f"{self._name} (gathering)")
        self.gatherer.add_done_callback(self._gathered)
        self._gathering = True

    def _gathered(self, task: asyncio.Task[object]) -> None:
        """Fail the waiting items if the gathering task raised, or if user code cancelled it, even before it started."""
        if task is self.gatherer:
            self.gatherer = None
        if (error := asyncio.CancelledError() if task.cancelled() else task.exception()) is None:
            return
        if not task.cancelled():
            logger.error("The items of %s could not be gathered.", self._name, exc_info=error)
        self._gathering = False
        for answer in self._waiting:
            if not answer.done():
                answer.set_result(_Raised(error, None))

    def _wake(self) -> None:
        if self._filled is not None:
            service.wake(self._filled)

    def _delay(self) -> float:
        """Return how many seconds remain before the next batch should start."""
        if not self._waiting or self.places.are_full:
            return 0.0
        first = next(iter(self._waiting.values()))
        return 0.0 if first.is_repeat else first.due - perf_counter()

    async def _gather(self) -> None:
        """Start batches, each when it is full or due and a slot is free, until no item is waiting."""
        resources = self._resources
        if not self._waiting:  # An eager task factory has started this task before its first item was added.
            await asyncio.sleep(0)
        while self._waiting:
            if (delay := self._delay()) > 0:
                self._filled = resources.loop.create_future()
                await asyncio.wait([self._filled], timeout=max(delay, 0.001))
                continue
            await resources.limiter.acquire()
            try:
                await self.places.let_in_queue()
                # If the previous batch blocked the loop, there are results to send and new items to read. Let the loop
                # do that before the next batch starts.
                for _ in range(1 if self.places.are_full else 3):
                    await asyncio.sleep(0)
            except BaseException:
                resources.limiter.release()
                raise
            self._start()
        self._gathering = False

    def _start(self) -> None:
        """Start a batch of the oldest waiting items, and hand it the slot that `_gather` has taken."""
        items: dict[_Answer, _Item] = {}
        # Sort by arrival. A call that had to wait for its place wakes one iteration late, and so may have been added
        # after a later call.
        waiting = sorted(self._waiting.items(), key=lambda pair: pair[1].due)
        if not waiting:
            self._resources.limiter.release()
            return
        (_, first), room = waiting[0], float(self._batching.max_size)
        for answer, item in waiting[:1] if first.is_repeat else waiting:
            # Items can differ in their parameters only if a decorator hides the method's signature.
            is_alike = (item.keywords, len(item.values)) == (first.keywords, len(first.values))
            if item is not first and (item.is_repeat or not is_alike):
                continue
            if item is not first and item.size > room:
                break
            room -= item.size
            items[answer] = self._waiting.pop(answer)
            item.call.give_up_slot()
        self.places.remove([item.size for item in items.values()])
        batch = Batch(self._resources, self._name, items)
        self.running.update(dict.fromkeys(items, batch))
        try:
            task = batch.runner = self._resources.start_task(batch.run(self._find), self._name)
            task.add_done_callback(batch.ended)
        except Exception as error:
            batch.fail(error)


class Batchers:
    """One loop's batchers. Each is created when a plan, or a call on `self`, first uses its method."""

    def __init__(self, resources: LoopResources) -> None:
        self._resources = resources
        self._by_method: dict[str | BatchMember, Batcher] = {}

    def of(self, node: Node) -> Batcher:
        name = node.method
        assert isinstance(name, str) and node.batching is not None
        return self._of(name, node.batching, None)

    def of_member(self, member: BatchMember) -> Batcher:
        """Return the batcher for a call on `self`. Any thread may call this."""
        kind = type(self._resources.actor.instance)
        batching = cast(Batching, member.spec(kind).batching)
        return self._of(member.name, batching, member if list(member.overrides(kind)) else None)

    def _of(self, name: str, batching: Batching, hidden: BatchMember | None) -> Batcher:
        table, key = self._by_method, hidden or name
        return table.get(key) or table.setdefault(key, Batcher(self._resources, name, batching, hidden))

    def running(self) -> set[Batch]:
        """Return the batches that are running. Any thread may call this."""
        return {batch for one in list(self._by_method.values()) for batch in one.running.copy().values()}

    def serving(self) -> set[asyncio.Task[object] | None]:
        """Return the tasks that are gathering items, or are running a batch for which some item still waits."""
        batchers = list(self._by_method.values())
        wanted = {batch.runner for one in batchers for answer, batch in one.running.items() if not answer.done()}
        return wanted | {one.gatherer for one in batchers}
