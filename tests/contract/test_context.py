import asyncio
import contextvars

import pytest
from support import LAYER, PERSISTED, REQUEST, SCRATCH, SEED, start

import asyncdag


@pytest.fixture(autouse=True)
def _propagated():
    asyncdag.propagate(REQUEST)
    asyncdag.propagate(LAYER)


@pytest.mark.parametrize("group", [None, "compute"])
async def test_a_node_on_any_loop_sees_the_variable_that_init_set(a, group):
    async with asyncdag.compile(lambda x: a.apply.bind(lambda x: SEED.get() + x, x), concurrency_group=group) as graph:
        assert await graph.execute(10) == 52


async def test_the_request_layer_beats_the_loops_which_beats_the_actors(a):
    paired = a.apply.options(concurrency_group="pair")
    assert await a.apply(lambda: LAYER.get()) == "actor"
    assert await paired(lambda: LAYER.get()) == "loop"
    token = LAYER.set("request")
    assert await a.apply(lambda: LAYER.get()) == "request"
    assert await paired(lambda: LAYER.get()) == "request"
    LAYER.reset(token)
    assert await paired(lambda: LAYER.get()) == "loop"


async def test_all_ways_to_call_see_the_same_context(a):
    def read():
        return SEED.get(), LAYER.get(), REQUEST.get()

    REQUEST.set("r1")
    paired = a.apply.options(concurrency_group="pair")
    async with asyncdag.compile(lambda: paired.bind(read)) as graph:
        assert [await paired(read), await paired.remote(read), await graph.execute()] == [(42, "loop", "r1")] * 3


async def test_a_plain_set_stays_in_its_call(a):
    def set_and_read():
        SCRATCH.set("mine")
        return SCRATCH.get()

    def chain():
        return a.apply.bind(lambda first: (first, SCRATCH.get()), a.apply.bind(set_and_read))

    async with asyncdag.compile(chain) as graph:
        assert await graph.execute() == ("mine", None)
    assert await a.apply(lambda: SCRATCH.get()) is None
    assert SCRATCH.get() is None


async def test_a_persisted_value_is_seen_by_later_calls_on_that_loop_only(a, key):
    wide = a.apply.options(concurrency_group="wide")
    await wide(lambda: asyncdag.persist(PERSISTED, key))
    assert await wide(lambda: PERSISTED.get()) == key
    assert await a.apply(lambda: PERSISTED.get()) is None


async def test_a_variable_that_is_not_propagated_stays_in_the_caller(a):
    SCRATCH.set("the caller's")
    assert await a.apply(lambda: SCRATCH.get()) is None


async def test_each_execution_carries_its_own_request_to_every_node_and_their_calls(a, b, c):
    def pipeline():
        first = a.apply.bind(lambda: REQUEST.get())
        second = b.apply.bind(lambda _: REQUEST.get(), first)
        return first, second, b.apply.bind(lambda other: other.apply(lambda: REQUEST.get()), c)

    async def request(name):
        REQUEST.set(name)
        return await graph.execute()

    REQUEST.set("at compile time")
    async with asyncdag.compile(pipeline) as graph:
        assert await asyncio.gather(*map(request, range(20))) == [(name,) * 3 for name in range(20)]
    REQUEST.set(None)
    assert await a.apply(lambda: REQUEST.get()) is None


async def test_a_variable_that_no_module_holds_keeps_its_identity(a):
    variable = contextvars.ContextVar("unimportable", default="unset")
    asyncdag.propagate(variable)
    assert await a.apply(lambda: variable.get()) == "unset"
    variable.set("set")
    assert await a.apply(lambda: variable.get()) == "set"


async def test_a_request_value_that_does_not_pickle_fails_that_call_alone(a):
    async def call_with_a_generator():
        REQUEST.set(number for number in range(3))
        await a.echo()

    with pytest.raises(asyncdag.Error):
        await start(call_with_a_generator())
    assert await a.echo(1) == 1


async def test_current_describes_the_call(a, b):
    def introduce():
        call = asyncdag.current()
        return {name: getattr(call, name) for name in ("actor", "group", "node", "execution", "attempt")}

    def pair():
        return a.apply.bind(introduce), b.apply.options(concurrency_group="compute").bind(introduce)

    async with asyncdag.compile(pair) as graph:
        (first, second), (later, _) = await graph.execute(), await graph.execute()
    assert (first["actor"], first["group"], first["attempt"]) == (a, None, 0)
    assert (second["actor"], second["group"], second["attempt"]) == (b, "compute", 0)
    assert "Worker.apply" in first["node"]
    assert isinstance(first["execution"], str)
    assert first["execution"] == second["execution"] != later["execution"]
    for call in (await a.apply(introduce), await a.apply.remote(introduce)):
        assert (call["actor"], call["group"], call["node"], call["attempt"]) == (a, None, "Worker.apply", 0)


async def test_a_task_that_a_call_starts_sees_its_context(a):
    async def in_a_task():
        async def read():
            return asyncdag.current().node, SEED.get()

        return await asyncio.create_task(read())

    assert await a.apply(in_a_task) == ("Worker.apply", 42)


async def test_current_and_persist_raise_outside_a_call(a):
    await a.echo()
    with pytest.raises(RuntimeError):
        asyncdag.current()
    with pytest.raises(RuntimeError):
        asyncdag.persist(PERSISTED, 1)
