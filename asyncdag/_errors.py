"""The exceptions that asyncdag raises, and `Return`. Every layer may import this module."""

from typing import Any


class Error(Exception):
    """The base class of asyncdag's errors.

    All of these errors can be pickled. An exception that your own method raises is not wrapped: the caller gets it with
    its own type.

    `Error` itself is raised where no subclass fits, chiefly when:

    - a value or an exception cannot be pickled or unpickled;
    - a batch method does not return a list with one result for each item;
    - a function that awaits uses a node that was cancelled, or a stream that has already begun;
    - code waits for something that is waiting for that same code, such as a call on its own full loop;
    - a process tries to change a pool that another process made.

    Example:
        ```python
        import threading

        import asyncdag


        class Worker(asyncdag.Actor):
            async def make_lock(self):
                return threading.Lock()


        try:
            await Worker.remote().make_lock()
        except asyncdag.Error:
            print("A lock cannot be pickled.")
        ```

        ```text
        A lock cannot be pickled.
        ```
    """


class CompileError(Error, ValueError):
    """The graph cannot be built as it was described, a node is misused, or a concurrency group is unknown.

    A common cause is to use a placeholder as if it were a value, as in `if x:` or `x + 1`. Do such work inside a
    method, or compile an `async def` that awaits the node. This error is also a `ValueError`.

    Example:
        ```python
        import asyncdag


        class Math(asyncdag.Actor):
            async def double(self, number):
                return 2 * number


        math = Math.remote()
        try:
            await asyncdag.compile(lambda number: math.double.bind(number + 1))
        except asyncdag.CompileError:
            print("A placeholder is not a number.")
        ```

        ```text
        A placeholder is not a number.
        ```
    """


class ActorDiedError(Error):
    """An actor that the call or execution needs has died, was stopped, or could not start.

    If the actor's `__init__` or `lifespan` raised, that exception is this error's `__cause__`. To survive a death, give
    the actor `max_restarts` or put it in a pool, and give the graph `retries`.

    Example:
        ```python
        import asyncdag


        class Model(asyncdag.Actor):
            async def predict(self):
                return 1


        model = Model.remote()
        await asyncdag.stop(model)
        try:
            await model.predict()
        except asyncdag.ActorDiedError as error:
            print(error)
        ```

        ```text
        Actor Model has died: it was stopped.
        ```
    """


class LinkLostError(Error):
    """The link to a live actor broke, went silent or could not be made.

    The calls that the link carried may or may not have run. The next call connects again, and a graph with `retries`
    tries again by itself. A link counts as silent after 30 seconds, or after `ASYNCDAG_SILENCE_S` if that is set.

    Example:
        ```python
        import asyncdag


        class Table(asyncdag.Actor):
            async def write(self, row):
                self.row = row


        table = Table.remote()
        try:
            await table.write("a row")
        except asyncdag.LinkLostError:
            await table.write("a row")  # The first call may have run, so repeat only what is idempotent.
        ```
    """


class GraphClosedError(Error):
    """The graph was closed before the execution ended, or before it began.

    Example:
        ```python
        import asyncdag


        class Model(asyncdag.Actor):
            async def predict(self):
                return 1


        model = Model.remote()
        graph = await asyncdag.compile(lambda: model.predict.bind())
        await graph.aclose()
        try:
            await graph.execute()
        except asyncdag.GraphClosedError:
            print("closed")
        ```

        ```text
        closed
        ```
    """


class OverloadedError(Error):
    """The graph refused the execution, because `max_in_flight` executions were in flight and `max_waiting` waiting.

    Nothing of the execution ran, so it is safe to try again later. A web service would answer with status 429.

    Example:
        ```python
        import asyncio

        import asyncdag


        class Model(asyncdag.Actor):
            async def predict(self):
                await asyncio.sleep(0.01)
                return "done"


        model = Model.remote()
        async with asyncdag.compile(lambda: model.predict.bind(), max_in_flight=1, max_waiting=0) as graph:
            first, second = await asyncio.gather(graph.execute(), graph.execute(), return_exceptions=True)
        print(first, type(second).__name__)
        ```

        ```text
        done OverloadedError
        ```
    """


class BrokenStateError(Error):
    """A barrier can never open, because an execution or a node in its scope failed or was cancelled.

    A barrier is a remote object's method that waits for every execution of the scope to do its part, such as
    `IncrementalIndex.offset` or a method marked `@when(..., barrier=True)`. It raises this error where it would
    otherwise wait for ever.

    Example:
        ```python
        import asyncdag


        class Reader(asyncdag.Actor):
            async def first_row(self, position, length):
                index = await asyncdag.current_state().create("rows", asyncdag.IncrementalIndex, exist_ok=True)
                return await index.offset(position, int(length))


        reader = Reader.remote()
        async with asyncdag.compile(lambda chunk: reader.first_row.bind(chunk[0], chunk[1])) as graph:
            async for result in graph.map(enumerate(["not a number", "5"]), return_exceptions=True):
                print(type(result).__name__)
        ```

        ```text
        ValueError
        BrokenStateError
        ```
    """


class RecoveryFailed(Error):
    """Going on after a fault could give a wrong result, so asyncdag has given up instead.

    It is raised when:

    - a remote object could not be rebuilt after the death of the actor that held it;
    - a retried node's call to a remote object differs from the call that an earlier attempt made;
    - a node whose result had already been used ran again, and gave a different result.

    Example:
        ```python
        import asyncdag


        class Log:
            def write(self, line):
                self.last = line


        class Worker(asyncdag.Actor):
            async def work(self):
                log = await asyncdag.current_state().get("log")
                await log.write(f"attempt {asyncdag.current().attempt}")  # The argument differs in the retry.
                raise ConnectionError


        worker = Worker.remote()
        graph = await asyncdag.compile(lambda: worker.work.bind(), retries=1, retry_on=ConnectionError)
        async with graph, asyncdag.open_state() as state:
            await state.create("log", Log)
            try:
                await graph.execute()
            except asyncdag.RecoveryFailed:
                print("The retry made a different call.")
        ```

        ```text
        The retry made a different call.
        ```
    """


class Return(BaseException):
    """Raise this in a node to end the whole execution early, and successfully, with `value` as its result.

    The execution's other nodes are cancelled, and so is a graph's function that awaits. In a sequential graph, only the
    nodes that depend on this one are skipped. If the graph's result is a stream, `value` becomes its last item.

    `Return` derives from `BaseException`, so that an `except Exception` does not swallow it.

    Args:
        value: The result of the execution.

    Example:
        ```python
        import asyncdag


        class Service(asyncdag.Actor):
            async def check_cache(self, question):
                if question == "ping":
                    raise asyncdag.Return("pong")
                return question

            async def answer(self, question):
                return question.upper()


        service = Service.remote()
        async with asyncdag.compile(lambda question: service.answer.bind(service.check_cache.bind(question))) as graph:
            print(await graph.execute("ping"), await graph.execute("why"))
        ```

        ```text
        pong WHY
        ```
    """

    def __init__(self, value: Any = None) -> None:
        super().__init__(value)
        self.value = value


class BindError(CompileError, TypeError):
    """A node is misused, for example bound with arguments that do not fit its method.

    The class is private. Users catch it as a `CompileError`, or as the `TypeError` that a plain call would raise.
    """


class ScopeClosedError(Error, KeyError):
    """A remote object was used after its scope had closed.

    The class is private. Users catch it as an `Error`, or as the `KeyError` that a missing name raises.
    """

    __str__ = Exception.__str__  # `KeyError.__str__` would show the repr of the message, in quotes.


class RemoteTraceback(Exception):
    """The text of a traceback from an actor, attached as the `__cause__` of the exception that the caller gets."""
