"""One chaos run: concurrent executions, faults spread evenly among them, and a count of what is left."""

import asyncio
import collections
import contextlib
import itertools
import pprint
import random

import asyncdag
from asyncdag._state import retriers
from asyncdag._worker import actor_loop

from . import interrupts, probes
from .actors import Shard, Stage
from .workloads import RANKS, Workloads

CLIENTS = 6
HANG_SECONDS = 60
DIRECT = 2
"""How many partitions the direct call of the mesh keeps on a rank, at most."""
BLOCK_SECONDS = (0.01, 0.03, 0.1, 0.3, 1.5)
"""The longest outlasts a heartbeat, and the patience of a node that has only some of its inputs."""
LEASE_SECONDS = max(retriers._LEASE_SECONDS, actor_loop._GRACE_SECONDS)
"""How long other processes keep the ledgers and cached outputs of a graph with retries whose caller was killed."""


class Hang(Exception):
    pass


class Chaos:
    def __init__(self, seed, executions, *, kills, cuts, interrupts, blocks, changes, ranks):
        self.seed = seed
        self.executions = executions
        self.workers = {name: Stage.remote(name) for name in ("a", "b", "c")}
        self.mesh = asyncdag.mesh(Shard, RANKS).remote()
        self.work = Workloads(list(self.workers.values()), self.mesh)
        self.faults = collections.Counter()
        self._random = random.Random(seed)
        faults = [self._kill] * kills + [self._cut] * cuts + [self._interrupt] * interrupts + [self._block] * blocks
        faults += [self._change] * changes + [self._harm_a_rank] * ranks
        self._schedule = self._random.sample(faults, len(faults))
        victims = [*self.workers, "the state actor", "the state actor"]
        self._victims = itertools.cycle(self._random.sample(victims, len(victims)))  # so that five kills reach them all
        self._interrupts = itertools.count()
        self._harms = itertools.cycle(itertools.product(["kills", "cut links", "blocked loops"], range(RANKS)))
        self._progress = asyncio.Event()

    async def run(self):
        await self._calm()
        self.actors = {**self.workers, "the state actor": probes.state_actor()}
        self.places = {**self.actors, "the driver": None}
        before = await self._baseline()
        self.work.outcomes.clear()
        self.work.started = self.work.effects = 0
        self.work.cancels = True
        async with self.work.compiled(), asyncio.TaskGroup() as tasks:
            havoc = tasks.create_task(self._havoc())
            for client in range(CLIENTS):
                tasks.create_task(self._client(random.Random(f"{self.seed}/{client}"), havoc))
        self.started, self.effects, self.outcomes = self.work.started, self.work.effects, self.work.outcomes.copy()
        self.work.expect("executions that ended", self.outcomes.total(), self.started)
        spread = {number: count for number, count in self.work.interrupted.items() if count > 1}
        self.work.expect("interrupts that failed several executions", spread, {})
        await self._calm()
        await self._check_leftovers(before)

    async def _calm(self):
        """Run one round of each kind, with no faults."""
        self.work.cancels = False
        async with asyncio.timeout(HANG_SECONDS), self.work.compiled():
            for round in self.work.rounds:
                await round(random.Random(self.seed))

    async def _client(self, random, havoc):
        while self.work.started < self.executions or not havoc.done():
            round = random.choice(self.work.rounds)
            task = asyncio.create_task(round(random))
            if not (await asyncio.wait([task], timeout=HANG_SECONDS))[0]:
                await self._explain_hang(f"A round of {round.__name__} did not end in {HANG_SECONDS} s.")
            task.result()
            self._progress.set()

    async def _explain_hang(self, what):
        waits = {name: await probes.inside(place, probes.whereabouts) for name, place in self.places.items()}
        raise Hang(f"{what}\n{pprint.pformat(waits, width=160)}")

    async def _havoc(self):
        random, self._changing = self._random, asyncio.ensure_future(asyncio.sleep(0))
        for number, fault in enumerate(self._schedule):
            while self.work.started < self.executions * (number + 0.5) / len(self._schedule):
                self._progress.clear()
                await self._progress.wait()
            await asyncio.sleep(random.random() * 0.01)  # so as not to strike only between rounds
            await fault(random)
        await self._changing

    async def _kill(self, random):
        name = next(self._victims)
        with self.work.harming():
            await probes.kill_9(self.actors[name])
        self.faults["kills of a worker" if name in self.workers else "kills of the state actor"] += 1

    async def _cut(self, random):
        place, choice = random.choice([*self.places.values()]), random.choice([None, *range(24)])
        with self.work.harming():
            self.faults["cut links"] += await probes.inside(place, probes.cut_links, choice)

    async def _interrupt(self, random):
        """Take the points and the processes in turn, so that even a short run tries each pair."""
        number = next(self._interrupts)
        pairs = list(itertools.product([*self.workers, "the driver"], interrupts.POINTS))
        name, point = pairs[number % len(pairs)]
        work = interrupts.interrupt_a_send, number, point, random.randrange(4)
        with self.work.harming():
            has_struck = await probes.inside(self.places[name], *work)
        if not has_struck:
            await self._explain_hang(f"No send of {name} could be interrupted while {point}.")
        self.faults["interrupted sends"] += 1

    async def _block(self, random):
        place = random.choice([*self.places.values()])
        await probes.inside(place, probes.block_loop, random.randrange(2), random.choice(BLOCK_SECONDS))
        self.faults["blocked loops"] += 1

    async def _harm_a_rank(self, random):
        harm, rank = next(self._harms)
        work = {
            "kills": (probes.die,),
            "cut links": (probes.cut_links, random.choice([None, *range(4)])),
            "blocked loops": (probes.block_loop, 0, random.choice(BLOCK_SECONDS)),
        }
        await probes.inside_rank(self.mesh, rank, *work[harm])
        self.faults[f"{harm} in the mesh"] += 1

    async def _change(self, random):
        """Add a worker to the pool, or remove one. The other faults go on meanwhile."""
        await self._changing
        replicas, worker = asyncdag.replicas(self.work.pool), random.choice([*self.workers.values()])
        if list(replicas) == [worker]:
            worker = next(other for other in self.workers.values() if other != worker)
        change = replicas.remove(worker) if worker in list(replicas) else replicas.add(worker)
        self._changing = asyncio.ensure_future(asyncio.wait_for(change, HANG_SECONDS))
        self.faults["changes of a pool's members"] += 1

    async def _baseline(self):
        """Count tasks and descriptors once every link has been cut, and each process has seen that."""
        for place in self.places.values():
            await probes.inside(place, probes.cut_links)
        counts, earlier = await self._count(probes.resources), None
        while counts != earlier:
            counts, earlier = await self._count(probes.resources), counts
        return counts

    async def _count(self, probe):
        counts = {name: await probes.inside(place, probe) for name, place in self.places.items()}
        return {f"{what} in {name}": count for name, found in counts.items() for what, count in found.items()}

    async def _check_leftovers(self, before):
        async def held():
            counts = await self._count(probes.holdings)
            for rank in range(RANKS):
                found = await probes.inside_rank(self.mesh, rank, probes.holdings) or {}
                counts |= {f"{what} in rank {rank}": n for what, n in found.items() if what != "graphs" or n > DIRECT}
            counts.pop("graphs in a", None)  # `delegate` calls it directly, and a handle keeps its plan there
            return counts

        async def grown():
            return {what: n - before[what] for what, n in (await self._baseline()).items() if n > before[what]}

        for leftovers, seconds in ((held, LEASE_SECONDS + 10), (grown, 10)):

            async def is_empty(leftovers=leftovers):
                return not await leftovers()

            with contextlib.suppress(TimeoutError):
                await probes.eventually(is_empty, seconds)
            self.work.expect("left over", await leftovers(), {})
