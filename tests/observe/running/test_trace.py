import asyncio
import collections
import itertools
import json

import pytest
from support import Boom, Flaky, start

import asyncdag


class Timeline:
    """Reads a trace by Perfetto's rules: slices of a track do not overlap, and each end of a flow is in a slice."""

    def __init__(self, path):
        events = json.loads(path.read_text())["traceEvents"]
        names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M"}
        self.slices = [e for e in events if e["ph"] == "X"]
        self.tracks = collections.defaultdict(list)
        for subgraph in self.slices:
            self.tracks[names[subgraph["pid"], None], names[subgraph["pid"], subgraph["tid"]]].append(subgraph)
        for subgraphs in self.tracks.values():
            assert all(one["ts"] + one["dur"] < two["ts"] for one, two in itertools.pairwise(subgraphs))
        starts, ends = ({e["id"]: e for e in events if e["ph"] == phase} for phase in "sf")
        assert starts.keys() == ends.keys()
        assert all(starts[flow]["ts"] < ends[flow]["ts"] for flow in starts)
        self.arrows = [(self._around(starts[flow]), self._around(ends[flow])) for flow in starts]

    def _around(self, event):
        (subgraph,) = [
            s for s in self.slices if s["tid"] == event["tid"] and s["ts"] < event["ts"] < s["ts"] + s["dur"]
        ]
        return subgraph


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


async def test_each_loop_has_a_track_and_each_edge_an_arrow(a, b, key, path):
    def pipeline():
        items = b.collect.bind(a.count.bind(key, 3))
        return a.echo.options(concurrency_group="compute").bind(items)

    async with asyncdag.compile(pipeline) as graph:
        await graph.execute()
        async with graph.trace(path):
            await graph.execute()
        await graph.execute()
    timeline = Timeline(path)
    assert {track: [subgraph["name"] for subgraph in subgraphs] for track, subgraphs in timeline.tracks.items()} == {
        ("Worker", "default loop"): ["Worker.count"],
        ("Worker#2", "default loop"): ["Worker.collect"],
        ("Worker", "group compute"): ["Worker.echo"],
    }
    assert [(source["name"], target["name"]) for source, target in timeline.arrows] == [
        ("Worker.count", "Worker.collect"),
        ("Worker.collect", "Worker.echo"),
    ]


async def test_calls_that_overlap_get_their_own_tracks_and_arrows_keep_to_their_execution(a, b, key, path):
    async with asyncdag.compile(lambda: b.echo.bind(a.hold.bind(key))) as graph, graph.trace(path):
        executions = [start(graph.execute()) for _ in range(5)]
        await a.until(key, "start", 5)
        await asyncio.gather(a.open(key), *executions)
    timeline = Timeline(path)
    assert sum(actor == "Worker" for actor, _ in timeline.tracks) == 5
    assert len(timeline.arrows) == 5
    assert all(source["args"]["execution"] == target["args"]["execution"] for source, target in timeline.arrows)


async def test_each_replica_is_a_process_of_its_own(a, b, key, path):
    both = asyncdag.pool([a, b])
    async with asyncdag.compile(lambda: both.hold.bind(key)) as graph, graph.trace(path):
        await asyncio.gather(graph.execute(), graph.execute(), a.open(key), b.open(key))
    assert {actor for actor, _ in Timeline(path).tracks} == {"Worker[0]", "Worker[1]"}


async def test_a_retry_has_an_arrow_from_the_output_that_was_kept(a, b, path):
    def fail_once(value):
        if asyncdag.current().attempt == 0:
            raise Flaky

    graph = await asyncdag.compile(lambda: b.apply.bind(fail_once, a.echo.bind()), retries=1, retry_on=Flaky)
    async with graph, graph.trace(path):
        await graph.execute()
    arrows = [(s["args"]["attempt"], t["args"]["attempt"], t["args"]["returned"]) for s, t in Timeline(path).arrows]
    assert arrows == [(0, 0, False), (0, 1, True)]


async def test_the_trace_is_written_when_the_block_fails_or_is_cancelled(a, path):
    async with asyncdag.compile(lambda: a.fail.bind()) as graph:
        with pytest.raises(Boom):
            async with graph.trace(path):
                await graph.execute()
        assert len(Timeline(path).slices) == 1
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as timeout, graph.trace(path):
                await asyncio.gather(graph.execute(), graph.execute(), return_exceptions=True)
                timeout.reschedule(0)
                await asyncio.Event().wait()
        assert len(Timeline(path).slices) == 2


async def test_misuses_are_refused(a, path):
    graph = await asyncdag.compile(lambda: a.echo.bind())
    with pytest.raises(FileNotFoundError):
        await graph.trace(path / "nowhere.json").__aenter__()
    with pytest.raises(asyncdag.GraphClosedError):
        async with graph.trace(path):
            with pytest.raises(RuntimeError, match="traced already"):
                await graph.trace(path).__aenter__()
            await graph.aclose()


async def test_an_awaiting_graph_has_an_arrow_from_each_held_value_to_its_reader(a, b, path):
    async def pipeline():
        nodes = [a.echo.bind(number) for number in range(2)]
        await asyncdag.resolve(nodes)
        for node in reversed(nodes):
            await a.whoami.bind(b.add.bind(node))

    async with asyncdag.compile(pipeline) as graph, graph.trace(path):
        await graph.execute()
    timeline = Timeline(path)
    order = {subgraph["ts"]: f"{subgraph['name'][7:]} {number}" for number, subgraph in enumerate(timeline.slices)}
    assert [(order[source["ts"]], order[target["ts"]]) for source, target in timeline.arrows] == [
        ("echo 1", "add 2"),
        ("add 2", "whoami 3"),
        ("echo 0", "add 4"),
        ("add 4", "whoami 5"),
    ]
    assert len({subgraph["args"]["execution"] for subgraph in timeline.slices}) == 1
