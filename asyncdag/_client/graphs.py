"""`compile`, and the graph that it gives."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import AsyncIterable, Coroutine, Generator, Iterable
from typing import Any, Self

from .._errors import CompileError
from .._interfaces import Payload
from .._plan.planning import make_plan
from .._plan.plans import Plan
from .._plan.retries import Policy
from .._plan.specs import positional_counts
from .._plan.tracing import trace
from .._wire import codec, service
from . import problems
from .actors import check_count
from .executions import Execution, Targets
from .handles import Handle, target_of
from .iterators import Stream
from .mapping import Mapping
from .runners import Runner
from .sessions import current_session


class _Arguments:
    """What Ray's `InputNode` stands for, when there is more than one argument."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.__args = args
        vars(self).update(kwargs)

    def __getitem__(self, key: int | str) -> Any:
        return vars(self)[key] if isinstance(key, str) else self.__args[key]


class Graph:
    """A compiled graph. Any loop or thread may use it, and it can be passed to another process."""

    def __init__(self, plan: Plan, targets: Targets, max_in_flight: int, policy: Policy) -> None:
        pooled = any(target.pooled for target in targets)
        self._session = current_session()
        self._runner = Runner(plan, pooled=pooled, max_in_flight=max_in_flight, policy=policy)
        self._targets = targets
        self._streams = plan.streams
        # With exactly this many positional arguments, binding them changes nothing.
        count = 1 if plan.signature is None else len(plan.signature.parameters)
        self._count = count if plan.signature is None or count in positional_counts(plan.signature) else -1
        self._session.graphs[self._runner] = None
        weakref.finalize(self, self._session.close_graph, self._runner).atexit = False

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        plan = self._runner.plan
        if plan.signature is None:
            return args if len(args) == 1 and not kwargs else (_Arguments(args, kwargs),)
        try:
            bound = plan.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{plan.name}({', '.join(plan.signature.parameters)}): {error}") from None
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    async def execute(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the graph once, and give its result. The arguments are those of the compiled function.

        Cancelling it returns at once, cancels its running nodes and starts no more. In a sequential graph it only
        abandons the result.
        """
        if self._streams:
            raise self._not_a_value()
        if kwargs or len(args) != self._count:
            args = self._bind(args, kwargs)
        runner = self._runner
        execution = Execution(runner, self._targets, args)
        return await (runner.run_in_order(execution) if runner.plan.sequential else runner.run(execution))

    def _not_a_value(self) -> TypeError:
        return TypeError(f"The result of {self._runner.plan.name} is a stream. Iterate over graph.stream(...).")

    def stream(self, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        """Run a graph whose result is a stream, and iterate over its items."""
        name = self._runner.plan.name
        if not self._streams:
            raise TypeError(f"The result of {name} is not a stream. Use await graph.execute(...).")
        return Stream(self._runner.stream(self._targets, self._bind(args, kwargs), self), name)

    def map(
        self,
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
        mapping = Mapping(self.execute, check_count("concurrency", concurrency), ordered, return_exceptions)
        return Stream(mapping.results(inputs), f"{self._runner.plan.name}.map")

    async def aclose(self) -> None:
        """Fail what is in flight with `GraphClosedError`, and free what the graph holds. It does not wait."""
        self._session.close_graph(self._runner, asyncio.get_running_loop())
        self._targets = ()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __reduce__(self) -> tuple[Any, ...]:
        runner = self._runner
        if runner.closed:
            raise problems.closed(runner.plan.name).error()
        handles = [Handle(target) for target in self._targets]
        return _copy, (codec.capture((runner.plan, runner.max_in_flight, runner.policy)), handles)

    async def _start(self) -> None:
        """Wait until every actor has started, and wire the graph for the loop that will run it."""
        execution = Execution(self._runner, self._targets, ())
        try:
            if self._runner.plan.sequential:
                await service.wait(service.spawn(execution.wire()))
            else:
                await execution.wire()
        finally:
            execution.end()
        for target in self._targets:
            for replica in target.replicas:
                if replica.address is None:
                    await service.wait(replica.locating())


def _copy(payload: Payload, handles: list[Handle]) -> Graph:
    current_session()
    plan, max_in_flight, policy = codec.restore(payload)
    return Graph(plan, [target_of(handle, "a graph") for handle in handles], max_in_flight, policy)


class Compiling(Coroutine[Any, Any, Graph]):
    """Await this for the graph, or use it with `async with` to close the graph too."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._coroutine = self._start(graph)

    @staticmethod
    async def _start(graph: Graph) -> Graph:
        try:
            await graph._start()
        except GeneratorExit:
            raise
        except BaseException:
            await graph.aclose()
            raise
        return graph

    def __await__(self) -> Generator[Any, None, Graph]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exc_info: Any) -> Any:
        return self._coroutine.throw(*exc_info)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> Graph:
        return await self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._graph.aclose()


def compile(
    fn: Any,
    *,
    concurrency_group: str | None = None,
    sequential: bool = False,
    max_in_flight: int = 10_000,
    retries: int = 0,
    retry_on: type[BaseException] | Iterable[type[BaseException]] = (),
) -> Compiling:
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
    current_session()
    plan, targets = make_plan(trace(fn, codec), concurrency_group, sequential)
    return Compiling(Graph(plan, targets, max_in_flight, policy))  # type: ignore[arg-type]
