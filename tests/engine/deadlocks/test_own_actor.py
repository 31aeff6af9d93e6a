"""Code on an actor that awaits a call which the same code keeps from starting."""

import asyncio
import contextlib

import pytest
from support import Worker, causes, describe, start

import asyncdag
from asyncdag._engine.deadlocks import watch
from asyncdag._transport.hub import current_hub
from asyncdag._wire.addresses import LOOP_PORT

NO_SLOT = "awaits a call on its own loop, but .* runs at most {} at a time on concurrency group '{}'"


def on(actor, name, group="compute"):
    return getattr(actor, name).options(concurrency_group=group)


def own(name, group="compute"):
    return on(asyncdag.current().actor, name, group)


def this_loop():
    return current_hub().ports[LOOP_PORT]


def verdicts_once(ready):
    """Return a future for what the watch finds on this loop once `ready()`. It adds no task to the running call."""
    loop, found = asyncio.get_running_loop(), asyncio.Future()

    def poll():
        if ready():
            found.set_result(list(watch.endless_waits(this_loop()).values()))
        else:
            loop.call_later(0.001, poll)

    loop.call_soon(poll)
    return found


def one_is_queued():
    return this_loop().resources.limiter.queued


def one_is_unsent():
    return any(watch._own_attempts(this_loop(), sent=False))


def one_is_sent():
    return any(isinstance(attempt.waiter, asyncio.Future) for attempt, _ in watch._own_attempts(this_loop(), sent=True))


@pytest.fixture(scope="module")
def worker(backend):
    return Worker.remote()


@pytest.fixture(scope="module")
def other(backend):
    return Worker.remote("other")


# Ways to wait for a method. `other` is an actor that is free.


async def directly(method, other):
    return await method(1)


async def in_a_task(method, other):
    return await asyncio.create_task(method(1))


async def gathered(method, other):
    return await asyncio.gather(method(1), other.echo(), method(2))


async def in_a_task_group(method, other):
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(method(1))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def under_a_timeout(method, other):
    async with asyncio.timeout(100):
        return await method(1)


async def first_in_a_graph(method, other):
    async with await asyncdag.compile(lambda x: other.echo.bind(method.bind(x)), retries=2) as graph:
        return await graph.execute(1)


async def last_in_a_graph(method, other):
    async with await asyncdag.compile(lambda x: method.bind(other.echo.bind(x))) as graph:
        return await graph.execute(1)


async def beside_a_node_that_ends(method, other):
    async with await asyncdag.compile(lambda x: [method.bind(x), other.echo.bind(x)]) as graph:
        return await graph.execute(1)


async def before_a_join(method, other):
    async with await asyncdag.compile(lambda x: own("add").bind(method.bind(x), other.echo.bind(x))) as graph:
        return await graph.execute(1)


async def in_a_function_that_awaits(method, other):
    async def function(x):
        first = method.bind(await other.echo.bind(x))
        second = other.echo.bind(first)
        return await second, await first

    async with await asyncdag.compile(function) as graph:
        return await graph.execute(1)


WAYS = [directly, in_a_task, gathered, in_a_task_group, under_a_timeout, first_in_a_graph, in_a_function_that_awaits]


# A loop with no free slot


@pytest.mark.parametrize("way", [*WAYS, last_in_a_graph, beside_a_node_that_ends, before_a_join])
async def test_a_call_that_awaits_its_own_full_loop_raises(worker, other, way):
    with pytest.raises(asyncdag.Error, match="Worker.apply " + NO_SLOT.format(1, "compute")):
        await on(worker, "apply")(lambda: way(own("echo"), other))
    assert await on(worker, "echo")("free") == "free"


async def test_the_call_that_could_not_start_never_runs(worker, key):
    with pytest.raises(asyncdag.Error, match="own loop"):
        await on(worker, "apply")(lambda: own("record")(key, "inner"))
    await on(worker, "record")(key, "next")
    assert await worker.log(key) == ["next"]


async def test_calls_that_fill_a_loop_together_all_raise(worker, key):
    async def call(self):
        await self.hold(key)
        return await own("echo", "pair")()

    calls = [start(on(worker, "run", "pair")(call)) for _ in range(2)]
    await worker.until(key, "start", 2)
    await worker.open(key)
    for one in calls:
        with pytest.raises(asyncdag.Error, match=NO_SLOT.format(2, "pair")):
            await one


async def recurse(depth):
    try:
        return await own("apply", "pair")(recurse, depth + 1)
    except asyncdag.Error:
        return depth


async def test_only_the_deepest_of_a_chain_of_calls_gets_the_error(worker):
    assert await on(worker, "apply", "pair")(recurse, 1) == 2


class Batcher(asyncdag.Actor):
    @asyncdag.batch(max_size=4, max_wait=0)
    async def batch(self, names):
        return [name and await getattr(asyncdag.current().actor, name)(None) for name in names]

    async def single(self, name):
        return name and await getattr(asyncdag.current().actor, name)(None)


@pytest.mark.parametrize(("outer", "inner"), [("batch", "single"), ("single", "batch"), ("batch", "batch")])
async def test_a_batch_counts_as_a_call(outer, inner):
    batcher = Batcher.options(max_concurrency=1).remote()
    with pytest.raises(asyncdag.Error, match=f"Batcher.{outer} awaits .* at most 1 at a time on its default loop"):
        await getattr(batcher, outer)(inner)


async def test_a_call_to_a_full_loop_may_be_left_to_a_task(worker, key):
    async def call(self):
        self.kept[key] = start(own("record")(key, "ran"))
        return await verdicts_once(one_is_queued)

    assert await on(worker, "run")(call) == []
    await worker.until(key, "ran")


async def test_a_call_may_wait_for_its_own_loop_or_something_else(worker, key):
    async def call(self):
        self.kept[key], found = start(own("record")(key, "ran")), verdicts_once(one_is_queued)
        await asyncio.wait([self.kept[key], found], return_when=asyncio.FIRST_COMPLETED)
        return found.result()

    assert await on(worker, "run")(call) == []
    await worker.until(key, "ran")


async def test_a_call_waits_for_a_slot_that_another_will_give_up(worker, key):
    async def call(self):
        found = verdicts_once(one_is_queued)
        found.add_done_callback(lambda _: self.board.gate(key).set_result(None))
        return await own("echo", "pair")("inner"), found.result()

    holder = start(on(worker, "hold", "pair")(key))
    await worker.until(key, "start")
    assert await on(worker, "run", "pair")(call) == ("inner", [])
    await holder


async def return_early(self, key):
    await self.hold(key)
    raise asyncdag.Return("early")


@pytest.mark.parametrize("awaits", [False, True])
async def test_a_node_on_another_actor_may_yet_end_the_execution(worker, other, key, awaits):
    async def call(self):
        def fixed(x):
            return [method.bind(x), other.run.bind(return_early, key)]

        async def awaiting(x):
            nodes = fixed(x)
            return await nodes[0], await nodes[1]

        method = own("echo")
        async with await asyncdag.compile(awaiting if awaits else fixed) as graph:
            found = verdicts_once(one_is_queued)
            found.add_done_callback(lambda _: self.board.note(key, "looked"))
            return await graph.execute(1), found.result()

    outer = start(on(worker, "run")(call))
    await worker.until(key, "looked")
    await other.open(key)
    assert await outer == ("early", [])


# A lifespan


class Starter(Worker):
    def __init__(self, name, before_yield):
        super().__init__(name)
        self.before_yield = before_yield

    @contextlib.asynccontextmanager
    async def lifespan(self, group):
        if group is None:
            self.kept["result"] = await self.before_yield(self, asyncdag.get_actor(self.name))
        yield


@pytest.mark.parametrize("way", WAYS)
async def test_a_lifespan_that_awaits_its_own_actor_raises(other, key, way):
    starter = Starter.options(name=key).remote(key, lambda self, me: way(me.echo, other))
    with pytest.raises(asyncdag.ActorDiedError) as caught:
        await starter.echo()
    assert "Starter.lifespan awaits its own actor" in "".join(map(describe, [caught.value, *causes(caught.value)]))


async def test_a_lifespan_may_catch_the_error_and_go_on(key):
    async def before_yield(self, me):
        try:
            return [item async for item in me.count(key, 1)]
        except asyncdag.Error as error:
            return str(error)

    starter = Starter.options(name=key).remote(key, before_yield)
    assert "takes no calls until then" in await starter.run(lambda self: self.kept["result"])
    assert await starter.log(key) == []


async def test_a_lifespan_may_leave_a_call_to_its_own_actor_to_a_task(key):
    async def before_yield(self, me):
        self.kept["task"] = start(me.record(key, "ran"))
        return await verdicts_once(one_is_unsent)

    starter = Starter.options(name=key).remote(key, before_yield)
    await starter.until(key, "ran")
    assert await starter.run(lambda self: self.kept["result"]) == []


# A mesh


class Rank(asyncdag.Actor):
    def __init__(self, name=None):
        self.name = name

    @contextlib.asynccontextmanager
    async def lifespan(self, group):
        if self.name and asyncdag.current_mesh().rank == 1:
            await asyncdag.get_actor(self.name).echo()
        yield

    def echo(self, value=None):
        return value

    async def run_on(self, rank, function):
        return await function(self) if rank in (None, asyncdag.current_mesh().rank) else None


@pytest.fixture(scope="module")
def mesh(backend):
    return asyncdag.mesh(Rank, 2).remote()


@pytest.mark.parametrize(("rank", "way"), [(None, directly), (0, directly), *[(1, way) for way in WAYS]])
async def test_a_rank_that_awaits_its_own_mesh_raises(mesh, other, rank, way):
    with pytest.raises(asyncdag.Error, match=r"Rank\.run_on.* awaits a call to its own mesh"):
        await mesh.run_on(rank, lambda self: way(asyncdag.current().actor.echo, other))
    assert await mesh.echo(1) == [1, 1]


async def test_a_rank_may_leave_a_call_to_its_own_mesh_to_a_task(mesh, other, key):
    async def later(me):
        await other.record(key, await me.echo(1) == [1, 1])

    async def call(self):
        self.task = start(later(asyncdag.current().actor))
        return await verdicts_once(one_is_sent)

    assert await mesh.run_on(1, call) == [None, []]
    await other.until(key, True)


async def test_a_rank_may_await_an_execution_that_its_mesh_has_already_served(mesh, other, key):
    async def begin(self):
        me = asyncdag.current().actor
        graph = await asyncdag.compile(lambda x: other.hold.bind(key, me.echo.bind(x)))
        self.task = start(graph.execute(1))

    async def finish(self):
        found = verdicts_once(one_is_sent)
        found.add_done_callback(lambda _: setattr(self, "opening", start(other.open(key))))
        return await self.task, found.result()

    await mesh.run_on(1, begin)
    await other.until(key, "start")
    assert await mesh.run_on(1, finish) == [None, ([1, 1], [])]


async def test_a_ranks_lifespan_that_awaits_its_own_mesh_raises(key):
    mesh = asyncdag.mesh(Rank.options(name=key), 2).remote(key)
    with pytest.raises(asyncdag.ActorDiedError) as caught:
        await mesh.echo()
    assert "lifespan awaits its own mesh" in "".join(map(describe, [caught.value, *causes(caught.value)]))
