import asyncio
import threading

import pytest
import ray
from ray.dag import InputNode, MultiOutputNode
from support import Boom

import asyncdag


@pytest.fixture(scope="module")
def plain(backend):
    @ray.remote
    class Plain:
        def __init__(self):
            self.local = threading.local()
            self.local.seed = 42
            self.notes = []

        def seeded(self, x):
            return self.local.seed + x

        def note(self, value):
            self.notes.append(value)

        def noted(self):
            return self.notes

        def divide(self, x):
            return 1 / x

    actor = Plain.remote()
    yield actor
    ray.kill(actor)


async def test_a_dag_built_with_rays_input_node_compiles(a, b):
    with InputNode() as x:
        first = a.add.bind(x)
        dag = MultiOutputNode([first, b.add.bind(first, x)])
    async with asyncdag.compile(dag) as graph:
        assert await graph.execute(10) == [11, 21]


async def test_an_input_node_selects_positional_and_keyword_arguments(a):
    with InputNode() as inputs:
        dag = a.echo.bind([inputs[0], inputs[1], inputs.scale])
    async with asyncdag.compile(dag) as graph:
        assert await graph.execute(1, 2, scale=3) == [1, 2, 3]


@pytest.mark.ray_only
async def test_a_plain_actors_node_sees_the_thread_local_that_init_filled(plain):
    with InputNode() as x:
        dag = plain.seeded.bind(x)
    async with asyncdag.compile(dag) as graph:
        assert await graph.execute(10) == 52


@pytest.mark.ray_only
async def test_plain_actors_mix_with_ours_in_either_form(a, b, plain):
    def pipeline(x):
        return b.add.bind(plain.seeded.bind(a.add.bind(x)))

    with InputNode() as x:
        dag = pipeline(x)
    for form in (pipeline, dag):
        async with asyncdag.compile(form) as graph:
            assert await asyncio.gather(*map(graph.execute, range(5))) == [x + 44 for x in range(5)]


@pytest.mark.ray_only
async def test_a_plain_actors_node_runs_only_if_used(plain, key):
    def pipeline(x):
        plain.note.bind(key)
        return plain.seeded.bind(x)

    async with asyncdag.compile(pipeline) as graph:
        assert await graph.execute(0) == 42
    assert key not in await plain.noted.remote()


@pytest.mark.ray_only
async def test_a_plain_actors_exception_fails_one_execution_with_its_type(a, plain):
    async with asyncdag.compile(lambda x: a.echo.bind(plain.divide.bind(x))) as graph:
        with pytest.raises(ZeroDivisionError):
            await graph.execute(0)
        assert await graph.execute(2) == 0.5


@pytest.mark.ray_only
async def test_a_graph_wide_group_is_refused_for_a_plain_actor_which_lives_on(plain):
    with pytest.raises(asyncdag.CompileError, match="compute"):
        await asyncdag.compile(lambda x: plain.seeded.bind(x), concurrency_group="compute")
    assert await plain.seeded.remote(0) == 42


@pytest.mark.ray_only
async def test_remote_gives_a_real_object_ref(a, plain):
    reference = a.add.remote(1)
    assert isinstance(reference, ray.ObjectRef)
    assert await asyncio.to_thread(ray.get, reference) == 2
    assert await plain.seeded.remote(reference) == 44
    with pytest.raises(Boom):
        await asyncio.to_thread(ray.get, a.fail.remote())


@pytest.mark.ray_only
async def test_an_object_ref_arrives_as_an_object_ref_in_a_direct_call_or_a_node(a, b):
    async def fetch(reference):
        return isinstance(reference, ray.ObjectRef), await reference

    reference = ray.put("stored")
    assert await a.apply(fetch, reference) == (True, "stored")
    async with asyncdag.compile(lambda x: [b.apply.bind(fetch, y) for y in (a.echo.bind(x), reference)]) as graph:
        assert await graph.execute(ray.put("input")) == [(True, "input"), (True, "stored")]


@pytest.mark.ray_only
async def test_an_object_ref_made_in_a_node_reaches_the_caller(a, b):
    async with asyncdag.compile(lambda x: b.echo.bind(a.apply.bind(lambda x: {"ref": ray.put(x)}, x))) as graph:
        result = await graph.execute("made in a node")
    assert await result["ref"] == "made in a node"


@pytest.mark.ray_only
async def test_a_plain_actors_handle_is_a_value(a, plain):
    async def call(handle):
        return await handle.seeded.remote(1)

    assert await a.apply(call, plain) == 43


@pytest.mark.ray_only
async def test_a_ray_task_can_use_a_handle_and_a_graph(a, b):
    @ray.remote
    def use(handle, graph):
        return asyncio.run(handle.whoami()), asyncio.run(graph.execute(1))

    async with asyncdag.compile(lambda x: b.add.bind(x)) as graph:
        assert await use.remote(a, graph) == ("a", 2)


@pytest.mark.ray_only
async def test_rays_own_actor_options_reach_ray():
    class Configured(asyncdag.Actor, runtime_env={"env_vars": {"COLOUR": "green"}}):
        def colour(self):
            import os

            return os.environ["COLOUR"], ray.get_runtime_context().get_assigned_resources()["CPU"]

    assert await Configured.options(num_cpus=2).remote().colour() == ("green", 2)
