import asyncio
import contextlib
import dataclasses
import gc
import inspect
import pickle

import pytest
from support import Boom, Worker, cancel, causes, settle, start

import asyncdag


class Witnessed(asyncdag.Actor, concurrency_groups={"io": 1}):
    """Reports its life to a witness, which outlives it."""

    def __init__(self, witness, key):
        self.witness, self.key = witness, key

    @contextlib.asynccontextmanager
    async def lifespan(self, group):
        task = asyncio.current_task()
        await self.witness.record(self.key, ("enter", group))
        yield
        await self.witness.record(self.key, ("leave" if asyncio.current_task() is task else "changed task", group))

    async def ping(self):
        return await self.witness.record(self.key, ("call", asyncdag.current().group))

    async def wait(self):
        return await self.witness.hold(self.key, "finished")


class BrokenInit(asyncdag.Actor):
    def __init__(self):
        raise Boom("no weights")

    async def ping(self): ...


class BrokenLifespan(asyncdag.Actor):
    @contextlib.asynccontextmanager
    async def lifespan(self, group):
        raise Boom("no weights")
        yield

    async def ping(self): ...


async def test_the_three_ways_to_call_give_the_same_answer(a):
    assert await a.add(1, right=2) == 3
    assert await a.add.remote(1, right=2) == 3
    async with asyncdag.compile(lambda x: a.add.bind(x, right=2)) as graph:
        assert await graph.execute(1) == 3


async def test_a_direct_call_is_a_coroutine(a):
    call = a.echo(1)
    assert inspect.iscoroutine(call)
    assert await asyncio.create_task(call) == 1


async def test_options_precede_each_way_to_call(a):
    where = a.where.options(concurrency_group="wide")
    async with asyncdag.compile(lambda: where.bind()) as graph:
        places = {await where(), await where.remote(), await graph.execute()}
    assert [group for group, _, _ in places] == ["wide"]
    assert (await a.where())[0] is None


async def test_each_way_to_call_raises_the_methods_exception(a):
    with pytest.raises(Boom, match="direct"):
        await a.fail("direct")
    with pytest.raises(Boom, match="by reference"):
        await a.fail.remote("by reference")


async def test_an_actor_class_is_still_a_plain_class():
    worker = Worker("plain")
    assert type(worker) is Worker
    assert await worker.whoami() == "plain"
    assert inspect.iscoroutinefunction(worker.group_of_paired)


@pytest.mark.parametrize("name", ["ecko", "_private", "lifespan"])
def test_a_wrong_method_name_fails_in_the_caller(a, name):
    with pytest.raises(AttributeError, match=name):
        getattr(a, name)


@pytest.mark.parametrize(("args", "kwargs"), [((), {}), ((1, 2, 3), {}), ((1,), {"wrong": 2}), ((1,), {"left": 2})])
def test_a_wrong_signature_fails_in_the_caller_at_once(a, args, kwargs):
    with pytest.raises(TypeError, match="add"):
        a.add(*args, **kwargs)
    with pytest.raises(TypeError, match="add"):
        a.add.remote(*args, **kwargs)


def test_a_wrong_constructor_signature_fails_in_the_caller():
    with pytest.raises(TypeError, match="colour"):
        Worker.remote(colour="red")


def test_an_unknown_option_is_refused_by_name(a):
    with pytest.raises((TypeError, ValueError), match="num_cups"):
        Worker.options(num_cups=1).remote()
    with pytest.raises((TypeError, ValueError), match="concurency_group"):
        a.echo.options(concurency_group="compute")
    with pytest.raises((TypeError, ValueError), match="max_restart"):

        class Mistyped(asyncdag.Actor, max_restart=1):
            pass

        Mistyped.remote()


@pytest.mark.parametrize("options", [{"concurrency_groups": {"io": 0}}, {"max_concurrency": 0}])
def test_a_limit_that_admits_nothing_is_refused(options):
    with pytest.raises(ValueError):
        Worker.options(**options).remote()


@pytest.mark.parametrize("name", ["remote", "options"])
def test_a_method_cannot_take_a_reserved_name(name):
    async def method(self): ...

    with pytest.raises((TypeError, ValueError), match=name):
        type("Clashing", (asyncdag.Actor,), {name: method})


async def test_a_subclass_defined_in_a_function_inherits_options_and_brings_its_classes():
    @dataclasses.dataclass
    class Point:
        x: int

    class Refused(Exception):
        pass

    class Mover(Worker):
        def move(self, point):
            if point.x < 0:
                raise Refused(point)
            return Point(point.x + 1)

    mover = Mover.remote("mover")
    assert await mover.move(Point(1)) == Point(2)
    with pytest.raises(Refused) as caught:
        await mover.move(Point(-1))
    assert caught.value.args == (Point(-1),)
    assert (await mover.where.options(concurrency_group="compute")())[0] == "compute"


async def test_options_set_groups_and_the_default_loops_limit(key):
    worker = Worker.options(concurrency_groups={"pair": 2, "control": 9}, max_concurrency=1).remote()
    calls = [start(worker.hold(key)) for _ in range(2)]
    await worker.until.options(concurrency_group="control")(key, "start")
    await worker.open.options(concurrency_group="control")(key)
    await asyncio.gather(*calls)
    assert await worker.log(key) == ["start", "end", "start", "end"]


async def test_handles_can_be_passed_and_returned(a, b):
    assert await a.apply(lambda other: other.whoami(), b) == "b"
    returned = await a.echo({"handle": b})
    assert returned["handle"] == b != a
    assert hash(returned["handle"]) == hash(b)
    assert await returned["handle"].whoami() == "b"


async def test_an_actor_can_call_itself(a):
    assert await a.apply(lambda: asyncdag.current().actor.add(1, 2)) == 3


async def test_an_actor_lives_while_a_graph_refers_to_it(a, key):
    async def compile_on_a_new_actor():
        actor = Witnessed.remote(a, key)
        return await asyncdag.compile(lambda: actor.ping.bind())

    graph = await compile_on_a_new_actor()
    gc.collect()
    await settle(a)
    assert await graph.execute() == ("call", None)
    await graph.aclose()


async def test_an_actor_lives_while_a_call_refers_to_it(a, key):
    call = start(Witnessed.remote(a, key).wait())
    await a.until(key, "start")
    gc.collect()
    await settle(a)
    await a.open(key)
    assert await call == "finished"


async def test_a_named_actor_is_found_by_name_in_the_default_namespace(a, key):
    named = Worker.options(name=key).remote("named")
    assert await named.whoami() == "named"
    assert asyncdag.get_actor(key) == named
    assert await asyncdag.get_actor(key, namespace="asyncdag").group_of_paired() == "pair"
    assert await a.apply(lambda: asyncdag.get_actor(key).whoami()) == "named"
    with pytest.raises(ValueError, match=key):
        asyncdag.get_actor(key, namespace="elsewhere")
    with pytest.raises(ValueError, match=key):
        Worker.options(name=key).remote()


def test_a_missing_name_is_an_error(key):
    with pytest.raises(ValueError, match=key):
        asyncdag.get_actor(key)


async def test_leaving_a_block_stops_the_actor_unless_it_was_only_found(key):
    shared = Worker.options(name=key, get_if_exists=True)
    async with shared.remote("first") as made:
        async with shared.remote("second") as found:
            assert await found.whoami() == "first"
        assert await made.whoami() == "first"
    with pytest.raises(asyncdag.ActorDiedError):
        await made.whoami()


async def test_get_if_exists_refuses_another_class_and_takes_one_that_is_defined_alike(key):
    def start(name="Greeter", module="first", **methods):
        cls = type(name, (asyncdag.Actor,), {"__module__": module, "greet": lambda self, who: who, **methods})
        return cls.options(name=key, get_if_exists=True).remote()

    async with start() as made:
        with pytest.raises(ValueError, match=rf"Other under the name '{key}'.* class Greeter"):
            start("Other")
        with pytest.raises(ValueError, match="has no method 'wave'"):
            start(wave=lambda self: None)
        with pytest.raises(ValueError, match=r"greet\(who\) in place of the method greet\(\)"):
            start(greet=lambda self: None)
        assert start(module="second") == made
        assert await made.greet("you") == "you"


async def test_lifespan_surrounds_the_calls_of_each_loop_in_one_task(a, key):
    async with Witnessed.remote(a, key) as actor:
        for group in (None, "io", None, "io"):
            await (actor.ping.options(concurrency_group=group) if group else actor.ping)()
    log = await a.log(key)
    for group in (None, "io"):
        assert [event for event, where in log if where == group] == ["enter", "call", "call", "leave"]


async def test_compile_returns_once_lifespan_is_entered(a, key):
    actor = Witnessed.remote(a, key)
    async with asyncdag.compile(lambda: actor.ping.bind(), concurrency_group="io"):
        assert ("enter", "io") in await a.log(key)


async def test_stop_lets_running_calls_and_lifespan_finish(a, key):
    actor = Witnessed.remote(a, key)
    call = start(actor.wait())
    await a.until(key, "start")
    stopping = start(asyncdag.stop(actor))
    await settle(a)
    assert not stopping.done()
    await a.open(key)
    assert await call == "finished"
    await stopping
    log = await a.log(key)
    assert log.index("end") < log.index(("leave", None))
    with pytest.raises(asyncdag.ActorDiedError):
        await actor.ping()
    await asyncdag.stop(actor)


@pytest.mark.parametrize("broken", [BrokenInit, BrokenLifespan])
async def test_a_failure_to_start_is_the_cause_of_actor_died_error(broken):
    actor = broken.remote()
    with pytest.raises(asyncdag.ActorDiedError, match=broken.__name__) as called:
        await actor.ping()
    with pytest.raises(asyncdag.ActorDiedError, match=broken.__name__) as compiled:
        await asyncdag.compile(lambda: actor.ping.bind())
    for caught in (called, compiled):
        assert isinstance(caught.value.__cause__, Boom)
        assert any("no weights" in str(cause) for cause in causes(caught.value))


async def test_cancelling_a_direct_call_cancels_the_method(a, key):
    call = start(a.hold(key))
    await a.until(key, "start")
    await cancel(call)
    await a.until(key, "cancelled")
    assert await a.log(key) == ["start", "cancelled"]


@pytest.mark.parametrize(
    "name",
    ["CompileError", "ActorDiedError", "LinkLostError", "GraphClosedError", "BrokenStateError", "RecoveryFailed"],
)
def test_errors_share_a_base_and_can_be_pickled(name):
    kind = getattr(asyncdag, name)
    copy = pickle.loads(pickle.dumps(kind("what happened")))
    assert isinstance(copy, asyncdag.Error)
    assert (type(copy), str(copy)) == (kind, "what happened")
