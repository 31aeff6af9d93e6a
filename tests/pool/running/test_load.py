"""Shedding, backing off and draining."""

import asyncio
import itertools
import time

import pytest
from support import Flaky, cancel, collect, settle, start

import asyncdag

from .actors import in_lanes

FORMS = ["fixed", "awaiting", "sequential"]


def compiled(form, method, *args, **options):
    async def awaiting(value):
        return method.bind(*args, value)

    if form == "awaiting":
        return asyncdag.compile(awaiting, **options)
    return asyncdag.compile(lambda value: method.bind(*args, value), sequential=form == "sequential", **options)


@pytest.mark.parametrize("waiting", [0, 2])
@pytest.mark.parametrize("form", FORMS)
async def test_an_execution_past_max_waiting_is_refused_without_a_wait(witness, key, form, waiting):
    async with compiled(form, witness.hold, key, max_in_flight=1, max_waiting=waiting) as graph:
        executions = [start(graph.execute(number)) for number in range(1 + waiting)]
        await witness.until(key, "start")
        with pytest.raises(asyncdag.OverloadedError, match=f"1 executions in flight and {waiting} waiting"):
            graph.execute("refused").send(None)
        if waiting:
            await cancel(executions.pop())
            executions.append(start(graph.execute(waiting)))
        await witness.open(key)
        assert await asyncio.gather(*executions) == list(range(1 + waiting))
        assert await graph.execute("later") == "later"


async def test_a_stream_is_refused_on_entry(witness, key):
    async with (
        asyncdag.compile(lambda: witness.count.bind(key), max_in_flight=1, max_waiting=0) as graph,
        graph.stream(),
    ):
        with pytest.raises(asyncdag.OverloadedError):
            await graph.stream().__aenter__()


@pytest.mark.parametrize(
    "options", [{"max_waiting": -1}, {"max_waiting": 1.5}, {"backoff": -1}, {"backoff": "1"}], ids=str
)
async def test_a_bad_option_is_refused_by_name(witness, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        await asyncdag.compile(lambda: witness.echo.bind(), **options)


def stumble(self, key, failures):
    self.board.note(key, time.monotonic())
    self.board.note((key, "tries"), "try")
    if asyncdag.current().attempt < failures:
        raise Flaky


@pytest.mark.parametrize("form", FORMS[:2])
async def test_retries_wait_longer_each_time(witness, key, form):
    async with compiled(form, witness.run, stumble, key, retries=3, retry_on=Flaky, backoff=0.04) as graph:
        await graph.execute(3)
    gaps = [later - earlier for earlier, later in itertools.pairwise(await witness.log(key))]
    assert all(gap >= least for gap, least in zip(gaps, (0.019, 0.039, 0.079), strict=True))


@pytest.mark.parametrize("form", FORMS[:2])
async def test_cancelling_or_closing_ends_the_wait_for_a_retry(witness, key, form):
    async with compiled(form, witness.run, stumble, key, retries=1, retry_on=Flaky, backoff=1000) as graph:
        cancelled, closed = start(graph.execute(1)), start(graph.execute(1))
        await witness.until((key, "tries"), "try", 2)
        await settle(witness)
        assert len(await graph.pending()) == 2
        await cancel(cancelled)
    with pytest.raises(asyncdag.GraphClosedError):
        await closed


@pytest.mark.parametrize("limit", [2, 10_000])
@pytest.mark.parametrize("form", FORMS)
async def test_draining_refuses_new_executions_and_lets_the_earlier_ones_finish(witness, key, form, limit):
    graph = await compiled(form, witness.hold, key, max_in_flight=limit)
    executions = [start(graph.execute(number)) for number in range(5)]
    await witness.until(key, "start")
    closings = [start(graph.aclose(drain=True)) for _ in range(2)]
    await settle(witness)
    with pytest.raises(asyncdag.GraphClosedError):
        await graph.execute("late")
    assert not any(closing.done() for closing in closings)
    await witness.open(key)
    await asyncio.gather(*closings)
    assert await asyncio.gather(*executions) == list(range(5))
    assert repr(graph).startswith("<closed")


async def test_draining_waits_for_a_stream_and_for_a_function_between_its_nodes(witness, key):
    resume = asyncio.Event()

    async def answer():
        yield witness.echo.bind("first")
        await resume.wait()
        async for item in witness.count.bind(key, 2):
            yield item

    graph = await asyncdag.compile(answer)
    async with graph.stream() as stream:
        assert await anext(stream) == "first"
        closing = start(graph.aclose(drain=True))
        await settle(witness)
        resume.set()
        assert await collect(stream) == [0, 1]
    await closing


@pytest.mark.parametrize("form", FORMS)
async def test_cancelling_a_drain_closes_the_graph_at_once(witness, key, form):
    graph = await compiled(form, witness.hold, key, max_in_flight=1)
    executions = [start(graph.execute(number)) for number in range(3)]
    await witness.until(key, "start")
    closing = start(graph.aclose(drain=True))
    await settle(witness)
    await cancel(closing)
    outcomes = await asyncio.gather(*executions, return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [asyncdag.GraphClosedError] * 3


async def test_an_idle_graph_drains_at_once(witness):
    graph = await asyncdag.compile(lambda: witness.echo.bind(), max_in_flight=1)
    for _ in range(2):
        await graph.aclose(drain=True)
    with pytest.raises(asyncdag.GraphClosedError):
        await graph.execute()


@pytest.mark.parametrize("form", FORMS)
async def test_as_many_callers_as_there_are_places_and_waits_are_never_refused(witness, form):
    async with compiled(form, witness.echo, max_in_flight=2, max_waiting=2) as graph:
        assert await in_lanes(lambda: graph.execute(1), 200, 4) == [1] * 200


async def test_a_map_does_not_overload_its_own_graph(witness):
    async with compiled("fixed", witness.echo, max_in_flight=2, max_waiting=1) as graph:
        assert await collect(graph.map(range(50))) == list(range(50))
