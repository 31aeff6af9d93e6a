"""`compile`."""

from __future__ import annotations

import math
from collections.abc import Callable, Coroutine, Generator, Iterable
from typing import Any, overload

from ..._errors import CompileError
from ..._graph.planning import make_plan
from ..._graph.retries import Policy
from ..._graph.tracing import trace
from ..handles.actors import check_count
from ..handles.stopping import current_inventory
from .awaiting import AwaitingGraph
from .fixed import FixedGraph
from .graphs import Graph, P, R_co


class Compiling(Coroutine[Any, Any, Graph[P, R_co]]):
    """Await this for the graph, or use it with `async with` to close the graph too."""

    def __init__(self, graph: Graph[P, R_co]) -> None:
        self._graph = graph
        self._coroutine = self._start(graph)

    @staticmethod
    async def _start(graph: Graph[P, R_co]) -> Graph[P, R_co]:
        try:
            await graph._start()
        except GeneratorExit:
            raise
        except BaseException:
            await graph.aclose()
            raise
        return graph

    def __await__(self) -> Generator[Any, None, Graph[P, R_co]]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exc_info: Any) -> Any:
        return self._coroutine.throw(*exc_info)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> Graph[P, R_co]:
        return await self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._graph.aclose()


@overload
def compile(  # type: ignore[overload-overlap]
    fn: Callable[P, Coroutine[Any, Any, R_co]],
    *,
    concurrency_group: str | None = None,
    sequential: bool = False,
    max_in_flight: int = 10_000,
    retries: int = 0,
    retry_on: type[BaseException] | Iterable[type[BaseException]] = (),
    backoff: float = 0.0,
    max_waiting: int | None = None,
) -> Compiling[P, R_co]: ...
@overload
def compile(  # type: ignore[overload-overlap]
    fn: Callable[P, R_co],
    *,
    concurrency_group: str | None = None,
    sequential: bool = False,
    max_in_flight: int = 10_000,
    retries: int = 0,
    retry_on: type[BaseException] | Iterable[type[BaseException]] = (),
    backoff: float = 0.0,
    max_waiting: int | None = None,
) -> Compiling[P, R_co]: ...
@overload
def compile(
    fn: object,
    *,
    concurrency_group: str | None = None,
    sequential: bool = False,
    max_in_flight: int = 10_000,
    retries: int = 0,
    retry_on: type[BaseException] | Iterable[type[BaseException]] = (),
    backoff: float = 0.0,
    max_waiting: int | None = None,
) -> Compiling[..., Any]: ...
def compile(
    fn: Any,
    *,
    concurrency_group: str | None = None,
    sequential: bool = False,
    max_in_flight: int = 10_000,
    retries: int = 0,
    retry_on: type[BaseException] | Iterable[type[BaseException]] = (),
    backoff: float = 0.0,
    max_waiting: int | None = None,
) -> Compiling[..., Any]:
    """Make a graph of the nodes that `fn` binds.

    A plain `def` is called once, with placeholders, and `fn` may also be a Ray DAG. Such a graph is ready when its
    actors have started and entered `lifespan`, and cancelling that wait closes it. An `async def` or an async generator
    runs once for each execution, and may await its nodes. Its graph is ready at once.
    """
    kinds = tuple(retry_on) if isinstance(retry_on, Iterable) else (retry_on,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise TypeError(f"retry_on takes exception classes, not {retry_on!r}.")
    if not isinstance(backoff, int | float) or not 0 <= backoff < math.inf:
        raise ValueError(f"backoff must be a number of seconds, 0 or more, not {backoff!r}.")
    waiting = None if max_waiting is None else check_count("max_waiting", max_waiting, 0)
    policy = Policy(check_count("retries", retries, 0), kinds, backoff, waiting)
    check_count("max_in_flight", max_in_flight)
    if sequential and retries:
        raise CompileError("A sequential graph cannot have retries, as they would break its order. Leave one out.")
    current_inventory()
    if (traced := trace(fn)) is not None:
        plan, targets = make_plan(traced, concurrency_group, sequential)
        return Compiling(FixedGraph(plan, targets, max_in_flight, policy))  # type: ignore[arg-type]
    if sequential:
        raise CompileError(
            "A graph whose function awaits has no fixed order of nodes. Leave out sequential=True, or use a plain def."
        )
    return Compiling(AwaitingGraph(fn, concurrency_group, max_in_flight, policy))
