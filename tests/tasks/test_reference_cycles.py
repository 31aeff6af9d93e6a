"""With the collector off, each way to fail or be cancelled frees what the request held, in the caller and the actors.

Each path is a coroutine function that runs as a task of its own, as a task keeps the exception that ends it.
"""

import asyncio
import contextlib
import threading
import weakref
from asyncio import CancelledError

import pytest
import ray
from support import Boom, Counter, Worker, collect, start

import asyncdag
from asyncdag._runtime.context import CURRENT
from asyncdag._transport.hub import current_hub

from . import garbage
from .garbage import Cargo


class Unpicklable(Exception):
    def __init__(self):
        super().__init__(threading.Lock())


class Unreadable:
    def __reduce__(self):
        return boom, ()


def boom(*held):
    cargo = Cargo()  # noqa: F841
    raise Boom


def throw(cls, *held):
    raise cls()


def finish(*held):
    raise asyncdag.Return(1)


def cut_links():
    for link in current_hub().links():
        link.pipe.cut()


class Model(Worker):
    @asyncdag.batch(max_size=2, max_wait=0)
    async def batched(self, functions, cargoes):
        return functions[0](cargoes)

    @asyncdag.batch(max_size=2, max_wait=0)
    async def batched_hold(self, keys, cargoes):
        await self.hold(keys[0])

    @asyncdag.batch(max_size=2, max_wait=0)
    async def batched_stream(self, keys, cargoes):
        yield cargoes
        await self.hold(keys[0]) if keys[0] else boom()

    async def stream(self, key, cargo):
        """Yield once. Then wait if there is a key, and else fail."""
        yield cargo
        await self.hold(key) if key else boom()

    def plain_stream(self, cargo):
        yield cargo
        boom()

    async def on_self(self, name, *args):
        return await getattr(self, name)(*args)

    async def collect_on_self(self, name, *args):
        return await collect(getattr(self, name)(*args))


class Plain(asyncdag.Actor):
    """Its `.remote` calls keep their order."""

    def apply(self, function, *args):
        return function(*args)


class Rank(asyncdag.Actor):
    async def apply(self, function, *args):
        result = function(*args)
        return await result if asyncio.iscoroutine(result) else result


class Store(Counter):
    def apply(self, function, *args):
        return function(*args)

    async def apply_later(self, function, *args):
        await asyncio.sleep(0)
        return function(*args)

    async def hold(self, cargo):
        self.value += 1
        await asyncio.Future()

    @asyncdag.when(lambda self, cargo: boom())
    def guarded(self, cargo):
        pass


class Cast:
    """The actors that the paths use."""

    def __init__(self):
        self.a, self.b, self.mesh = Model.remote(), Model.remote(), asyncdag.mesh(Rank, 2).remote()
        self.plain, self.pool = Plain.remote(), asyncdag.pool([self.a, self.b])
        self.key = self.store = None

    async def everywhere(self, function):
        """Run a function in each actor's process, and then in the caller's."""
        actors = [await actor.apply(function) for actor in (self.a, self.b, self.plain, self.store)]
        return [*actors, *await self.mesh.apply(function), function()]

    async def cancel(self, awaitable):
        """Await something, and cancel the running task once that has reached `a`."""
        task = weakref.ref(asyncio.current_task())
        started = start(self.a.until(self.key, "start"))
        started.add_done_callback(lambda _: task().cancel())
        try:
            await awaitable
        finally:
            del awaitable  # A future holds its exception.


PATHS = {}


def path(ending):
    def register(function):
        PATHS[function.__name__] = function, ending
        return function

    return register


async def execute(function, *args, **options):
    async with asyncdag.compile(function, **options) as graph:
        return await graph.execute(*args)


async def stream(function, *args, **options):
    async with asyncdag.compile(function, **options) as graph:
        return await collect(graph.stream(*args))


async def map_over(function, inputs, **options):
    async with asyncdag.compile(function) as graph:
        return await collect(graph.map(inputs, **options))


# Direct calls


@path(Boom)
async def call_raises(cast):
    await cast.a.apply(boom, Cargo())


@path(asyncdag.Error)
async def call_raises_what_does_not_pickle(cast):
    await cast.a.apply(throw, Unpicklable, Cargo())


@path(asyncdag.Error)
async def call_raises_cancelled_error(cast):
    await cast.a.apply(throw, CancelledError, Cargo())


@path(asyncdag.Error)
async def argument_does_not_pickle(cast):
    await cast.a.echo((Cargo(), threading.Lock()))


@path(asyncdag.Error)
async def argument_does_not_pickle_after_a_wait(cast):
    await cast.a.echo.options(concurrency_group="wide")((Cargo(), threading.Lock()))


@path(asyncdag.Error)
async def argument_does_not_unpickle(cast):
    await cast.a.echo((Cargo(), Unreadable()))


@path(asyncdag.Error)
async def result_does_not_pickle(cast):
    await cast.a.apply(lambda cargo: (cargo, threading.Lock()), Cargo())


@path(asyncdag.Error)
async def result_does_not_unpickle(cast):
    await cast.a.apply(lambda cargo: (cargo, Unreadable()), Cargo())


@path(CancelledError)
async def call_is_cancelled(cast):
    await cast.cancel(cast.a.hold(cast.key, Cargo()))


@path(None)
async def call_times_out(cast):
    with pytest.raises(TimeoutError):  # One that ends its task is in a cycle of asyncio's own making.
        async with asyncio.timeout(0):
            await cast.a.hold(cast.key, Cargo())


@path(CancelledError)
async def call_is_cancelled_while_it_waits_for_a_slot(cast):
    hold = cast.a.hold.options(concurrency_group="compute")
    await cast.cancel(asyncio.gather(hold(cast.key, Cargo()), hold(cast.key, Cargo())))


@path(Boom)
async def call_inside_a_call_raises(cast):
    await cast.a.apply(lambda other, cargo: other.apply(boom, cargo), cast.b, Cargo())


@path(asyncdag.Error)
async def call_waits_for_its_own_full_loop(cast):
    def call_itself(cargo):
        return asyncdag.current().actor.echo.options(concurrency_group="compute")(cargo)

    await cast.a.apply.options(concurrency_group="compute")(call_itself, Cargo())


@path(None)
async def relayed_call_raises(cast):
    with pytest.raises(Boom):
        await cast.a.apply.remote(boom, Cargo())


@path(None)
async def ordered_call_raises(cast):
    with pytest.raises(Boom):
        await cast.plain.apply.remote(boom, Cargo())


@path(None)
async def reference_has_failed(cast):
    with pytest.raises(Boom):
        await cast.plain.apply.remote(id, Cargo(), cast.a.apply.remote(boom, Cargo()))


# Fixed graphs


@path(Boom)
async def node_raises(cast):
    a, b = cast.a, cast.b
    await execute(lambda x: b.add.bind(a.apply.bind(boom, x), b.hold.bind(cast.key, x)), Cargo())


@path(None)
async def node_raises_return(cast):
    await execute(lambda x: cast.b.add.bind(cast.a.apply.bind(finish, x), x), Cargo())


@path(CancelledError)
async def execution_is_cancelled(cast):
    await cast.cancel(execute(lambda x: cast.b.add.bind(cast.a.hold.bind(cast.key, x), x), Cargo()))


@path(Boom)
async def retries_run_out(cast):
    def pipeline(x):
        return cast.pool.apply.bind(boom, cast.b.echo.bind(x))

    await execute(pipeline, Cargo(), retries=2, retry_on=[Boom])


@path(None)
async def execution_is_cancelled_before_a_retry(cast):
    options = {"retries": 1, "retry_on": [Boom], "backoff": 1000}
    async with asyncdag.compile(lambda x: cast.a.apply.bind(boom, x), **options) as graph:
        execution = start(graph.execute(Cargo()))
        while "its next attempt" not in str(await graph.pending()):
            await asyncio.sleep(0.001)
        execution.cancel()
        await asyncio.wait([execution])


@path(Boom)
async def sequential_node_raises(cast):
    await execute(lambda x: cast.a.apply.bind(boom, x), Cargo(), sequential=True)


@path(asyncdag.Error)
async def sequential_argument_does_not_pickle(cast):
    await execute(lambda x: cast.a.echo.bind(x), (Cargo(), threading.Lock()), sequential=True)


@path(TypeError)
async def key_is_no_key(cast):
    await execute(lambda x: cast.pool.echo.options(key=cast.a.echo.bind(x)).bind(x), Cargo())


@path(asyncdag.OverloadedError)
async def execution_is_shed(cast):
    async with asyncdag.compile(lambda x: cast.a.hold.bind(cast.key, x), max_in_flight=1, max_waiting=1) as graph:
        await asyncio.gather(*[graph.execute(Cargo()) for _ in range(3)])


@path(asyncdag.GraphClosedError)
async def graph_is_closed(cast):
    async with asyncdag.compile(lambda x: cast.a.hold.bind(cast.key, x)) as graph:
        start(cast.a.until(cast.key, "start")).add_done_callback(lambda _: start(graph.aclose()))
        await graph.execute(Cargo())


@path(asyncdag.CompileError)
async def graph_does_not_compile(cast):
    cargo = Cargo()
    await asyncdag.compile(lambda x: cast.a.echo.bind(x) if x else cargo)


# Batches


@path(Boom)
async def batch_raises(cast):
    await asyncio.gather(*[cast.a.batched(boom, Cargo()) for _ in range(3)])


@path(Boom)
async def batch_returns_an_exception(cast):
    await cast.a.batched(lambda cargoes: [Boom()], Cargo())


@path(asyncdag.Error)
async def batch_returns_too_few(cast):
    await cast.a.batched(lambda cargoes: [], Cargo())


@path(asyncdag.Error)
async def batch_result_does_not_pickle(cast):
    await cast.a.batched(lambda cargoes: [threading.Lock()], Cargo())


@path(None)
async def batch_raises_return(cast):
    await cast.a.batched(finish, Cargo())


@path(CancelledError)
async def batch_is_cancelled(cast):
    await cast.cancel(cast.a.batched_hold(cast.key, Cargo()))


@path(Boom)
async def batched_stream_raises(cast):
    await collect(cast.a.batched_stream(None, Cargo()))


@path(CancelledError)
async def batched_stream_is_cancelled(cast):
    await cast.cancel(collect(cast.a.batched_stream(cast.key, Cargo())))


# Batches that are called on `self`


def on_another_loop(method):
    return method.options(concurrency_group="wide")


@path(Boom)
async def batch_on_self_raises(cast):
    await cast.a.on_self("batched", boom, Cargo())


@path(Boom)
async def batch_on_self_raises_on_another_loop(cast):
    await on_another_loop(cast.a.on_self)("batched", boom, Cargo())


@path(CancelledError)
async def batch_on_self_is_cancelled(cast):
    await cast.cancel(cast.a.on_self("batched_hold", cast.key, Cargo()))


@path(CancelledError)
async def batch_on_self_is_cancelled_on_another_loop(cast):
    await cast.cancel(on_another_loop(cast.a.on_self)("batched_hold", cast.key, Cargo()))


@path(Boom)
async def stream_on_self_raises(cast):
    await cast.a.collect_on_self("batched_stream", None, Cargo())


@path(Boom)
async def stream_on_self_raises_on_another_loop(cast):
    await on_another_loop(cast.a.collect_on_self)("batched_stream", None, Cargo())


@path(CancelledError)
async def stream_on_self_is_cancelled(cast):
    await cast.cancel(cast.a.collect_on_self("batched_stream", cast.key, Cargo()))


@path(CancelledError)
async def stream_on_self_is_cancelled_on_another_loop(cast):
    await cast.cancel(on_another_loop(cast.a.collect_on_self)("batched_stream", cast.key, Cargo()))


@path(Boom)
async def batch_of_a_plain_object_returns_an_exception(cast):
    await Model().batched(lambda cargoes: [Boom()], Cargo())


# Streams


@path(Boom)
async def plain_generator_raises(cast):
    await collect(cast.a.plain_stream(Cargo()))


@path(Boom)
async def stream_raises(cast):
    await collect(cast.a.stream(None, Cargo()))


@path(asyncdag.Error)
async def stream_argument_does_not_pickle_after_a_wait(cast):
    await collect(cast.a.stream.options(concurrency_group="wide")(Cargo(), threading.Lock()))


@path(CancelledError)
async def stream_is_cancelled(cast):
    await cast.cancel(collect(cast.a.stream(cast.key, Cargo())))


@path(Boom)
async def stream_raises_in_its_reader(cast):
    await execute(lambda x: cast.b.collect.bind(cast.a.stream.bind(None, x)), Cargo())


@path(None)
async def reader_leaves_a_stream(cast):
    async def first(items):
        return await anext(items)

    await execute(lambda x: cast.b.apply.bind(first, cast.a.stream.bind(cast.key, x)), Cargo())


@path(CancelledError)
async def reader_is_cancelled(cast):
    await cast.cancel(execute(lambda x: cast.b.collect.bind(cast.a.stream.bind(cast.key, x)), Cargo()))


@path(None)
async def reader_is_interrupted_while_it_waits_for_its_slot_again(cast):
    async def read(self, key, cargo):
        async def interrupt():
            await self.until(key, "start")
            self.board.note(("gate", f"{key} item"), "open")
            while activity.waiting != "a slot":
                await asyncio.sleep(0.001)
            activity.task.cancel()
            await self.open(key)

        activity, me = CURRENT.get(), asyncdag.current().actor
        items = me.stream(f"{key} item", None)
        await anext(items)
        helpers = asyncio.gather(me.hold.options(concurrency_group="compute")(key), interrupt())
        with pytest.raises(CancelledError):
            await anext(items, None)
        await helpers

    await cast.a.run.options(concurrency_group="compute")(read, cast.key, Cargo())


# Maps


@path(Boom)
async def map_raises(cast):
    await map_over(lambda x: cast.pool.apply.bind(boom, x), [Cargo() for _ in range(5)])


@path(None)
async def map_returns_exceptions(cast):
    inputs = (value for value in [Cargo(), (Cargo(), threading.Lock())])
    await map_over(lambda x: cast.pool.apply.bind(boom, x), inputs, ordered=False, return_exceptions=True)


@path(Boom)
async def map_inputs_raise(cast):
    await map_over(lambda x: cast.a.echo.bind(x), (make() for make in [Cargo, boom]))


@path(asyncdag.Error)
async def map_input_does_not_pickle(cast):
    await map_over(lambda x: cast.a.echo.bind(x), ((Cargo(), threading.Lock()) for _ in range(2)))


@path(CancelledError)
async def map_is_cancelled(cast):
    await cast.cancel(map_over(lambda x: cast.a.hold.bind(cast.key, x), [Cargo() for _ in range(5)], concurrency=3))


@path(Boom)
async def map_of_a_function_raises(cast):
    async def function(x):
        await cast.a.apply.bind(boom, x)

    await map_over(function, ({"cargo": Cargo()} for _ in range(3)))


@path(asyncdag.Error)
async def map_inputs_change_a_shared_object(cast):
    def inputs():
        cargo = Cargo()
        for cargo.number in range(2):
            yield cargo

    async def function(x):
        await cast.a.echo.bind()

    await map_over(function, inputs())


# Functions that await


@path(Boom)
async def function_raises(cast):
    async def function(x):
        held = cast.a.echo.bind(x)
        cast.b.hold.bind(cast.key, held)
        boom(await held)

    await execute(function, Cargo())


@path(Boom)
async def awaited_node_raises(cast):
    async def function(x):
        failing = cast.a.apply.bind(boom, cast.b.echo.bind(x))
        await cast.b.add.bind(cast.b.echo.bind(failing), x)

    await execute(function, Cargo())


@path(Boom)
async def gathered_node_raises(cast):
    async def function(x):
        await asyncio.gather(cast.a.apply.bind(boom, x), cast.b.hold.bind(cast.key, x))

    await execute(function, Cargo())


@path(Boom)
async def node_that_is_never_awaited_raises(cast):
    async def function(x):
        cast.a.apply.bind(boom, x)

    await execute(function, Cargo())


@path(None)
async def function_catches_failures_and_timeouts(cast):
    async def function(x):
        with contextlib.suppress(Boom):
            await cast.b.echo.bind(cast.a.apply.bind(boom, x))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0):
                await cast.b.echo.bind(cast.a.hold.bind(cast.key, x))

    await execute(function, Cargo())


@path(None)
async def function_raises_return(cast):
    async def function(x):
        finish(await cast.a.echo.bind(x))

    await execute(function, Cargo())


@path(None)
async def awaited_node_raises_return(cast):
    async def function(x):
        await cast.a.apply.bind(finish, x)

    await execute(function, Cargo())


@path(CancelledError)
async def function_is_cancelled(cast):
    async def function(x):
        await cast.b.echo.bind(cast.a.hold.bind(cast.key, x))

    await cast.cancel(execute(function, Cargo()))


@path(asyncdag.GraphClosedError)
async def graph_of_a_function_is_closed(cast):
    async def function(x):
        start(graph.aclose())
        await cast.a.hold.bind(cast.key, x)

    graph = await asyncdag.compile(function)
    await graph.execute(Cargo())


@path(asyncdag.Error)
async def function_waits_for_its_own_full_loop(cast):
    async def function(x):
        await asyncdag.current().actor.echo.options(concurrency_group="compute").bind(x)

    await cast.a.apply.options(concurrency_group="compute")(execute, function, Cargo())


@path(asyncdag.CompileError)
async def constant_does_not_pickle(cast):
    async def function(x):
        cast.a.echo.bind((x, threading.Lock()))

    await execute(function, Cargo())


@path(Boom)
async def retries_of_a_function_run_out(cast):
    async def function(x):
        held = cast.b.echo.bind(x)
        await cast.pool.apply.bind(boom, held)

    await execute(function, Cargo(), retries=2, retry_on=[Boom], backoff=0.001)


@path(None)
async def function_times_out_before_a_retry(cast):
    async def function(x):
        await cast.a.apply.bind(boom, x)

    async with asyncdag.compile(function, retries=1, retry_on=[Boom], backoff=1000) as graph:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.1):
                await graph.execute(Cargo())


@path(Boom)
async def stream_of_a_function_raises(cast):
    async def function(x):
        items = cast.a.stream.bind(None, x)
        cast.b.collect.bind(items)
        async for item in items:
            yield item

    await stream(function, Cargo())


@path(CancelledError)
async def stream_of_a_function_is_cancelled(cast):
    async def function(x):
        async for item in cast.a.stream.bind(cast.key, x):
            yield item

    await cast.cancel(stream(function, Cargo()))


@path(Boom)
async def function_raises_as_its_stream_closes(cast):
    async def function(x):
        try:
            yield x
        finally:
            await cast.a.apply.bind(boom, x)

    async with asyncdag.compile(function) as graph, graph.stream(Cargo()) as items:
        await anext(items)


# Pools, meshes and remote objects


@path(Boom)
async def broadcast_raises(cast):
    await cast.pool.apply.broadcast(boom, Cargo())


@path(CancelledError)
async def broadcast_is_cancelled(cast):
    await cast.cancel(cast.pool.hold.broadcast(cast.key, Cargo()))


@path(Boom)
async def every_rank_raises(cast):
    await cast.mesh.apply(boom, Cargo())


@path(Boom)
async def one_rank_raises(cast):
    await cast.mesh.apply(asyncdag.scatter([id, boom]), Cargo())


@path(ValueError)
async def scatter_does_not_fit(cast):
    await cast.mesh.apply(id, asyncdag.scatter([Cargo()]))


@path(CancelledError)
async def call_of_a_mesh_is_cancelled(cast):
    try:
        await cast.cancel(cast.mesh.apply(lambda a, key, cargo: a.hold(key), cast.a, cast.key, Cargo()))
    finally:
        await cast.a.open(cast.key)


@path(Boom)
async def remote_object_raises(cast):
    await cast.store.apply(boom, Cargo())


@path(Boom)
async def coroutine_of_a_remote_object_raises(cast):
    await cast.store.apply_later(boom, Cargo())


@path(Boom)
async def guard_raises(cast):
    await cast.store.guarded(Cargo())


@path(CancelledError)
async def call_of_a_remote_object_is_cancelled(cast):
    holding = start(cast.store.hold(Cargo()))
    await cast.store.reach(1)
    holding.cancel()
    await holding


# Deaths and lost links


@path(asyncdag.ActorDiedError)
async def actor_dies(cast):
    async def function(x):
        await victim.hold.bind(cast.key, x)

    victim = Worker.remote()
    calls = [victim.hold(cast.key, Cargo()), execute(function, Cargo(), retries=1)]
    ended = asyncio.gather(*calls, return_exceptions=True)
    await victim.until(cast.key, "start", 2)
    asyncdag.kill(victim)
    assert [type(error) for error in await ended] == [asyncdag.ActorDiedError] * 2
    await victim.echo(Cargo())


@path(asyncdag.ActorDiedError)
async def actor_dies_unannounced(cast):
    victim = Worker.remote()
    start(victim.until(cast.key, "start")).add_done_callback(lambda _: victim._target.ref.kill(False))
    await map_over(lambda x: cast.a.echo.bind(victim.hold.bind(cast.key, x)), [Cargo()])


@path(asyncdag.ActorDiedError)
async def actor_is_found_dead(cast):
    victim = Worker.remote()
    victim._target.ref.kill(False)
    await victim.hold(cast.key, Cargo())


@path(asyncdag.ActorDiedError)
async def actor_cannot_start(cast):
    class Broken(Worker):
        def __init__(self):
            boom()

    await Broken.remote().echo(Cargo())


@path(asyncdag.ActorDiedError)
async def lifespan_waits_for_its_own_stream(cast):
    class Stuck(Model):
        @contextlib.asynccontextmanager
        async def lifespan(self, group):
            if group is None:
                await collect(asyncdag.get_actor(name).stream(None, Cargo()))
            yield

    name = cast.key
    await Stuck.options(name=name).remote().echo()


@path(Boom)
async def lifespan_fails_as_the_actor_stops(cast):
    class Untidy(asyncdag.Actor):
        @contextlib.asynccontextmanager
        async def lifespan(self, group):
            yield
            boom()

    await asyncdag.stop(Untidy.remote())


@path(None)
async def retry_follows_a_restart(cast):
    async def function(x):
        await victim.apply.bind(lambda a, key, cargo: a.hold(key), cast.a, cast.key, victim.echo.bind(x))

    async with Worker.options(max_restarts=1).remote() as victim:
        execution = start(execute(function, Cargo(), retries=1))
        await cast.a.until(cast.key, "start")
        asyncdag.kill(victim, restart=True)
        await cast.a.until(cast.key, "start", 2)
        await cast.a.open(cast.key)
        await execution


@path(asyncdag.LinkLostError)
async def link_is_lost(cast):
    await cast.a.apply(lambda cargo: cut_links(), Cargo())


@pytest.fixture(scope="module")
def actors(backend):
    return Cast()


@pytest.fixture
async def cast(actors, key):
    async with asyncdag.open_state() as state:
        actors.key, actors.store = key, await state.create("store", Store)
        yield actors


async def ending_of(coroutine):
    await asyncio.wait([task := start(coroutine)])
    return CancelledError if task.cancelled() else task.exception() and type(task.exception())


async def until_nothing_is_held(cast):
    """Return how much cargo each process holds. Actors hear of a cancellation after their caller has gone on."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(10):
            while any(await cast.everywhere(garbage.count_cargo)):
                await asyncio.sleep(0.005)
    return await cast.everywhere(garbage.count_cargo)


@pytest.mark.parametrize("name", PATHS)
async def test_a_path_leaves_nothing_for_the_collector(cast, name):
    function, expected = PATHS[name]
    await cast.everywhere(garbage.begin)
    try:
        ending = await ending_of(function(cast))
        held = await until_nothing_is_held(cast)
    finally:
        cycles = await cast.everywhere(garbage.end)
    assert ending is expected
    assert not any(held) and not any(cycles), f"held: {held}, left for the collector: {cycles}"


async def test_a_plain_ray_actors_failure_leaves_nothing_for_the_collector(on_ray):
    @ray.remote
    class Divider:
        def divide(self, number):
            return 1 / number

    plain = Divider.remote()
    garbage.begin()
    try:
        ending = await ending_of(execute(lambda x, cargo: plain.divide.bind(x), 0, Cargo()))
    finally:
        cycles = garbage.end()
    assert (ending, cycles) == (ZeroDivisionError, {})


@pytest.mark.parametrize("awaits", [False, True], ids=["fixed", "awaiting"])
async def test_a_ray_tasks_failure_leaves_nothing_for_the_collector(awaits):
    divide = ray.remote(lambda number, cargo: 1 / number)

    async def awaiting(x, cargo):
        return await divide.bind(x, cargo)

    function = awaiting if awaits else lambda x, cargo: divide.bind(x, cargo)
    await ending_of(execute(function, 0, None))  # Ray makes cycles as it first exports a function.
    garbage.begin()
    try:
        ending = await ending_of(execute(function, 0, Cargo()))
    finally:
        cycles = garbage.end()
    assert (ending, cycles) == (ZeroDivisionError, {})


async def test_a_failed_map_lets_its_pools_actors_go(a, key):
    class Mortal(asyncdag.Actor):
        def __init__(self, witness):
            self.witness = witness

        @contextlib.asynccontextmanager
        async def lifespan(self, group):
            yield
            await self.witness.record(key, "gone")

        def fail(self, value):
            raise Boom

    async def job():
        pool = asyncdag.pool([Mortal.remote(a), Mortal.remote(a)])
        graph = await asyncdag.compile(lambda x: pool.fail.bind(x))
        await collect(graph.map(range(10)))

    garbage.begin()
    try:
        assert await ending_of(job()) is Boom
        await asyncio.wait_for(a.until(key, "gone", 2), 30)
    finally:
        garbage.end()
