"""`compile`, and the graph that it gives."""

from __future__ import annotations

import asyncio
import functools
import os
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Generator, Iterable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Generic, Literal, ParamSpec, Protocol, Self, TypeVar, overload

from ..._codec.payloads import Payload
from ..._codec.values import capture, restore
from ..._errors import CompileError
from ..._graph.planning import make_plan
from ..._graph.plans import Plan
from ..._graph.retries import Policy
from ..._graph.specs import positional_counts
from ..._graph.tracing import trace
from ..._observe import diagrams, pictures, sketches
from ..._observe.reports import Pending, Statistics
from ..._transport import service
from ..deployments.endpoints import Targets
from ..executions.executions import Execution
from ..executions.executors import Executor
from ..executions.iterators import Stream
from ..executions.mapping import Mapper
from ..executions.sequential import Sequencer, SequentialExecution
from ..handles.actors import check_count
from ..handles.handles import Handle, target_of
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


class _Arguments:
    """What Ray's `InputNode` stands for, when there is more than one argument."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.__args = args
        vars(self).update(kwargs)

    def __getitem__(self, key: int | str) -> Any:
        return vars(self)[key] if isinstance(key, str) else self.__args[key]


class Graph(Generic[P, R_co]):
    """A compiled graph. Any loop or thread may use it, and it can be passed to another process.

    `Graph[[str], int]` is the type of one that takes a `str` and gives an `int`.
    """

    def __init__(self, plan: Plan, targets: Targets, max_in_flight: int, policy: Policy) -> None:
        self._inventory = current_inventory()
        self._executor = Executor(plan, policy, max_in_flight=max_in_flight)
        self._execution: Callable[[Executor, Targets, tuple[Any, ...]], Execution]
        self._execution = functools.partial(SequentialExecution, Sequencer()) if plan.sequential else Execution
        self._targets = targets
        self._pools = {index: len(target.replicas) for index, target in enumerate(targets) if target.pooled}
        self._streams = plan.streams
        # With exactly this many positional arguments, binding them changes nothing.
        count = 1 if plan.signature is None else len(plan.signature.parameters)
        self._count = count if plan.signature is None or count in positional_counts(plan.signature) else -1
        self._inventory.graphs[self._executor] = None
        weakref.finalize(self, self._inventory.close_graph, self._executor).atexit = False

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        plan = self._executor.plan
        if plan.signature is None:
            return args if len(args) == 1 and not kwargs else (_Arguments(args, kwargs),)
        try:
            bound = plan.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{plan.name}({', '.join(plan.signature.parameters)}): {error}") from None
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    async def execute(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co:
        """Run the graph once, and return its result. The arguments are those of the compiled function.

        Cancelling it returns at once, cancels its running nodes and starts no more. In a sequential graph it only
        abandons the result.
        """
        if self._streams:
            raise self._not_a_value()
        inputs = self._bind(args, kwargs) if kwargs or len(args) != self._count else args
        return await self._execution(self._executor, self._targets, inputs).run()  # type: ignore[no-any-return]

    def _not_a_value(self) -> TypeError:
        return TypeError(f"The result of {self._executor.plan.name} is a stream. Iterate over graph.stream(...).")

    def stream(self: Graph[P, AsyncIterator[T]], /, *args: P.args, **kwargs: P.kwargs) -> Stream[T]:
        """Run a graph whose result is a stream, and iterate over its items."""
        name = self._executor.plan.name
        if not self._streams:
            raise TypeError(f"The result of {name} is not a stream. Use await graph.execute(...).")
        inputs = self._bind(args, kwargs) if kwargs or len(args) != self._count else args
        return Stream(self._execution(self._executor, self._targets, inputs).stream(self), name)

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
            raise self._not_a_value()
        if not isinstance(inputs, AsyncIterable):
            inputs = iter(inputs)
        mapper = Mapper(self.execute, check_count("concurrency", concurrency), ordered, return_exceptions)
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
        return diagrams.make_diagram(self._executor.plan, self._pools)

    def _repr_svg_(self) -> str | None:
        diagram = self._diagram()
        return sketches.to_svg(diagram) if len(diagram.labels) <= sketches.MAX_BOXES else None

    def __str__(self) -> str:
        return diagrams.to_text(self._diagram())

    def __repr__(self) -> str:
        plan = self._executor.plan
        count = f"{len(plan.nodes):,} node{'' if len(plan.nodes) == 1 else 's'}"
        return f"<{'closed ' if self._executor.closed else ''}Graph {plan.name}, of {count}>"

    async def aclose(self) -> None:
        """Fail what is in flight with `GraphClosedError`, and free what the graph holds. It does not wait."""
        self._inventory.close_graph(self._executor, asyncio.get_running_loop())
        self._targets = ()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __reduce__(self) -> tuple[object, ...]:
        executor = self._executor
        executor.check_open()
        handles = [Handle(target) for target in self._targets]
        return _copy, (capture((executor.plan, executor.max_in_flight, executor.policy)), handles)

    async def _start(self) -> None:
        """Wait until every actor has started, and install the graph for the loop that will run it."""
        await self._execution(self._executor, self._targets, ()).prepare()
        for target in self._targets:
            for replica in target.replicas:
                if replica.address is None:
                    await service.wait(replica.locating())


def _copy(payload: Payload, handles: list[Handle]) -> Graph:
    current_inventory()
    plan, max_in_flight, policy = restore(payload)
    return Graph(plan, [target_of(handle, "a graph") for handle in handles], max_in_flight, policy)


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
    fn: Callable[P, R_co],
    *,
    concurrency_group: str | None = None,
    sequential: bool = False,
    max_in_flight: int = 10_000,
    retries: int = 0,
    retry_on: type[BaseException] | Iterable[type[BaseException]] = (),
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
) -> Compiling[..., Any]: ...
def compile(
    fn: Any,
    *,
    concurrency_group: str | None = None,
    sequential: bool = False,
    max_in_flight: int = 10_000,
    retries: int = 0,
    retry_on: type[BaseException] | Iterable[type[BaseException]] = (),
) -> Compiling[..., Any]:
    """Call `fn` once with placeholders, and make a graph of the nodes that it binds. `fn` may also be a Ray DAG.

    The graph is ready when its actors have started and entered `lifespan`. Cancelling that wait closes the graph.
    """
    kinds = tuple(retry_on) if isinstance(retry_on, Iterable) else (retry_on,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise TypeError(f"retry_on takes exception classes, not {retry_on!r}.")
    policy = Policy(check_count("retries", retries, 0), kinds)
    check_count("max_in_flight", max_in_flight)
    if sequential and retries:
        raise CompileError("A sequential graph cannot have retries, as they would break its order. Leave one out.")
    current_inventory()
    plan, targets = make_plan(trace(fn), concurrency_group, sequential)
    return Compiling(Graph(plan, targets, max_in_flight, policy))  # type: ignore[arg-type]
