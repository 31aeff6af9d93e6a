"""Tasks that outlive their calls: their cycles, their chains of calls, and the lifespans that await them."""

import asyncio
import contextlib

import pytest
from stores import sql, until
from support import Boom, start

import asyncdag
from asyncdag._engine.execution import current_parent

from .actors import Cell, cut_links, inside_host, key_on, kill_host
from .test_cycles import CYCLE, searches  # noqa: F401

TASKS = set()


class Scheduler(Cell):
    def __getstate__(self):
        return {"items": self.items}

    @contextlib.asynccontextmanager
    async def lifespan(self, group):
        async with asyncio.TaskGroup() as self.tasks:
            yield

    async def schedule(self, function, *args):
        self.task = self.tasks.create_task(function(*args))

    async def join(self):
        return await self.task

    async def tick(self, last, is_early=False):
        """Call this method again and again, from a task. Record how many retriers each call has."""
        self.items.append(len(current_parent().retriers))
        if len(self.items) < last:
            self.tasks.create_task(asyncdag.current().actor.tick(last, is_early))
        if is_early:
            await asyncio.sleep(0)


@pytest.fixture
async def schedulers(on_file):
    async with asyncdag.keyed(Scheduler, store=on_file, hosts=2) as schedulers:
        yield schedulers


async def outcome_of_call(worker, gate, method, *args):
    await worker.hold(gate)
    try:
        return await method(*args)
    except asyncdag.Error as error:
        return str(error)


@pytest.mark.parametrize("by_another_key", [False, True])
async def test_a_call_that_awaits_an_earlier_calls_task_is_on_that_tasks_cycle(schedulers, worker, key, by_another_key):
    own, other = schedulers[key_on(schedulers, 0)], schedulers[key_on(schedulers, 1)]

    async def open_and_join(self):
        await worker.open(key)
        return await self.task

    call = (other.run, lambda _: own.add(1)) if by_another_key else (own.add, 1)
    await own.schedule(outcome_of_call, worker, key, *call)
    assert CYCLE in await own.run(open_and_join)
    assert await own.read() == []


async def test_an_earlier_calls_task_that_nobody_awaits_waits_its_turn(schedulers, worker, key, searches):  # noqa: F811
    own = schedulers["a"]
    await own.schedule(outcome_of_call, worker, (key, "task"), own.add, "task")
    holding = start(own.add_and_hold("call", worker, key))
    await worker.until(key, "start")
    await worker.open((key, "task"))
    await until(lambda: len(searches) >= 2)
    await worker.open(key)
    assert await holding == 1
    assert await own.join() == 2
    assert not any(searches)


async def test_a_leaving_lifespan_that_awaits_a_call_of_its_key_fails_that_call(schedulers, worker, key):
    own = schedulers["a"]

    async def report():
        await worker.open((key, CYCLE in await outcome_of_call(worker, key, own.add, "task")))

    await own.schedule(report)
    with pytest.raises(Boom):
        await own.add_and_fail("undone")
    await worker.open(key)
    await worker.hold((key, True))
    assert await own.read() == []


async def test_a_lifespan_that_does_not_leave_is_cancelled(schedulers, monkeypatch, caplog):
    monkeypatch.setattr("asyncdag._keyed.lifespans.LEAVING_SECONDS", 0.01)
    await schedulers["a"].schedule(asyncio.sleep, 3600)
    with pytest.raises(Boom):
        await schedulers["a"].add_and_fail("undone")
    assert await schedulers["a"].add("next") == 1
    assert "The lifespan of Scheduler['a'] was cancelled, as it took over 0.01 s to leave." in caplog.text


async def ticks_of(scheduler, count):
    while len(items := await scheduler.read()) < count:
        await asyncio.sleep(0.01)
    return items


async def test_a_key_that_schedules_its_own_next_call_gathers_no_retriers(schedulers, worker, key, file):
    async def hold_and_tick(self):
        await worker.hold(key)
        await self.tick(50)

    first = start(schedulers["a"].run(hold_and_tick))
    await worker.until(key, "start")
    kill_host(schedulers, "a")
    await worker.until(key, "start", 2)
    await worker.open(key)
    await first
    assert await ticks_of(schedulers["a"], 50) == [1, 2, *[1] * 48]
    # Those of the call that was sent again, and of its task's call, are kept.
    await until(lambda: len(sql(file, "SELECT call FROM asyncdag_answers")) == 2)


async def test_the_tasks_of_two_runs_of_one_call_take_effect_once(quick, worker, key):
    caller, target = key_on(quick, 0), key_on(quick, 1)

    async def add_later(attempt):
        await outcome_of_call(worker, (key, attempt), quick[target].add, "once")
        await worker.open((key, attempt, "done"))

    async def schedule(self):
        self.items.append(attempt := current_parent().retriers[-1].attempt)
        TASKS.add(task := asyncio.create_task(add_later(attempt)))
        task.add_done_callback(TASKS.discard)
        await worker.hold(key)

    call = start(quick[caller].run(schedule))
    await worker.until(key, "start"), await worker.until((key, 0), "start")
    cut_links(quick, caller)
    await worker.until(key, "start", 2)
    await worker.open(key)
    await call
    await worker.open((key, 1))
    await worker.hold((key, 1, "done"))
    answers = inside_host(quick, target).server.answers
    await until(lambda: not answers._new)
    await worker.open((key, 0))
    await worker.hold((key, 0, "done"))
    assert await quick[target].read() == ["once"]


async def test_a_chain_of_calls_that_may_all_be_repeated_has_a_limit(schedulers, monkeypatch, caplog):
    monkeypatch.setattr("asyncdag._keyed.call_base._MAX_RETRIERS", 5)
    await schedulers["a"].tick(50, is_early=True)
    await until(lambda: "is nested in over 5 calls that may be repeated" in caplog.text)
    assert await schedulers["a"].read() == [1, 2, 3, 4, 5, 6]
