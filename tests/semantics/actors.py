"""The actors that run random programs."""

import asyncio
import collections
import secrets
from dataclasses import dataclass

from support import Boom, Flaky

import asyncdag

from .values import Ledger, Mark, combine, marks_in, result_of, ruin


class Forgotten(Exception):
    """A replica lacks the note that an earlier node left. The arguments are that node and the replica's name."""


@dataclass(frozen=True)
class Visit:
    """One run of a node."""

    step_id: str
    actor: str
    incarnation: str


class Witness(asyncdag.Actor):
    """Never dies, so it can count the runs of each node, and hold a program at a point while a fault strikes."""

    def __init__(self):
        self.visits = collections.defaultdict(lambda: collections.defaultdict(list))
        self.events = collections.defaultdict(lambda: collections.defaultdict(asyncio.Event))

    async def visit(self, token, label, visit):
        self.visits[token][label].append(visit)
        return len(self.visits[token][label])

    async def pass_through(self, token, point):
        self.events[token]["reached", point].set()
        await self.events[token]["open", point].wait()

    async def until_reached(self, token, point):
        await self.events[token]["reached", point].wait()

    async def open(self, token, point):
        self.events[token]["open", point].set()

    async def take_visits(self, token):
        self.events.pop(token, None)
        return dict(self.visits.pop(token, {}))


async def write(label, mark=None):
    """Have an effect. The answer tells how often it has happened, so a repeat changes the program's value."""
    ledger = await asyncdag.current_state().create("ledger", Ledger, exist_ok=True)
    return Mark(await ledger.write(label, mark))


class Performer(asyncdag.Actor, concurrency_groups={"side": 100}, max_restarts=-1):
    """Runs the steps. A `token` is a pair: a name for the whole trial, and the number of the execution in it."""

    def __init__(self, name, witness, helper=None):
        self.name, self.witness, self.helper = name, witness, helper
        self.incarnation = secrets.token_hex(4)
        self.notes = set()

    async def which_incarnation(self):
        return self.incarnation

    async def perform(self, token, step, *inputs):
        runs, mark = await self._work(token, step, inputs)
        await self._finish(token, step, runs)
        return result_of(step, mark)

    async def produce(self, token, step, *inputs):
        runs, mark = await self._work(token, step, inputs)
        first, second = result_of(step, mark)
        yield first
        await self._finish(token, step, runs)
        yield second

    async def descend(self, token, step, forms):
        """Go through the levels of a nested call, and have an effect at the bottom."""
        if not forms:
            runs = await self._visit(token, (step.name, "nested"))
            answer = await write((step.name, "nested"))
            if runs <= step.nest.flakes:
                raise Flaky(step.name)
            return answer
        (form, retries), *inner = forms
        descend = (self.helper or asyncdag.current().actor).descend
        if form == "direct":
            return await descend(token, step, inner)

        def fixed():
            return descend.bind(token, step, inner)

        async def awaiting():
            return await fixed()

        async with asyncdag.compile(fixed if form == "fixed" else awaiting, retries=retries, retry_on=Flaky) as graph:
            return await graph.execute()

    async def _work(self, token, step, inputs):
        runs = 1 if step.is_quiet else await self._visit(token, step.name)
        await self._meet(token, step.fault_before, ("before", step.name))
        inputs = [[item async for item in value] if hasattr(value, "__aiter__") else value for value in inputs]
        marks = marks_in(inputs)
        if not step.readonly:
            ruin(inputs)
        if step.stores:
            self.notes.add((token, step.name))
        if step.recalls is not None and (token, step.recalls) not in self.notes:
            raise Forgotten(step.recalls, self.name)
        if step.effect:
            marks.append(await write(step.name, combine(step.name, marks) if step.effect == "inputs" else None))
        if step.nest:
            marks.append(await self.descend(token, step, step.nest.forms))
        return runs, combine(step.name, marks, secrets.randbelow(10**6) if step.draws else None)

    async def _finish(self, token, step, runs):
        await self._meet(token, step.fault_after, ("after", step.name))
        if runs <= step.flakes:
            raise Flaky(step.name)
        if step.fails:
            raise Boom(step.name)

    async def _visit(self, token, label):
        return await self.witness.visit(token, label, Visit(asyncdag.current().step, self.name, self.incarnation))

    async def _meet(self, token, fault, point):
        if fault and token[1] == 0:
            await self.witness.pass_through(token, point)
