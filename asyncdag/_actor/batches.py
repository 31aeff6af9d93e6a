"""Gathering the calls of a batch method into one run of it."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import logging
import types
from collections import OrderedDict
from collections.abc import Mapping, Set, Sized
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias, cast

from .._codec.failures import traceback_of
from .._codec.payloads import Payload, own_all
from .._errors import Error
from .._graph.plans import Node
from .._graph.specs import Batching
from .._transport import service
from .context import CURRENT, Activity, CallInfo, is_destruction
from .limits import Limiter
from .packing import Pack
from .resources import LoopResources

logger = logging.getLogger("asyncdag")


class _Item(NamedTuple):
    call: Activity
    value: Any
    pack: Pack
    context: contextvars.Context
    due: float


class _Raised(NamedTuple):
    error: BaseException
    traceback: types.TracebackType | None


_Answer: TypeAlias = asyncio.Future[list[Payload] | _Raised]


class Batch(Activity):
    def __init__(self, resources: LoopResources, name: str, items: Mapping[_Answer, _Item]) -> None:
        self.resources = resources
        self.limiter = resources.limiter
        self.name = name
        self.items = items
        self.wanted = len(items)
        self.cancelled = False
        self.entitled = self.held = True

    def info(self) -> CallInfo:
        contexts = tuple(item.context for item in self.items.values())
        return CallInfo(self.resources.actor.handle(), self.resources.group, self.name, None, 0, contexts)

    def abandon_one(self) -> None:
        self.wanted -= 1
        if not self.wanted:
            self.cancelled = True
            if self.task is not None:
                self.task.cancel()

    async def run(self, method: str) -> None:
        CURRENT.set(self)
        try:
            if not self.cancelled:
                self.task = asyncio.current_task()
                self.resources.hub.writer.flush()
                results = getattr(self.resources.actor.instance, method)([item.value for item in self.items.values()])
                self.answer(self._checked(await results if inspect.isawaitable(results) else results))
        except BaseException as error:
            if is_destruction(error, self.task):
                raise
            self.answer([error] * len(self.items))
        finally:
            self.task = None
            self.give_up_slot()

    def fail(self, error: BaseException) -> None:
        """End a batch whose task never took its first step."""
        self.answer([error] * len(self.items))
        self.give_up_slot()

    def _checked(self, results: Any) -> list[Any]:
        # A mapping or a table has a length too, but gives its keys.
        if (
            isinstance(results, str | bytes | Mapping | Set)
            or not isinstance(results, Sized)
            or hasattr(results, "columns")
        ):
            raise Error(f"{self.name} must return a list with a result for each item, not {type(results).__name__}.")
        if len(results) != len(self.items):
            raise Error(f"{self.name} was given {len(self.items)} items, but returned {len(results)} results.")
        return list(cast(Any, results))

    def answer(self, results: list[Any]) -> None:
        for (answer, item), result in zip(self.items.items(), results, strict=True):
            if answer.done():
                continue
            try:
                # Captured now, since the next batch may fill the same buffer before the items' tasks wake.
                if issubclass(type(result), BaseException):
                    answer.set_result(_Raised(result, traceback_of(result)))
                else:
                    answer.set_result(own_all(item.pack(result)))
            except BaseException as error:
                answer.set_result(_Raised(error, traceback_of(error)))


class Batcher:
    """Serves one method on one loop, for all graphs and direct calls."""

    def __init__(self, resources: LoopResources, method: str, batching: Batching) -> None:
        self.places = Limiter(batching.max_size)
        """Those in the next batch. A call has one in place of a slot, so others wait with their inputs not taken up."""
        self._resources = resources
        self._method = method
        self._name = f"{resources.actor.name}.{method}"
        self._batching = batching
        self._waiting: OrderedDict[_Answer, _Item] = OrderedDict()
        self.running: dict[_Answer, Batch] = {}
        self._gathering = False
        self._filled: asyncio.Future[None] | None = None

    async def submit(self, call: Activity, value: Any, pack: Pack, arrived: float) -> list[Payload]:
        """Return the call's outputs."""
        answer: _Answer = self._resources.loop.create_future()
        if not self._gathering:
            self._start_gathering()
        self._waiting[answer] = _Item(call, value, pack, contextvars.copy_context(), arrived + self._batching.max_wait)
        if len(self._waiting) >= self._batching.max_size:
            self._wake()
        call.waiting = "its batch"
        try:
            result = await answer
        except asyncio.CancelledError:
            if self._waiting.pop(answer, None) is None:
                self.running[answer].abandon_one()
            elif not self._waiting:
                self._wake()
            raise
        finally:
            self._waiting.pop(answer, None)
            self.running.pop(answer, None)
        if isinstance(result, _Raised):
            # Several items may share one exception, and each raise would add to its traceback.
            raise BaseException.with_traceback(result.error, result.traceback)
        return result

    def _start_gathering(self) -> None:
        self._resources.start_task(self._gather(), f"{self._name} (gathering)").add_done_callback(self._gathered)
        self._gathering = True

    def _gathered(self, task: asyncio.Task[object]) -> None:
        """Fail the items of a task that raised, or that the user's code cancelled, even before its first step."""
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
        if not self._waiting or len(self._waiting) >= self._batching.max_size:
            return 0.0
        return next(iter(self._waiting.values())).due - perf_counter()

    async def _gather(self) -> None:
        resources = self._resources
        if not self._waiting:  # an eager task factory has started it before its first item
            await asyncio.sleep(0)
        while self._waiting:
            if (delay := self._delay()) > 0:
                self._filled = resources.loop.create_future()
                await asyncio.wait([self._filled], timeout=max(delay, 0.001))
                continue
            await resources.limiter.acquire()
            try:
                # A batch that blocked the loop has left results to send, and items to read, before the next one.
                for _ in range(3 if len(self._waiting) < self._batching.max_size else 1):
                    await asyncio.sleep(0)
            except BaseException:
                resources.limiter.release()
                raise
            self._start()
        self._gathering = False

    def _start(self) -> None:
        items: dict[_Answer, _Item] = {}
        while self._waiting and len(items) < self._batching.max_size:
            answer, item = self._waiting.popitem(last=False)
            items[answer] = item
            item.call.give_up_slot()
        if not items:
            self._resources.limiter.release()
            return
        batch = Batch(self._resources, self._name, items)
        self.running.update(dict.fromkeys(items, batch))
        try:
            task = self._resources.start_task(batch.run(self._method), self._name)
            task.add_done_callback(lambda _: batch.fail(asyncio.CancelledError()) if task.cancelled() else None)
        except Exception as error:
            batch.fail(error)


class Batchers:
    """One loop's batchers, each made when a plan first names its method."""

    def __init__(self, resources: LoopResources) -> None:
        self._resources = resources
        self._by_method: dict[str, Batcher] = {}

    def of(self, node: Node) -> Batcher:
        name = node.method
        assert isinstance(name, str) and node.batching is not None
        if name not in self._by_method:
            self._by_method[name] = Batcher(self._resources, name, node.batching)
        return self._by_method[name]
