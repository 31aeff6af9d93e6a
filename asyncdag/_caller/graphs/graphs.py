"""What `compile` gives, whichever form its function has."""

from __future__ import annotations

import asyncio
import os
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Generic, Literal, ParamSpec, Protocol, Self, TypeVar, overload

from ..._observe import diagrams, pictures, sketches
from ..._observe.reports import Pending, Statistics
from ..._transport import service
from ..deployments.endpoints import Targets
from ..executions.executors import Executor
from ..executions.iterators import Stream, not_a_value
from ..executions.mapping import Mapper
from ..handles.actors import check_count
from ..handles.stopping import current_inventory
from . import inspecting

if TYPE_CHECKING:  # with defaults, so that a bare `Graph` is a complete annotation
    import typing_extensions

    P = typing_extensions.ParamSpec("P", default=...)
    R_co = typing_extensions.TypeVar("R_co", covariant=True, default=Any)
else:
    P, R_co = ParamSpec("P"), TypeVar("R_co", covariant=True)

T = TypeVar("T")
R = TypeVar("R")
T_contra = TypeVar("T_contra", contravariant=True)


class _TakesOne(Protocol[T_contra, R_co]):
    """A graph that can be run on one argument."""

    async def execute(self, value: T_contra, /) -> R_co: ...


class Graph(Generic[P, R_co]):
    """A compiled graph. Any loop or thread may use it, and it can be passed to another process.

    `Graph[[str], int]` is the type of one that takes a `str` and gives an `int`.
    """

    _targets: Targets = ()
    _streams = False
    _last_sizes: dict[str, int] | None = None
    """Those of its pools when it was closed."""

    def __init__(self, executor: Executor) -> None:
        self._inventory = current_inventory()
        self._executor = executor
        self._inventory.graphs[executor] = None
        weakref.finalize(self, self._inventory.close_graph, executor).atexit = False

    async def execute(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co:
        """Run the graph once, and return its result. The arguments are those of the compiled function.

        Cancelling it returns at once, cancels its running nodes and starts no more. In a sequential graph it only
        abandons the result. An awaiting function is cancelled like any coroutine, and its nodes when it has ended.
        """
        raise NotImplementedError

    def stream(self: Graph[P, AsyncIterator[T]], /, *args: P.args, **kwargs: P.kwargs) -> Stream[T]:
        """Run a graph whose result is a stream, and iterate over its items."""
        raise NotImplementedError

    @overload
    def map(
        self: _TakesOne[T, R],
        inputs: Iterable[T] | AsyncIterable[T],
        *,
        concurrency: int = 64,
        ordered: bool = True,
        return_exceptions: Literal[False] = False,
    ) -> Stream[R]: ...
    @overload
    def map(
        self: _TakesOne[T, R],
        inputs: Iterable[T] | AsyncIterable[T],
        *,
        concurrency: int = 64,
        ordered: bool = True,
        return_exceptions: bool,
    ) -> Stream[R | Exception]: ...
    def map(
        self: Any,
        inputs: Iterable[Any] | AsyncIterable[Any],
        *,
        concurrency: int = 64,
        ordered: bool = True,
        return_exceptions: bool = False,
    ) -> Stream[Any]:
        """Run the graph on each input, and iterate over the results.

        At most `concurrency` inputs have been taken whose results the caller has not. All share one scope.
        """
        if self._streams:
            raise not_a_value(self._executor.plan.name)
        if not isinstance(inputs, AsyncIterable):
            inputs = iter(inputs)
        check_count("concurrency", concurrency)
        if (waiting := self._executor.policy.max_waiting) is not None:  # or it would overload the graph by itself
            concurrency = min(concurrency, self._executor.max_in_flight + waiting)
        mapper = Mapper(self.execute, concurrency, ordered, return_exceptions)
        return Stream(mapper.results(inputs), f"{self._executor.plan.name}.map")

    async def statistics(self) -> Statistics:
        """Return each node's calls, errors, and time queued and running. Cancelling it changes nothing."""
        return await inspecting.statistics(self._executor, self._targets)

    async def pending(self) -> Pending:
        """Tell where each execution in flight is waiting, even on a blocked loop. Cancelling it changes nothing."""
        return await inspecting.pending(self._executor, self._targets)

    def trace(self, path: str | os.PathLike[str]) -> AbstractAsyncContextManager[None]:
        """Record the executions that start in this block. Leaving it, in any way, writes a timeline for Perfetto."""
        return inspecting.trace(self._executor, self._targets, path)

    def to_mermaid(self) -> str:
        """Return a Mermaid flowchart of the nodes, grouped by actor and loop."""
        return pictures.to_mermaid(self._diagram())

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Write a picture to an .svg, .png or .pdf file. It needs the `draw` extra and Graphviz's `dot`."""
        pictures.draw(self._diagram(), path)

    def _diagram(self) -> diagrams.Diagram:
        return diagrams.make_diagram(self._executor.outline(), self._pool_sizes())

    def _repr_svg_(self) -> str | None:
        diagram = self._diagram()
        return sketches.to_svg(diagram) if len(diagram.labels) <= sketches.MAX_BOXES else None

    def __str__(self) -> str:
        return diagrams.to_text(self._diagram())

    def __repr__(self) -> str:
        plan = self._executor.outline()
        count = f"{len(plan.nodes):,} node{'' if len(plan.nodes) == 1 else 's'}"
        closed = "closed " if self._executor.closed else ""
        return f"<{closed}Graph {plan.name}, of {count}{' so far' if plan.awaits else ''}>"

    async def aclose(self, *, drain: bool = False) -> None:
        """Fail what is in flight with `GraphClosedError`, and free what the graph holds. It does not wait.

        With `drain`, it first refuses new executions and waits for the earlier ones. Cancelling that closes it at once.
        """
        executor = self._executor
        try:
            if drain and not executor.closed:
                if not executor.draining:
                    executor.draining = True
                    await self._let_earlier_in()
                    executor.drain()
                await service.wait(executor.drained)
        finally:
            self._inventory.close_graph(executor, asyncio._get_running_loop())
            self._let_go()

    async def _let_earlier_in(self) -> None:
        """Wait until each execution that has begun has a place, or is in line for one."""

    def _let_go(self) -> None:
        self._last_sizes, self._targets = self._pool_sizes(), ()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def _pool_sizes(self) -> dict[str, int]:
        if self._last_sizes is not None:
            return self._last_sizes
        return {name: len(pool.replicas) for name, pool in self._executor.named(self._targets) if pool.pooled}

    async def _start(self) -> None:
        """Do what `compile` waits for."""
