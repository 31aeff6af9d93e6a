"""Statistics, `pending` and pictures. Traces and spans are tested with those of fixed graphs."""

import asyncio
import xml.etree.ElementTree

import pytest
from support import Boom, Worker, start

import asyncdag
from asyncdag._observe import outlines

from .helpers import until_count


async def test_statistics_count_each_method_over_all_shapes(a, b):
    async def pipeline(steps):
        node = a.echo.bind(0)
        for _ in range(steps):
            await node
            node = b.add.bind(node)
        with pytest.raises(Boom):
            await a.fail.options(concurrency_group="wide").bind("boom", node)

    async with asyncdag.compile(pipeline) as graph:
        assert (await graph.statistics()).nodes == {}
        await asyncio.gather(*map(graph.execute, (0, 2, 5)))
        nodes = (await graph.statistics()).nodes
    assert {name: (node.actor, node.group, node.calls, node.errors) for name, node in nodes.items()} == {
        "Worker.echo": ("Worker", None, 3, 0),
        "Worker.add": ("Worker#2", None, 7, 0),
        "Worker.fail": ("Worker", "wide", 3, 3),
    }


async def test_pending_shows_the_nodes_or_else_where_the_function_waits(a, b, key):
    resume, paused = asyncio.Event(), asyncio.Event()

    async def pipeline():
        held = a.hold.bind(key, 1)
        await b.add.bind(held, b.record.bind(key, 1))
        paused.set()
        await resume.wait()
        yield 1

    async with asyncdag.compile(pipeline) as graph, graph.stream() as stream:
        item = start(anext(stream))
        await a.until(key, "start")
        await until_count(b, "joins", 1)
        await until_count(b, "calls", 0)
        (execution,) = await graph.pending()
        assert execution.state == "in flight"
        states = {node.name: node.state for node in execution.nodes}
        assert states == {"Worker.hold": "running", "Worker.add": "waiting for Worker.hold"}
        await a.open(key)
        await paused.wait()
        (execution,) = await graph.pending()
        assert execution.state.startswith(f'in its function, at File "{__file__}"')
        resume.set()
        await item
        assert (await graph.pending())[0].state == "waiting for its caller to take an item"
        await stream.aclose()
        assert len(await graph.pending()) == 0


async def test_the_picture_shows_what_has_been_seen_so_far(a, b, c, key):
    replicas = asyncdag.pool([b, c])

    async def agent(loops):
        node = a.echo.bind(0)
        for _ in range(loops):
            await node
            node = a.echo.bind(replicas.add.options(spread=True).bind(node))
        return a.collect.bind(a.count.bind(key, node)) if loops else node

    async with asyncdag.compile(agent) as graph:
        assert repr(graph) == "<Graph agent, of 0 nodes so far>"
        await graph.execute(0)
        assert repr(graph) == "<Graph agent, of 1 node so far>"
        assert await graph.execute(2) == [0, 1]
    assert [line.split() for line in str(graph).splitlines()] == [
        line.split()
        for line in [
            "Graph agent(loops)",
            "node actor loop takes",
            "Worker.echo Worker default loop agent, Worker.add",
            "Worker.add Worker#2 (pool of 2) default loop Worker.echo",
            "Worker.count (stream) Worker default loop agent, Worker.echo",
            "Worker.collect Worker default loop Worker.count (stream)",
            "result Worker.echo, Worker.collect",
        ]
    ]
    assert "n1 --> n0" in graph.to_mermaid()
    assert len(xml.etree.ElementTree.fromstring(graph._repr_svg_()).findall("{*}path")) == 2 * 8


async def test_the_picture_is_bounded_when_each_execution_has_a_new_actor(monkeypatch):
    monkeypatch.setattr(outlines, "_MAX_APART", 2)

    async def pipeline(worker):
        return worker.echo.bind()

    workers = [Worker.remote() for _ in range(4)]
    async with asyncdag.compile(pipeline) as graph:
        for worker in workers:
            await graph.execute(worker)
        nodes = (await graph.statistics()).nodes
    assert {name: node.calls for name, node in nodes.items()} == {"Worker.echo": 3, "Worker.echo#2": 1}
