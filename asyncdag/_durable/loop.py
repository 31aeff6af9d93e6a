"""`RunLoop`, the event loop of one run's function. It does no I/O, and its clock moves only when it is told to."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import heapq
import logging
import math
import sys
from collections import deque
from collections.abc import AsyncGenerator, Callable
from typing import Any, NoReturn

from .._engine.recorder import not_replayable
from . import stand_ins

_MAX_ITERATIONS = 1000
"""After this many iterations for one event, the function is taken to be polling with `sleep(0)` for a later event."""
_POLLING_SECONDS = 0.01
_MAX_CANCELLATIONS = 20
"""How often `abandon` cancels a task that goes on awaiting, before it closes the task's coroutine."""
_IO = [
    *("getaddrinfo", "getnameinfo", "create_connection", "create_server", "create_unix_connection"),
    *("create_unix_server", "create_datagram_endpoint", "connect_accepted_socket", "start_tls", "sendfile"),
    *("connect_read_pipe", "connect_write_pipe", "subprocess_shell", "subprocess_exec", "add_reader", "add_writer"),
    *("add_signal_handler", "run_in_executor"),
    *(name for name in vars(asyncio.AbstractEventLoop) if name.startswith("sock_")),
]

logger = logging.getLogger("asyncdag")


class _Future(asyncio.Future[Any]):
    """A future that is hashed by its number and not by its address, so that a set of them has one order."""

    __slots__ = ("number",)

    number: int

    def __hash__(self) -> int:
        return self.number


class _Task(asyncio.Task[Any]):
    """A task that is hashed by its number."""

    __slots__ = ("context", "number")

    def __init__(self, coroutine: Any, loop: RunLoop, number: int, context: contextvars.Context, name: str) -> None:
        self.number = number
        self.context = context
        super().__init__(coroutine, loop=loop, name=name, context=context)

    def __hash__(self) -> int:
        return self.number


class RunLoop(stand_ins.NumberingLoop):
    """A loop that runs inside a callback of the *host*, the real loop of its graph, within a `with` block."""

    def __init__(self, on_intrusion: Callable[[], object]) -> None:
        """`on_intrusion` is called, on any thread, if something other than an event tries to wake the function."""
        self.clock = 0.0
        self._on_intrusion: Callable[[], object] | None = on_intrusion
        """It is `None` once the loop has been abandoned."""
        self._ready: deque[asyncio.Handle] = deque()
        self._timers: list[tuple[float, int, asyncio.TimerHandle]] = []
        self._tasks: dict[_Task, None] = {}
        self._task_number = self._number = 0
        """The number of the latest task, and that of the latest future or timer."""
        self._outside: tuple[asyncio.AbstractEventLoop | None, Any] | None = None
        """While the loop is entered: the host, and the host's hooks for async generators."""

    def __enter__(self) -> None:
        self._outside = asyncio._get_running_loop(), sys.get_asyncgen_hooks()
        stand_ins.install()
        asyncio._set_running_loop(self)
        sys.set_asyncgen_hooks(None, self._finalise_generator)

    def __exit__(self, *exc_info: object) -> None:
        assert self._outside is not None
        (host, hooks), self._outside = self._outside, None
        sys.set_asyncgen_hooks(*hooks)
        asyncio._set_running_loop(host)
        stand_ins.remove()

    def run(self) -> None:
        """Run callbacks until none is ready."""
        ready = self._ready
        for _ in range(_MAX_ITERATIONS):
            if not ready:
                return
            for _ in range(len(ready)):
                if not (handle := ready.popleft()).cancelled():
                    handle._run()

    def fire(self, until: float) -> None:
        """Fire the timers that are due by `until`, earliest first, and let each one's effects play out."""
        while self._timers and self._timers[0][0] <= until:
            if not (timer := heapq.heappop(self._timers)[2]).cancelled():
                self._ready.append(timer)
                self.run()

    def deadline(self) -> float | None:
        """Return the time at which the function next needs a tick of the clock, if there is one."""
        if self._ready:
            return self.clock + _POLLING_SECONDS
        while self._timers and self._timers[0][2].cancelled():
            heapq.heappop(self._timers)
        return self._timers[0][0] if self._timers else None

    @property
    def has_tasks(self) -> bool:
        return bool(self._tasks)

    def abandon(self) -> None:
        """End every task, here and now. Left to the garbage collector, their clean-up would run outside the run."""
        self._on_intrusion = None
        if self._tasks:
            self._end_tasks()
        self._tasks.clear()
        self._ready.clear()
        self._timers.clear()

    def _end_tasks(self) -> None:
        with self:
            for _ in range(_MAX_CANCELLATIONS):
                for task in list(self._tasks):
                    task.cancel()
                self.run()
                if not self._tasks:
                    break
            for task in list(self._tasks):
                task._log_destroy_pending = False  # type: ignore[attr-defined]
                with contextlib.suppress(Exception):
                    task.context.run(task.get_coro().close)

    def _finalise_generator(self, generator: AsyncGenerator[Any, Any]) -> None:
        if self._outside is not None and asyncio._get_running_loop() is self:
            self.create_task(generator.aclose())

    # What asyncio needs of a loop

    def time(self) -> float:
        return self.clock

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        if self._outside is None:
            return self.call_soon_threadsafe(callback, *args, context=context)
        self._ready.append(handle := asyncio.Handle(callback, args, self, context))
        return handle

    def call_soon_threadsafe(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        if (on_intrusion := self._on_intrusion) is not None:
            on_intrusion()
        return asyncio.Handle(callback, args, self, context)

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> asyncio.TimerHandle:  # type: ignore[override]
        return self.call_at(self.clock + float(delay), callback, *args, context=context)

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> asyncio.TimerHandle:  # type: ignore[override]
        # The time is stored, so it must be a plain float. A NumPy float32 would also round it by minutes.
        if math.isnan(when := float(when)):
            raise ValueError("A delay or a deadline must be a number, not NaN.")
        timer = asyncio.TimerHandle(when, callback, args, self, context)
        if when <= self.clock:
            self._ready.append(timer)
        else:
            heapq.heappush(self._timers, (when, self.next_number(), timer))
        return timer

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        """A cancelled timer is dropped when it comes to the top of the heap."""

    def create_future(self) -> asyncio.Future[Any]:
        future = _Future(loop=self)
        future.number = self.next_number()
        return future

    def next_number(self) -> int:
        self._number += 1
        return self._number

    def create_task(self, coro: Any, *, name: Any = None, context: Any = None, **options: Any) -> asyncio.Task[Any]:
        self._task_number += 1
        number, context = self._task_number, contextvars.copy_context() if context is None else context
        task = _Task(coro, self, number, context, name or f"Task-{number}")
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        return task

    def get_debug(self) -> bool:
        return False

    def get_task_factory(self) -> None:
        return None

    def is_running(self) -> bool:
        return self._outside is not None

    def is_closed(self) -> bool:
        return False

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if self._on_intrusion is not None:
            logger.error("In a durable run: %s", context["message"], exc_info=context.get("exception"))


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise not_replayable(f"A thread, a socket or a process was awaited (through loop.{name})")

    return refuse


for _name in _IO:
    setattr(RunLoop, _name, _refusal(_name))
