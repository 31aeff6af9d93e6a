"""Options, order and unfinished calls at the start and the end of an actor's life."""

import asyncio
import dataclasses

import pytest

import asyncdag


class Notebook(asyncdag.Actor):
    def __init__(self):
        self.notes = []

    async def note(self, value):
        await asyncio.sleep(0)
        self.notes.append(value)
        return value

    def read(self):
        return self.notes


async def test_calls_made_before_an_actor_has_started_finish_when_its_block_ends():
    async with Notebook.remote() as notebook:
        refs = [notebook.note.remote(number) for number in range(3)]
        call = asyncio.ensure_future(notebook.note(3))
        await asyncio.sleep(0)
    assert [await ref for ref in refs] == [0, 1, 2]
    assert await call == 3


async def test_a_sequential_graph_keeps_its_order_at_max_in_flight():
    notebook = Notebook.remote()
    async with asyncdag.compile(lambda x: notebook.note.bind(x), sequential=True, max_in_flight=4) as graph:
        executions = []
        for number in range(600):
            executions.append(asyncio.ensure_future(graph.execute(number)))
            await (executions[-5] if number >= 4 and number % 3 else asyncio.sleep(0))
        await asyncio.gather(*executions)
    assert await notebook.read() == list(range(600))


async def test_options_survive_a_slotted_dataclass_and_a_diamond():
    class Base(asyncdag.Actor, concurrency_groups={"old": 1}):
        def group(self):
            return asyncdag.current().group

    class Plain(Base):
        pass

    @dataclasses.dataclass(slots=True)
    class Grouped(Base, concurrency_groups={"new": 1}):
        pass

    class Both(Plain, Grouped):
        pass

    assert await Both.remote().group.options(concurrency_group="new")() == "new"


def test_max_pending_calls_is_refused_by_name():
    with pytest.raises(ValueError, match="max_pending_calls"):
        Notebook.options(max_pending_calls=1)


@pytest.mark.ray_only
async def test_a_ray_dag_can_be_compiled_twice(a):
    import ray
    from ray.dag import InputNode, MultiOutputNode

    @ray.remote
    class Counter:
        count = 0

        def next(self, _):
            self.count += 1
            return self.count

    counter = Counter.remote()
    with InputNode() as given:
        count = counter.next.bind(given)
        dag = MultiOutputNode([count, a.echo.bind(count)])
    for expected in (1, 2):
        async with asyncdag.compile(dag) as graph:
            assert await graph.execute(None) == [expected, expected]
