"""Deaths of hosts, lost links and leases, resizes and outages, each at a chosen point of a call."""

import asyncio
import itertools
import random

import pytest
from chaos.histories import History, Register, violations_in
from stores import sql, until
from support import Counter, collect, start

import asyncdag
from asyncdag._keyed.server import Server

from .actors import Cell, cut_links, inside_host, key_on, kill_host


def after_next_commit(monkeypatch, harm):
    """Call `harm` once, on the host's loop, when a call's write is on disk and its answer has yet to leave."""
    store, harms = Server._store, [harm]

    async def store_and_harm(*args):
        await store(*args)
        if harms:
            harms.pop()()
            await asyncio.Event().wait()

    monkeypatch.setattr(Server, "_store", store_and_harm)


def expire_leases(location):
    sql(location, "DELETE FROM asyncdag_hosts")
    sql(location, "DELETE FROM asyncdag_leases")


@pytest.fixture
async def patient(location):
    """Keyed actors whose leases last too long for a test to wait one out."""
    async with asyncdag.open_store(location, lease=3600) as store, asyncdag.keyed(Cell, store=store, hosts=2) as cells:
        yield cells


@pytest.mark.parametrize("restart", [True, False])
async def test_a_call_whose_host_dies_before_the_commit_runs_again_without_waiting_for_a_lease(
    patient, worker, key, restart
):
    await patient["a"].add(1)
    call = start(patient["a"].add_and_hold(2, worker, key))
    await worker.until(key, "start")
    kill_host(patient, "a", restart)
    await worker.until(key, "start", 2)
    await worker.open(key)
    assert await call == 2
    assert await patient["a"].read() == [1, 2]


@pytest.mark.parametrize("harm", [kill_host, cut_links])
async def test_a_call_whose_answer_is_lost_gets_the_stored_answer(patient, monkeypatch, harm):
    after_next_commit(monkeypatch, lambda: harm(patient, "a"))
    assert await patient["a"].add(1) == 1
    after_next_commit(monkeypatch, lambda: harm(patient, "a"))
    async with asyncdag.compile(lambda: patient["a"].add.bind(2)) as graph:
        assert await graph.execute() == 2
    assert await patient["a"].read() == [1, 2]


async def test_the_work_of_a_call_that_is_sent_again_takes_effect_once(quick, worker, key):
    outer, inner = key_on(quick, 0), key_on(quick, 1)

    async def spend(self):
        await worker.record(key, asyncdag.current().step)
        counter = await asyncdag.current_state().get("counter")
        self.items += [await quick[inner].add(1), await worker.apply(lambda: quick[inner].add(2)), await counter.add()]
        await worker.hold(key)

    async with asyncdag.open_state() as state:
        counter = await state.create("counter", Counter)
        call = start(quick[outer].run(spend))
        await worker.until(key, "start")
        kill_host(quick, outer)
        await worker.until(key, "start", 2)
        await worker.open(key)
        await call
        assert await counter.read() == 1
    assert [await quick[outer].read(), await quick[inner].read()] == [[1, 2, 1], [1, 2]]
    first, second = [event for event in await worker.log(key) if "-" in event]
    assert first == second


async def test_a_stream_is_sent_again_only_until_it_has_given_an_item(quick, worker, key):
    async def items(self):
        self.items.append(1)
        await worker.hold(key)
        yield "first"
        await asyncio.Event().wait()

    async with quick["a"].generate(items) as stream:
        first = start(anext(stream))
        await worker.until(key, "start")
        kill_host(quick, "a")
        await worker.until(key, "start", 2)
        await worker.open(key)
        assert await first == "first"
        kill_host(quick, "a")
        with pytest.raises(asyncdag.ActorDiedError):
            await anext(stream)
    assert await quick["a"].read() == []


async def test_a_call_that_keeps_killing_its_host_fails_alone(on_file, worker, key, monkeypatch):
    monkeypatch.setattr("asyncdag._keyed.suspects._FIRST_SECONDS", 3600)
    async with asyncdag.keyed(Cell, store=on_file) as cells:

        async def bystander(self):
            """Stay in flight through three deaths."""
            self.items.append(1)
            await worker.record(key, "beside")
            if asyncdag.current().restarts < 3:
                await asyncio.Event().wait()

        async def killer(self):
            await worker.until(key, "beside", 3 * min(asyncdag.current().restarts + 1, 3))
            kill_host(cells, "killer")
            await asyncio.Event().wait()

        others = [start(worker.apply(lambda cell: cell.run(bystander), cells[number])) for number in range(3)]
        with pytest.raises(asyncdag.ActorDiedError, match=r"Cell\['killer'\].run has been given up.*died 5 times"):
            await cells["killer"].run(killer)
        await asyncio.gather(*others)
        assert [await cells[number].read() for number in range(3)] == [[1]] * 3
        assert await cells["killer"].add(1) == 1


async def test_a_host_that_has_lost_its_lease_stores_nothing_and_forgets_its_objects(cells, location, worker, key):
    await cells["a"].add(1)
    call = start(cells["a"].add_and_hold(2, worker, key))
    await worker.until(key, "start")
    expire_leases(location)
    await worker.open(key)
    assert await call == 2
    assert (await worker.log(key)).count("start") == 2
    assert await cells["a"].read() == [1, 2]


async def test_a_call_that_costs_its_host_the_lease_every_time_is_given_up(quick, file, caplog):
    def outlast_the_lease(self):
        self.items.append("undone")
        expire_leases(file)

    with pytest.raises(asyncdag.Error, match=r"Cell\['a'\].run has been given up.*lost its lease 5 times"):
        await quick["a"].run(outlast_the_lease)
    assert await quick["a"].add(1) == 1
    assert "has lost its lease, so its running calls start again" in caplog.text


async def test_a_host_answers_no_read_from_memory_once_its_lease_may_have_ended(patient, location):
    await patient["a"].add(1)
    expire_leases(location)
    sql(location, "DELETE FROM asyncdag_states")  # As another host may have done meanwhile.
    lease = inside_host(patient, "a").server.tenure.lease
    lease.certain_until = 1.0
    assert await patient["a"].read() == []


async def test_a_write_that_starts_from_an_outdated_state_is_made_again(cells, location):
    await cells["a"].add("old"), await cells["b"].add("new")
    newest = "(SELECT state FROM asyncdag_states ORDER BY form DESC LIMIT 1)"
    sql(location, f"UPDATE asyncdag_states SET version = version - 1000, state = {newest}")
    assert await cells["a"].add("last") == 2
    assert await cells["a"].read() == ["new", "last"]


async def test_a_resize_moves_keys_and_sends_again_a_call_that_runs_too_long(cells, worker, key, monkeypatch):
    monkeypatch.setattr("asyncdag._keyed.tenure.GRACE_SECONDS", 0)
    stays, moves = key_on(cells, 0), key_on(cells, 1)
    calls = [start(cells[one].add_and_hold(1, worker, (key, one))) for one in (stays, moves)]
    await worker.until((key, stays), "start"), await worker.until((key, moves), "start")
    calls.append(start(cells[moves].add(2)))
    await cells.resize(1)
    await worker.until((key, moves), "start", 2)
    await worker.open((key, stays)), await worker.open((key, moves))
    assert sorted(await asyncio.gather(*calls)) == [1, 1, 2]
    assert (await worker.log((key, stays))).count("start") == 1
    assert sorted(await cells[moves].read()) == [1, 2]


async def test_a_resize_lets_a_running_call_finish(quick, worker, key, monkeypatch):
    monkeypatch.setattr("asyncdag._keyed.tenure.GRACE_SECONDS", 3600)
    stays, moves = key_on(quick, 0), key_on(quick, 1)
    await quick[stays].read()
    call = start(quick[moves].add_and_hold(1, worker, key))
    await worker.until(key, "start")
    tenure, resizing = inside_host(quick, moves).server.tenure, start(quick.resize(1))
    await until(lambda: tenure.layout.hosts == 1)
    assert await quick[stays].add(1) == 1  # The keys that stay are served meanwhile.
    later = start(quick[moves].add(2))
    await worker.open(key)
    assert await asyncio.gather(call, later, resizing) == [1, 2, None]
    assert await worker.log(key) == ["start", "end"]


async def test_a_stream_whose_key_moves_after_an_item_is_cut(quick, monkeypatch):
    async def items(self):
        self.items.append(1)
        yield "first"
        await asyncio.Event().wait()

    monkeypatch.setattr("asyncdag._keyed.tenure.GRACE_SECONDS", 0)
    moves = key_on(quick, 1)
    async with quick[moves].generate(items) as stream:
        await anext(stream)
        await quick.resize(1)
        with pytest.raises(asyncdag.Error, match="was cut, as its key has left its host"):
            await anext(stream)
    assert await quick[moves].read() == []


@pytest.mark.parametrize("harm", [kill_host, cut_links])
@pytest.mark.parametrize("last", [[], [None], ["returned"]])
async def test_a_stream_whose_end_is_lost_after_its_commit_ends_as_usual(patient, monkeypatch, harm, last):
    async def items(self):
        self.items.append(1)
        yield "first"
        if last:
            raise asyncdag.Return(*last)

    after_next_commit(monkeypatch, lambda: harm(patient, "a"))
    assert await collect(patient["a"].generate(items)) == ["first", *last]
    assert await patient["a"].read() == [1]


async def test_a_stream_whose_host_dies_just_before_its_commit_raises_and_is_not_run_again(quick, monkeypatch):
    async def die(*_):
        kill_host(quick, "a")
        await asyncio.Event().wait()

    monkeypatch.setattr(Server, "_store", die)
    async with quick["a"].add_each([1]) as stream:
        assert await anext(stream) == 1
        with pytest.raises(asyncdag.ActorDiedError):
            await anext(stream)
    assert await quick["a"].read() == []


async def test_calls_and_a_restarting_host_wait_while_the_database_is_away(postgresql):
    async with (
        asyncdag.open_store(postgresql.new_store()) as store,
        asyncdag.keyed(Cell, store=store, hosts=2) as cells,
    ):
        keys = key_on(cells, 0), key_on(cells, 1)
        assert [await cells[key].add(1) for key in keys] == [1, 1]
        await asyncio.to_thread(postgresql.stop)
        try:
            kill_host(cells, keys[0])
            calls = [start(cells[key].add(2)) for key in keys]
            await until(lambda: all(map(has_holder, itertools.repeat(cells), keys)))
            assert not any(call.done() for call in calls)
        finally:
            await asyncio.to_thread(postgresql.start)
        assert await asyncio.gather(*calls) == [2, 2]


def has_holder(cells, key):
    try:
        return any(resident.holder for resident in list(inside_host(cells, key).server.residents.by_form.values()))
    except KeyError:  # The host is starting.
        return False


async def test_histories_under_kills_resizes_cuts_and_lost_leases_are_linearizable(store, location, tmp_path):
    history, chance = History(tmp_path / "history"), random.Random(0)

    async def call_for_ever(seed):
        chance = random.Random(seed)
        while True:
            await history.call_at_random(registers, chance, 6)

    async with asyncdag.keyed(Register, store=store, hosts=2) as registers:
        async with asyncio.TaskGroup() as tasks:
            callers = [tasks.create_task(call_for_ever(seed)) for seed in range(6)]
            for fault in ["kill", "resize", "expire", "cut", "resize", "kill", "expire", "resize"] * 2:
                goal = history.answered + 40
                await until(lambda goal=goal: history.answered >= goal)
                key = chance.randrange(6)
                if fault == "resize":
                    await registers.resize(chance.randint(1, 3))
                elif fault == "expire":
                    await registers[key].get()
                    tenure = inside_host(registers, key).server.tenure
                    tenure.committer.end(tenure.lease)
                else:
                    await registers[key].get()
                    (kill_host if fault == "kill" else cut_links)(registers, key)
            for caller in callers:
                caller.cancel()
        for key in range(6):
            await history.call(registers, "get", key)
    assert violations_in(history.path) == []


@pytest.mark.parametrize(
    ("lines", "is_linearizable"),
    [
        (["a 0 0 swap x", "a 1 -", "b 2 0 get -", "b 3 x"], True),
        (["a 0 0 swap x", "a 1 -", "b 2 0 get -", "b 3 -"], False),  # A lost write, or a stale read.
        (["a 0 0 swap x", "b 1 0 get -", "b 2 -", "a 3 -"], True),
        (["a 0 0 swap x", "a 1 x"], False),  # It has taken effect twice.
        (["a 0 0 swap x", "b 1 0 get -", "b 2 -", "c 3 0 get -", "c 4 x"], True),
        (["a 0 0 swap x", "b 1 0 swap y", "b 2 x", "c 3 0 get -", "c 4 x"], False),
        (["a 0 0 fail x", "a 1 -", "b 2 0 get -", "b 3 x"], False),
    ],
)
def test_the_check_of_histories_tells_good_from_bad(tmp_path, lines, is_linearizable):
    (tmp_path / "history").write_text("\n".join(lines))
    assert (violations_in(tmp_path / "history") == []) == is_linearizable
