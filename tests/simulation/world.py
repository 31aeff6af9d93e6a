"""A cluster on one loop. All above the links and the backend is the library's own code."""

import asyncio
import contextlib
import contextvars
import functools
import itertools
import logging.handlers
import random
import sys
import types

import pytest

from asyncdag._api.handles import Handle
from asyncdag._api.inventory import Inventory
from asyncdag._engine.deployments.endpoint import Endpoint
from asyncdag._engine.scopes import Scopes
from asyncdag._interfaces import Gone, SessionStarter
from asyncdag._parts import parts
from asyncdag._plan.foreign import ForeignGraphs
from asyncdag._plan.specs import describe_class
from asyncdag._pool.registry import Pools
from asyncdag._runtime.resources import ActorIdentity, LoopResources
from asyncdag._transport.hub import Hubs
from asyncdag._transport.service import THREADS
from asyncdag._transport.sockets import dialler, poller
from asyncdag._wire import addresses, credit
from asyncdag._wire.addresses import LOOP_PORT, Address
from asyncdag._wire.values import Picklers, ValuePickler
from asyncdag._worker.actor_loop import ActorLoop
from asyncdag._worker.actor_process import locate

from .clock import VirtualLoop
from .network import DELAYS, MemoryHub, MemoryLink

EDGE_WINDOW = 4 * credit.MESSAGE_COST
STREAM_WINDOW = 1024
ITEM_COST = STREAM_WINDOW // 4
HANG_SECONDS = 3000


class Hang(AssertionError):
    pass


class Incarnation:
    """Stands for an actor's process."""

    def __init__(self, world, actor):
        self.actor = actor
        self.address = Address(f"incarnation{len(world.incarnations)}", "", 0, "", "", 0, b"", b"")
        self.over = False
        self.loops = {}
        self._stopping = None
        identity = ActorIdentity(actor.id, {}, actor.make())
        for group, limit in actor.spec().limits.items():
            hub = MemoryHub(world.loop, f"{self.address.incarnation}/{group}", self)
            hub.ports[LOOP_PORT] = self.loops[group] = ActorLoop(LoopResources(hub, identity, group, limit))
            world.hubs[hub.name] = hub
        world.incarnations[self.address.incarnation] = self

    def stop(self):
        """End in an orderly way, as when the backend moves an actor."""
        self._stopping = self._stopping or asyncio.create_task(self._stop())

    @property
    def is_stopping(self):
        return not self.serves

    @property
    def serves(self):
        return not self.over and self._stopping is None

    async def _stop(self):
        for loop in self.loops.values():
            loop.begin_stopping(())
        await asyncio.gather(*[loop.live(contextlib.nullcontext()) for loop in self.loops.values()])
        await asyncio.sleep(max(DELAYS))
        if not self.over:
            self.actor.kill()

    def end(self):
        self.over = True
        hubs = [loop.resources.hub for loop in self.loops.values()]
        for link in [link for hub in hubs for link in hub.links()]:
            link.cut()
        for hub in hubs:
            hub.close()


class SimulatedActor:
    """Stands for the backend's reference to an actor."""

    def __init__(self, world, make, limits, restarts):
        self.id = f"actor{len(world.actors)}"
        self.make = make
        self.restarts = restarts
        self._world = world
        self._spec = describe_class(make.func, limits, restarts)
        self.endpoint = Endpoint(self)
        self.handle = Handle(self.endpoint)
        self.incarnation = Incarnation(world, self)

    def spec(self):
        return self._spec

    def kill(self):
        if not self.incarnation.over:
            self.incarnation.end()
            if self.restarts:
                self._world.loop.call_later(self._world.random.choice((0, 0.01, 1)), self._restart)

    def _restart(self):
        self.incarnation = Incarnation(self._world, self)

    async def why_unplaced(self):
        return ""

    async def ask(self, function, *args, patient=False):
        await self._world.delay()
        while self.incarnation.over and patient and self.restarts:
            await self._world.delay()
        if self.incarnation.over:
            raise Gone
        incarnation = self.incarnation
        if function is locate:
            answer = incarnation.address if incarnation.serves else None, False, None
        else:
            answer = await function(incarnation, *args)
        await self._world.delay()
        return answer


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.loop = VirtualLoop()
        self.context = contextvars.Context()
        self.actors, self.incarnations, self.hubs = [], {}, {}
        self.caller = None
        self.watchers = []
        """Each is called with the link and the message, whenever one leaves."""
        self._connections = itertools.count()

    def add_actor(self, make, limits, restarts=False):
        self.actors.append(SimulatedActor(self, make, limits, restarts))
        return self.actors[-1]

    def on_message(self, link, message):
        for watcher in self.watchers:
            watcher(link, message)

    def live_loops(self):
        return [
            loop
            for incarnation in self.incarnations.values()
            if not incarnation.over
            for loop in incarnation.loops.values()
        ]

    async def delay(self):
        await asyncio.sleep(self.random.choice(DELAYS))

    async def come_to_rest(self):
        """Let every delay and every period of grace run out. It takes no real time."""
        await asyncio.sleep(200)

    async def _dial(self, address, group, name):
        await self.delay()
        if self.incarnations[address.incarnation].over:
            raise Gone
        if not name:  # only to see whether it answers
            return types.SimpleNamespace(close=lambda: None)
        far_hub = self.hubs[f"{address.incarnation}/{group}"]
        near, far = MemoryLink(self.hubs[name], far_hub.name, address, self), MemoryLink(far_hub, name, None, self)
        near.far, far.far = far, near
        near.id = far.id = str(next(self._connections))
        far_hub.accept(far)
        return near

    async def _dial_once(self, address, group, name):
        try:
            return await self._dial(address, group, name)
        except Gone:
            raise ConnectionRefusedError from None

    def run(self, main):
        """Run a coroutine function to its end. Whatever the library logs, or leaves to the loop, is a failure."""
        complaints = logging.handlers.BufferingHandler(capacity=sys.maxsize)
        complaints.setLevel(logging.WARNING)
        with pytest.MonkeyPatch.context() as patch, contextlib.closing(self.loop):
            self._install(patch)
            for name in ("asyncdag", "asyncio"):
                patch.setattr(logging.getLogger(name), "handlers", [complaints])
            task = self.loop.create_task(main())
            try:
                self.loop.run_until_complete(asyncio.wait([task], timeout=HANG_SECONDS))
                result = task.result() if task.done() else None
                assert not complaints.buffer, complaints.format(complaints.buffer[0])
                if not task.done():
                    raise Hang(self._waits())
                return result
            finally:
                self._stop()

    def _waits(self):
        runners = [
            r
            for loop in self.live_loops()
            for partition in loop.partitions.values()
            for r in partition.runners.values()
        ]
        calls = [(r.node.name, attempt, call.waiting) for r in runners for attempt, call in r.calls.items()]
        joins = [(r.node.name, list(r.joins)) for r in runners if r.joins]
        return f"Calls: {calls}. Joins: {joins}."

    def _stop(self):
        for hub in self.hubs.values():
            hub.close()
        while tasks := asyncio.all_tasks(self.loop):
            self.loop.run_until_complete(asyncio.sleep(0))  # a task that has not started skips its clean-up
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))

    def _install(self, patch):
        threads = {kind: kind() for kind in THREADS}
        for thread in threads.values():
            thread.loop = self.loop
        for kind, part in {
            **threads,
            Scopes: Scopes(),
            Pools: Pools(),
            Picklers: Picklers(ValuePickler),
            Inventory: Inventory(backend=None),
            Hubs: types.SimpleNamespace(current=lambda: self.caller),
            SessionStarter: types.SimpleNamespace(ensure=lambda: None),
            ForeignGraphs: types.SimpleNamespace(is_foreign=lambda value: False),
        }.items():
            patch.setitem(parts, kind, part)
        for owner, name, value in [
            (credit, "EDGE_WINDOW", EDGE_WINDOW),
            (credit, "STREAM_WINDOW", STREAM_WINDOW),
            (credit, "ITEM_COST", ITEM_COST),
            (poller, "perf_counter", self.loop.time),
            (addresses, "new_port", itertools.count(1 << 32, 1 << 32).__next__),
            (dialler, "dial", self._dial),
            (dialler, "dial_once", self._dial_once),
        ]:
            for module in importers(owner, name):
                patch.setattr(module, name, value)
        self.caller = self.hubs["caller"] = MemoryHub(self.loop, "caller")


@functools.cache
def importers(owner, name):
    """Return the library's modules that have a module's attribute under the same name."""
    modules = [module for path, module in sys.modules.items() if path.startswith("asyncdag.")]
    return [module for module in modules if vars(module).get(name) is getattr(owner, name)]
