"""The keyed actor that most of these tests use, and ways to reach its hosts from outside."""

import contextlib
import inspect
import unittest.mock

from support import Boom

import asyncdag
from asyncdag._durable.history_writer import HistoryWriter
from asyncdag._keyed.protocol import NAMESPACE, form_of


class Cell(asyncdag.Actor):
    def __init__(self):
        self.items = []

    async def add(self, item, *after):
        self.items.append(item)
        return len(self.items)

    def read(self, *after):
        return self.items

    async def add_and_fail(self, item):
        self.items.append(item)
        raise Boom(item)

    async def add_and_hold(self, item, worker, gate):
        self.items.append(item)
        await worker.hold(gate)
        return len(self.items)

    async def run(self, function, *args):
        """Run `function` as if it were a method."""
        result = function(self, *args)
        return await result if inspect.iscoroutine(result) else result

    async def generate(self, function, *args):
        async with contextlib.aclosing(function(self, *args)) as items:
            async for item in items:
                yield item

    def each(self, items):
        yield from items

    def add_each(self, items):
        for item in items:
            self.items.append(item)
            yield item


def number_of_host(actors, key):
    return actors._directory.layout.host_of(form_of(key))


def name_of_host(actors, key):
    return actors._directory.identity.host_name(number_of_host(actors, key))


def host_of(actors, key):
    return asyncdag.get_actor(name_of_host(actors, key), NAMESPACE)


def kill_host(actors, key, restart=True):
    asyncdag.kill(host_of(actors, key), restart=restart)


def key_on(actors, number):
    return next(key for key in range(1000) if number_of_host(actors, key) == number)


def loop_of_host(actors, key):
    """Return the resources of a host's loop, which only the local backend has in this process."""
    return host_of(actors, key)._target.ref._actor.incarnation.process.loops[None].resources


def cut_links(cells, key):
    for link in list(loop_of_host(cells, key).hub.accepted.values()):
        link.pipe.cut()


def inside_host(actors, key):
    return loop_of_host(actors, key).actor.instance._host


def losing_outcomes():
    """In this block durable runs store no step's outcome, as if their process died just before each."""
    append = HistoryWriter.append

    def unless_an_outcome(writer, kind, *args, **kwargs):
        return None if kind == "result" else append(writer, kind, *args, **kwargs)

    return unittest.mock.patch.object(HistoryWriter, "append", unless_an_outcome)
