"""Overlap, cancellation, failure and early return."""

import asyncio
import inspect
import threading

import anyio
import pytest
from support import Boom, cancel, causes, describe, settle, start

import asyncdag


class Awkward(Exception):
    """Plain pickle cannot rebuild this: its `args` do not fit its `__init__`."""

    def __init__(self, status, *, reason):
        super().__init__(f"{status}: {reason}")
        self.status, self.reason = status, reason


class Unloadable:
    def __reduce__(self):
        return int, ("this cannot be unpickled",)


async def test_executions_overlap_and_finish_in_any_order(a, b, key):
    async with asyncdag.compile(lambda gate, x: b.add.bind(a.hold.bind(gate, x))) as graph:
        assert inspect.iscoroutinefunction(graph.execute)
        first, second = start(graph.execute((key, 1), 1)), start(graph.execute((key, 2), 2))
        await a.open((key, 2))
        assert await second == 3
        assert not first.done()
        await a.open((key, 1))
        assert await first == 2


async def test_every_execution_gets_its_own_result(a, b):
    async with asyncdag.compile(lambda x: a.add.bind(b.add.bind(x, x), x)) as graph:
        assert await asyncio.gather(*map(graph.execute, range(2000))) == [3 * x for x in range(2000)]


async def test_a_node_starts_when_its_own_inputs_are_there(a, b, key):
    async with asyncdag.compile(lambda x: (a.hold.bind(key, 0), a.record.bind(key, b.add.bind(x)))) as graph:
        execution = start(graph.execute(1))
        await a.until(key, 2)
        await a.open(key)
        assert await execution == (0, 2)


async def test_execute_waits_past_max_in_flight(a, key):
    async with asyncdag.compile(lambda x: a.hold.bind(key, x), max_in_flight=2) as graph:
        executions = [start(graph.execute(x)) for x in range(5)]
        await a.until(key, "start", 2)
        await settle(a)
        assert await a.log(key) == ["start", "start"]
        await cancel(executions.pop(2))
        await cancel(executions.pop(0))
        await a.until(key, "start", 3)
        await a.open(key)
        assert await asyncio.gather(*executions) == [1, 3, 4]


async def test_a_failed_execution_gives_back_its_place_in_flight(a):
    async with asyncdag.compile(lambda x: a.add.bind(x), max_in_flight=1) as graph:
        with pytest.raises(TypeError):
            await graph.execute(None)
        with pytest.raises(asyncdag.Error):
            await graph.execute(threading.Lock())
        assert await graph.execute(1) == 2


@pytest.mark.parametrize("way", ["task", "timeout", "anyio"])
async def test_cancelling_cancels_running_nodes_and_starts_no_more(a, b, c, key, way):
    def pipeline(x):
        return c.record.bind(key, a.hold.bind(key, x)), b.hold.bind(key, x)

    cancellers = {}

    async def execute():
        async with asyncio.timeout(None) as timeout:
            with anyio.CancelScope() as scope:
                cancellers.update(timeout=lambda: timeout.reschedule(0), anyio=scope.cancel)
                await graph.execute("abandoned")
        raise TimeoutError if scope.cancelled_caught else AssertionError

    async with asyncdag.compile(pipeline) as graph:
        execution = start(execute())
        for worker in (a, b):
            await worker.until(key, "start")
        if way == "task":
            await cancel(execution)
        else:
            cancellers[way]()
            with pytest.raises(TimeoutError):
                await execution
        for worker in (a, b):
            await worker.until(key, "cancelled")
            await worker.open(key)
        assert await graph.execute("next") == ("next", "next")
    assert await c.log(key) == ["next"]


async def test_cancelling_does_not_wait_for_a_node_that_blocks(a, key):
    async with asyncdag.compile(lambda: a.block.bind(key), concurrency_group="wide") as graph:
        execution = start(graph.execute())
        await a.until(key, "start")
        await cancel(execution)
        await a.open(key)
        assert await graph.execute() == "unblocked"


async def test_a_node_that_swallows_its_cancellation_starts_no_more(a, b, key):
    async def stubborn(self, x):
        try:
            return await self.hold(key, x)
        except asyncio.CancelledError:
            return x

    async with asyncdag.compile(lambda x: b.record.bind(key, a.run.bind(stubborn, x))) as graph:
        execution = start(graph.execute("abandoned"))
        await a.until(key, "start")
        await cancel(execution)
        await a.until(key, "cancelled")
        await a.open(key)
        assert await graph.execute("next") == "next"
    assert await b.log(key) == ["next"]


async def test_cancelling_reaches_the_calls_that_a_node_makes(a, b, key):
    call = start(a.apply(lambda other: other.hold(key), b))
    await b.until(key, "start")
    await cancel(call)
    await b.until(key, "cancelled")
    assert await b.log(key) == ["start", "cancelled"]


async def test_an_exception_fails_the_execution_at_once_and_cancels_the_rest(a, b, c, key):
    def pipeline():
        failed = a.fail.bind("broken", b.until.bind(key, "start"))
        return b.hold.bind(key), c.record.bind(key, "ran", failed)

    async with asyncdag.compile(pipeline) as graph:
        with pytest.raises(Boom, match="broken"):
            await graph.execute()
        await b.until(key, "cancelled")
    assert await c.log(key) == []


async def test_a_node_that_nothing_uses_can_fail_the_execution(a, b):
    def pipeline(x):
        b.fail.bind()
        return a.echo.bind(x)

    async with asyncdag.compile(pipeline) as graph:
        with pytest.raises(Boom):
            await graph.execute(1)


async def test_a_failure_spares_other_executions(a, b):
    async with asyncdag.compile(lambda x: b.add.bind(a.apply.bind(lambda x: 6 // x, x))) as graph:
        results = await asyncio.gather(*map(graph.execute, [1, 0, 2]), return_exceptions=True)
    assert (results[0], type(results[1]), results[2]) == (7, ZeroDivisionError, 4)


async def test_an_exception_keeps_its_type_attributes_and_traceback(a, b):
    def brew_coffee():
        raise Awkward(418, reason="teapot")

    async with asyncdag.compile(lambda: b.echo.bind(a.apply.bind(brew_coffee))) as graph:
        for call in (graph.execute, lambda: a.apply(brew_coffee)):
            with pytest.raises(Awkward) as caught:
                await call()
            error = caught.value
            assert (type(error), str(error), error.status, error.reason) == (Awkward, "418: teapot", 418, "teapot")
            assert any("brew_coffee" in str(cause) for cause in causes(error))
            assert any("Worker.apply" in note for note in error.__notes__)


async def test_builtin_exceptions_keep_their_fields(a):
    with pytest.raises(FileNotFoundError) as missing:
        await a.apply(open, "/no/such/file")
    assert (missing.value.errno, missing.value.filename) == (2, "/no/such/file")
    with pytest.raises(ExceptionGroup) as group:
        await a.throw(ExceptionGroup("several", [Boom(1), KeyError(2)]))
    assert [type(error) for error in group.value.exceptions] == [Boom, KeyError]


async def test_a_node_that_cancels_itself_does_not_leave_its_caller_waiting(a):
    async def cancel_itself():
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    with pytest.raises((asyncdag.Error, asyncio.CancelledError)):
        await start(a.apply(cancel_itself))
    assert await a.echo(1) == 1


@pytest.mark.parametrize("make", [lambda: threading.Lock(), lambda: Unloadable()], ids=["pickle", "unpickle"])
async def test_a_value_that_cannot_travel_fails_one_execution_and_names_the_node(a, b, make):
    def maybe(bad):
        return make() if bad else "fine"

    for pipeline in (lambda bad: a.apply.bind(maybe, bad), lambda bad: b.apply.bind(str, a.apply.bind(maybe, bad))):
        async with asyncdag.compile(pipeline) as graph:
            bad, good = await asyncio.gather(graph.execute(True), graph.execute(False), return_exceptions=True)
        assert isinstance(bad, asyncdag.Error)
        assert "Worker.apply" in str(bad)
        assert good == "fine"
    with pytest.raises(asyncdag.Error, match=r"Worker\.echo"):
        await a.echo(make())
    assert await a.echo(1) == 1


@pytest.mark.parametrize("make", [lambda: threading.Lock(), lambda: Unloadable()], ids=["pickle", "unpickle"])
async def test_an_exception_that_cannot_travel_names_the_node_and_itself(a, make):
    def raise_it():
        raise Boom(make())

    with pytest.raises(asyncdag.Error, match=r"Worker\.apply") as caught:
        await a.apply(raise_it)
    assert "Boom" in "".join(map(describe, [caught.value, *causes(caught.value)]))
    assert await a.echo(1) == 1


async def test_return_ends_the_execution_with_its_value_and_cancels_the_rest(a, b, c, key):
    def look_up(x, _):
        if x == "cached":
            raise asyncdag.Return({"hit": x})
        return x

    def pipeline(x):
        missed = a.apply.bind(look_up, x, b.until.bind(key, "start"))
        return [b.hold.bind(key, x), c.record.bind(key, missed)]

    async with asyncdag.compile(pipeline) as graph:
        assert await graph.execute("cached") == {"hit": "cached"}
        await b.until(key, "cancelled")
        await b.open(key)
        assert await graph.execute("new") == ["new", "new"]
    assert await c.log(key) == ["new"]


async def test_return_in_a_direct_call_ends_that_call_alone(a, b):
    def leave():
        raise asyncdag.Return(1)

    async def outer(other):
        return await other.apply(leave) + 1

    assert await a.apply(leave) == 1
    assert await a.apply(outer, b) == 2
