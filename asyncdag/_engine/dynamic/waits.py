"""How an awaiting function waits: `fetch` for the values of nodes, and `StreamIterator` for the items of a stream."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Self, cast

from ..._errors import CompileError, Error
from ..._plan.shapes import BINDER
from ..._runtime.context import wait_without_slot
from ..._runtime.streams import read_twice
from ..._transport import service
from .bind_buffer import BindBuffer
from .delivery import Delivery
from .failures import MakeError, used_too_late
from .give_up import mark_handled
from .scheduler import Scheduler
from .states import DONE, FAILED
from .step import Ref, Step
from .subgraph import Subgraph

_binder = BINDER.get  # Saves making a bound method at each wait.


def check_owner(step: Step, binder: Any) -> None:
    """Raise `CompileError` unless a step belongs to the running execution, whose binder is `binder`."""
    if step.scheduler.over:
        problem = "belongs to an execution that has ended. Have the function return its value"
    elif binder is None:
        problem = "was awaited outside its execution. Await it in the graph's function, or in a task that this starts"
    elif binder.scheduler is not step.scheduler:
        problem = "belongs to another execution. Await it there, and pass its value"
    else:
        return
    raise CompileError(f"The node {step.use.name} {problem}.")


class Wait:
    """A `Watcher` that wakes one task when all of some subgraphs have brought their values, or one has failed."""

    __slots__ = ("error", "future", "missing", "subgraphs")

    def __init__(self, subgraphs: Sequence[Subgraph]) -> None:
        self.future: asyncio.Future[None] | None = None
        """What the task awaits. It is made after the subgraphs have been sent, so as not to delay them."""
        self.subgraphs = subgraphs
        self.missing = 0
        """How many of the subgraphs have yet to bring their values."""
        self.error: MakeError | None = None
        for subgraph in subgraphs:
            subgraph.watchers.append(self)
            if subgraph.delivery is None or subgraph.delivery.fetched is None:
                self.missing += 1
                if subgraph.state is FAILED:
                    self.notify(subgraph)

    def notify(self, subgraph: Subgraph) -> bool:
        if subgraph.state is DONE:
            self.missing -= 1
            if self.missing:
                return False
        elif (subgraph.delivery and subgraph.delivery.fetched) or self.error is not None:
            return False
        else:
            self.error = subgraph.error
            for other in self.subgraphs:
                # Do this at once, since the execution may end before the waiting task wakes.
                mark_handled(other)
        if self.future is None or self.future.done():
            return False
        service.wake(self.future)  # The woken task will enqueue the subgraphs.
        return True

    def withdraw(self, subgraph: Subgraph) -> None:
        self.missing += 1


async def fetch(refs: Sequence[Ref], until: Callable[[], Awaitable[None]] | None = None) -> Any:
    """Bring the values of some distinct refs into their cells, and return the value of the last.

    With `until`, the values are not taken before `await until()` has returned, so a retry can replace them up to then.
    Cancelling the wait cancels the nodes, unless another wait or reader needs them.
    """
    binder: Any = _binder()
    for step, _, _ in refs:
        if step.scheduler.over or binder is None or binder.scheduler is not step.scheduler:
            check_owner(step, binder)
    scheduler = step.scheduler
    if subgraphs := _subgraphs_for(scheduler, binder.bind_buffer, refs):
        wait = Wait(subgraphs)
        try:
            scheduler.flush()
            while wait.error is None:
                if wait.missing:
                    wait.future = scheduler.loop.create_future()
                    await wait.future
                if until is not None and wait.error is None:
                    scheduler.queue += subgraphs
                    await until()
                if not wait.missing:  # Otherwise a retry has withdrawn a value.
                    break
            if wait.error is not None:
                raise wait.error()
        except BaseException:
            _abandon_wait(scheduler, wait, () if wait.error else refs)
            del wait  # Break the reference cycle: its future may hold the exception, whose traceback holds this frame.
            raise
        if not scheduler.over:
            for subgraph in subgraphs:
                subgraph.watchers.remove(wait)
                scheduler.enqueue(subgraph)
        for subgraph in subgraphs:
            subgraph.deliver()
    return refs[-1][2][0]


def _subgraphs_for(scheduler: Scheduler, bind_buffer: BindBuffer, refs: Sequence[Ref]) -> list[Subgraph]:
    """Cut the bind buffer, and return the subgraphs that bring the values which the function has not had yet."""
    subgraphs, whole = [], []
    dropped: dict[Step | None, list[Ref]] = {}
    for ref in refs:
        step, path, cell = ref
        if cell:
            continue
        if step.subgraph is None and not step.usable:
            # The function has dropped this node, so the step can be part of its fetch and nothing need be held. Until
            # the function has returned, each step gets its own fetch: the function may catch one node's exception, and
            # the other nodes have to go on.
            dropped.setdefault(None if scheduler.returned else step, []).append(ref)
        elif step.subgraph is not None and step.index:
            # The step has become an inner step of a subgraph, so its value is not held.
            raise used_too_late(step.use.name)
        elif path or (step.subgraph is not None and not (step.subgraph.delivery and step.subgraph.delivery.cells)):
            subgraphs.append(bind_buffer.fetch((ref,)))
        else:
            # The step's own subgraph brings the whole value.
            whole.append(step)
            if step.subgraph is None:
                step.awaited, step.reader = (ref,), True
    for together in dropped.values():
        subgraphs.append(bind_buffer.fetch(together))
    bind_buffer.cut()
    if whole:
        subgraphs += [step.subgraph for step in whole if step.subgraph]
    return subgraphs


def _abandon_wait(scheduler: Scheduler, wait: Wait, cancelled: Sequence[Ref]) -> None:
    """End a wait that has failed or been cancelled.

    `cancelled` has the wait's refs if it was cancelled. Their nodes are then cancelled too, unless something else needs
    them.
    """
    if scheduler.over or asyncio._get_running_loop() is not scheduler.loop:
        return
    scheduler.bind_buffer.cut()  # Steps in the buffer may be new readers of these nodes.
    for subgraph in wait.subgraphs:
        subgraph.watchers.remove(wait)
        scheduler.enqueue(subgraph)
        mark_handled(subgraph)
        if subgraph.held is None and (cancelled or not subgraph.has_calls):
            subgraph.cancel()
    nodes = {step.subgraph for step, _, _ in cancelled if step.subgraph is not None}
    candidates = list(nodes)
    while candidates:
        if not (subgraph := candidates.pop()).finished:
            subgraph.cancel()
            if subgraph.finished:
                # The cancelled subgraph may have been the only reader of another of the wait's nodes.
                candidates += [source for source in subgraph.sources if source in nodes]
    scheduler.flush()


class StreamIterator:
    """The function's iterator over a streaming node. It is closed when it is dropped, as on leaving an `async for`."""

    _subgraph: Subgraph | None = None
    """The fetch that brings the items, or `None` once the iterator is closed."""
    _failed = False
    """Whether the iterator was closed because a wait for an item failed or was cancelled."""

    def __init__(self, ref: Ref) -> None:
        self._step = step = ref[0]
        check_owner(step, BINDER.get())
        self._reading = False
        self._subgraph = cast(BindBuffer, step.scheduler.bind_buffer).fetch((ref,))
        self._watcher = _ItemWatcher(self._subgraph)
        if not step.scheduler.scheduled:
            step.scheduler.schedule()

    def __aiter__(self) -> Self:
        if self._failed:
            raise self._closed_error()
        if self._subgraph is None:
            raise read_twice(self._step.use.name)
        return self

    async def __anext__(self) -> Any:
        step, subgraph, watcher = self._step, self._subgraph, self._watcher
        check_owner(step, BINDER.get())
        if subgraph is None:
            raise self._closed_error() if self._failed else StopAsyncIteration
        if self._reading:
            raise RuntimeError(f"The stream of {step.use.name} is being read by another task.")
        self._reading = True
        try:
            while True:
                attempt, delivery = subgraph.attempt, cast(Delivery, subgraph.delivery)
                inbox = attempt.inbox if attempt else None
                if inbox is not None and inbox.items:
                    delivery.exposed = True
                    return inbox.take()
                if subgraph.finished:
                    if delivery.returns:
                        subgraph.end_with_return()
                    raise StopAsyncIteration if subgraph.error is None else subgraph.error()
                if step.scheduler.queue or step.scheduler.bind_buffer.fetches:
                    step.scheduler.flush()
                elif attempt is not None and inbox is not None and not attempt.concluded:
                    await inbox.wait()
                else:
                    watcher.waiter = step.scheduler.loop.create_future()
                    await wait_without_slot(watcher.waiter, "a stream to begin")
        except BaseException as error:
            self._failed = not isinstance(error, StopAsyncIteration)
            self._close()
            raise
        finally:
            self._reading = False

    def _closed_error(self) -> Error:
        return Error(f"The stream of {self._step.use.name} was closed, as a wait for an item failed or was cancelled.")

    async def aclose(self) -> None:
        """Stop reading. The stream is closed, unless it has other readers."""
        self._close()

    def _close(self) -> None:
        if self._subgraph is not None:
            self._subgraph = None
            self._step.scheduler.enqueue_threadsafe(self._watcher)

    __del__ = _close


class _ItemWatcher:
    """Watches a fetch for a `StreamIterator`. It is separate so that the fetch does not keep the iterator alive."""

    def __init__(self, subgraph: Subgraph) -> None:
        self._subgraph = subgraph
        self.waiter: asyncio.Future[None] | None = None
        subgraph.watchers.append(self)

    def notify(self, subgraph: Subgraph) -> bool:
        if self.waiter is not None:
            service.wake(self.waiter)
        return False

    def withdraw(self, subgraph: Subgraph) -> None:
        pass

    def advance(self) -> None:
        """Leave the stream, and cancel it unless it has other readers.

        The watcher is enqueued to close its iterator.
        """
        subgraph = self._subgraph
        if self not in subgraph.watchers:
            return
        subgraph.watchers.remove(self)
        mark_handled(subgraph)
        if cast(Delivery, subgraph.delivery).returns:
            subgraph.end_with_return()
        sources = [] if subgraph.has_calls else list(subgraph.sources)
        for ended in (subgraph, *sources):
            ended.cancel()
        subgraph.scheduler.enqueue(subgraph)
        self.notify(subgraph)


def close_streams(scheduler: Scheduler, but: object) -> None:
    """Close the iterators that a function which has ended was reading, except the iterator `but`, which it returned.

    Any failure behind `but` is marked as handled, so that the caller gets the stream's items before its exception.
    """
    if isinstance(but, StreamIterator):
        scheduler.bind_buffer.cut()
    subgraphs: list[Any] = list(scheduler.subgraphs)
    for subgraph in subgraphs:
        for watcher in subgraph.watchers:
            if isinstance(but, StreamIterator) and but._watcher is watcher:
                mark_handled(subgraph)
            elif type(watcher) is _ItemWatcher:
                scheduler.enqueue(watcher)
