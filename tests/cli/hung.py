"""A program that hangs in many ways at once. It prints its Ray's address when all of those are in place.

It ends when its input does. With the argument `cluster`, it runs on two Ray nodes, and otherwise on the embedded Ray.
"""

import asyncio
import contextlib
import sys
import threading

import ray
from cluster.nodes import open_cluster

import asyncdag
from asyncdag._backends.ray import cluster

SECRET = "an argument that must not be shown"
ODD_NAME = "[bold]odd\x1b[2J\nname"
CROWD = 40


class Front(asyncdag.Actor):
    async def handle(self, middle, back, text):
        return await middle.look_up(back, text)

    async def through_ray(self, back):
        return await back.wait_for_ray.remote()

    async def call_unplaced(self, needy):
        await needy.work.remote()

    async def call_blocked(self, middle):
        return await middle.block()

    async def numbers(self):
        while True:
            yield "nobody reads this"

    async def tick(self, number):
        if number % 2:
            raise ValueError(number)


class Middle(asyncdag.Actor, concurrency_groups={"compute": 2}):
    async def look_up(self, back, text):
        return await back.fetch(text)

    @asyncdag.method(concurrency_group="compute")
    def block(self):
        threading.Event().wait()  # blocks


class Back(asyncdag.Actor):
    def __init__(self):
        self.never = asyncio.Event()

    async def fetch(self, text):
        await self.never.wait()  # never set

    async def wait_for_ray(self):
        await self.never.wait()

    async def call_back(self, player):
        await player.serve.remote(None, None)

    async def meet(self):
        await (await asyncdag.current_state().create("meeting", Meeting)).all_here()


class Meeting:
    here = 1

    @asyncdag.when(lambda self: self.here == 2, barrier=True)
    def all_here(self):
        pass


class Player(asyncdag.Actor, max_concurrency=1):
    async def serve(self, other, itself):
        await other.hit(itself)

    async def hit(self, other):
        await other.serve(None, None)


class RayPlayer(asyncdag.Actor, max_concurrency=1):
    async def serve(self, other, itself):
        await asyncio.gather(other.call_back.remote(itself))


class Trainer(asyncdag.Actor):
    def step(self):
        if asyncdag.current_mesh().rank == 0:
            threading.Event().wait()  # stands for a collective


class Needy(asyncdag.Actor, num_cpus=0, resources={"TPU": 1}):
    async def work(self):
        pass


async def until(holds):
    while not holds([(call.method, call.state) for call in (await asyncdag.snapshot()).calls]):
        await asyncio.sleep(0.25)


async def keep_busy(front):
    for number in range(sys.maxsize):
        with contextlib.suppress(ValueError):
            await front.tick(number)
        await asyncio.sleep(0.02)


async def main(near, far):
    front, middle = Front.options(name=ODD_NAME, **near).remote(), Middle.options(**far).remote()
    back, players = Back.options(**near).remote(), [Player.options(**place).remote() for place in (near, far)]
    trainer, needy = asyncdag.mesh(Trainer, 2).remote(), Needy.remote()
    ray_player, pool = RayPlayer.options(**far).remote(), asyncdag.pool(players)
    meeting = await asyncdag.compile(lambda: back.meet.bind())
    hangs = [front.handle(middle, back, SECRET) for _ in range(CROWD)]
    hangs += [front.through_ray(back), middle.block(), players[0].serve(*players[::-1]), trainer.step()]
    hangs += [meeting.execute(), ray_player.serve(back, ray_player), front.call_unplaced(needy)]
    tasks = [*map(asyncio.ensure_future, [*hangs, keep_busy(front)])]
    async with front.numbers():
        await until(lambda calls: ("Middle.block", "holding its loop") in calls)
        tasks.append(asyncio.ensure_future(front.call_blocked(middle)))
        last = {
            ("Back.wait_for_ray", "running"),
            ("Front.call_unplaced", "running"),
            ("Middle.block", "waiting for its loop to read it"),
            ("Player.serve", "waiting for a slot"),
            ("RayPlayer.serve", "waiting for a slot"),
            ("Trainer.step", "holding its loop"),
            ("Trainer.step", "not in this call, which it has left or has yet to begin"),
            ("meeting.all_here", "waiting at a barrier"),
            ("Front.numbers", "waiting for its slowest reader"),
        }
        await until(lambda calls: last <= set(calls) and calls.count(("Back.fetch", "running")) == CROWD)
        while not any(actor.pools for actor in (await asyncdag.snapshot()).actors):
            await asyncio.sleep(0.25)
        print("hung at", ray.get_runtime_context().gcs_address, flush=True)
        await asyncio.to_thread(sys.stdin.read)
    for task in tasks:
        task.cancel()
    for actor in (front, middle, back, pool, ray_player, trainer, needy):
        asyncdag.kill(actor)


if __name__ == "__main__":
    cluster.ROOM_SECONDS = 1
    if sys.argv[1] == "cluster":
        with open_cluster("head", "far") as nodes:
            asyncdag.init(address=nodes.address)
            asyncio.run(main(*({"num_cpus": 0, "resources": {node: 1}} for node in ("head", "far"))))
            asyncdag.shutdown()
    else:
        asyncdag.init(num_cpus=1)
        asyncio.run(main({}, {}))
