"""An execution keeps its replica, and each key's, to its end. The replicas' logs stand for their state."""

import asyncio
import contextlib

import pytest
from support import Flaky, Worker, crash, start

import asyncdag

from .helpers import PATIENCE, flaky, run

KEYS = range(12)


def name_unless_first_attempt(self, *after):
    if asyncdag.current().attempt == 0:
        raise Flaky
    return self.name


async def until_draining(replicas):
    async with asyncio.timeout(PATIENCE):
        while all(row.state != "draining" for row in await replicas.statistics()):
            await asyncio.sleep(0.001)


async def test_a_retry_after_an_exception_stays_where_earlier_nodes_left_their_state(a, b, key, form):
    replicas = asyncdag.pool([a, b])

    def read(self, name):
        name_unless_first_attempt(self)
        return self.board.logs[key, name]

    def pipeline(name):
        written = replicas.run.bind(lambda self, name: self.board.note((key, name), "written"), name)
        return replicas.run.options(after=written).bind(read, name)

    async with asyncdag.compile(form(pipeline), retries=1, retry_on=Flaky) as graph:
        assert await asyncio.gather(*map(graph.execute, range(8))) == [["written"]] * 8
    assert [await a.log((key, name)) + await b.log((key, name)) for name in range(8)] == [["written"]] * 8


async def test_a_retry_stays_on_the_replica_of_a_node_that_was_awaited_and_dropped(a, b):
    replicas = asyncdag.pool([a, b])

    async def pipeline():
        return await replicas.whoami.bind(), await replicas.run.bind(name_unless_first_attempt)

    first, second = await run(pipeline, retries=1)
    assert first == second


async def test_the_retry_of_an_executions_first_node_on_a_pool_goes_to_another_replica(a, b, c, key, form):
    replicas = asyncdag.pool([a, b])

    async def report(self):
        await c.record(key, self.name)
        return name_unless_first_attempt(self)

    await run(form(lambda: replicas.run.bind(report)), retries=1)
    assert sorted(await c.log(key)) == ["a", "b"]


async def test_a_failure_elsewhere_does_not_move_an_execution_off_its_replica(a, b, c, form):
    replicas = asyncdag.pool([a, b])

    def pipeline():
        first = replicas.whoami.bind()
        return first, replicas.whoami.bind(c.run.bind(name_unless_first_attempt, first))

    async with asyncdag.compile(form(pipeline), retries=1, retry_on=Flaky) as graph:
        assert set(await asyncio.gather(*[graph.execute() for _ in range(8)])) <= {("a", "a"), ("b", "b")}


@pytest.mark.parametrize("route", [{}, {"key": "ann"}], ids=["shared", "keyed"])
@pytest.mark.parametrize("retries", [0, 1])
async def test_after_its_replicas_death_an_execution_moves_only_by_spending_a_retry(on_local, key, route, retries):
    workers = {name: Worker.remote(name) for name in "xy"}
    replicas = asyncdag.pool(workers.values())

    async def pipeline():
        first = await replicas.whoami.options(**route).bind()
        await crash(workers[first], restart=False)
        second = await replicas.whoami.options(**route).bind()
        with pytest.raises(Flaky):  # The move has spent the one retry.
            await replicas.run.options(**route).bind(flaky, key)
        return {first, second}

    if retries:
        assert await run(pipeline, retries=retries) == {"x", "y"}
    else:
        with pytest.raises(asyncdag.ActorDiedError):
            await run(pipeline)


async def test_without_retries_an_execution_does_not_leave_a_replica_that_has_stopped(on_local):
    workers = {name: Worker.remote(name) for name in "xy"}
    replicas = asyncdag.pool(workers.values())

    async def pipeline():
        await asyncdag.stop(workers[await replicas.whoami.bind()])
        return replicas.whoami.bind()

    with pytest.raises(asyncdag.ActorDiedError):
        await run(pipeline)


@pytest.mark.parametrize("change", ["add", "remove", "replace"])
@pytest.mark.parametrize("retried", [False, True], ids=["first attempt", "retried"])
async def test_an_execution_keeps_its_replica_and_each_keys_while_the_members_change(
    request, a, b, c, key, form, change, retried
):
    if change == "replace":
        request.getfixturevalue("on_local")
    members = [Worker.remote(name) for name in "xy"] if change == "replace" else [a, b]
    pool = asyncdag.pool(members)
    replicas = asyncdag.replicas(pool)
    routes = [{}, *({"key": number} for number in KEYS)]

    async def pause(self, *after):
        await self.hold(key)
        if retried:
            name_unless_first_attempt(self)

    def pipeline():
        before = [pool.whoami.options(**route).bind() for route in routes]
        paused = c.run.bind(pause, before)
        return before, [pool.whoami.options(**route).bind(paused) for route in routes]

    execution = start(run(form(pipeline), retries=int(retried)))
    await c.until(key, "start")
    if change == "add":
        await (changed := start(replicas.add(c)))
    else:
        changed = start(replicas.remove(a) if change == "remove" else replicas.replace(lambda: Worker.remote("new")))
        await until_draining(replicas)
    await c.open(key)
    before, after = await execution
    await changed
    assert after == before


@pytest.mark.parametrize("change", ["add", "remove", "replace"])
async def test_nodes_that_are_bound_after_a_change_go_where_the_executions_earlier_ones_went(on_local, change):
    members = [Worker.remote(name) for name in "xy"]
    pool = asyncdag.pool(members)
    replicas = asyncdag.replicas(pool)
    routes = [{}, *({"key": number} for number in KEYS)]
    has_begun, has_changed = asyncio.Event(), asyncio.Event()

    async def pipeline():
        before = [await pool.whoami.options(**route).bind() for route in routes]
        has_begun.set()
        await has_changed.wait()
        return before, [await pool.whoami.options(**route).bind() for route in routes]

    execution = start(run(pipeline))
    await has_begun.wait()
    if change == "add":
        await (changed := start(replicas.add(Worker.remote("new"))))
    else:
        changed = start(
            replicas.remove(members[0]) if change == "remove" else replicas.replace(lambda: Worker.remote("new"))
        )
        await until_draining(replicas)
    has_changed.set()
    before, after = await execution
    await changed
    assert after == before


async def test_a_replica_that_has_restarted_has_lost_the_executions_state(on_local):
    workers = {name: Worker.options(max_restarts=1).remote(name) for name in "xy"}
    replicas = asyncdag.pool(workers.values())

    async def pipeline():
        await crash(workers[await replicas.whoami.bind()], restart=True)
        return replicas.whoami.bind()

    with pytest.raises(asyncdag.ActorDiedError):
        await run(pipeline)


@pytest.mark.parametrize("key_is_a_node", [False, True], ids=["constant key", "node as key"])
async def test_a_fixed_graph_that_moves_runs_its_earlier_nodes_on_the_new_replica(on_local, a, b, key, key_is_a_node):
    replicas, others = asyncdag.pool([Worker.remote(), Worker.remote()]), asyncdag.pool([a, b])

    async def read_or_die(self, _):
        if asyncdag.current().attempt == 0:
            asyncdag.kill(asyncdag.current().actor)
            await asyncio.Event().wait()
        return self.board.logs[key]

    def pipeline():
        name = others.echo.bind(replicas.record.bind(key, "tea"))
        return replicas.run.bind(read_or_die, others.echo.options(key=name if key_is_a_node else "tea").bind(name))

    assert await run(pipeline, retries=1) == ["tea"]


class Starting(Worker):
    """It has started once a witness's gate is open."""

    def __init__(self, witness, key):
        super().__init__()
        self.witness, self.key = witness, key

    @contextlib.asynccontextmanager
    async def lifespan(self, group):
        await self.witness.hold(self.key)
        yield


async def test_an_execution_ends_if_the_only_serving_replica_dies_while_another_starts(on_local, a, key, form):
    only = Starting.remote(a, (key, 0))
    await a.open((key, 0))
    replicas = asyncdag.pool([only])
    execution = start(run(form(lambda: replicas.hold.bind(key, replicas.echo.bind())), retries=1))
    await only.until(key, "start")
    adding = start(asyncdag.replicas(replicas).add(Starting.remote(a, key)))
    await a.until(key, "start")
    asyncdag.kill(only)
    try:
        with pytest.raises(asyncdag.ActorDiedError):
            await execution
    finally:
        await a.open(key)
        await adding
