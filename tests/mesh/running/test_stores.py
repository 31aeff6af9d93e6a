"""The store at `MASTER_ADDR` and `MASTER_PORT`: who may start it, and where it listens."""

import os
import sys

import psutil
import pytest
from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR

import asyncdag
from asyncdag._backends.ray.backend import RayBackend

from .actors import Rank, rank

pytestmark = pytest.mark.usefixtures("torch")

ELSEWHERE = "192.0.2.7"
"""Reserved for documentation, so no machine has it. It is only ever bound, never dialled."""


def master():
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def listening():
    """Return the addresses at which this process listens on the mesh's port."""
    own = psutil.Process().net_connections()
    return [one.laddr.ip for one in own if one.status == "LISTEN" and one.laddr.port == master()[1]]


def join(url="env://"):
    import torch.distributed as dist

    dist.init_process_group("gloo", url.format(*master()), rank=rank(), world_size=2)
    return listening()


def leave():
    import torch.distributed as dist

    dist.barrier()
    dist.destroy_process_group()


def share_through(store):
    store.set(f"from {rank()}", str(rank()))
    seen = store.get(f"from {1 - rank()}").decode(), listening()
    store.set(f"done {rank()}", "")
    if rank() == 0:  # Its store is the server.
        store.wait(["done 1"])
    return seen


async def test_each_store_that_ranks_start_themselves_listens_on_master_addr_alone():
    def make_a_store():
        import torch.distributed as dist

        return share_through(dist.TCPStore(*master(), 2, rank() == 0))

    async with asyncdag.mesh(Rank, 2).remote() as mesh:
        for url in ("env://", "tcp://{}:{}", "env://"):
            assert await mesh.apply(join, url) == [["127.0.0.1"], []]
            assert await mesh.all_reduce(1) == [3, 3]
            await mesh.apply(leave)
            assert await mesh.apply(listening) == [[], []]
        assert await mesh.apply(make_a_store) == [("1", ["127.0.0.1"]), ("0", [])]


async def test_a_rendezvous_works_inside_a_gloo_mesh_and_so_does_starting_its_group_again():
    def meet():
        import torch.distributed as dist

        store, own, size = next(dist.rendezvous("env://"))
        assert (own, size) == (rank(), 2)
        return share_through(store)

    def rejoin():
        leave()
        return join()

    async with asyncdag.mesh(Rank, 2, process_group="gloo").remote() as mesh:
        assert await mesh.apply(listening) == [["127.0.0.1"], []]
        assert await mesh.apply(meet) == [("1", ["127.0.0.1"]), ("0", [])]
        assert await mesh.all_reduce(1) == [3, 3]
    async with asyncdag.mesh(Rank, 2, process_group="gloo").remote() as mesh:
        assert await mesh.apply(rejoin) == [["127.0.0.1"], []]
        assert await mesh.all_reduce(1) == [3, 3]
        await mesh.apply(leave)
        assert await mesh.apply(listening) == [[], []]
        await mesh.apply(join)
        assert await mesh.all_reduce(1) == [3, 3]


def go_behind_nat():
    """Run in a worker before it is an actor."""
    import torch.distributed  # noqa: F401 - so that the store is also confined where torch was imported first

    start = RayBackend.__init__

    def start_elsewhere(self, *args):
        start(self, *args)
        self.ip = ELSEWHERE

    RayBackend.__init__ = start_elsewhere


async def test_a_mesh_starts_though_its_nodes_address_cannot_be_bound():
    variables = {
        WORKER_PROCESS_SETUP_HOOK_ENV_VAR: f"{__name__}.go_behind_nat",
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    async with asyncdag.mesh(Rank.options(runtime_env={"env_vars": variables}), 2, process_group="gloo").remote() as it:
        assert await it.all_reduce(1) == [3, 3]
        assert await it.apply(lambda: (master()[0], listening())) == [("127.0.0.1", ["0.0.0.0"]), ("127.0.0.1", [])]
