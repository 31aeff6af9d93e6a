"""The progress bar of `map`, and `current().restarts`."""

import contextlib
import sys

import pytest
from support import collect

import asyncdag


async def test_the_bar_shows_the_total_and_the_failures(worker, capsys):
    async with asyncdag.compile(lambda text: worker.apply.bind(int, text)) as graph:
        results = await collect(graph.map(["1", "two", "3"], return_exceptions=True, progress=True))
        assert results[::2] == [1, 3]
        last = capsys.readouterr().err.split("\r")[-1]
        assert "3/3" in last and "1 failed" in last and last.endswith("\n")
        assert await collect(graph.map(iter("12"), progress=True)) == [1, 2]
        last = capsys.readouterr().err.split("\r")[-1]
        assert "2it" in last and "failed" not in last
        with pytest.raises(ValueError, match="two"):
            await collect(graph.map(["two"], progress=True))
        assert capsys.readouterr().err.endswith("1 failed]\n")


async def test_a_bar_without_tqdm_says_what_to_install(worker, monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    async with asyncdag.compile(lambda value: worker.echo.bind(value)) as graph:
        with pytest.raises(ImportError, match="pip install tqdm"):
            graph.map([1], progress=True)


async def test_an_actor_knows_how_often_it_has_been_restarted(backend):
    class Phoenix(asyncdag.Actor, max_restarts=2, concurrency_groups={"side": 1}):
        def __init__(self):
            self.seen = {None: [asyncdag.current()]}

        @contextlib.asynccontextmanager
        async def lifespan(self, group):
            self.seen.setdefault(group, []).append(asyncdag.current())
            yield

        @asyncdag.batch(max_size=1, max_wait=0)
        async def report(self, items):
            seen = [*self.seen[None], *self.seen["side"], asyncdag.current()]
            return [[(info.node.partition(".")[2], info.group, info.restarts) for info in seen]]

    places = [("__init__", None), ("lifespan", None), ("lifespan", "side"), ("report", None)]
    async with Phoenix.remote() as phoenix:
        for restarts in range(3):
            if restarts:
                asyncdag.kill(phoenix, restart=True)
            assert await phoenix.report(0) == [(*place, restarts) for place in places]
    with pytest.raises(RuntimeError, match="works only inside"):
        asyncdag.current()
