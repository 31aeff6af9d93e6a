"""`Scheduler`, the queue of subgraphs that have work to do, with the state that one run's subgraphs share.

An event only records what has happened, and enqueues its subgraph. The work is done later, in `Scheduler.flush`. So no
subgraph is ever re-entered, and a failure passes down a chain of any length without recursion.

The protocols whose names end in `Like` stand for classes that cannot be imported here without a cycle.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import functools
from collections import deque
from collections.abc import Callable, Sized
from threading import get_ident
from typing import Any, NoReturn, Protocol, TypeAlias

from ..._transport import service
from ..._transport.link import Link
from ..._transport.sockets.write_scheduler import WriteScheduler
from ..._wire.failures import Failure
from ..execution import Execution
from ..replicas import Pins
from .executor import DynamicExecutor
from .failures import FailureTracker, MakeError

EarlyEnding: TypeAlias = Callable[[], object]
"""Returns the result, or raises the error, of an execution that ends before its function has returned normally."""


class Schedulable(Protocol):
    """Anything that can be in the scheduler's queue."""

    def advance(self) -> None:
        """Do whatever has become possible. This may be called when there is nothing to do."""


class SubgraphLike(Schedulable, Protocol):
    """What the scheduler needs of a `Subgraph`."""

    def abort(self) -> None: ...

    def dispose(self) -> None: ...


class BindBufferLike(Protocol):
    """What the scheduler and its subgraphs need of the `BindBuffer`."""

    @property
    def steps(self) -> Sized: ...

    @property
    def fetches(self) -> Sized: ...

    def cut(self) -> None: ...

    def split_failed(self, builder: Any) -> None: ...

    def clear(self) -> None: ...


class FunctionRunLike(Protocol):
    """What the scheduler and its subgraphs need of the `FunctionRun`."""

    has_yielded: bool
    """Whether the execution's caller has had an item of its stream."""

    def interrupt(self, ending: EarlyEnding) -> None:
        """Cancel the function, and make `ending` the execution's outcome."""

    def start_over(self) -> None:
        """Cancel the function, and have the driver run it again from the start."""

    def is_in(self, task: asyncio.Task[Any] | None) -> bool:
        """Return whether `task` is the task that is running the function."""

    def on_idle(self) -> None:
        """Called when the function has returned and every subgraph has settled."""


class FailureState:
    """The state that a scheduler needs only once something has gone wrong. It is made on first use."""

    __slots__ = ("diagnoses", "failures")

    def __init__(self) -> None:
        self.failures = FailureTracker()
        self.diagnoses: dict[Link, concurrent.futures.Future[Failure]] = {}
        """For each lost link to a loop that held values: the inquiry into whether its actor has died."""


class Scheduler:
    """Advances the subgraphs of one run of a function, on the loop that awaits the execution."""

    __slots__ = (
        "_failure_state",
        "_pins",
        "bind_buffer",
        "execution",
        "executor",
        "live_nodes",
        "loop",
        "over",
        "queue",
        "returned",
        "run",
        "running",
        "scheduled",
        "subgraphs",
        "thread",
        "writer",
    )

    bind_buffer: BindBufferLike

    def __init__(self, execution: Execution, executor: DynamicExecutor, run: FunctionRunLike) -> None:
        self.execution = execution
        self.executor = executor
        self.run = run
        self.loop = asyncio.get_running_loop()
        self.thread = get_ident()
        self.queue: deque[Schedulable] = deque()
        self.subgraphs: dict[SubgraphLike, None] = {}
        """The subgraphs that have not been retired, as an ordered set."""
        self.running = self.live_nodes = 0
        """`running` counts the unsettled subgraphs, and `live_nodes` the nodes that are unfinished or still usable."""
        self.returned = self.over = False
        """`returned` says that the function has ended, and `over` that the scheduler has been closed."""
        self.scheduled = False
        """Whether a flush is sure to happen before the loop next sleeps."""
        self.writer: WriteScheduler | None = None
        """The loop's write scheduler, if subgraphs have left it messages to write at the end of the flush."""
        self._pins: Pins | None = None
        self._failure_state: FailureState | None = None

    @property
    def pins(self) -> Pins:
        """The replicas that all of the execution's subgraphs keep to."""
        self._pins = self._pins or Pins(with_actors=self.executor.is_fixed_graph)
        return self._pins

    @property
    def failure_state(self) -> FailureState:
        self._failure_state = self._failure_state or FailureState()
        return self._failure_state

    def enqueue(self, item: Schedulable) -> None:
        """Have `item.advance()` called in the next flush."""
        self.queue.append(item)
        if not self.scheduled:
            self.schedule()

    def enqueue_threadsafe(self, item: Schedulable) -> None:
        """Like `enqueue`, for finalisers and callbacks, which may run on any thread, or after the run is over."""
        if self.over:
            return
        if get_ident() == self.thread and not self.loop.is_closed():
            self.enqueue(item)
        else:
            service.post(self.loop, self.enqueue, item)

    def schedule(self) -> None:
        """Arrange a flush in the loop's next iteration."""
        self.loop.call_soon(self._run_scheduled, context=contextvars.Context())
        self.scheduled = True

    def _run_scheduled(self) -> None:
        self.scheduled = False
        self.flush()

    def flush(self) -> None:
        """Cut the bind buffer, and advance what is in the queue until that is empty.

        If the function has ended, then fail the execution for any unhandled failure, or tell the run if no work is
        left.
        """
        if self.over:
            return
        try:
            bind_buffer, queue = self.bind_buffer, self.queue
            if bind_buffer.steps or bind_buffer.fetches:
                bind_buffer.cut()
            while queue:
                queue.popleft().advance()
            if self.writer is not None:
                writer, self.writer = self.writer, None
                if writer.dirty:
                    writer.settle()
        except BaseException as error:
            # A signal handler has raised, and may have left any subgraph half updated. The execution cannot go on.
            self.fail(Failure.raised(error, "asyncdag, while it sent the nodes").error)
            if not isinstance(error, Exception):
                raise
        if self.returned:
            if (
                self._failure_state is not None
                and (unhandled := self._failure_state.failures.first_unhandled()) is not None
            ):
                self.fail(unhandled)
            elif not self.running:
                self.run.on_idle()

    def fail(self, error: MakeError) -> None:
        """Cancel the function, and fail the execution with `error`."""
        if not self.over:
            self.run.interrupt(functools.partial(_raise, error))

    def abort(self) -> None:
        """Cancel all the nodes that are bound so far. The function can still bind others, as in a `finally` block."""
        self.bind_buffer.cut()
        for subgraph in reversed(list(self.subgraphs)):
            subgraph.abort()

    def close(self) -> None:
        """Cancel what is still running, and tell the actors to drop the held values. This is idempotent."""
        self.over = True
        if self.subgraphs:
            for subgraph in reversed(list(self.subgraphs)):  # Readers go before their sources.
                subgraph.dispose()
            self.subgraphs = {}
            if self.writer is not None and not self.loop.is_closed():
                self.writer.settle()
        if self._pins is not None:
            self._pins.release()
        if self._failure_state is not None:
            self._failure_state.failures.log_unraised(self.executor.plan.name)
        self.queue.clear()
        if self.run is not None:
            # Break the reference cycles, so that a task which outlives the execution keeps none of this alive.
            self.bind_buffer.clear()
            self.run = self.bind_buffer = self.execution = None  # type: ignore[assignment]


def _raise(error: MakeError) -> NoReturn:
    raise error()
