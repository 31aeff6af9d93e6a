import asyncio

import pytest
from chaos.probes import all_hubs, cut_links, inside, state_actor
from support import Boom, Counter, settle, start

import asyncdag
from asyncdag._engine.deployments.deployment import Deployment
from asyncdag._transport import service
from asyncdag._wire import messages


async def cut_links_from(process):
    for hub in all_hubs():
        for link in hub.links():
            if link.peer.startswith(process):
                link.pipe.cut()


async def test_a_cut_link_fails_what_it_carried_and_is_dialled_again(a, key):
    incarnation = await a.process()
    call, stream = start(a.hold(key)), a.count((key, "stream"))
    await anext(stream)
    await a.until(key, "start")
    await cut_links()
    with pytest.raises(asyncdag.LinkLostError, match="Victim"):
        await call
    with pytest.raises(asyncdag.LinkLostError):
        async for _ in stream:
            pass
    await asyncio.gather(a.until(key, "cancelled"), a.until((key, "stream"), "closed"))
    assert await a.process() == incarnation


async def test_a_link_cut_between_two_actors_fails_the_execution_and_is_dialled_again(a, b, key):
    async with asyncdag.compile(lambda x: b.add.bind(a.hold.bind(key, x))) as graph:
        execution = start(graph.execute(1))
        await a.until(key, "start")
        await inside(b, cut_links_from, await a.process())
        with pytest.raises(asyncdag.LinkLostError):
            await execution
        await a.open(key)
        assert await graph.execute(2) == 3


@pytest.mark.parametrize("place", ["caller", "a", "b"])
async def test_a_retry_after_a_cut_link_spares_finished_nodes(a, b, key, place):
    def pipeline(x):
        return a.record.bind(key, b.hold.bind((key, "held"), b.record.bind(key, a.record.bind(key, x))))

    async with asyncdag.compile(pipeline, retries=3) as graph:
        execution = start(graph.execute("x"))
        await b.until((key, "held"), "start")
        await inside({"caller": None, "a": a, "b": b}[place], cut_links)
        await b.until.remote((key, "held"), "start", 2)
        await b.open.remote((key, "held"))
        assert await execution == "x"
    assert (await a.log(key), await b.log(key)) == (["x", "x"], ["x"])
    assert await b.log((key, "held")) == ["start", "cancelled", "start", "end"]


async def test_an_execution_ends_when_the_news_of_its_failure_was_lost_with_a_link(a, b, key, monkeypatch):
    lost = asyncio.Event()
    monkeypatch.setitem(Deployment.handlers, messages.Failed, lambda *_: lost.set())
    async with asyncdag.compile(lambda: b.add.bind(a.throw.bind(Boom()), b.hold.bind(key))) as graph:
        execution = start(graph.execute())
        await lost.wait()
        await settle(a, b)
        await inside(a, cut_links_from, service.PROCESS)
        with pytest.raises(asyncdag.LinkLostError):
            await execution


async def test_calls_to_a_remote_object_are_sent_again_over_new_links_and_take_effect_once():
    async with asyncdag.open_state() as state:
        counter = await state.create("counter", Counter)
        waiting = start(counter.reach(200))
        answers = []
        for place in (None, state_actor()) * 5:
            calls = [start(counter.add()) for _ in range(20)]
            await asyncio.sleep(0)
            await inside(place, cut_links)
            answers += await asyncio.gather(*calls)
        assert (sorted(answers), await waiting, await counter.read()) == (list(range(1, 201)), 200, 200)
