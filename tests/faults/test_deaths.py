import asyncio
import threading

import pytest
from chaos.probes import eventually, holdings, inside, kill_9
from support import Boom, causes, settle, start

import asyncdag
from asyncdag._runtime.context import CURRENT

from .victims import Victim


async def exit_process(victim):
    with pytest.raises(asyncdag.ActorDiedError):
        await victim.exit_process()


async def kill_for_restart(victim):
    asyncdag.kill(victim, restart=True)


@pytest.mark.parametrize("kill", [kill_9, exit_process, kill_for_restart])
async def test_a_death_fails_what_is_in_flight_and_everything_attaches_to_the_restart(a, phoenix, key, kill):
    incarnation = await a.apply(lambda other: other.process(), phoenix)
    async with (
        asyncdag.compile(lambda x: a.echo.bind(phoenix.hold.bind(key, x))) as plain,
        asyncdag.compile(lambda x: phoenix.hold.bind(key, a.record.bind(key, x)), retries=1) as retrying,
    ):
        doomed = [start(plain.execute(1)), start(a.apply(lambda other: other.hold(key), phoenix))]
        retried = start(retrying.execute(2))
        await phoenix.until(key, "start", 3)
        await kill(phoenix)
        for call in doomed:
            with pytest.raises(asyncdag.ActorDiedError, match="Victim"):
                await call
        await phoenix.open(key)
        assert await asyncio.gather(retried, plain.execute(3)) == [2, 3]
    assert await a.log(key) == [2]
    assert incarnation != await a.apply(lambda other: other.process(), phoenix) == await phoenix.process()


async def test_a_final_death_gives_rays_reason_and_a_pool_goes_on_without_the_replica(a, key):
    victim = Victim.remote()
    pool = asyncdag.pool([victim, a])
    async with asyncdag.compile(lambda: pool.whoami.bind(pool.hold.bind(key)), retries=1) as graph:
        executions = [start(graph.execute()) for _ in range(4)]
        doomed = start(victim.hold(key))
        await victim.until(key, "start", 3)
        await kill_9(victim)
        for call in (doomed, victim.echo()):
            with pytest.raises(asyncdag.ActorDiedError, match=r"Victim has died: .*worker process has died"):
                await call
        await a.open(key)
        assert await asyncio.gather(*executions, graph.execute()) == ["a"] * 5


async def test_exit_actor_lets_running_calls_finish_and_is_not_restarted(key):
    victim = Victim.options(max_restarts=1).remote()

    async def outlast(self):
        self.board.note(key, "start")
        await eventually(lambda: CURRENT.get().resources.stopping)
        return "finished"

    running = start(victim.run(outlast))
    await victim.until(key, "start")
    with pytest.raises(asyncdag.ActorDiedError, match="exit_actor"):
        await victim.exit_actor()
    assert await running == "finished"
    with pytest.raises(asyncdag.ActorDiedError):
        await victim.echo()


async def test_an_init_that_fails_on_a_restart_is_final_and_is_the_cause(tmp_path, key):
    victim = Victim.options(max_restarts=-1).remote(poison=tmp_path / "poison")
    async with asyncdag.compile(lambda: victim.hold.bind(key), retries=100) as graph:
        execution = start(graph.execute())
        await victim.until(key, "start")
        (tmp_path / "poison").touch()
        await kill_9(victim)
        for call in (execution, victim.echo(), asyncdag.compile(lambda: victim.echo.bind())):
            with pytest.raises(asyncdag.ActorDiedError, match="poisoned") as caught:
                await call
            assert isinstance(caught.value.__cause__, Boom)


async def test_an_init_that_fails_reaches_compile(a, tmp_path):
    victim = Victim.options(max_restarts=3).remote(poison=tmp_path)
    with pytest.raises(asyncdag.ActorDiedError, match="poisoned") as caught:
        await asyncdag.compile(lambda: a.echo.bind(victim.echo.bind()), retries=3)
    assert isinstance(caught.value.__cause__, Boom)


async def test_a_lifespan_that_crashes_later_ends_the_actor_and_is_the_cause(key):
    victim = Victim.remote()
    running = start(victim.hold(key))
    await victim.until(key, "start")

    async def crash(self):
        await self.open(("lifespan", "pair"))
        await self.hold(key)

    for call in (victim.run(crash), running, victim.echo()):
        with pytest.raises(asyncdag.ActorDiedError, match="lifespan") as caught:
            await call
        assert "in the background" in "".join(map(str, causes(caught.value)))


async def test_compile_waits_through_a_death(a, phoenix, key):
    blocked = start(phoenix.block.options(concurrency_group="pair")(key))
    await phoenix.until(key, "start")
    compiling = start(asyncdag.compile(lambda x: a.add.bind(phoenix.add.options(concurrency_group="pair").bind(x))))
    await settle(a, phoenix)
    assert not compiling.done()
    await kill_9(phoenix)
    async with await compiling as graph:
        assert await graph.execute(0) == 2
    with pytest.raises(asyncdag.ActorDiedError):
        await blocked


async def test_a_final_death_during_compile_fails_it_and_leaves_nothing_on_the_others(a, key):
    victim = Victim.remote()
    blocked = start(victim.block.options(concurrency_group="pair")(key))
    await victim.until(key, "start")
    await settle(a)
    before = await inside(a, holdings)
    compiling = start(asyncdag.compile(lambda x: a.add.bind(victim.add.options(concurrency_group="pair").bind(x))))
    await settle(a, victim)
    await kill_9(victim)
    for call in (compiling, blocked):
        with pytest.raises(asyncdag.ActorDiedError):
            await call
    await settle(a)
    assert (await inside(a, holdings))["graphs"] <= before["graphs"]


async def test_aclose_beside_a_death_fails_what_is_in_flight_and_frees_the_survivors(a, phoenix, key):
    graph = await asyncdag.compile(lambda: (a.hold.bind(key), phoenix.hold.bind(key)), retries=3)
    execution = start(graph.execute())
    await asyncio.gather(a.until(key, "start"), phoenix.until(key, "start"), settle(a))
    before = await inside(a, holdings)
    asyncdag.kill(phoenix, restart=True)
    await graph.aclose()
    with pytest.raises(asyncdag.GraphClosedError):
        await execution
    await a.until(key, "cancelled")
    await settle(a)
    after = await inside(a, holdings)
    assert after["graphs"] < before["graphs"] and "calls" not in after
    assert await phoenix.log(key) == []


async def test_aclose_ends_an_execution_that_waits_for_a_restart(phoenix, key):
    graph = await asyncdag.compile(lambda: phoenix.hold.bind(key), retries=1)
    execution, witness = start(graph.execute()), start(phoenix.hold(key))
    await phoenix.until(key, "start", 2)
    await kill_9(phoenix)
    with pytest.raises(asyncdag.ActorDiedError):
        await witness
    await graph.aclose()
    with pytest.raises(asyncdag.GraphClosedError):
        await execution


@pytest.mark.parametrize("end", [kill_9, asyncdag.stop])
async def test_an_execution_that_no_longer_needs_the_actor_goes_on(a, b, key, end):
    victim = Victim.remote()

    def pipeline(x, gate):
        past = victim.add.bind(b.hold.bind(gate, x))
        return past, a.hold.bind(key, past)

    async with asyncdag.compile(pipeline) as graph:
        await b.open((key, "open"))
        past, needy = start(graph.execute(1, (key, "open"))), start(graph.execute(2, (key, "shut")))
        await asyncio.gather(a.until(key, "start"), b.until((key, "shut"), "start"))
        await end(victim)
        with pytest.raises(asyncdag.ActorDiedError):
            await needy
        await a.open(key)
        assert await past == (2, 2)


async def test_a_pool_uses_a_restarted_replica_again_even_if_one_loop_hears_late_of_its_death(a, phoenix, key):
    restarted = threading.Event()

    async def hear_late():
        call = start(phoenix.hold(key))
        await phoenix.until(key, "start")
        await a.record(key, "blocking")
        restarted.wait(60)
        with pytest.raises(asyncdag.ActorDiedError):
            await call

    late = start(asyncio.to_thread(asyncio.run, hear_late()))
    await a.until(key, "blocking")
    await exit_process(phoenix)
    await phoenix.echo()
    restarted.set()
    await late
    pool = asyncdag.pool([a, phoenix])
    assert {await pool.whoami() for _ in range(4)} == {"a", "phoenix"}
