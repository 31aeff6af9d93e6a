"""One seed's run: random graphs on random actors, with executions, cancellations and faults."""

import asyncio
import collections
import functools

import asyncdag
from asyncdag._wire.messages import (
    Ack,
    Cancel,
    Connect,
    Drained,
    End,
    Failed,
    Install,
    Item,
    Leave,
    PeerLost,
    Put,
    Ready,
)

from .invariants import CreditAudit, check_all_is_freed, check_nothing_is_left
from .plans import GROUPS, RETURNED, Flaky, Ledger, RandomGraph, Simulated
from .world import World

AMPLE_RETRIES = 1000
TRIGGERS = (Put, Put, Put, Item, End, Ack, Leave, Leave, Install, Connect, Ready, Cancel, Drained, Failed, PeerLost)
COUNTS = (1, 1, 2, 3, 5, 8, 13, 21, 34)


class Faults:
    """Each strikes as the n-th message of some type leaves, so that rare messages are lost as often as common ones."""

    def __init__(self, world, count):
        random = world.random
        self.cuts = self.deaths = self.final_deaths = 0
        self._world = world
        self._seen = collections.Counter()
        self._due = {(random.choice(TRIGGERS), random.choice(COUNTS)) for _ in range(count)}
        world.watchers.append(self._watch)

    def _watch(self, link, message):
        self._seen[type(message)] += 1
        if (type(message), self._seen[type(message)]) in self._due:
            if delay := self._world.random.choice((0, 0, 1e-6, 0.001, 0.01)):
                self._world.loop.call_later(delay, self._strike, link)
            else:
                self.cuts += 1
                link.cut(lose_all=True)

    def _strike(self, link):
        random = self._world.random
        incarnation = random.choice((link.hub.incarnation, link.far.hub.incarnation, None))
        if incarnation is None:
            self.cuts += 1
            link.cut()
        else:
            self.deaths += 1
            self.final_deaths += not incarnation.actor.restarts
            if incarnation.serves and random.random() < 0.3:
                incarnation.stop()
            else:
                incarnation.actor.kill()


class Scenario:
    def __init__(self, seed):
        self.world = world = World(seed)
        self.random = random = world.random
        self.ledger = Ledger(flakiness=random.choice((0, 0, 0.02)))
        self.faults = Faults(world, random.choice((0, 2, 4, 8)))
        self.sequential = random.random() < 0.15
        self.retries = 0 if self.sequential else random.choice((0, 0, 1, AMPLE_RETRIES))
        self.outcomes = collections.Counter()
        self._closed = []

    def run(self):
        self.world.run(self._main)
        return self.outcomes

    async def _main(self):
        world, random = self.world, self.random
        audit = CreditAudit(world)
        targets = [self._new_target() for _ in range(random.randint(1, 3))]
        plans = [RandomGraph(random, targets, self.sequential) for _ in range(1 if self.sequential else 2)]
        graphs = []
        await asyncio.gather(*[self._use(plan, graphs) for plan in plans[: random.randint(1, 2)]])
        await world.come_to_rest()
        assert not audit.overdrafts
        self._check_runs()
        check_nothing_is_left(world, graphs)
        for graph in graphs:
            await graph.aclose()
        await world.come_to_rest()
        check_all_is_freed(world)

    def _new_target(self):
        random, make = self.random, functools.partial(Simulated, self.world, self.ledger)
        limits = {group: random.choice((1, 2, 100)) for group in GROUPS}
        count = 1 if self.sequential else random.choice((1, 1, 2, 3))
        handles = [self.world.add_actor(make, limits, restarts=random.random() < 0.8).handle for _ in range(count)]
        return handles[0] if count == 1 else asyncdag.pool(handles)

    async def _use(self, plan, graphs):
        random = self.random
        options = {"sequential": self.sequential, "retries": self.retries, "retry_on": Flaky}
        try:
            graph = await asyncdag.compile(plan.describe, max_in_flight=random.choice((1, 3, 100, 100)), **options)
        except asyncdag.Error as error:
            self._check_cause(error)
            return
        graphs.append(graph)
        pace = random.choice((0, 0.01, 0.3))
        async with asyncio.TaskGroup() as tasks:
            for number in range(random.choice((1, 4, 8, 16))):
                value = str(number).ljust(random.choice((8, 3000, 10_000)), ".")
                task = tasks.create_task(self._execute(graph, plan, value))
                if random.random() < 0.15:
                    self.world.loop.call_later(random.choice((0, 0.002, 0.02, 0.2, 2)), task.cancel)
                await asyncio.sleep(pace * random.random())
            if random.random() < 0.1:
                await self.world.delay()
                self._closed.append(graph)
                await graph.aclose()

    async def _execute(self, graph, plan, value):
        expected, items = plan.expected(value), []
        try:
            if plan.streams:
                await self._read(graph.stream(value), expected, items)
            else:
                result = await graph.execute(value)
                assert result == expected or self._is_returned(result)
        except asyncio.CancelledError:
            assert asyncio.current_task().cancelling(), "it was cancelled by the library"
            self.outcomes["cancelled"] += 1
            raise
        except asyncdag.GraphClosedError:
            assert graph in self._closed
            self.outcomes["closed"] += 1
        except (asyncdag.Error, Flaky) as error:
            self._check_cause(error)
            assert self.retries < AMPLE_RETRIES or items or self.faults.final_deaths, "it should have been retried"
            self.outcomes[type(error).__name__] += 1
        else:
            self.outcomes["right"] += 1

    async def _read(self, stream, expected, items):
        wanted = self.random.choice((None, None, 1))
        async with stream:
            async for item in stream:
                if self._is_returned(item):
                    return
                items.append(item)
                assert items == expected[: len(items)]
                if len(items) == wanted:
                    return
                await self.world.delay()
        assert items == expected

    def _is_returned(self, value):
        return value == RETURNED and self.ledger.flakiness

    def _check_cause(self, error):
        faults = self.faults
        causes = {
            Flaky: self.ledger.flakiness,
            asyncdag.ActorDiedError: faults.deaths,
            asyncdag.LinkLostError: faults.cuts,
        }
        if not causes.get(type(error)):
            raise AssertionError("nothing that happened explains this error") from error

    def _check_runs(self):
        runs = self.ledger.runs
        assert set(runs.values()) <= {1}, "a node ran twice in one attempt"
        assert self.retries or not any(attempt for _, attempt, _ in runs), "there was a retry"
        if self.sequential and not self.faults.cuts + self.faults.deaths:
            assert all(order == sorted(order) for order in self.ledger.order.values())
