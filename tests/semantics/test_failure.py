"""What a node's failure does to the rest of a function that awaits."""

import asyncio
import contextlib
import logging

import pytest
from support import Boom, cancel, settle, start

import asyncdag

from .helpers import counter, flaky, run


async def locate(position, text):
    index = await asyncdag.current_state().create("rows", asyncdag.IncrementalIndex, exist_ok=True)
    return await index.offset(position, int(text))


def logged(caplog):
    """Give the text of each of the library's warnings, with its exception."""
    records = [record for record in caplog.records if (record.name, record.levelno) == ("asyncdag", logging.WARNING)]
    return [logging.Formatter().format(record) for record in records]


@pytest.mark.parametrize("kept", [False, True], ids=["dropped", "kept"])
async def test_the_other_input_of_a_failed_reader_runs_to_its_end_before_the_execution_returns(a, b, key, kept):
    has_caught = asyncio.Event()

    async def fail_once_the_write_runs():
        await a.until(key, "start")
        raise Boom

    async def pipeline():
        write = a.hold.bind(key)
        mail = b.echo.bind([write, b.apply.bind(fail_once_the_write_runs)])
        if not kept:
            del write
        with contextlib.suppress(Boom):
            await mail
        has_caught.set()
        return "saved"

    execution = start(run(pipeline))
    await has_caught.wait()
    await settle(a, b)
    assert not execution.done()
    await a.open(key)
    assert await execution == "saved"
    assert await a.log(key) == ["start", "end"]


async def test_an_input_that_had_not_started_when_its_reader_failed_still_runs(a, b, key):
    async def pipeline():
        with contextlib.suppress(Boom):
            await b.echo.bind([b.record.bind(key, "written", a.hold.bind(key)), b.fail.bind()])
        await a.open(key)

    await run(pipeline)
    assert await b.log(key) == ["written"]


async def test_cancelling_a_wait_cancels_the_inputs_that_nothing_else_needs(a, b, key):
    async def pipeline():
        wait = start(asyncdag.resolve(b.echo.bind(a.hold.bind(key))))
        await a.until(key, "start")
        await cancel(wait)
        await a.until(key, "cancelled")

    await run(pipeline)
    assert await a.log(key) == ["start", "cancelled"]


@pytest.mark.parametrize("retries", [0, 2])
async def test_a_node_that_has_failed_for_good_breaks_the_barriers_of_the_executions_own_scope(a, b, retries):
    async def pipeline():
        nodes = [worker.apply.bind(locate, *chunk) for worker, chunk in zip((a, b, a), enumerate("1?3"), strict=True)]
        return await asyncio.gather(*nodes, return_exceptions=True)

    first, second, third = await run(pipeline, retries=retries, retry_on=ValueError)
    assert (first, type(second), type(third)) == (0, ValueError, asyncdag.BrokenStateError)


async def test_a_failure_that_nobody_has_awaited_yet_breaks_the_barrier_too(a):
    async def pipeline():
        failed = a.apply.bind(locate, 0, "?")
        with pytest.raises(asyncdag.BrokenStateError):
            await a.apply.bind(locate, 1, "2")
        return await failed

    with pytest.raises(ValueError, match="invalid literal"):
        await run(pipeline)


async def test_a_failure_that_is_retried_breaks_no_barrier(a, b, key):
    async def pipeline():
        waiting = b.apply.bind(locate, 1, "2")
        return a.apply.bind(locate, 0, a.run.bind(flaky, key, "5", 2)), waiting

    assert await run(pipeline, retries=2) == (0, 5)


async def test_a_failure_that_the_function_catches_breaks_no_barrier_of_a_shared_scope(a):
    async def pipeline():
        with contextlib.suppress(Boom):
            await a.fail.bind()
        await settle(a)
        return await (await counter()).add()

    async with asyncdag.open_state():
        waiting = start((await counter()).meet(1))
        await run(pipeline)
        assert await waiting == 1


async def test_an_exception_that_loses_the_race_to_a_wait_is_logged(a, b, key, caplog):
    async def pipeline():
        with pytest.raises(Boom, match="the seen one"):
            await a.echo.bind([a.fail.bind("the seen one"), b.fail.bind("the hidden one", b.hold.bind(key))])
        await b.open(key)
        return "done"

    assert await run(pipeline) == "done"
    (warning,) = logged(caplog)
    assert "Boom: the hidden one" in warning


async def test_an_exception_is_logged_when_the_function_raises_another(a, b, caplog):
    async def pipeline():
        failed = a.fail.bind("the hidden one")
        await a.echo.bind()
        await settle(a)
        raise LookupError(repr(failed))

    with pytest.raises(LookupError):
        await run(pipeline)
    (warning,) = logged(caplog)
    assert "Boom: the hidden one" in warning


async def test_of_two_exceptions_that_nobody_awaited_one_is_raised_and_the_other_is_logged(a, caplog):
    async def pipeline():
        nodes = a.fail.bind("number one"), a.fail.bind("number two")
        await a.echo.bind()
        await settle(a)
        return len(nodes)

    with pytest.raises(Boom) as caught:
        await run(pipeline)
    (warning,) = logged(caplog)
    (other,) = {"number one", "number two"} - set(caught.value.args)
    assert f"Boom: {other}" in warning


async def test_an_exception_that_was_caught_or_retried_is_not_logged(a, b, key, caplog):
    async def pipeline():
        failed = a.fail.bind()
        readers = [b.echo.bind(failed), a.echo.bind(failed)]
        with contextlib.suppress(Boom):
            await readers[0]
        return await a.run.bind(flaky, key, "second try")

    assert await run(pipeline, retries=1) == "second try"
    assert logged(caplog) == []
