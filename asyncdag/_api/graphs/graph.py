"""`Graph`, the public base class of `FixedGraph`, `AwaitingGraph` and `DurableGraph`, with all that they share."""

from __future__ import annotations

import asyncio
import functools
import os
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Generic, Literal, ParamSpec, Protocol, Self, TypeVar, overload

from ..._engine.deadlocks.self_waits import check_can_drain
from ..._engine.deployments.endpoint import Targets
from ..._engine.executor import Executor
from ..._engine.recorder import RECORDER, refuse_in_a_run
from ..._engine.stream import Stream, not_a_value
from ..._observe import diagrams, pictures, svg
from ..._observe.reports import Pending, Statistics
from ..._transport import service
from ..._wire.values import capture, restore
from ..actor import check_count
from ..inventory import current_inventory
from . import inspection
from .map_inputs import InputTracker, runs_user_code
from .mapper import Mapper
from .progress import ProgressBar

if TYPE_CHECKING:  # These type variables have defaults, so that a bare `Graph` is a complete annotation.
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
    """A compiled graph, as `compile` gives it.

    Run it with `execute`, `stream` or `map`. Close it with `aclose` or by leaving `async with graph`. A graph that is
    dropped is closed too.

    Any loop or thread may use a graph. It can also be passed to another process. That copy talks to the actors itself,
    has its own `max_in_flight`, and is closed separately.

    `print(graph)` lists each node with its actor and loop, and a notebook shows a graph as a picture. For a function
    that awaits, both show the nodes that its executions have had so far.

    `Graph[[str], int]` is the type of a graph that takes a `str` and gives an `int`.

    Example:
        ```python
        import asyncdag


        class Tokenizer(asyncdag.Actor):
            async def split(self, text):
                return text.split()


        tokenizer = Tokenizer.remote()


        def pipeline(text):
            return tokenizer.split.bind(text)


        async with asyncdag.compile(pipeline) as graph:
            print(graph)
            print(await graph.execute("hello world"))
        ```

        ```text
        Graph pipeline(text)
          node             actor      loop          takes
          Tokenizer.split  Tokenizer  default loop  text
          result                                    Tokenizer.split
        ['hello', 'world']
        ```
    """

    _targets: Targets = ()
    _streams = False
    _last_sizes: dict[str, int] | None = None
    """The size of each pool when the graph was closed, so that a closed graph can still be drawn."""

    def __init__(self, executor: Executor) -> None:
        self._inventory = current_inventory()
        self._executor = executor
        self._inventory.graphs[executor] = None
        weakref.finalize(self, self._inventory.close_graph, executor).atexit = False

    async def execute(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co:
        """Run the graph once, and return its result when all of its nodes have finished.

        Executions overlap freely, and may finish in any order. While `max_in_flight` of them are in flight, this method
        waits for one to end. It has no timeout of its own.

        A node's exception fails the execution and cancels the other nodes, unless a function that awaits catches it.
        The exception is raised here with its own type, the remote traceback as its cause, and a note that names the
        node.

        Cancelling an execution returns at once, cancels its running nodes and starts no more. In a sequential graph,
        cancelling only abandons the result. A function that awaits is cancelled like any coroutine, and its nodes are
        cancelled when it has ended.

        Args:
            *args: The arguments of the compiled function. They are copied when they are first sent, which may be after
                a wait, so do not change them until this method returns.
            **kwargs: The function's keyword arguments, treated in the same way.

        Returns:
            What the function returned, with each node replaced by its value. If a node raised `Return`, its value.

        Raises:
            TypeError: The arguments do not fit the function, or the graph's result is a stream.
            ActorDiedError: An actor that the execution needs is dead, and no retry could make up for it.
            LinkLostError: A link was lost, and no retry is left.
            OverloadedError: `max_waiting` executions are waiting already.
            GraphClosedError: The graph was closed before the execution ended.
            RecoveryFailed: Going on after a fault could have given a wrong result.
            Error: A value could not be pickled or unpickled.

        Example:
            ```python
            import asyncio

            import asyncdag


            class Math(asyncdag.Actor):
                async def power(self, base, exponent):
                    return base**exponent


            math = Math.remote()
            async with asyncdag.compile(lambda base, exponent=2: {"power": math.power.bind(base, exponent)}) as graph:
                print(await asyncio.gather(graph.execute(3), graph.execute(2, exponent=10)))
            ```

            ```text
            [{'power': 9}, {'power': 1024}]
            ```
        """
        raise NotImplementedError

    def stream(self: Graph[P, AsyncIterator[T]], /, *args: P.args, **kwargs: P.kwargs) -> Stream[T]:
        """Run a graph whose result is a stream, and iterate over its items.

        The graph's function must return the node of a generator method, or be an async generator. A function that
        awaits may also return any async iterator.

        The execution starts on entry to `async with`, or when the first item is asked for. The stream can be read once,
        by one task at a time. Its producer runs at most 1,024 items or 16 MiB ahead of the reader. A producer's
        exception is raised after the items that it gave, and the errors that `execute` lists are raised while reading.
        A stream that has given an item is not retried.

        Leaving the block, calling `aclose()`, dropping the iterator, and cancelling a wait for an item each cancel the
        execution.

        Args:
            *args: The arguments of the compiled function.
            **kwargs: The function's keyword arguments.

        Returns:
            An async iterator that is also an async context manager, and has `aclose()`.

        Raises:
            TypeError: The arguments do not fit the function, or the graph's result is not a stream.

        Example:
            ```python
            import asyncdag


            class Writer(asyncdag.Actor):
                async def words(self, text):
                    for word in text.split():
                        yield word


            writer = Writer.remote()
            async with asyncdag.compile(lambda text: writer.words.bind(text)) as graph:
                async with graph.stream("one two") as words:
                    async for word in words:
                        print(word)
            ```

            ```text
            one
            two
            ```
        """
        raise NotImplementedError

    @overload
    def map(
        self: _TakesOne[T, R],
        inputs: Iterable[T] | AsyncIterable[T],
        *,
        concurrency: int = 64,
        ordered: bool = True,
        return_exceptions: Literal[False] = False,
        progress: bool = False,
        run_id: Callable[[T], str] | None = None,
    ) -> Stream[R]: ...
    @overload
    def map(
        self: _TakesOne[T, R],
        inputs: Iterable[T] | AsyncIterable[T],
        *,
        concurrency: int = 64,
        ordered: bool = True,
        return_exceptions: bool,
        progress: bool = False,
        run_id: Callable[[T], str] | None = None,
    ) -> Stream[R | Exception]: ...
    def map(
        self: Any,
        inputs: Iterable[Any] | AsyncIterable[Any],
        *,
        concurrency: int = 64,
        ordered: bool = True,
        return_exceptions: bool = False,
        progress: bool = False,
        run_id: Callable[[Any], str] | None = None,
    ) -> Stream[Any]:
        """Run the graph once for each input, several at a time, and iterate over the results.

        All the executions share one scope. They wait when the graph is full, and never raise `OverloadedError`. An
        exception from `inputs` itself is raised after the results of the inputs before it.

        Each input is copied before the next is taken, so a generator may refill one buffer again and again. For a
        function that awaits, that covers data such as lists, dicts, dataclasses and arrays, and the function's changes
        are written back to the originals. Other objects are shared, and their executions raise `Error` if the iterator
        yields one again with other attributes. The items of a plain container need no such copy.

        Leaving the block, calling `aclose()`, dropping the iterator, and cancelling a wait for a result each cancel the
        executions in flight.

        Args:
            inputs: A sync or async iterable, which may be endless. Each item becomes the graph's one argument. A sync
                iterable is read on the running loop, and blocks that loop while it makes each item.
            concurrency: The largest number of inputs that have been read and whose results you have not yet taken. If
                the graph has `max_waiting`, this is capped at `max_in_flight + max_waiting`.
            ordered: If true, results come in the order of the inputs. Otherwise they come as they finish.
            return_exceptions: If true, an execution's exception is given in place of its result. Otherwise it is raised
                where its result would have come, and the other executions are cancelled.
            progress: If true, show a tqdm bar on standard error. The bar counts the executions that have ended and
                those that have failed, and has a total if `inputs` has a length.
            run_id: For a graph that has a store, a function that gives each input's run its id. A job that is started
                again then takes the stored results of the runs that have succeeded, and runs the rest. Such runs are
                kept, and ending the map does not cancel them.

        Returns:
            An async iterator that is also an async context manager, and has `aclose()`.

        Raises:
            TypeError: The graph's result is a stream, `concurrency` is not a whole number, or there is a `run_id` but
                the graph has no store.
            ValueError: `concurrency` is below 1.
            ImportError: `progress` is true, and tqdm is not installed. It is in the extra `progress`.

        Example:
            ```python
            import asyncdag


            class Parser(asyncdag.Actor):
                async def parse(self, text):
                    return int(text)


            parser = Parser.remote()
            async with asyncdag.compile(lambda text: parser.parse.bind(text)) as graph:
                async for result in graph.map(["1", "two", "3"], return_exceptions=True):
                    print(repr(result))
            ```

            ```text
            1
            ValueError("invalid literal for int() with base 10: 'two'")
            3
            ```
        """
        if self._streams:
            raise not_a_value(self._executor.plan.name)
        bar = ProgressBar(self._executor.plan.name, inputs) if progress else None
        if not isinstance(inputs, AsyncIterable):
            inputs = iter(inputs)
        tracker = InputTracker() if runs_user_code(inputs) else None
        execute: Callable[[Any], Callable[[], Awaitable[Any]]]
        if run_id is not None:
            refuse_in_a_run("map(run_id=...) was called")
            execute = self._prepare_runs_for_map(run_id)
        elif RECORDER.get() is not None:
            execute = functools.partial(self._prepare_step_for_map, tracker=tracker)
        else:
            execute = functools.partial(self._prepare_for_map, tracker=tracker)
        check_count("concurrency", concurrency)
        in_flight, waiting = self._executor.admission.limits
        # Load shedding never refuses a map's executions, so bound how far they can crowd out other callers.
        if waiting is not None:
            concurrency = min(concurrency, in_flight + waiting)
        mapper = Mapper(execute, tracker, concurrency, ordered, return_exceptions, bar)
        return Stream(mapper.results(inputs), f"{self._executor.plan.name}.map")

    def _prepare_for_map(self, value: Any, tracker: InputTracker | None) -> Callable[[], Awaitable[Any]]:
        """Return a function that executes the graph on one input of a `map`.

        With a `tracker`, the iterator may change the input later, so the input is copied before this method returns.
        """
        raise NotImplementedError

    def _prepare_step_for_map(self: Any, value: Any, tracker: InputTracker | None) -> Callable[[], Awaitable[Any]]:
        """Do the work of `_prepare_for_map` inside a durable run, where each execution is one of the run's steps."""
        return functools.partial(self.execute, value if tracker is None else restore(capture(value)))

    def _prepare_runs_for_map(self, run_id: Callable[[Any], str]) -> Callable[[Any], Callable[[], Awaitable[Any]]]:
        """Return the function that takes the place of `_prepare_for_map` in a `map` that has `run_id`."""
        raise TypeError("run_id= names durable runs, so it needs a graph that was compiled with a store.")

    async def statistics(self) -> Statistics:
        """Ask the actors how often each node has run and failed, and how long it was queued and running.

        The figures are those of this `Graph` object alone, and an actor's restart sets its figures to zero. An actor
        that has died or does not answer is left out, and named in `unanswered`. Cancelling this changes nothing.

        Returns:
            A record that prints as a table. Its `nodes` maps each node's name to that node's `calls` and `errors`, its
            total seconds `queued` and `running`, the percentiles `p50`, `p90` and `p99` of its running time, and the
            same figures for each of its `replicas` or `ranks`.

        Raises:
            GraphClosedError: The graph is closed.

        Example:
            ```python
            import asyncdag


            class Parser(asyncdag.Actor):
                async def parse(self, text):
                    return int(text)


            parser = Parser.remote()
            async with asyncdag.compile(lambda text: parser.parse.bind(text)) as graph:
                await graph.execute("1")
                node = (await graph.statistics()).nodes["Parser.parse"]
                print(node.calls, node.errors)
            ```

            ```text
            1 0
            ```
        """
        return await inspection.statistics(self._executor, self._targets)

    async def pending(self) -> Pending:
        """Tell where each execution in flight is waiting, to find out why it has not finished.

        This works even while a node blocks its loop. A cancelled or failed execution is listed for as long as one of
        its nodes runs on. An actor that has died or does not answer is left out, and named in `unanswered`. Cancelling
        this changes nothing.

        Returns:
            A printable sequence of the executions, oldest first. Each has `execution`, `state` and `nodes`. Each node
            has `name`, `actor`, `loop` and `state`, and the `file`, `line` and `function` where your code is. Its
            `waits_for` has the calls that it waits for, across actors, and `deadlocked` marks a cycle of such waits.

        Raises:
            GraphClosedError: The graph is closed.

        Example:
            ```python
            import asyncio

            import asyncdag


            class Worker(asyncdag.Actor):
                def __init__(self):
                    self.began = asyncio.Event()

                async def hang(self):
                    self.began.set()
                    await asyncio.Event().wait()

                async def until_begun(self):
                    await self.began.wait()


            worker = Worker.remote()
            async with asyncdag.compile(lambda: worker.hang.bind()) as graph:
                execution = asyncio.create_task(graph.execute())
                await worker.until_begun()
                print([(node.name, node.state) for node in (await graph.pending())[0].nodes])
                execution.cancel()
            ```

            ```text
            [('Worker.hang', 'running')]
            ```
        """
        return await inspection.pending(self._executor, self._targets)

    def trace(self, path: str | os.PathLike[str]) -> AbstractAsyncContextManager[None]:
        """Return an async context manager that records a timeline of the executions that start in its block.

        Leaving the block writes the calls that have ended by then, also after an exception or a cancellation. The file
        is JSON, for the viewer at <https://ui.perfetto.dev>, where each actor is a process and each loop a track.

        Args:
            path: The file to write. It is opened on entry, so that a bad path fails before the work.

        Raises:
            RuntimeError: The graph is being traced already.
            GraphClosedError: The graph is closed, or was closed inside the block.

        Example:
            ```python
            from pathlib import Path

            import asyncdag


            class Model(asyncdag.Actor):
                async def predict(self, number):
                    return 2 * number


            model = Model.remote()
            async with asyncdag.compile(lambda number: model.predict.bind(number)) as graph:
                async with graph.trace("trace.json"):
                    await graph.execute(1)
            print("Model.predict" in Path("trace.json").read_text())
            ```

            ```text
            True
            ```
        """
        return inspection.trace(self._executor, self._targets, path)

    def to_mermaid(self) -> str:
        """Return the text of a Mermaid flowchart of the nodes, grouped by actor and loop.

        A thick arrow is a stream, and a dashed one is `after=`. No actor is asked, so this works on a closed graph.

        Example:
            ```python
            import asyncdag


            class Model(asyncdag.Actor):
                async def predict(self, number):
                    return 2 * number


            model = Model.remote()
            async with asyncdag.compile(lambda number: model.predict.bind(number)) as graph:
                print(graph.to_mermaid())
            ```

            ```text
            flowchart ...Model.predict...
            ```
        """
        return pictures.to_mermaid(self._diagram())

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Write a picture of the nodes, grouped by actor and loop.

        This needs the `graphviz` package and Graphviz's `dot` program. It works on a closed graph.

        Args:
            path: The file to write. Its suffix gives the format: `.svg`, `.png` or `.pdf`.

        Raises:
            ValueError: The path has another suffix.
            ImportError: The `graphviz` package is not installed.

        Example:
            ```python
            import asyncdag


            class Model(asyncdag.Actor):
                async def predict(self, number):
                    return 2 * number


            model = Model.remote()
            async with asyncdag.compile(lambda number: model.predict.bind(number)) as graph:
                graph.draw("pipeline.svg")
            ```
        """
        pictures.draw(self._diagram(), path)

    def _diagram(self) -> diagrams.Diagram:
        return diagrams.make_diagram(self._executor.outline(), self._pool_sizes())

    def _repr_svg_(self) -> str | None:
        diagram = self._diagram()
        return svg.to_svg(diagram) if len(diagram.labels) <= svg.MAX_BOXES else None

    def __str__(self) -> str:
        return diagrams.to_text(self._diagram())

    def __repr__(self) -> str:
        plan = self._executor.outline()
        count = f"{len(plan.nodes):,} node{'' if len(plan.nodes) == 1 else 's'}"
        closed = "closed " if self._executor.closed else ""
        return f"<{closed}Graph {plan.name}, of {count}{' so far' if plan.awaits else ''}>"

    async def aclose(self, *, drain: bool = False) -> None:
        """Close the graph: fail its executions in flight with `GraphClosedError`, and free what it holds.

        Without `drain` this does not wait. It can be repeated, from any task. The actors keep their state. Leaving
        `async with graph` calls this method, without `drain`.

        Cancelling a drain closes the graph at once, so `asyncio.timeout` around it gives a grace period.

        Args:
            drain: If true, first refuse new executions with `GraphClosedError`, and wait for the earlier ones and for
                those that they start. Executions that wait for `max_in_flight`, and open streams, count as earlier.

        Raises:
            Error: An execution of this graph asked to drain it, and so would wait for itself. The graph stays open.

        Example:
            ```python
            import asyncio

            import asyncdag


            class Worker(asyncdag.Actor):
                async def work(self):
                    await asyncio.sleep(0.01)
                    return "finished"


            worker = Worker.remote()
            graph = await asyncdag.compile(lambda: worker.work.bind())
            execution = asyncio.create_task(graph.execute())
            await asyncio.sleep(0)  # Let the execution begin.
            await graph.aclose(drain=True)
            print(await execution)
            ```

            ```text
            finished
            ```
        """
        executor, admission = self._executor, self._executor.admission
        if drain and not executor.closed:
            check_can_drain(executor)
        try:
            if drain and not executor.closed:
                if not admission.draining:
                    admission.draining = True
                    await self._wait_for_earlier_executions_to_queue()
                    admission.drain()
                await service.wait(admission.drained)
        finally:
            self._inventory.close_graph(executor, asyncio._get_running_loop())
            self._release_actors()

    async def _wait_for_earlier_executions_to_queue(self) -> None:
        """Wait until each execution that has begun is admitted or is queued for admission, so that a drain counts it.

        Only a sequential graph has a step before that queue, so there is nothing to do here.
        """

    def _release_actors(self) -> None:
        """Drop the references that keep the graph's actors alive, once the graph is closed."""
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
        """Wait until the graph is ready. Awaiting `compile` awaits this."""
