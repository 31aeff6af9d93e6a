"""The death of the state actor, and the journal that brings it back."""

import asyncio
import os
import threading
import uuid
from typing import ClassVar

import numpy as np
import pytest
import ray
from chaos.probes import all_ports, eventually, holdings, inside, journal_owner, kill_9, state_actor
from support import Boom, Counter, Flaky, settle, start

import asyncdag
from asyncdag._api.handles import Handle
from asyncdag._state import client
from asyncdag._state.journal import CALLED, CREATED
from asyncdag._state.owner import Owner
from asyncdag._state.server import StateServer
from asyncdag._transport import service
from asyncdag._transport.hub import current_hub
from asyncdag._wire import messages
from asyncdag._wire.payloads import size_of
from asyncdag._wire.values import encode


class Box:
    def __init__(self, value=None):
        self.value = value

    def swap(self, value):
        self.value, value = value, self.value
        return value


class Awaiting(Counter):
    async def idle(self):
        await asyncio.Event().wait()


class Locked(Counter):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class Fickle(Counter):
    pids: ClassVar = []

    def add(self, amount=1):
        self.pids.append(os.getpid())


class Raffle:
    """Its methods answer nothing, so only its contents can show that a replay went another way."""

    def __init__(self):
        self.names, self.drawn, self.ballast = set(), [], np.arange(100_000)

    def enter(self, name):
        self.names.add(name)
        self.ballast[len(self.names)] += 1

    def draw(self):
        self.drawn.append(self.names.pop())

    def stamp(self):
        self.drawn.append((os.getpid(), uuid.uuid4()))

    def read(self):
        return self.names, self.drawn, int(self.ballast.sum())


class Deadly(Counter):
    def explode(self):
        os._exit(1)


def _refuse():
    raise OSError("no such device")


class Unreadable(Counter):
    def __reduce__(self):
        return _refuse, ()


def journal_of(state):
    return list(journal_owner().journal.scopes.get(state._scope.number, ()))


async def test_work_succeeds_when_the_state_actor_dies_and_spends_no_retry(a, b, key):
    async def locate(self, position):
        index = await asyncdag.current_state().create("rows", asyncdag.IncrementalIndex, exist_ok=True)
        if position == 1:
            await self.hold(key)
        return await index.offset(position, 10 + position), asyncdag.current().attempt

    pool = asyncdag.pool([a, b])
    async with asyncdag.compile(lambda position: pool.run.bind(locate, position)) as graph, asyncdag.open_state():
        executions = [start(graph.execute(position)) for position in range(5)]
        await executions[0]
        await settle(a, b)
        await kill_9(state_actor())
        await asyncio.gather(a.open(key), b.open(key))
        assert await asyncio.gather(*executions) == [(0, 0), (10, 0), (21, 0), (33, 0), (46, 0)]


async def test_state_comes_back_from_a_snapshot_and_the_log_after_it_each_time():
    array = np.arange(100_000)
    async with asyncdag.open_state() as state:
        counter = await state.create("counter", Counter)
        gone = await state.create("gone", Counter)
        large = await state.create("large", Box, (array, ray.put("referred to")))
        await asyncio.gather(*(counter.add() for _ in range(5000)))
        await state.destroy("gone")
        await counter.add()
        kinds = [record[0] for record in journal_of(state)]
        assert kinds[0] == CREATED and 0 < kinds.count(CALLED) < 5000
        for total in (5002, 5003):
            await kill_9(state_actor())
            assert await counter.add() == total
        kept, reference = await large.swap(None)
        assert np.array_equal(kept, array) and await reference == "referred to"
        for call in (gone.read(), state.get("gone")):
            with pytest.raises(KeyError):
                await call


async def test_what_an_object_has_computed_with_hash_holds_in_the_next_incarnation():
    class Hashes(list):
        def add(self, word):
            self.append(hash(word))
            return len(set(self))

    async with asyncdag.open_state() as state:
        hashes = await state.create("hashes", Hashes)
        assert await hashes.add("word") == 1
        await kill_9(state_actor())
        assert await hashes.add("word") == 1


async def test_a_retried_node_gets_its_recorded_answers_from_a_restarted_state_actor(a, key):
    async def work(self):
        counter = await asyncdag.current_state().create("counter", Counter)
        answers = [await counter.add(1), await counter.add(10)]
        if asyncdag.current().attempt == 0:
            await self.hold(key)
            raise Flaky
        return [*answers, await counter.add(100)]

    async with asyncdag.compile(lambda: a.run.bind(work), retries=1, retry_on=Flaky) as graph:
        execution = start(graph.execute())
        await a.until(key, "start")
        await kill_9(state_actor())
        await a.open(key)
        assert await execution == [1, 11, 111]


@pytest.mark.parametrize("journalled", [False, True])
async def test_a_call_in_flight_at_the_death_takes_effect_once(monkeypatch, journalled):
    arrived = threading.Event()
    on_append = Owner.handlers[messages.Append]

    class Mute:
        def send_now(self, message):
            pass

    def intercept(owner, link, message):
        if journalled:
            on_append(owner, Mute(), message)
        arrived.set()

    async with asyncdag.open_state() as state:
        counter = await state.create("counter", Counter)
        with monkeypatch.context() as patch:
            patch.setitem(Owner.handlers, messages.Append, intercept)
            call = start(counter.add())
            await asyncio.to_thread(arrived.wait, 30)
            # The call has run, but this incarnation cannot answer until the journal confirms that it has the call.
            assert (await inside(state_actor(), holdings))["state calls"] == 1 and not call.done()
            await kill_9(state_actor())
        assert await call == await counter.read() == 1


async def test_an_incarnation_that_the_journal_has_left_is_fenced_off(monkeypatch):
    def leave(owner):
        link = owner._link
        del link.on_lost[owner]
        link.close()

    async with asyncdag.open_state() as state:
        counter = await state.create("counter", Counter)
        await counter.add()
        owner, old = journal_owner(), state_actor()
        service.post(service.loop(), leave, owner)
        await eventually(lambda: not owner._link.open)
        calls = [start(counter.add()), start(counter.read())]

        async def has_run_them():
            return "state calls" in await inside(old, holdings)

        await eventually(has_run_them)
        assert not any(call.done() for call in calls)
        await kill_9(old)
        service.post(service.loop(), owner._connect)
        assert await asyncio.gather(*calls) == [2, 2]


async def counters_here():
    """In a state actor: the value of each counter that this incarnation has."""
    (server,) = [port for port in all_ports() if isinstance(port, StateServer)]
    objects = [remote for scope in list(server._scopes.values()) for remote in scope.data.objects.values()]
    return [remote.instance.value for remote in objects if remote.name == "fenced"]


@pytest.fixture
def move_journal(monkeypatch):
    """Start a second incarnation of the state actor and give it the journal, as if the first were presumed dead."""
    incarnations = []

    async def move(owner):
        monkeypatch.setattr(
            "asyncdag._state.owner.state_actor_name", lambda process: f"asyncdag-state-second-{process}"
        )
        incarnations.extend([owner.endpoint, owner._spawn()])
        monkeypatch.undo()
        owner.endpoint = incarnations[-1]
        owner._link.close()

    yield lambda: service.wait(service.spawn(move(journal_owner())))
    for incarnation in incarnations:  # the owner then starts one that others can find by its name
        asyncdag.kill(Handle(incarnation))


async def test_of_two_incarnations_at_once_only_the_one_with_the_journal_answers(move_journal):
    async with asyncdag.open_state() as state:
        counter = await state.create("fenced", Counter)
        assert await counter.add() == 1
        old, old_incarnation = state_actor(), journal_owner()._incarnation
        link = current_hub().dialled[old_incarnation, None]
        await move_journal()
        new = state_actor(f"second-{service.PROCESS}")

        # This loop still has its link to the old incarnation, which runs these calls.
        stale = [start(call) for call in (counter.add(10), counter.read(), state.get("fenced"), counter.reach(1))]
        failing = start(counter.fail())

        async def has_run_them():
            return await inside(old, counters_here) == [11] and "state calls" in await inside(old, holdings)

        await eventually(has_run_them)
        # Another loop finds the new incarnation, which knows nothing of them.
        assert await asyncio.to_thread(asyncio.run, counter.add(100)) == 101
        assert (await inside(old, counters_here), await inside(new, counters_here)) == ([11], [101])
        link.catch_up()
        assert link.open and not any(call.done() for call in (*stale, failing))

        link.pipe.cut()
        added, read, proxy, reached = await asyncio.gather(*stale)
        assert (added, read, reached, await proxy.read()) == (111, 111, 111, 111)
        with pytest.raises(Boom):
            await failing
        assert (await inside(old, counters_here), await inside(new, counters_here)) == ([11], [111])
        assert [record[2] for record in journal_of(state) if record[0] == CALLED].count("add") == 3


async def test_what_cannot_be_rebuilt_raises_recovery_failed_for_that_object_alone():
    flaws = {Awaiting: "async def", Locked: "does not pickle", Unreadable: "not unpickle", Fickle: "outside itself"}
    async with asyncdag.open_state() as state:
        objects = {cls: await state.create(cls.__name__, cls) for cls in (*flaws, Counter)}
        idle = start(objects[Awaiting].idle())
        await asyncio.gather(*(proxy.add() for proxy in objects.values()))
        await kill_9(state_actor())
        with pytest.raises(asyncdag.RecoveryFailed):
            await idle
        for cls, flaw in flaws.items():
            name = cls.__name__
            for call in (objects[cls].read(), state.get(name), state.create(name, cls, exist_ok=True)):
                with pytest.raises(asyncdag.RecoveryFailed, match=f"{name}.*{flaw}"):
                    await call
        assert await objects[Counter].add() == 2
        await state.destroy("Locked")
        assert await (await state.create("Locked", Locked)).read() == 0


async def test_an_object_comes_back_with_the_contents_that_it_had_under_another_hash_seed():
    vowels = set("aeiou")

    class ByValue(Raffle):
        kinds: ClassVar = {"vowels": set("aeiouy")}

        def sift(self, name):
            self.drawn.append((name in vowels, name in self.kinds["vowels"]))

    async with asyncdag.open_state() as state:
        raffle = await state.create("raffle", ByValue)
        await asyncio.gather(*(raffle.enter(f"name {number}") for number in range(100)))
        await asyncio.gather(raffle.stamp(), *(raffle.draw() for _ in range(10)))
        await asyncio.gather(raffle.enter("late"), raffle.sift("a"))
        assert [record[2] for record in journal_of(state) if record[0] == CALLED][-2:] == ["enter", "sift"]
        before = await raffle.read()
        await kill_9(state_actor())
        assert await raffle.read() == before


async def test_an_execution_is_recomputed_in_a_new_scope_only_if_it_has_its_own_and_a_retry(a, b, key):
    async def begin(self, name):
        self.board.note(key, name)
        return await (await asyncdag.current_state().create("counter", Awaiting)).add(5)

    async def finish(_):
        return await (await asyncdag.current_state().get("counter")).add(1)

    def pipeline(name):
        return b.apply.bind(finish, b.hold.bind(key, a.run.bind(begin, name)))

    async def in_a_block():
        async with asyncdag.open_state():
            return await retrying.execute("shared")

    async with asyncdag.compile(pipeline, retries=1) as retrying, asyncdag.compile(pipeline) as plain:
        recomputed, doomed = start(retrying.execute("own")), [start(plain.execute("plain")), start(in_a_block())]
        await b.until(key, "start", 3)
        await kill_9(state_actor())
        await b.open(key)
        assert await recomputed == 6
        for execution in doomed:
            with pytest.raises(asyncdag.RecoveryFailed):
                await execution
    assert sorted(await a.log(key)) == ["own", "own", "plain", "shared"]


async def test_what_happened_to_scopes_while_the_state_actor_was_down_holds_afterwards(a):
    async with asyncdag.open_state() as state:
        counter = await state.create("counter", Counter)
        meeting = start(counter.meet(1))
        async with asyncdag.open_state() as inner:
            closed = start(a.apply.remote(lambda proxy: proxy.reach(1), await inner.create("counter", Counter)))
            await settle(a)
            await kill_9(state_actor())
        with pytest.raises(Flaky):
            await a.throw(Flaky())
        with pytest.raises(asyncdag.BrokenStateError):
            await meeting
        with pytest.raises(KeyError):
            await closed

    async def is_empty():
        return "scopes" not in await inside(state_actor(), holdings)

    await eventually(is_empty)
    assert not journal_of(state) and not journal_of(inner)


async def test_a_call_that_ends_every_incarnation_of_the_state_actor_is_given_up(monkeypatch):
    monkeypatch.setattr(client, "_MAX_DEATHS", 2)
    async with asyncdag.open_state() as state:
        deadly = await state.create("deadly", Deadly, 7)
        with pytest.raises(asyncdag.RecoveryFailed, match=r"died 2 times while deadly\.explode"):
            await deadly.explode()
        assert await deadly.read() == 7


async def test_a_state_actor_that_was_killed_for_good_is_replaced(a):
    async with asyncdag.open_state() as state:
        counter = await state.create("counter", Counter)
        assert await a.apply(lambda: counter.add()) == 1
        asyncdag.kill(state_actor())
        assert sorted(await asyncio.gather(counter.add(), a.apply(lambda: counter.add()))) == [2, 3]


async def test_the_journal_is_kept_while_the_owners_loop_is_blocked(a):
    async with asyncdag.open_state() as state:
        counter = await state.create("counter", Counter)
        assert ray.get(a.apply.remote(lambda: counter.add()), timeout=30) == 1


async def test_the_journals_size_follows_the_live_state(a):
    async def add():
        return await (await asyncdag.current_state().get("counter")).add()

    def size():
        return size_of(encode(journal_of(state), True))

    async with asyncdag.compile(lambda _: a.apply.bind(add), retries=1) as graph, asyncdag.open_state() as state:
        counter = await state.create("counter", Counter)
        await state.create("large", Box, bytes(4_000_000))
        assert size() > 4_000_000
        await state.destroy("large")
        async for _ in graph.map(range(3000)):
            await counter.add()
        assert await counter.read() == 6000
        assert len(journal_of(state)) < 1500 and size() < 200_000
