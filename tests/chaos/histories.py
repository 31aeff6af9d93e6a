"""Records calls of keyed actors from any number of processes, and checks that they are linearizable.

A history is linearizable if each call can be given one instant between its start and its end, such that a plain
dictionary gives the same results in that order. A call without a result may have taken effect at any later instant, or
never. Keys are independent, so each is checked alone, by the search of Wing and Gong.
"""

import asyncio
import collections
import contextlib
import math
import pathlib
import time
import uuid
from typing import NamedTuple

import asyncdag

NOTHING = "-"


class Refused(Exception):
    pass


class Register(asyncdag.Actor):
    value = NOTHING

    async def swap(self, value):
        old = self.value
        await asyncio.sleep(0)  # Another call at the same key would get in here.
        self.value = value
        return old

    def get(self):
        return self.value

    def fail(self, value):
        self.value = value
        raise Refused


class History:
    """Appends a line to a file at the start of each call, and another when it has a result."""

    def __init__(self, path):
        self.path = path
        self.answered = 0

    def _write(self, call, *words):
        with open(self.path, "a") as file:
            file.write(" ".join(map(str, (call, time.monotonic_ns(), *words))) + "\n")

    async def call(self, registers, method, key):
        call = uuid.uuid4().hex[:12]
        self._write(call, key, method, call)
        result = None
        if method == "delete":
            await registers.delete(key)
        else:
            with contextlib.suppress(Refused):
                result = await getattr(registers[key], method)(*([] if method == "get" else [call]))
        self._write(call, result or NOTHING)
        self.answered += 1

    async def call_at_random(self, registers, chance, keys):
        (method,) = chance.choices(["swap", "get", "fail", "delete"], [10, 6, 1, 1])
        is_cancelled = method == "swap" and chance.random() < 0.1
        with contextlib.suppress(TimeoutError, asyncdag.ActorDiedError, asyncdag.LinkLostError):
            async with asyncio.timeout(chance.random() * 0.003 if is_cancelled else None):
                await self.call(registers, method, chance.randrange(keys))


class Call(NamedTuple):
    start: int
    method: str
    value: str
    end: float = math.inf
    result: str | None = None


def violations_in(path):
    calls, keys = {}, {}
    for line in pathlib.Path(path).read_text().splitlines():
        id, instant, *words = line.split()
        if id in calls:
            calls[id] = calls[id]._replace(end=int(instant), result=words[0])
        else:
            keys[id], calls[id] = words[0], Call(int(instant), *words[1:])
    seen, by_key = {call.result for call in calls.values()}, collections.defaultdict(list)
    for id, call in calls.items():
        # An unanswered call whose value nobody saw can be taken never to have happened.
        if call.result is not None or call.method == "delete" or (call.method == "swap" and call.value in seen):
            by_key[keys[id]].append(call)
    return [f"the calls of key {key} are not linearizable" for key in by_key if not _fits(key, sorted(by_key[key]))]


def _apply(dictionary, key, call):
    if call.method == "swap":
        result, dictionary[key] = dictionary.get(key, NOTHING), call.value
        return result
    if call.method == "delete":
        dictionary.pop(key, None)
    return dictionary.get(key, NOTHING) if call.method == "get" else NOTHING


def _fits(key, calls):
    """Search for an order. A state is how many calls have started, which of those are still to place, and the items."""
    pending, seen = [(0, frozenset(), ())], set()
    while pending:
        started, unplaced, items = pending.pop()
        first_end = min((call.end for call in unplaced), default=math.inf)
        while started < len(calls) and calls[started].start < first_end:
            unplaced, first_end = unplaced | {calls[started]}, min(first_end, calls[started].end)
            started += 1
        if first_end == math.inf:
            return True
        for call in unplaced:
            dictionary = dict(items)
            agrees = call.result in (_apply(dictionary, key, call), None)
            if agrees and (state := (started, unplaced - {call}, tuple(dictionary.items()))) not in seen:
                seen.add(state)
                pending.append(state)
    return False
