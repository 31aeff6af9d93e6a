"""`compile`, which checks its options and chooses the form of the graph."""

from __future__ import annotations

import sys
from collections.abc import Callable, Coroutine, Iterable
from typing import TYPE_CHECKING, Any, TypeVar, overload

from ..._engine.admission import Limits
from ..._engine.recovery import RetryPolicy
from ..._errors import CompileError
from ..._plan.planner import make_plan
from ..._plan.tracer import trace
from ..._runtime.bound_variables import travelling_variables
from ..actor import check_count
from ..inventory import current_inventory
from ..opening import Opening, started
from .awaiting_graph import AwaitingGraph
from .fixed_graph import FixedGraph
from .graph import Graph, P, R_co

if TYPE_CHECKING:
    from ..._store.store import Store
    from .durable_graph import DurableGraph

G = TypeVar("G", bound=Graph[Any, Any])


@overload
def compile(
    fn: Callable[P, Coroutine[Any, Any, R_co]],
    *,
    store: Store,
    name: str | None = None,
    version: str | int = "",
    keep: float | None = None,
    concurrency_group: str | None = None,
    max_in_flight: int = 10_000,
    retries: int = 0,
    retry_on: type[BaseException] | Iterable[type[BaseException]] = (),
    backoff: float = 0.0,
    max_waiting: int | None = None,
) -> Opening[DurableGraph[P, R_co]]: ...
@overload
def compile(
    fn: Callable[P, R_co],
    *,
    store: Store,
    name: str | None = None,
    version: str | int = "",
    keep: float | None = None,
    concurrency_group: str | None = None,
    max_in_flight: int = 10_000,
    retries: int = 0,
    retry_on: type[BaseException] | Iterable[type[BaseException]] = (),
    backoff: float = 0.0,
    max_waiting: int | None = None,
) -> Opening[DurableGraph[P, R_co]]: ...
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
) -> Opening[Graph[P, R_co]]: ...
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
) -> Opening[Graph[P, R_co]]: ...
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
) -> Opening[Graph[..., Any]]: ...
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
    store: Store | None = None,
    name: str | None = None,
    version: str | int = "",
    keep: float | None = None,
) -> Opening[Any]:
    """Make a graph from a function that binds nodes.

    A plain `def` is called at once, and only once, with a placeholder for each parameter. Each `bind` in it makes a
    node, and what it returns gives the shape of each execution's result. Every node runs, whether or not its result is
    used. The function cannot branch on a placeholder or compute with one. Its graph is ready when the actors have
    started and entered `lifespan`.

    An `async def` or an async generator is instead run by each execution, on the real arguments. It may await its
    nodes, branch and loop on their values, and catch their exceptions. Values still go from actor to actor, and reach
    the function only where it awaits them. Its graph is ready at once.

    With a `store`, either kind of function is run by each execution, as a durable run that outlives its process. The
    result is then a `DurableGraph`, and `retries` and `backoff` apply to each node.

    Cancelling the wait for a graph closes that graph.

    Args:
        fn: A function that binds nodes, or a DAG built with Ray's `InputNode`. Ray's tasks can be nodes too. Every
            parameter is an input of the graph, so give the function its handles by closure.
        concurrency_group: The group on whose loop a node runs, if neither the node nor its method names one.
        sequential: If true, each actor takes its nodes one at a time, in the order in which they were bound, and
            execution by execution. Such a graph cannot await, or have retries, streams, batches or pools.
        max_in_flight: How many executions may be in flight before `execute` waits.
        retries: How many retries an execution may spend on actors' deaths and lost links. After a death, a retry needs
            an actor with `max_restarts`, or another replica of its pool. A death that another execution may have
            caused costs no retry. Nodes that had finished are spared where possible, but a node may run more than once.
        retry_on: An exception class, or several, that also cause a retry when a node raises them.
        backoff: About how many seconds the first retry waits. The wait doubles with each retry that is spent.
        max_waiting: How many executions may wait for `max_in_flight` before `execute` raises `OverloadedError`. By
            default, any number may.
        store: Where the graph's runs are kept, from `open_store`.
        name: With a store, the name under which processes share the runs. It defaults to the function's name.
        version: With a store, which code this is. A run is resumed only by a graph of the version that started it.
        keep: With a store, for how many seconds a run that has ended is kept. By default, until it is deleted.

    Returns:
        An awaitable that gives the `Graph`. It is also an async context manager, which closes the graph on leaving.

    Raises:
        CompileError: The graph cannot be built as described: for example, a placeholder was used as a value, or a
            concurrency group is unknown.
        TypeError: A count is not a whole number, `retry_on` has something that is not an exception class, or `name`,
            `version` or `keep` is given without a `store`.
        ValueError: A count, `backoff` or `keep` is out of range.
        ActorDiedError: While the graph was awaited, one of its actors was found dead or could not start.

    Example:
        ```python
        import asyncdag


        class Math(asyncdag.Actor):
            async def double(self, number):
                return 2 * number


        math = Math.remote()


        def quadruple(number):
            return math.double.bind(math.double.bind(number))


        async def double_past_100(number):
            while number <= 100:
                number = await math.double.bind(number)
            return number


        async with asyncdag.compile(quadruple) as fixed, asyncdag.compile(double_past_100, retries=2) as awaiting:
            print(await fixed.execute(3), await awaiting.execute(3))
        ```

        ```text
        12 192
        ```
    """
    kinds = tuple(retry_on) if isinstance(retry_on, Iterable) else (retry_on,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise TypeError(f"retry_on takes exception classes, not {retry_on!r}.")
    if not isinstance(backoff, int | float) or not 0 <= backoff <= sys.float_info.max:
        raise ValueError(f"backoff must be a number of seconds, 0 or more, not {backoff!r}.")
    waiting = None if max_waiting is None else check_count("max_waiting", max_waiting, 0)
    policy = RetryPolicy(check_count("retries", retries, 0), kinds, backoff)
    limits = Limits(check_count("max_in_flight", max_in_flight), waiting)
    if sequential and retries:
        raise CompileError("A sequential graph cannot have retries, as they would break its order. Leave one out.")
    current_inventory()
    if store is not None:
        from .durable_graph import DurableGraph  # A program without a store never loads this.

        if sequential:
            raise CompileError("A graph with a store has no fixed order of nodes. Leave out sequential=True.")
        return _open(DurableGraph(fn, concurrency_group, limits, policy, store, name, version, keep))
    if name is not None or version != "" or keep is not None:
        raise TypeError("name=, version= and keep= describe durable runs, so they need store= too.")
    if (traced := trace(fn, travelling_variables)) is not None:
        plan, targets = make_plan(traced, concurrency_group, sequential)
        return _open(FixedGraph(plan, targets, limits, policy))  # type: ignore[arg-type]
    if sequential:
        raise CompileError(
            "A graph whose function awaits has no fixed order of nodes. Leave out sequential=True, or use a plain def."
        )
    return _open(AwaitingGraph(fn, concurrency_group, limits, policy))


def _open(graph: G) -> Opening[G]:
    return Opening(started(graph, graph._start))
