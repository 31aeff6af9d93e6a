"""Gathering the calls of a batch method into one run of it."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping, Set, Sized
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from .._codec.payloads import own
from .._errors import Error
from .._graph.specs import Batching
from .._transport import service
from .context import CURRENT, Activity, CallInfo, is_destruction

if TYPE_CHECKING:
    from .calls import Call
    from .loops import Host


class _Item(NamedTuple):
    call: Call
    value: Any
    context: contextvars.Context
    due: float


class _Raised(NamedTuple):
    error: BaseException
    traceback: Any


class Batch(Activity):
    def __init__(self, host: Host, name: str, items: Mapping[asyncio.Future[Any], _Item]) -> None:
        self.host = host
        self.name = name
        self.items = items
        self.wanted = len(items)
        self.cancelled = False
        self.entitled = self.held = True
        self.waits = 0
        self.waiting = ""
        self.task: asyncio.Task[None] | None = None

    def info(self) -> CallInfo:
        contexts = tuple(item.context for item in self.items.values())
        return CallInfo(self.host.handle(), self.host.group, self.name, None, 0, contexts)

    def abandon_one(self) -> None:
        self.wanted -= 1
        if not self.wanted:
            self.cancelled = True
            if self.task is not None:
                self.task.cancel()

    async def run(self, method: Callable[..., Any]) -> None:
        CURRENT.set(self)
        try:
            if not self.cancelled:
                self.task = asyncio.current_task()
                self.host.hub.flush()
                results = method([item.value for item in self.items.values()])
                self._answer(self._checked(await results if inspect.iscoroutine(results) else results))
        except BaseException as error:
            if is_destruction(error, self.task):
                raise
            self._answer([error] * len(self.items))
        finally:
            self.task = None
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

    def _answer(self, results: list[Any]) -> None:
        for (answer, item), result in zip(self.items.items(), results, strict=True):
            if answer.done():
                continue
            try:
                # Captured now, since the next batch may fill the same buffer before the items' tasks wake.
                outcome = result if isinstance(result, BaseException) else [own(p) for p in item.call.pack(result)]
            except Exception as error:
                outcome = error
            answer.set_result(
                _Raised(outcome, outcome.__traceback__) if isinstance(outcome, BaseException) else outcome
            )


class Batcher:
    """Serves one method on one loop, for all graphs and direct calls."""

    def __init__(self, host: Host, name: str, method: Callable[..., Any], batching: Batching) -> None:
        self._host = host
        self._name = name
        self._method = method
        self._batching = batching
        self._waiting: OrderedDict[asyncio.Future[Any], _Item] = OrderedDict()
        self._running: dict[asyncio.Future[Any], Batch] = {}
        self._gathering = False
        self._filled: asyncio.Future[None] | None = None

    async def submit(self, call: Call, value: Any) -> Any:
        """Give the call's outputs."""
        host = self._host
        answer = host.loop.create_future()
        self._waiting[answer] = _Item(
            call, value, contextvars.copy_context(), host.loop.time() + self._batching.max_wait
        )
        if not self._gathering:
            self._gathering = True
            host.start_task(self._gather(), f"{self._name} (gathering)")
        elif len(self._waiting) >= self._batching.max_size:
            self._wake()
        call.waiting = "its batch"
        try:
            result = await answer
        except asyncio.CancelledError:
            if self._waiting.pop(answer, None) is None:
                self._running[answer].abandon_one()
            elif not self._waiting:
                self._wake()
            raise
        finally:
            self._running.pop(answer, None)
        if type(result) is _Raised:
            # Several items may share one exception, and each raise would add to its traceback.
            raise result.error.with_traceback(result.traceback)
        return result

    def _wake(self) -> None:
        if self._filled is not None:
            service.wake(self._filled)

    def _delay(self) -> float:
        if not self._waiting or len(self._waiting) >= self._batching.max_size:
            return 0.0
        return next(iter(self._waiting.values())).due - self._host.loop.time()

    async def _gather(self) -> None:
        host = self._host
        try:
            while self._waiting:
                if (delay := self._delay()) > 0:
                    self._filled = host.loop.create_future()
                    await asyncio.wait([self._filled], timeout=max(delay, 0.001))
                    continue
                await host.limiter.acquire()
                # A batch that blocked the loop has left results to send, and items to read, before the next one.
                for _ in range(3 if len(self._waiting) < self._batching.max_size else 1):
                    await asyncio.sleep(0)
                self._start()
        finally:
            self._gathering = False

    def _start(self) -> None:
        items: dict[asyncio.Future[Any], _Item] = {}
        while self._waiting and len(items) < self._batching.max_size:
            answer, item = self._waiting.popitem(last=False)
            items[answer] = item
        if not items:
            self._host.limiter.release()
            return
        batch = Batch(self._host, self._name, items)
        self._running.update(dict.fromkeys(items, batch))
        self._host.start_task(batch.run(self._method), self._name)
