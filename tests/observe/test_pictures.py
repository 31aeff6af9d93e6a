import html
import re
import sys
from xml.etree import ElementTree

import pytest
from sessions import backend_fixture
from support import Worker

import asyncdag

SVG = "{http://www.w3.org/2000/svg}"
NASTY = ['say "hi"', "<b>bold</b>", "<script>&amp;", "back\\N\\", '\\"];x[', "`code` __init__ #35;", "end", "名前"]


class Scorer(asyncdag.Actor):
    @asyncdag.batch(max_size=4, max_wait=0)
    async def score(self, items):
        return items


backend = backend_fixture("local", scope="module")


@pytest.fixture
async def graph():
    worker, scorers = Worker.remote(), asyncdag.pool([Scorer.remote(), Scorer.remote()])

    def pipeline(text, unused, extra):
        items = worker.collect.bind(worker.count.bind(text))
        total = worker.add.options(concurrency_group="compute").bind(items, extra)
        worker.echo.options(after=total).bind()
        return scorers.score.bind(total), extra

    async with asyncdag.compile(pipeline) as graph:
        yield graph


async def named(name):
    """A graph whose function, actor and group all have this name."""
    actor = type(name, (Worker,), {}, concurrency_groups={name: 1, "pair": 1}).remote()

    def pipeline(x):
        return actor.echo.options(concurrency_group=name).bind(x)

    pipeline.__name__ = name
    return await asyncdag.compile(pipeline)


def texts(svg):
    return [text.text for text in ElementTree.fromstring(svg).iter(f"{SVG}text")]


def test_print_lists_each_node_with_its_actor_loop_and_sources(graph):
    assert [re.split(r"\s{2,}", line.strip()) for line in str(graph).splitlines()] == [
        ["Graph pipeline(text, unused, extra)"],
        ["node", "actor", "loop", "takes"],
        ["Worker.count (stream)", "Worker", "default loop", "text"],
        ["Worker.collect", "Worker", "default loop", "Worker.count (stream)"],
        ["Worker.add", "Worker", "group compute", "Worker.collect, extra"],
        ["Worker.echo", "Worker", "default loop", "after Worker.add"],
        ["Scorer.score (batch)", "Scorer (pool of 2)", "default loop", "Worker.add"],
        ["result", "Scorer.score (batch), extra"],
    ]


def test_mermaid_groups_nodes_by_actor_and_loop(graph):
    lines = [line.strip() for line in graph.to_mermaid().splitlines()]
    start = lines.index('subgraph a0["Worker"]')
    assert [line.partition('"')[2][:-2] or line for line in lines[start + 1 : start + 10]] == [
        *("default loop", "Worker.count (stream)", "Worker.collect", "Worker.echo", "end"),
        *("group compute", "Worker.add", "end"),
        "end",
    ]
    arrows = {"i0 --> n0", "n0 ==> n1", "n1 --> n2", "i2 --> n2", "n2 -.-> n3", "n2 --> n4"}
    assert {line for line in lines if ">" in line} == arrows | {"n4 --> result", "i2 --> result"}


def test_draw_has_a_cluster_for_each_actor_and_loop(graph, tmp_path):
    graph.draw(tmp_path / "graph.svg")
    groups = list(ElementTree.parse(tmp_path / "graph.svg").iter(f"{SVG}g"))
    clusters = sorted(group.find(f"{SVG}text").text for group in groups if group.get("class") == "cluster")
    assert clusters == ["Scorer (pool of 2)", "Worker", "default loop", "default loop", "group compute"]
    assert sum(group.get("class") == "edge" for group in groups) == 8


def test_draw_takes_its_format_from_the_name_and_writes_nothing_else(graph, tmp_path):
    graph.draw(str(tmp_path / "graph.PNG"))
    with pytest.raises(ValueError, match=r"\.svg, \.png"):
        graph.draw(tmp_path / "graph")
    assert [file.read_bytes()[:4] for file in tmp_path.iterdir()] == [b"\x89PNG"]


def test_without_the_extra_draw_names_it_and_notebooks_still_get_a_picture(graph, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "graphviz", None)
    with pytest.raises(ImportError, match="pip install graphviz"):
        graph.draw(tmp_path / "graph.svg")
    assert {"Worker", "group compute", "Worker.add", "unused", "result"} <= set(texts(graph._repr_svg_()))


@pytest.mark.parametrize("name", NASTY)
async def test_names_with_quotes_or_markup_stay_text(name, tmp_path):
    graph = await named(name)
    expected = {name, f"group {name}", f"{name}.echo"}
    graph.draw(tmp_path / "graph.svg")
    assert expected <= set(texts((tmp_path / "graph.svg").read_bytes()))
    assert expected <= set(texts(graph._repr_svg_()))
    labels = re.findall(r'\["(.*)"\]', graph.to_mermaid())
    assert not any(set(label) & set('"<>&`\\[]') or "__" in label for label in labels)
    assert expected <= {html.unescape(re.sub(r"#(\d+;)", r"&#\1", label)) for label in labels}


async def test_control_characters_in_names_are_spelt_out():
    graph = await named("a\nb\x1b")
    assert "a\\nb\\x1b" in texts(graph._repr_svg_())
    assert len(str(graph).splitlines()) == 4


async def test_a_closed_graph_can_still_be_pictured(graph):
    before = str(graph), graph.to_mermaid(), graph._repr_svg_()
    await graph.aclose()
    assert (str(graph), graph.to_mermaid(), graph._repr_svg_()) == before
    assert repr(graph) == "<closed Graph pipeline, of 5 nodes>"


async def test_a_graph_of_no_nodes_has_a_picture():
    assert texts((await asyncdag.compile(lambda x: x))._repr_svg_()) == ["<lambda>(x)", "x", "result"]


async def test_a_notebook_gets_no_picture_of_a_huge_graph():
    worker = Worker.remote()
    assert (await asyncdag.compile(lambda x: [worker.echo.bind(x) for _ in range(300)]))._repr_svg_() is None


async def test_the_order_of_a_sequential_graph_is_not_drawn_as_edges():
    worker = Worker.remote()
    graph = await asyncdag.compile(lambda x: [worker.echo.bind(x), worker.echo.bind(x)], sequential=True)
    assert "sequential" in str(graph)
    assert graph.to_mermaid().count(">") == 4
