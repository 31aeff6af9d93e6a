"""Only a final death or a change of members moves a key, and a key that is a node changes nothing else."""

import asyncio

import pytest
from support import Boom, Flaky, Worker, crash, start

import asyncdag

from .helpers import counter, run, ticket

USERS = [f"user {number}" for number in range(32)]


async def homes(pool):
    return {user: await pool.whoami.options(key=user)() for user in USERS}


def fail_on(self, name):
    if self.name == name:
        raise Boom


@pytest.mark.parametrize("failing", ["one key", "every key of a replica", "calls without a key"])
async def test_exceptions_move_no_key_in_this_process_or_another(a, b, c, failing):
    pool = asyncdag.pool([a, b])
    before = await homes(pool)
    keys = {"one key": [USERS[0]] * 64, "every key of a replica": USERS * 2, "calls without a key": [None] * 64}
    calls = [pool.run.options(key=key)(fail_on, before[USERS[0]]) for key in keys[failing]]
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert sum(isinstance(outcome, Boom) for outcome in outcomes) >= 12
    assert await homes(pool) == before
    assert await c.apply(homes, pool) == before


async def test_every_retry_of_a_keyed_node_runs_on_the_keys_replica(a, b, c, key, form):
    pool = asyncdag.pool([a, b])

    async def report_and_fail(self):
        await c.record(key, self.name)
        raise Flaky

    with pytest.raises(Flaky):
        await run(form(lambda: pool.run.options(key="ann").bind(report_and_fail)), retries=30)
    assert await c.log(key) == [await pool.whoami.options(key="ann")()] * 31


async def test_a_restart_moves_no_key(a, phoenix):
    pool = asyncdag.pool([a, phoenix])
    before = await homes(pool)
    await crash(phoenix, restart=True)
    assert await homes(pool) == before


async def test_a_final_death_moves_the_keys_of_that_replica_alone(a, b, on_local):
    mortal = Worker.remote("mortal")
    pool = asyncdag.pool([a, b, mortal])
    before = await homes(pool)
    await crash(mortal, restart=False)
    after = await homes(pool)
    assert {user for user in USERS if after[user] != before[user]} == {u for u in USERS if before[u] == "mortal"}


# A fixed graph is retried in the same way, whatever its key is.


@pytest.fixture(params=["a constant", "a node"])
def keyed(request, a, b, c):
    """Give a function that a graph calls for the pool's `apply`, with a key."""
    pool = asyncdag.pool([b, c])
    return lambda: pool.apply.options(key=a.echo.bind("ann") if request.param == "a node" else "ann")


def attempt_unless_first(*after):
    if asyncdag.current().attempt == 0:
        raise Flaky
    return asyncdag.current().attempt


async def test_one_retry_serves_all_the_nodes_of_a_fixed_graph(a, keyed):
    def pipeline():
        first = keyed().bind(attempt_unless_first)
        return first, a.apply.bind(attempt_unless_first, first), a.apply.bind(attempt_unless_first)

    assert await run(pipeline, retries=1) == (1, 1, 1)


async def test_a_retry_of_a_fixed_graph_cancels_its_running_nodes_and_spares_the_finished(a, keyed, key):
    async def fail_once_the_other_runs():
        await a.until(key, "start")
        return attempt_unless_first()

    def pipeline():
        return keyed().bind(fail_once_the_other_runs), a.hold.bind(key, a.record.bind(key, "finished"))

    execution = start(run(pipeline, retries=1))
    async with asyncio.timeout(10):
        await a.until(key, "start", 2)
    await a.open(key)
    assert await execution == (1, "finished")
    assert await a.log(key) == ["finished", "start", "cancelled", "start", "end"]


async def test_an_exception_fails_a_fixed_graph_at_once_though_nothing_reads_its_node(a, keyed, key):
    async def fail_once_the_other_runs():
        await a.until(key, "start")
        raise Boom

    def pipeline():
        keyed().bind(fail_once_the_other_runs)
        return a.hold.bind(key)

    with pytest.raises(Boom):
        await run(pipeline, retries=1)
    await a.until(key, "cancelled")


async def test_a_fixed_graph_whose_repeat_differs_is_recomputed_in_a_new_scope(keyed):
    async def add_by_attempt():
        total = await (await counter()).add(1 + asyncdag.current().attempt)
        attempt_unless_first()
        return total

    assert await run(lambda: keyed().bind(add_by_attempt), retries=2) == 3


async def test_a_fixed_graph_follows_a_key_whose_node_gives_another_result_after_a_death(a, b, c, phoenix, key):
    pool = asyncdag.pool([b, c])

    def pipeline():
        top = phoenix.apply.bind(ticket)
        routed = pool.run.options(key=top["id"]).bind(lambda self, id: (self.name, id), top["id"])
        return routed, phoenix.apply.bind(lambda id, _: a.hold(key, id), top["id"], routed)

    execution = start(run(pipeline, retries=1))
    await a.until(key, "start")
    await crash(phoenix, restart=True)
    await a.open(key)
    routed, id = await execution
    assert routed == (await pool.whoami.options(key=id)(), id)
