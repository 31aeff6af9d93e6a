"""The ranks that the tests of meshes use, and ways to see what is left of them."""

import asyncio
import collections
import contextlib
import inspect
import os
import random
import uuid

import psutil
import ray

import asyncdag


def rank():
    return asyncdag.current_mesh().rank


class Rank(asyncdag.Actor):
    def __init__(self, name="rank", on_init=None, on_leaving=None):
        self.name = name
        self.incarnation = uuid.uuid4().hex
        self.at_init = asyncdag.current_mesh()
        self.logs = collections.defaultdict(list)
        self.on_leaving = on_leaving
        if on_init is not None:
            on_init()

    @contextlib.asynccontextmanager
    async def lifespan(self, group):
        yield
        if self.on_leaving is not None:
            await self.apply(self.on_leaving)

    def echo(self, value=None):
        return value

    def whoami(self):
        return self.name, rank()

    def attribute(self, name):
        return getattr(self, name)

    def pid(self):
        return os.getpid()

    def record(self, key, value, *after):
        self.logs[key].append(value)
        return value

    def log(self, key):
        return self.logs[key]

    async def apply(self, function, *args, **kwargs):
        result = function(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    def all_reduce(self, value):
        import torch

        total = torch.tensor([value + rank()])
        torch.distributed.all_reduce(total)
        return total.item()

    async def count(self):
        yield 1

    @asyncdag.batch(max_size=2, max_wait=0)
    async def batched(self, values):
        return values


class Traveller:
    """Notes each rank that unpickles it, or "elsewhere"."""

    def __init__(self, value, stops=()):
        self.value = value
        self.stops = stops

    def __reduce__(self):
        return _arrive, (self.value, self.stops)


def _arrive(value, stops):
    try:
        return Traveller(value, (*stops, rank()))
    except RuntimeError:
        return Traveller(value, (*stops, "elsewhere"))


async def reduce_at_random(mesh, seed, count):
    """Make calls, some at once, and cancel some. Return how many gave the right sum, and how many were cancelled."""
    chance, size, outcomes = random.Random(seed), len(await mesh.pid()), collections.Counter()

    async def caller():
        while outcomes["right"] < count:
            value = chance.randrange(10**9)
            try:
                async with asyncio.timeout(chance.random() * 0.02 if chance.random() < 0.1 else None):
                    # A scattered argument takes the way on which the ranks first confirm that they have it.
                    sums = await mesh.all_reduce(asyncdag.scatter([value] * size) if value % 4 == 0 else value)
            except TimeoutError:
                outcomes["cancelled"] += 1
            else:
                assert sums == [size * value + sum(range(size))] * size
                outcomes["right"] += 1

    await asyncio.gather(*[caller() for _ in range(3)])
    return outcomes


async def eventually(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def groups():
    """The placement groups that have not been removed."""
    return {name for name, group in ray.util.placement_group_table().items() if group["state"] != "REMOVED"}


def group_id():
    return ray.get_runtime_context().get_placement_group_id()


def own_gpu():
    """Return the GPU that Ray gave this rank, having checked that it is `cuda:LOCAL_RANK` on NVIDIA and on AMD."""
    own = str(ray.get_gpu_ids()[0])
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        visible = os.environ[name].split(",")
        assert visible[int(os.environ["LOCAL_RANK"])] == own
        assert len(set(visible)) == len(visible)  # or CUDA would show no device at all
    return own


async def footprint(mesh):
    """Return a function that waits until the mesh's processes, its port and its placement group have gone."""
    pids, (group, *_) = await mesh.pid(), await mesh.apply(group_id)
    port = int((await mesh.apply(os.getenv, "MASTER_PORT"))[0])
    assert group in groups()

    def is_listening():
        return any(one.status == "LISTEN" and one.laddr.port == port for one in psutil.net_connections())

    async def gone():
        # A process shows as ended before the last of its threads has, and so before its sockets close.
        await eventually(lambda: all(map(has_ended, pids)) and group not in groups() and not is_listening())

    return gone
