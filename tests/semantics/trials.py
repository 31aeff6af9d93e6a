"""Runs a random program on actors, strikes with its faults, and gathers what happened."""

import asyncio
import contextlib
import itertools
import uuid
from dataclasses import dataclass

from support import Flaky

import asyncdag

from .actors import Performer, Witness
from .interpreters import Outcome, as_awaiting, as_fixed
from .programs import REPLICAS, Program
from .values import Ledger

HANG_SECONDS = 40


class Hang(Exception):
    pass


@dataclass
class Report:
    """What happened to one execution."""

    program: Program
    awaits: bool
    outcome: Outcome
    visits: dict
    """The runs of each step that reports them."""
    ended_incarnations: list


class Cast:
    """The actors, which serve one trial after another."""

    def __init__(self):
        self.witness = Witness.remote()
        self.actors = {"helper": Performer.remote("helper", self.witness)}
        self.actors |= {name: self.recruit(name) for name in ("a", "b", *REPLICAS, "spare")}
        self.pool = None

    def recruit(self, name):
        return Performer.remote(name, self.witness, self.actors["helper"])

    def handle(self, place):
        return self.actors.get(place.removesuffix(".side"), self.pool)

    async def prepare(self):
        """Wait until every actor serves, and make a pool that knows nothing of earlier trials."""
        await asyncio.gather(*[actor.which_incarnation() for actor in self.actors.values()])
        self.pool = asyncdag.pool(self.actors[name] for name in REPLICAS)


class Saboteur:
    """Carries out a trial's faults, one at a time, as the first execution reaches them."""

    def __init__(self, cast, token):
        self.cast, self.token = cast, token
        self.replicas = asyncdag.replicas(cast.pool)
        self.ended_incarnations = []
        self._gone = set()
        self._lock = asyncio.Lock()
        self._tasks = asyncio.TaskGroup()

    @contextlib.asynccontextmanager
    async def lying_in_wait(self, faults):
        async with self._tasks:
            watchers = [self._tasks.create_task(self._watch(point, fault)) for point, fault in faults]
            yield
            for watcher in watchers:
                watcher.cancel()
        for name in self._gone:
            self.cast.actors[name] = self.cast.recruit(name)
        for replica in self.replicas:
            if replica not in self.cast.actors.values():
                asyncdag.kill(replica)

    async def _watch(self, point, fault):
        await self.cast.witness.until_reached(self.token, point)
        self._tasks.create_task(self._strike(point, fault))

    async def _strike(self, point, fault):
        async with self._lock:
            if fault.action == "add":
                await self._add()
            elif fault.action == "remove":
                await self._begin(self.replicas.remove(self.cast.actors[fault.victim]))
            elif fault.action == "replace":
                await self._replace()
            elif fault.victim not in self._gone:
                await self._kill(point, fault)
        await self.cast.witness.open(self.token, point)

    async def _add(self):
        if not self._gone >= set(REPLICAS):
            await self.replicas.add(self.cast.actors["spare"])

    async def _begin(self, change):
        """Start a change that ends only after the executions, and wait until the pool shows it."""
        task = self._tasks.create_task(change)
        while not task.done() and all(row.state != "draining" for row in await self.replicas.statistics()):
            await asyncio.sleep(0.001)

    async def _replace(self):
        self._gone |= {name for name, actor in self.cast.actors.items() if actor in list(self.replicas)}
        numbers = itertools.count()
        await self._begin(self.replicas.replace(lambda: self.cast.recruit(f"new{next(numbers)}")))

    async def _kill(self, point, fault):
        victim, restarts = self.cast.actors[fault.victim], fault.action == "crash"
        incarnation = await victim.which_incarnation()
        self.ended_incarnations.append(incarnation)
        asyncdag.kill(victim, restart=restarts)
        if not restarts:
            self._gone.add(fault.victim)
        if not fault.is_noticed:
            await self.cast.witness.open(self.token, point)
        with contextlib.suppress(asyncdag.ActorDiedError):
            while await victim.which_incarnation() == incarnation:
                pass


async def run_trial(cast, program, *, awaits):
    """Return a report for each of the program's executions."""
    await cast.prepare()
    name = uuid.uuid4().hex
    tokens = [(name, number) for number in range(program.executions)]
    outcomes = [Outcome() for _ in tokens]
    function = as_awaiting(program, cast, outcomes) if awaits else as_fixed(program, cast)
    # The helper's death reaches a node as an exception of the call that the node made.
    retry_on = (Flaky, asyncdag.ActorDiedError) if any(step.nest for step in program.steps) else Flaky
    saboteur = Saboteur(cast, tokens[0])
    async with (
        asyncio.timeout(2 * HANG_SECONDS),
        asyncdag.compile(function, retries=program.retries, retry_on=retry_on) as graph,
        saboteur.lying_in_wait(program.faults()),
    ):
        await asyncio.gather(*[_execute(graph, program, *pair) for pair in zip(tokens, outcomes, strict=True)])
    return [
        Report(program, awaits, outcome, await cast.witness.take_visits(token), saboteur.ended_incarnations)
        for token, outcome in zip(tokens, outcomes, strict=True)
    ]


async def _execute(graph, program, token, outcome):
    async with contextlib.AsyncExitStack() as stack:
        if program.shares_scope:
            state = await stack.enter_async_context(asyncdag.open_state())
            ledger = await state.create("ledger", Ledger)
        execution = asyncio.ensure_future(graph.execute(token, program.user))
        stack.callback(execution.cancel)
        await asyncio.wait([execution], timeout=HANG_SECONDS)
        if not execution.done():
            outcome.error = Hang(str(await graph.pending()))
        elif execution.exception():
            outcome.error = execution.exception()
        else:
            outcome.value = execution.result()
        if program.shares_scope:
            outcome.effects = await ledger.read()
