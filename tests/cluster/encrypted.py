"""A program that starts a cluster with the TLS settings of its environment, and checks the links between its nodes."""

import asyncio
import contextlib
import os
import ssl
import sys

import numpy as np
import ray
from support import collect

import asyncdag
from asyncdag._wire import handshake
from cluster.nodes import address_of, link_kinds, on, open_cluster, relayed


async def challenge(address, context):
    """What a peer gets to read before it has proved anything."""
    with contextlib.suppress(OSError):
        reader, writer = await asyncio.open_connection(address.host, address.port, ssl=context)
        with contextlib.closing(writer):
            if context is None:
                writer.write(bytes(1024))
            return await reader.read(handshake.CHALLENGE_SIZE)
    return b""


def client(*certificate):
    context = ssl.create_default_context(cafile=os.environ["RAY_TLS_CA_CERT"])
    if certificate:
        context.load_cert_chain(*certificate)
    return context


async def main():
    near, far = on("head").remote(), on("far").remote()
    address = await address_of(far)
    async with relayed(far) as relay:
        assert await far.echo("in the clear?") == "in the clear?"
        assert relay.sent and b"in the clear?" not in relay.sent
        assert await far.apply(link_kinds) == {"TLSv1.3"}

        array = np.random.default_rng(0).integers(256, size=2**24, dtype="u1")
        async with asyncdag.compile(lambda x: near.echo.bind(far.echo.bind(near.echo.bind(x)))) as graph:
            *copies, small = await asyncio.gather(*map(graph.execute, [array, array, array, "small"]))
            assert small == "small" and all(np.array_equal(copy, array) for copy in copies)
            assert await asyncio.gather(*map(graph.execute, range(2000))) == list(range(2000))
            assert await (await graph.execute(ray.put("a ref"))) == "a ref"
        assert await collect(far.count("key", 3000)) == list(range(3000))
        assert await near.apply(link_kinds) == {"AF_UNIX", "TLSv1.3"}
    seen = await asyncdag.snapshot(os.environ["RAY_ADDRESS"], timeout=60)  # With an address, as the command does.
    assert [actor.state for actor in seen.actors] == ["running", "running"]
    print("links are encrypted")

    rays = client(os.environ["RAY_TLS_SERVER_CERT"], os.environ["RAY_TLS_SERVER_KEY"])
    assert len(await challenge(address, rays)) == handshake.CHALLENGE_SIZE
    for context in (None, client(), client(sys.argv[1])):
        assert len(await challenge(address, context)) < handshake.CHALLENGE_SIZE
    print("only Ray's certificates are accepted")


with open_cluster("head", "far") as cluster:
    os.environ["RAY_ADDRESS"] = cluster.address
    print("started")
    asyncdag.run(main())
