"""A Ray cluster of several nodes on this machine, and ways to look at the links between them."""

import asyncio
import contextlib

from ray.cluster_utils import Cluster
from sessions import plain_installation
from support import Worker

from asyncdag._backends.ray import private
from asyncdag._runtime.context import CURRENT
from asyncdag._transport import service


def add_node(cluster, *resources, **options):
    # A node with no CPUs starts no workers ahead of need, and our actors ask for none.
    with private.loopback_only(dashboard=False), plain_installation():
        resources = dict.fromkeys(resources, 100)
        return cluster.add_node(num_cpus=0, include_dashboard=False, resources=resources, **options)


@contextlib.contextmanager
def open_cluster(*names):
    """Start a node for each name, with a resource of that name. The first is the head, which a driver joins."""
    cluster = Cluster()
    try:
        for name in names:
            add_node(cluster, name)
        yield cluster
    finally:
        cluster.shutdown()


def on(node, cls=Worker, **options):
    return cls.options(num_cpus=0, resources={node: 1}, **options)


def link_kinds():
    """In a call: the kinds of socket that its loop's links use, both those that it dialled and the others."""
    sockets = [link.pipe.socket for link in CURRENT.get().resources.hub.links()]
    return {socket.version() if hasattr(socket, "version") else socket.family.name for socket in sockets}


async def address_of(handle):
    await service.wait(handle._target.locating())
    return handle._target.address


@contextlib.asynccontextmanager
async def listening_for(handle, serve):
    """Have this process reach an actor of another node at a port where `serve(reader, writer)` answers."""
    address, tasks = await address_of(handle), set()

    async def answer(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
            await serve(reader, writer)

    server = await asyncio.start_server(lambda *ends: tasks.add(asyncio.create_task(answer(*ends))), address.host, 0)
    handle._target.address = address._replace(port=server.sockets[0].getsockname()[1])
    try:
        yield
    finally:
        handle._target.address = address
        server.close()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class Relay:
    """A network between this process and an actor, which keeps what the dialler sent and can fail."""

    def __init__(self, address):
        self.sent = bytearray()
        self._address = address
        self._carrying = set()

    def go_silent(self):
        """Keep the present connections open, and carry nothing more on them."""
        self._carrying.clear()

    def cut(self):
        for writer in self._carrying:
            writer.transport.abort()

    async def serve(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection(self._address.host, self._address.port)
        self._carrying |= {writer, far_writer}
        await asyncio.gather(self._carry(reader, far_writer, self.sent), self._carry(far_reader, writer, bytearray()))

    async def _carry(self, reader, writer, record):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(2**16):
                if writer in self._carrying:
                    record += data
                    writer.write(data)


@contextlib.asynccontextmanager
async def relayed(handle):
    """Put a relay before an actor that this loop has not called yet."""
    relay = Relay(await address_of(handle))
    async with listening_for(handle, relay.serve):
        yield relay
